"""A scalar mean as a loss for each example, which is what `select=` needs.

The loss of one example alone is its terms over its own count, plus what depends on no example. The mean of those,
weighed by the counts, is the loss of any batch that they are chosen into.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.counting import counter_for
from accumax._grad.loss import Loss
from accumax._grad.refusals import check_each_alone
from accumax._grad.study import Study
from accumax._util.dtypes import is_key, is_typed_key
from accumax._util.leading_axis import alike_along_rows, along_rows, batch_size, whole_rows
from accumax._util.trees import Argument, PyTree


def for_each_example(loss: Loss, study: Study, key: PyTree, state: PyTree) -> Loss:
    """Return a loss whose batch also has each example's number, and whose weights are the examples' counts."""
    call, options = loss.call, loss.call.options
    alone = loss.study(jax.tree.map(lambda x: whole_rows(x)[:1], study.batch), key, state)
    counter, layout = counter_for(options, alone), AuxLayout.of(call, study, "select=")
    check_each_alone(study, counter)

    def of_each(params: PyTree, numbered: PyTree, *args: Argument, **streams: PyTree) -> PyTree:
        def of_one(example: PyTree, number: Array) -> PyTree:
            result = options.loss_fn(params, _as_batch(example), *args, **_own_keys(streams, number))
            return result if isinstance(result, tuple) else (result,)

        losses, *others = jax.vmap(of_one)(*numbered)
        aux = [layout.from_each_example(others[0])] if options.has_aux else []
        # The state follows no example, so all have moved it on alike, and the first has kept its keys.
        new_state = [jax.tree.map(lambda x: whole_rows(x)[0], others[-1])] if options.has_state else []
        return losses, *aux, *new_state

    def count(example: PyTree, number: Array) -> Array:
        return counter.count(_as_batch(example), _own_keys((key, state), number))

    numbered = alike_along_rows((study.batch, jnp.arange(batch_size(study.batch), dtype=jnp.uint32)))
    weights = jax.vmap(count)(*numbered)
    if call.weights is not None:
        weights = along_rows(weights, jnp.asarray(call.weights)) * call.weights
    options_of_each = dataclasses.replace(options, loss_fn=of_each, mean_over=None)
    call = dataclasses.replace(call, options=options_of_each, batch=numbered, weights=weights)
    return dataclasses.replace(loss, call=call, studied=None)


def _as_batch(example: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], example)


def _own_keys(streams: PyTree, number: Array) -> PyTree:
    """Give an example keys of its own, so that it has its own dropout mask."""

    def own(x: PyTree) -> PyTree:
        if not is_key(x):
            return x
        fold = jax.random.fold_in
        for _ in range(x.ndim if is_typed_key(x) else 0):
            fold = jax.vmap(fold, (0, None))
        return fold(x, number)

    return jax.tree.map(own, streams)
