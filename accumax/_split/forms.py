"""What each value of a program is of the examples: each one's own, a sum over them, a mean, or something else.

The splitter needs none of this. It is for results that are computed apart and then joined, as the calls of a window
and the devices along an `axis_name` are: they add up to the large batch's only if the loss has the right form.
"""

import functools
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Literal, NamedTuple

import jax.numpy as jnp

from accumax._jaxpr.calls import PRODUCTS
from accumax._jaxpr.interpreter import Program, as_shape, shape_of
from accumax._split.graph import LINKS, Graph, Node, Value, is_zero
from accumax._split.kinds import labelled
from accumax._split.slicing import Cut
from accumax._util.checks import is_traced
from accumax._util.dtypes import is_inexact
from accumax._util.leading_axis import explicit_row_devices

_MAX_SWEEPS = 8  # Over the loops of a program.


class Form(NamedTuple):
    # It depends on no example, or on just its own; it is linear in sums of such values, or is the extreme of some; or
    # the examples have met in another way.
    kind: Literal["fixed", "own", "total", "max", "min", "met"] = "fixed"
    # It grows with this power of the batch's size: 1 for a sum, 0 for a mean. None for anything else.
    degree: float | None = 0
    is_trained: bool = False  # It depends on the parameters. A total that does not is a *count*.
    data: frozenset[Hashable] = frozenset()  # Of an untrained value: the inputs it reads, and the ids it looks for.
    divisor: frozenset[Hashable] | None = None  # The `data` of the count that it has been divided by.
    meeting: Node | None = None
    is_per_example: bool = False  # Of an output: its leading axis is known to be the examples.

    @property
    def is_separate(self) -> bool:
        """Whether each example's part of it is the same in any batch."""
        return self.kind in ("fixed", "own") and self.divisor is None

    @property
    def has_examples_first(self) -> bool:
        """Of an output as long as the batch: whether it is per-example, and not a statistic that has that size."""
        return self.is_per_example or self.kind == "fixed"

    @property
    def is_count(self) -> bool:
        return self.kind == "total" and not self.is_trained and self.divisor is None


class Forms:
    """The form of each output of a program, whose first `examples` inputs have examples along their leading axis.

    A mean differs from a sum only in a constant. So `doubled` is the same program for twice as many examples, and
    says which constants grow. Without it, no degree is known.
    """

    def __init__(self, program: Program, doubled: Program | None, examples: int, trained: Collection[int]) -> None:
        self._cut = Cut(0, math.lcm(*(explicit_row_devices(shape_of(x)) for x in program.inputs[:examples])))
        cuts = dict.fromkeys(range(examples), self._cut)
        self.graph, self.kinds = labelled(program, cuts)
        twins = _twins(self.graph, labelled(doubled, cuts)[0]) if doubled else {}
        self.knows_degrees = bool(twins)
        self._degrees = {
            x: _degree(float(x.constant), float(y.constant))
            for x, y in twins.items()
            if _is_number(x) and _is_number(y)
        }
        self.growing = {*self.kinds.cuts, *(x for x, y in twins.items() if x.shape != y.shape)}  # With the batch.
        self._forms = {
            x: Form("own" if i < examples else "fixed", is_trained=i in trained, data=frozenset([i]))
            for i, x in enumerate(self.graph.inputs)
        }
        for _ in range(_MAX_SWEEPS if any(x.name == "carry" for x in self.graph.nodes) else 1):
            before = dict(self._forms)
            for node in self.graph.nodes:
                self._forms.update(dict.fromkeys(node.results, self._of_results(node)))
            if before == self._forms:
                break

    def of_output(self, value: Value) -> Form:
        return self._of(value)._replace(is_per_example=self.kinds.cuts.get(value) == self._cut)

    def _of(self, value: Value) -> Form:
        return self._forms.get(value) or Form(degree=self._degrees.get(value, 0))

    def _of_results(self, node: Node) -> Form:
        way, met = self.kinds.ways.get(node), Form("met", None, True, meeting=node)
        kinds = way.operands if way else ["whole"] * len(node.operands)
        # On the first sweep, what a loop carries back is not known yet. A zero fits any form.
        operands = {i: x for i, x in enumerate(node.operands) if not (x.node and x not in self._forms)}
        known = {i: self._of(x) for i, x in operands.items() if not is_zero(x)}
        if found := next((x for x in known.values() if x.kind == "met"), None):
            return found
        if any(x.kind == "own" and self.kinds.cuts.get(node.operands[i]) != kinds[i] for i, x in known.items()):
            return met
        form = _computed(node, known)
        if form and way and any(isinstance(x, Cut) for x in kinds) and isinstance(how := way.results[0], str):
            if how == "sum":
                form = form._replace(kind="fixed" if form.kind == "fixed" else "total", degree=_sum(form.degree, 1))
            elif form.kind == "own":
                form = form._replace(kind=how) if how != "whole" and form.divisor is None else None
        if form is None:
            return met
        is_trained = any(x.is_trained for x in known.values())
        ids = [float(x.constant) for x in node.operands if node.name in ("eq", "ne") and _is_number(x) and x.constant]
        data = frozenset() if is_trained else frozenset(ids).union(*(x.data for x in known.values()))
        return form._replace(is_trained=is_trained, data=data)


_MOVES = (
    "broadcast_in_dim convert_element_type copy name pvary reshape reshard sharding_constraint squeeze stop_gradient"
)
_LINEAR = f"{_MOVES} add add_any concatenate cumsum neg pad psum psum_invariant reduce_sum rev slice split stack sub"
_LINEAR += " tile transpose unstack"
# For these, the operands that say only where the others go.
_INDICES = {"gather": slice(1, None), "dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}
_INDICES |= {"scatter": slice(1, 2), "scatter-add": slice(1, 2), "select_n": slice(1), "carry": slice(2, None)}
_GUARDS = ("max", "clamp", "eq", "ne", "gt", "ge", "lt", "le")  # These keep a count from being zero.


def _computed(node: Node, known: Mapping[int, Form]) -> Form | None:
    """Return the form of a node's results, before any combining of the examples. Return None where they meet."""
    name, forms = node.name, list(known.values())
    if extreme := next((x for x in forms if x.kind in ("max", "min")), None):
        keeps_it = name in (*_MOVES.split(), *LINKS, extreme.kind, f"reduce_{extreme.kind}", f"p{extreme.kind}")
        return extreme if keeps_it and all(x.kind in ("fixed", extreme.kind) for x in forms) else None
    if name in _INDICES or name in LINKS or name in _LINEAR.split():
        indices = range(len(node.operands))[_INDICES.get(name, slice(0))]
        form = functools.reduce(_added, (x for i, x in known.items() if i not in indices), Form(degree=math.nan))
        choosers = [
            x._replace(degree=0) for i, x in known.items() if i in indices and not (x.is_count and name == "select_n")
        ]
        form = form._replace(degree=0) if form and form.degree is not None and math.isnan(form.degree) else form
        return None if any(x.kind == "total" for x in choosers) else functools.reduce(_multiplied, choosers, form)
    if name == "div" and (count := known.get(1)) and count.is_count:
        return _multiplied(known.get(0, Form()), Form(degree=None, divisor=count.data))
    if name in ("mul", *PRODUCTS) or (name == "div" and 1 in known and known[1].is_separate):
        if name == "div" and known[1].degree:
            forms[-1] = known[1]._replace(degree=-known[1].degree)
        return functools.reduce(_multiplied, forms, Form())
    if all(x.is_separate for x in forms):
        # The constants of arithmetic on indices may grow with the batch, to no effect on a mean.
        grows = any(x.degree != 0 for i, x in known.items() if is_inexact(as_shape(node.operands[i].type)))
        degrees = {x.degree for x in forms if name == "max" and x.degree} or {None if grows else 0}
        return Form("own" if any(x.kind == "own" for x in forms) else "fixed", degrees.pop())
    counts = [x for x in forms if x.kind != "fixed" or x.divisor is not None]
    return counts[0] if name in _GUARDS and len(counts) == 1 and counts[0].is_count else None


def _added(a: Form | None, b: Form) -> Form | None:
    """A term that depends on no example, such as weight decay, may be added to anything. A degree of NaN fits any."""
    if a is None:
        return None
    varying = [x for x in (a, b) if x.kind != "fixed" or x.divisor is not None] or [b]
    if len({(x.kind, x.divisor) for x in varying}) > 1:
        return None
    fits = a.degree == b.degree or (a.degree is not None and math.isnan(a.degree))
    return varying[0]._replace(degree=b.degree if fits else None)


def _multiplied(a: Form | None, b: Form) -> Form | None:
    if a is None or (a.divisor is not None and b.divisor is not None):
        return None
    if "fixed" not in (a.kind, b.kind) and "total" in (a.kind, b.kind):
        return None
    return Form(b.kind if a.kind == "fixed" else a.kind, _sum(a.degree, b.degree), divisor=a.divisor or b.divisor)


def _sum(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a + b


def _is_number(value: Value) -> bool:
    is_known = value.constant is not None and not value.shape and not is_traced(value.constant)
    return is_known and jnp.issubdtype(value.type.dtype, jnp.number) and not jnp.iscomplexobj(value.constant)


def _twins(graph: Graph, doubled: Graph) -> dict[Value, Value]:
    """Pair the values of two graphs, if they differ only in shapes and constants."""
    if [(x.name, len(x.operands)) for x in graph.nodes] != [(x.name, len(x.operands)) for x in doubled.nodes]:
        return {}
    own, other = (
        [*x.inputs, *x.outputs, *(y for node in x.nodes for y in (*node.operands, *node.results))]
        for x in (graph, doubled)
    )
    return dict(zip(own, other, strict=True)) if len(own) == len(other) else {}


def _degree(constant: float, doubled: float) -> float | None:
    if constant == doubled or math.isnan(constant):
        return 0
    power = math.log2(doubled / constant) if 0 < constant * doubled < math.inf else 0.5
    return round(power) if abs(power - round(power)) < 1e-3 else None
