"""Choosing a plan that is worth running, or finding what stands in the way of one."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from accumax._jaxpr.interpreter import Program
from accumax._split.graph import Graph, Node, Value, downstream
from accumax._split.kinds import Kinds, labelled
from accumax._split.obstacles import MAX_WHOLE_BYTES, Obstacle, activations_among
from accumax._split.plan import Plan, activation_bytes, work
from accumax._split.planner import MustClose, Planner
from accumax._split.slicing import Cut, Microbatches
from accumax._split.ways import examples_in_a_block
from accumax._util.checks import format_bytes

MAX_WHOLE_SHARE = 1 / 4  # Beyond `MAX_WHOLE_BYTES`, so much of the unsplit activations may stay whole.
MAX_WORK = 3  # Times the multiplications of the unsplit program.
MAX_PASSES = 24  # Each is compiled by itself.


class Choice(NamedTuple):
    plan: Plan | None  # None to run the program whole.
    microbatches: Microbatches
    obstacle: Obstacle | None  # Why little or nothing is saved, if there is much to save.
    meeting: Node | None = None  # Where the examples meet, if that costs a pass.
    kept_whole: Sequence[Value] = ()  # The values with examples that the plan does not cut.


@dataclasses.dataclass
class _Closed:
    """The loops that must run whole, since the examples meet on each of their trips."""

    loops: set[JaxprEqn] = dataclasses.field(default_factory=set)
    meeting: Node | None = None
    hidden: int = 0  # The bytes of the activations inside them, which the graph then no longer shows.

    def add(self, found: MustClose, kinds: Kinds) -> None:
        self.loops.update(found.loops)
        self.meeting = self.meeting or found.meeting
        inside = [x for x in kinds.cuts if any(scope.eqn in self.loops for scope in x.scope.path)]
        self.hidden = max(self.hidden, activation_bytes(inside))


def choose_plan(program: Program, axes: Mapping[int, int], microbatches: Microbatches, *, merges_terms: bool) -> Choice:
    """`axes` has the axis of the examples for the position of each input that has one."""
    closed, block = _Closed(), 1  # So many consecutive examples stay together.
    while True:
        cuts = {i: Cut(axis, microbatches.runs, block) for i, axis in axes.items()}
        graph, kinds = labelled(program, cuts, closed.loops, merges_terms)
        if (larger := _block_worth_keeping(kinds, microbatches)) > 1:
            block, microbatches = block * larger, microbatches.in_blocks_of(larger)
            continue
        try:
            return _within_budget(graph, kinds, [graph.inputs[i] for i in cuts], microbatches, closed)
        except MustClose as found:
            closed.add(found, kinds)


def _block_worth_keeping(kinds: Kinds, microbatches: Microbatches) -> int:
    """Return how many consecutive examples to keep together so that one more node has a way, or 1 if that does not pay.

    It pays if a microbatch holds such a block anyway, or if the block's activations are less than the node's arrays.
    """
    in_a_run, size = microbatches.examples // microbatches.runs, microbatches.first.size // microbatches.runs
    for node in kinds.stuck:
        marked = [(slot, kinds.cuts[x]) for slot, x in enumerate(node.operands) if x in kinds.cuts]
        block = max(examples_in_a_block(node, slot, cut) for slot, cut in marked)
        if 1 < block < in_a_run and in_a_run % block == 0:
            own_bytes = sum(x.nbytes * node.scope.trips for x in (*node.operands, *node.results) if x in kinds.cuts)
            if block <= size or activation_bytes(kinds.cuts) * block / in_a_run < own_bytes:
                return block
    return 1


def _within_budget(
    graph: Graph, kinds: Kinds, seeds: Sequence[Value], microbatches: Microbatches, closed: _Closed
) -> Choice:
    """Take the first plan that saves enough memory for its work. The earlier ones run more nodes whole."""
    activations, share = activation_bytes(kinds.cuts), microbatches.first.size / microbatches.examples
    smalls = small_bytes(seeds, activations, share)
    enough, obstacle = max(MAX_WHOLE_BYTES, MAX_WHOLE_SHARE * activations), None
    for small, runs_layers in itertools.product(dict.fromkeys(smalls), (False, True)):
        planner, cause = Planner(graph, kinds, seeds, small, runs_layers), None
        if planner.passes > MAX_PASSES:
            cost = f"take {planner.passes} passes over the microbatches"
        elif (times := (plan := planner.plan()).multiplications / max(work(graph.nodes), 1)) > MAX_WORK:
            cost = f"take {times:.1f} times the multiplications"
        elif (kept := activation_bytes(whole := _kept_whole(plan, kinds))) > enough:
            cost, cause = f"keep {format_bytes(kept)} of them whole", _largest_stuck(kinds.stuck)
        else:
            meeting = planner.first_meeting() if planner.passes > 1 else None
            return Choice(plan, microbatches, _unseen(graph, kinds, closed, enough), meeting, whole)
        cause = closed.meeting or cause or planner.first_meeting()
        obstacle = obstacle or Obstacle(cause, activations, cost, _loop_around(cause, closed))
    unseen = _unseen(graph, kinds, closed, MAX_WHOLE_BYTES)
    return Choice(None, microbatches, obstacle if activations > MAX_WHOLE_BYTES else unseen)


def _kept_whole(plan: Plan, kinds: Kinds) -> list[Value]:
    """Return the values that stay whole because examples meet. Outputs do anyway, and so do some random draws."""
    kept = [x for x in plan.whole_values() if x in kinds.cuts and not x.outputs]
    return [x for x in kept if not (x.node and x.node.role == "draw")]


def _unseen(graph: Graph, kinds: Kinds, closed: _Closed, enough: float) -> Obstacle | None:
    """Find much that a plan does not count: inside a loop that runs whole, after the cut was lost, or in draws."""
    if closed.hidden > enough:
        return Obstacle(closed.meeting, closed.hidden, None, _loop_around(closed.meeting, closed))
    losing = [node for node in kinds.stuck if not any(x in kinds.cuts for x in node.results)]
    lost = downstream([x for node in losing for x in node.results]) - kinds.cuts.keys()
    if losing and (nbytes := activations_among(graph, lost)) > enough:
        return Obstacle(_largest_stuck(losing) or losing[0], nbytes, None, None)
    draws = [x for x in kinds.cuts if x.node and x.node.role == "draw" and x.node not in kinds.ways]
    if (nbytes := sum(x.nbytes * x.scope.trips for x in draws)) > enough:
        return Obstacle(max(draws, key=lambda x: x.nbytes).node, nbytes, None, None)
    return None


def _largest_stuck(nodes: Iterable[Node]) -> Node | None:
    return max((x for x in nodes if not x.is_link), key=lambda x: max(y.nbytes for y in x.operands), default=None)


def _loop_around(node: Node | None, closed: _Closed) -> JaxprEqn | None:
    """Return the closed while loop that a node is in, or any other that had to be closed."""
    loops = [x.eqn for x in node.scope.path] if node and node is closed.meeting else closed.loops
    return next((x for x in loops if x.primitive.name == "while"), None)


def small_bytes(seeds: Iterable[Value], activations: int, share: float) -> tuple[float, float]:
    """Return two limits for a value that may be whole, of which the second is tried if the first keeps too much.

    A value is small if it is about the size of the activations of a few microbatches, or at first of the batch itself.
    """
    of_a_few = activations * min(4 * share, 1 / 16)
    return max(8 * max(x.size for x in seeds), of_a_few), of_a_few
