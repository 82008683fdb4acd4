"""The way of a batch, from its call to its gradient."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp

from accumax._grad.call import GradCall, GradInfo
from accumax._grad.choosing import choose
from accumax._grad.counting import counter_for
from accumax._grad.devices import on_each_device, own_state, pass_keys
from accumax._grad.examples import Examples
from accumax._grad.loss import Loss
from accumax._grad.per_example import for_each_example
from accumax._grad.plan import CallPlan, calls_for
from accumax._grad.refusals import check_loss
from accumax._grad.summing import Destination, PerExample, sum_gradients
from accumax._sparse.gradients import OVERWRITE_WITH_GRADIENT, Gradient
from accumax._sparse.row_sparse import is_sparse
from accumax._sparse.tables import sharded_tables
from accumax._util.per_tensor import find_tables
from accumax._util.sharding import in_memory_of, trainable, typed_spec, with_spec
from accumax._util.trees import Path, PyTree, flatten_named, is_absent, with_leaves


def gradient(call: GradCall, destination: Destination) -> tuple[PyTree, GradInfo]:
    """Return what the destination makes of the gradient of a call, as a tree like the parameters, and the info."""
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
        if is_sparse(grad) or (destination.window is not None and options.axes):
            return grad
        return in_memory_of(with_spec(grad, typed_spec(param)), param)

    found = treedef.unflatten([gradient_of(*pair) for pair in leaves.items()])
    return found, dataclasses.replace(info, losses=losses, aux=with_leaves(info.aux, aux))


@jax.named_scope("accumax.batch_grad")
def _on_one_device(loss: Loss, destination: Destination) -> tuple[dict[Path, Gradient], PerExample, GradInfo]:
    """Study the loss, choose examples, plan the calls, and sum their gradients."""
    call, options = loss.call, loss.call.options
    examples = Examples.of(call.batch, call.weights)
    state = own_state(call.state, options.axes, (examples.batch, examples.weights))
    scoring_key, key = pass_keys(call.key, options)

    first = calls_for(examples, options.microbatch_size, options.exact).first
    study = loss.study(examples.batch if first.size == examples.size else first.of(examples.batch), key, state)
    counter = counter_for(options, study)
    check_loss(call, study, counter)
    if options.select is not None and not study.types.losses.ndim:
        return _on_one_device(for_each_example(loss, study, key, state), destination)

    choice = None
    if options.select is not None:
        scoring = CallPlan(loss, study, examples, options.scoring_size, options.coupled, counter, (key, state))
        choice = choose(options.select, scoring, scoring_key, state)

    is_masked = options.exact and not choice and call.weights is not None
    sees_padding = options.coupled or (is_masked and study.examples_meet)
    if is_masked and study.program and (beside := study.program.per_example_constants()):
        loss = loss.with_constants(beside, examples.shown(beside, sees_padding))
    examples = choice.examples if choice else examples
    plan = CallPlan(loss, study, examples, options.microbatch_size, sees_padding, counter, (key, state))
    plan.check()

    grads, per_example, info = sum_gradients(plan, destination, key, state)
    if choice:
        per_example, info = choice.report(per_example, info, options)
    return grads, per_example, info
