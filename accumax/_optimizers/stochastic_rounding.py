"""`stochastic_rounding`: half-precision parameters with no float32 copy."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from accumax._base.checks import check_number, checked_transform, require_params
from accumax._base.dtypes import dtype_of, is_narrow, widen
from accumax._base.nesting import as_wrapper_needs
from accumax._base.rounding import add_stochastically, noise_for
from accumax._base.sharding import initializer
from accumax._base.trees import Argument, PyTree
from accumax._containers.gradients import Gradients
from accumax._optimizers.widening import update_towards, update_widened, widen_narrow


class StochasticRoundingState(NamedTuple):
    rounding_seed: Array  # Moves on with every call.
    inner_state: optax.OptState


def stochastic_rounding(
    inner: optax.GradientTransformation, *, seed: ArrayLike = 0
) -> optax.GradientTransformationExtraArgs:
    """Round half-precision parameters up or down at random, so that updates below their spacing count on average.

    `inner` runs in float32. Each parameter then moves to one of the two numbers of its dtype around its new value,
    with the odds that make the mean exact. A parameter whose update is 0 keeps its bits, and those of float32 or
    wider are updated as usual. For tables, write `sparse_rows(stochastic_rounding(...))`.

    Args:
        inner: The optimizer.
        seed: Where the random numbers start. They come from the state, so a resumed run repeats them and replicas
            agree.

    Returns:
        A transformation whose updates are float32, and which `optax.apply_updates` adds without further rounding.

    References:
        [Revisiting BFloat16 Training](https://arxiv.org/abs/2010.06192), 2020.

    Examples:
        >>> params = jnp.ones(100_000, jnp.bfloat16)  # The spacing below 1 is 0.004.
        >>> tx = stochastic_rounding(optax.sgd(1e-3))
        >>> params, _ = accumax.apply_gradients(tx, jnp.ones_like(params), tx.init(params), params)
        >>> round(float(params.mean(dtype=jnp.float32)), 4)
        0.999
    """
    inner = checked_transform("inner", inner)
    check_number("seed", seed, lambda x: 0 <= x < 2**32 and x.is_integer(), "Use a whole number in [0, 2**32).")

    @initializer
    def init(params: PyTree) -> StochasticRoundingState:
        # Runs whose seeds differ by one must not see the same numbers a step apart.
        start = jnp.asarray(seed, jnp.uint32) * jnp.uint32(0x9E3779B1)
        return StochasticRoundingState(start, inner.init(widen_narrow(params)))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Argument
    ) -> tuple[PyTree, optax.OptState]:
        require_params("stochastic_rounding", params)
        grads = Gradients(updates, params)
        narrow = grads.map(lambda leaf: leaf.param if is_narrow(leaf.param) else None)
        changes, inner_state = update_widened("stochastic_rounding", inner, grads, state.inner_state, narrow, extra)
        for path, param in narrow.items():
            change, noise = jnp.asarray(changes[path], jnp.float32), noise_for(param, state.rounding_seed, path)
            target = add_stochastically(widen(param), change, dtype_of(param), noise)
            changes[path] = update_towards(jnp.where(change == 0, widen(param), target), param, changes[path])
        next_state = StochasticRoundingState(state.rounding_seed + jnp.uint32(1), inner_state)
        return as_wrapper_needs(grads.tree(changes), updates), next_state

    return optax.GradientTransformationExtraArgs(init, update)
