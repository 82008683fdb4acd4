"""Which values a microbatch has a part or a term of, and how each node is run on them.

The kinds spread from the batch along the table of axes, forwards and then backwards. Any choice that the table allows
gives the right result; a poor one costs only memory or passes.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, cast

from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import Scan
from accumax._jaxpr.interpreter import Program, as_shape
from accumax._jaxpr.sinks import summed_carries
from accumax._split.axes import Combination, Factor, Group, Place, groups, in_blocks
from accumax._split.graph import LINKS, Graph, Node, Value, counts_along
from accumax._split.kernels import kernel_groups
from accumax._split.slicing import Cut
from accumax._util.dtypes import casts_only_round, is_inexact
from accumax._util.sharding import as_axes, device_count, typed_spec

Kind: TypeAlias = Literal["whole"] | Cut | Combination
"""What a microbatch has of a value: all of it, its own part, or one term of a sum, a maximum or a minimum."""

WHOLE: Kind = "whole"


class Way(NamedTuple):
    """How a node runs on one microbatch."""

    operands: Sequence[Kind]
    results: Sequence[Kind]
    column: int | None = None  # Of the indices of a gather or a scatter: the one that counts the examples.


class Kinds:
    """The way of every node that can run on a microbatch.

    With `merges_terms`, every linear node passes a term on, so that each output is completed as one sum.
    """

    def __init__(self, graph: Graph, seeds: Mapping[Value, Cut], merges_terms: bool = False) -> None:
        self.ways: dict[Node, Way] = {}
        self.cuts: dict[Value, Cut] = {}  # Where a value has the examples, even if it must be made whole.
        self.stuck: list[Node] = []  # These have no way, though an operand has examples.
        self._nodes = {x.number: x for x in graph.nodes}
        self._forward: list[int] = []
        self._backward: list[tuple[Value, Cut]] = []
        for value, cut in seeds.items():
            self._mark(value, cut)
        for value, cut in seeds.items():
            self._trace_back(value, cut)
        self._spread_cuts()
        self._spread_terms(merges_terms)

    def made_as(self, value: Value) -> Kind:
        """Return the kind in which a microbatch can compute a value."""
        way = self.ways.get(value.node) if value.node else None
        return way.results[value.node.results.index(value)] if way and value.node else "whole"

    def hands_on(self, value: Value, kind: Kind, reader: Node) -> bool:
        """Return whether a reader gets a value from the same microbatch, with no need to complete it first.

        A term goes only to its one reader. Each term is rounded by itself, so in `c + f(c)` the rounded terms of `c`
        would not cancel those of `f(c)` as the rounded `c` does.
        """
        if kind == "whole" or self.made_as(value) != kind:
            return False
        is_read_once = len(value.readers) + value.outputs == 1 and (reader.scope is value.scope or reader.name in LINKS)
        return isinstance(kind, Cut) or is_read_once

    def _spread_cuts(self) -> None:
        guesses = 0
        while True:
            if self._forward:
                self._follow(self._nodes[heapq.heappop(self._forward)])
            elif self._backward:
                value, cut = self._backward.pop()
                if self._mark(value, cut):
                    self._trace_back(value, cut)
            elif guesses < len(self.stuck):
                self._guess(self.stuck[guesses])
                guesses += 1
            else:
                self.stuck = [x for x in dict.fromkeys(self.stuck) if x not in self.ways]
                return

    def _mark(self, value: Value, cut: Cut) -> bool:
        if value in self.cuts:
            return False
        self.cuts[value] = cut
        for reader in value.readers:
            heapq.heappush(self._forward, reader.number)
        return True

    def _follow(self, node: Node) -> None:
        if node in self.ways:
            return
        # Where the operands disagree, as in `q @ d.T`, the largest keeps its cut and the others are gathered.
        marked = sorted((-x.nbytes, i) for i, x in enumerate(node.operands) if x in self.cuts)
        found = (way_through(node, i, self.cuts[node.operands[i]]) for _, i in marked)
        if not self._take(node, next(filter(None, found), None)):
            self.stuck.append(node)

    def _trace_back(self, value: Value, cut: Cut) -> None:
        """A cotangent or a dropout mask has an axis of examples, though it was computed from none."""
        if (node := value.node) and node not in self.ways:
            self._take(node, way_through(node, len(node.operands) + node.results.index(value), cut))

    def _take(self, node: Node, way: Way | None) -> bool:
        if way:
            self.ways[node] = way
            self._backward += [
                (x, kind) for x, kind in zip(node.operands, way.operands, strict=True) if isinstance(kind, Cut)
            ]
            for value, kind in zip(node.results, way.results, strict=True):
                if isinstance(kind, Cut):
                    self._mark(value, kind)
        return way is not None

    def _guess(self, node: Node) -> None:
        """After a roll or a sort of the examples, take the axis of the same length for theirs."""
        source = max((x for x in node.operands if x in self.cuts), key=lambda x: x.nbytes)
        cut = self.cuts[source]
        for value in () if node in self.ways else node.results:
            alike = [axis for axis, length in enumerate(value.shape) if length == source.shape[cut.axis]]
            guess = cut._replace(axis=cut.axis if cut.axis in alike or not alike else alike[0])
            if alike and _keeps_shards(value, guess):
                self._mark(value, guess)

    def _spread_terms(self, merges: bool) -> None:
        pending = [x for node in self.ways for x in node.results if self.made_as(x) == "sum"]
        while pending:
            value = pending.pop()
            node = value.readers[0] if value.readers else None
            if not node or node in self.ways or not self.hands_on(value, "sum", node):
                continue
            # Outside a loop, a sum that is complete costs no more to work on than a term would. Inside one, it would
            # first have to be stacked.
            is_eager = merges or node.scope.is_control_flow
            linear = _linear_in(node, node.operands.index(value), is_eager)
            if linear and (is_eager or all(self.hands_on(node.operands[i], "sum", node) for i in linear)):
                kinds: list[Kind] = ["sum" if i in linear else "whole" for i in range(len(node.operands))]
                self.ways[node] = Way(kinds, ["sum" for _ in node.results])
                pending += node.results


def labelled(
    program: Program, cuts: Mapping[int, Cut], closed: Collection[JaxprEqn] = (), merges_terms: bool = False
) -> tuple[Graph, Kinds]:
    """Return a program's graph and its kinds. `cuts` go by the positions of the inputs that have examples."""
    graph = Graph(program, closed)
    kinds = Kinds(graph, {graph.inputs[i]: cut for i, cut in cuts.items()}, merges_terms)
    # A loop over the examples is cut like any primitive, so it must be a single node.
    maps = [x.eqn for x in kinds.stuck if x.name == "enter" and (scan := Scan.of(x.eqn)) and _is_map(scan)]
    return labelled(program, cuts, {*closed, *maps}, merges_terms) if maps else (graph, kinds)


def way_through(node: Node, slot: int, cut: Cut) -> Way | None:
    """Return the way in which a node runs if this one of its operands, or of the results after them, is cut so."""
    values = [*node.operands, *node.results]
    for group in _groups_of(node):
        places = group.places
        own = places[slot]
        if not isinstance(own, Factor) or own.axis != cut.axis or not own.before:
            continue
        if cut.outer % own.before or cut.inner % own.after:
            continue
        if group.column is not None and not counts_along(node.operands[1], cast(int, group.operands[1]), group.column):
            continue
        outer, inner = cut.outer // own.before, cut.inner // own.after
        kinds: list[Kind] = []
        for x in places:
            kinds.append(Cut(int(x.axis), outer * x.before, inner * x.after) if isinstance(x, Factor) else x or WHOLE)
        if all(map(_keeps_shards, values, kinds)):
            return Way(kinds[: len(node.operands)], kinds[len(node.operands) :], group.column)
    return None


def _keeps_shards(value: Value, kind: Kind) -> bool:
    """Under explicit axes, a part must take as much from one device as from another."""
    if not isinstance(kind, Cut):
        return True
    if value.type.sharding.mesh.empty:
        return kind.outer > 0
    spec = typed_spec(as_shape(value.type))
    return kind.outer > 0 and kind.outer % device_count(value.type.sharding.mesh, as_axes(spec[kind.axis])) == 0


def _groups_of(node: Node) -> Iterable[Group]:
    if node.has_effect:
        return ()
    if node.name in LINKS:
        return _link_groups(node)
    if scan := Scan.of(node.eqn):
        return _map_groups(node, scan)
    return kernel_groups(node.eqn) if node.name == "pallas_call" else groups(node.eqn)


def _link_groups(node: Node) -> Iterator[Group]:
    operands, results = ([x.shape for x in side] for side in (node.operands, node.results))
    # Only a scan's links change the rank, by the leading axis of its trips.
    for axis in range(rank := min(len(operands[0]), len(results[0]))):
        if node.scope.kind == "shard_map":
            yield in_blocks(operands, results, axis)
        elif node.scope.kind == "while":  # Under `vmap`, its test has the leading axes of what it carries.
            yield Group([axis, axis, axis if axis < len(operands[2]) else None], [axis, axis])
        else:
            yield Group([axis + len(x) - rank for x in operands], [axis + len(x) - rank for x in results])


def _map_groups(node: Node, scan: Scan) -> Iterator[Group]:
    """A scan that carries nothing but sums, such as `lax.map` and its gradient, can run on a part of its trips."""
    if _is_map(scan):
        count = len(scan.carried)
        operands: list[Place] = [
            0 if i in scan.scanned else "sum" if i in scan.carried else None for i in range(len(node.operands))
        ]
        yield Group(operands, ["sum" if i < count else 0 for i in range(len(node.results))])


def _is_map(scan: Scan) -> bool:
    return len(summed_carries(scan)) == len(scan.carried)


_ADDITIONS = ("add", "add_any", "reduce_scatter")
_MOVES = (*_ADDITIONS, "copy", "reshape", "reshard", "sharding_constraint", "squeeze", "transpose")
_LINEAR = ("broadcast_in_dim", "concatenate", "neg", "pad", "reduce_sum", "rev", "slice", "split", "sub")


_WITH_INDICES = {"scatter-add": (0, 2), "select_n": (1, 2)}


def _linear_in(node: Node, operand: int, is_eager: bool) -> Sequence[int]:
    """Return the operands, this one among them, in which a node is linear together. Return none to complete the sum."""
    types, everything = [x.type for x in (*node.operands, *node.results)], range(len(node.operands))
    if node.name == "carry":
        return (0, 1) if operand < 2 and not any(x.shape for x in node.operands[2:]) else ()
    if node.name in LINKS:
        return everything if node.name == "leave" else ()
    if is_eager and node.name in _WITH_INDICES and operand in (linear := _WITH_INDICES[node.name]):
        return linear if len(node.operands) == 3 and is_inexact(as_shape(types[-1])) else ()
    if not casts_only_round(x.dtype for x in types):
        return everything if node.name in ("add", "add_any") else ()
    if node.name == "convert_element_type":
        return everything if is_eager or types[1].dtype.itemsize >= types[0].dtype.itemsize else ()
    if node.name == "mul" or (node.name == "div" and operand == 0):
        return [operand] if is_eager else ()
    return everything if node.name in _MOVES or (is_eager and node.name in _LINEAR) else ()
