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
    # For a maximum of floats, XLA's CPU back end first stores all its operands. It fuses a maximum of integers, and
    # floats that are not negative are ordered as their bits are.
    return lax.bitcast_convert_type(lax.bitcast_convert_type(groups, jnp.int32).max(axis=-1), jnp.float32)


def _for_elements(scales: Array, like: Array) -> Array:
    spread = jnp.broadcast_to(scales.astype(jnp.float32)[..., None], (*scales.shape, GROUP))
    shape = (*scales.shape[:-1], scales.shape[-1] * GROUP)
    spread = jnp.reshape(spread, shape, out_sharding=explicit_sharding(scales, typed_spec(scales)))
    return with_spec(spread[..., : like.shape[-1]], typed_spec(like), like)


def _level(magnitude: Array, dtype: DTypeLike) -> Array:
    """Return what a code stands for, as a share of the scale."""
    square = jnp.square(magnitude * (1 / jnp.iinfo(dtype).max))
    return square if dtype == jnp.int8 else jnp.square(square)


def dequantize(stored: Quantized) -> Array:
    codes = jnp.asarray(stored.codes).astype(jnp.float32)
    return (
        _for_elements(jnp.asarray(stored.scales), codes) * jnp.sign(codes) * _level(jnp.abs(codes), stored.codes.dtype)
    )


def quantize(x: Array, like: Quantized, noise: Array | float) -> Quantized:
    """Round up with the odds that make the mean exact. Rounded to nearest, a slow average would never decay."""
    # A square that has overflowed would make the scale infinite, and its whole group NaN.
    dtype, x = like.codes.dtype, jnp.clip(x.astype(jnp.float32), -_LARGEST, _LARGEST)
    largest = _largest_of_groups(jnp.abs(x))
    scales = match_type(jnp.where(largest > 0, 2 * power_of_two_below(largest), largest), like.scales)
    # This is |x| / scale, as a product, since on a CPU XLA would store the quotients. The reciprocal of the largest
    # scale is subnormal and would be flushed to 0, so twice the reciprocal is taken, and the product halved.
    share = jnp.abs(x) * _for_elements(2 / jnp.where(scales == 0, 1, scales), x) * 0.5
    below = jnp.floor(jnp.iinfo(dtype).max * jnp.sqrt(share if dtype == jnp.int8 else jnp.sqrt(share)))
    low, high = _level(below, dtype), _level(below + 1, dtype)
    codes = jnp.minimum(jnp.where(noise * (high - low) < share - low, below + 1, below), jnp.iinfo(dtype).max)
    # Adam divides the first moment by the root of the second. Among the lowest codes a step is a large factor, so there
    # the first is never rounded up. The second does not use them: it would wander far below its true value among them.
    if dtype == jnp.int8:
        codes = jnp.where(below < _COARSE, below, codes)
    else:
        codes = jnp.where(x > 0, jnp.maximum(codes, _LOWEST_SQUARE), 0)
    return Quantized(match_type(jnp.sign(x) * codes, like.codes), scales)
