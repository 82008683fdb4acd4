"""The function that `batch_grad` returns: the way of a batch, from its call to its gradient."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._grad.call import GradCall, Options
from accumax._grad.choosing import Choice, choose
from accumax._grad.destination import BatchMean, Destination
from accumax._grad.devices import on_each_device, pass_keys
from accumax._grad.examples import Examples
from accumax._grad.info import GradInfo
from accumax._grad.loss import Arrays, Loss
from accumax._grad.model_state import own_state, shared_state
from accumax._grad.plan import Calls, Plan, make_plan
from accumax._grad.refusals import check_loss, has_statistics
from accumax._grad.study import Study
from accumax._grad.summing import PerExample, Totals, sum_gradients
from accumax._mining.selectors import Selection
from accumax._sparse.gradients import OVERWRITE_WITH_GRADIENT
from accumax._sparse.row_sparse import is_sparse, sum_over_devices
from accumax._sparse.tables import sharded_tables
from accumax._util.mesh_axes import gather_all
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


class _Own(NamedTuple):
    """What the devices along `axis_name` share out, along the leading axis."""

    batch: PyTree
    weights: ArrayLike | None
    scores: ArrayLike | None
    table_shards: Arrays
    destination: Destination


class _Shared(NamedTuple):
    """What every device gets whole."""

    params: list[PyTree]  # The leaves, with None for each of the `table_shards`.
    args: Sequence[Argument]
    key: PyTree
    select_key: Array | None
    state: PyTree


class Summary(NamedTuple):
    """What all devices agree on."""

    loss: Array
    weight: Array
    aux: PyTree  # The metrics, with None for each per-example leaf.
    selection: Selection | None
    state: PyTree


class _Found(NamedTuple):
    grads: dict[Path, PyTree]
    per_example: PerExample
    summary: Summary


def gradient(call: GradCall, destination: Destination) -> tuple[PyTree, GradInfo]:
    """Return what the destination makes of the gradient of a call, as a tree like the parameters, and the info."""
    options, params = call.options, trainable(call.model)
    leaves, treedef = flatten_named(params)
    tables = {path: leaves[path] for path in find_tables(options.sparse, params)}
    shards = sharded_tables(tables, options.axes) if call.shares_out_batch else {}

    def on_device(own: _Own, shared: _Shared) -> _Found:
        local = dataclasses.replace(call, batch=own.batch, weights=own.weights, scores=own.scores, args=shared.args)
        local = dataclasses.replace(local, key=shared.key, select_key=shared.select_key, state=shared.state)
        loss = Loss.of(local, dict(zip(leaves, shared.params, strict=True)), treedef, list(tables), own.table_shards)
        return _on_one_device(loss, own.destination)

    own = _Own(call.batch, call.weights, call.scores, shards, destination)
    whole = [None if path in shards else x for path, x in leaves.items()]
    shared = _Shared(whole, call.args, call.key, call.select_key, call.state)
    stays_on_device = _Found._make([destination.keeps_devices_apart, options.select is None, False])
    found = on_each_device(on_device, options.axes, call.size, own, shared, stays_on_device)
    grads, info = _report(found, leaves, per_device=destination.keeps_devices_apart and bool(options.axes))
    return treedef.unflatten(grads), info


@jax.named_scope("accumax.batch_grad")
def _on_one_device(loss: Loss, destination: Destination) -> _Found:
    """What each device does with its own examples."""
    call, options = loss.call, loss.call.options
    examples = Examples.of(call.batch, call.weights)
    state = own_state(call.state, options.axes, (examples.batch, examples.weights))
    scoring_key, key = pass_keys(call.key, options)

    first = Calls.of(examples, options.microbatch_size, options, False).microbatches.first
    study = loss.study(
        examples.batch if options.exact or first.size == examples.size else first.of(examples.batch), key, state
    )
    check_loss(call, study)
    choice = choose(loss, examples, scoring_key, state)
    sees_padding = options.coupled or (
        options.exact and not options.select and call.weights is not None and _examples_meet(study)
    )
    plan = make_plan(loss, Calls.of(choice.examples, options.microbatch_size, options, sees_padding), study)
    totals = sum_gradients(plan, destination.start(plan), key, state)
    summary, per_example = _pool(plan, choice, totals)
    return _Found(destination.finish(plan, totals.grads), per_example, summary)


def _examples_meet(study: Study) -> bool:
    forms = study.results(lambda x: x.losses).values()
    return has_statistics(study) or any(
        form.kind not in ("own", "fixed") or form.divisor is not None for form, _ in forms
    )


def _pool(plan: Plan, choice: Choice, totals: Totals) -> tuple[Summary, PerExample]:
    """Return the summary, and the per-example results: of this device's examples, or of all the chosen."""
    axes, state, per_example = plan.axes, totals.state, choice.in_order(totals.per_example)
    own = totals.per_call._replace(metrics=plan.aux.counted_once(totals.per_call.metrics))
    # Gathering these few numbers leaves a call that closes no window with no all-reduce.
    parts = jax.tree.map(lambda x: gather_all(x, axes), own)
    is_refused = choice.has_diverged | (jnp.isnan(plan.weight) & (not plan.is_lone_scalar))
    loss = jnp.where(is_refused, jnp.nan, parts.loss.sum())
    metrics = plan.aux.reduce(parts.metrics, parts.weight, only_weighted=plan.calls.has_stand_ins)
    if plan.is_lone_scalar:
        counts = (plan.weight != 0) | (loss != 0)
        metrics = {path: jnp.where(counts, x[0], metrics[path]) for path, x in parts.metrics.items()}
    if axes:
        state = shared_state(state, plan.loss.call.state, own.weight.sum(), plan.weight, axes)
        if choice.selection is not None:  # A chosen example is zeros on every device but its own.
            per_example = sum_over_devices(per_example, axes)
    aux = plan.aux.join(dict.fromkeys(per_example.aux) | metrics)
    return Summary(loss, plan.weight, aux, choice.selection, state), per_example


def _report(found: _Found, params: Mapping[Path, PyTree], per_device: bool) -> tuple[list[PyTree], GradInfo]:
    """Return a gradient for each leaf of the parameters, and the info."""
    grads, per_example, summary = found

    def gradient_of(path: Path, param: PyTree) -> PyTree:
        if path not in grads:  # An integer leaf gets zeros of its own dtype, which Optax can add.
            return param if is_absent(param) else jnp.zeros_like(param)
        if OVERWRITE_WITH_GRADIENT in path:
            return jnp.where(summary.weight == 0, param, grads[path])
        if is_sparse(grads[path]) or per_device:
            return grads[path]
        return in_memory_of(with_spec(grads[path], typed_spec(param)), param)

    aux = with_leaves(summary.aux, per_example.aux)
    info = GradInfo(summary.loss, summary.weight, per_example.losses, aux, summary.selection, summary.state)
    return [gradient_of(*pair) for pair in params.items()], info
