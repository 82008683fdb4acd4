"""The rewrites of a differentiated program, in their order."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from accumax._jaxpr.calls import Call, refs_of
from accumax._jaxpr.interpreter import Program, run, trace
from accumax._split.budget import choose_plan
from accumax._split.building import graph_of
from accumax._split.emitter import emit
from accumax._split.graph import Graph, Node, Value
from accumax._split.obstacles import Obstacle, nothing_to_tile
from accumax._split.passes import Passes
from accumax._split.remat import with_remat
from accumax._split.sinks import NO_SUMS, Sums, with_sinks
from accumax._split.slices import with_slices_moved
from accumax._split.slicing import Microbatches
from accumax._split.tiles import in_tiles
from accumax._util.checks import warn
from accumax._util.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """What is to be done to a program."""

    axes: tuple[int | None, ...] = ()  # For each input, its axis of examples.
    size: int | None = None
    max_array_bytes: int | None = None
    remat: bool = False
    devices: int = 1  # So many share the examples, where the types of the inputs may not say so.
    # `accumax.jit` has chosen the settings. It measures what they save, so nothing is refused.
    is_automatic: bool = False
    is_part: bool = False  # The program is a stage of another, or a tile.
    ceiling: float = math.inf  # Inside a tile, only arrays of fewer elements than the one it is cut from are cut again.

    def __call__(self, program: Program, args: Sequence[PyTree], sums: Sums = NO_SUMS) -> list[PyTree]:
        """Return the outputs of a program. One that has a sum at its position is added to it, and that returned.

        The splitter and the tiles each put a loop into the graph, whose body comes through here again.
        """
        if uses_refs(program):  # The backward rule of a `custom_vjp` may.
            return sums.added(run(program, args))
        graph, obstacle = self._in_microbatches(program, args, merges_terms=bool(sums.of))
        if graph is None and self.does_nothing_inside and not sums.of:
            return run(program, args)
        is_whole = graph is None
        graph = graph or self._with_slices_moved(graph_of(program, opens_splits=False), args)
        graph = self._with_nested_splits(graph)
        graph = in_tiles(graph, self.max_array_bytes, self.ceiling, self._of_tile)
        if is_whole:
            self._warn_if_nothing_is_saved(graph, obstacle)
        graph = with_sinks(graph, sums)
        graph = with_remat(graph) if self.remat else graph
        return emit(graph, args)

    @property
    def does_nothing_inside(self) -> bool:
        """Whether a part of the program that has no sums can run as it is."""
        return self.max_array_bytes is None and not self.remat

    def _in_microbatches(
        self, program: Program, args: Sequence[PyTree], merges_terms: bool
    ) -> tuple[Graph | None, Obstacle | None]:
        """Return a graph of one node, which runs the passes over the microbatches; or None to run the program whole."""
        axes = {i: axis for i, axis in enumerate(self.axes) if axis is not None}
        microbatches = Microbatches.along([(args[i], axis) for i, axis in axes.items()], self.size, self.devices)
        if microbatches.number == 1:
            return None, None
        merges_terms = merges_terms or self.max_array_bytes is not None
        plan, microbatches, obstacle, *_ = choose_plan(program, axes, microbatches, merges_terms=merges_terms)
        # With another remedy it is no loss to run as one batch.
        if obstacle and self.does_nothing_inside and not self.is_automatic:
            if obstacle.cost:
                raise ValueError(str(obstacle))
            warn(str(obstacle))
        if plan is None:
            return None, obstacle
        passes, whole = Passes(plan, microbatches, self._of_stage()), plan.graph
        inputs, outputs = ([Value(x.type, whole.top) for x in side] for side in (whole.inputs, whole.outputs))
        loop = Node.calling(passes, inputs, outputs, whole.top, name="loop")
        loop.has_effect = bool(whole.effects)
        return Graph(whole.top, inputs, [loop], outputs), obstacle

    def _with_slices_moved(self, graph: Graph, args: Sequence[PyTree]) -> Graph:
        moved = with_slices_moved(graph, self.max_array_bytes) if self.max_array_bytes else None
        # Tracing turns its new nodes into plain equations, through which tiles can go.
        return graph_of(trace(functools.partial(emit, moved), args).program, opens_splits=False) if moved else graph

    def _warn_if_nothing_is_saved(self, graph: Graph, obstacle: Obstacle | None) -> None:
        has_tiles = any(x.name == "loop" for x in graph.nodes)
        if self.is_part or self.is_automatic or self.remat or has_tiles or not self.max_array_bytes:
            return
        if reason := nothing_to_tile(graph, self.max_array_bytes):
            warn(f"{reason} {obstacle}" if obstacle else reason)

    def _with_nested_splits(self, graph: Graph) -> Graph:
        """Make each split call inside the program a loop, which takes sums, and which has our tiles if it has none."""

        def as_loop(node: Node) -> Node:
            call = None if node.function or node.is_link else Call.of(node.eqn)
            if not (call and isinstance(own := node.eqn.params.get("split"), Rewrite)):
                return node
            own = dataclasses.replace(own, max_array_bytes=own.max_array_bytes or self.max_array_bytes, is_part=True)
            loop = Node.calling(
                functools.partial(own, call.body), node.operands, node.results, node.scope, node, "loop"
            )
            loop.has_effect, loop.work = node.has_effect, node.work
            return loop

        return graph.with_nodes(map(as_loop, graph.nodes))

    def _of_stage(self) -> "Rewrite":
        return Rewrite(max_array_bytes=self.max_array_bytes, remat=self.remat, is_part=True)

    def _of_tile(self, ceiling: int) -> "Rewrite":
        return Rewrite(max_array_bytes=self.max_array_bytes, is_part=True, ceiling=ceiling)


def uses_refs(program: Program) -> bool:
    """Return whether a program reads or writes a ref outside its loops, whose order the graph does not record."""
    return any(refs_of(eqn) or ((call := Call.of(eqn)) and uses_refs(call.body)) for eqn in program.eqns)
