"""Adding the outputs of a program into sums, without ever storing them whole.

The program is a backward pass that JAX made. For most gradients XLA fuses `sum + gradient` into the kernel that
computes it. Two things defeat that: a loop stacks, or adds up, the gradients of its trips before anything else can read
them, and the gradient of a lookup is scattered into a table of zeros.

So each output gets a *sink*, which says where it is to be added, and the sink is moved up the graph by identities of
addition:

    a + b                           add a, and add b
    a cast, a sharding constraint   add the operand
    what a scan stacks              carry the sum, and add trip i into its slice i
    what a scan adds up             add where it starts, then carry the sum and add the term of each trip
    what a loop of ours gives       hand it the sum
    rows scattered into x           add x, and scatter the rows into the sum

A sink moves only past a value that has one reader. In `c + f(c)`, the program rounds `c` once for both readers. Were
`c` added by its terms, `f(c)` would cancel the rounded `c` and not those, and the rounding would be left as the result.
Where no identity applies, the value is added as it is, so a form that is not understood costs only memory.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._jaxpr.calls import Scan
from accumax._jaxpr.interpreter import as_shape
from accumax._jaxpr.scatters import scattered_rows, scatters_rows
from accumax._split.building import graph_of
from accumax._split.graph import Graph, Node, Scope, Value, units_of
from accumax._split.known import is_zero
from accumax._util.dtypes import casts_only_round, is_narrow
from accumax._util.rounding import seed_of
from accumax._util.sharding import device_count
from accumax._util.sums import MAX_TERMS, Sum, zeros_for_sum

MAX_TRIPS, MIN_BYTES = 256, 2**20


class Sums(NamedTuple):
    """What some outputs of a program are added to, by their positions."""

    of: Mapping[int, Sum]
    repeats: int = 1  # How often the loops around the program run it into the same sums.

    def added(self, outputs: Sequence[Array]) -> list[Array]:
        """Return the outputs of the program, with each that has a sum added to it as it is."""
        return [self.of[i].plus(x) if i in self.of else x for i, x in enumerate(outputs)]

    def suit(self, trips: int, size: int) -> bool:
        """Return whether a loop in the program may add its trips straight into a sum of so many elements.

        Each trip rounds the sum that it adds into, and thousands of like terms all round the same way. So a loop adds
        up its trips in a float32 array of its own, unless they are few and that array would be large.
        """
        return trips <= MAX_TRIPS and trips * self.repeats <= MAX_TERMS and 4 * size >= MIN_BYTES


NO_SUMS = Sums({})


def with_sinks(graph: Graph, sums: Sums) -> Graph:
    """Return a graph in which each output that has a sum is added to it, and gives way to the total."""
    if not sums.of:
        return graph
    adder = _Adder(_Moves(graph), sums)
    totals = {i: _Total(x, Value(jax.typeof(x.total), graph.top, x.total)) for i, x in sums.of.items()}
    for position, total in totals.items():
        adder.plant(graph.outputs[position], _Sink(total, graph.top))
    nodes = adder.with_additions(graph.nodes, graph.top)
    return graph.with_nodes(nodes, [totals[i].current if i in totals else x for i, x in enumerate(graph.outputs)])


def carries_only_sums(scan: Scan) -> bool:
    """Return whether each trip of a scan adds a term to all that it carries, and reads them in no other way."""
    body = graph_of(scan.body, opens_splits=False)
    starts = [body.inputs[i] for i in scan.carried]
    moves = _Moves(body, starts)
    return all(moves.is_summed(start, end) for start, end in zip(starts, body.outputs, strict=False))


class _Moves:
    """Which values a sink is moved past. That is worth it only on the way to a loop or a scatter."""

    def __init__(self, graph: Graph, carried: Sequence[Value] = ()) -> None:
        self.terms: dict[Value, Sequence[Value]] = {}  # For each such value, the operands to add in its place.
        self._carried = {x for x in carried if x.is_read_once}
        carries = [x for x in graph.nodes if x.name == "carry" and x.scope.name == "scan"]
        self._carried |= {x.results[0] for x in carries if x.results[0].is_read_once}
        self._study(graph.nodes, graph.top)

    def _study(self, nodes: Sequence[Node], scope: Scope) -> None:
        for unit, own in units_of(nodes, scope).items():
            if isinstance(unit, Node) or unit.name == "barrier":
                for node in own:
                    self._study_node(node)
            elif unit.name == "scan":
                self._study(own, unit)
                for link in (x for x in own if x.scope is unit):
                    if link.name == "leave":
                        self._move_past(link.results[0], [])
                    elif link.name == "carry" and self.is_summed(link.results[0], link.operands[1]):
                        self._move_past(link.results[1], link.operands[:1])

    def _study_node(self, node: Node) -> None:
        if node.name == "loop":
            for result in node.results:
                self._move_past(result, [])
        elif node.name == "scatter-add" and scatters_rows(node.eqn):
            self._move_past(node.results[0], node.operands[:1])
        elif _is_sum_of_operands(node):
            leading_on = [x for x in node.operands if self._leads_on(x) and x.scope is node.results[0].scope]
            if leading_on and not self._is_reduced_together(node):
                self._move_past(node.results[0], node.operands)

    def _move_past(self, value: Value, terms: Sequence[Value]) -> None:
        if value.is_read_once:
            self.terms[value] = terms

    def _leads_on(self, value: Value) -> bool:
        return value in self.terms or value in self._carried

    def summands(self, value: Value, scope: Scope) -> list[Value]:
        """Return the values that a sink in this scope passes on its way up, and those at which it comes to rest."""
        found = [value]
        for x in found:
            found.extend(self.terms.get(x, ()) if x.scope is scope else ())
        return found

    def is_summed(self, start: Value, end: Value) -> bool:
        """Return whether a carried value comes out of a trip as it went in, plus a term."""
        return start in self._carried and start in self.summands(end, start.scope)

    def _is_reduced_together(self, node: Node) -> bool:
        """Recognise the two gradients of a tied table on a mesh. Added apart, each would take a collective."""
        mesh = node.results[0].type.sharding.mesh
        others = [x for x in node.operands if not (x.node and x.node.name == "scatter-add" and x in self.terms)]
        is_tied = 0 < len(others) < len(node.operands) and not any(map(self._leads_on, others))
        return is_tied and device_count(mesh, mesh.auto_axes) > 1


def _is_sum_of_operands(node: Node) -> bool:
    is_view = node.name in ("convert_element_type", "copy", "sharding_constraint") or node.scope.name == "barrier"
    if not (is_view or node.role == "addition"):
        return False
    types = [x.type for x in (*node.operands, *node.results)]
    are_alike = all((x.shape, x.sharding) == (types[0].shape, types[0].sharding) for x in types)
    return are_alike and (node.name != "convert_element_type" or casts_only_round(x.dtype for x in types))


@dataclasses.dataclass(eq=False)
class _Total:
    """A sum, and the value that holds it after the additions so far."""

    how: Sum
    current: Value


class _Sink(NamedTuple):
    """Where a value is added."""

    total: _Total
    scope: Scope  # The value is added once each time this runs.
    slices: tuple[Scope, ...] = ()  # The scans whose trips index the total.
    trips: int = 1  # How many terms the other scans around it add to each element.


class _Adder:
    """Plants the sinks, and then puts a node for each addition into the graph."""

    def __init__(self, moves: _Moves, sums: Sums) -> None:
        self._moves, self._sums = moves, sums
        self._sinks: dict[tuple[Scope, Value], list[_Sink]] = collections.defaultdict(list)
        self._carried: dict[Scope, dict[_Total, None]] = collections.defaultdict(dict)  # For each scan.
        self._apart: dict[Value, _Total] = {}  # For a sum that a scan adds up in an array of its own.
        self._trip: dict[Scope, Value] = {}

    def plant(self, value: Value, sink: _Sink, carried: Value | None = None) -> None:
        """Move a sink up from a value, and record each place at which it adds. What a scan has `carried` in is none."""
        for term in self._moves.summands(value, sink.scope):
            node = term.node if term in self._moves.terms and term.scope is sink.scope else None
            if term is carried or is_zero(term) or (node and _is_sum_of_operands(node)):
                continue
            if node and node.name == "leave":
                self._enter(node, node.operands[0], sink._replace(slices=(*sink.slices, node.scope)))
            elif node and node.name == "carry":
                self._enter_sum(node, sink)
            else:
                self._sinks[sink.scope, term].append(sink)

    def _enter(self, link: Node, value: Value, sink: _Sink, carried: Value | None = None) -> None:
        self._carried[link.scope][sink.total] = None
        self.plant(value, sink._replace(scope=link.scope), carried)

    def _enter_sum(self, carry: Node, sink: _Sink) -> None:
        inside, last = carry.results
        trips = sink.trips * carry.scope.length
        if not self._sums.suit(trips, last.size):
            self._sinks[sink.scope, last].append(sink)
            own = self._apart[last] = _Total(Sum(jnp.zeros(())), last)
            sink, trips = _Sink(own, sink.scope), carry.scope.length
        self._enter(carry, carry.operands[1], sink._replace(trips=trips), inside)

    def with_additions(self, nodes: Sequence[Node], scope: Scope) -> list[Node]:
        """Return the nodes in a scope, with each addition right after what gives its term."""
        made = {x for node in nodes for x in node.results}
        given = [value for own, value in self._sinks if own is scope and value not in made]
        found = [node for value in given for node in self._additions(value, scope)]
        for unit, own in units_of(nodes, scope).items():
            if isinstance(unit, Scope) and unit in self._carried:
                found += self._through_scan(unit, own)
            else:
                found += self._into_loop(unit) if isinstance(unit, Node) and unit.name == "loop" else own
            results = [x for node in own for x in node.results if x.scope is scope]
            found += [node for value in results for node in self._additions(value, scope)]
        return found

    def _through_scan(self, scan: Scope, nodes: Sequence[Node]) -> list[Node]:
        """Make a scan carry the totals that it adds into, and scan over the numbers of its trips."""
        outside, like = scan.parent or scan, next(x for x in nodes if x.scope is scan and x.is_link)

        def link(name: str, operand: Value, *results: Value) -> Node:
            return dataclasses.replace(like, name=name, operands=[operand], results=list(results))

        numbers = Value(jax.ShapeDtypeStruct((scan.length,), jnp.int32), outside)
        before = [Node.calling(lambda _: [jnp.arange(scan.length, dtype=jnp.int32)], [], [numbers], outside, like)]
        self._trip[scan] = Value(jax.ShapeDtypeStruct((), jnp.int32), scan)
        carries: dict[_Total, Node] = {}
        for total in self._carried[scan]:
            if self._apart.get(total.current) is total:
                shape = as_shape(total.current.type)
                total.current = Value(shape, outside)
                before += [Node.calling(lambda _, x=shape: [zeros_for_sum(x)], [], [total.current], outside, like)]
            aval = total.current.type
            carries[total] = link("carry", total.current, Value(aval, scan), Value(aval, outside))
            total.current = carries[total].results[0]

        links = [link("enter", numbers, self._trip[scan]), *carries.values()]
        body = self.with_additions(nodes, scan)
        for total, carry in carries.items():
            carry.operands.append(total.current)
            total.current = carry.results[1]
        return [*before, *links, *body]

    def _additions(self, value: Value, scope: Scope) -> list[Node]:
        source = value.node
        sinks = self._sinks.pop((scope, value), [])
        if source and source.name == "scatter-add" and value in self._moves.terms and value.scope is scope:
            rows = functools.partial(scattered_rows, source.eqn)
            return [self._adding([x], source.operands[1:], lambda y, z: [z[0].plus(rows(*y))], source) for x in sinks]
        term = self._apart[value].current if value in self._apart else value
        return [self._adding([x], [term], lambda y, z: [z[0].plus(y[0])], source) for x in sinks]

    def _into_loop(self, loop: Node) -> list[Node]:
        """Hand a loop the sums of its results. Where two of them have the same sum, the second is added afterwards."""
        sinks: dict[int, _Sink] = {}
        for i, value in enumerate(loop.results):
            own = self._sinks.get((loop.scope, value), []) if value in self._moves.terms else []
            if own and all(x.total is not own[0].total for x in sinks.values()):
                sinks[i] = own.pop()
        if not sinks or not (run := loop.function):
            return [loop]
        repeats = self._sums.repeats * max(x.trips for x in sinks.values())
        others = [i for i in range(len(loop.results)) if i not in sinks]

        def run_into(operands: Sequence[Array], sums: Sequence[Sum]) -> list[Array]:
            results = run(operands, Sums(dict(zip(sinks, sums, strict=True)), repeats))
            return [results[i] for i in (*sinks, *others)]

        node = self._adding(list(sinks.values()), loop.operands, run_into, loop, [loop.results[i] for i in others])
        node.has_effect = loop.has_effect
        return [node]

    def _adding(
        self,
        sinks: Sequence[_Sink],
        operands: Sequence[Value],
        add: Callable[[Sequence[Array], Sequence[Sum]], Sequence[Array]],
        like: Node | None,
        others: Sequence[Value] = (),
    ) -> Node:
        """Return the node that moves some totals on. `add(operands, sums)` returns their new values, and `others`."""
        scope = sinks[0].scope
        scans = [x for x in scope.path if x in self._trip]

        def function(inputs: Sequence[Array]) -> list[Array]:
            remaining = iter(inputs)
            trips = {scan: next(remaining) for scan in scans}
            totals = [next(remaining) for _ in sinks]
            indices = [[trips[scan] for scan in sink.slices] for sink in sinks]
            sums = [
                _sum_at(sink.total.how, total, index, list(trips.values()))
                for sink, total, index in zip(sinks, totals, indices, strict=True)
            ]
            results = list(add(list(remaining), sums))
            return [*map(_with_slice, totals, indices, results), *results[len(sinks) :]]

        inputs = [*(self._trip[x] for x in scans), *(x.total.current for x in sinks), *operands]
        for sink in sinks:
            sink.total.current = Value(sink.total.current.type, scope)
        return Node.calling(function, inputs, [*(x.total.current for x in sinks), *others], scope, like)


def _sum_at(how: Sum, total: Array, index: Sequence[Array], trips: Sequence[Array]) -> Sum:
    """Return a slice of a total as a sum. If it is rounded stochastically, each trip has a seed of its own."""
    for i in index:
        total = lax.dynamic_index_in_dim(total, i, keepdims=False, allow_negative_indices=False)
    return how._replace(total=total, seed=seed_of(how.seed, *trips) if is_narrow(total) else 0)


def _with_slice(total: Array, index: Sequence[Array], new: Array) -> Array:
    if not index:
        return new
    part = lax.dynamic_index_in_dim(total, index[0], keepdims=False, allow_negative_indices=False)
    part = _with_slice(part, index[1:], new)
    return lax.dynamic_update_index_in_dim(total, part, index[0], 0, allow_negative_indices=False)
