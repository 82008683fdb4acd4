"""The *form* of a value: what it is of the examples, as a sum of a few kinds of terms. And arithmetic on forms.

`(losses * mask).sum() / mask.sum() + decay` has two terms: a total divided by a count, and something fixed.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from accumax._split.graph import Node, Value

Source: TypeAlias = Literal["fixed", "own", "total", "max", "min", "met"]
"""What a term is of the examples.

fixed       It depends on none.
own         Each example has a part of it, which depends on no other example.
total       It is a sum of such parts, over the examples.
max, min    It is the largest or the least of such parts.
met         The examples have met in some other way.
"""


class Term(NamedTuple):
    source: Source
    degree: int = 0  # It has been multiplied by this power of the batch's length. A plain mean is a total with -1.
    is_divided: bool = False  # It has been divided by a count of the data, such as the real tokens.

    def as_total(self) -> "Term":
        """Return something fixed as the total that it equals: `len(x) * w` is the sum of `w` over the examples."""
        return self._replace(source="total", degree=self.degree - 1) if self.source == "fixed" else self


FIXED, OWN, TOTAL, MET = Term("fixed"), Term("own"), Term("total"), Term("met")


class Count(NamedTuple):
    """A scalar total that no gradient passes through."""

    value: Value
    degree: int  # As a term's. It is -1 for `mask.mean()`.
    varies: frozenset[Hashable]  # As a form's.


class Flaw(NamedTuple):
    """Why a value would differ between a part of a batch and the whole, and the node at which that begins."""

    reason: Literal["meet", "place", "length", "guard", "trained count", "sum", "counts", "no mean"]
    node: Node | None = None


@dataclasses.dataclass(frozen=True)
class Form:
    terms: frozenset[Term] = frozenset([FIXED])  # A zero has none.
    flaw: Flaw | None = None
    counts: tuple[Count, ...] = ()  # Those that it has been divided by, or that it has tested for zero.
    length: float | None = None  # The multiple of the batch's length that it has been divided by.

    # These say more of the value itself. Arithmetic on forms drops them.
    count: Count | None = None  # It is this count, perhaps scaled or guarded.
    if_zero: bool | None = None  # It is a test of a count, with this result exactly if that is 0.
    is_trained: bool = False  # A gradient passes through it.
    is_whole: bool = False  # Its elements are whole numbers.
    varies: frozenset[Hashable] = frozenset()  # The mesh axes and the loops along which it may differ.

    @classmethod
    def of(cls, *terms: Term, flaw: Flaw | None = None) -> "Form":
        return cls(frozenset(terms), flaw)

    @property
    def sources(self) -> set[Source]:
        return {x.source for x in self.terms}

    @property
    def is_fixed(self) -> bool:
        """Whether it depends on no example."""
        return self.sources <= {"fixed"} and not self.counts

    @property
    def is_separate(self) -> bool:
        """Whether no example's part of it depends on another example."""
        return self.sources <= {"fixed", "own"} and not self.counts

    @property
    def degree_as_total(self) -> int | None:
        """Its one degree, if it is a total that nothing but the batch's length has divided."""
        terms = {x.as_total() for x in self.terms}
        if len(terms) != 1 or self.counts or self.flaw:
            return None
        (term,) = terms
        return term.degree if term.source == "total" else None


def met(node: Node | None, reason: Literal["meet", "guard", "trained count"] = "meet") -> Form:
    return Form.of(MET, flaw=Flaw(reason, node))


def _joined(forms: Sequence[Form], terms: Iterable[Term]) -> Form:
    """Return a form of these terms, which keeps what its operands were divided by, and the first of their flaws."""
    flaw = next((x.flaw for x in forms if x.flaw), None)
    counts = tuple(dict.fromkeys(count for x in forms for count in x.counts))
    length = next((x.length for x in forms if x.length), None)
    return Form(frozenset(terms), flaw, counts, length)


def added(forms: Sequence[Form]) -> Form:
    return _joined(forms, (term for x in forms for term in x.terms))


def multiplied(first: Form, second: Form, node: Node) -> Form:
    terms = [_product(x, y) for x in first.terms for y in second.terms]
    if MET in terms:
        return next((x for x in (first, second) if "met" in x.sources), met(node))
    return _joined([first, second], terms)


def _product(first: Term, second: Term) -> Term:
    sources: list[Source] = [x.source for x in (first, second) if x.source != "fixed"]
    stays_linear = sources in ([], ["own"], ["total"], ["own", "own"])
    if not stays_linear or (first.is_divided and second.is_divided):
        return MET
    return Term(sources[0] if sources else "fixed", first.degree + second.degree, first.is_divided or second.is_divided)


def any_function(forms: Sequence[Form], node: Node) -> Form:
    """Return the form of a function of which nothing is known, except that it treats each example by itself."""
    terms = {term for x in forms for term in x.terms}
    if any(x.source not in ("fixed", "own") or x.is_divided for x in terms):
        return met(node)
    form = _joined(forms, [OWN if any(x.source == "own" for x in terms) else FIXED])
    depends_on_length = any(x.degree for x in terms)
    return with_flaw(form, Flaw("length", node)) if depends_on_length else form


def reciprocal(form: Form, node: Node) -> Form:
    """Return the form of `1 / x`."""
    degrees = {x.as_total().degree for x in form.terms}
    if form.count and len(degrees) == 1:
        one_over = Term("fixed", -degrees.pop(), is_divided=True)
        return Form(frozenset([one_over]), form.flaw, (form.count, *form.counts))
    if form.sources <= {"fixed", "own"} and len(form.terms) == 1 and not form.counts:
        (term,) = form.terms
        return Form.of(term._replace(degree=-term.degree), flaw=form.flaw)
    is_trained_total = form.is_trained and "total" in form.sources and not form.counts
    return met(node, "trained count") if is_trained_total else any_function([form], node)


def summed(form: Form, node: Node) -> Form:
    """Return the form of the sum of a value over the examples."""
    if not form.sources <= {"fixed", "own"}:
        return met(node)
    totals = [x._replace(source="total") if x.source == "own" else x._replace(degree=x.degree + 1) for x in form.terms]
    return _joined([form], totals)


def extreme(form: Form, which: Literal["max", "min"], node: Node) -> Form:
    """Return the form of the maximum, or the minimum, of a value over the examples."""
    form = any_function([form], node)
    return _joined([form], [Term(which)]) if "own" in form.sources else form


def with_flaw(form: Form, flaw: Flaw | None) -> Form:
    return dataclasses.replace(form, flaw=form.flaw or flaw)
