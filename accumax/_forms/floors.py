"""What a mean divides by where its count is 0: its *floor*.

A call that counts nothing may have terms all the same (see `masks.py`). If its loss is their sum over the floor, that
loss times the floor is its share of the large batch's. A loss that would divide by 0 is given a floor.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from accumax._forms.algebra import FIXED, Count, Form
from accumax._forms.guards import EPSILON_OF_WHOLE
from accumax._forms.means import times_counted
from accumax._jaxpr.calls import Call, Scan, bind_through, within
from accumax._jaxpr.interpreter import Program, Rule, bind
from accumax._split.graph import Value, upstream
from accumax._split.known import number
from accumax._util.trees import PyTree

Guards: TypeAlias = Mapping[JaxprEqn, float]
"""For some divisions of a program, what they are to divide by in the place of 0."""

# A weight decay is multiplied by the floor too, though it should have no weight. Rounding hides a floor like this one.
_TINY = 2.0**-24
_LARGE = 2.0**20  # No guard makes a difference to this count.


class Floor(NamedTuple):
    value: float = 0  # It is 0 if the terms of a call that counts nothing cannot be had from its loss.
    guards: Guards = MappingProxyType({})


def floor_of(
    loss: Value, count: Count, form_of: Callable[[Value], Form], program: Program, own: Callable[[Value], Value | None]
) -> Floor:
    """Return the floor of a mean. `own` finds a value of its graph again in that of the `program` which will run."""
    divided = [x for x in upstream([loss]) if form_of(x).counts]
    quotients = [own(x) for x in divided if _is_quotient(x, form_of)]
    counts = [own(x.value) for x in (count, *form_of(loss).counts)]
    if None in (*quotients, *counts) or any(_is_switched_off(x, form_of) for x in divided):
        return Floor()
    divisions = [_Division.of(x, [y for y in counts if y]) for x in quotients if x]

    has_decay = FIXED in form_of(loss).terms
    floor = max(x.floor for x in divisions) or (_TINY if has_decay else 1)
    guards = {x.eqn: floor * x.scale for x in divisions if not x.floor}
    # One equation may make several quotients, if it is in a function that is called more than once.
    floors = [x.floor or guards[x.eqn] / x.scale for x in divisions]
    are_alike = all(math.isclose(x, floor, rel_tol=1e-4) for x in floors)
    may_overflow = floor < 1 and any(x.type.dtype == jnp.float16 for x in divided)
    weighs_decay = has_decay and floor > EPSILON_OF_WHOLE
    if not are_alike or may_overflow or weighs_decay or not guards.keys() <= set(_within_reach(program)):
        return Floor()
    return Floor(floor, guards)


class _Division(NamedTuple):
    """A division by a count. A number that the program does not show is NaN."""

    eqn: JaxprEqn
    scale: float  # The divisor is this multiple of the count.
    floor: float

    @classmethod
    def of(cls, quotient: Value, counts: Sequence[Value]) -> "_Division":
        """The first of the counts is the one that weighs a call, and the others are multiples of it."""
        node = quotient.node
        assert node

        def divisor(count: float) -> float:
            given = {x: count * times_counted(x) / times_counted(counts[0]) for x in counts}
            return math.nan if (found := number(node.operands[-1], given)) is None else found

        scale = divisor(_LARGE) / _LARGE or math.nan
        return cls(node.eqn, scale, divisor(0) / scale)


def _is_quotient(value: Value, form_of: Callable[[Value], Form]) -> bool:
    node = value.node
    return bool(node and node.name in ("div", "integer_pow") and form_of(node.operands[-1]).count)


def _is_switched_off(value: Value, form_of: Callable[[Value], Form]) -> bool:
    """Recognise a test of the count that reaches the terms, as in `where(n > 0, mean, 0)`."""
    is_part_of_a_guard = form_of(value).count or form_of(value).if_zero is not None
    reads_a_test = value.node and any(form_of(x).if_zero is not None for x in value.node.inputs)
    return bool(reads_a_test and not is_part_of_a_guard)


def _within_reach(program: Program) -> Iterator[JaxprEqn]:
    """Yield the equations that `guarding` can change."""
    for eqn in program.eqns:
        yield eqn
        if outer := Call.of(eqn) or Scan.of(eqn):
            yield from _within_reach(outer.body)


def guarding(guards: Guards) -> Rule:
    """Return a rule that runs a program with these guards."""

    def rule(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if eqn in guards:
            *others, divisor = operands
            return bind(eqn, [*others, jnp.where(divisor == 0, guards[eqn], divisor)])
        return bind_through(rule, eqn, operands) if any(x in guards for x in within(eqn)) else bind(eqn, operands)

    return rule if guards else bind
