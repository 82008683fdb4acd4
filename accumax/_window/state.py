"""The state of `accumulate`, which is a stored format: its scalar sums, and the functions that read it."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._sparse.row_buffers import RowBufferState, RowSumState
from accumax._util.checks import check_choice, check_not_negative, check_scalar, known
from accumax._util.dtypes import is_usable_factor
from accumax._util.protocol import Traits, states_that
from accumax._util.rounding import seed_of
from accumax._util.sums import NEUTRAL, REDUCTIONS, Reduction, add_weighted, average, metric_total
from accumax._util.trees import PyTree, nodes_of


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
        check_choice(f"metrics[{name!r}]", reduction, REDUCTIONS)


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
    share: Array  # What its loss is multiplied by. That is its weight, or where that is 0, the floor of its count.
    scale: Array  # What its gradient is multiplied by.
    skipped: Array
    value: Array | None
    metrics: Mapping[str, ArrayLike]


def smallest_weight(dtype: DTypeLike) -> float:
    """Return the weight below which its product with an ordinary gradient may round to 0."""
    return float(jnp.finfo(dtype).tiny) ** 0.5


def weigh_batch(
    dtype: DTypeLike,
    weight: ArrayLike,
    factor: ArrayLike,
    finite: ArrayLike,
    value: ArrayLike | None,
    metrics: Mapping[str, ArrayLike],
    count_floor: float,
) -> Batch:
    """Decide whether a batch counts. `factor` is its `rescale_grad`, and `finite` says whether its gradient may."""
    check_not_negative("weight", weight)
    check_scalar("rescale_grad", factor)
    if (number := known(weight)) and not smallest_weight(dtype) < number < jnp.finfo(dtype).max ** 0.5:
        raise ValueError(
            f"weight={weight} times a gradient may leave the range of {jnp.dtype(dtype)}. Rescale the weights."
        )
    weight, factor = jnp.asarray(weight, dtype), jnp.asarray(factor, dtype)
    counts = is_usable_factor(factor) & jnp.isfinite(weight) & (weight >= 0) & finite
    if value is not None:
        check_scalar("value", value)
        value = jnp.asarray(value).real
        # A selector finds nothing to choose in a diverged model. That must not pass for a batch of padding.
        counts &= (weight > 0) | jnp.isfinite(value)
    share = jnp.where(weight == 0, count_floor, weight) if count_floor else weight
    weight, share, factor = (jnp.where(counts, x, 0) for x in (weight, share, factor))
    return Batch(weight, share, share * factor, ~counts, value, metrics)


def count_batch(tally: AnyTally, batch: Batch) -> AnyTally:
    """Return the tally with one more batch."""
    dtype = tally.weight_sum.dtype
    tally = tally._replace(
        weight_sum=tally.weight_sum + batch.weight,
        skipped=jnp.where(batch.skipped, optax.safe_increment(tally.skipped), tally.skipped),
    )
    if batch.value is not None:
        value_sum = add_weighted(tally.value_sum, batch.value, batch.share).astype(dtype)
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
        check_scalar(f"metrics[{name!r}]", batch.metrics[name])
        value = jnp.asarray(batch.metrics[name], dtype)
        # The total so far is one more part, whose weighted sum has been taken already.
        values, weights = (jnp.where(jnp.arange(2) == 0, *pair) for pair in ((total, value), (1, batch.weight)))
        return metric_total(how, values, weights, ~batch.skipped)

    return tally._replace(metrics={key: count_metric(key, total) for key, total in tally.metrics.items()})


class AccumulateState(NamedTuple):
    """With `axis_name`, `grad_sum`, `tally` and the ids and values in `rows` have a leading axis over devices."""

    mini_step: Array  # Calls in the open window.
    gradient_step: Array  # Updates so far.
    updated: Array
    # Means nothing while `mini_step` is 0. `optax.MaskedNode` for integer leaves and for the tables in `rows`.
    grad_sum: PyTree
    rows: dict[str, RowBufferState | RowSumState]
    tally: AnyTally
    last_tally: AnyTally
    inner_state: optax.OptState

    @property
    def traits(self) -> Traits:
        return Traits(holds_gradients=True, is_window=True, weighs_calls=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """The summary of a closed window."""

    value: Array
    """The weighted mean of the `value=` of its calls; 0 if none had both a value and a weight."""
    weight: Array
    """Its total weight."""
    skipped: Array
    """How many of its batches were skipped."""
    metrics: dict[str, Array] = dataclasses.field(default_factory=dict)
    """Its value for each name in the `metrics=` of `accumulate`."""


def rounding_seed(state: AccumulateState) -> Array:
    """Return what a half-precision sum is rounded by in the next call. It differs from call to call."""
    return seed_of(state.gradient_step, state.mini_step)


def has_open_window(state: optax.OptState) -> Array | bool:
    """Return whether any `accumulate` within a state, however deep, has taken calls since it last closed."""
    is_open = False
    for window in nodes_of(state, AccumulateState):
        is_open = is_open | (window.mini_step > 0) | has_open_window(window.inner_state)
    return is_open


def kept_metrics(state: optax.OptState) -> dict[str, Reduction]:
    """Return the `metrics=` of the outermost windows within a state."""
    return dict(parse_key(key) for x in nodes_of(state, AccumulateState) for key in getattr(x.tally, "metrics", {}))


def _find(state: PyTree) -> PyTree:
    found = states_that(state, lambda x: x.is_window)
    if not found:
        raise ValueError(f"state, a {type(state).__name__}, holds no accumulator. Pass the state of accumulate(...).")
    if len(found) > 1:
        raise ValueError(f"state holds {len(found)} accumulators side by side. Pass the part that holds just one.")
    return found[0]


def _arrays(field: PyTree) -> list[Array]:
    # `nnx.Optimizer` keeps each array in a box.
    return [jnp.asarray(x) for x in jax.tree.leaves(field)]


def has_updated(state: optax.OptState) -> Array:
    """Return whether the last call ran the inner optimizer.

    Args:
        state: Any pytree with an accumulator inside: a chain's state, a `TrainState`, an `nnx.Optimizer`. Of nested
            accumulators, the outermost is read.

    Returns:
        A boolean scalar.

    Raises:
        ValueError: If there is no accumulator, or several side by side.
    """
    found = _find(state)
    if isinstance(found, AccumulateState):
        return _arrays(found.updated)[0]
    mini_step, gradient_step = _arrays((found.mini_step, found.gradient_step))
    return (mini_step == 0) & (gradient_step > 0)


def update_count(state: optax.OptState) -> Array:
    """Return how many times the inner optimizer has run.

    Args:
        state: Any pytree with an accumulator inside, as for `has_updated`.

    Returns:
        An integer scalar.
    """
    return _arrays(_find(state).gradient_step)[0]


def last_window(state: optax.OptState) -> Window:
    """Return the value, weight, skipped batches and metrics of the last closed window.

    Args:
        state: Any pytree with an accumulator inside, as for `has_updated`.

    Returns:
        The `Window`. Before the first has closed, its numbers are 0.

    Examples:
        >>> tx = accumax.accumulate(optax.sgd(0.1), every_k=2)
        >>> state = tx.init(0.0)
        >>> for loss, weight in [(4.0, 1), (0.0, 3)]:
        ...     _, state = tx.update(1.0, state, value=loss, weight=weight)
        >>> float(last_window(state).value), float(last_window(state).weight)
        (1.0, 4.0)
    """
    found = _find(state)
    if not isinstance(found, AccumulateState):
        raise ValueError("state is that of MultiSteps, which keeps no record of a window. Use accumulate.")
    metrics = {key: _arrays(x)[0] for key, x in getattr(found.last_tally, "metrics", {}).items()}
    tally = MetricTally(*Tally(*_arrays(found.last_tally[:4])), metrics)
    return Window(average(tally.value_sum, tally.value_weight), tally.weight_sum, tally.skipped, read_metrics(tally))
