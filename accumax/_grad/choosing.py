"""Scoring a device's examples, and choosing among those of all devices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._grad.devices import next_streams
from accumax._grad.examples import Examples, has_weight, spread_weights
from accumax._grad.loss import Loss
from accumax._grad.plan import Calls, Part
from accumax._mining.selectors import Selection, run_selector
from accumax._split.microbatches import Outputs
from accumax._util.averages import average, weighted
from accumax._util.leading_axis import take_rows, where_rows, whole_rows
from accumax._util.mesh_axes import gather_all
from accumax._util.trees import PyTree


class Choice(NamedTuple):
    """The examples that a device differentiates."""

    examples: Examples
    selection: Selection | None = None  # Among the examples of all devices.
    rows: Array | None = None  # Where each entry of the selection is in this device's batch.
    is_own: Array | None = None  # Which entries are valid, and are on this device.
    is_masked: bool = False  # The examples are all those of the batch, and only the chosen have weight.
    has_diverged: Array | bool = False  # No score was finite.

    def in_order(self, per_example: PyTree) -> PyTree:
        """Put results in the order of the selection. Only a coupled loss gives them in the order of the batch."""
        rows, is_own = self.rows, self.is_own
        if rows is None or is_own is None or not self.is_masked:
            return per_example
        return jax.tree.map(lambda x: where_rows(is_own, take_rows(x, rows)), per_example)


def choose(loss: Loss, examples: Examples, key: PyTree, state: PyTree) -> Choice:
    """Return the examples that `select` chooses, or all of them."""
    call, axes = loss.call, loss.call.options.axes
    if call.options.select is None:
        return Choice(examples)
    scores = _score(loss, examples, key, state) if call.scores is None else jnp.asarray(call.scores)
    scores, valid = jax.tree.map(
        whole_rows, (scores, None if examples.weights is None else has_weight(examples.weights))
    )
    if axes:
        scores, valid = jax.tree.map(lambda x: gather_all(x, axes), (scores, valid))
    selection = run_selector(call.options.select, scores, valid, call.select_key)
    candidates = jnp.ones(scores.shape, bool) if valid is None else valid
    has_diverged = candidates.any() & ~jnp.any(candidates & jnp.isfinite(scores))

    rows = selection.indices
    if axes:
        rows -= lax.axis_index(axes).astype(rows.dtype) * examples.size
    is_own = selection.valid & (rows >= 0) & (rows < examples.size)
    chosen = (examples.masked if call.options.coupled else examples.chosen)(rows, is_own)
    return Choice(chosen, selection, rows, is_own, call.options.coupled, has_diverged)


def _score(loss: Loss, examples: Examples, key: PyTree, state: PyTree) -> Array:
    """Return each example's weighted mean loss."""
    loss, options = loss.frozen(), loss.call.options

    def body(state: PyTree, part: Part) -> tuple[PyTree, Outputs]:
        def scores_of(batch: PyTree, weights: Array | None) -> tuple[Array, PyTree]:
            losses, _, new_state = loss.forward(batch, part.key, state)
            weights, tokens = spread_weights(weights, losses), range(1, losses.ndim)
            # Multiplying and dividing by a weight would round, and so break ties and bounds.
            scores = average(weighted(losses, weights).sum(tokens), weights.sum(tokens)) if tokens else losses
            return scores, None if options.exact else new_state

        scores, new_state = part.run(scores_of)
        return state if options.exact else next_streams(new_state, state), Outputs(scores)

    return Calls.of(examples, options.scoring_size, options, options.coupled).scan(body, state, key)[1].per_example
