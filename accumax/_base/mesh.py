"""Mesh axes: where an array lives, and the few operations that explicit and manual axes make awkward."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from accumax._base.checks import is_traced
from accumax._base.trees import PyTree

Axes = tuple[Hashable, ...]


def as_axes(axis_name: Any) -> Axes:
    """Turn None, a name or several names into a tuple of names."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def varying_axes(*trees: PyTree) -> set[Hashable]:
    """Return the `shard_map` axes along which any leaf differs from device to device."""
    return {axis for x in jax.tree.leaves(trees) for axis in jax.typeof(x).manual_axis_type.varying}


def vary(x: Any, axes: Collection[Hashable]) -> Any:
    """Mark `x` as each device's own along `axes`."""
    manual, already = jax.sharding.get_abstract_mesh().manual_axes, varying_axes(x)
    missing = tuple(axis for axis in manual if axis in axes and axis not in already)
    return lax.pcast(x, missing, to="varying") if missing else x


def gather_all(x: Array, axes: Axes) -> Array:
    """Concatenate every device's `x`; all devices get the same result."""
    in_shard_map = set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    return lax.all_gather(vary(x, axes), axes, tiled=True, to="invarying" if in_shard_map else "varying")


def typed_spec(x: Any) -> tuple[Any, ...]:
    """Return the explicit mesh axes of each dimension."""
    aval = jax.typeof(x)
    return (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]


def keep_axes(spec: Sequence[Any], axes: Collection[Hashable]) -> tuple[Any, ...]:
    return tuple(tuple(axis for axis in as_axes(entry) if axis in axes) or None for entry in spec)


def with_spec(x: Any, spec: Sequence[Any], like: Any = None) -> Any:
    """Reshard along the explicit axes of the mesh of `like` (by default of `x`), unless `x` is sharded so already."""
    if list(map(as_axes, typed_spec(x))) == list(map(as_axes, spec)):
        return x
    mesh = jax.typeof(x if like is None else like).sharding.mesh
    return jax.reshard(x, P(*spec) if mesh.empty else NamedSharding(mesh, P(*spec)))


def whole_rows(x: Any, ndim: int = 1) -> Any:
    """Take explicit sharding off the first `ndim` dimensions, which are about to be sorted, sliced or merged."""
    return with_spec(x, (None,) * ndim + typed_spec(x)[ndim:])


def cast_like(x: Any, like: Any) -> Any:
    """Give `x` the dtype, explicit sharding and varying axes of `like`, as loop carries and state must keep them."""
    aval = jax.typeof(like)
    if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        x = jnp.asarray(x).astype(aval.dtype)
    return vary(with_spec(x, typed_spec(like), like), varying_axes(like))


def trace(fn: Callable[..., PyTree], *args: Any) -> tuple[Any, PyTree]:
    """Return the jaxpr of `fn` and the types of its results. `jax.eval_shape` would lose some of their sharding."""
    traced: Any
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    types = [
        jax.ShapeDtypeStruct(
            x.shape,
            x.dtype,
            sharding=None if x.sharding.mesh.empty else x.sharding,
            manual_axis_type=x.manual_axis_type,
        )
        for x in traced.out_avals
    ]
    return traced, jax.tree.structure(shapes).unflatten(types)


def zeros_of(aval: jax.ShapeDtypeStruct) -> Array:
    """Return zeros of a type that `trace` gave."""
    return cast_like(jnp.zeros(aval.shape, aval.dtype), aval)


def on_current_mesh(x: Array) -> Array:
    """Move `x` into or out of a region where JAX treats explicit axes as automatic, as it does around a gather."""
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    if own.empty or current.empty or own.explicit_axes == current.explicit_axes:
        return x
    return jax.reshard(x, NamedSharding(current, P()))


def explicit_sharding(x: Any, spec: Sequence[Any]) -> NamedSharding | None:
    """Return the `out_sharding` that indexing `x` asks for under explicit axes."""
    mesh = jax.typeof(x).sharding.mesh
    return NamedSharding(mesh, P(*spec)) if mesh.explicit_axes else None


def take_rows(x: ArrayLike, ids: Array, *, spread: bool = False) -> Array:
    """Return `x[ids]`. An id out of range reads the nearest row.

    Under explicit axes every device gets all the rows; with `spread`, they are sharded as in `x` if they divide.
    """
    x = jnp.asarray(x)
    first, *rest = typed_spec(x)
    devices = math.prod(jax.typeof(x).sharding.mesh.shape[axis] for axis in as_axes(first))
    sharding = explicit_sharding(x, (first if spread and ids.size % devices == 0 else None, *rest))
    return x.at[ids].get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)


def put_rows(x: ArrayLike, ids: Array, rows: Array, *, add: bool = False) -> Array:
    """Set, or add to, `x[ids]`. Ids out of range are dropped."""
    x = jnp.asarray(x)
    write = x.at[ids].add if add else x.at[ids].set
    sharding = explicit_sharding(x, typed_spec(x))
    return write(rows.astype(x.dtype), mode="drop", wrap_negative_indices=False, out_sharding=sharding)


def placement(x: Any) -> tuple[Mesh | AbstractMesh, tuple[Any, ...]]:
    """Return the mesh of `x` (possibly empty) and the axes of each dimension; of a tracer, the explicit ones."""
    sharding = None if is_traced(x) else getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return sharding.mesh, (*sharding.spec, *[None] * x.ndim)[: x.ndim]
    return jax.typeof(x).sharding.mesh, typed_spec(x)


def full_on(
    mesh: Mesh | AbstractMesh, spec: Sequence[Any], shape: Sequence[int], value: Any, dtype: DTypeLike
) -> Array:
    """Return a constant array with the given sharding, under any kind of axis."""
    if isinstance(mesh, Mesh):
        return jnp.full(shape, value, dtype, device=NamedSharding(mesh, P(*spec)))
    x = jnp.full(shape, value, dtype)
    if any(explicit := keep_axes(spec, mesh.explicit_axes)):
        x = jax.reshard(x, NamedSharding(mesh, P(*explicit)))
    if any(automatic := keep_axes(spec, mesh.auto_axes)):
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, P(*automatic)))
    return x


def on_mesh_of(params: PyTree, state: PyTree) -> PyTree:
    """Replicate the unplaced leaves of a new state over the parameters' mesh. Else the second step would recompile."""
    meshes = (placement(x)[0] for x in jax.tree.leaves(params))
    mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    if mesh is None:
        return state

    def place(x: Any) -> Any:
        unplaced = isinstance(x, jax.Array) and not is_traced(x) and not x.committed
        return jax.device_put(x, NamedSharding(mesh, P())) if unplaced else x

    return jax.tree.map(place, state)
