"""Named mesh axes, as `shard_map` and `pmap` bind them."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import TypeAlias

import jax
from jax import Array, lax

from accumax._util.trees import PyTree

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


def device_count(mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh, axes: Collection[Hashable]) -> int:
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
