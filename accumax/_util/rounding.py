"""Stochastic rounding, which keeps on average the changes that rounding to nearest would drop."""

import functools
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from accumax._util.trees import Path


def _mix(x: Array) -> Array:
    """Scramble 32 bits, one to one, so that each bit of the result depends on all of them."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def seed_of(*counters: ArrayLike) -> Array:
    """Return a seed that differs if any of some integers does."""
    return functools.reduce(lambda seed, x: _mix(seed) + jnp.asarray(x).astype(jnp.uint32), counters, jnp.uint32(1))


def noise_for(x: Array, seed: ArrayLike, path: Path, *, of_value: bool = False) -> Array:
    """Return a number in [0, 1) for each element: a hash of its position, of `seed` and of the leaf's path.

    `jax.random` would store its bits, and take longer than the optimizer. A hash fuses into the kernel that uses it,
    and gives the same numbers under any sharding. With `of_value`, the bits of the float32 element are hashed too.
    """
    position = jnp.zeros((1,) * x.ndim, jnp.uint32)
    for axis, size in enumerate(x.shape):
        position = (position * jnp.uint32(size) if axis else position) + lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    salt = _mix(_mix(jnp.asarray(seed).astype(jnp.uint32)) + jnp.uint32(zlib.crc32("/".join(path).encode())))
    if of_value:
        salt += lax.bitcast_convert_type(lax.stop_gradient(x), jnp.uint32) * jnp.uint32(0x27D4EB2F)
    return (_mix(position * jnp.uint32(0x9E3779B1) + salt) >> 8).astype(jnp.float32) * 2.0**-24


def power_of_two_below(x: Array) -> Array:
    """Round the magnitude of float32 numbers down to a power of two, by keeping only their exponent bits."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint32) & jnp.uint32(0x7F800000), jnp.float32)


def _reciprocal(power_of_two: Array) -> Array:
    """Return 1 / power_of_two, by negating the exponent bits.

    XLA's CPU back end stores the result of a division that has two readers, which here would be a float32 array as
    large as the parameter. It computes integer arithmetic anew in each reader, and stores nothing.
    """
    bits = lax.bitcast_convert_type(power_of_two, jnp.uint32)
    return lax.bitcast_convert_type(jnp.uint32(0x7F000000) - bits, jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def add_stochastically(x: Array, change: ArrayLike, dtype: DTypeLike, noise: Array) -> Array:
    """Return one of the two numbers of `dtype` around x + change, such that the mean is exact. All are float32."""
    limits = jnp.finfo(dtype)
    total = x + change
    # Below 2⁻¹⁰⁰ the spacing would be subnormal in float32, which XLA flushes to zero.
    spacing = jnp.maximum(power_of_two_below(total), max(float(limits.tiny), 2.0**-100)) * float(limits.eps)
    below = jnp.floor(total * _reciprocal(spacing)) * spacing
    # `total` has lost any change that is below the spacing of float32, so the odds are taken from its two parts.
    odds = ((x - below) + change) * _reciprocal(spacing)
    steps = jnp.floor(odds)
    return jnp.where(jnp.isfinite(total), below + spacing * (steps + (noise < odds - steps).astype(x.dtype)), total)


@add_stochastically.defjvp
def _as_if_exact(dtype: DTypeLike, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """The mean of the result is x + change, so that is its derivative."""
    return add_stochastically(primals[0], primals[1], dtype, primals[2]), tangents[0] + tangents[1]
