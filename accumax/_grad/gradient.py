"""The way of a batch, from its call to its gradient."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp

from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.call import GradCall, GradInfo
from accumax._grad.calling import calls_of
from accumax._grad.calls import Calls
from accumax._grad.choosing import choose
from accumax._grad.counting import counter_for
from accumax._grad.destination import Destination
from accumax._grad.devices import device_keys, on_each_device, own_state, shared_state
from accumax._grad.examples import Examples
from accumax._grad.loss import Loss
from accumax._grad.per_example import for_each_example
from accumax._grad.refusals import check_calls, check_loss
from accumax._grad.summing import PerExample, Summed, Summing
from accumax._grad.weights import Weights, weigh
from accumax._sparse.gradients import OVERWRITE_WITH_GRADIENT, FilledSum, Gradient
from accumax._sparse.row_sparse import is_sparse
from accumax._sparse.tables import sharded_tables
from accumax._util.per_tensor import find_tables
from accumax._util.sharding import gather_all, in_memory_of, trainable, typed_spec, with_spec
from accumax._util.trees import Path, PyTree, flatten_named, is_absent, with_leaves


def gradient(call: GradCall, destination: Destination) -> tuple[PyTree, GradInfo]:
    """Return the gradient of a call, as a tree like the parameters, and the info.

    Where the destination is a window's sum, the tree has a `FilledSum` in the gradient's place.
    """
    options, params = call.options, trainable(call.model)
    leaves, treedef = flatten_named(params)
    tables = {path: leaves[path] for path in find_tables(options.sparse, params)}
    shards = sharded_tables(tables, options.axes) if call.shares_out_batch else {}

    def on_device(own: PyTree, shared: PyTree) -> tuple[dict[Path, Gradient], PerExample, GradInfo]:
        (examples, shards, destination), (arguments, whole) = own, shared
        local = dataclasses.replace(call, **examples, **arguments)
        loss = Loss.of(local, dict(zip(leaves, whole, strict=True)), treedef, list(tables), shards)
        return _on_one_device(loss, destination)

    # The devices along `axis_name` share out the first along their leading axis, and each gets all of the second.
    own = {"batch": call.batch, "weights": call.weights, "scores": call.scores}, shards, destination
    whole = [None if path in shards else x for path, x in leaves.items()]
    shared = {"args": call.args, "key": call.key, "select_key": call.select_key, "state": call.state}, whole
    stays_on_device = destination.window is not None, options.select is None, False
    grads, (losses, aux), info = on_each_device(on_device, options.axes, call.size, own, shared, stays_on_device)

    def gradient_of(path: Path, param: PyTree) -> PyTree:
        grad = cast(PyTree, grads.get(path))
        if path not in grads:  # An integer leaf gets zeros of its own dtype, which Optax can add.
            return param if is_absent(param) else jnp.zeros_like(param)
        if OVERWRITE_WITH_GRADIENT in path:
            return jnp.where(info.weight == 0, param, grad)
        if path in (destination.window or ()):
            return FilledSum(grad)
        if is_sparse(grad) or (destination.window is not None and options.axes):
            return grad
        return in_memory_of(with_spec(grad, typed_spec(param)), param)

    found = treedef.unflatten([gradient_of(*pair) for pair in leaves.items()])
    return found, dataclasses.replace(info, losses=losses, aux=with_leaves(info.aux, aux))


@jax.named_scope("accumax.batch_grad")
def _on_one_device(loss: Loss, destination: Destination) -> tuple[dict[Path, Gradient], PerExample, GradInfo]:
    """Read the loss, choose examples, weigh them, sum their gradients, and pool the rest with the other devices."""
    call, options = loss.call, loss.call.options
    examples = Examples.of(call.batch, call.weights)
    state = own_state(call.state, options.axes, (examples.batch, examples.weights))
    scoring_key, key = options.keys(device_keys(call.key, options.axes))

    first = calls_of(options.calling, examples.batch, options.microbatch_size).first
    study = loss.study(examples.batch if first.size == examples.size else first.of(examples.batch), key, state)
    counter = counter_for(options, study)
    loss = loss.after(study, counter.guards if call.joined_by else {})
    check_loss(call, study, counter)
    if options.select is not None and not study.types.losses.ndim:
        return _on_one_device(for_each_example(loss, study, key, state), destination)

    choice, sees_padding = None, options.coupled
    if options.select is not None:
        choice = choose(options.select, Calls(loss, examples, options.scoring_size, sees_padding), scoring_key, state)
        examples = choice.examples
    elif call.weights is not None and options.calling.is_exact and study.program:
        sees_padding = sees_padding or study.examples_meet
        beside = study.program.per_example_constants()
        loss = loss.with_constants(beside, examples.shown(beside, sees_padding) if beside else [])

    calls = Calls(loss, examples, options.microbatch_size, sees_padding)
    aux = AuxLayout.of(call, study, _joins_aux(calls))
    check_calls(calls, study, aux)
    weights = weigh(calls, study.types.losses, counter, (key, state))
    summed = Summing(calls, study, weights, aux, destination).run(key, state)

    per_example, info = summed.per_example, _pooled(summed, calls, weights, aux)
    if choice:
        per_example, info = choice.report(per_example, info, options)
    return destination.finish(call, summed.totals), per_example, info


def _joins_aux(calls: Calls) -> str:
    """Name what will combine the aux of several calls or examples, if anything does."""
    if calls.options.axes:
        return "axis_name"
    if calls.are_several:
        return "exact=False"
    if calls.examples.weights is not None:
        return "select=" if calls.options.select else "weights="
    return ""


def _pooled(summed: Summed, calls: Calls, weights: Weights, aux: AuxLayout) -> GradInfo:
    """Combine each call's share of the loss, and its metrics, with those of the other calls and devices."""
    axes, state = calls.options.axes, summed.state
    if axes:
        state = shared_state(state, calls.loss.call.state, weights.of_calls.sum(), weights.total, axes)
    # Gathering these few numbers leaves a call that closes no window with no all-reduce.
    own = summed.losses, weights.of_calls, aux.counted_once(summed.metrics)
    losses, of_calls, each = jax.tree.map(lambda x: gather_all(x, axes), own)
    loss, metrics = losses.sum(), aux.reduce(each, of_calls, only_weighted=calls.has_stand_ins)
    for path, floor in weights.counter.metric_floors.items():
        metrics[path] += weights.uncounted(each[path], of_calls, floor)
    if weights.is_lone_scalar:  # Its metrics are the loss's own, unless the batch is nothing but padding.
        has_result = (weights.total != 0) | (loss != 0)
        metrics = {path: jnp.where(has_result, x[0], metrics[path]) for path, x in each.items()}
    else:
        loss = jnp.where(jnp.isnan(weights.total), jnp.nan, loss)
    counter = weights.counter
    floor = counter.floor if calls.loss.call.window and (counter.floor or counter.is_read) else None
    return GradInfo(loss, weights.total, None, aux.join(dict.fromkeys(aux.reductions) | metrics), None, state, floor)
