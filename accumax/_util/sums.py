"""Weighted sums: of gradients, dense or of rows, and of metrics. An average is such a sum, divided when it is read."""

from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._util.dtypes import dtype_of, is_inexact, is_narrow, wide, widen
from accumax._util.grouping import group_by_sorting
from accumax._util.leading_axis import along_rows, put_rows, take_rows
from accumax._util.rounding import add_stochastically, noise_for
from accumax._util.sharding import match_type, typed_spec, with_spec, zeros_of
from accumax._util.trees import Path
from accumax._util.xla import add_rows, zero_if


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


MAX_TERMS = 2048
"""Like terms all round the same way. So many additions in a row move a float32 sum by at most 6e-5 of its size."""


class Rows(NamedTuple):
    """A term that is zero except in some rows. An id may repeat, and one that is out of range adds nothing."""

    ids: Array
    values: Array


Term: TypeAlias = Array | Rows


class Sum(NamedTuple):
    """A running sum, and how its terms are added."""

    total: Array
    factor: ArrayLike | None = None  # Multiplies each term. Where it is 0, even NaN adds nothing.
    seed: ArrayLike = 0  # For rounding a total of half precision. It must differ from term to term.
    drops_nan: ArrayLike | None = None  # Where it is true, an element that is not finite adds nothing.

    def plus(self, term: Term, path: Path = ()) -> Array:
        """Return the total with one more term, in the type that it had.

        Rounded to nearest, a half-precision sum would stop growing once its terms were below its spacing. So it is
        rounded stochastically, by a hash of the seed and of the unrounded sum. Without the latter, every batch would
        round an element the same way, and leave it a lasting bias.
        """
        total = self.total
        if isinstance(term, Rows):
            if not is_narrow(total):
                return add_rows(total, term.ids, self.scaled(term.values))
            # Each row must be rounded once, so the values of equal ids are added up first.
            ids, places = group_by_sorting(jnp.clip(term.ids, -1, len(total)), len(total))
            values = put_rows(jnp.zeros_like(widen(term.values)), places, term.values, add=True)
            return put_rows(total, ids, self._replace(total=take_rows(total, ids)).plus(values, path))
        # The sum may be sharded more finely than its terms, as in ZeRO-1.
        term = self.scaled(with_spec(jnp.asarray(term), typed_spec(total), total))
        if not is_narrow(total):
            return match_type(total.astype(term.dtype) + term, total)
        with jax.named_scope("accumax.narrow_sum"):
            old, term = widen(total), term.astype(jnp.float32)
            noise = noise_for(old + term, self.seed, path, of_value=True)
            return match_type(add_stochastically(old, term, total.dtype, noise), total)

    def scaled(self, x: Array) -> Array:
        x = x.astype(wide(self.total.dtype, x.dtype)) if is_inexact(self.total) else x
        x = x if self.drops_nan is None else zero_if(self.drops_nan & ~jnp.isfinite(x), x)
        return x if self.factor is None else weighted(x, self.factor)


def zeros_for_sum(term: jax.ShapeDtypeStruct) -> Array:
    """Return where a sum of such terms starts. Floating ones are added in float32 or wider."""
    return widen(zeros_of(term)) if is_inexact(term) else zeros_of(term)
