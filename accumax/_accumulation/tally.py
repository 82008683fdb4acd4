"""The scalar sums of a window, and the rules for skipping a batch."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._base import checks
from accumax._base.average import add_weighted, average
from accumax._base.dtypes import is_usable_factor
from accumax._base.metrics import NEUTRAL, REDUCTIONS, Reduction, counts_in_metric


class Tally(NamedTuple):
    """No field is named `value` or `count`: `optax.tree.get` looks those up in any state."""

    weight_sum: Array
    value_sum: Array
    value_weight: Array  # The weight of the calls that gave a `value=`.
    skipped: Array


class MetricTally(NamedTuple):
    """The `Tally` of a window that has `metrics=`."""

    weight_sum: Array
    value_sum: Array
    value_weight: Array
    skipped: Array
    metrics: dict[str, Array]  # Under keys such as "accuracy_mean". A mean is kept as its weighted sum.


AnyTally: TypeAlias = Tally | MetricTally


def check_metrics(metrics: object) -> None:
    if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
        raise TypeError(f"metrics={metrics!r} is not a dict of names. Pass one such as {{'accuracy': 'mean'}}.")
    for name, reduction in metrics.items():
        checks.check_choice(f"metrics[{name!r}]", reduction, REDUCTIONS)


def empty_tally(dtype: DTypeLike, metrics: Mapping[str, Reduction]) -> AnyTally:
    tally = Tally(jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.zeros((), jnp.int32))
    neutral = {f"{name}_{how}": jnp.full((), NEUTRAL[how], dtype) for name, how in metrics.items()}
    return MetricTally(*tally, neutral) if metrics else tally


def parse_key(key: str) -> tuple[str, Reduction]:
    name, _, suffix = key.rpartition("_")
    return name, next(reduction for reduction in REDUCTIONS if reduction == suffix)


def total_reductions(tally: AnyTally) -> AnyTally:
    """Return how two parts of each field combine: by "sum", "max" or "min"."""

    def combine(path: jax.tree_util.KeyPath, _: Array) -> str:
        return "sum" if len(path) == 1 else parse_key(path[1].key)[1].replace("mean", "sum")

    return jax.tree.map_with_path(combine, tally)


def cleared(tally: AnyTally, when: Array) -> AnyTally:
    return jax.tree.map(
        lambda x, how: jnp.where(when, jnp.full_like(x, NEUTRAL[how]), x), tally, total_reductions(tally)
    )


def read_metrics(tally: AnyTally) -> dict[str, Array]:
    found = {parse_key(key): x for key, x in getattr(tally, "metrics", {}).items()}
    return {name: average(x, tally.weight_sum) if how == "mean" else x for (name, how), x in found.items()}


class Batch(NamedTuple):
    """What a call says of its batch."""

    weight: Array  # 0 if it is skipped.
    scale: Array  # What its gradient is multiplied by.
    skipped: Array
    value: Array | None
    metrics: Mapping[str, ArrayLike]


def weigh_batch(
    dtype: DTypeLike,
    weight: ArrayLike,
    factor: ArrayLike,
    finite: ArrayLike,
    value: ArrayLike | None,
    metrics: Mapping[str, ArrayLike],
) -> Batch:
    """Decide whether a batch counts. `factor` is its `rescale_grad`, and `finite` says whether its gradient may."""
    checks.check_not_negative("weight", weight)
    checks.check_scalar("rescale_grad", factor)
    if (number := checks.known(weight)) and not jnp.finfo(dtype).tiny ** 0.5 < number < jnp.finfo(dtype).max ** 0.5:
        checks.warn(f"weight={weight} times a gradient may leave the range of {jnp.dtype(dtype)}. Rescale the weights.")
    weight, factor = jnp.asarray(weight, dtype), jnp.asarray(factor, dtype)
    counts = is_usable_factor(factor) & jnp.isfinite(weight) & (weight >= 0) & finite
    if value is not None:
        checks.check_scalar("value", value)
        value = jnp.asarray(value).real
        # A selector finds nothing to choose in a diverged model. That must not pass for a batch of padding.
        counts &= (weight > 0) | jnp.isfinite(value)
    weight = jnp.where(counts, weight, 0)
    return Batch(weight, weight * jnp.where(counts, factor, 0), ~counts, value, metrics)


def count_batch(tally: AnyTally, batch: Batch) -> AnyTally:
    """Return the tally with one more batch."""
    dtype = tally.weight_sum.dtype
    tally = tally._replace(
        weight_sum=tally.weight_sum + batch.weight,
        skipped=jnp.where(batch.skipped, optax.safe_increment(tally.skipped), tally.skipped),
    )
    if batch.value is not None:
        value_sum = add_weighted(tally.value_sum, batch.value, batch.weight).astype(dtype)
        tally = tally._replace(value_sum=value_sum, value_weight=tally.value_weight + batch.weight)
    if isinstance(tally, Tally):
        return tally

    def count_metric(key: str, total: Array) -> Array:
        name, how = parse_key(key)
        if name not in batch.metrics:
            raise ValueError(
                f"The window keeps the metric {name!r}, but this call gave {sorted(batch.metrics) or 'none'}. Pass "
                f"metrics={{{name!r}: ...}} to update, or with make_step return it in the aux of the loss."
            )
        checks.check_scalar(f"metrics[{name!r}]", batch.metrics[name])
        value = jnp.asarray(batch.metrics[name], dtype)
        if how == "mean":
            return add_weighted(total, value, batch.weight)
        counts = ~batch.skipped & counts_in_metric(value, batch.weight)
        return jnp.where(counts, {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}[how](total, value), total)

    return tally._replace(metrics={key: count_metric(key, total) for key, total in tally.metrics.items()})
