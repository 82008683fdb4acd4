"""Moments in 8 bits. Everything here is a stored format.

Each group of 32 elements along the last axis shares a scale, and an element is

    scale · sign(code) · (|code| / top) ** power

with int8 codes and a power of 2 for a first moment, and uint8 codes and a power of 4 for a second one. So both have
fine steps near zero, and the root of the second has the steps of the first.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from accumax._util.dtypes import dtype_of
from accumax._util.rounding import power_of_two_below
from accumax._util.sharding import (
    AnyMesh,
    as_axes,
    device_count,
    explicit_sharding,
    full_on,
    match_type,
    mesh_of,
    placement,
    typed_spec,
    vary,
    varying_axes,
    with_spec,
)
from accumax._util.trees import PyTree

GROUP = 32
_COARSE = 3
_LOWEST_SQUARE = 10
_LARGEST = 2.0**127 * (1 - 2.0**-24)  # Its scale is the largest power of two that there is.
MIN_SIZE = 4096
"""A tensor with fewer elements keeps float32 moments."""


class Quantized(NamedTuple):
    codes: Array  # Of the shape of the parameter.
    # One for each group. It is a power of two, so it seldom changes, and an unchanged element keeps its code.
    scales: Array


def can_quantize(param: Array) -> bool:
    return jnp.issubdtype(dtype_of(param), jnp.floating) and math.prod(jnp.shape(param)) >= MIN_SIZE


def _group_spec(mesh: AnyMesh, spec: tuple[PyTree, ...], length: int) -> tuple[PyTree, ...]:
    """Return the sharding of the groups: that of the elements, unless a group would straddle two devices."""
    return spec if length % (GROUP * device_count(mesh, as_axes(spec[-1]))) == 0 else (*spec[:-1], None)


def quantized_zeros(param: Array, dtype: DTypeLike) -> Quantized:
    (mesh, spec), (*leading, length) = placement(param), jnp.shape(param)
    scales = full_on(mesh, _group_spec(mesh, spec, length), (*leading, math.ceil(length / GROUP)), 0, jnp.bfloat16)
    return Quantized(jnp.zeros_like(param, dtype), vary(scales, varying_axes(param)))


def _largest_of_groups(x: Array) -> Array:
    *leading, length = x.shape
    spec = _group_spec(mesh_of(x), typed_spec(x), length)
    x = with_spec(x, spec)
    if length % GROUP:
        x = jnp.pad(x, [*[(0, 0)] * len(leading), (0, -length % GROUP)])
    groups = jnp.reshape(x, (*leading, x.shape[-1] // GROUP, GROUP), out_sharding=explicit_sharding(x, spec))
    # For a maximum of floats, XLA's CPU back end first stores all its operands. It fuses a maximum of integers.
    return _from_bits(_bits(groups).max(axis=-1))


def _for_elements(scales: Array, like: Array) -> Array:
    spread = jnp.broadcast_to(scales.astype(jnp.float32)[..., None], (*scales.shape, GROUP))
    shape = (*scales.shape[:-1], scales.shape[-1] * GROUP)
    spread = jnp.reshape(spread, shape, out_sharding=explicit_sharding(scales, typed_spec(scales)))
    return with_spec(spread[..., : like.shape[-1]], typed_spec(like), like)


def _power(x: Array, dtype: DTypeLike) -> Array:
    """Return sign(x) · |x| ** power, for the codes of this dtype."""
    return x * jnp.abs(x) if dtype == jnp.int8 else jnp.square(jnp.square(x))


def dequantize(stored: Quantized) -> Array:
    codes, dtype = jnp.asarray(stored.codes).astype(jnp.float32), stored.codes.dtype
    return _for_elements(jnp.asarray(stored.scales), codes) * _power(codes * (1 / jnp.iinfo(dtype).max), dtype)


def quantize(x: Array, like: Quantized, noise: Array | float) -> Quantized:
    """Round up with the odds that make the mean exact. Rounded to nearest, a slow average would never decay."""
    # On a CPU this is bound by arithmetic. A float's minimum, sign or cast to an integer takes several instructions
    # there, to deal with NaN, where an integer's takes one. So those are done on the bits.
    dtype, x = like.codes.dtype, x.astype(jnp.float32)
    largest = _largest_of_groups(jnp.abs(x))
    # A square that has overflowed would make the scale infinite, and its whole group NaN.
    above = 2 * power_of_two_below(jnp.minimum(largest, _LARGEST))
    scales = match_type(jnp.where(largest > 0, above, largest), like.scales)

    # This is |x| / scale, as a product, since on a CPU XLA would store the quotients. The reciprocal of the largest
    # scale is subnormal and would be flushed to 0, so twice the reciprocal is taken, and the product halved.
    top = _power(jnp.float32(jnp.iinfo(dtype).max), dtype)
    target = jnp.abs(x) * _for_elements(2 / jnp.where(scales == 0, 1, scales), x) * (0.5 * top)
    target = _from_bits(jnp.minimum(_bits(target), _bits(top)))  # The power of the ideal code, which is a fraction.
    below = jnp.floor(jnp.sqrt(target if dtype == jnp.int8 else jnp.sqrt(target)))
    low, high = _power(below, dtype), _power(below + 1, dtype)
    rounds_up = noise * (high - low) < target - low
    codes = _bits(below + 2.0**23) - _bits(jnp.float32(2.0**23))  # From 2²³ on, floats are 1 apart.

    # Adam divides the first moment by the root of the second. Among the lowest codes a step is a large factor, so there
    # the first is never rounded up. The second does not use them: it would wander far below its true value among them.
    if dtype == jnp.int8:
        codes = jnp.where(rounds_up & (codes >= _COARSE), codes + 1, codes)
        codes = jnp.where(x < 0, -codes, codes)
    else:
        codes = jnp.where(x > 0, jnp.maximum(jnp.where(rounds_up, codes + 1, codes), _LOWEST_SQUARE), 0)
    return Quantized(match_type(codes, like.codes), scales)


def _bits(x: Array) -> Array:
    """Floats that are not negative are ordered as their bits are."""
    return lax.bitcast_convert_type(x, jnp.int32)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
