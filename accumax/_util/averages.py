"""Weighted averages and metrics, each in two halves: add terms to a total, then read the total."""

from typing import Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._util.dtypes import dtype_of, is_inexact, wide, widen
from accumax._util.leading_axis import along_rows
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


def metric_total(reduction: Reduction, values: Array, weights: Array, counted: Array | bool = True) -> Array:
    """Combine the values of some parts of the examples, along the leading axis. A mean stays its weighted sum.

    A part of weight 0 has no share in a mean. It has one in the other reductions, unless it is 0/0 or infinite, or is
    not `counted`.
    """
    if reduction == "mean":
        return weighted(values, weights).sum(axis=0)
    if is_inexact(values):
        values = widen(values)
        neutral = jnp.full_like(values, NEUTRAL[reduction])
    else:  # Whole numbers have no infinity, but nothing beats their own extreme.
        extreme = {"sum": jnp.zeros_like(values), "max": values.min(axis=0), "min": values.max(axis=0)}[reduction]
        neutral = jnp.broadcast_to(extreme, values.shape)
    counts = along_rows(weights > 0, values) | (along_rows(jnp.asarray(counted), values) & jnp.isfinite(values))
    return getattr(jnp, reduction)(jnp.where(counts, values, neutral), axis=0)


def reduce_metric(reduction: Reduction, values: Array, weights: Array, only_weighted: bool = False) -> Array:
    """Return the metric of all the parts. With `only_weighted`, a part of weight 0 never counts."""
    return metric_total(reduction, values, average(weights, weights.sum()), not only_weighted)
