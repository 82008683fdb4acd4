"""Metrics: values that are reduced over microbatches, over devices and over the calls of a window."""

from typing import Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax import Array

from accumax._base.average import average, weighted
from accumax._base.dtypes import is_inexact, widen
from accumax._base.rows import along_rows, where_rows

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
