"""The weighted average, in two halves: add terms to a sum, then divide by their total weight."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._base.dtypes import dtype_of, wide, widen
from accumax._base.rows import along_rows
from accumax._base.xla import zero_if


def weighted(x: ArrayLike, weight: ArrayLike) -> Array:
    """Return weight·x in float32 or wider. `weight` covers the leading axes; where it is 0, even NaN gives 0."""
    x = widen(x)
    weight = along_rows(widen(weight), x)
    return weight.astype(x.dtype) * zero_if(weight == 0, x)


def add_weighted(total: Array, x: ArrayLike, weight: ArrayLike) -> Array:
    """Return total + weight·x in float32 or wider."""
    dtype = wide(total.dtype, dtype_of(x))
    return total.astype(dtype) + weighted(jnp.asarray(x).astype(dtype), weight)


def average(total: Array, weight: ArrayLike) -> Array:
    """Divide a weighted sum by its total weight. With nothing weighed, the sum and so the result are 0."""
    total = widen(total)
    return total / jnp.where(weight == 0, 1, weight).astype(total.dtype)


def power_of_two_near(weight: Array) -> Array:
    """Return a unit for weights, in which they neither overflow nor round. It has no derivative."""
    weight = lax.stop_gradient(weight)
    return jnp.ldexp(jnp.ones_like(weight), jnp.frexp(weight)[1])
