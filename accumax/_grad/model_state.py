"""The state of a model, such as batch statistics and random streams, from microbatch to microbatch and over devices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._util.averages import average, weighted
from accumax._util.dtypes import is_inexact, is_key, is_typed_key, widen
from accumax._util.mesh_axes import Axes, gather_all, vary, varying_axes
from accumax._util.sharding import match_type
from accumax._util.trees import PyTree

_FAR = 2**31


def next_state(new: PyTree, old: PyTree, counts: Array | bool = True) -> PyTree:
    """A microbatch that is all padding leaves statistics alone. Counters and keys move on regardless."""

    def choose(old: Array | None, new: PyTree) -> PyTree:
        if old is None:  # A loss that is called only once may fill such a place.
            return new
        new = match_type(new, old)
        return jnp.where(counts, new, old) if is_inexact(old) else new

    return jax.tree.map(choose, old, new, is_leaf=lambda x: x is None)


def next_streams(new: PyTree, old: PyTree) -> PyTree:
    """Move the counters and keys on, so that no two microbatches share a dropout mask, and nothing else."""
    return next_state(new, old, False)


def own_state(state: PyTree, axes: Axes, batch: PyTree) -> PyTree:
    """Give each device random streams of its own, and mark what may differ between devices."""

    def own(x: Array) -> Array:
        if axes and is_key(x):
            index = lax.axis_index(axes)
            # `fold_in(key, i)` is `split(key)[i]`, which the first device may well draw itself. Nobody splits this far.
            fold = jax.random.fold_in
            for _ in range(jnp.ndim(x) if is_typed_key(x) else 0):
                fold = jax.vmap(fold, (0, None))
            return jnp.where(index == 0, x, fold(x, index.astype(jnp.uint32) + jnp.uint32(_FAR)))
        return vary(x, varying_axes(batch)) if is_inexact(x) else x

    return jax.tree.map(own, state)


def shared_state(new: PyTree, old: PyTree, own_weight: Array, weight: Array, axes: Axes) -> PyTree:
    """Return one state for all devices: statistics move by the weighted mean change, and streams follow the first."""

    def share(x: Array, before: Array) -> Array:
        if is_inexact(before):
            change = lax.psum(weighted(widen(x) - widen(before), own_weight), axes)
            return (widen(before) + average(change, weight)).astype(x.dtype)
        if is_typed_key(x):
            first = gather_all(jax.random.key_data(x)[None], axes)[0]
            return jax.random.wrap_key_data(first, impl=jax.random.key_impl(x))
        return gather_all(x[None], axes)[0] if is_key(x) else x

    leaves, treedef = jax.tree.flatten(new)
    return treedef.unflatten(map(share, leaves, jax.tree.leaves(old)))
