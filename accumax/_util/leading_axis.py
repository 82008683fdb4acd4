"""Indexing along the leading axis, where a batch has its examples and a table its rows, under any sharding."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from accumax._util.dtypes import Shaped
from accumax._util.sharding import as_axes, device_count, explicit_sharding, mesh_of, typed_spec, with_spec
from accumax._util.trees import PyTree


def leading_size(batch: PyTree) -> int | None:
    """Return the leading size that all leaves share, if there is one."""
    sizes = {jnp.shape(x)[:1] for x in jax.tree.leaves(batch)}
    return sizes.pop()[0] if len(sizes) == 1 and sizes != {()} else None


def batch_size(batch: PyTree, name: str = "batch", advice: str = "") -> int:
    if (size := leading_size(batch)) is None:
        pairs = jax.tree.leaves_with_path(batch)
        listed = ", ".join(f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(x)}" for path, x in pairs)
        raise ValueError(
            f"Every leaf of {name} needs the same leading size, one entry for each example, but "
            f"{listed or 'it has no leaves'}. Pass what the examples share as a further argument.{advice}"
        )
    return size


def explicit_row_devices(x: Shaped) -> int:
    return device_count(mesh_of(x), as_axes(typed_spec(x)[0]))


def row_devices(x: Array) -> int:
    """Return a multiple of the devices that the rows are spread over. Under automatic axes that may be any."""
    return explicit_row_devices(x) * device_count(mesh_of(x), mesh_of(x).auto_axes)


def whole_rows(x: Array, ndim: int = 1) -> Array:
    """Take explicit sharding off the first `ndim` dimensions, which are about to be sorted, sliced or merged."""
    return with_spec(x, (None,) * ndim + typed_spec(x)[ndim:])


def along_rows(leading: Array, x: Array) -> Array:
    """Shape and shard an array that covers the leading axes of `x`, so that it broadcasts against `x`."""
    leading = with_spec(leading, typed_spec(x)[: leading.ndim], x)
    return leading.reshape(leading.shape + (1,) * (x.ndim - leading.ndim)) if leading.ndim else leading


def alike_along_rows(tree: PyTree) -> PyTree:
    """Shard the leading axis of all leaves as that of the first, which `jax.vmap` needs under explicit axes."""
    first = jax.tree.leaves(tree)[0]
    return jax.tree.map(lambda x: with_spec(x, typed_spec(first)[:1] + typed_spec(x)[1:], first), tree)


def in_range(ids: Array, num_rows: int) -> Array:
    """Return which ids name a row. The others are padding."""
    return (ids >= 0) & (ids < num_rows)


def where_rows(keep: Array, x: Array, other: ArrayLike | None = None) -> Array:
    """Return `x` where `keep`, which covers its leading axes, and `other` (by default zeros) elsewhere."""
    return jnp.where(along_rows(keep, x), x, jnp.zeros_like(x) if other is None else other)


def take_rows(x: ArrayLike, ids: Array | np.ndarray, *, spread: bool = False) -> Array:
    """Return `x[ids]`. An id out of range reads the nearest row.

    Under explicit axes every device gets all the rows; with `spread`, they are sharded as in `x` if they divide.
    """
    x = jnp.asarray(x)
    first, *rest = typed_spec(x)
    divides = ids.size % explicit_row_devices(x) == 0
    sharding = explicit_sharding(x, (first if spread and divides else None, *rest))
    return x.at[ids].get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)


def put_rows(x: ArrayLike, ids: Array | tuple[Array, int], rows: Array, *, add: bool = False) -> Array:
    """Set, or add to, `x[ids]`. Ids out of range are dropped."""
    x = jnp.asarray(x)
    write = x.at[ids].add if add else x.at[ids].set
    sharding = explicit_sharding(x, typed_spec(x))
    return write(rows.astype(x.dtype), mode="drop", wrap_negative_indices=False, out_sharding=sharding)


def split_runs(x: Array, runs: int) -> Array:
    """Reshape (n, ...) to (runs, n / runs, ...). Where the runs can be sharded as the rows were, they are."""
    if runs % explicit_row_devices(x):
        x = whole_rows(x)
    first, *rest = typed_spec(x)
    return x.reshape(runs, len(x) // runs, *x.shape[1:], out_sharding=explicit_sharding(x, (first, None, *rest)))


def join_runs(x: Array) -> Array:
    """Undo `split_runs`."""
    first, _, *rest = typed_spec(x)
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:], out_sharding=explicit_sharding(x, (first, *rest)))
