"""AdamW."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._optim.elementwise import (
    Formula,
    Moment,
    OptimizerCall,
    ScalarOrScheduleTree,
    Setting,
    check_scaling,
    moment_dtype,
    schedule_count,
    schedule_state,
)
from accumax._optim.quantized import can_quantize, quantized_zeros
from accumax._util.checks import check_not_negative, check_number, require_params
from accumax._util.dtypes import Scalar, abs_squared, check_full_precision, check_storage_dtype, scalar_as, scalar_dtype
from accumax._util.per_tensor import Mask
from accumax._util.sharding import initializer
from accumax._util.trees import Argument, PyTree


def adamw(
    learning_rate: ScalarOrScheduleTree,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrScheduleTree = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: bool = False,
    eta: ScalarOrScheduleTree = 1.0,
    clip_gradient: ArrayLike | None = None,
    rescale_grad: ArrayLike = 1.0,
    bias_correction: bool = True,
    scale_decay_by_lr: bool = True,
    nu_dtype: DTypeLike | None = None,
    state_bits: Literal[8] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with per-tensor settings. With Optax's arguments it has Optax's numbers and state.

    With g = clip(rescale_grad·grad) and m̂, v̂ the moments of g, the update is

        -eta·(lr·m̂ / (√(v̂ + eps_root) + eps) + (lr or 1)·weight_decay·w)

    `update(..., rescale_grad=r)` overrides the factor for one call. If r is 0 or not finite, the step is skipped: the
    update is 0 and the state stays as it is.

    The update of a half-precision parameter is rounded stochastically to that parameter's spacing, so that it moves on
    average as a float32 one would.

    Args:
        learning_rate: A number, a schedule, or a prefix tree of those. For a `Packed`, trees and masks refer to the
            original tree.
        b1: Decay of the first moment, in [0, 1).
        b2: Decay of the second moment, in [0, 1).
        eps: Added to the square root.
        eps_root: Added under the square root.
        mu_dtype: The dtype of the first moment. By default moments are float32, or the parameter's dtype if wider.
        weight_decay: A number, a schedule, or a prefix tree of those.
        mask: Which tensors decay: a prefix tree of bools, or a function of the parameters that returns one.
        nesterov: Use Nesterov momentum.
        eta: Multiplies the whole update. A number, a schedule, or a prefix tree of those.
        clip_gradient: Clamp each element of the rescaled gradient to ±this.
        rescale_grad: Multiplies the gradient.
        bias_correction: If false, use the moments as they are.
        scale_decay_by_lr: If false, the decay is not multiplied by the learning rate.
        nu_dtype: The dtype of the second moment. In bfloat16 it is rounded stochastically, so that it still decays.
        state_bits: 8 keeps both moments in 2.1 bytes a parameter instead of 8. Tensors of fewer than 4,096 elements,
            and complex ones, keep theirs as floats.

    Returns:
        A transformation, whose `update` needs `params`.

    References:
        Loshchilov and Hutter, [Decoupled Weight Decay Regularization](https://arxiv.org/abs/1711.05101), 2017.

        Dettmers et al., [8-bit Optimizers via Block-wise Quantization](https://arxiv.org/abs/2110.02861), 2021, for
        a scale for each block. The codes here are not theirs.

    Examples:
        >>> params = {"body": jnp.zeros(2), "head": jnp.zeros(2)}
        >>> tx = adamw({"body": 0.01, "head": 0.1})
        >>> updates, _ = tx.update({"body": jnp.ones(2), "head": jnp.ones(2)}, tx.init(params), params)
        >>> round(float(updates["body"][0]), 4), round(float(updates["head"][0]), 4)
        (-0.01, -0.1)
    """
    for name, beta in (("b1", b1), ("b2", b2)):
        check_full_precision(name, beta)
        check_number(name, beta, lambda x: 0 <= x < 1, "Use a number in [0, 1).")
    check_not_negative("eps", eps)
    check_not_negative("eps_root", eps_root)
    _check_precision(mu_dtype, nu_dtype, state_bits)
    check_scaling(clip_gradient, rescale_grad)
    rates, etas = Setting("learning_rate", learning_rate), Setting("eta", eta)
    decays = Setting("weight_decay", weight_decay, mask)

    def zeros(dtype: DTypeLike | None, code_dtype: DTypeLike, param: Array) -> Moment:
        if state_bits is not None and can_quantize(param):
            return quantized_zeros(param, code_dtype)
        return jnp.zeros_like(param, moment_dtype(param, dtype))

    @initializer
    def init(params: PyTree) -> optax.OptState:
        for setting in (rates, decays, etas):
            setting.check(params)
        moments = optax.ScaleByAdamState(
            count=jnp.zeros((), jnp.int32),
            mu=jax.tree.map(functools.partial(zeros, mu_dtype, jnp.int8), params),
            nu=jax.tree.map(functools.partial(zeros, nu_dtype, jnp.uint8), params),
        )
        # Optax does not export the state class of a decay schedule.
        decay_state = optax.add_decayed_weights(optax.constant_schedule(0) if decays.is_scheduled else 0).init(())
        if mask is not None:
            decay_state = optax.MaskedState(decay_state)
        return moments, decay_state, schedule_state(rates.is_scheduled)

    def advance(grad: Array, mu: Array, nu: Array) -> tuple[Array, Array]:
        beta1, beta2 = scalar_as(b1, grad.dtype), scalar_as(b2, grad.dtype)
        return (1 - beta1) * grad + beta1 * mu, (1 - beta2) * abs_squared(grad) + beta2 * nu

    def debias(count: Array, dtype: DTypeLike) -> list[Array]:
        """Return the corrections of the first moment, now and a step ahead, and of the second."""
        # Three scalar powers would be three kernels, so they are taken as one vector. They are returned as reciprocals,
        # so that each element of a parameter is multiplied by them, which is quicker than dividing.
        betas = jnp.array([scalar_as(beta, dtype) for beta in (b1, b1, b2)], dtype)
        return list(1 / (1 - betas ** (jnp.asarray(count, dtype) + jnp.array([1, 2, 1], dtype))))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, *, rescale_grad: ArrayLike = rescale_grad, **_: Argument
    ) -> tuple[PyTree, optax.OptState]:
        require_params("adamw", params)
        call = OptimizerCall("adamw", updates, params, rescale_grad, clip_gradient, _)
        moments, decay_state, rate_state = state
        factors = (
            debias(moments.count, scalar_dtype(jax.tree.leaves(call.grads.params))) if bias_correction else (1, 1, 1)
        )

        def direction(
            grad: Array, param: Array, mu: Array, nu: Array, *, lr: Scalar, decay: Scalar, eta: Scalar
        ) -> Array:
            now, ahead, second, beta1, outside, inside = (scalar_as(x, mu.dtype) for x in (*factors, b1, eps, eps_root))
            mu = (beta1 * ahead) * mu + ((1 - beta1) * now) * grad if nesterov else now * mu
            change = (-eta * lr) * mu / (jnp.sqrt(second * nu + inside) + outside)
            if isinstance(decay, float) and decay == 0:
                return change
            shrink = eta * decay * (lr if scale_decay_by_lr else 1)
            # A parameter that does not decay may be infinite, as a mask of logits is.
            return change - shrink * (param if isinstance(decay, float) else jnp.where(decay == 0, 0, param))

        settings = {
            "lr": rates.at(schedule_count(rate_state), call.tensors),
            "decay": decays.at(schedule_count(decay_state), call.tensors),
            "eta": etas.at(moments.count, call.tensors),
        }
        updates, (mu, nu) = call.apply(Formula(advance, direction), (moments.mu, moments.nu), settings, moments.count)
        count, decay_state, rate_state = call.count((moments.count, decay_state, rate_state))
        return updates, (optax.ScaleByAdamState(count, mu, nu), decay_state, rate_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_precision(mu_dtype: DTypeLike | None, nu_dtype: DTypeLike | None, state_bits: int | None) -> None:
    check_storage_dtype("mu_dtype", mu_dtype)
    check_storage_dtype("nu_dtype", nu_dtype)
    if nu_dtype is not None and float(jnp.finfo(nu_dtype).tiny) > 1e-30:
        raise ValueError(
            f"nu_dtype={jnp.dtype(nu_dtype)} would round the squares of small gradients to 0, and so make their steps "
            "huge. Use bfloat16, or state_bits=8."
        )
    if state_bits is not None:
        check_number("state_bits", state_bits, lambda x: x == 8, "Use 8, or for 16 set mu_dtype and nu_dtype.")
        if mu_dtype is not None or nu_dtype is not None:
            raise ValueError(
                f"state_bits={state_bits} decides how both moments are stored, so mu_dtype={mu_dtype} and "
                f"nu_dtype={nu_dtype} would do nothing. Leave those out."
            )
