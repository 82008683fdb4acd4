"""The one form of a loss whose parts add up to the large batch's:

    sum over the examples of a term / count  +  what depends on no example

The count is the batch's length times a constant, or a sum over the examples that no gradient passes through.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator

import jax.numpy as jnp

from accumax._forms.algebra import FIXED, TOTAL, Count, Flaw, Form, Term
from accumax._jaxpr.calls import bodies
from accumax._split.graph import Node, Value
from accumax._split.known import number
from accumax._util.sharding import Axes

_OVER_LENGTH = Term("total", degree=-1)
_OVER_COUNT = Term("total", is_divided=True)
_DEPTH = 12  # To which two counts are compared. Below that they must be computed from the very same values.


@dataclasses.dataclass(frozen=True)
class Mean:
    count: Count | None  # None if it is the batch's length times a constant.
    length: float | None  # That product, if the program shows it.

    def has_count_of(self, other: "Mean") -> bool:
        return (self.count and _recipe_of_count(self.count)) == (other.count and _recipe_of_count(other.count))


def as_mean(form: Form, axes: Axes) -> Mean | Flaw:
    """Return the mean that a value is, or why it is none. The devices along `axes` share the batch."""
    if form.flaw:
        return form.flaw
    if form.sources & {"max", "min"}:
        return Flaw("meet")
    terms = {x.as_total() for x in form.terms - {FIXED}}
    line = form.counts[-1].value.node if form.counts else None
    if not form.counts:
        if terms <= {_OVER_LENGTH}:
            return Mean(None, form.length)
        return Flaw("sum" if terms == {TOTAL} else "no mean")
    if len(set(map(_recipe_of_count, form.counts))) > 1 or terms == {_OVER_LENGTH, _OVER_COUNT}:
        return Flaw("counts", line)
    if terms != {_OVER_COUNT}:
        return Flaw("no mean", line)

    # A count is one number, and is computed apart from the loss. So it cannot be that of one branch, trip or device.
    readable = [x for x in form.counts if x.varies <= set(axes) and _is_always_computed(x.value)]
    if not readable or not form.varies & set(axes) <= readable[0].varies:
        return Flaw("counts", line)
    return Mean(readable[0], None)


def is_sum(form: Form) -> bool:
    return form.degree_as_total == 0


def _is_always_computed(value: Value) -> bool:
    return not any(scope.name in ("cond", "while") for scope in value.scope.path)


def _recipe_of_count(count: Count) -> Hashable:
    """Return what is equal for two counts only if one is a constant multiple of the other."""
    return recipe_of(summand_of(count)), count.varies


def summand_of(count: Count) -> Value:
    """Return the array that a count adds up, such as a mask."""
    sums = list(_sums_behind(count.value))
    return elements_of(sums[-1].operands[0] if sums else count.value)


def times_counted(count: Value) -> float:
    """Return what a count would be if that array were all ones."""
    return math.prod(x.operands[0].size / x.results[0].size for x in _sums_behind(count))


def before_pooling(count: Value) -> Value:
    """Return one device's own count, if this one is added up over devices."""
    while (node := elements_of(count).node) and node.name.startswith("psum"):
        count = node.operands[0]
    return count


def _sums_behind(value: Value) -> Iterator[Node]:
    while (node := elements_of(value).node) and node.name == "reduce_sum":
        yield node
        value = node.operands[0]


def elements_of(value: Value) -> Value:
    """Go back through casts and changes of shape."""
    while value.node and _keeps_elements(value, in_place=False):
        value = value.node.operands[0]
    return value


def recipe_of(value: Value) -> Hashable:
    return _recipe(value, _DEPTH, {})


def _recipe(value: Value, depth: int, known: dict[Value, Hashable]) -> Hashable:
    """Return how a value is computed, as nested tuples."""
    while value.node and _keeps_elements(value, in_place=True):
        value = value.node.operands[0]
    node = value.node
    if node is None:
        return value if number(value) is None else (number(value), value.shape)
    if not depth or not node.is_in_table or bodies(node.eqn):
        return value
    if value not in known:
        operands = tuple(_recipe(x, depth - 1, known) for x in node.operands)
        known[value] = node.name, str(node.eqn.params), node.results.index(value), operands
    return known[value]


def _keeps_elements(value: Value, in_place: bool) -> bool:
    """Return whether a value has the elements of its node's operand, each equally often, or even each in its place."""
    assert value.node
    node, operand = value.node, value.node.operands[0] if value.node.operands else value
    if node.name == "convert_element_type":
        old, new = operand.type.dtype, value.type.dtype
        return new != jnp.bool_ and (jnp.issubdtype(new, jnp.floating) or not jnp.issubdtype(old, jnp.inexact))
    is_plain_link = node.name == "enter" and node.scope.name in ("barrier", "split")
    moves_elements = node.name in ("broadcast_in_dim", "reshape", "squeeze", "transpose")
    return is_plain_link or (node.role == "view" and not (in_place and moves_elements))
