"""The table of axes: for each primitive, which axes of its operands go with which axes of its results.

A *group* is one index of the equation, written as an einsum. An equation can be run on any part of that index. A
primitive that has no rule has no groups, and so is only ever run whole.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.interpreter import Atom, type_of
from accumax._util.sharding import as_axes

Combination: TypeAlias = Literal["sum", "max", "min"]
Shape: TypeAlias = tuple[int, ...]


class Factor(NamedTuple):
    """The middle one of three factors of an axis, whose length is `before` x the group's length x `after`."""

    axis: int
    before: int = 1
    after: int = 1


Place: TypeAlias = int | Factor | Combination | None
"""Where an array has a group's index: along an axis, along a factor of one, combined away, or nowhere."""


class Group(NamedTuple):
    operands: Sequence[Place]
    results: Sequence[Place]
    # Of a gather or a scatter: the group holds only if this column of the indices counts along their axis.
    column: int | None = None

    @property
    def places(self) -> list[Factor | Combination | None]:
        """Those of the operands and then of the results, with a whole axis as its only factor."""
        return [x if isinstance(x, Factor | str | None) else Factor(int(x)) for x in (*self.operands, *self.results)]


def shapes(atoms: Sequence[Atom]) -> list[Shape]:
    return [getattr(type_of(x), "shape", ()) for x in atoms]


def groups(eqn: JaxprEqn) -> list[Group]:
    rule = RULES.get(eqn.primitive.name)
    return list(rule(eqn)) if rule else []


def _alike(eqn: JaxprEqn, axes: Iterable[int]) -> Iterator[Group]:
    """These axes are in the same place in all the results, and in the operands that do not broadcast along them."""
    operands, results = shapes(eqn.invars), shapes(eqn.outvars)
    for axis in axes:
        has_it = [x[axis : axis + 1] == results[0][axis : axis + 1] for x in operands]
        yield Group([axis if has else None for has in has_it], [axis] * len(results))


def _all_but(eqn: JaxprEqn, axes: Iterable[int]) -> Iterator[Group]:
    rank = len(shapes(eqn.outvars)[0])
    return _alike(eqn, sorted(set(range(rank)) - {int(axis) % rank for axis in axes}))


def _elementwise(eqn: JaxprEqn) -> Iterator[Group]:
    return _all_but(eqn, ())


def _along(name: str) -> Callable[[JaxprEqn], Iterator[Group]]:
    """Return the rule for a primitive that works along the axis, or the axes, which this parameter names."""
    return lambda eqn: _all_but(eqn, eqn.params[name] if isinstance(eqn.params[name], tuple) else [eqn.params[name]])


def _leading(trailing: int) -> Callable[[JaxprEqn], Iterator[Group]]:
    """Return the rule for a primitive that treats each matrix, vector or element of its first operand by itself."""
    return lambda eqn: _alike(eqn, range(min(len(shapes(eqn.invars)[0]) - trailing, len(shapes(eqn.outvars)[0]))))


def _reduction(eqn: JaxprEqn) -> Iterator[Group]:
    """Each axis that stays goes with its place in the result. The others are combined."""
    rank, combination = len(shapes(eqn.invars)[0]), _REDUCTIONS[eqn.primitive.name]
    kept = [axis for axis in range(rank) if axis not in eqn.params["axes" if "axes" in eqn.params else "dimensions"]]
    for axis in range(rank) if combination else kept:
        place: Place = kept.index(axis) if axis in kept else combination
        yield Group([axis if x else None for x in shapes(eqn.invars)], [place for _ in eqn.outvars])


def _dot(eqn: JaxprEqn) -> Iterator[Group]:
    contracted, batched = eqn.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(len(shape)) if axis not in (*contracted[side], *batched[side])]
        for side, shape in enumerate(shapes(eqn.invars))
    )
    kept = [*zip(*batched, strict=True), *((axis, None) for axis in left), *((None, axis) for axis in right)]
    yield from (Group(pair, [place]) for place, pair in enumerate(kept))
    yield from (Group(pair, ["sum"]) for pair in zip(*contracted, strict=True))


def _convolution(eqn: JaxprEqn) -> Iterator[Group]:
    """In the gradient of a kernel, the examples are the input features."""
    left, right, out = eqn.params["dimension_numbers"]
    one_batch_group, one_feature_group = (eqn.params[f"{name}_group_count"] == 1 for name in ("batch", "feature"))
    if one_batch_group:
        yield Group([left[0], None], [out[0]])
    if one_feature_group:
        yield Group([left[1], right[1]], ["sum"])
    if one_batch_group and one_feature_group:
        yield Group([None, right[0]], [out[1]])


def _pooling(eqn: JaxprEqn) -> Iterator[Group]:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    windows = zip(eqn.params["padding"], *(eqn.params[name] for name in names if name in eqn.params), strict=True)
    return _alike(eqn, (axis for axis, (padding, *steps) in enumerate(windows) if {*steps} == {1} and not any(padding)))


def _moved(sources: Callable[[JaxprEqn], Iterable[int | None]]) -> Callable[[JaxprEqn], Iterator[Group]]:
    """Return the rule for a primitive of which `sources` says what operand axis each axis of the result is."""
    return lambda eqn: (
        Group([source] * len(eqn.invars), [axis] * len(eqn.outvars)) for axis, source in enumerate(sources(eqn))
    )


def _broadcast_sources(eqn: JaxprEqn) -> list[int | None]:
    operand, result = shapes(eqn.invars)[0], eqn.params["shape"]
    sources = {to: axis for axis, to in enumerate(eqn.params["broadcast_dimensions"]) if operand[axis] == result[to]}
    return [sources.get(axis) for axis in range(len(result))]


def _without(name: str) -> Callable[[JaxprEqn], list[int]]:
    return lambda eqn: [axis for axis in range(len(shapes(eqn.invars)[0])) if axis not in as_axes(eqn.params[name])]


def _with_new_axis(eqn: JaxprEqn, new: int) -> Iterator[Group]:
    for axis in range(len(shapes(eqn.invars)[0])):
        yield Group([axis] * len(eqn.invars), [axis + (axis >= new)])


def _reshape(eqn: JaxprEqn) -> Iterator[Group]:
    """An axis spans a range of strides in memory. Where the ranges of two axes overlap, they share a factor."""
    (operand, *_), (result,) = shapes(eqn.invars), shapes(eqn.outvars)
    order = eqn.params["dimensions"] or range(len(operand))

    def strides(shape: Sequence[int]) -> list[tuple[int, int]]:
        return [(math.prod(shape[i + 1 :]), math.prod(shape[i:])) for i in range(len(shape))]

    for source, old in zip(order, strides([operand[axis] for axis in order]), strict=True):
        for axis, new in enumerate(strides(result)):
            low, high = max(old[0], new[0]), min(old[1], new[1])
            if 0 < low < high and not any([high % low, low % old[0], low % new[0], old[1] % high, new[1] % high]):
                yield Group(
                    [Factor(source, old[1] // high, low // old[0])], [Factor(axis, new[1] // high, low // new[0])]
                )


def in_blocks(operands: Sequence[Shape], results: Sequence[Shape], axis: int, *offsets: int) -> Group:
    """Return the group of an axis along which whole blocks of one length are joined, dropped or repeated."""
    length = math.gcd(*(x[axis] for x in (*operands, *results) if x), *offsets) or 1
    places = [Factor(axis, x[axis] // length) if x else None for x in (*operands, *results)]
    return Group(places[: len(operands)], places[len(operands) :])


def _blocks(eqn: JaxprEqn) -> Iterator[Group]:
    """Joining or splitting whole copies of the batch, as DPO does, leaves each example its place in every copy."""
    operands, results, settings = shapes(eqn.invars), shapes(eqn.outvars), eqn.params
    for axis in range(len(results[0]) if len(operands[0]) == len(results[0]) else 0):
        low, _, interior = settings["padding_config"][axis] if "padding_config" in settings else (0, 0, 0)
        start = settings["start_indices"][axis] if "start_indices" in settings else 0
        if not interior and (not settings.get("strides") or settings["strides"][axis] == 1):
            yield in_blocks(operands, results, axis, int(low), int(start))


def _dynamic_slice(eqn: JaxprEqn) -> Iterator[Group]:
    arrays = [x for x in (*shapes(eqn.invars), *shapes(eqn.outvars)) if x]
    return _alike(eqn, (axis for axis, sizes in enumerate(zip(*arrays, strict=True)) if len({*sizes}) == 1))


class _Indexing(NamedTuple):
    """What a gather and a scatter share. The *slices* are the result of the one, and the updates of the other."""

    window_axes: Sequence[int]  # Of the slices.
    collapsed: Sequence[int]  # The operand's axes that the slices lack.
    indexed: Sequence[int]  # The operand's axis for each column of the indices.
    operand_batching: Sequence[int]
    indices_batching: Sequence[int]

    def groups(self, operand: Shape, indices: Shape, slices: Shape) -> Iterator[tuple[Sequence[Place], int | None]]:
        """Yield the places in the three arrays, and the column that must count."""
        in_window = [axis for axis in range(len(operand)) if axis not in (*self.collapsed, *self.operand_batching)]
        window = dict(zip(in_window, self.window_axes, strict=True))
        yield from (([axis, None, to], None) for axis, to in window.items() if slices[to] == operand[axis])
        batched = dict(zip(self.indices_batching, self.operand_batching, strict=True))
        for axis, to in enumerate(x for x in range(len(slices)) if x not in self.window_axes):
            for column, source in enumerate(self.indexed):
                if operand[source] == indices[axis] and source not in window:
                    yield [source, axis, to], column
            yield [batched.get(axis), axis, to], None


def _gather(eqn: JaxprEqn) -> Iterator[Group]:
    found = _Indexing(*eqn.params["dimension_numbers"]).groups(*shapes([*eqn.invars, *eqn.outvars]))
    return (Group(places[:2], places[2:], column) for places, column in found)


def _scatter(eqn: JaxprEqn) -> Iterator[Group]:
    combination = _SCATTERS[eqn.primitive.name]
    for places, column in _Indexing(*eqn.params["dimension_numbers"]).groups(*shapes(eqn.invars)):
        if places[0] is not None:
            yield Group(places, places[:1], column)
        elif combination:  # What is scattered into must be added only once, but may be in every maximum.
            yield Group(["sum" if combination == "sum" else None, *places[1:]], [combination])


def is_threefry(atom: Atom) -> bool:
    """Recognise JAX's default keys. Others need not give a key the same numbers beside other keys."""
    return type_of(atom).dtype == jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def _random_bits(eqn: JaxprEqn) -> Iterator[Group]:
    keys = len(shapes(eqn.invars)[0])
    yield from _alike(eqn, range(keys) if is_threefry(eqn.invars[0]) else ())
    if not keys and eqn.params.get("num_streams", 1) == 1:
        yield from _elementwise(eqn)


def _of_each_key(eqn: JaxprEqn) -> Iterable[Group]:
    return _leading(0)(eqn) if is_threefry(eqn.invars[0]) else ()


def _collective(eqn: JaxprEqn) -> Iterable[Group]:
    """Under `vmap`, a collective may name axes of the array itself, and then has no rule."""
    is_positional = any(isinstance(axis, int) for axis in eqn.params.get("axes", ()))
    return () if is_positional or len(eqn.invars) > 1 else _elementwise(eqn)


def _all_gather(eqn: JaxprEqn) -> Iterator[Group]:
    return _blocks(eqn) if eqn.params["tiled"] else _with_new_axis(eqn, eqn.params["all_gather_dimension"])


def _cudnn_attention(eqn: JaxprEqn) -> Iterator[Group]:
    """Its dropout depends on an example's place in the call, and packed or paged sequences have other layouts."""
    operands, results = shapes(eqn.invars), shapes(eqn.outvars)
    if not eqn.params["dropout_rate"] and not any(len(x) > 1 for x in operands[6:10]):
        count = operands[0][:1]
        yield Group(
            [0 if x[:1] == count else None for x in operands], [0 if x[:1] == count else "sum" for x in results]
        )


_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh cospi digamma div empty eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma
    fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow iota is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma population_count pow
    pvary random_clone random_gamma random_seed real reduce_precision regularized_incomplete_beta rem reshard round
    rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square stage stop_gradient sub tan tanh tanpi threefry2x32 xor zeta
"""
_MATRICES = "cholesky eig eigh geqrf householder_product lu qr svd triangular_solve"
_COLLECTIVES = "device_put pbroadcast pmax pmin ppermute psum psum_invariant"
_POOLING = "reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add"

_REDUCTIONS: dict[str, Combination | None] = {
    "reduce_sum": "sum",
    **dict.fromkeys(("reduce_max", "reduce_or"), "max"),
    **dict.fromkeys(("reduce_min", "reduce_and"), "min"),
    **dict.fromkeys(("argmax", "argmin", "reduce", "reduce_prod", "reduce_xor")),
}
_SCATTERS: dict[str, Combination | None] = {
    **dict.fromkeys(("scatter-add", "scatter-sub"), "sum"),
    "scatter-max": "max",
    "scatter-min": "min",
    **dict.fromkeys(("scatter", "scatter-mul")),
}

RULES: dict[str, Callable[[JaxprEqn], Iterable[Group]]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(_SCATTERS, _scatter),
    **dict.fromkeys(_MATRICES.split(), _leading(2)),
    **dict.fromkeys(_COLLECTIVES.split(), _collective),
    **dict.fromkeys((*_POOLING.split(), "select_and_scatter_add"), _pooling),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "top_k"), _along("axis")),
    **dict.fromkeys(("concatenate", "pad", "reduce_scatter", "slice", "split", "tile"), _blocks),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), _dynamic_slice),
    **dict.fromkeys(("bitcast_convert_type", "random_unwrap", "random_wrap"), _leading(0)),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), _all_gather),
    **dict.fromkeys((f"dot_product_attention_{way}_wrapper" for way in ("fwd", "bwd")), _cudnn_attention),
    "all_to_all": lambda eqn: _all_but(eqn, [eqn.params["split_axis"], eqn.params["concat_axis"]]),
    "approx_top_k": _along("reduction_dimension"),
    "broadcast_in_dim": _moved(_broadcast_sources),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "fft": lambda eqn: _leading(len(eqn.params["fft_lengths"]))(eqn),
    "gather": _gather,
    "is_extreme": _along("axes"),
    "lu_pivots_to_permutation": _leading(1),
    "random_bits": _random_bits,
    "random_fold_in": lambda eqn: _elementwise(eqn) if is_threefry(eqn.invars[0]) else (),
    "random_split": _of_each_key,
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "sort": _along("dimension"),
    "squeeze": _moved(_without("dimensions")),
    "stack": lambda eqn: _with_new_axis(eqn, eqn.params["axis"]),
    "transpose": _moved(lambda eqn: eqn.params["permutation"]),
    "tridiagonal_solve": _leading(1),
    "unstack": _moved(_without("axis")),
}
