"""The table of what is known about each primitive. `tests/split/test_rules.py` proves every line of it."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

from accumax._jaxpr import axes
from accumax._jaxpr.axes import AxesRule, Group, shapes
from accumax._jaxpr.calls import bodies, name_of, within

Role: TypeAlias = Literal["view", "move", "choice", "addition", "product", "transfer", "draw", "other"]
"""What a primitive does.

view        It gives the same elements in another shape, dtype or place on the mesh. XLA fuses it into its reader.
move        Each element of a result is a copy of one of the operands'.
choice      The same, but which one depends on their values, as in a maximum or a sort.
addition    It adds its operands, element by element.
product     It is a matrix product or a convolution. Nearly all of a model's arithmetic is in those.
transfer    It sends arrays between devices, or to the host.
draw        It gives random numbers, each of which is distributed alike wherever it stands in the result.
"""


class Traits(NamedTuple):
    axes: AxesRule
    role: Role = "other"
    # Each slice picks operands in which it is linear together, while the others stay as they are.
    linear: tuple[slice, ...] = ()


_ALL = (slice(None),)
_FIRST = (slice(1),)
_EITHER = (slice(1), slice(1, 2))

_ELEMENTWISE = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt ceil clz
    complex conj cos cosh cospi digamma empty eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt
    igamma igamma_grad_a igammac imag integer_pow iota is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to
    mulhi ne nextafter not one_minus_square or polygamma polynomial population_count pow random_clone random_gamma_grad
    random_seed real reduce_precision regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi threefry2x32 xor zeta
"""
_SAME_ELEMENTS = """
    convert_element_type copy layout_constraint name pvary reshard sharding_constraint stage stop_gradient
"""
_MATRICES = """
    cholesky eig eigh hessenberg householder_product lu ormqr qr schur svd symmetric_product
    triangular_solve tridiagonal
"""

_FAMILIES: dict[str, Traits] = {
    _ELEMENTWISE: Traits(axes.elementwise),
    "add add_any": Traits(axes.elementwise, "addition", _ALL),
    "neg sub": Traits(axes.elementwise, linear=_ALL),
    "mul": Traits(axes.elementwise, linear=_EITHER),
    "div": Traits(axes.elementwise, linear=_FIRST),
    # Views.
    _SAME_ELEMENTS: Traits(axes.elementwise, "view", _ALL),
    "broadcast_in_dim": Traits(axes.broadcast, "view", _ALL),
    "reshape": Traits(axes.reshape, "view", _ALL),
    "squeeze": Traits(axes.without("dimensions"), "view", _ALL),
    "transpose": Traits(axes.transpose, "view", _ALL),
    # Moves.
    "concatenate pad slice split": Traits(axes.blocks, "move", _ALL),
    "tile": Traits(axes.tile, "move", _ALL),
    "dynamic_slice": Traits(axes.dynamic_slice, "move", _FIRST),
    "dynamic_update_slice": Traits(axes.dynamic_slice, "move", (slice(2),)),
    "gather": Traits(axes.gather, "move", _FIRST),
    "rev": Traits(axes.along("dimensions"), "move", _ALL),
    "scatter": Traits(axes.scatter(None), "move"),
    "select_n": Traits(axes.elementwise, "move", (slice(1, None),)),
    "stack": Traits(axes.with_new_axis("axis"), "move", _ALL),
    "unstack": Traits(axes.without("axis"), "move", _ALL),
    # Choices.
    "clamp max min": Traits(axes.elementwise, "choice"),
    "cummax cummin top_k": Traits(axes.along("axis"), "choice"),
    "approx_top_k": Traits(axes.along("reduction_dimension"), "choice"),
    "sort": Traits(axes.along("dimension"), "choice"),
    "reduce_max": Traits(axes.reduction("max"), "choice"),
    "reduce_min": Traits(axes.reduction("min"), "choice"),
    "reduce_window_max reduce_window_min": Traits(axes.pooling, "choice"),
    "scatter-max": Traits(axes.scatter("max"), "choice"),
    "scatter-min": Traits(axes.scatter("min"), "choice"),
    # Other reductions.
    "reduce_sum": Traits(axes.reduction("sum"), linear=_ALL),
    "reduce_or": Traits(axes.bitwise_reduction("max")),
    "reduce_and": Traits(axes.bitwise_reduction("min")),
    "argmax argmin reduce_prod reduce_xor": Traits(axes.reduction(None)),
    "reduce": Traits(axes.reduction(None, "dimensions")),
    "cumsum": Traits(axes.along("axis"), linear=_ALL),
    "cumlogsumexp cumprod": Traits(axes.along("axis")),
    "reduce_window reduce_window_sum select_and_gather_add select_and_scatter_add": Traits(axes.pooling),
    "scatter-add scatter-sub": Traits(axes.scatter("sum"), linear=(slice(0, None, 2),)),
    "scatter-mul": Traits(axes.scatter(None)),
    # Products and linear algebra.
    "dot_general": Traits(axes.dot, "product", _EITHER),
    "scaled_dot": Traits(axes.scaled_dot, "product"),
    "conv_general_dilated": Traits(axes.convolution, "product", _EITHER),
    _MATRICES: Traits(axes.leading(2)),
    "lu_pivots_to_permutation tridiagonal_solve": Traits(axes.leading(1)),
    "fft": Traits(axes.fft),
    # Bits and random numbers.
    "bitcast_convert_type random_unwrap random_wrap": Traits(axes.leading(0)),
    "random_bits": Traits(axes.random_bits, "draw"),
    "random_fold_in": Traits(axes.fold_in, "draw"),
    "random_gamma random_poisson random_split": Traits(axes.of_each_key, "draw"),
    # Transfers.
    "device_put pbroadcast ppermute": Traits(axes.elementwise, "transfer", _ALL),
    "psum psum_invariant": Traits(axes.reduction("sum"), "transfer", _ALL),
    "pmax": Traits(axes.reduction("max"), "transfer"),
    "pmin": Traits(axes.reduction("min"), "transfer"),
    "all_gather all_gather_invariant": Traits(axes.all_gather, "transfer"),
    "all_to_all": Traits(axes.along("split_axis", "concat_axis"), "transfer"),
    "reduce_scatter": Traits(axes.blocks, "transfer", _ALL),
    # Other libraries.
    "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper": Traits(axes.cudnn_attention),
}

PRIMITIVES: dict[str, Traits] = {name: traits for names, traits in _FAMILIES.items() for name in names.split()}

UNKNOWN = Traits(axes.as_vmap_makes_it)
"""What is assumed of any other primitive: one of another library's, or one that a later version of JAX has added."""


def traits_of(eqn: JaxprEqn) -> Traits:
    return PRIMITIVES.get(name_of(eqn), UNKNOWN)


def is_elementwise(traits: Traits) -> bool:
    return traits.axes is axes.elementwise


def groups(eqn: JaxprEqn) -> Iterable[Group]:
    """Return the indices along which an equation can be run in parts."""
    if name_of(eqn) == "pure_callback":  # It is not in the table, since no callback is as cheap as those are.
        return axes.callback(eqn)
    return () if name_of(eqn) not in PRIMITIVES and bodies(eqn) else traits_of(eqn).axes(eqn)


def multiplications(eqn: JaxprEqn) -> int:
    """Count those of the matrix products and convolutions in an equation. A loop's body counts once."""

    def count(product: JaxprEqn) -> int:
        numbers, (left, right, *_) = product.params["dimension_numbers"], shapes(product.invars)
        if name_of(product) == "conv_general_dilated":
            summed = [right[axis] for axis in numbers.rhs_spec[1:]]
        else:
            summed = [left[axis] for axis in numbers[0][0]]
        return math.prod(summed) * math.prod(shapes(product.outvars)[0])

    return sum(count(x) for x in within(eqn) if traits_of(x).role == "product")
