"""Which values a microbatch has a part or a term of, and how each node is run on them.

The kinds spread from the batch along the table of axes, forwards and then backwards. Any choice that the table allows
gives the right result; a poor one costs only memory or passes.
"""

import collections
import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, cast

from jax.extend.core import JaxprEqn

from accumax._jaxpr.axes import Combination, Factor, Group, Place, in_blocks
from accumax._jaxpr.calls import Scan
from accumax._jaxpr.interpreter import Program, as_shape
from accumax._jaxpr.primitives import groups
from accumax._jaxpr.sinks import summed_carries
from accumax._split.graph import LINKS, Graph, Node, Value
from accumax._split.kernels import kernel_groups
from accumax._split.known import counts_along
from accumax._split.slicing import Cut
from accumax._split.ties import with_ties
from accumax._util.dtypes import casts_only_round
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
        self._pinned: set[Node] = set()  # These comparisons read the value that they are tied to from storage.
        self._nodes = {x.number: x for x in graph.nodes}
        self._forward: list[int] = []
        self._backward: list[tuple[Value, Cut]] = []
        for value, cut in seeds.items():
            self._mark(value, cut)
        for value, cut in seeds.items():
            self._trace_back(value, cut)
        self._spread_cuts()
        self._pin_ties(graph)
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
        if reader.tie in self._pinned and value.node and value.node.tie is not reader.tie:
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

    def _pin_ties(self, graph: Graph) -> None:
        """Where the examples meet inside a tie, its operands are gathered once, and all its nodes read those."""
        ties: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            if node.tie:
                ties[node.tie].append(node)
        for comparison, nodes in ties.items():
            meetings = list(filter(self.is_meeting, nodes))
            if meetings:
                self._pinned.add(comparison)
            for node in meetings:
                if node in self.ways and not all(isinstance(x, Cut) for x in self.ways[node].results):
                    del self.ways[node]

    def is_meeting(self, node: Node) -> bool:
        """Recognise a node that combines the examples, or that needs all of them."""
        way = self.ways.get(node)
        marked = [i for i, x in enumerate(node.operands) if x in self.cuts]
        if not (way and marked):
            return bool(marked)
        takes_parts = all(way.operands[i] == self.cuts[node.operands[i]] for i in marked)
        return not (takes_parts and all(isinstance(x, Cut) for x in way.results))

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
            linear = _passes_terms_on(node, node.operands.index(value), is_eager)
            if linear and (is_eager or all(self.hands_on(node.operands[i], "sum", node) for i in linear)):
                kinds: list[Kind] = ["sum" if i in linear else "whole" for i in range(len(node.operands))]
                self.ways[node] = Way(kinds, ["sum" for _ in node.results])
                pending += node.results


def labelled(
    program: Program,
    cuts: Mapping[int, Cut],
    closed: Collection[JaxprEqn] = (),
    merges_terms: bool = False,
    ties: bool = True,
) -> tuple[Graph, Kinds]:
    """Return a program's graph and its kinds. `cuts` go by the positions of the inputs that have examples."""
    graph = with_ties(Graph(program, closed)) if ties else Graph(program, closed)
    kinds = Kinds(graph, {graph.inputs[i]: cut for i, cut in cuts.items()}, merges_terms)
    # A loop over the examples is cut like any primitive, so it must be a single node.
    maps = [x.eqn for x in kinds.stuck if x.name == "enter" and (scan := Scan.of(x.eqn)) and _is_map(scan)]
    return labelled(program, cuts, {*closed, *maps}, merges_terms, ties) if maps else (graph, kinds)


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


def examples_in_a_block(node: Node, slot: int, cut: Cut) -> int:
    """Return how many consecutive examples a node that has no way must get together to have one, or else 1.

    That is so for a kernel that works on blocks of 128 rows, or for `x.reshape(-1, 8, width)`.
    """
    for group in _groups_of(node):
        own = group.places[slot]
        if isinstance(own, Factor) and own.axis == cut.axis and own.before and cut.outer % own.before == 0:
            return own.after // math.gcd(own.after, cut.inner)
    return 1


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
        if node.scope.name == "shard_map":
            yield in_blocks(operands, results, axis)
        elif node.scope.name == "while":  # Under `vmap`, its test has the leading axes of what it carries.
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


def _passes_terms_on(node: Node, operand: int, is_eager: bool) -> Sequence[int]:
    """Return the operands, this one among them, whose terms a node turns into a term of its results.

    Return none to complete the sum first. Unless it is eager, a term passes only nodes that cost next to nothing.
    """
    positions, types = range(len(node.operands)), [x.type for x in (*node.operands, *node.results)]
    if node.name == "carry":
        is_tested_apart = any(x.shape for x in node.operands[2:])  # As in a while loop under `vmap`.
        return (0, 1) if operand < 2 and not is_tested_apart else ()
    if node.name in LINKS:
        return positions if node.name == "leave" else ()
    linear = next((positions[x] for x in node.traits.linear if operand in positions[x]), ())
    if node.role == "addition":
        return linear
    if not casts_only_round(x.dtype for x in [*(types[i] for i in linear), types[-1]]):
        return ()
    if node.name == "reduce_scatter":  # It leaves each device a smaller sum to keep.
        return linear
    if node.role in ("product", "transfer") or node.name == "gather":  # A gather may fill in what is out of range.
        return ()
    is_narrowing = types[-1].dtype.itemsize < types[0].dtype.itemsize
    is_free = node.role == "view" and node.name != "broadcast_in_dim" and not is_narrowing
    return linear if is_eager or is_free else ()
