"""Differentiating one device's examples, and adding their gradient to the sums of a batch or of a window."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from accumax._grad.call import GradCall, GradInfo
from accumax._grad.devices import next_state, shared_state
from accumax._grad.examples import Examples, has_weight, spread_weights
from accumax._grad.loss import Arrays, Result
from accumax._grad.plan import CallPlan
from accumax._jaxpr.remat import with_checkpoints
from accumax._jaxpr.run_if import run_if
from accumax._sparse.gradients import Gradient, weighted_rows
from accumax._sparse.lookups import WithOffsets, row_gradients
from accumax._sparse.row_sparse import RowSparse, is_sparse, sum_over_devices
from accumax._split.slicing import Outputs
from accumax._util.dtypes import is_inexact, storage_dtype
from accumax._util.leading_axis import alike_along_rows, where_rows
from accumax._util.per_tensor import find_tables
from accumax._util.rounding import seed_of
from accumax._util.sharding import gather_all, in_memory_of, match_type, typed_spec, vary, varying_axes
from accumax._util.sums import Sum, power_of_two_near, weighted
from accumax._util.trees import Path, PyTree, arrays_of, flatten_named, is_absent
from accumax._util.xla import own_zeros, tied_to

PerExample: TypeAlias = tuple[Array | None, dict[Path, PyTree]]
"""The losses, and the per-example leaves of the aux. An example of no weight has zeros."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Destination:
    """Where a gradient goes: into the mean of its batch, or, times the batch's weight, into the sums of a window."""

    dtype: DTypeLike | None = dataclasses.field(metadata={"static": True})  # Of the sums for the mean.
    # Add even a single microbatch to a sum, as a window would.
    always_sums: bool = dataclasses.field(default=False, metadata={"static": True})
    # With `axis_name`, these two have a leading axis over the devices. So has the result, in which a parameter that has
    # no sum here gets each device's share of the mean.
    window: Arrays | None = None
    seed: Array | None = None  # For rounding a window's sums of half precision. It differs from call to call.

    def in_window(self, call: GradCall, sums: Arrays, seed: Array) -> "Destination":
        """Take those of a window's sums that have the type of a dense gradient. Under ZeRO-1, some may not."""
        params, axes = arrays_of(call.model), call.options.axes
        leaves, tables = flatten_named(params)[0], find_tables(call.options.sparse, params)

        def fits(param: PyTree, total: Array) -> bool:
            own = jnp.shape(total)[bool(axes) :], typed_spec(total)[bool(axes) :]
            return not is_absent(param) and is_inexact(param) and own == (jnp.shape(param), typed_spec(param))

        fitting = {path: x for path, x in sums.items() if path not in tables and fits(leaves.get(path), x)}
        return dataclasses.replace(self, window=fitting, seed=seed)

    def start(self, plan: CallPlan) -> Arrays:
        """Return this device's sums. A parameter that gets a single term, and has no earlier ones, needs none."""
        dense, totals = plan.loss.dense, {}
        if self.always_sums or plan.calls.number > 1 or plan.split_size or plan.options.max_array_bytes:
            zeros = {path: jnp.zeros_like(in_memory_of(x), storage_dtype(self.dtype, x)) for path, x in dense.items()}
            totals = {path: own_zeros(x, jnp.zeros(())) for path, x in zeros.items()}
        own = {path: x[0] if plan.axes else x for path, x in (self.window or {}).items()}
        return totals | {path: vary(x, varying_axes(dense[path])) for path, x in own.items()}

    def finish(self, plan: CallPlan, totals: dict[Path, PyTree]) -> dict[Path, Gradient]:
        """Return the result, from the sums of `start` with all added, and the others' share of the mean."""
        if self.window is None:
            totals = {path: x if is_sparse(x) else x.astype(storage_dtype(self.dtype, x)) for path, x in totals.items()}
            return sum_over_devices(totals, plan.axes) if plan.axes else totals
        # Inside the user's own `shard_map`, the sums have an axis over devices and a gradient has none.
        apart = totals if plan.loss.call.shares_out_batch else self.window if plan.axes else ()
        return totals | {path: jax.tree.map(lambda x: x[None], totals[path]) for path in apart}


def sum_gradients(
    plan: CallPlan, destination: Destination, key: PyTree, state: PyTree
) -> tuple[dict[Path, Gradient], PerExample, GradInfo]:
    """Return the destination's result and this device's per-example ones, and the rest of the info, which all share."""
    _ = plan.weight, plan.aux  # Both are needed inside the loop, and must not be traced there first.

    def body(
        carry: tuple[Arrays, PyTree], part: Examples, key: PyTree, number: ArrayLike
    ) -> tuple[tuple[Arrays, PyTree], Outputs]:
        totals, state = carry
        weight = jnp.where(jnp.isnan(plan.weight), jnp.nan, plan.weight_of(part))  # A refused batch counts for nothing.
        loss_of = functools.partial(plan.loss, key=key, state=state)
        share = jnp.where(weight == 0, plan.floor, weight) if plan.floor else weight
        totals, rows, loss, result = _differentiate(plan, destination, totals, loss_of, part, share, number)

        aux, metrics = plan.aux.split(result.aux)
        per_example = result.losses if result.losses.ndim else None, aux
        if (weights := part.weights) is not None:
            per_example = jax.tree.map(lambda x: where_rows(has_weight(weights), jnp.asarray(x)), per_example)
            if plan.reruns_for_metrics and part.size > 1:
                metrics = _weighted_metrics(plan, part, key, state, metrics, weights)
        scalars = jax.tree.map(lambda x: x[None], (loss, weight, metrics))
        entries = {path: (x.ids, x.values) for path, x in rows.items()}
        state = next_state(result.state, state, _counts(plan, weight, result.losses))
        return (totals, state), Outputs(per_example, (scalars, entries))

    (totals, state), (per_example, (scalars, entries)) = plan.scan(
        body, (destination.start(plan), state), key, (True, False)
    )
    rows = {path: RowSparse(x[0], x[1], len(plan.loss.leaves[path])) for path, x in entries.items()}
    return destination.finish(plan, {**totals, **rows}), per_example, _pooled(plan, state, *scalars)


def _differentiate(
    plan: CallPlan,
    destination: Destination,
    totals: Arrays,
    loss_of: Callable[[Arrays, PyTree], Result],
    part: Examples,
    weight: Array,
    number: ArrayLike,
) -> tuple[Arrays, dict[Path, RowSparse], Array, Result]:
    """Return the totals with one call's share of the gradient added, its share of the rows, and of the loss."""
    dense = tied_to(plan.loss.dense, number) if plan.calls.number > 1 else plan.loss.dense
    scale = _cotangent_scale(plan, part, weight)

    def backward(batch: PyTree, weights: Array | None) -> tuple[list[Array], Arrays, PyTree, Array, Result]:
        def result_of(dense: Arrays, tables: Arrays) -> Result:
            if plan.options.remat:
                return with_checkpoints(lambda trained: loss_of(trained, batch), dense | tables)
            return loss_of(dense | tables, batch)

        loss = WithOffsets.of(result_of, dense, plan.loss.tables)

        def losses_of(dense: Arrays, offsets: PyTree) -> tuple[Array, tuple[Result, PyTree]]:
            result, lookups = loss.fn(dense, offsets)
            return result.losses, (result, lookups)

        losses, pullback, (result, lookups) = jax.vjp(losses_of, dense, loss.zeros(dense), has_aux=True)
        own = spread_weights(weights, losses) if losses.ndim else weight
        shares = match_type(1.0 if plan.is_lone_scalar else own / plan.denominator, losses)
        grads, offset_grads = pullback(match_type(shares * scale, losses))
        grads = jax.tree.map(in_memory_of, grads)
        terms = [grads.pop(path) for path in totals]
        return terms, grads, (lookups, offset_grads), weighted(losses, shares).sum(), result

    # The scale is taken out again as the gradients are added. A batch that is refused makes a mean NaN, and adds
    # nothing to a window.
    factor = jnp.where(plan.is_lone_scalar | (weight > 0), 1 / scale, 0)
    is_refused = jnp.isnan(plan.weight) & (not plan.is_lone_scalar)
    for_mean, for_window = jnp.where(is_refused, jnp.nan, factor), factor * jnp.where(plan.weight > 0, plan.weight, 0)
    seed = seed_of(0 if destination.seed is None else destination.seed.ravel()[0], number)
    # A lone scalar may have a gradient though it counts nothing, so only its 0/0 is dropped.
    drops_nan = weight == 0 if plan.is_lone_scalar and plan.counter.is_of_data else None
    sums = {
        path: Sum(x, for_window if path in (destination.window or ()) else for_mean, seed_of(seed, i), drops_nan)
        for i, (path, x) in enumerate((dense | totals).items())
    }
    added, alone, sites, loss, result = plan.run(backward, part, [sums[path] for path in totals])

    totals = dict(zip(totals, added, strict=True)) | {path: sums[path].scaled(x) for path, x in alone.items()}
    counts = _counts(plan, weight, result.losses)
    for_rows = jnp.where(counts | is_refused, for_mean, 0)
    rows = {path: weighted_rows(x, for_rows) for path, x in row_gradients(plan.loss.tables, *sites).items()}
    return totals, rows, jnp.where(counts, loss, 0), result


def _counts(plan: CallPlan, weight: Array, losses: Array) -> Array:
    """A call that is all padding may have a loss and a gradient of 0/0, and is dropped."""
    return (weight != 0) | jnp.isfinite(losses) if plan.is_lone_scalar else weight > 0


def _cotangent_scale(plan: CallPlan, part: Examples, weight: Array) -> Array:
    """Return how much larger the cotangent is than the one that `jax.grad` of the whole mean would start from.

    In float16 that one would underflow, so there it is about that of one microbatch's own mean. And the weights are
    divided by a power of two, which rounds nothing even in bfloat16, unless a rule needs the exact number.
    """
    scale = jnp.ones((), weight.dtype)
    if plan.study.has_float16:
        microbatches = max(part.size / (plan.split_size or part.size or 1), 1)
        scale = power_of_two_near(jnp.where(weight > 0, plan.weight / weight, 1) * microbatches) / 2
    if plan.is_lone_scalar or plan.study.has_own_backward_rule:
        return scale
    return scale * lax.stop_gradient(plan.denominator) / power_of_two_near(plan.denominator)


def _weighted_metrics(
    plan: CallPlan, part: Examples, key: PyTree, state: PyTree, metrics: Arrays, weights: Array
) -> Arrays:
    """Make each example count by its weight in the metrics of a call.

    The loss knows nothing of `weights`, and counts each example that it sees once, stand-ins included. Where that makes
    a difference, the examples run a second time, one by one.
    """
    real, totals = has_weight(weights), weights.sum(axis=range(1, weights.ndim))

    def of_example(example: PyTree, number: Array) -> Arrays:
        own_key = jax.tree.map(lambda x: jax.random.fold_in(x, number), key)
        alone = jax.tree.map(lambda x: x[None], example)
        return plan.aux.split(plan.loss.forward(alone, own_key, state).aux)[1]

    def of_each(batch: PyTree, _: Array | None) -> Arrays:
        return jax.vmap(of_example)(*alike_along_rows((batch, jnp.arange(len(real), dtype=jnp.int32))))

    def one_by_one(metrics: Arrays) -> Arrays:
        return jax.tree.map(match_type, plan.aux.reduce(plan.run(of_each, part), totals, only_weighted=True), metrics)

    differs = real.any() & (totals.min() < totals.max() if plan.aux.has_means else ~real.all())
    metrics = plan.aux.reduce(jax.tree.map(lambda x: x[None], metrics), jnp.ones(1), only_weighted=True)
    metrics = jax.tree.map(lambda x: vary(x, varying_axes(real, part.batch)), metrics)
    # All devices take the branch together, since a sharded table makes them exchange rows in it.
    return run_if(gather_all(differs[None], plan.axes).any(), one_by_one, metrics)


def _pooled(plan: CallPlan, state: PyTree, losses: Array, weights: Array, metrics: Arrays) -> GradInfo:
    """Combine each call's share of the loss, its weight and its metrics with those of the other devices."""
    if plan.axes:
        state = shared_state(state, plan.loss.call.state, weights.sum(), plan.weight, plan.axes)
    # Gathering these few numbers leaves a call that closes no window with no all-reduce.
    own = losses, weights, plan.aux.counted_once(metrics)
    losses, weights, each = jax.tree.map(lambda x: gather_all(x, plan.axes), own)
    loss, metrics = losses.sum(), plan.aux.reduce(each, weights, only_weighted=plan.has_stand_ins)
    if plan.is_lone_scalar:
        metrics = {path: jnp.where((plan.weight != 0) | (loss != 0), x[0], metrics[path]) for path, x in each.items()}
    else:
        loss = jnp.where(jnp.isnan(plan.weight), jnp.nan, loss)
    return GradInfo(loss, plan.weight, None, plan.aux.join(dict.fromkeys(plan.aux.reductions) | metrics), None, state)
