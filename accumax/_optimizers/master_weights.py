"""`master_weights`: a float32 copy of half-precision parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from accumax._base.abstract import match_type
from accumax._base.checks import checked_transform, require_params
from accumax._base.dtypes import dtype_of, is_narrow, widen
from accumax._base.nesting import as_wrapper_needs
from accumax._base.sharding import initializer
from accumax._base.trees import Argument, PyTree
from accumax._containers.gradients import Gradients, Leaf
from accumax._optimizers.widening import update_towards, update_widened, widen_narrow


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
        return as_wrapper_needs(grads.tree(changes), updates), next_state

    return optax.GradientTransformationExtraArgs(init, update)
