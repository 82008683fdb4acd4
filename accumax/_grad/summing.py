"""Differentiating one device's examples, and adding their gradient to the sums of a batch or of a window."""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.calls import Calls
from accumax._grad.destination import Destination
from accumax._grad.devices import next_state
from accumax._grad.examples import Examples, has_weight, spread_weights
from accumax._grad.loss import Arrays, Result
from accumax._grad.study import Study
from accumax._grad.weighted_metrics import weighted_metrics
from accumax._grad.weights import Weights
from accumax._sparse.gradients import weighted_rows
from accumax._sparse.lookups import WithOffsets, row_gradients
from accumax._sparse.row_sparse import RowSparse
from accumax._split.slicing import Outputs
from accumax._util.leading_axis import where_rows
from accumax._util.rounding import seed_of
from accumax._util.sharding import in_memory_of, match_type, vary
from accumax._util.sums import Sum, power_of_two_near, weighted
from accumax._util.trees import Path, PyTree
from accumax._util.xla import tied_to

PerExample: TypeAlias = tuple[Array | None, dict[Path, PyTree]]
"""The losses, and the per-example leaves of the aux. An example of no weight has zeros."""


class Summed(NamedTuple):
    """What one device's calls give."""

    totals: dict[Path, PyTree]  # The destination's sums with all the calls in them, and the rows of sparse tables.
    per_example: PerExample
    losses: Array  # Each call's share of the mean loss.
    metrics: Arrays  # With a leading axis over the calls.
    state: PyTree


class _Backward(NamedTuple):
    """What one backward pass gives."""

    terms: list[Array]  # The gradients that have a sum to be added to, which come first for that.
    others: Arrays
    lookups: PyTree  # The ids of the rows of sparse tables, and the gradients of those rows.
    loss: Array  # The call's share of the mean.
    result: Result


@dataclasses.dataclass(frozen=True, eq=False)
class Summing:
    calls: Calls
    study: Study
    weights: Weights
    aux: AuxLayout
    destination: Destination

    def run(self, key: PyTree, state: PyTree) -> Summed:
        start = self.destination.start(self.calls), state
        (totals, state), outputs = self.calls.scan(self._of_call, start, key, is_sum=(True, False))
        losses, metrics, entries = outputs.per_microbatch
        tables = self.calls.loss.tables
        rows = {path: RowSparse(ids, values, len(tables[path].array)) for path, (ids, values) in entries.items()}
        return Summed({**totals, **rows}, outputs.per_example, losses, metrics, state)

    def _of_call(
        self, carry: tuple[Arrays, PyTree], part: Examples, key: PyTree, number: ArrayLike
    ) -> tuple[tuple[Arrays, PyTree], Outputs]:
        totals, state = carry
        weight = self.weights.of_calls[number]
        share = self.weights.share_of(weight)
        totals, rows, loss, result = self._differentiate(totals, part, (key, state), share, number)

        aux, metrics = self.aux.split(result.aux)
        per_example = result.losses if result.losses.ndim else None, aux
        if (weights := part.weights) is not None:
            per_example = jax.tree.map(lambda x: where_rows(has_weight(weights), jnp.asarray(x)), per_example)
            if self.calls.has_stand_ins and self.aux.counts_examples and part.size > 1:
                metrics = weighted_metrics(self.calls, self.aux, part, (key, state), metrics)
        loss, metrics = jax.tree.map(lambda x: x[None], (loss, metrics))
        entries = {path: (x.ids, x.values) for path, x in rows.items()}
        state = next_state(result.state, state, self.weights.counts(weight, result.losses))
        return (totals, state), Outputs(per_example, (loss, metrics, entries))

    def _differentiate(
        self, totals: Arrays, part: Examples, streams: PyTree, weight: Array, number: ArrayLike
    ) -> tuple[Arrays, dict[Path, RowSparse], Array, Result]:
        """Add one call's share of the gradient to the totals. Return them, its rows, its loss and its result."""
        calls, weights = self.calls, self.weights
        dense = tied_to(calls.loss.dense, number) if calls.are_several else calls.loss.dense
        scale = self._cotangent_scale(part, streams, weight, number)

        def backward(batch: PyTree, own_weights: Array | None) -> _Backward:
            def result_of(dense: Arrays, tables: Arrays) -> Result:
                return calls.loss(dense | tables, batch, *streams)

            def losses_of(dense: Arrays, offsets: PyTree) -> tuple[Array, tuple[Result, PyTree]]:
                result, lookups = loss.fn(dense, offsets)
                # A loss that ends in `pmean` is one number for all devices. Marked as each one's own, it gets the sum
                # of their shares as its cotangent, and not just one share.
                return vary(result.losses, calls.options.axes), (result, lookups)

            loss = WithOffsets.of(result_of, dense, calls.loss.tables)
            losses, pullback, (result, lookups) = jax.vjp(losses_of, dense, loss.zeros(dense), has_aux=True)
            of_each_loss = spread_weights(own_weights, losses) if losses.ndim else weight
            shares = match_type(1.0 if weights.is_lone_scalar else of_each_loss / weights.denominator, losses)
            grads, offset_grads = pullback(match_type(shares * scale, losses))
            grads = jax.tree.map(in_memory_of, grads)
            terms = [grads.pop(path) for path in totals]
            return _Backward(terms, grads, (lookups, offset_grads), weighted(losses, shares).sum(), result)

        # The scale is taken out again as the gradients are added. A batch that is refused makes a mean NaN, and adds
        # nothing to a window.
        unscale = jnp.where(weights.is_lone_scalar | (weight > 0), 1 / scale, 0)
        is_refused = jnp.isnan(weights.total) & (not weights.is_lone_scalar)
        for_mean = jnp.where(is_refused, jnp.nan, unscale)
        for_window = unscale * weights.in_a_window
        # A lone scalar may have a gradient though it counts nothing, so only its 0/0 is dropped.
        drops_nan = weights.total == 0 if weights.is_lone_scalar and weights.counter.is_of_data else None
        window, seed = self.destination.window or {}, self.destination.seed
        seed = seed_of(0 if seed is None else seed.ravel()[0], number)
        sums = {
            path: Sum(x, for_window if path in window else for_mean, seed_of(seed, i), drops_nan)
            for i, (path, x) in enumerate((dense | totals).items())
        }
        found = _Backward(*calls.run(backward, part, [sums[path] for path in totals]))

        totals = dict(zip(totals, found.terms, strict=True))
        totals |= {path: sums[path].scaled(x) for path, x in found.others.items()}
        counts = weights.counts(weight, found.result.losses)
        for_rows = jnp.where(counts | is_refused, for_mean, 0)
        rows = {
            path: weighted_rows(x, for_rows) for path, x in row_gradients(calls.loss.tables, *found.lookups).items()
        }
        return totals, rows, jnp.where(counts, found.loss, 0), found.result

    def _cotangent_scale(self, part: Examples, streams: PyTree, weight: Array, number: ArrayLike) -> Array:
        """Return how much larger the cotangent is than the one that `jax.grad` of the whole mean would start from.

        In float16 that one would underflow, so there it is about that of one microbatch's own mean. The loss's own
        scale counts towards that, since the two together could overflow. And the weights are divided by a power of two,
        which rounds nothing even in bfloat16, unless a rule needs the exact number.
        """
        weights, scale = self.weights, jnp.ones((), weight.dtype)
        if self.study.has_float16:
            if self.study.has_linear_backward_pass:
                calls = jnp.where(weight > 0, weights.total / weight, 1)
                wanted = calls * self._microbatches_filled(part, streams, weight)
                scale = power_of_two_near(jnp.fmax(wanted / self.study.loss_scale(part.batch, streams), 1)) / 2
            # A loss that counts nothing divides the cotangent by its floor, however tiny.
            if floor := weights.counter.floor:
                scale *= jnp.where(weights.of_calls[number] == 0, power_of_two_near(jnp.float32(floor)) / 2, 1)
        if weights.is_lone_scalar or self.study.has_own_backward_rule:
            return scale
        return scale * lax.stop_gradient(weights.denominator) / power_of_two_near(weights.denominator)

    def _microbatches_filled(self, part: Examples, streams: PyTree, weight: Array) -> ArrayLike:
        """Return how many microbatches a call's weight would fill, with no padding and all weights like the heaviest.

        The real examples of a batch that is mostly padding have large cotangents as it is. Scaled up by the number of
        all its microbatches, those would overflow.
        """
        if not self.calls.split_size:
            return 1
        microbatches, when_full = part.size / self.calls.split_size, self.weights.counter.when_full
        if part.weights is not None:
            fullness = part.weights.mean() / part.weights.max()
        else:
            fullness = weight / when_full(part.batch, streams) if when_full else 1
        return jnp.fmin(jnp.fmax(microbatches * fullness, 1), microbatches)  # Where nothing counts, it was 0/0.
