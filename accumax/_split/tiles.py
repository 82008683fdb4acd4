"""`max_array_bytes`: the splitter again, inside a microbatch, around each array that is still too large.

The largest arrays, and those of about their size, become *virtual*: they are never stored. A node that reads one and
gives something smaller is an *exit*. Exits that follow each other closely form a *region*, together with the nodes
between them and a copy of all that made their virtual operands. The region is split along the axis that takes the
fewest passes. So a backward pass recomputes the attention scores, a tile at a time, instead of keeping them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import cast

import jax
from jax.extend.core import JaxprEqn, Var

from accumax._jaxpr.interpreter import Program, as_shape
from accumax._split.budget import draw_whole
from accumax._split.emitter import Expand, rerun
from accumax._split.graph import LINKS, Graph, Node, Scope, Value
from accumax._split.kinds import Kinds
from accumax._split.passes import Runner
from accumax._split.plan import Plan, Planner
from accumax._split.slicing import Cut, Microbatches
from accumax._split.ties import with_ties
from accumax._util.sharding import as_axes, device_count, typed_spec
from accumax._util.trees import PyTree

_MAX_ROUNDS = 8  # Each takes on the next smaller arrays.
_MAX_PASSES = 8
_MAX_SHAPES = 3  # Of the virtual arrays of a region, whose axes are tried.


def in_tiles(program: Program, limit: int, expand: Expand) -> Program:
    """Return a program with the same results, in which arrays above `limit` bytes are cut wherever an axis serves."""
    graph, ceiling, rounds = with_ties(Graph(program)), math.inf, 0
    while rounds < _MAX_ROUNDS:
        kept = _kept(graph)
        candidates = [x for x in graph.values if x.size < ceiling and x not in kept and x.node and x.node.is_in_table]
        if not (sizes := [x.size for x in candidates if x.nbytes > limit]):
            break
        ceiling = max(sizes)
        if _Round(graph, {x for x in candidates if ceiling / 2 <= x.size <= ceiling}, limit, expand).rewrite():
            program, rounds = rerun(graph, expand), rounds + 1
            graph = with_ties(Graph(program))
    return program


def _kept(graph: Graph) -> set[Value]:
    """Return what is whole in any case: the outputs and their terms, views of the inputs, and what a loop takes."""
    kept, pending = set[Value](), list(graph.outputs)
    while pending:
        if (value := pending.pop()) not in kept:
            kept.add(value)
            if value.node and value.node.name in _TERMS:
                pending += [x for x in value.node.operands if len(x.readers) == 1]
    for node in graph.nodes:
        if not node.is_in_table and node.scope.name != "barrier" and not _is_residual(node):
            kept.update(node.operands)
    return kept | _given(graph)


def _given(graph: Graph) -> set[Value]:
    given = set(graph.inputs)
    for node in graph.nodes:
        is_view = (node.role == "view" or node.name == "enter") and node.operands[0] in given
        given.update(node.results if is_view and node.results[0].size <= node.operands[0].size else ())
    return given


_TERMS = ("add", "add_any", "carry", "convert_element_type", "leave", "reshape", "sharding_constraint", "transpose")


def _is_residual(node: Node) -> bool:
    """Recognise what a scan stacks only for other scans beside it to take apart, as a forward pass does."""
    if node.name != "leave" or node.scope.name != "scan" or node.results[0].outputs:
        return False
    return all(
        x.name == "enter" and x.scope.name == "scan" and x.scope.parent is node.scope.parent
        for x in node.results[0].readers
    )


def _source(node: Node) -> Value | None:
    """Return the operand of a link that only hands a value on: through a barrier, or from one scan to another."""
    before = node.operands[0].node if node.name == "enter" else None
    is_handed_on = node.scope.name == "barrier" or _is_residual(node) or (before and _is_residual(before))
    return node.operands[0] if is_handed_on else None


@dataclasses.dataclass(eq=False)
class _Region:
    own: set[Node]  # The exits and the nodes between them, which it replaces.
    copies: set[Node]

    @property
    def nodes(self) -> list[Node]:
        return sorted(self.own | self.copies, key=lambda x: x.number)


class _Round:
    """Replaces the regions of one set of virtual values by loops over tiles."""

    def __init__(self, graph: Graph, virtual: set[Value], limit: int, expand: Expand) -> None:
        self._graph, self._virtual, self._limit, self._expand = graph, virtual, limit, expand
        given = _given(graph)
        self._cheap: set[Value] = set()  # Masks, biases and broadcasts, which are made from far smaller arrays.
        for node in graph.nodes:
            if source := _source(node):
                for group in (self._virtual, self._cheap):
                    group.update(node.results if source in group else ())
            elif node.is_private:
                self._cheap.update(node.results)
            elif node.is_in_table and node.role != "product" and node.results[0].size > 1:
                is_cheap = all(x in self._cheap or 4 * x.size <= node.results[0].size for x in node.operands)
                # XLA folds a transpose into the product that reads it, but not through the edge of a loop.
                is_view = node.name == "transpose" and node.results[0] not in virtual and node.operands[0] in given
                self._cheap.update(node.results if is_cheap or is_view else ())

    def rewrite(self) -> bool:
        """Return whether anything has changed."""
        nodes, changed = list(self._graph.nodes), False
        order = {node: (node.number, 0, 0) for node in nodes}
        for regions, dependents in list(self._stretches()):
            end = max(x.number for region in regions for x in region.own)
            for region in regions:
                if replacement := self._tiled(region):
                    changed = True
                    # It runs where its last exit was, and whatever read an earlier one waits until then.
                    order |= {x: (end, 2, x.number) for x in dependents if x.number <= end and x in order}
                    order = {x: place for x, place in order.items() if x not in region.own}
                    order |= dict.fromkeys(replacement, (end, 1, 0))
        self._graph.nodes = sorted(order, key=order.__getitem__)
        self._graph.prune()
        return changed

    def _stretches(self) -> Iterator[tuple[list[_Region], set[Node]]]:
        """Yield the regions of each stretch of exits with no product or loop between them, and what depends on them."""
        regions: list[_Region] = []
        dependents: set[Node] = set()
        for node in self._graph.nodes:
            depends = any(x.node in dependents for x in node.operands)
            is_exit = (
                node.is_in_table
                and not node.is_private
                and not self._virtual.isdisjoint(node.operands)
                and not self._virtual.issuperset(node.results)
            )
            # The sum over the tiles must have the layout of the sum that it will join.
            is_exit |= node.name == "transpose" and any(node.operands[0].node in x.own for x in regions)
            region = self._region_of(node, dependents) if is_exit else None
            between = region.own.difference([node], *(x.own for x in regions)) if region else set()
            is_edge = (
                depends
                if node.scope.name == "barrier"
                else any(x.scope is not node.scope for x in itertools.islice(dependents, 1))
            )
            is_edge = is_edge or node.has_effect or (node.name in LINKS and node.scope.name != "barrier")
            if regions and (is_edge or any(x.role == "product" or not x.is_in_table for x in between)):
                yield regions, dependents
                regions, dependents, depends = [], set(), False
                region = self._region_of(node, dependents) if is_exit else None
            if region:
                joined = [x for x in regions if self._share(x, region)]
                own = region.own.union(*(x.own for x in joined))
                copies = region.copies.union(*(x.copies for x in joined))
                regions = [*(x for x in regions if x not in joined), _Region(own, copies)]
            if region or depends:
                dependents.add(node)
        if regions:
            yield regions, dependents

    def _share(self, first: _Region, second: _Region) -> bool:
        return bool(first.own & second.own) or any(
            x.results[0] not in self._cheap for x in first.copies & second.copies
        )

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
        """Return the node that replaces a region, after any links that it needs; or None if no axis serves."""
        last = max(region.own, key=lambda x: x.number)
        made = {x for node in region.nodes for x in node.results}
        read = dict.fromkeys(x for node in region.nodes for x in node.operands)
        inputs = [x for x in read if x not in made and x.constant is None]
        # A later region may copy a node of this one, and then reads its operands too.
        inner = {x for x in region.own if self._virtual.isdisjoint(x.results) and self._cheap.isdisjoint(x.results)}
        results = (x for node in region.nodes if node in region.own for x in node.results)
        outputs = [x for x in results if x.outputs or not inner.issuperset(x.readers)]
        if not (found := self._plan(_as_program(region.nodes, inputs, outputs))):
            return None
        links: list[Node] = []
        operands = [_brought_into(last.scope, x, links) for x in inputs]
        run_tiles = functools.partial(Runner(self._expand, is_inner=True).run, found[0], microbatches=found[1], sums={})
        node = dataclasses.replace(last, name="tiles", tie=None, operands=operands, results=outputs, function=run_tiles)
        for x in outputs:
            x.node = node
        return [*links, node]

    def _plan(self, program: Program) -> tuple[Plan, Microbatches] | None:
        """Try each axis of the largest arrays. Take the one that leaves least whole, and then the fewest passes."""
        graph = with_ties(Graph(program))
        values = sorted(graph.values, key=lambda x: (-x.size, -x.nbytes))
        largest = list({x.shape: x for x in reversed(values) if 2 * x.size >= values[0].size}.values())[::-1]
        options: list[tuple[tuple[int, ...], Plan, Microbatches]] = []
        for seed, axis in ((x, axis) for x in largest[:_MAX_SHAPES] for axis in range(len(x.shape))):
            runs = device_count(seed.type.sharding.mesh, as_axes(typed_spec(as_shape(seed.type))[axis]))
            if (length := seed.shape[axis]) <= runs:
                continue
            kinds = Kinds(graph, {seed: Cut(axis, runs)})
            draw_whole(graph, kinds, math.inf)
            planner = Planner(graph, kinds, kinds.cuts, self._limit, runs_layers=False)
            # Nothing is saved where the operands or the results are as large, as in an optimizer's update.
            edges = [x.size for x in (*graph.inputs, *graph.outputs) if x in kinds.cuts]
            if planner.passes > _MAX_PASSES or max(edges, default=0) >= seed.size:
                continue
            whole = (plan := planner.plan()).whole_values() - set(graph.outputs)
            tile = max((x.nbytes for x in values if x in kinds.cuts and x not in whole), default=0)
            if seed not in whole and tile > self._limit:
                size = max(length * self._limit // tile // runs, 1) * runs
                left = max([self._limit, tile * size // length, *(x.nbytes for x in whole)])
                options.append(((left, planner.passes, -length), plan, Microbatches.in_runs(length, size, runs)))
        return min(options, key=lambda x: x[0])[1:] if options else None


def _as_program(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Program:
    variables = {x: Var(x.type) for x in inputs}
    constants, eqns = dict[Var, PyTree](), list[JaxprEqn]()
    for node in nodes:
        for x in (x for x in node.operands if x.constant is not None and x not in variables):
            constants[variables.setdefault(x, Var(x.type))] = x.constant
        if node.name in LINKS:
            variables[node.results[0]] = variables[node.operands[0]]
        else:
            variables |= {x: Var(x.type) for x in node.results}
            source = node.origin.source_info.replace(name_stack=node.name_stack)
            invars, outvars = ([variables[x] for x in side] for side in (node.operands, node.results))
            eqns.append(node.eqn.replace(invars=[*invars], outvars=outvars, source_info=source))
    return Program([variables[x] for x in inputs], eqns, [variables[x] for x in outputs], constants)


def _brought_into(scope: Scope, value: Value, links: list[Node]) -> Value:
    """Return a value as `scope` can read it. One of an earlier scan is stacked there, and scanned over here."""
    if not value.scope.path or value.scope in scope.path:
        return value
    source = cast(Node, value.node)

    def link(name: str, operand: Value, result: Value, of: Scope) -> Node:
        node = dataclasses.replace(source, name=name, operands=[operand], results=[result], scope=of, function=None)
        result.node = node
        links.append(node)
        return node

    if source.name == "enter" and source.scope is value.scope:
        stack = source.operands[0]
    elif leave := next((x for x in value.readers if x.name == "leave" and x.scope is value.scope), None):
        stack = leave.results[0]
    else:
        parent = value.scope.parent or scope
        shape = value.scope.trips // parent.trips, *value.shape
        stack = Value(jax.ShapeDtypeStruct(shape, value.type.dtype), parent)
        value.readers.append(link("leave", value, stack, value.scope))
    later = scope.path[len(value.scope.path) - 1]
    link("enter", stack, inside := Value(value.type, later), later)
    return inside
