"""The function that `batch_grad` returns: the way of a batch, from its call to its gradient."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._base.axes import are_unbound, vary
from accumax._base.dtypes import is_inexact
from accumax._base.sharding import trainable, typed_spec, with_spec
from accumax._base.trees import Argument, Path, PyTree, flatten_named, is_absent, with_leaves
from accumax._containers.gradients import OVERWRITE_WITH_GRADIENT
from accumax._containers.per_tensor import find_tables
from accumax._containers.row_sparse import is_sparse
from accumax._gradients.call import Call, Options
from accumax._gradients.choosing import choose
from accumax._gradients.destination import BatchMean, Destination
from accumax._gradients.devices import on_each_device, pass_keys
from accumax._gradients.examples import Examples
from accumax._gradients.info import GradInfo
from accumax._gradients.loss import Arrays, Loss
from accumax._gradients.model_state import own_state
from accumax._gradients.plan import make_plan
from accumax._gradients.pooling import Summary, pool
from accumax._gradients.summing import PerExample, sum_microbatches
from accumax._jaxprs.tables import Table, sharded_tables


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradientFunction:
    """A gradient function whose calls `make_step` and `check_exact` can look into."""

    options: Options

    def __post_init__(self) -> None:
        object.__setattr__(self, "__name__", "grad_fn")  # For `jax.jit` and `functools.wraps`, as a function has.

    def as_call(
        self, params: PyTree, batch: PyTree, args: Sequence[Argument], keywords: Mapping[str, Argument]
    ) -> Call:
        """Return a call of a pure loss on a tree of parameters, which has changed nothing yet."""
        return Call.of(self.options, params, batch, args, keywords)


class BatchGrad(GradientFunction):
    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        *args: Argument,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        key: PyTree = None,
        select_key: Array | None = None,
        state: PyTree = None,
        **unknown: Argument,
    ) -> tuple[PyTree, GradInfo]:
        keywords = {"weights": weights, "scores": scores, "key": key, "select_key": select_key, "state": state}
        return gradient(self.as_call(params, batch, args, keywords | unknown), BatchMean())


class _Own(NamedTuple):
    """What the devices along `axis_name` share out, along the leading axis."""

    batch: PyTree
    weights: ArrayLike | None
    scores: ArrayLike | None
    table_shards: Arrays
    destination: Destination


class _Shared(NamedTuple):
    """What every device gets whole."""

    params: PyTree  # With None for each of the `table_shards`.
    args: Sequence[Argument]
    key: PyTree
    select_key: Array | None
    state: PyTree


class _Found(NamedTuple):
    grads: dict[Path, PyTree]
    per_example: PerExample
    summary: Summary


def gradient(call: Call, destination: Destination) -> tuple[PyTree, GradInfo]:
    """Return what the destination makes of the gradient of a call, as a tree like the parameters, and the info."""
    options, params = call.options, trainable(call.model)
    leaves, treedef = flatten_named(params)
    tables = {path: leaves[path] for path in find_tables(options.sparse, params)}
    shards = sharded_tables(tables, options.axes) if are_unbound(options.axes) else {}

    def on_device(own: _Own, shared: _Shared) -> _Found:
        whole = {path: Table.of_shard(x, path, options.axes) for path, x in own.table_shards.items()}
        found = dict(zip(leaves, shared.params, strict=True)) | {path: table.array for path, table in whole.items()}
        # Unmarked, the parameters' gradient would be summed over devices after every microbatch.
        found = jax.tree.map(
            lambda x: vary(jnp.asarray(x), options.axes if is_inexact(x) else ()), list(found.values())
        )
        found = dict(zip(leaves, found, strict=True))
        local = dataclasses.replace(
            call,
            batch=own.batch,
            weights=own.weights,
            scores=own.scores,
            args=shared.args,
            key=shared.key,
            select_key=shared.select_key,
            state=shared.state,
        )
        return _on_device(
            Loss(local, found, treedef, {path: Table(found[path], path) for path in tables} | whole), own.destination
        )

    own = _Own(call.batch, call.weights, call.scores, shards, destination)
    whole = [None if path in shards else x for path, x in leaves.items()]
    shared = _Shared(whole, call.args, call.key, call.select_key, call.state)
    stays_on_device = destination.keeps_devices_apart, options.select is None, False
    grads, per_example, summary = on_each_device(
        on_device, options.axes, call.size, own, shared, _Found._make(stays_on_device)
    )

    def finish(path: Path, param: PyTree) -> PyTree:
        if path not in grads:  # An integer leaf gets zeros of its own dtype, which Optax can add.
            return param if is_absent(param) else jnp.zeros_like(param)
        if OVERWRITE_WITH_GRADIENT in path:
            return jnp.where(summary.weight == 0, param, grads[path])
        is_placed = is_sparse(grads[path]) or (destination.keeps_devices_apart and options.axes)
        return grads[path] if is_placed else with_spec(grads[path], typed_spec(param))

    aux = with_leaves(summary.aux, per_example.aux)
    info = GradInfo(summary.loss, summary.weight, per_example.losses, aux, summary.selection, summary.state)
    return treedef.unflatten([finish(*pair) for pair in leaves.items()]), info


def _on_device(loss: Loss, destination: Destination) -> _Found:
    """Choose, plan, sum and pool."""
    call, axes = loss.call, loss.call.options.axes
    examples = Examples.of(call.batch, call.weights, call.options.coupled)
    state = own_state(call.state, axes, (examples.batch, examples.weights))
    scoring_key, key = pass_keys(call.key, axes)

    # A coupled loss runs on the same batch both times. With the same key too, XLA runs it once.
    choice = choose(loss, examples, key if examples.coupled else scoring_key, state)
    plan = make_plan(loss, choice.examples, key, state)
    totals = sum_microbatches(plan, destination.start(plan), destination.in_place, key, state)
    summary, per_example = pool(plan, choice, totals)
    return _Found(destination.finish(plan, totals.grads), per_example, summary)
