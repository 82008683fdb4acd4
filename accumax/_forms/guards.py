"""Guards against a count of 0. One is accepted only if it cannot change any other count."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from accumax._forms.algebra import FIXED, Form, met
from accumax._split.graph import Node
from accumax._split.known import number

# The largest epsilon that may be added to a count. A count of whole numbers is at least 1, and any other may be less.
EPSILON_OF_WHOLE, _EPSILON = 1.01e-5, 1.01e-6
_MIRRORED = {"eq": "eq", "ne": "ne", "gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}


def guarded(node: Node, forms: Sequence[Form]) -> Form | None:
    """Return the form of a node that compares a count with a number or keeps it from 0, or None for another node."""
    counts = [i for i, x in enumerate(forms) if x.count]
    if len(counts) != 1:
        return None
    position, form = counts[0], forms[counts[0]]
    if node.name == "convert_element_type" and node.results[0].type.dtype == jnp.bool_:
        return _test(form, if_zero=False)
    if node.name not in ("add", "max", *_MIRRORED):
        return None
    other = forms[1 - position]
    if not other.terms <= {FIXED} or other.counts:
        return _kept(form) if other.if_zero and _are_of_one_count(form, other) and node.name == "add" else None
    bound = number(node.operands[1 - position])
    if bound is None:
        return None if node.name == "add" else met(node, "guard")

    epsilon = EPSILON_OF_WHOLE if form.is_whole else _EPSILON
    least = 1 if form.is_whole else epsilon  # Of the counts that are not 0, as far as they matter.
    if node.name == "add":
        return _kept(form) if 0 <= bound <= epsilon else met(node, "guard")
    if node.name == "max":
        return _kept(form) if 0 <= bound <= least else met(node, "guard")
    comparison = node.name if position == 0 else _MIRRORED[node.name]
    tells_zero_from_the_rest = {
        "eq": bound == 0,
        "ne": bound == 0,
        "gt": 0 <= bound < least,
        "le": 0 <= bound < least,
        "ge": 0 < bound <= least,
        "lt": 0 < bound <= least,
    }[comparison]
    return _test(form, if_zero=comparison in ("eq", "le", "lt")) if tells_zero_from_the_rest else met(node, "guard")


def chosen(test: Form, branches: Sequence[Form]) -> Form:
    """Return the form of a choice by a test for zero: that of the branch which any other count takes."""
    form = branches[0 if test.if_zero else 1]
    return dataclasses.replace(form, counts=(*form.counts, *test.counts), if_zero=None)


def _are_of_one_count(form: Form, test: Form) -> bool:
    return form.count is not None and [x.value for x in test.counts] == [form.count.value]


def _kept(form: Form) -> Form:
    """A count that is kept from 0 is still that count."""
    assert form.count
    return dataclasses.replace(form, counts=(*form.counts, form.count))


def _test(form: Form, if_zero: bool) -> Form:
    """As a number, the test is 0 or 1 for every count that matters."""
    assert form.count
    return Form(frozenset() if if_zero else frozenset([FIXED]), form.flaw, (*form.counts, form.count), if_zero=if_zero)
