"""The backward pass of one microbatch: the cotangent that it starts from, and how its gradient joins the sums."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accumax._grad.destination import Sums
from accumax._grad.examples import spread_weights
from accumax._grad.loss import Arrays, Inputs, Result
from accumax._grad.plan import Plan
from accumax._jaxpr.interpreter import try_trace
from accumax._jaxpr.remat import with_checkpoints
from accumax._jaxpr.sinks import add_outputs
from accumax._sparse.gradients import weighted_rows
from accumax._sparse.lookups import WithOffsets
from accumax._sparse.row_sparse import RowSparse
from accumax._util.averages import weighted
from accumax._util.rounding import seed_of
from accumax._util.sharding import match_type
from accumax._util.sums import Sum
from accumax._util.trees import Path, PyTree
from accumax._util.xla import tied_to


class Differentiated(NamedTuple):
    totals: Arrays  # With this microbatch added.
    rows: dict[Path, RowSparse]  # This microbatch's share of the mean.
    loss: Array  # Its weighted losses, in `plan.unit`.
    result: Result


def differentiate(plan: Plan, inputs: Inputs, weights: Array | None, weight: Array, sums: Sums) -> Differentiated:
    """Add the gradient of a microbatch's weighted losses to the sums. `weight` is the total of its `weights`."""
    dense = tied_to(plan.loss.dense, sums.seed) if plan.microbatches.number > 1 else plan.loss.dense

    def result_of(dense: Arrays, tables: Arrays) -> Result:
        if plan.loss.call.options.remat:
            return with_checkpoints(lambda trained: plan.loss(trained, inputs), dense | tables)
        return plan.loss(dense | tables, inputs)

    loss = WithOffsets.of(result_of, dense, plan.loss.tables)

    def losses_of(dense: Arrays, offsets: PyTree) -> tuple[Array, tuple[Result, PyTree]]:
        result, lookups = loss.fn(dense, offsets)
        return result.losses, (result, lookups)

    losses, pullback, (result, lookups) = jax.vjp(losses_of, dense, loss.zeros(dense), has_aux=True)
    divisor = plan.divisor(weight)
    cotangent = match_type((spread_weights(weights, losses) if losses.ndim else weight) / divisor, losses)

    # A microbatch that is all padding may have a gradient of NaN, which a factor of 0 drops.
    factor = jnp.where(weight > 0, divisor, 0)
    factors = {path: factor / denominator for path, denominator in sums.denominators.items()}

    running = {
        path: Sum(total, factors[path], seed_of(sums.seed, i)) for i, (path, total) in enumerate(sums.totals.items())
    }
    if running and (traced := try_trace(pullback, cotangent)):
        positions = traced.as_results(range(len(traced.program.outputs)))[0]
        outputs = add_outputs(traced.program, [cotangent], {positions[path]: x for path, x in running.items()})
        grads, offset_grads = traced.as_results(outputs)
        totals = {path: grads[path] for path in running}
    else:
        grads, offset_grads = pullback(cotangent)
        totals = {path: x.plus(grads[path]) for path, x in running.items()}
    totals |= {path: weighted(x, factors[path]) for path, x in grads.items() if path not in totals}
    rows = loss.gradients(lookups, offset_grads)
    rows = {path: weighted_rows(x, factor / plan.denominator) for path, x in rows.items()}
    return Differentiated(totals, rows, weighted(weighted(losses, cotangent).sum(), factor / plan.unit), result)
