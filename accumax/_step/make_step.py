"""`make_step`: gradient, accumulation and optimizer joined into one step."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from accumax._accumulation.accumulation import Accumulation
from accumax._accumulation.state import kept_metrics, rounding_seed
from accumax._accumulation.uses import Applying, Extras, windowed
from accumax._base.axes import Axes
from accumax._base.checks import check_function, checked_transform
from accumax._base.metrics import Reduction
from accumax._base.nesting import states_with
from accumax._base.sharding import as_model, trainable
from accumax._base.trees import Argument, Path, PyTree, flatten_named
from accumax._containers.gradients import Gradients, refuse_overwritten
from accumax._gradients.aux_metrics import reduction_at
from accumax._gradients.call import Call
from accumax._gradients.destination import BatchMean, WindowSum
from accumax._gradients.grad_fn import BatchGrad, GradientFunction, gradient
from accumax._gradients.info import GradFn, GradInfo
from accumax._step.apply_gradients import OVERWRITE_REMEDY, apply_to_model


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


def make_step(grad_fn: GradFn, tx: optax.GradientTransformation, *, in_place: bool = True) -> Step:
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
        in_place: False leaves the backward pass as JAX made it, and adds its result afterwards. That gives the same
            numbers up to rounding, and may store one more gradient.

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
        update = Update(tx, opt_state, flush, dict(extra_args or {}))
        if isinstance(grad_fn, BatchGrad):
            return take_step(Call.of(grad_fn.options, params, batch, args, grad_fn_keywords), update, in_place)
        grads, info = grad_fn(params, batch, *args, **grad_fn_keywords)
        if not isinstance(info, GradInfo):
            raise TypeError(f"grad_fn returned a {type(info).__name__} beside the gradients. Use accumax.batch_grad.")
        return *apply_to_model(tx, grads, opt_state, params, update.extras(info, None)), info

    return step


class Update(NamedTuple):
    """The optimizer's half of a step."""

    tx: optax.GradientTransformation
    state: PyTree
    flush: ArrayLike
    extra: dict[str, Argument]  # The user's `extra_args`.

    def extras(self, info: GradInfo, aux_reduction: Mapping[Path, Reduction] | None) -> Extras:
        offered = {"weight": info.weight, "value": info.loss, "flush": self.flush}
        # Optax's line searches refuse any argument that their `value_fn` does not take.
        if "value_fn" in self.extra and not states_with(self.state, "tally"):
            offered = {"value": info.loss}
        offered |= _metrics(self.state, info, aux_reduction)
        return Extras(offered | self.extra, set(offered) - set(self.extra))


def take_step(
    call: Call,
    update: Update,
    in_place: bool = True,
    operands: Callable[[PyTree, GradInfo], tuple[PyTree, PyTree]] | None = None,
) -> tuple[PyTree, optax.OptState, GradInfo]:
    """Return the parameters, the state and the info after one step.

    `operands(grads, info)` returns the gradients and the model that the optimizer gets, if they are not the call's.
    """
    window = window if isinstance(window := windowed(update.tx), Accumulation) else None
    destination = BatchMean(window.storage.dtype if window else call.options.accumulator_dtype, in_place)
    if window and _shares_devices(window, call.options.axes):
        sums = window.open_sums(update.state, update.extra)
        seed = jnp.full(update.state.tally.weight_sum.shape, rounding_seed(update.state))  # One for each device.
        destination = WindowSum.of(call, sums, seed, destination)

    grads, info = gradient(call, destination)
    grads, model = operands(grads, info) if operands else (grads, call.model)
    extras = update.extras(info, call.options.aux_reduction)
    if not (window and isinstance(destination, WindowSum)):
        return *apply_to_model(update.tx, grads, update.state, model, extras), info

    params, is_shared = trainable(model), bool(call.options.axes)
    added = window.add(
        Gradients(grads, params), update.state, extras.given, added=destination.sums, shared_weight=is_shared
    )
    with jax.named_scope("accumax.window_sum"):
        params, state = window.close(added, Applying(params, update.state))[1]
    return as_model(params, model), state, info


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
