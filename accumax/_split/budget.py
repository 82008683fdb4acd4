"""Choosing a plan that is worth running, and refusing a program for which there is none."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from jax.extend.core import JaxprEqn

from accumax._jaxpr.interpreter import Program
from accumax._split.draws import has_formula
from accumax._split.graph import LINKS, Graph, Node, Value, at_line
from accumax._split.kinds import Kinds, labelled
from accumax._split.plan import Plan, activation_bytes, work
from accumax._split.planner import MustClose, Planner
from accumax._split.slicing import Cut, Microbatches
from accumax._split.ways import examples_in_a_block
from accumax._util.checks import format_bytes

MAX_WHOLE_BYTES = 64 * 2**20  # What cannot be split simply runs whole, up to this much.
MAX_WHOLE_SHARE = 1 / 4  # And beyond that, up to this share of the unsplit activations.
MAX_WORK = 3  # Times the multiplications of the unsplit program.
MAX_PASSES = 24  # Each is compiled by itself.


def choose_plan(
    program: Program, axes: Mapping[int, int], microbatches: Microbatches, *, merges_terms: bool, folds_keys: bool
) -> tuple[Plan, Microbatches] | None:
    """Return a plan and the microbatches to run it on, or None to run the program whole.

    `axes` has the axis of the examples for the position of each input that has one.
    """
    closed: set[JaxprEqn] = set()
    meeting: Node | None = None
    block = 1  # So many consecutive examples stay together.
    while True:
        cuts = {i: Cut(axis, microbatches.runs, block) for i, axis in axes.items()}
        graph, kinds = labelled(program, cuts, closed, merges_terms)
        if (larger := _block_worth_keeping(kinds, microbatches)) > 1:
            block, microbatches = block * larger, microbatches.in_blocks_of(larger)
            continue
        seeds, share = [graph.inputs[i] for i in cuts], microbatches.first.size / microbatches.examples
        try:
            plan = _within_budget(graph, kinds, seeds, share, folds_keys, meeting)
        except MustClose as found:
            closed.update(found.loops)
            meeting = meeting or found.meeting
        else:
            return plan and (plan, microbatches)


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
    graph: Graph, kinds: Kinds, seeds: Sequence[Value], share: float, folds_keys: bool, meeting: Node | None
) -> Plan | None:
    activations = activation_bytes(kinds.cuts)
    small = small_bytes(seeds, activations, share)
    draw_whole(graph, kinds, small if folds_keys else math.inf)
    unsplit = work(graph.nodes)
    for runs_layers in (False, True):
        planner = Planner(graph, kinds, seeds, small, runs_layers)
        plan, cause = planner.plan() if planner.passes <= MAX_PASSES else None, None
        if plan is None:
            reason = f"would take {planner.passes} passes over the microbatches"
        elif (times := plan.multiplications / max(unsplit, 1)) > MAX_WORK:
            reason = f"would take {times:.1f} times the multiplications"
        elif (kept := _kept_whole(plan, kinds)) > max(MAX_WHOLE_BYTES, MAX_WHOLE_SHARE * activations):
            reason = f"would keep {format_bytes(kept)} of them whole"
            stuck = [x for x in kinds.stuck if x.name not in LINKS]
            cause = max(stuck, key=lambda x: max(y.nbytes for y in x.operands), default=None)
        else:
            return plan
        if runs_layers and activations > MAX_WHOLE_BYTES:
            raise ValueError(
                f"The examples of the batch meet{at_line(meeting or cause or planner.first_meeting())}, as they do in "
                "many layers of BatchNorm, or of experts that sort all tokens. The activations are "
                f"{format_bytes(activations)}, and to split them exactly {reason}. Use a layer that treats each "
                "example by itself, such as GroupNorm; or make each microbatch a batch of its own, with "
                "accumax.batch_grad(exact=False)."
            )
    return None


def _kept_whole(plan: Plan, kinds: Kinds) -> int:
    """Return the bytes that stay whole because examples meet. An output does anyway, and so does a draw of `gamma`."""
    kept = [x for x in plan.whole_values() if x in kinds.cuts and not x.outputs]
    return activation_bytes(x for x in kept if not (x.node and x.node.role == "draw"))


def draw_whole(graph: Graph, kinds: Kinds, up_to: float) -> None:
    """Decide on the draws of a generator, such as `rbg`, that cannot make just a part of an array.

    Small ones are made whole. For the others each microbatch gets a key of its own, but only if all draws of one shape
    are cut alike: a checkpoint repeats a draw, and must get the same numbers.
    """
    alike: dict[tuple[int, ...], list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node.name == "random_bits" and not node.operands[0].shape and not has_formula(node.eqn):
            alike[node.results[0].shape].append(node)
    for nodes in alike.values():
        results = [x.results[0] for x in nodes]
        if len(set(map(kinds.made_as, results))) > 1 or max(x.nbytes for x in results) <= up_to:
            for node in nodes:
                kinds.ways.pop(node, None)


def small_bytes(seeds: Iterable[Value], activations: int, share: float) -> float:
    """A value is small if it is about the size of the batch itself, or of the activations of a few microbatches."""
    return max(8 * max(x.size for x in seeds), activations * min(4 * share, 1 / 16))
