"""Which values a microbatch has a part or a term of, and how each node is run on them.

The kinds spread from the batch along the table of axes, forwards and then backwards. Any choice that the table allows
gives the right result; a poor one costs only memory or passes.
"""

import collections
import heapq
from collections.abc import Collection, Mapping

from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import Scan
from accumax._jaxpr.interpreter import Program
from accumax._split.building import graph_of
from accumax._split.graph import Graph, Node, Value
from accumax._split.sinks import carries_only_sums
from accumax._split.slicing import Cut
from accumax._split.ties import with_ties
from accumax._split.ways import Kind, Way, keeps_shards, passes_terms_on, way_through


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
        self._forward: list[int] = []  # A heap of the numbers of the nodes whose operands have been marked.
        self._backward: list[tuple[Value, Cut]] = []  # Operands that a way needs cut.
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
        is_read_on_every_trip = reader.scope is not value.scope and not reader.is_link
        return isinstance(kind, Cut) or (value.is_read_once and not is_read_on_every_trip)

    def _spread_cuts(self) -> None:
        """Go forwards as far as possible, then backwards, and only then guess."""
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
        marked = [i for i, x in enumerate(node.operands) if x in self.cuts]
        largest_first = sorted(marked, key=lambda i: -node.operands[i].nbytes)
        ways = (way_through(node, i, self.cuts[node.operands[i]]) for i in largest_first)
        if way := next(filter(None, ways), None):
            self._take(node, way)
        else:
            self.stuck.append(node)

    def _trace_back(self, value: Value, cut: Cut) -> None:
        """A cotangent or a dropout mask has an axis of examples, though it was computed from none."""
        if (node := value.node) and node not in self.ways:
            slot = len(node.operands) + node.results.index(value)
            if way := way_through(node, slot, cut):
                self._take(node, way)

    def _take(self, node: Node, way: Way) -> None:
        """Give a node its way, and spread that to the nodes before and after it."""
        self.ways[node] = way
        for value, kind in zip(node.operands, way.operands, strict=True):
            if isinstance(kind, Cut):
                self._backward.append((value, kind))
        for value, kind in zip(node.results, way.results, strict=True):
            if isinstance(kind, Cut):
                self._mark(value, kind)

    def _guess(self, node: Node) -> None:
        """After a roll or a sort of the examples, take the axis of the same length for theirs."""
        source = max((x for x in node.operands if x in self.cuts), key=lambda x: x.nbytes)
        cut = self.cuts[source]
        for value in () if node in self.ways else node.results:
            if alike := [axis for axis, length in enumerate(value.shape) if length == source.shape[cut.axis]]:
                guess = cut if cut.axis in alike else cut._replace(axis=alike[0])
                if keeps_shards(value, guess):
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
        """Let linear nodes work on terms, so that fewer sums have to be carried."""
        pending = [x for node in self.ways for x in node.results if self.made_as(x) == "sum"]
        while pending:
            value = pending.pop()
            node = value.readers[0] if value.readers else None
            if not node or node in self.ways or not self.hands_on(value, "sum", node):
                continue
            # Outside a loop, a sum that is complete costs no more to work on than a term would. Inside one, it would
            # first have to be stacked.
            is_eager = merges or node.scope.is_control_flow
            linear = passes_terms_on(node, node.operands.index(value), is_eager)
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
    graph = graph_of(program, closed)
    graph = with_ties(graph) if ties else graph
    kinds = Kinds(graph, {graph.inputs[i]: cut for i, cut in cuts.items()}, merges_terms)
    # A loop over the examples is cut like any primitive, so it must be a single node.
    maps = [x.eqn for x in kinds.stuck if x.name == "enter" and (scan := Scan.of(x.eqn)) and carries_only_sums(scan)]
    return labelled(program, cuts, {*closed, *maps}, merges_terms, ties) if maps else (graph, kinds)
