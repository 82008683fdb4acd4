"""`master_weights`: a float32 copy of half-precision parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._base.checks import checked_transform, require_params
from accumax._base.dtypes import dtype_of, is_inexact, wide, widen
from accumax._base.mesh import cast_like, on_mesh_of
from accumax._base.trees import PyTree, describe, is_absent
from accumax._containers.gradients import Gradients, check_shapes, is_trained
from accumax._containers.row_sparse import is_sparse, map_values


class MasterWeightsState(NamedTuple):
    master: PyTree  # `optax.MaskedNode` where the parameter is its own master.
    inner_state: optax.OptState


def _is_narrow(param: Any) -> bool:
    return is_inexact(param) and dtype_of(param) != wide(dtype_of(param))


def master_weights(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Run `inner` on a float32 copy of half-precision parameters, so that updates below their spacing add up.

    The updates are float32, and move each parameter to its copy, rounded. Parameters of float32 or wider get no copy.
    If you change a half-precision parameter yourself, call `init` again: the next update would undo the change.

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

    def init(params: PyTree) -> MasterWeightsState:
        master = jax.tree.map(lambda x: widen(x) if _is_narrow(x) else optax.MaskedNode(), params)
        # `inner` gets copies of its own: if it kept them, as schedule-free optimizers do, donation would fail.
        inner_state = inner.init(jax.tree.map(lambda x: widen(x) if _is_narrow(x) else x, params))
        return on_mesh_of(params, MasterWeightsState(master, inner_state))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, MasterWeightsState]:
        require_params("master_weights", params)
        grads = Gradients(updates, params)
        masters = grads.align(state.master, "the state")
        weights = [x if jax.tree.leaves(x) else param for x, param in zip(masters, grads.params, strict=True)]
        given = [map_values(widen, grad) if is_trained(grad, param) else None for _, grad, param in grads]
        changes, inner_state = inner.update(grads.rebuild(given), state.inner_state, grads.unflatten(weights), **extra)

        results = grads.results_for(given, changes)
        for i, (path, grad, param) in enumerate(grads):
            if results[i] is None or is_absent(masters[i]):
                continue
            if is_sparse(results[i]):
                raise TypeError(
                    f"The update of {describe(path)} is a RowSparse, which master_weights does not take. "
                    "Write sparse_rows(master_weights(...))."
                )
            check_shapes(path, grad, masters[i])
            masters[i] = cast_like(optax.apply_updates(masters[i], results[i]), masters[i])
            rounded = masters[i].astype(dtype_of(param))
            results[i] = (widen(rounded) - widen(param)).astype(wide(jnp.result_type(results[i])))
        inner_state = jax.tree.map(cast_like, inner_state, state.inner_state)
        return grads.rebuild(results), MasterWeightsState(grads.unflatten(masters), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
