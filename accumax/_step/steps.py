"""`apply_gradients` and `make_step`: gradient, window and optimizer joined into one step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from accumax._grad.aux_metrics import reduction_at
from accumax._grad.batch_grad import BatchGrad, GradientFunction
from accumax._grad.call import GradCall, GradFn, GradInfo, Window, window_ahead
from accumax._grad.destination import Destination
from accumax._grad.gradient import gradient
from accumax._grad.refusals import refuse_unweighted_window
from accumax._sparse.gradients import Gradients, refuse_overwritten
from accumax._util.checks import check_function, checked_transform
from accumax._util.protocol import states_that, traits_of
from accumax._util.sharding import Axes, as_model, trainable
from accumax._util.sums import Reduction
from accumax._util.trees import Argument, Path, PyTree, flatten_named
from accumax._window.inner import Applying, Extras
from accumax._window.state import kept_metrics, rounding_seed
from accumax._window.window import Accumulation, fixed_length

OVERWRITE_REMEDY = "Use accumax.flax.TrainState, which stores such values as they are."


def apply_gradients(
    tx: optax.GradientTransformation, grads: PyTree, opt_state: optax.OptState, params: PyTree, **extra: Argument
) -> tuple[PyTree, optax.OptState]:
    """Return the parameters and the state after one call of an optimizer.

    It computes::

        updates, opt_state = tx.update(grads, opt_state, params, **extra)
        params = optax.apply_updates(params, updates)

    Where `tx` is an `accumulate` or an `accumax.MultiSteps`, no update is ever stored, and a call that closes no
    window touches neither the parameters nor the inner optimizer.

    Args:
        tx: Any transformation.
        grads: The gradients. A leaf whose gradient is None does not move.
        opt_state: The state of `tx`.
        params: The parameters. Leaves that are not arrays come back as they are.
        **extra: Keyword arguments for `tx.update`, such as `weight` and `flush`.

    Returns:
        The new parameters and the new state, with the dtypes that they came with. Donate both under `jax.jit`, from
        a function that takes and returns them in the same order: JAX pairs buffers by position, and otherwise copies.

    Examples:
        >>> tx = accumax.accumulate(optax.sgd(1.0), every_k=4)
        >>> params, opt_state = apply_gradients(tx, 2.0, tx.init(0.0), 0.0, weight=32, flush=True)
        >>> float(params)
        -2.0
    """
    checked_transform("tx", tx)
    refuse_overwritten("an optimizer", params, OVERWRITE_REMEDY)
    if "weight" in extra and _window_of(tx, opt_state) == "unweighted":
        refuse_unweighted_window("weight= says that they differ")
    return _apply(tx, grads, opt_state, params, Extras(extra))


def _apply(
    tx: optax.GradientTransformation, grads: PyTree, opt_state: optax.OptState, model: PyTree, extras: Extras
) -> tuple[PyTree, optax.OptState]:
    params, opt_state = Applying(trainable(model), opt_state).run(tx, grads, extras)
    return as_model(params, model), opt_state


class Step(Protocol):
    def __call__(
        self,
        params: PyTree,
        opt_state: optax.OptState,
        batch: PyTree,
        /,
        *args: Argument,
        flush: ArrayLike = False,
        extra_args: Mapping[str, Argument] | None = None,
        **grad_fn_keywords: Argument,
    ) -> tuple[PyTree, optax.OptState, GradInfo]: ...


def make_step(grad_fn: GradFn, tx: optax.GradientTransformation) -> Step:
    """Return a training step that makes nothing the size of the model twice.

    It computes::

        grads, info = grad_fn(params, batch, *args, **grad_fn_keywords)
        updates, opt_state = tx.update(
            grads, opt_state, params, weight=info.weight, value=info.loss, flush=flush, **extra_args
        )
        params = optax.apply_updates(params, updates)

    A transformation that refuses `weight`, `value` or `flush` does not get it, and a window with `metrics=` gets
    those of `info.aux`. Where `grad_fn` is what `batch_grad` returned and `tx` is what `accumulate` returned, the
    backward pass adds straight into the sum of the window.

    Args:
        grad_fn: Any function `(params, batch, ...) -> (grads, GradInfo)`.
        tx: Any transformation.

    Returns:
        A pure function `(params, opt_state, batch, *args, flush=False, extra_args=None, **grad_fn_keywords)` that
        returns `(params, opt_state, info)`. Jit it, and donate the first two arguments.

    Examples:
        >>> grad_fn = accumax.batch_grad(lambda w, x: w * x, microbatch_size=2)
        >>> tx = accumax.accumulate(optax.sgd(1.0), every_k=2)
        >>> step = jax.jit(make_step(grad_fn, tx), donate_argnums=(0, 1))
        >>> params, opt_state = jnp.zeros(()), tx.init(jnp.zeros(()))
        >>> for batch in jnp.arange(8.0).reshape(2, 4):
        ...     params, opt_state, info = step(params, opt_state, batch)
        >>> float(params)
        -3.5
    """
    check_function("grad_fn", grad_fn, "accumax.batch_grad(loss_fn)")
    checked_transform("tx", tx)
    if isinstance(grad_fn, GradientFunction) and not isinstance(grad_fn, BatchGrad):
        raise TypeError("grad_fn is from module_grad, and takes an NNX module. Use accumax.flax.module_step(grad_fn).")

    sizes: set[int] = set()

    def step(
        params: PyTree,
        opt_state: PyTree,
        batch: PyTree,
        /,
        *args: Argument,
        flush: ArrayLike = False,
        extra_args: Mapping[str, Argument] | None = None,
        **grad_fn_keywords: Argument,
    ) -> tuple[PyTree, optax.OptState, GradInfo]:
        refuse_overwritten("an optimizer", params, OVERWRITE_REMEDY)
        extras = Extras(extra_args or {}).with_defaults(flush=flush)
        if isinstance(grad_fn, BatchGrad):
            call = GradCall.of(grad_fn.options, params, batch, args, grad_fn_keywords)
            return take_step(call, tx, opt_state, extras, sizes)
        with window_ahead(_window_of(tx, opt_state)):
            grads, info = grad_fn(params, batch, *args, **grad_fn_keywords)
        if not isinstance(info, GradInfo):
            raise TypeError(f"grad_fn returned a {type(info).__name__} beside the gradients. Use accumax.batch_grad.")
        return *_apply(tx, grads, opt_state, params, _with_info(extras, info, opt_state, None)), info

    return step


def take_step(
    call: GradCall,
    tx: optax.GradientTransformation,
    state: PyTree,
    extras: Extras,
    sizes: set[int],
    operands: Callable[[PyTree, GradInfo], tuple[PyTree, PyTree]] | None = None,
) -> tuple[PyTree, optax.OptState, GradInfo]:
    """Return the parameters, the state and the info after one step.

    `sizes` are those of the batches that the step has been traced for. `operands(grads, info)` returns the gradients
    and the model that the optimizer gets, if they are not the call's.
    """
    options, window = call.options, tx.update if type(tx.update) is Accumulation else None
    call = dataclasses.replace(call, window=_window_of(tx, state))
    _check_weights_are_read(call, sizes)
    destination = Destination(_sum_dtype(options.accumulator_dtype, window))
    if window and _shares_devices(window, options.axes):
        seed = jnp.full(state.tally.weight_sum.shape, rounding_seed(state))  # One for each device.
        destination = destination.in_window(call, window.open_sums(state, extras.given), seed)

    grads, info = gradient(call, destination)
    grads, model = operands(grads, info) if operands else (grads, call.model)
    extras = _with_info(extras, info, state, None if options.calling.is_exact else options.aux_reduction)
    if window is None or destination.window is None:
        return *_apply(tx, grads, state, model, extras), info

    params = trainable(model)
    grads = Gradients(grads, params)
    opened = window.add(grads, state, extras, shared_weight=bool(options.axes))
    with jax.named_scope("accumax.window_sum"):
        after = window.close(opened, Applying(params, state))[1]
    return as_model(after.params, model), after.state, info


def _sum_dtype(own: DTypeLike | None, window: Accumulation | None) -> DTypeLike | None:
    if window and own is not None and jnp.dtype(own) != (window.storage.dtype or jnp.float32):
        raise ValueError(
            f"batch_grad has accumulator_dtype={jnp.dtype(own)}, but make_step adds into the sum of the window, "
            "which has another. Give accumulate the same, or leave it out of batch_grad."
        )
    return window.storage.dtype if window else own


def _with_info(
    extras: Extras, info: GradInfo, state: optax.OptState, aux_reduction: Mapping[Path, Reduction] | None
) -> Extras:
    """Offer the optimizer the weight, the loss and the metrics of the batch."""
    offers = {"weight": info.weight, "value": info.loss, **_metrics(state, info, aux_reduction)}
    if "weight" not in extras.given and states_that(state, lambda x: x.weighs_calls):
        if info._count_floor is None:
            # A loss that is not 0 has a gradient, which a declared count of 0 drops. NaN gets it counted as skipped.
            offers["value"] = jnp.where((info.weight == 0) & (info.loss != 0), jnp.nan, info.loss)
        elif info._count_floor:
            offers["count_floor"] = info._count_floor
    return extras.with_defaults(**offers)


def _shares_devices(window: Accumulation, axes: Axes) -> bool:
    """Return whether the window keeps a sum wherever the gradient is computed: on each device, or once."""
    own = window.storage.replicas.axes
    if own and set(own) <= set(axes) and own != axes:
        raise ValueError(f"accumulate has axis_name={own} and batch_grad {axes}. Give both the same.")
    return own == axes


def _metrics(
    opt_state: optax.OptState, info: GradInfo, aux_reduction: Mapping[Path, Reduction] | None
) -> dict[str, dict[str, jax.Array]]:
    """Return the `metrics=` for a window that keeps some."""
    kept = kept_metrics(opt_state)
    found = {"/".join(path): (path, x) for path, x in flatten_named(info.aux)[0].items()}
    for name in kept.keys() & found.keys():
        if aux_reduction is not None and (own := reduction_at(aux_reduction, found[name][0]) or "mean") != kept[name]:
            raise ValueError(
                f"accumulate has metrics={{{name!r}: {kept[name]!r}}}, but batch_grad takes the {own} of it over "
                f"microbatches. Give batch_grad aux_reduction={{{name!r}: {kept[name]!r}}}, or change metrics."
            )
    return {"metrics": {name: x for name, (_, x) in found.items() if name in kept}} if kept else {}


def _window_of(tx: optax.GradientTransformation, state: optax.OptState) -> Window:
    """Return the kind of the optimizer's windows, nested ones included."""
    windows = _windows_in(state)
    if not windows:
        return None
    if len(windows) == 1 and isinstance(tx.update, Accumulation) and fixed_length(tx.update.every_k) == 1:
        return "single"
    return "weighted" if all(traits_of(x).weighs_calls for x in windows) else "unweighted"


def _windows_in(state: optax.OptState) -> list[PyTree]:
    outermost = states_that(state, lambda x: x.is_window)
    return [x for window in outermost for x in (window, *_windows_in(list(window)))]


def _check_weights_are_read(call: GradCall, sizes: set[int]) -> None:
    if call.window == "unweighted" and (call.weights is not None or call.options.select):
        refuse_unweighted_window("weights= or select= says that they may differ")
    if call.window == "unweighted" and len(seen := sizes | {call.size}) > 1:
        refuse_unweighted_window(f"this step has had batches of {sorted(seen)} examples")
    sizes.add(call.size)
