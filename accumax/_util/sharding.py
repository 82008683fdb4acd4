"""Meshes: their named axes, where an array lives on one, and putting new arrays there."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import AbstractValue
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from accumax._util.checks import is_traced
from accumax._util.dtypes import Shaped
from accumax._util.trees import PyTree, arrays_of, with_static

State = TypeVar("State")
AnyMesh: TypeAlias = Mesh | AbstractMesh
AxisName: TypeAlias = str | tuple[str, ...]
Axes: TypeAlias = tuple[Hashable, ...]
Spec: TypeAlias = Sequence[Hashable]
"""The entries of a `PartitionSpec`: for each dimension None, an axis or a tuple of axes."""


def as_axes(axis_name: Hashable | list[Hashable]) -> Axes:
    """Turn None, a name or several names into a tuple of names."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def describe_axes(axes: Axes) -> str:
    return f"axis_name={axes[0] if len(axes) == 1 else axes!r}"


def keep_axes(spec: Spec, axes: Collection[Hashable]) -> tuple[Hashable, ...]:
    return tuple(tuple(axis for axis in as_axes(entry) if axis in axes) or None for entry in spec)


def device_count(mesh: AnyMesh, axes: Collection[Hashable]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def are_unbound(axes: Axes) -> bool:
    """Tell axes of the current mesh, across which arrays are still whole, from those that a `shard_map` has bound."""
    mesh = jax.sharding.get_abstract_mesh()
    return bool(axes) and set(axes) <= set(mesh.axis_names) - set(mesh.manual_axes)


def varying_axes(*trees: PyTree) -> set[Hashable]:
    """Return the `shard_map` axes along which any leaf differs from device to device."""
    return {axis for x in jax.tree.leaves(trees) for axis in jax.typeof(x).manual_axis_type.varying}


def vary(x: PyTree, axes: Collection[Hashable]) -> Array:
    """Mark an array as each device's own along `axes`."""
    manual, already = jax.sharding.get_abstract_mesh().manual_axes, varying_axes(x)
    missing = tuple(axis for axis in manual if axis in axes and axis not in already)
    return lax.pcast(x, missing, to="varying") if missing else x


def gather_all(x: Array, axes: Axes) -> Array:
    """Concatenate every device's `x`; all devices get the same result. With no axes, that is `x`."""
    if not axes:
        return x
    in_shard_map = set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    return lax.all_gather(vary(x, axes), axes, tiled=True, to="invarying" if in_shard_map else "varying")


def mesh_of(x: Shaped) -> AbstractMesh:
    return jax.typeof(x).sharding.mesh


def typed_spec(x: Shaped) -> tuple[Hashable, ...]:
    """Return the explicit mesh axes of each dimension."""
    aval = jax.typeof(x)
    return _entries(aval.sharding.spec, aval.ndim)


def _entries(spec: P, ndim: int) -> tuple[Hashable, ...]:
    return (*getattr(spec, "partitions", spec), *[None] * ndim)[:ndim]


def with_spec(x: Array, spec: Spec, like: Shaped | None = None) -> Array:
    """Reshard along the explicit axes of the mesh of `like` (by default of `x`), unless `x` is sharded so already."""
    if list(map(as_axes, typed_spec(x))) == list(map(as_axes, spec)):
        return x
    mesh = mesh_of(x if like is None else like)
    return jax.reshard(x, P(*spec) if mesh.empty else NamedSharding(mesh, P(*spec)))


def constrain_leading(x: Array, spec: Spec) -> Array:
    """Fix the automatic axes of the leading dimensions of `x`, which XLA would choose anew for a step's results."""
    mesh = mesh_of(x)
    if not (mesh.auto_axes and is_traced(x)):
        return x
    entries = (*keep_axes(spec, mesh.auto_axes), *[P.UNCONSTRAINED] * (x.ndim - len(spec)))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, P(*entries)))


def trainable(model: PyTree) -> PyTree:
    """Return the arrays of a model, less any `reduced` in their sharding, with which a gradient stays unreduced."""

    def plain(x: PyTree) -> PyTree:
        sharding = jax.typeof(x).sharding
        return jax.reshard(x, sharding.update(spec=P(*typed_spec(x)))) if sharding.spec.reduced else x

    return jax.tree.map(plain, arrays_of(model))


def as_model(params: PyTree, model: PyTree) -> PyTree:
    """Undo `trainable`."""

    def restore(new: PyTree, old: PyTree) -> PyTree:
        sharding = jax.typeof(old).sharding
        return jax.reshard(new, sharding) if sharding.spec.reduced else new

    return with_static(jax.tree.map(restore, params, arrays_of(model)), model)


def on_current_mesh(x: PyTree) -> Array:
    """Move `x` into or out of a region where JAX treats explicit axes as automatic, as it does around a gather."""
    own, current = mesh_of(x), jax.sharding.get_abstract_mesh()
    if own.empty or current.empty or own.explicit_axes == current.explicit_axes:
        return x
    return jax.reshard(x, NamedSharding(current, P()))


def on_own_mesh(x: Shaped) -> contextlib.AbstractContextManager[object]:
    """Return a context in which to work on `x`, which may come from such a region or be wanted inside one."""
    return contextlib.nullcontext() if (mesh := mesh_of(x)).empty else jax.sharding.use_abstract_mesh(mesh)


def explicit_sharding(x: Shaped, spec: Spec) -> NamedSharding | None:
    """Return the `out_sharding` that indexing `x` asks for under explicit axes."""
    mesh = mesh_of(x)
    return NamedSharding(mesh, P(*spec)) if mesh.explicit_axes else None


def placement(x: Shaped) -> tuple[AnyMesh, tuple[Hashable, ...]]:
    """Return the mesh of `x` (possibly empty) and the axes of each dimension; of a tracer, the explicit ones."""
    sharding = None if is_traced(x) else getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return sharding.mesh, _entries(sharding.spec, jax.typeof(x).ndim)
    return mesh_of(x), typed_spec(x)


def full_on(mesh: AnyMesh, spec: Spec, shape: Sequence[int], value: ArrayLike, dtype: DTypeLike) -> Array:
    """Return a constant array with the given sharding, under any kind of axis."""
    if isinstance(mesh, Mesh):
        # The spec is spelt as a jitted step will return it, or the second step would be compiled anew.
        while spec and not spec[-1] and not mesh.explicit_axes:
            spec = spec[:-1]
        return jnp.full(shape, value, dtype, device=NamedSharding(mesh, P(*spec)))
    x = jnp.full(shape, value, dtype)
    if any(explicit := keep_axes(spec, mesh.explicit_axes)):
        x = jax.reshard(x, NamedSharding(mesh, P(*explicit)))
    if any(automatic := keep_axes(spec, mesh.auto_axes)):
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, P(*automatic)))
    return x


def on_mesh_of(params: PyTree, state: State) -> State:
    """Replicate the unplaced leaves of a new state over the parameters' mesh. Else the second step would recompile."""
    meshes = (placement(x)[0] for x in jax.tree.leaves(params))
    mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    if mesh is None:
        return state

    def place(x: PyTree) -> PyTree:
        unplaced = isinstance(x, jax.Array) and not is_traced(x) and not x.committed
        return jax.device_put(x, NamedSharding(mesh, P())) if unplaced else x

    return jax.tree.map(place, state)


def initializer(init: Callable[[PyTree], State]) -> Callable[..., State]:
    """Decorate the `init` of a transformation: it sees only the model's arrays, and its state joins their mesh."""

    @functools.wraps(init)
    def wrapped(params: PyTree) -> State:
        params = trainable(params)
        return on_mesh_of(params, init(params))

    return wrapped


def in_memory_of(x: Array, like: Shaped | AbstractValue | None = None) -> Array:
    """Move an array to the host's memory or the device's, wherever `like` is; by default to the device's."""
    aval = like if isinstance(like, AbstractValue | None) else jax.typeof(like)
    space = getattr(aval, "memory_space", jax.memory.Space.Device)
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def same_type(x: PyTree, y: PyTree) -> bool:
    return (x.shape, x.dtype, typed_spec(x), varying_axes(x)) == (y.shape, y.dtype, typed_spec(y), varying_axes(y))


def match_type(x: PyTree, like: Shaped) -> Array:
    """Give an array the dtype, explicit sharding and varying axes of `like`, which carries and state must keep."""
    aval = jax.typeof(like)
    if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        x = jnp.asarray(x).astype(aval.dtype)
    return vary(with_spec(x, typed_spec(like), like), varying_axes(like))


def match_types(new: PyTree, old: PyTree) -> PyTree:
    """Apply `match_type` to each leaf of `new` for which `old` has an array of the same path and shape."""
    olds = dict(jax.tree.leaves_with_path(old))

    def match(path: jax.tree_util.KeyPath, x: PyTree) -> PyTree:
        return match_type(x, olds[path]) if path in olds and jnp.shape(x) == jnp.shape(olds[path]) else x

    return jax.tree.map_with_path(match, new)


def zeros_of(aval: jax.ShapeDtypeStruct) -> Array:
    """Return zeros of a type that `trace` gave."""
    return match_type(jnp.zeros(aval.shape, aval.dtype), aval)


def is_on_host(x: PyTree) -> bool:
    """Recognise an array, a shape or a type whose place is host memory."""
    if (space := getattr(getattr(x, "aval", x), "memory_space", None)) is not None:
        return space == jax.memory.Space.Host
    return getattr(getattr(x, "sharding", None), "memory_kind", None) == "pinned_host"


def default_device() -> PyTree:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
