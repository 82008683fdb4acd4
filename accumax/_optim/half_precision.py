"""`master_weights` and `stochastic_rounding`: two ways to train half-precision parameters with any optimizer."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._sparse.gradients import Gradient, Gradients, Leaf
from accumax._sparse.row_sparse import is_sparse, map_values
from accumax._util.checks import check_number, checked_transform, require_params
from accumax._util.dtypes import dtype_of, is_narrow, wide, widen
from accumax._util.protocol import call_with_extras
from accumax._util.rounding import add_stochastically, noise_for
from accumax._util.sharding import initializer, match_type, match_types
from accumax._util.trees import Argument, Path, PyTree, describe


class MasterWeightsState(NamedTuple):
    master: PyTree  # `optax.MaskedNode` where the parameter is its own master.
    inner_state: optax.OptState


def _current_master(leaf: Leaf, master: PyTree) -> Array | None:
    """Return the copy of a parameter, or the parameter itself where that is no longer the copy, rounded."""
    if not jax.tree.leaves(master):
        return None
    leaf.check_shapes(master)
    param, rounded = jnp.asarray(leaf.param), jnp.asarray(master).astype(dtype_of(leaf.param))
    # To compare two bfloat16 arrays, XLA may widen both, and then drop the rounding of `master` as a needless round
    # trip. So their bits are compared instead, less the sign bit, which makes 0 equal to -0.
    bits = [lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}")) << 1 for x in (param, rounded)]
    is_unchanged = (bits[0] == bits[1]) & ((bits[0] == 0) | (jnp.signbit(param) == jnp.signbit(master)))
    return jnp.where(is_unchanged, master, widen(param))


def master_weights(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Run `inner` on a float32 copy of half-precision parameters, so that updates below their spacing add up.

    The updates are float32, and move each parameter to its copy, rounded. Parameters of float32 or wider get no copy.
    Where you change a parameter yourself, as by loading weights after `init`, its copy follows.

    Args:
        inner: The optimizer.

    Returns:
        A transformation. `stochastic_rounding` does the same job with no copy.

    Examples:
        >>> params = jnp.ones((), jnp.bfloat16)
        >>> tx = master_weights(optax.sgd(1e-3))
        >>> state = tx.init(params)
        >>> for _ in range(125):
        ...     updates, state = tx.update(jnp.ones_like(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> float(params)
        0.875
    """
    inner = checked_transform("inner", inner)

    @initializer
    def init(params: PyTree) -> MasterWeightsState:
        master = jax.tree.map(lambda x: widen(x) if is_narrow(x) else optax.MaskedNode(), params)
        # `inner` gets copies of its own: if it kept them, as schedule-free optimizers do, donation would fail.
        return MasterWeightsState(master, inner.init(widen_narrow(params)))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Argument
    ) -> tuple[PyTree, optax.OptState]:
        require_params("master_weights", params)
        grads = Gradients(updates, params)
        masters, stored = grads.map(_current_master, state.master), grads.align(state.master, "the state")
        changes, inner_state = update_widened("master_weights", inner, grads, state.inner_state, masters, extra)
        for path, _, param in grads:
            if path in masters:
                masters[path] = match_type(optax.apply_updates(masters[path], changes[path]), stored[path])
                changes[path] = update_towards(masters[path].astype(dtype_of(param)), param, changes[path])
        next_state = MasterWeightsState(grads.replace(state.master, masters), inner_state)
        return grads.tree(changes), next_state

    return optax.GradientTransformationExtraArgs(init, update)


class StochasticRoundingState(NamedTuple):
    rounding_seed: Array  # Moves on with every call.
    inner_state: optax.OptState


def stochastic_rounding(
    inner: optax.GradientTransformation, *, seed: ArrayLike = 0
) -> optax.GradientTransformationExtraArgs:
    """Round half-precision parameters up or down at random, so that updates below their spacing count on average.

    `inner` runs in float32. Each parameter then moves to one of the two numbers of its dtype around its new value,
    with the odds that make the mean exact. A parameter whose update is 0 keeps its bits, and those of float32 or
    wider are updated as usual. accumax's `adamw` and `adagrad` do this by themselves, so it is for other optimizers,
    and for a chain in which something follows them. For tables, write `sparse_rows(stochastic_rounding(...))`.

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
            changes[path] = rounded_update(changes[path], param, noise_for(param, state.rounding_seed, path))
        next_state = StochasticRoundingState(state.rounding_seed + jnp.uint32(1), inner_state)
        return grads.tree(changes), next_state

    return optax.GradientTransformationExtraArgs(init, update)


def widen_narrow(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: widen(x) if is_narrow(x) else x, tree)


def update_widened(
    who: str,
    inner: optax.GradientTransformationExtraArgs,
    grads: Gradients,
    state: optax.OptState,
    weights: Mapping[Path, Array],
    extra: Mapping[str, Argument],
) -> tuple[dict[Path, PyTree], optax.OptState]:
    """Run `inner` on widened gradients, with `weights` in place of the half-precision parameters."""
    given = grads.map(lambda leaf: map_values(widen, leaf.grad))
    params = widen_narrow(grads.replace(grads.params, weights))
    changes, new_state = call_with_extras(
        functools.partial(inner.update, grads.tree(given), state, params), state, extra, ()
    )
    changes = grads.pick(changes, given)
    for path in weights:
        if is_sparse(changes[path]):
            raise TypeError(
                f"The update of {describe(path)} is a RowSparse, which {who} does not take. "
                f"Write sparse_rows({who}(...))."
            )
    return changes, match_types(new_state, state)


def update_towards(target: Array, param: Array, like: Gradient) -> Array:
    """Return the float32 update that takes a parameter to `target`. It is 0 where they are equal, even if infinite."""
    target, param = widen(target), widen(param)
    return jnp.where(target == param, 0, target - param).astype(wide(jnp.result_type(like)))


def rounded_update(change: Array, param: Array, noise: Array) -> Array:
    """Return an update that takes a half-precision parameter to a number of its dtype, and on average by `change`."""
    target = add_stochastically(widen(param), jnp.asarray(change, jnp.float32), dtype_of(param), noise)
    return update_towards(jnp.where(change == 0, widen(param), target), param, change)
