"""The function that `batch_grad` returns: the way of a batch, from its call to its gradient."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._grad.call import GradCall, GradInfo, Options
from accumax._grad.choosing import choose
from accumax._grad.destination import BatchMean, Destination
from accumax._grad.devices import on_each_device, own_state, pass_keys
from accumax._grad.examples import Examples
from accumax._grad.loss import Loss
from accumax._grad.plan import Calls, make_plan
from accumax._grad.refusals import check_loss, examples_meet
from accumax._grad.summing import PerExample, sum_gradients
from accumax._sparse.gradients import OVERWRITE_WITH_GRADIENT, Gradient
from accumax._sparse.row_sparse import is_sparse, sum_over_devices
from accumax._sparse.tables import sharded_tables
from accumax._util.per_tensor import find_tables
from accumax._util.sharding import in_memory_of, trainable, typed_spec, with_spec
from accumax._util.trees import Argument, Path, PyTree, flatten_named, is_absent, with_leaves

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradientFunction:
    """A gradient function whose calls `make_step` and `check_exact` can look into."""

    options: Options

    def __post_init__(self) -> None:
        object.__setattr__(self, "__name__", "grad_fn")  # For `jax.jit` and `functools.wraps`, as a function has.

    def with_call(
        self,
        use: Callable[[GradCall], Result],
        params: PyTree,
        batch: PyTree,
        args: Sequence[Argument],
        keywords: Mapping[str, Argument],
    ) -> Result:
        """Return `use(call)`, where `call` has a pure loss and a tree of parameters. Nothing is changed in place."""
        return use(GradCall.of(self.options, params, batch, args, keywords))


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
        return gradient(
            GradCall.of(self.options, params, batch, args, keywords | unknown),
            BatchMean(self.options.accumulator_dtype),
        )


def gradient(call: GradCall, destination: Destination) -> tuple[PyTree, GradInfo]:
    """Return what the destination makes of the gradient of a call, as a tree like the parameters, and the info."""
    options, params = call.options, trainable(call.model)
    leaves, treedef = flatten_named(params)
    tables = {path: leaves[path] for path in find_tables(options.sparse, params)}
    shards = sharded_tables(tables, options.axes) if call.shares_out_batch else {}

    def on_device(own: PyTree, shared: PyTree) -> tuple[dict[Path, Gradient], PerExample, GradInfo]:
        (examples, shards, destination), (arguments, whole) = own, shared
        local = dataclasses.replace(call, **examples, **arguments)
        return _on_one_device(
            Loss.of(local, dict(zip(leaves, whole, strict=True)), treedef, list(tables), shards), destination
        )

    # The devices along `axis_name` share out the first along their leading axis, and each gets all of the second.
    own = {"batch": call.batch, "weights": call.weights, "scores": call.scores}, shards, destination
    whole = [None if path in shards else x for path, x in leaves.items()]
    shared = {"args": call.args, "key": call.key, "select_key": call.select_key, "state": call.state}, whole
    stays_on_device = destination.keeps_devices_apart, options.select is None, False
    grads, (losses, aux), info = on_each_device(on_device, options.axes, call.size, own, shared, stays_on_device)

    def gradient_of(path: Path, param: PyTree) -> PyTree:
        grad = cast(PyTree, grads.get(path))
        if path not in grads:  # An integer leaf gets zeros of its own dtype, which Optax can add.
            return param if is_absent(param) else jnp.zeros_like(param)
        if OVERWRITE_WITH_GRADIENT in path:
            return jnp.where(info.weight == 0, param, grad)
        if is_sparse(grad) or (destination.keeps_devices_apart and options.axes):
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

    first = Calls.of(examples, options.microbatch_size, options, sees_padding=False).microbatches.first
    study = loss.study(examples.batch if first.size == examples.size else first.of(examples.batch), key, state)
    check_loss(call, study)
    choice = choose(loss, examples, scoring_key, state)

    is_masked = options.exact and not options.select and call.weights is not None
    sees_padding = options.coupled or (is_masked and examples_meet(study))
    plan = make_plan(loss, Calls.of(choice.examples, options.microbatch_size, options, sees_padding), study)
    grads, per_example, info = sum_gradients(plan, destination.start(plan), key, state)

    per_example = choice.in_order(per_example)
    if choice.selection is not None:  # A chosen example is zeros on every device but its own.
        per_example = sum_over_devices(per_example, options.axes) if options.axes else per_example
        info = dataclasses.replace(
            info, loss=jnp.where(choice.has_diverged, jnp.nan, info.loss), selection=choice.selection
        )
    return destination.finish(plan, grads), per_example, info
