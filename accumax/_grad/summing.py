"""Differentiating one device's examples, and adding their gradient to the sums."""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._grad.call import GradInfo
from accumax._grad.destination import Sums
from accumax._grad.devices import next_state, shared_state
from accumax._grad.examples import has_weight, spread_weights
from accumax._grad.loss import Arrays, Result
from accumax._grad.plan import Part, Plan
from accumax._jaxpr.remat import with_checkpoints
from accumax._jaxpr.run_if import run_if
from accumax._sparse.gradients import Gradient, weighted_rows
from accumax._sparse.lookups import WithOffsets, row_gradients
from accumax._sparse.row_sparse import RowSparse
from accumax._split.microbatches import Outputs
from accumax._util.averages import power_of_two_near, weighted
from accumax._util.leading_axis import alike_along_rows, where_rows
from accumax._util.mesh_axes import gather_all, vary, varying_axes
from accumax._util.rounding import seed_of
from accumax._util.sharding import in_memory_of, match_type
from accumax._util.sums import Sum
from accumax._util.trees import Path, PyTree
from accumax._util.xla import tied_to

PerExample: TypeAlias = tuple[Array | None, dict[Path, PyTree]]
"""The losses, and the per-example leaves of the aux. An example of no weight has zeros."""


def sum_gradients(
    plan: Plan, sums: Sums, key: PyTree, state: PyTree
) -> tuple[dict[Path, Gradient], PerExample, GradInfo]:
    """Return this device's sums and per-example results, and the rest of the info, on which all devices agree."""

    def body(carry: tuple[Arrays, PyTree], part: Part) -> tuple[tuple[Arrays, PyTree], Outputs]:
        totals, state = carry
        weight = plan.weight_of(part.batch, part.weights, part.microbatch.size)
        weight = jnp.where(jnp.isnan(plan.weight), jnp.nan, weight)  # A batch that is refused counts for nothing.
        own = sums._replace(totals=totals, seed=seed_of(sums.seed, part.microbatch.number))
        totals, rows, loss, result = _differentiate(plan, part, state, weight, own)

        aux, metrics = plan.aux.split(result.aux)
        per_example = result.losses if result.losses.ndim else None, aux
        if (weights := part.weights) is not None:
            per_example = jax.tree.map(lambda x: where_rows(has_weight(weights), jnp.asarray(x)), per_example)
            if plan.calls.has_stand_ins and plan.aux.counts_examples and part.microbatch.size > 1:
                metrics = _weighted_metrics(plan, part, state, metrics, weights)
        scalars = jax.tree.map(lambda x: x[None], (loss, weight, metrics))
        entries = {path: (x.ids, x.values) for path, x in rows.items()}
        state = next_state(result.state, state, _counts(plan, weight, result.losses))
        return (totals, state), Outputs(per_example, (scalars, entries))

    (totals, state), (per_example, (scalars, entries)) = plan.calls.scan(body, (sums.totals, state), key)
    rows = {path: RowSparse(x[0], x[1], len(plan.loss.leaves[path])) for path, x in entries.items()}
    return {**totals, **rows}, per_example, _pooled(plan, state, *scalars)


def _pooled(plan: Plan, state: PyTree, losses: Array, weights: Array, metrics: Arrays) -> GradInfo:
    """Combine each call's share of the loss, its weight and its metrics with those of the other devices."""
    if plan.axes:
        state = shared_state(state, plan.loss.call.state, weights.sum(), plan.weight, plan.axes)
    # Gathering these few numbers leaves a call that closes no window with no all-reduce.
    own = losses, weights, plan.aux.counted_once(metrics)
    losses, weights, each = jax.tree.map(lambda x: gather_all(x, plan.axes), own)
    loss, metrics = losses.sum(), plan.aux.reduce(each, weights, only_weighted=plan.calls.has_stand_ins)
    if plan.is_lone_scalar:
        metrics = {path: jnp.where((plan.weight != 0) | (loss != 0), x[0], metrics[path]) for path, x in each.items()}
    else:
        loss = jnp.where(jnp.isnan(plan.weight), jnp.nan, loss)
    return GradInfo(loss, plan.weight, None, plan.aux.join(dict.fromkeys(plan.aux.reductions) | metrics), None, state)


def _counts(plan: Plan, weight: Array, losses: Array) -> Array:
    """A call that is all padding may have a loss and a gradient of 0/0, and is dropped."""
    return (weight != 0) | jnp.isfinite(losses) if plan.is_lone_scalar else weight > 0


def _differentiate(
    plan: Plan, part: Part, state: PyTree, weight: Array, sums: Sums
) -> tuple[Arrays, dict[Path, RowSparse], Array, Result]:
    """Return the sums with one call's share of the mean gradient added, its share of the rows, and of the loss."""
    dense = plan.loss.dense
    if plan.calls.microbatches.number > 1:
        dense = tied_to(dense, part.microbatch.number)
    scale = _cotangent_scale(plan, part, weight)

    def backward(batch: PyTree, weights: Array | None) -> tuple[Arrays, PyTree, Array, Result]:
        def result_of(dense: Arrays, tables: Arrays) -> Result:
            call = functools.partial(plan.loss, batch=batch, key=part.key, state=state)
            return with_checkpoints(call, dense | tables) if plan.loss.call.options.remat else call(dense | tables)

        loss = WithOffsets.of(result_of, dense, plan.loss.tables)

        def losses_of(dense: Arrays, offsets: PyTree) -> tuple[Array, tuple[Result, PyTree]]:
            result, lookups = loss.fn(dense, offsets)
            return result.losses, (result, lookups)

        losses, pullback, (result, lookups) = jax.vjp(losses_of, dense, loss.zeros(dense), has_aux=True)
        shares = (
            1.0
            if plan.is_lone_scalar
            else (spread_weights(weights, losses) if losses.ndim else weight) / plan.denominator
        )
        shares = match_type(shares, losses)
        grads, offset_grads = pullback(match_type(shares * scale, losses))
        return jax.tree.map(in_memory_of, grads), (lookups, offset_grads), weighted(losses, shares).sum(), result

    factor = jnp.where(plan.is_lone_scalar | (weight > 0), 1 / scale, 0)
    # A lone scalar may have a gradient though it counts nothing, so only its 0/0 is dropped.
    drops_nan = weight == 0 if plan.is_lone_scalar and callable(plan.loss.call.options.mean_over) else None
    adding = {
        path: Sum(sums.totals.get(path, x), sums.factors[path] * factor, seed_of(sums.seed, i), drops_nan)
        for i, (path, x) in enumerate(dense.items())
    }
    grads, sites, loss, result = part.run(backward, {path: adding[path] for path in sums.totals})

    totals = {path: x if path in sums.totals else adding[path].scaled(x) for path, x in grads.items()}
    counts = _counts(plan, weight, result.losses)
    is_refused = jnp.isnan(plan.weight) & (not plan.is_lone_scalar)
    factor = jnp.where(is_refused, jnp.nan, jnp.where(counts, factor, 0))
    rows = {path: weighted_rows(x, factor) for path, x in row_gradients(plan.loss.tables, *sites).items()}
    return totals, rows, jnp.where(counts, loss, 0), result


def _cotangent_scale(plan: Plan, part: Part, weight: Array) -> Array:
    """Return how much larger the cotangent is than the one that `jax.grad` of the whole mean would start from.

    In float16 that one would underflow, so there it is about that of one microbatch's own mean. And the weights are
    divided by a power of two, which rounds nothing even in bfloat16, unless a rule needs the exact number.
    """
    scale = jnp.ones((), weight.dtype)
    if plan.study.has_float16:
        microbatches = max(part.microbatch.size / (plan.calls.size or part.microbatch.size or 1), 1)
        scale = power_of_two_near(jnp.where(weight > 0, plan.weight / weight, 1) * microbatches) / 2
    if plan.is_lone_scalar or plan.study.has_own_backward_rule:
        return scale
    return scale * lax.stop_gradient(plan.denominator) / power_of_two_near(plan.denominator)


def _weighted_metrics(plan: Plan, part: Part, state: PyTree, metrics: Arrays, weights: Array) -> Arrays:
    """Make each example count by its weight in the metrics of a call.

    The loss knows nothing of `weights`, and counts each example that it sees once, stand-ins included. Where that makes
    a difference, the examples run a second time, one by one.
    """
    real, totals = has_weight(weights), weights.sum(axis=range(1, weights.ndim))

    def of_example(example: PyTree, number: Array) -> Arrays:
        key = jax.tree.map(lambda x: jax.random.fold_in(x, number), part.key)
        alone = jax.tree.map(lambda x: x[None], example)
        return plan.aux.split(plan.loss.forward(alone, key, state).aux)[1]

    def of_each(batch: PyTree, _: Array | None) -> Arrays:
        return jax.vmap(of_example)(*alike_along_rows((batch, jnp.arange(len(real), dtype=jnp.int32))))

    def one_by_one(metrics: Arrays) -> Arrays:
        return jax.tree.map(match_type, plan.aux.reduce(part.run(of_each), totals, only_weighted=True), metrics)

    differs = real.any() & (totals.min() < totals.max() if plan.aux.has_means else ~real.all())
    metrics = plan.aux.reduce(jax.tree.map(lambda x: x[None], metrics), jnp.ones(1), only_weighted=True)
    metrics = jax.tree.map(lambda x: vary(x, varying_axes(real, part.batch)), metrics)
    # All devices take the branch together, since a sharded table makes them exchange rows in it.
    return run_if(gather_all(differs[None], plan.axes).any(), one_by_one, metrics)
