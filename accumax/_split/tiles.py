"""`max_array_bytes`: the splitter again, inside a microbatch, around each array that is still too large.

The largest arrays, and those of about their size, become *virtual*: they are never stored. A node that reads one and
gives something smaller is an *exit*. Exits that follow each other closely form a *region*, together with the nodes
between them and a copy of all that made their virtual operands. The region is split along the axis that takes the
fewest passes. So a backward pass recomputes the attention scores, a tile at a time, instead of keeping them.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from accumax._jaxpr.interpreter import as_shape
from accumax._split.graph import Graph, Node, Value, extracted, given_values, unique
from accumax._split.kinds import Kinds
from accumax._split.passes import Finish, Passes
from accumax._split.plan import Plan
from accumax._split.planner import Planner
from accumax._split.residuals import brought_into, is_residual
from accumax._split.slicing import Cut, Microbatches
from accumax._split.ties import with_ties
from accumax._util.sharding import as_axes, device_count, typed_spec

_MAX_ROUNDS = 8  # Each takes on the next smaller arrays.
_MAX_PASSES = 8
_MAX_SHAPES = 3  # Of the virtual arrays of a region, whose axes are tried.


def in_tiles(graph: Graph, limit: int | None, ceiling: float, inside: Callable[[int], Finish]) -> Graph:
    """Return a graph with the same results, in which arrays above `limit` bytes are cut wherever an axis serves.

    Only arrays of fewer than `ceiling` elements are. `inside` gives the rewrites for the tiles of an array of a size.
    """
    rounds, outer = 0, ceiling

    def of_tiles(size: int) -> Finish:
        """A region may copy an array that the loop around it has cut already. Its tiles must not start over on that."""
        return inside(size if size < outer else int(ceiling))

    while limit is not None and rounds < _MAX_ROUNDS:
        if not any(x.size < ceiling and x.nbytes > limit for x in graph.values):
            break
        kept = _kept(graph := with_ties(graph))
        candidates = [x for x in graph.values if x.size < ceiling and x not in kept and x.node and x.node.is_in_table]
        if not (sizes := [x.size for x in candidates if x.nbytes > limit]):
            break
        ceiling = max(sizes)
        virtual = {x for x in candidates if ceiling / 2 <= x.size <= ceiling}
        if tiled := _Round(graph, virtual, limit, of_tiles).rewritten():
            graph, rounds = tiled, rounds + 1
    return graph


def _kept(graph: Graph) -> set[Value]:
    """Return what is whole in any case: the outputs and their terms, views of the inputs, and what a loop takes."""
    kept, pending = set[Value](), list(graph.outputs)
    while pending:
        if (value := pending.pop()) not in kept:
            kept.add(value)
            if value.node and value.node.name in _TERMS:
                pending += [x for x in value.node.operands if len(x.readers) == 1]
    for node in graph.nodes:
        if not node.is_in_table and node.scope.name != "barrier" and not is_residual(node):
            kept.update(node.operands)
    return kept | given_values(graph)


_TERMS = ("add", "add_any", "carry", "convert_element_type", "leave", "reshape", "sharding_constraint", "transpose")


def _source(node: Node) -> Value | None:
    """Return the operand of a link that only hands a value on: through a barrier, or from one scan to another."""
    before = node.operands[0].node if node.name == "enter" else None
    is_handed_on = node.scope.name == "barrier" or is_residual(node) or (before and is_residual(before))
    return node.operands[0] if is_handed_on else None


@dataclasses.dataclass(eq=False)
class _Region:
    own: set[Node]  # The exits and the nodes between them, which it replaces.
    copies: set[Node]

    @property
    def nodes(self) -> list[Node]:
        return sorted(self.own | self.copies, key=lambda x: x.number)


class _Tiling(NamedTuple):
    """One way to cut a region. The first three say how good it is."""

    largest: int  # The bytes of the largest array that is left.
    passes: int
    shortness: int  # Of the axis that is cut. A longer one gives tiles that are nearer to the limit.
    plan: Plan
    tiles: Microbatches
    size: int  # Of the array that is cut.


class _Round:
    """Replaces the regions of one set of virtual values by loops over tiles."""

    def __init__(self, graph: Graph, virtual: set[Value], limit: int, inside: Callable[[int], Finish]) -> None:
        self._graph, self._virtual, self._limit, self._inside = graph, virtual, limit, inside
        self._cheap: set[Value] = set()  # Masks, biases and broadcasts, which are made from far smaller arrays.
        given = given_values(graph)
        for node in graph.nodes:
            if source := _source(node):
                for group in (self._virtual, self._cheap):
                    group.update(node.results if source in group else ())
            elif node.is_private or self._is_cheap(node, given):
                self._cheap.update(node.results)

    def _is_cheap(self, node: Node, given: Collection[Value]) -> bool:
        if not node.is_in_table or node.role == "product" or (result := node.results[0]).size <= 1:
            return False
        # XLA folds a transpose into the product that reads it, but not through the edge of a loop.
        is_folded = node.name == "transpose" and result not in self._virtual and node.operands[0] in given
        return is_folded or all(x in self._cheap or 4 * x.size <= result.size for x in node.operands)

    def rewritten(self) -> Graph | None:
        """Return the graph with its loops over tiles, or None if no region has an axis to cut."""
        order = {node: (node.number, 0, 0) for node in self._graph.nodes}
        has_changed = False
        for regions, dependents in list(self._stretches()):
            end = max(x.number for region in regions for x in region.own)
            for region in regions:
                if replacement := self._tiled(region):
                    has_changed = True
                    # It runs where its last exit was, and whatever read an earlier one waits until then.
                    order |= {x: (end, 2, x.number) for x in dependents if x.number <= end and x in order}
                    order = {x: place for x, place in order.items() if x not in region.own}
                    order |= dict.fromkeys(replacement, (end, 1, 0))
        return self._graph.with_nodes(sorted(order, key=order.__getitem__)) if has_changed else None

    def _stretches(self) -> Iterator[tuple[list[_Region], set[Node]]]:
        """Yield the regions of each stretch of exits with no product or loop between them, and what depends on them."""
        regions: list[_Region] = []
        dependents: set[Node] = set()
        for node in self._graph.nodes:
            is_exit = self._is_exit(node, regions)
            region = self._region_of(node, dependents) if is_exit else None
            if regions and self._ends_stretch(node, region, regions, dependents):
                yield regions, dependents
                regions, dependents = [], set()
                region = self._region_of(node, dependents) if is_exit else None
            if region:
                joined = [x for x in regions if self._share(x, region)]
                own = region.own.union(*(x.own for x in joined))
                copies = region.copies.union(*(x.copies for x in joined))
                regions = [*(x for x in regions if x not in joined), _Region(own, copies)]
            if region or any(x.node in dependents for x in node.operands):
                dependents.add(node)
        if regions:
            yield regions, dependents

    def _is_exit(self, node: Node, regions: Collection[_Region]) -> bool:
        if node.name == "transpose" and any(node.operands[0].node in x.own for x in regions):
            return True  # The sum over the tiles must have the layout of the sum that it will join.
        leaves_virtual = not self._virtual.isdisjoint(node.operands) and not self._virtual.issuperset(node.results)
        return leaves_virtual and node.is_in_table and not node.is_private

    def _ends_stretch(
        self, node: Node, region: _Region | None, regions: Collection[_Region], dependents: Collection[Node]
    ) -> bool:
        """A stretch ends at the edge of a scope, at an effect, and where a product or a loop lies between two exits."""
        if node.scope.name == "barrier":
            return any(x.node in dependents for x in node.operands)
        is_in_another_scope = any(x.scope is not node.scope for x in itertools.islice(dependents, 1))
        between = region.own.difference([node], *(x.own for x in regions)) if region else set()
        is_costly = any(x.role == "product" or not x.is_in_table for x in between)
        return is_in_another_scope or node.has_effect or node.is_link or is_costly

    def _share(self, first: _Region, second: _Region) -> bool:
        """Return whether two regions have an exit in common, or would both recompute something that is not cheap."""
        shared_copies = first.copies & second.copies
        return bool(first.own & second.own) or any(x.results[0] not in self._cheap for x in shared_copies)

    def _region_of(self, exit_: Node, dependents: Collection[Node]) -> _Region:
        """Return an exit with the nodes that lead to it from those before, and what makes their virtual operands."""
        own, copies, pending = {exit_}, set[Node](), list(exit_.operands)
        while pending:
            value = pending.pop()
            is_copied = value in self._virtual or value in self._cheap
            if (node := value.node) and node not in own and node not in copies and (is_copied or node in dependents):
                (copies if is_copied else own).add(node)
                pending += node.operands
        return _Region(own, copies)

    def _tiled(self, region: _Region) -> list[Node] | None:
        """Return the loop that replaces a region, after any links that it needs; or None if no axis serves."""
        nodes, last = region.nodes, max(region.own, key=lambda x: x.number)
        made = {x for node in nodes for x in node.results}
        inputs = [x for x in unique(x for node in nodes for x in node.operands) if x not in made and x.constant is None]
        # A later region may copy a node of this one, and then reads its operands too.
        never_copied = {x for x in region.own if not any(y in self._virtual or y in self._cheap for y in x.results)}
        results = [x for node in nodes if node in region.own for x in node.results]
        outputs = [x for x in results if x.outputs or not never_copied.issuperset(x.readers)]
        tilings = self._tilings(with_ties(extracted(nodes, inputs, outputs)))
        if not (best := min(tilings, key=lambda x: x[:3], default=None)):
            return None
        links: list[Node] = []
        operands = [brought_into(last.scope, x, links) for x in inputs]
        passes = Passes(best.plan, best.tiles, self._inside(best.size))
        loop = Node.calling(passes, operands, outputs, last.scope, last, "loop")
        loop.work = best.plan.multiplications
        return [*links, loop]

    def _tilings(self, graph: Graph) -> Iterator[_Tiling]:
        """Try each axis of the largest arrays of a region, with one array for each shape."""
        values = sorted(graph.values, key=lambda x: (-x.size, -x.nbytes))
        largest: dict[tuple[int, ...], Value] = {}
        for value in (x for x in values if 2 * x.size >= values[0].size):
            largest.setdefault(value.shape, value)
        for seed in list(largest.values())[:_MAX_SHAPES]:
            yield from filter(None, (self._tiling(graph, seed, axis) for axis in range(len(seed.shape))))

    def _tiling(self, graph: Graph, seed: Value, axis: int) -> _Tiling | None:
        runs = device_count(seed.type.sharding.mesh, as_axes(typed_spec(as_shape(seed.type))[axis]))
        if (length := seed.shape[axis]) <= runs:
            return None
        kinds = Kinds(graph, {seed: Cut(axis, runs)})
        planner = Planner(graph, kinds, kinds.cuts, self._limit, runs_layers=False)
        # Nothing is saved where the operands or the results are as large, as in an optimizer's update.
        edges = [x.size for x in (*graph.inputs, *graph.outputs) if x in kinds.cuts]
        if planner.passes > _MAX_PASSES or max(edges, default=0) >= seed.size:
            return None
        plan = planner.plan()
        whole = plan.whole_values() - set(graph.outputs)
        cut_bytes = max((x.nbytes for x in graph.values if x in kinds.cuts and x not in whole), default=0)
        if seed in whole or cut_bytes <= self._limit:
            return None
        size = max(length * self._limit // cut_bytes // runs, 1) * runs
        largest = max([self._limit, cut_bytes * size // length, *(x.nbytes for x in whole)])
        return _Tiling(largest, planner.passes, -length, plan, Microbatches.in_runs(length, size, runs), seed.size)
