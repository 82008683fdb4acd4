"""Scoring a device's examples, and choosing among those of all devices."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._grad.call import GradInfo, Options
from accumax._grad.calls import Calls
from accumax._grad.devices import next_streams
from accumax._grad.examples import Examples, has_weight, spread_weights
from accumax._mining.selectors import Selection, Selector, run_selector
from accumax._sparse.row_sparse import sum_over_devices
from accumax._split.slicing import Outputs
from accumax._util.leading_axis import in_range, take_rows, where_rows, whole_rows
from accumax._util.sharding import gather_all
from accumax._util.sums import average, weighted
from accumax._util.trees import PyTree


class Choice(NamedTuple):
    """The examples that a device differentiates."""

    examples: Examples
    selection: Selection  # Among the examples of all devices.
    rows: Array  # Where each entry of the selection is in this device's batch.
    is_own: Array  # Which entries are valid, and are on this device.
    has_diverged: Array  # No score was finite.

    def report(self, per_example: PyTree, info: GradInfo, options: Options) -> tuple[PyTree, GradInfo]:
        """Return the per-example results of all devices, in the order of the selection, and the info with that."""
        if options.coupled:  # The whole batch was differentiated, with weight only on the chosen.
            per_example = jax.tree.map(lambda x: where_rows(self.is_own, take_rows(x, self.rows)), per_example)
        if options.axes:  # A chosen example is zeros on every device but its own.
            per_example = sum_over_devices(per_example, options.axes)
        loss = jnp.where(self.has_diverged, jnp.nan, info.loss)
        return per_example, dataclasses.replace(info, loss=loss, selection=self.selection)


def choose(select: Selector, calls: Calls, key: PyTree, state: PyTree) -> Choice:
    """Return the examples that `select` chooses, by the scores that were given or that the calls give."""
    call, axes, examples = calls.loss.call, calls.options.axes, calls.examples
    scores = _score(calls, key, state) if call.scores is None else jnp.asarray(call.scores)
    valid = None if examples.weights is None else has_weight(examples.weights)
    scores, valid = jax.tree.map(lambda x: gather_all(whole_rows(x), axes), (scores, valid))
    selection = run_selector(select, scores, valid, call.select_key)
    candidates = jnp.ones(scores.shape, bool) if valid is None else valid
    has_diverged = candidates.any() & ~jnp.any(candidates & jnp.isfinite(scores))

    rows = selection.indices
    if axes:
        rows -= lax.axis_index(axes).astype(rows.dtype) * examples.size
    is_own = selection.valid & in_range(rows, examples.size)
    chosen = (examples.masked if call.options.coupled else examples.chosen)(rows, is_own)
    return Choice(chosen, selection, rows, is_own, has_diverged)


def _score(calls: Calls, key: PyTree, state: PyTree) -> Array:
    """Return each example's weighted mean loss."""
    loss = calls.loss.frozen()

    def body(state: PyTree, part: Examples, key: PyTree, _: ArrayLike) -> tuple[PyTree, Outputs]:
        def scores_of(batch: PyTree, weights: Array | None) -> tuple[Array, PyTree]:
            losses, _, new_state = loss.forward(batch, key, state)
            weights, tokens = spread_weights(weights, losses), range(1, losses.ndim)
            # Multiplying and dividing by a weight would round, and so break ties and bounds.
            scores = average(weighted(losses, weights).sum(tokens), weights.sum(tokens)) if tokens else losses
            return scores, new_state if calls.are_several else None

        scores, new_state = calls.run(scores_of, part)
        return next_streams(new_state, state) if calls.are_several else state, Outputs(scores)

    return calls.scan(body, state, key)[1].per_example
