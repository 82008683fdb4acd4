"""Adagrad."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._optim.elementwise import (
    Formula,
    OptimizerCall,
    ScalarOrScheduleTree,
    Setting,
    check_scaling,
    moment_dtype,
    schedule_count,
    schedule_state,
)
from accumax._util.checks import check_not_negative
from accumax._util.dtypes import Scalar, abs_squared, check_full_precision, scalar_as
from accumax._util.leading_axis import along_rows
from accumax._util.per_tensor import is_packed
from accumax._util.sharding import full_on, initializer, placement, vary, varying_axes
from accumax._util.trees import Argument, PyTree, boxed_like, find_nodes, sharded_by_rows


def adagrad(
    learning_rate: ScalarOrScheduleTree,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_inside_root: bool = True,
    rowwise: bool = False,
    clip_gradient: ArrayLike | None = None,
    rescale_grad: ArrayLike = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad with per-tensor learning rates. With Optax's arguments it has Optax's numbers and state.

    With g = clip(rescale_grad·grad) and s the sum of every g² so far, the update is -lr·g / √(s + eps).
    `update(..., rescale_grad=r)` overrides the factor for one call, and skips the step if r is 0 or not finite. The
    update of a half-precision parameter is rounded stochastically, as that of `adamw` is, and so needs `params`.

    Args:
        learning_rate: A number, a schedule, or a prefix tree of those.
        initial_accumulator_value: Where s starts.
        eps: Keeps the division finite.
        eps_inside_root: If false, divide by √s + eps, as torch does.
        rowwise: Keep one s for each row, which adds up the row's mean g². Not for a `Packed`.
        clip_gradient: Clamp each element of the rescaled gradient to ±this.
        rescale_grad: Multiplies the gradient.

    Returns:
        A transformation.

    References:
        Duchi et al., [Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization](https://stanford.edu/~jduchi/projects/DuchiHaSi10.html), 2011.

    Examples:
        >>> state = adagrad(0.1, rowwise=True).init(jnp.zeros((1000, 64)))
        >>> optax.tree.get(state, "sum_of_squares").shape
        (1000,)
    """
    check_not_negative("initial_accumulator_value", initial_accumulator_value)
    check_not_negative("eps", eps)
    check_full_precision("eps", eps)
    check_scaling(clip_gradient, rescale_grad)
    rates = Setting("learning_rate", learning_rate)

    def initial_sum(param: Array) -> Array:
        dtype = moment_dtype(param)
        value = jnp.real(initial_accumulator_value)
        if not rowwise:
            return jnp.full_like(param, value, dtype)
        mesh, spec = placement(param)
        return vary(full_on(mesh, spec[:1], jnp.shape(param)[:1], value, dtype), varying_axes(param))

    @initializer
    def init(params: PyTree) -> optax.OptState:
        if rowwise and jax.tree.leaves(find_nodes(params, is_packed)):  # One that is masked out has no leaves.
            raise ValueError("rowwise=True got a Packed, but a buffer has no rows. Keep tables beside the packed tree.")
        rates.check(params)
        sums = jax.tree.map(initial_sum, params)
        return optax.ScaleByRssState(sharded_by_rows(sums) if rowwise else sums), schedule_state(rates.is_scheduled)

    def advance(grad: Array, total: Array) -> tuple[Array]:
        squares = abs_squared(grad)
        if rowwise and grad.size:
            return (total + squares.mean(axis=range(1, grad.ndim)),)
        return (total if rowwise else total + squares,)

    def direction(grad: Array, _: Array | None, total: Array, *, lr: Scalar) -> Array:
        total = along_rows(total, grad)
        # A sum of 0 has seen only zeros. It must not give 0/0, nor an infinite derivative.
        unseen, epsilon = total == 0, scalar_as(eps, total.dtype)
        total = jnp.where(unseen, 1, total)
        scale = lax.rsqrt(total + epsilon) if eps_inside_root else 1 / (jnp.sqrt(total) + epsilon)
        return -lr * grad * jnp.where(unseen, 0, scale)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, *, rescale_grad: ArrayLike = rescale_grad, **_: Argument
    ) -> tuple[PyTree, optax.OptState]:
        call = OptimizerCall("adagrad", updates, params, rescale_grad, clip_gradient, _)
        sums, rate_state = state
        settings = {"lr": rates.at(schedule_count(rate_state), call.tensors)}
        total = boxed_like(sums.sum_of_squares, updates) if rowwise else sums.sum_of_squares
        updates, (total,) = call.apply(Formula(advance, direction, rowwise), (total,), settings)
        total = boxed_like(total, sums.sum_of_squares) if rowwise else total
        return updates, (optax.ScaleByRssState(total), call.count(rate_state))

    return optax.GradientTransformationExtraArgs(init, update)
