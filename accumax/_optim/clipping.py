"""The global norm of a tree, and clipping by it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._sparse.row_sparse import is_sparse, map_values, merged
from accumax._util.checks import check_number
from accumax._util.dtypes import abs_squared, dtype_of, is_inexact, scalar_as, scalar_dtype, widen
from accumax._util.sharding import initializer, mesh_of
from accumax._util.trees import Argument, PyTree, arrays_of


class ClipState(NamedTuple):
    grad_norm: Array


def global_norm(tree: PyTree) -> Array:
    """Return the L2 norm of a whole tree, in float32 or wider.

    A `RowSparse` counts as its dense table does: duplicates are merged first. Integer leaves are left out.

    Args:
        tree: Gradients, updates or parameters.

    Returns:
        A scalar.

    Examples:
        >>> float(global_norm({"table": accumax.RowSparse([1, 1], [3.0, 4.0], num_rows=2)}))
        7.0
    """
    leaves = [merged(x).values if is_sparse(x) else x for x in jax.tree.leaves(arrays_of(tree), is_sparse)]
    dtype = scalar_dtype(leaves)
    return jnp.sqrt(sum((_sum_of_squares(x).astype(dtype) for x in leaves if is_inexact(x)), jnp.zeros((), dtype)))


def _sum_of_squares(x: ArrayLike) -> Array:
    x = widen(x)
    if not mesh_of(x).empty:  # Flattening would gather a sharded array.
        return jnp.sum(abs_squared(x).real)
    # On a CPU, jax 0.10.0 stores the squares before it sums them. A dot product stores nothing, but adds its terms one
    # by one, so it must be short: over millions of them the norm would be 1% wrong.
    blocks = x.reshape(-1, math.gcd(x.size, 1024))
    return jnp.sum(jnp.einsum("ij,ij->i", blocks.conj(), blocks, precision=lax.Precision.HIGHEST).real)


def clip_by_global_norm(max_norm: ArrayLike, *, keep_norm: bool = False) -> optax.GradientTransformationExtraArgs:
    """Scale the gradients down so that their global norm is at most `max_norm`.

    This has the numbers and the empty state of `optax.clip_by_global_norm`. It also takes a `RowSparse`, sums half
    precision in float32, and makes no copy of the gradients. With `update(..., rescale_grad=r)`, the norm is that of
    the rescaled gradient.

    Args:
        max_norm: The largest norm that passes unchanged.
        keep_norm: Keep the last norm before clipping, for `optax.tree.get(opt_state, "grad_norm")`.

    Returns:
        A transformation. Put it inside `accumulate`, so that it clips the gradient of the whole window.

    Examples:
        >>> tx = clip_by_global_norm(2.5, keep_norm=True)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> updates.tolist(), float(optax.tree.get(state, "grad_norm"))
        ([1.5, 2.0], 5.0)
    """
    check_number("max_norm", max_norm, lambda x: x >= 0, "Use a norm of 0 or more.")

    @initializer
    def init(params: PyTree) -> optax.OptState:
        return ClipState(jnp.zeros((), scalar_dtype(jax.tree.leaves(params)))) if keep_norm else optax.EmptyState()

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, *, rescale_grad: ArrayLike = 1, **_: Argument
    ) -> tuple[PyTree, optax.OptState]:
        # The merged rows go on, so that an optimizer after this need not merge them again.
        updates = jax.tree.map(lambda x: merged(x) if is_sparse(x) else x, updates, is_leaf=is_sparse)
        norm = global_norm(updates)
        norm *= jnp.abs(scalar_as(rescale_grad, norm.dtype))  # The optimizer after this will undo the loss scale.
        bound = scalar_as(max_norm, norm.dtype)
        passes = norm <= bound
        factor = jnp.where(passes, 1, bound / jnp.where(passes, 1, norm))
        clipped = map_values(lambda x: (widen(x) * factor.astype(widen(x).dtype)).astype(dtype_of(x)), updates)
        return clipped, ClipState(norm.astype(state.grad_norm.dtype)) if keep_norm else state

    return optax.GradientTransformationExtraArgs(init, update)
