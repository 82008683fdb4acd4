"""The scalar sums of a window, and the rules for skipping a batch."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._base.average import add_weighted
from accumax._base.checks import check_not_negative, check_scalar
from accumax._base.dtypes import is_usable_factor


class Tally(NamedTuple):
    """No field is named `value` or `count`: `optax.tree.get` looks those up in any state."""

    weight_sum: Array
    value_sum: Array
    value_weight: Array  # The weight of the calls that gave a `value=`.
    skipped: Array


def empty_tally(dtype: DTypeLike) -> Tally:
    return Tally(jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.zeros((), jnp.int32))


def count_batch(
    tally: Tally, weight: ArrayLike, factor: ArrayLike, finite: ArrayLike, value: ArrayLike | None
) -> tuple[Tally, Array]:
    """Return the tally with one more batch, and what to multiply its gradient by: 0 if it is skipped."""
    check_not_negative("weight", weight)
    check_scalar("rescale_grad", factor)
    dtype = tally.weight_sum.dtype
    weight, factor = jnp.asarray(weight, dtype), jnp.asarray(factor, dtype)
    counts = is_usable_factor(factor) & jnp.isfinite(weight) & (weight >= 0) & finite
    weight = jnp.where(counts, weight, 0)
    tally = tally._replace(
        weight_sum=tally.weight_sum + weight,
        skipped=jnp.where(counts, tally.skipped, optax.safe_increment(tally.skipped)),
    )
    if value is not None:
        check_scalar("value", value)
        value_sum = add_weighted(tally.value_sum, jnp.real(value), weight).astype(dtype)
        tally = tally._replace(value_sum=value_sum, value_weight=tally.value_weight + weight)
    return tally, weight * jnp.where(counts, factor, 0)
