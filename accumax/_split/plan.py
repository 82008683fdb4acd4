"""The plan: which passes over the microbatches a program takes, and what runs whole between them.

Stages alternate. An even one runs nodes whole. An odd one is a *pass*: a loop over the microbatches, which completes
some sums and gathers some values, and recomputes whatever they need.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from accumax._jaxpr.primitives import multiplications
from accumax._split.graph import LINKS, Graph, Node, Value, downstream
from accumax._split.kinds import WHOLE, Kind, Kinds, Way
from accumax._split.slicing import Cut

_MAX_SWEEPS = 16  # Over a loop. One whose examples meet on every trip would need more passes after each.
_TINY = 64  # Elements, below which a value is stored rather than computed again.


class Step(NamedTuple):
    node: Node
    is_split: bool  # It runs on a microbatch, and not whole.


@dataclasses.dataclass
class Stage:
    steps: set[Step] = dataclasses.field(default_factory=set)
    reads: dict[Value, None] = dataclasses.field(default_factory=dict)  # Whole, from earlier stages.
    stores: dict[Value, Kind] = dataclasses.field(default_factory=dict)  # With the kind that it computes them in.
    recomputed_from: set[Value] = dataclasses.field(default_factory=set)  # Those it reads for a whole step of a pass.

    @property
    def in_order(self) -> list[Step]:
        return sorted(self.steps, key=lambda x: (x.node.number, x.is_split))


class Plan(NamedTuple):
    graph: Graph
    ways: Mapping[Node, Way]
    stages: Sequence[Stage]

    def whole_values(self) -> set[Value]:
        """Return the values that are whole at some time. A broadcast never needs to be."""
        made = {x for stage in self.stages for step in stage.steps if not step.is_split for x in step.node.results}
        made = {x for x in made if x.node and x.node.name != "broadcast_in_dim"}
        return made.union(*(stage.stores for stage in self.stages))


class MustClose(Exception):
    """These loops cannot be run in pieces. `meeting` is a node at which the examples meet inside one."""

    def __init__(self, loops: Collection[JaxprEqn], meeting: Node | None = None) -> None:
        self.loops, self.meeting = loops, meeting


def activation_bytes(values: Iterable[Value]) -> int:
    """Return the most bytes of these values that are alive at once. A broadcast or an iota takes none."""
    changes = []
    for x in values:
        if x.node and x.readers and x.node.name not in ("broadcast_in_dim", "iota") and x.node.scope.name != "barrier":
            changes += [(x.node.number, x.nbytes), (max(x.node.number, x.readers[-1].number) + 0.5, -x.nbytes)]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


class Planner:
    """Finds the fewest passes, and puts each result in the latest that can give it.

    A node whose operands are at most `small` bytes may run whole where that saves a pass. With `runs_layers`, so may
    a product with a weight; without it, a model of small layers cannot end up unsplit.
    """

    def __init__(self, graph: Graph, kinds: Kinds, seeds: Collection[Value], small: float, runs_layers: bool) -> None:
        self._graph, self._kinds, self._small = graph, kinds, small
        self._from_examples = downstream(seeds)
        self._only_split = {x for x in kinds.ways if not self._may_run_whole(x, runs_layers)}
        self._ready: dict[Value, int] = {}  # The first stage after which a value can be whole.
        self._first_pass: dict[Node, int] = {}  # The first in which a node can run on a microbatch.
        self._last_effect = 0
        self._find_earliest()
        latest = max([self._last_effect, *(self._ready.get(x, 0) for x in graph.outputs)])
        self.passes = max((latest + 1) // 2, 1)

    def _may_run_whole(self, node: Node, runs_layers: bool) -> bool:
        way, cuts = self._kinds.ways[node], self._kinds.cuts
        parts = [x for x, kind in zip(node.operands, way.operands, strict=True) if isinstance(kind, Cut)]
        if node.name == "random_bits":
            return node.results[0].nbytes <= self._small
        if any(x.nbytes * x.scope.trips > self._small for x in parts):
            return False
        if runs_layers or not any(isinstance(x, Cut) for x in way.results):
            return True
        is_layer = node.role == "product" and not all(x in cuts for x in node.operands)
        return not (is_layer or node.name == "carry" or (node.name not in LINKS and not node.is_in_table))

    def _find_earliest(self) -> None:
        endless: list[Node] = []
        for outermost, group in itertools.groupby(self._graph.nodes, lambda x: x.scope.path[:1]):
            nodes, late = list(group), []
            for _ in range(_MAX_SWEEPS if outermost else 1):
                late = [x for x in nodes if self._settle(x)]
                if not (late and any(x.name == "carry" for x in nodes)):
                    break
            else:
                endless += late if outermost else []
        if loops := [x.scope for x in endless if x.name == "carry"]:
            loops = [x for x in loops if not set(x.path[:-1]) & set(loops)]
            raise MustClose([x.eqn for x in loops], next(filter(self._kinds.is_meeting, endless), None))

    def _settle(self, node: Node) -> bool:
        """Work out when a node can run, from its operands. Return whether that is later than was known."""
        ready, way, before = self._ready, self._kinds.ways.get(node), self._first_pass.get(node, 1)
        control = max((ready.get(x, 0) for x in node.controls), default=0)
        earliest = max([control, *(ready.get(x, 0) for x in node.operands)])
        earliest += earliest % 2
        if node.has_effect:  # Effects keep their order.
            earliest = self._last_effect = max(earliest, self._last_effect)
        if way:
            passes = [self._pass_with(x, kind, node) for x, kind in zip(node.operands, way.operands, strict=True)]
            self._first_pass[node] = max([_pass_after(control), *passes])
            earliest = self._first_pass[node] if node in self._only_split else min(earliest, self._first_pass[node])
        is_later = self._first_pass.get(node, 1) != before or any(ready.get(x, 0) != earliest for x in node.results)
        ready.update(dict.fromkeys(node.results, earliest))
        return is_later

    def _pass_with(self, value: Value, kind: Kind, reader: Node) -> int:
        """Return the first pass in which a reader can have an operand."""
        if value.node and self._kinds.hands_on(value, kind, reader):
            return self._first_pass.get(value.node, 1)
        return _pass_after(self._ready.get(value, 0))

    def first_meeting(self) -> Node | None:
        """Return the first node at which the examples meet, and on whose result a later pass waits."""
        late = [x for x in self._graph.nodes if self._first_pass.get(x, 1) > 1]
        pending, seen = [x for node in late[:1] for x in node.operands], set[Value]()
        while pending:
            if (value := pending.pop()) not in seen and value.node and self._ready[value]:
                seen.add(value)
                if self._kinds.is_meeting(value.node):
                    return value.node
                pending += value.node.operands
        return next(filter(self._kinds.is_meeting, [*late, *self._graph.nodes]), None)

    def plan(self) -> Plan:
        """Walk from the last stage to the first, to see what each must give; then back, to use what has been stored."""
        graph, last = self._graph, 2 * self.passes
        wanted: list[Value] = [x for x in graph.outputs if x.node]
        targets: dict[int, tuple[list[Value], list[Node]]] = {}
        takes_small_parts: dict[int, bool] = {}
        for time in range(last, -1, -1):
            own = [x for x in wanted if time % 2 or not self._comes_from_pass(x, time - 1)]
            stage = self._stage(time, own, graph.effects if time == last else [], {}, time % 2 == 1)
            small_parts = [x for x in stage.reads if self._is_small_part(x, time)]
            takes_small_parts[time] = sum(x.nbytes for x in small_parts) <= 2 * self._small
            # An effect runs no later than one that comes after it.
            latest = max((x.node.number for x in stage.steps if x.node.has_effect), default=-1)
            targets[time] = own, [x for x in graph.effects if x.number <= latest]
            if latest >= 0 or not takes_small_parts[time]:
                stage = self._stage(time, *targets[time], {}, takes_small_parts[time])
            wanted = [x for x in dict.fromkeys(x for x in wanted if x not in stage.stores) | stage.reads if x.node]

        stages: list[Stage] = []
        stored: set[Value] = set()
        done: set[Node] = set()
        for time in range(last + 1):
            own = [x for x in targets[time][0] if x not in stored]
            effects = [x for x in targets[time][1] if x not in done]
            stages.append(stage := self._stage(time, own, effects, stored, takes_small_parts[time]))
            if time % 2 == 0:
                stage.stores |= {x: "whole" for step in stage.in_order for x in step.node.results if not x.scope.path}
            stored.update(stage.stores)
            done.update(effects)
        if loops := [x.eqn for value in stored for x in value.scope.path if x.name == "while"]:
            raise MustClose(loops)  # Nothing can be stacked over an unknown number of trips.
        needed = {*graph.outputs, *(x for stage in stages for x in stage.reads)}
        for stage in stages:
            stage.stores = {x: kind for x, kind in stage.stores.items() if x in needed}
        return Plan(graph, self._kinds.ways, stages)

    def _stage(
        self,
        time: int,
        targets: Sequence[Value],
        effects: Sequence[Node],
        stored: Collection[Value],
        takes_small_parts: bool,
    ) -> Stage:
        """Return the stage that pulls what its targets need."""
        kinds, is_pass = self._kinds, time % 2 == 1
        stage = Stage(stores={x: kinds.made_as(x) if is_pass else "whole" for x in targets})
        pending = [*(Step(x.node, is_pass) for x in targets if x.node), *(Step(x, False) for x in effects)]

        def step_for(value: Value, kind: Kind, reader: Node) -> Step | None:
            """Return the step of this stage that gives an operand, or None if it is read from an earlier one."""
            if value.node is None:
                return None
            if not is_pass:
                return None if value in stored or self._comes_from_pass(value, time - 1) else Step(value.node, False)
            if kinds.hands_on(value, kind, reader):
                is_kept = value in stored or (takes_small_parts and self._is_small_part(value, time))
                return None if is_kept else Step(value.node, True)
            return Step(value.node, False) if self._is_recomputed(value, value.node) else None

        while pending:
            if (step := pending.pop()) in stage.steps:
                continue
            stage.steps.add(step)
            node = step.node
            operands, wants = [*node.operands, *node.controls], kinds.ways[node].operands if step.is_split else ()
            for i, value in enumerate(operands):
                if source := step_for(value, wants[i] if i < len(wants) else WHOLE, node):
                    pending.append(source)
                elif value.constant is None:
                    stage.reads[value] = None
                    if is_pass and not step.is_split and value.size >= _TINY:
                        stage.recomputed_from.add(value)
        return stage

    def _comes_from_pass(self, value: Value, time: int) -> bool:
        if value.node not in self._first_pass or self._first_pass[value.node] > time:
            return False
        # A view of an argument, or a constant, is at hand without being gathered.
        is_at_hand = _is_view(value.node) or value not in self._from_examples
        return self._ready[value] > 0 or not (is_at_hand and isinstance(self._kinds.made_as(value), Cut))

    def _is_small_part(self, value: Value, time: int) -> bool:
        """Recognise a value, such as an embedding, that an earlier pass can gather for this one to start from."""
        is_part = isinstance(self._kinds.made_as(value), Cut) and self._comes_from_pass(value, time - 2)
        is_storable = not value.scope.path and not (value.node and value.node.is_private)
        return is_part and is_storable and value in self._from_examples and value.nbytes <= self._small

    def _is_recomputed(self, value: Value, node: Node) -> bool:
        """Return whether a pass makes a whole value anew for each microbatch, so that it need not be kept.

        That goes for the cast of a weight, and for whatever a loop does beside the examples.
        """
        cuts = self._kinds.cuts
        is_broadcast = node.name == "broadcast_in_dim" and value.size > max(node.operands[0].size, _TINY)
        if is_broadcast and node not in self._only_split:
            return True
        if node.has_effect or (node in self._kinds.ways and (self._ready[value] or value in self._from_examples)):
            return False
        if node not in self._kinds.ways and any(x in cuts for x in (value, *node.operands)):
            return False
        if value.scope.is_control_flow:
            return True
        if node.tie:
            return False
        is_costly = node.role == "product" or node.name == "sort" or (node.name != "enter" and not node.is_in_table)
        is_cheap = value not in self._from_examples and not is_costly and not node.name.startswith("reduce_")
        return value.size >= _TINY and (is_cheap or _is_view(node))


def _is_view(node: Node) -> bool:
    return node.role == "view" or node.name == "enter"


def _pass_after(stage: int) -> int:
    return stage + 1 + stage % 2


def work(steps: Iterable[Step]) -> int:
    """Count the multiplications of some steps, over the whole batch."""
    nodes = (x for x, _ in steps if x.role == "product" or (not x.is_in_table and x.name not in LINKS))
    return sum(multiplications(x.eqn) * x.scope.trips for x in nodes)
