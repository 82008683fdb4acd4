"""The form of every value of a program, found by following its graph from the inputs.

The splitter needs none of this. It is for results that are computed apart and then joined, as the calls of a window
and the devices along an `axis_name` are. Those add up to the large batch's only if the loss has the right form.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from accumax._forms import algebra, guards
from accumax._forms.algebra import FIXED, OWN, TOTAL, Count, Flaw, Form, Term, met, with_flaw
from accumax._forms.growth import Growth, is_alike_for_all_examples
from accumax._split.graph import LINKS, Graph, Node, Value
from accumax._split.kinds import Kinds
from accumax._split.known import is_zero, number
from accumax._split.slicing import Cut
from accumax._split.ways import WHOLE, Kind
from accumax._util.checks import is_traced
from accumax._util.sharding import Axes, as_axes

_MAX_SWEEPS = 16  # Over a program with loops. A form that still changes then is given up on.


class Roles(NamedTuple):
    """What the inputs and constants of a graph are."""

    data: Collection[Value]  # These may differ from example to example.
    trained: Collection[Value]
    size: int  # Of the batch.
    axes: Axes  # Each device along these has examples of its own.
    # Totals, such as BatchNorm's, that each call is to take over its own examples. They count as fixed.
    statistics: Collection[Value] = ()


class Reading:
    def __init__(self, graph: Graph, kinds: Kinds, growth: Growth, roles: Roles) -> None:
        self._kinds, self._growth, self._roles = kinds, growth, roles
        self._forms: dict[Value, Form] = {}
        changed = self._sweep(graph.nodes)
        has_loops = any(x.name == "carry" for x in graph.nodes)
        for _ in range(_MAX_SWEEPS if has_loops else 0):
            if not (changed := self._sweep(graph.nodes)):
                break
        self._unsettled = changed[0] if has_loops and changed else None

    def of(self, value: Value) -> Form:
        if self._unsettled:
            return met(self._unsettled)
        divergence = self._growth.divergence
        return with_flaw(self._form(value), Flaw("length", divergence) if divergence else None)

    def _sweep(self, nodes: Sequence[Node]) -> list[Node]:
        """Work out the forms of all results once more, and return the nodes for which they have changed."""
        changed = []
        for node in nodes:
            found = dict(zip(node.results, self._of_results(node), strict=True))
            if any(self._forms.get(value) != form for value, form in found.items()):
                changed.append(node)
            self._forms |= found
        return changed

    def _form(self, value: Value) -> Form:
        if value.node:  # On the first sweep, what a loop carries back is not known yet, and counts as zero.
            return self._forms.get(value) or Form(frozenset(), is_whole=True)
        if value not in self._forms:
            self._forms[value] = self._of_leaf(value)
        return self._forms[value]

    def _of_leaf(self, value: Value) -> Form:
        """Return the form of an input or a constant."""
        cut, is_whole = self._kinds.cuts.get(value), _has_whole_dtype(value)
        if cut and value in self._roles.data:
            return Form(frozenset([OWN]), is_whole=is_whole, varies=frozenset(self._roles.axes))
        if value.constant is None or is_traced(value.constant):
            return Form(is_trained=value in self._roles.trained, is_whole=is_whole)
        if known := self._of_number(value):
            return known
        flaw = None if self._growth.is_same_constant(value, cut) else Flaw("length", next(iter(value.readers), None))
        return Form(flaw=flaw, is_whole=is_whole)

    def _of_number(self, value: Value) -> Form | None:
        """Return the form of a value that is known to be a number times a power of the batch's length."""
        if (degree := self._growth.degree(value)) is None or (known := number(value)) is None:
            return None
        return Form(frozenset([Term("fixed", degree)] if known else []), is_whole=float(known).is_integer())

    def _of_results(self, node: Node) -> list[Form]:
        way = self._kinds.ways.get(node)
        wanted: Sequence[Kind] = way.operands if way else [WHOLE for _ in node.operands]
        operands = [self._as_operand(node, x, kind) for x, kind in zip(node.operands, wanted, strict=True)]
        if way and way.column is not None:
            operands[1] = algebra.added([self._form(x) for x in _other_columns(node.operands[1], way.column)])
        if node.name == "leave" and node.scope.index:  # A branch is a choice, like `select_n`.
            operands.insert(0, self._as_operand(node, node.scope.index, WHOLE))

        meeting = next((x for x in operands if "met" in x.sources), None)
        if meeting:
            forms = [Form(meeting.terms, meeting.flaw)] * len(node.results)
        elif way and any(isinstance(x, Cut) for x in wanted):
            forms = [self._combined(node, operands, wanted, kind) for kind in way.results]
        else:
            forms = [self._computed(node, operands)] * len(node.results)
        return [self._finished(node, operands, *pair) for pair in zip(node.results, forms, strict=True)]

    def _as_operand(self, node: Node, value: Value, kind: Kind) -> Form:
        """Return the form of an operand, as a node that takes it in this kind sees it."""
        form, cut = self._form(value), self._kinds.cuts.get(value)
        if node.role == "draw":
            return form
        if "own" in form.sources and kind != cut:
            return dataclasses.replace(met(node), varies=form.varies)
        if isinstance(kind, Cut) and "own" not in form.sources and not self._is_alike_for_all(value, kind):
            return with_flaw(form, Flaw("place", node))
        return form

    def _is_alike_for_all(self, value: Value, cut: Cut) -> bool:
        """Return whether a value that follows from no example is the same for each, as a broadcast is."""
        if value.node is None:
            return value.constant is not None and is_alike_for_all_examples(value, cut)
        counts_examples = value.node.name == "iota" and value.node.eqn.params["dimension"] == cut.axis
        return self._kinds.made_as(value) == cut and not counts_examples

    def _combined(self, node: Node, operands: Sequence[Form], wanted: Sequence[Kind], kind: Kind) -> Form:
        """Return the form of one result of a node that runs along the examples."""
        # A scatter, or a loop over the examples, adds its terms to an operand.
        starts = [x for x, own in zip(operands, wanted, strict=False) if own == "sum"]
        if starts:
            operands = [Form.of() if own == "sum" else x for x, own in zip(operands, wanted, strict=True)]
        form = self._computed(node, operands)
        if kind == "sum":
            return algebra.added([algebra.summed(form, node), *starts])
        return form if isinstance(kind, Cut) or kind == "whole" else algebra.extreme(form, kind, node)

    def _computed(self, node: Node, forms: Sequence[Form]) -> Form:
        """Return the form of what a node computes, before it combines the examples."""
        if node.role == "draw":
            return self._drawn(node, forms)
        if found := _of_extreme(node, forms) or guards.guarded(node, forms) or self._across_devices(node, forms):
            return found
        if _is_same_value(node):
            return forms[0]
        is_choice = node.name == "select_n" or (node.name == "leave" and node.scope.index is not None)
        if is_choice and forms[0].if_zero is not None and len(forms) == 3:
            return guards.chosen(forms[0], forms[1:])
        if node.name == "integer_pow" and node.eqn.params["y"] == -1:
            return algebra.reciprocal(forms[0], node)
        if node.name == "mul" or (node.name == "div" and _is_inexact(node.results[0])):
            return self._scaled(node, *forms)

        # A node is a product of one factor for each set of operands that it is linear in, and of one for the others.
        positions = range(len(forms))
        of_operands = positions[len(forms) - len(node.operands) :]  # The index of a branch comes before them.
        linear = [of_operands[x] for x in linear_operands(node)]
        others = [forms[i] for i in positions if not any(i in x for x in linear)]
        factors = [algebra.added([forms[i] for i in x]) for x in linear]
        factors += [algebra.any_function(others, node)] if others or not linear else []
        return functools.reduce(lambda x, y: algebra.multiplied(x, y, node), factors)

    def _drawn(self, node: Node, forms: Sequence[Form]) -> Form:
        """An example gets other random numbers at another place of the batch, but they are distributed alike."""
        form = algebra.any_function([Form(x.terms, counts=x.counts) for x in forms], node)
        flaws = [x.flaw for x, value in zip(forms, node.operands, strict=True) if x.flaw and _is_inexact(value)]
        has_examples = any(x in self._kinds.cuts or self._growth.grown_axes(x) for x in node.results)
        form = algebra.any_function([form, Form.of(OWN)], node) if has_examples and form.is_separate else form
        return with_flaw(form, next(iter(flaws), None))

    def _across_devices(self, node: Node, forms: Sequence[Form]) -> Form | None:
        """A collective among the devices that share the batch may add up totals, but not examples or their means."""
        joined = _named_axes(node) & set(self._roles.axes)
        mixes_examples = any("own" in x.sources for x in forms) and node.name.startswith(("psum", "pmax", "pmin"))
        mixes_means = any(count.varies & joined for x in forms for count in x.counts)
        return met(node) if joined and (mixes_examples or mixes_means) else None

    def _scaled(self, node: Node, first: Form, second: Form) -> Form:
        """Return the form of a product or a quotient."""
        is_quotient, factor = node.name == "div", second
        if is_quotient:
            # Both may be statistics that count as fixed, such as a masked BatchNorm's sum and its count.
            are_statistics = first.is_fixed and second.sources == {"fixed"} and first.degree_as_total == 0
            factor = algebra.reciprocal(Form(second.terms) if are_statistics else second, node)
            if second.count and "total" in first.sources and not second.count.varies <= first.varies:
                return met(node)
        form = algebra.multiplied(first, factor, node)

        for own, other, value in ((first, second, node.operands[1]), (second, first, node.operands[0])):
            if not other.is_fixed or other.count or (is_quotient and own is second):
                continue
            if own.count:
                return dataclasses.replace(form, count=own.count)
            if (known := number(value)) and own.sources - {"fixed"}:
                return self._with_length(form, own, other, known if is_quotient else 1 / known, is_quotient)
        return form

    def _with_length(self, form: Form, before: Form, by: Form, divisor: float, is_quotient: bool) -> Form:
        """Record the number that a value has been divided by, if that is a multiple of the batch's length."""
        times = divisor / self._roles.size
        is_multiple = round(times) >= 1 and abs(times - round(times)) < 1e-2 * times
        length = form.length or (round(times) * self._roles.size if is_multiple else None)
        if self._growth.is_known:
            grows = by.terms == {Term("fixed", 1 if is_quotient else -1)}
            return dataclasses.replace(form, length=length) if grows else form
        # A function that takes batches of just one length has no other to disagree with.
        if is_multiple and TOTAL in before.terms:
            terms = frozenset(x._replace(degree=x.degree - 1) for x in form.terms)
            return dataclasses.replace(form, terms=terms, length=length)
        return form

    def _finished(self, node: Node, operands: Sequence[Form], result: Value, form: Form) -> Form:
        """Add what is known of the result itself to the form that its operands give it."""
        is_from_numbers = all(x.is_fixed and not x.is_trained for x in operands) and result.size == 1
        is_unclear = form.flaw or len(form.terms) > 1
        if is_from_numbers and is_unclear and self._has_no_threshold(node) and (known := self._of_number(result)):
            return known  # Such as `jnp.maximum(len(x), 1)`, or the product of a shape.
        if {"own", "total"} <= form.sources:  # Such as `x - x.mean()`.
            form = met(node)
        if not self._follows_only_examples(node, result):
            form = with_flaw(form, Flaw("length", node))

        is_trained = any(x.is_trained for x in operands) and (node.has_own_derivative or _passes_gradient(node, result))
        keeps_whole = node.name != "div" and (node.role in ("view", "move", "choice") or bool(linear_operands(node)))
        is_whole = _has_whole_dtype(result) or (keeps_whole and all(x.is_whole for x in operands))
        varies = _varies(node, result, frozenset().union(*(x.varies for x in operands)))
        # An effect runs just once, so like a trained value, its result cannot be computed apart as a count.
        form = dataclasses.replace(form, is_trained=is_trained or node.has_effect, is_whole=is_whole, varies=varies)

        degree = form.degree_as_total
        is_count = degree is not None and "total" in form.sources and result.size == 1 and not form.is_trained
        if is_count and degree is not None and not form.count:
            form = dataclasses.replace(form, count=Count(result, degree, varies))
        if result in self._roles.statistics and "met" not in form.sources:
            fixed = frozenset(x._replace(source="fixed", degree=x.degree + (x.source == "total")) for x in form.terms)
            form = dataclasses.replace(form, terms=fixed)
        return form

    def _has_no_threshold(self, node: Node) -> bool:
        """Two lengths cannot show what `jnp.minimum(len(x), 100)` does at a third. A bound of at most 1 is harmless."""
        if node.name == "reduce_prod":
            return True
        degrees = [self._growth.degree(x) for x in node.operands]
        bounds = [number(x) for x, degree in zip(node.operands, degrees, strict=True) if degree == 0]
        return None not in degrees and all(x is not None and abs(x) <= 1 for x in bounds)

    def _follows_only_examples(self, node: Node, result: Value) -> bool:
        """Return whether nothing of a node changes with the length of the batch, except its axis of examples."""
        cut = self._kinds.cuts.get(result)
        grows_elsewhere = any(not cut or axis != cut.axis for axis in self._growth.grown_axes(result))
        return node.role == "draw" or (not grows_elsewhere and self._growth.has_same_settings(node))


def _is_inexact(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.type, "dtype", bool), jnp.inexact)


def _has_whole_dtype(value: Value) -> bool:
    return not _is_inexact(value) or is_zero(value)


def _passes_gradient(node: Node, result: Value) -> bool:
    return _is_inexact(result) and node.name != "stop_gradient"


def _is_same_value(node: Node) -> bool:
    """Recognise a view or a link. A cast is one unless it drops a fraction, or all but whether it is 0."""
    if node.name == "convert_element_type":
        (operand,), (result,) = node.operands, node.results
        is_to_bool = result.type.dtype == jnp.bool_ and operand.type.dtype != jnp.bool_
        return _is_inexact(result) or not (_is_inexact(operand) or is_to_bool)
    is_plain_link = node.name in ("enter", "leave") and node.scope.name in ("barrier", "split", "shard_map")
    return node.role == "view" or is_plain_link


def linear_operands(node: Node) -> tuple[slice, ...]:
    if node.name == "carry":  # Its third operand is the test of a while loop.
        return (slice(2),)
    if node.name in LINKS:
        return (slice(None),)
    drops_a_part = node.name in ("convert_element_type", "div") and not _is_same_value(node)
    return () if drops_a_part else node.traits.linear


def _of_extreme(node: Node, forms: Sequence[Form]) -> Form | None:
    """An extreme over the examples stays one only through a view, or through a further extreme of its kind."""
    for which in ("max", "min"):
        if any(which in x.sources for x in forms):
            keeps_it = _is_same_value(node) or node.name in (*LINKS, which, f"reduce_{which}", f"p{which}")
            has_no_other = all(x.terms <= {FIXED, Term(which)} for x in forms)
            return algebra.added(forms) if keeps_it and has_no_other else met(node)
    return None


def _named_axes(node: Node) -> set[Hashable]:
    if node.role != "transfer" and node.name != "axis_index":
        return set()
    return {x for x in as_axes(node.eqn.params.get("axes", node.eqn.params.get("axis_name"))) if not isinstance(x, int)}


def _varies(node: Node, result: Value, given: frozenset[Hashable]) -> frozenset[Hashable]:
    """Return the mesh axes and the loops along which a result may differ, given those of its operands."""
    scope = node.scope
    if node.name in LINKS and scope.name in ("scan", "while"):
        return given | {scope} if result.scope is scope else given - {scope}
    if node.name in LINKS and scope.name == "shard_map":
        spec = scope.eqn.params["in_specs" if node.name == "enter" else "out_specs"][node.position]
        axes = {axis for entry in getattr(spec, "partitions", spec) for axis in as_axes(entry)}
        return given | axes if node.name == "enter" else given - axes
    is_pooling = node.name.startswith(("psum", "pmax", "pmin", "all_gather"))
    return given - _named_axes(node) if is_pooling else given | _named_axes(node)


def _other_columns(indices: Value, column: int) -> list[Value]:
    """Return the arrays that some indices were joined from, without the one that counts the examples."""
    while indices.node and indices.node.name in ("enter", "pvary", "convert_element_type"):
        indices = indices.node.operands[0]
    node = indices.node
    if node and node.name == "concatenate" and len(node.operands) == indices.shape[-1]:
        return [x for i, x in enumerate(node.operands) if i != column]
    return [] if indices.shape[-1] == 1 else [indices]
