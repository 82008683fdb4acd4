"""Where the sums of an open window live: once, or with `axis_name` once on each device.

With `axis_name` every such array has a leading axis over the devices, so that a checkpoint holds them all. Inside
`shard_map` a device sees one entry of it. `make_step` works outside, and sees every entry.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from accumax._util.checks import check_scalar
from accumax._util.leading_axis import where_rows
from accumax._util.sharding import (
    AnyMesh,
    Axes,
    Spec,
    are_unbound,
    constrain_leading,
    describe_axes,
    device_count,
    full_on,
    gather_all,
    keep_axes,
    placement,
    typed_spec,
    vary,
    varying_axes,
    with_spec,
)
from accumax._util.trees import Path, PyTree, describe

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Replicas:
    """Makes the arrays that hold sums, and computes on each device's own."""

    axes: Axes

    def mesh_for(self, params: PyTree) -> AnyMesh:
        """Return the mesh that the parameters are on, else the current one."""
        leaves = jax.tree.leaves(params)
        meshes = (placement(x)[0] for x in leaves)
        mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
        # `optax.tree_map_params` calls init on a tree with no leaves, wherever it is.
        if leaves and not set(self.axes) <= set(mesh.axis_names):
            raise ValueError(
                f"{describe_axes(self.axes)} is not among the mesh axes {mesh.axis_names}. Call init under "
                "jax.set_mesh, or on parameters that are placed on the mesh."
            )
        return mesh

    def full(self, mesh: AnyMesh, spec: Spec, shape: Sequence[int], value: ArrayLike, dtype: DTypeLike) -> Array:
        """Return a constant array, of which each device has its own."""
        if self.axes:
            outside = tuple(axis for axis in self.axes if axis in mesh.axis_names and axis not in mesh.manual_axes)
            spec, shape = (outside or None, *spec), (device_count(mesh, outside), *shape)
        return vary(full_on(mesh, spec, shape, value, dtype), self.axes)

    def zeros_like(self, mesh: AnyMesh, path: Path, param: Array, dtype: DTypeLike, rows: int | None = None) -> Array:
        """Return zeros for the gradient of `param`, or for `rows` rows of it."""
        if not self.axes and rows is None:
            return jnp.zeros_like(param, dtype)
        spec, shape = placement(param)[1], jnp.shape(param)
        if rows is not None:
            spec, shape = (None, *spec[1:]), (rows, *shape[1:])
        if any(keep_axes(spec, self.axes)):
            raise ValueError(
                f"{describe(path)} is sharded along {describe_axes(self.axes)}, but each device would keep a whole "
                "sum of its gradient. Leave axis_name out: the sum is then sharded like the parameter."
            )
        return self.full(mesh, spec, shape, 0, dtype)

    def each(self, fn: Callable[..., Result], stored: PyTree, *given: PyTree) -> Result:
        """Return `fn(stored, *given)` for each device, with the leading axis. Only outside does `given` have one."""
        if not self.axes:
            return fn(stored, *given)
        if are_unbound(self.axes):
            # `vmap` needs the leading axis of all its arguments sharded alike.
            mesh = jax.sharding.get_abstract_mesh()
            leading = keep_axes([self.axes], mesh.explicit_axes)
            return jax.vmap(fn)(*jax.tree.map(lambda x: with_spec(x, leading + typed_spec(x)[1:]), (stored, *given)))
        return jax.tree.map(lambda x: x[None], fn(jax.tree.map(lambda x: x[0], stored), *given))

    def with_whole_rows(self, x: Array) -> Array:
        """Keep a buffer of rows whole on each device. XLA would shard it like the table or like the batch."""
        return constrain_leading(x, (self.axes, None) if self.axes else (None,))

    def on_first(self, new: PyTree, old: PyTree) -> PyTree:
        """Return the scalars `new` on the first device and `old` on the others."""

        def choose(new: Array, old: Array) -> Array:
            index = jnp.arange(len(new)) if are_unbound(self.axes) else lax.axis_index(self.axes)
            return where_rows(index == 0, new, old)

        return jax.tree.map(choose, new, old)

    def everywhere(self, flag: ArrayLike) -> Array:
        """Return whether a flag is set on every device."""
        return jnp.all(flag if are_unbound(self.axes) else gather_all(jnp.ravel(flag), self.axes))

    def check_state(self, scalar: Array) -> None:
        """Refuse a state that was made for other devices, or that `shard_map` has not cut up."""
        outside = are_unbound(self.axes)
        needed = (device_count(jax.sharding.get_abstract_mesh(), self.axes) if outside else 1,) * bool(self.axes)
        if jnp.shape(scalar) != needed:
            raise ValueError(
                f"With {describe_axes(self.axes) if self.axes else 'no axis_name'} the scalar sums of a window have "
                f"shape {needed} here, but those of this state have {jnp.shape(scalar)}. Give shard_map the state's "
                "own specs, jax.tree.map(lambda x: x.sharding.spec, state). To resume on another number of devices, "
                "use accumax.convert_state."
            )

    def check_flush(self, flush: ArrayLike) -> None:
        check_scalar("flush", flush)
        if varying_axes(flush) & set(self.axes):
            raise ValueError(f"flush is varying along {describe_axes(self.axes)}. Pass the same flush to every device.")
