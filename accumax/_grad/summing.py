"""The loop over one device's microbatches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accumax._grad.backward import differentiate
from accumax._grad.destination import Sums
from accumax._grad.examples import has_weight
from accumax._grad.loss import Arrays, Inputs
from accumax._grad.model_state import next_state
from accumax._grad.plan import Plan
from accumax._jaxpr.run_if import run_if
from accumax._sparse.gradients import Gradient
from accumax._sparse.row_sparse import RowSparse
from accumax._split.microbatches import Microbatch, Outputs
from accumax._util.leading_axis import alike_along_rows, where_rows
from accumax._util.mesh_axes import gather_all, vary, varying_axes
from accumax._util.rounding import seed_of
from accumax._util.sharding import match_type
from accumax._util.trees import Path, PyTree


class PerExample(NamedTuple):
    """Zeros for an example of no weight."""

    losses: Array | None
    aux: dict[Path, PyTree]


class PerMicrobatch(NamedTuple):
    loss: Array  # The weighted losses, in `plan.unit`.
    weight: Array
    metrics: Arrays


class Totals(NamedTuple):
    """What the microbatches of one device gave."""

    grads: dict[Path, Gradient]
    per_example: PerExample
    per_microbatch: PerMicrobatch
    state: PyTree


def sum_microbatches(plan: Plan, sums: Sums, key: PyTree, state: PyTree) -> Totals:
    def body(carry: tuple[Arrays, PyTree], microbatch: Microbatch) -> tuple[tuple[Arrays, PyTree], Outputs]:
        totals, state = carry
        batch, weights = plan.cut(microbatch)
        inputs, weight = Inputs(batch, microbatch.own(key), state), plan.weight_of(batch, weights, microbatch.size)
        totals, rows, loss, result = differentiate(
            plan,
            inputs,
            weights,
            weight,
            sums._replace(totals=totals, seed=seed_of(sums.seed, microbatch.number)),
        )

        aux, metrics = plan.aux.split(result.aux, microbatch.size)
        per_example = PerExample(result.losses if result.losses.ndim else None, aux)
        if weights is not None:
            per_example = jax.tree.map(lambda x: where_rows(has_weight(weights), jnp.asarray(x)), per_example)
            if plan.examples.has_stand_ins and plan.aux.counts_examples and microbatch.size > 1:
                metrics = _weighted_metrics(plan, metrics, inputs, weights)
        summary = jax.tree.map(lambda x: x[None], PerMicrobatch(loss, weight, metrics))
        entries = {path: (x.ids, x.values) for path, x in rows.items()}
        return (totals, next_state(result.state, state, weight > 0)), Outputs(per_example, (summary, entries))

    (totals, state), (per_example, (summaries, entries)) = plan.microbatches.scan(body, (sums.totals, state))
    rows = {path: RowSparse(x[0], x[1], len(plan.loss.leaves[path])) for path, x in entries.items()}
    return Totals({**totals, **rows}, per_example, summaries, state)


def _weighted_metrics(plan: Plan, metrics: Arrays, inputs: Inputs, weights: Array) -> Arrays:
    """Make each example count by its weight in the metrics of a microbatch.

    The loss knows nothing of `weights`, and counts each example that it sees once, stand-ins included. Where that makes
    a difference, the examples run a second time, one by one.
    """
    real, totals = has_weight(weights), weights.sum(axis=range(1, weights.ndim))

    def of_example(example: PyTree, number: Array) -> Arrays:
        key = jax.tree.map(lambda x: jax.random.fold_in(x, number), inputs.key)
        alone = Inputs(jax.tree.map(lambda x: x[None], example), key, inputs.state)
        return plan.aux.split(plan.loss.forward(alone).aux, 1)[1]

    def one_by_one(metrics: Arrays) -> Arrays:
        numbers = jnp.arange(len(real), dtype=jnp.int32)
        each = jax.vmap(of_example)(*alike_along_rows((inputs.batch, numbers)))
        return jax.tree.map(match_type, plan.aux.reduce(each, totals, only_weighted=True), metrics)

    differs = real.any() & (totals.min() < totals.max() if plan.aux.has_means else ~real.all())
    metrics = plan.aux.reduce(jax.tree.map(lambda x: x[None], metrics), jnp.ones(1), only_weighted=True)
    metrics = jax.tree.map(lambda x: vary(x, varying_axes(real, inputs.batch)), metrics)
    # All devices take the branch together, since a sharded table makes them exchange rows in it.
    return run_if(gather_all(differs[None], plan.axes).any(), one_by_one, metrics)
