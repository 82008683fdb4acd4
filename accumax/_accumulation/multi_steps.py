"""`MultiSteps`: Optax's class and state, behind the gate."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from accumax._accumulation.gate import clear, gated_update
from accumax._accumulation.state import has_updated
from accumax._accumulation.window_length import EveryK, check_every_k, window_is_full
from accumax._base.average import add_weighted
from accumax._base.checks import checked_transform
from accumax._base.dtypes import check_storage_dtype, dtype_of, is_inexact, storage_dtype, wide
from accumax._base.mesh import cast_like, on_mesh_of
from accumax._base.order import refuse_masking_inside
from accumax._base.trees import PyTree
from accumax._containers.gradients import Gradients, check_shapes, is_trained


@jax.tree_util.register_static
class MultiSteps(optax.GradientTransformationExtraArgs):
    """`optax.MultiSteps`, but `opt` runs once a window instead of on every call.

    The arguments, methods, update dtypes and state (`optax.MultiStepsState`, a running mean) are Optax's, so a
    checkpoint moves both ways. For weights, a flush, sparse rows or several devices, use `accumulate`.

    Args:
        opt: The transformation to run.
        every_k_schedule: Calls in a window: an int, an array, or a schedule of the update count.
        use_grad_mean: If false, `opt` gets the sum.
        should_skip_update_fn: As in Optax: a call that it rejects is as if never made.
        accumulator_dtype: The dtype of the running mean.

    Examples:
        >>> tx = MultiSteps(optax.sgd(1.0), every_k_schedule=2)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> updates, state = tx.update(3.0, state)
        >>> float(updates), bool(tx.has_updated(state))
        (-2.0, True)
    """

    _arguments: tuple[Any, ...]

    def __new__(
        cls,
        opt: optax.GradientTransformation,
        every_k_schedule: EveryK,
        use_grad_mean: bool = True,
        should_skip_update_fn: optax.ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: DTypeLike = jnp.float32,
    ) -> Self:
        arguments = (
            checked_transform("opt", opt),
            every_k_schedule,
            use_grad_mean,
            should_skip_update_fn,
            accumulator_dtype,
        )
        self = super().__new__(cls, *_multi_steps(*arguments))
        self._arguments = arguments
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._arguments

    @property
    def inner_opt(self) -> optax.GradientTransformationExtraArgs:
        """The wrapped transformation."""
        return self._arguments[0]

    def has_updated(self, state: optax.OptState) -> Array:
        """Return whether the last call that counted closed a window."""
        return has_updated(state)

    def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
        """Return `init` and `update` as a plain transformation."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)


def _multi_steps(
    opt: optax.GradientTransformationExtraArgs,
    every_k: EveryK,
    use_grad_mean: bool,
    should_skip: optax.ShouldSkipUpdateFunction | None,
    dtype: DTypeLike,
) -> optax.GradientTransformationExtraArgs:
    check_every_k("every_k_schedule", every_k)
    check_storage_dtype("accumulator_dtype", dtype)

    def decide_skip(updates: PyTree, gradient_step: Any, params: PyTree) -> tuple[Array, Any]:
        skips, skip_state = (False, ()) if should_skip is None else should_skip(updates, gradient_step, params)
        if dtype_of(skips) != jnp.bool_ or jnp.shape(skips) != ():
            raise ValueError(f"should_skip_update_fn returned {jax.typeof(skips)}. It must return a boolean scalar.")
        return jnp.asarray(skips), skip_state

    def init(params: PyTree) -> optax.MultiStepsState:
        inner_state = opt.init(params)
        refuse_masking_inside("MultiSteps", inner_state)
        mini_step, gradient_step = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        acc_grads = jax.tree.map(lambda x: jnp.zeros_like(x, storage_dtype(dtype, x)), params)
        skip_state = decide_skip(optax.tree.zeros_like(params), gradient_step, params)[1] if should_skip else ()
        return on_mesh_of(params, optax.MultiStepsState(mini_step, gradient_step, inner_state, acc_grads, skip_state))

    def add(held: Array, grad: Any, batches: Array, skips: Array) -> Array:
        if not use_grad_mean:
            return add_weighted(held, grad, ~skips)
        common = wide(held.dtype, dtype_of(grad))
        share = jnp.where(skips, 0, 1 / batches.astype(common))
        return add_weighted(held, jnp.asarray(grad, common) - held.astype(common), share)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.MultiStepsState]:
        grads = Gradients(updates, params)
        grads.refuse_rows("MultiSteps", "Use accumulate.")
        skips, skip_state = decide_skip(updates, state.gradient_step, params)
        batches = optax.safe_increment(state.mini_step)
        closes = ~skips & window_is_full("every_k_schedule", every_k, batches, state.gradient_step)

        stored = grads.align(state.acc_grads, "the state")
        window: list[Array | None] = []
        for (path, grad, param), held in zip(grads, stored, strict=True):
            trained = is_trained(grad, param) and is_inexact(grad if param is None else param)
            if trained:
                check_shapes(path, grad, held)
            window.append(add(jnp.asarray(held), grad, batches, skips) if trained else None)

        def run_inner(window: list[Any], inner_state: optax.OptState) -> tuple[list[Any], optax.OptState]:
            pairs = zip(window, grads.leaves, strict=True)
            window = [x.astype(dtype_of(grad)) if x is not None and is_inexact(grad) else x for x, grad in pairs]
            updates, inner_state = opt.update(grads.rebuild(window), inner_state, params, **extra)
            return grads.results_for(window, updates), inner_state

        results, inner_state, window = gated_update(closes, run_inner, window, state.inner_opt_state, "auto")
        acc_grads = [
            old if x is None else cast_like(clear(x, closes), old) for x, old in zip(window, stored, strict=True)
        ]
        return grads.rebuild(results), optax.MultiStepsState(
            mini_step=jnp.where(skips, state.mini_step, jnp.where(closes, 0, batches)),
            gradient_step=jnp.where(closes, optax.safe_increment(state.gradient_step), state.gradient_step),
            inner_opt_state=inner_state,
            acc_grads=grads.unflatten(acc_grads),
            skip_state=jax.tree.map(cast_like, skip_state, state.skip_state),
        )

    return optax.GradientTransformationExtraArgs(init, update)
