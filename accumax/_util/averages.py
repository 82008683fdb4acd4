"""Weighted averages and metrics, each in two halves: add terms to a total, then read the total."""

from typing import Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._util.dtypes import dtype_of, is_inexact, wide, widen
from accumax._util.leading_axis import along_rows, where_rows
from accumax._util.xla import zero_if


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


Reduction: TypeAlias = Literal["mean", "sum", "max", "min"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)
NEUTRAL: dict[Reduction, float] = {"mean": 0, "sum": 0, "max": -jnp.inf, "min": jnp.inf}


def counts_in_metric(values: Array, weights: Array) -> Array:
    """A part of weight 0 has no share in a mean. It has one in the other reductions, unless it is 0/0 or infinite."""
    return along_rows(weights > 0, values) | jnp.isfinite(values)


def reduce_metric(reduction: Reduction, values: Array, weights: Array, only_weighted: bool = False) -> Array:
    """Reduce over the leading axis, which has an entry for each part of the examples.

    With `only_weighted`, a part of weight 0 never counts.
    """
    if reduction == "mean":
        return weighted(values, average(weights, weights.sum())).sum(axis=0)
    if is_inexact(values):
        values = widen(values)
        neutral = jnp.full_like(values, NEUTRAL[reduction])
    else:  # Whole numbers have no infinity, but nothing beats their own extreme.
        extreme = {"sum": jnp.zeros_like(values), "max": values.min(axis=0), "min": values.max(axis=0)}[reduction]
        neutral = jnp.broadcast_to(extreme, values.shape)
    counts = weights > 0 if only_weighted else counts_in_metric(values, weights)
    return getattr(jnp, reduction)(where_rows(counts, values, neutral), axis=0)
