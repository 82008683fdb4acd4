"""What a mean divides by where its count is 0: its *floor*.

A call that counts nothing may have terms all the same (see `masks.py`). If its loss is their sum over the floor, that
loss times the floor is its share of the large batch's. A loss that would divide by 0 is given a floor.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from accumax._forms.algebra import FIXED, Count, Form
from accumax._forms.guards import EPSILON_OF_WHOLE
from accumax._forms.means import times_counted
from accumax._forms.program import BatchProgram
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


class Floors:
    """The floors of the means that share one count, and the guards that they need."""

    def __init__(
        self, read: BatchProgram, count: Count, program: Program, own: Callable[[Value], Value | None]
    ) -> None:
        """`own` finds a value of what was read again in the graph of the `program` that will run."""
        self._read, self._count, self._program, self._own = read, count, program, own
        self.guards: dict[JaxprEqn, float] = {}

    def add(self, mean: Value) -> float | None:
        """Return the floor of a mean. It is 0 if its terms are masked, and None if they cannot be had from it."""
        if not self._read.has_unmasked_terms(mean):
            return 0
        form_of = self._read.form_in_a_call
        divided = [x for x in upstream([mean]) if form_of(x).counts]
        if any(_is_switched_off(x, form_of) for x in divided) or not (divisions := self._divisions(mean, divided)):
            return None

        def floor_of(division: _Division, guards: Guards) -> float:
            return division.floor or guards.get(division.eqn, 0) / division.scale

        has_decay = FIXED in form_of(mean).terms
        floor = max(floor_of(x, self.guards) for x in divisions) or (_TINY if has_decay else 1)
        guards = {x.eqn: floor * x.scale for x in divisions if not x.floor} | self.guards
        # One equation may make several quotients, if it is in a function that is called more than once.
        are_alike = all(math.isclose(floor_of(x, guards), floor, rel_tol=1e-4) for x in divisions)
        may_overflow = floor < 1 and any(x.type.dtype == jnp.float16 for x in divided)
        weighs_decay = has_decay and floor > EPSILON_OF_WHOLE
        if not are_alike or may_overflow or weighs_decay or not guards.keys() <= set(_within_reach(self._program)):
            return None
        self.guards = guards
        return floor

    def _divisions(self, mean: Value, divided: Sequence[Value]) -> list["_Division"]:
        """Return the divisions of a mean by the count, or none if one cannot be found again."""
        form_of = self._read.form_in_a_call
        quotients = [self._own(x) for x in divided if _is_quotient(x, form_of)]
        counts = [self._own(x.value) for x in (self._count, *form_of(mean).counts)]
        if None in (*quotients, *counts):
            return []
        return [_Division.of(x, list(filter(None, counts))) for x in filter(None, quotients)]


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
