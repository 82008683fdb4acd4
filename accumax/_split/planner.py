"""Making a plan: the fewest passes, with each result in the latest pass that can give it."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from accumax._split.graph import Graph, Node, Value, downstream, unique
from accumax._split.kinds import Kinds
from accumax._split.plan import Plan, Stage, Task, is_pass
from accumax._split.residuals import is_residual
from accumax._split.slicing import Cut
from accumax._split.ways import WHOLE, Kind

_MAX_SWEEPS = 16  # Over a loop. One whose examples meet on every trip would need more passes after each.
_TINY = 64  # Elements, below which a value is stored rather than computed again.


class MustClose(Exception):
    """These loops cannot be run in pieces. `meeting` is a node at which the examples meet inside one."""

    def __init__(self, loops: Collection[JaxprEqn], meeting: Node | None = None) -> None:
        self.loops, self.meeting = loops, meeting


class _Goal(NamedTuple):
    """What a stage has to do."""

    values: Sequence[Value]
    effects: Sequence[Node]
    takes_small_parts: bool  # It starts from small values that an earlier pass gathers, rather than recompute them.


class Planner:
    """First finds the earliest stage for every node, and so the number of passes. Then `plan` fills the stages.

    A node whose operands are at most `small` bytes may run whole where that saves a pass. With `runs_layers`, so may
    a product with a weight. Without it, a model of small layers cannot end up unsplit.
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
        if node.name == "random_bits":
            return node.results[0].nbytes <= self._small
        way = self._kinds.ways[node]
        parts = [x for x, kind in zip(node.operands, way.operands, strict=True) if isinstance(kind, Cut)]
        if any(x.nbytes * x.scope.trips > self._small for x in parts):
            return False
        if runs_layers or not any(isinstance(x, Cut) for x in way.results):
            return True
        has_weight = not all(x in self._kinds.cuts for x in node.operands)
        is_layer = node.role == "product" and has_weight
        holds_layers = node.name == "carry" or not (node.is_link or node.is_in_table)
        return not (is_layer or holds_layers)

    def _find_earliest(self) -> None:
        """Settle the nodes in order. Those of a loop are swept again until what it carries back changes nothing."""
        unsettled: list[Node] = []
        for _, group in itertools.groupby(self._graph.nodes, lambda x: x.scope.path[:1]):
            nodes, later = list(group), []
            has_loop = any(x.name == "carry" for x in nodes)
            for _ in range(_MAX_SWEEPS if has_loop else 1):
                if not (later := [x for x in nodes if self._settle(x)]):
                    break
            unsettled += later if has_loop else []
        if loops := {x.scope for x in unsettled if x.name == "carry"}:
            outermost = [x.eqn for x in loops if loops.isdisjoint(x.path[:-1])]
            raise MustClose(outermost, next(filter(self._kinds.is_meeting, unsettled), None))

    def _settle(self, node: Node) -> bool:
        """Work out when a node can run, from its operands. Return whether that is later than was known."""
        ready, way, before = self._ready, self._kinds.ways.get(node), self._first_pass.get(node, 1)
        earliest = _whole_stage_from(max((ready.get(x, 0) for x in node.inputs), default=0))
        if node.has_effect:  # Effects keep their order.
            earliest = self._last_effect = max(earliest, self._last_effect)
        if way:
            passes = [self._pass_with(x, kind, node) for x, kind in zip(node.operands, way.operands, strict=True)]
            passes += [_pass_after(ready.get(x, 0)) for x in node.scope.controls]
            first = self._first_pass[node] = max(passes, default=1)
            earliest = first if node in self._only_split else min(earliest, first)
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
        pending, seen = list(late[0].operands) if late else [], set[Value]()
        while pending:
            if (value := pending.pop()) not in seen and value.node and self._ready[value]:
                seen.add(value)
                if self._kinds.is_meeting(value.node):
                    return value.node
                pending += value.node.operands
        return next(filter(self._kinds.is_meeting, [*late, *self._graph.nodes]), None)

    def plan(self) -> Plan:
        """Fill the stages from the first to the last, so that each can use what those before it have stored."""
        stages: list[Stage] = []
        stored: set[Value] = set()
        done: set[Node] = set()
        for number, goal in enumerate(self._goals()):
            values = [x for x in goal.values if x not in stored]
            effects = [x for x in goal.effects if x not in done]
            stages.append(stage := self._stage(number, _Goal(values, effects, goal.takes_small_parts), stored))
            if not is_pass(number):  # All that it computes outside loops is at hand afterwards.
                results = (x for task in stage.in_order for x in task.node.results)
                stage.stores |= {x: WHOLE for x in results if not x.scope.path}
            stored.update(stage.stores)
            done.update(effects)
        if loops := [x.eqn for value in stored for x in value.scope.path if x.name == "while"]:
            raise MustClose(loops)  # Nothing can be stacked over an unknown number of trips.
        needed = {*self._graph.outputs, *(x for stage in stages for x in stage.reads)}
        for stage in stages:
            stage.stores = {x: kind for x, kind in stage.stores.items() if x in needed}
        return Plan(self._graph, self._kinds.ways, stages)

    def _goals(self) -> list[_Goal]:
        """Walk from the last stage to the first. What one cannot compute itself is left to those before it."""
        graph, last = self._graph, 2 * self.passes
        wanted = [x for x in graph.outputs if x.node]
        goals: list[_Goal] = []
        for number in range(last, -1, -1):
            values = [x for x in wanted if is_pass(number) or not self._comes_from_pass(x, number - 1)]
            stage = self._stage(number, _Goal(values, graph.effects if number == last else [], is_pass(number)), ())
            small_parts = [x for x in stage.reads if self._is_small_part(x, number)]
            takes_small_parts = sum(x.nbytes for x in small_parts) <= 2 * self._small
            # An effect runs no later than one that comes after it.
            latest = max((x.node.number for x in stage.tasks if x.node.has_effect), default=-1)
            goals.insert(0, _Goal(values, [x for x in graph.effects if x.number <= latest], takes_small_parts))
            if goals[0].effects or not takes_small_parts:
                stage = self._stage(number, goals[0], ())
            unmet = [x for x in wanted if x not in stage.stores]
            wanted = [x for x in unique([*unmet, *stage.reads]) if x.node]
        return goals

    def _stage(self, number: int, goal: _Goal, stored: Collection[Value]) -> Stage:
        """Return the stage that has every task which its goal needs, and reads the rest from earlier stages."""
        kinds, splits = self._kinds, is_pass(number)
        stage = Stage(stores={x: kinds.made_as(x) if splits else WHOLE for x in goal.values})
        pending = [Task(x.node, splits) for x in goal.values if x.node]
        pending += [Task(x, is_split=False) for x in goal.effects]

        def task_for(value: Value, kind: Kind, reader: Node) -> Task | None:
            """Return the task of this stage that gives an operand, or None if it is read from an earlier one."""
            if value.node is None:
                return None
            if not splits:
                is_at_hand = value in stored or self._comes_from_pass(value, number - 1)
                return None if is_at_hand else Task(value.node, is_split=False)
            if kinds.hands_on(value, kind, reader):
                is_at_hand = value in stored or (goal.takes_small_parts and self._is_small_part(value, number))
                return None if is_at_hand else Task(value.node, is_split=True)
            return Task(value.node, is_split=False) if self._is_recomputed(value, value.node) else None

        while pending:
            if (task := pending.pop()) in stage.tasks:
                continue
            stage.tasks.add(task)
            wanted = kinds.ways[task.node].operands if task.is_split else ()
            for value, kind in itertools.zip_longest(task.node.inputs, wanted):
                if source := task_for(value, kind or WHOLE, task.node):
                    pending.append(source)
                elif value.constant is None:
                    stage.reads[value] = None
                    if splits and not task.is_split and value.size >= _TINY:
                        stage.recomputed_from.add(value)
        return stage

    def _comes_from_pass(self, value: Value, number: int) -> bool:
        """Return whether a pass up to this stage can give a value, and is the best way to get it."""
        if value.node not in self._first_pass or self._first_pass[value.node] > number:
            return False
        # A view of an argument, or a constant, is at hand without being gathered.
        is_at_hand = value.node.is_view or value not in self._from_examples
        return self._ready[value] > 0 or not (is_at_hand and isinstance(self._kinds.made_as(value), Cut))

    def _is_small_part(self, value: Value, number: int) -> bool:
        """Recognise a value, such as an embedding, that an earlier pass can gather for this one to start from."""
        is_part = isinstance(self._kinds.made_as(value), Cut) and self._comes_from_pass(value, number - 2)
        is_storable = not value.scope.path and not (value.node and value.node.is_private)
        return is_part and is_storable and value in self._from_examples and value.nbytes <= self._small

    def _is_recomputed(self, value: Value, node: Node) -> bool:
        """Return whether a pass makes a whole value anew for each microbatch, so that it need not be kept.

        That goes for the cast of a weight, and for whatever a loop does or stacks beside the examples.
        """
        is_broadcast = node.name == "broadcast_in_dim" and value.size > max(node.operands[0].size, _TINY)
        if is_broadcast and node not in self._only_split:
            return True
        if node in self._kinds.ways:
            needs_all_examples = bool(self._ready[value]) or value in self._from_examples
        else:
            needs_all_examples = any(x in self._kinds.cuts for x in (value, *node.operands))
        if node.has_effect or needs_all_examples:
            return False
        if value.scope.is_control_flow or is_residual(node):
            return True
        if node.tie or value.size < _TINY:
            return False
        is_costly = node.role == "product" or node.name.startswith(("sort", "reduce_")) or not node.is_in_table
        return node.is_view or not (is_costly or value in self._from_examples)


def _whole_stage_from(stage: int) -> int:
    return stage + 1 if is_pass(stage) else stage


def _pass_after(stage: int) -> int:
    return _whole_stage_from(stage) + 1
