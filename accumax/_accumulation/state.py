"""The state of `accumulate`, which is a stored format, and the functions that read it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from accumax._accumulation.row_buffer import RowBufferState, RowSumState
from accumax._accumulation.tally import AnyTally, MetricTally, Tally, parse_key, read_metrics
from accumax._base.average import average
from accumax._base.metrics import Reduction
from accumax._base.nesting import states_with
from accumax._base.rounding import seed_of
from accumax._base.trees import PyTree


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
    for window in states_with(state, "tally"):
        is_open = is_open | (window.mini_step > 0) | has_open_window(window.inner_state)
    return is_open


def kept_metrics(state: optax.OptState) -> dict[str, Reduction]:
    """Return the `metrics=` of the outermost windows within a state."""
    return dict(parse_key(key) for x in states_with(state, "tally") for key in getattr(x.tally, "metrics", {}))


def _find(state: PyTree) -> PyTree:
    found = states_with(state, "mini_step")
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
