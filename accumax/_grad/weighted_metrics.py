"""Making each example count by its weight in the metrics of a call.

The loss knows nothing of `weights=`, and counts each example that it sees once, stand-ins included. Where that makes a
difference, the examples run a second time, one by one.
"""

import jax
import jax.numpy as jnp
from jax import Array

from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.calls import Calls
from accumax._grad.examples import Examples, has_weight
from accumax._grad.loss import Arrays
from accumax._jaxpr.run_if import run_if
from accumax._util.leading_axis import alike_along_rows
from accumax._util.sharding import gather_all, match_type, vary, varying_axes
from accumax._util.trees import PyTree


def weighted_metrics(calls: Calls, aux: AuxLayout, part: Examples, streams: PyTree, metrics: Arrays) -> Arrays:
    """`metrics` are those that the loss gave for these examples, with this key and state."""
    assert part.weights is not None
    (key, state), real = streams, has_weight(part.weights)
    weights = part.weights.sum(axis=range(1, part.weights.ndim))

    def of_example(example: PyTree, number: Array) -> Arrays:
        own_key = jax.tree.map(lambda x: jax.random.fold_in(x, number), key)
        alone = jax.tree.map(lambda x: x[None], example)
        return aux.split(calls.loss.forward(alone, own_key, state).aux)[1]

    def of_each(batch: PyTree, _: Array | None) -> Arrays:
        return jax.vmap(of_example)(*alike_along_rows((batch, jnp.arange(len(real), dtype=jnp.int32))))

    def one_by_one(metrics: Arrays) -> Arrays:
        return jax.tree.map(match_type, aux.reduce(calls.run(of_each, part), weights, only_weighted=True), metrics)

    differs = real.any() & (weights.min() < weights.max() if aux.has_means else ~real.all())
    # The branch must keep the types, so the metrics that are given go through the same reduction.
    metrics = aux.reduce(jax.tree.map(lambda x: x[None], metrics), jnp.ones(1), only_weighted=True)
    metrics = jax.tree.map(lambda x: vary(x, varying_axes(real, part.batch)), metrics)
    # All devices take the branch together, since a sharded table makes them exchange rows in it.
    return run_if(gather_all(differs[None], calls.options.axes).any(), one_by_one, metrics)
