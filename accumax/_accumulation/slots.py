"""Where the sums of an open window live: once, or with `axis_name` once on each device."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from accumax._base.checks import check_scalar
from accumax._base.mesh import Axes, cast_like, full_on, keep_axes, placement, vary, varying_axes
from accumax._base.trees import Path, PyTree, describe
from accumax._containers.gradients import Gradients, is_trained


class Slots:
    """Makes, reads and writes the arrays that hold sums."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self._option = f"axis_name={axes[0] if len(axes) == 1 else axes!r}"

    def mesh_for(self, params: PyTree) -> Mesh | AbstractMesh:
        """Return the mesh that the parameters are on, else the current one."""
        leaves = jax.tree.leaves(params)
        meshes = (placement(x)[0] for x in leaves)
        mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
        # `optax.tree_map_params` calls init on a tree with no leaves, wherever it is.
        if leaves and not set(self.axes) <= set(mesh.axis_names):
            raise ValueError(
                f"{self._option} is not among the mesh axes {mesh.axis_names}. Call init under jax.set_mesh, or on "
                "parameters that are placed on the mesh."
            )
        return mesh

    def full(
        self, mesh: Mesh | AbstractMesh, spec: Sequence[Any], shape: Sequence[int], value: int, dtype: DTypeLike
    ) -> Array:
        """Return a new slot. With `axis_name` it has a leading axis over devices, so that a checkpoint is whole."""
        if self.axes:
            outside = tuple(axis for axis in self.axes if axis in mesh.axis_names and axis not in mesh.manual_axes)
            spec, shape = (outside or None, *spec), (math.prod(mesh.shape[axis] for axis in outside), *shape)
        return vary(full_on(mesh, spec, shape, value, dtype), self.axes)

    def zeros_like(self, mesh: Mesh | AbstractMesh, path: Path, param: Any, dtype: DTypeLike, rows: int = 0) -> Array:
        """Return a slot for the gradient of `param`, or for `rows` rows of it."""
        if not self.axes and not rows:
            return jnp.zeros_like(param, dtype)
        spec, shape = placement(param)[1], jnp.shape(param)
        if rows:
            spec, shape = (None, *spec[1:]), (rows, *shape[1:])
        if any(keep_axes(spec, self.axes)):
            raise ValueError(
                f"{describe(path)} is sharded along {self._option}, but each device would keep a whole sum of its "
                "gradient. Leave axis_name out: the sum is then sharded like the parameter."
            )
        return self.full(mesh, spec, shape, 0, dtype)

    def read(self, slot: Array) -> Array:
        """Return this device's part of a slot."""
        if not self.axes:
            return jnp.asarray(slot)
        if slot.shape[:1] != (1,):
            raise ValueError(
                f"With {self._option} each device must see its own sum, but this one sees shape {slot.shape}. Give "
                "shard_map the state's own specs, jax.tree.map(lambda x: x.sharding.spec, state), and resume on as "
                "many devices as the state was made for."
            )
        return slot[0]

    def write(self, value: Array, slot: Array) -> Array:
        """Return `value` in the form of `slot`."""
        return cast_like(value[None] if self.axes else value, slot)

    def check_call(self, grads: Gradients, flush: Any) -> None:
        """Refuse a gradient that JAX has already summed over devices: it would count once for each."""
        for path, grad, param in grads:
            if is_trained(grad, param) and not set(self.axes) <= varying_axes(grad):
                raise ValueError(
                    f"{self._option} needs each device's own gradient, but {describe(path, 'grads')} is not varying "
                    "along it. Inside jax.shard_map, differentiate with respect to jax.lax.pcast(params, axis_name, "
                    "to='varying'). If the gradient is reduced already (batch_grad(axis_name=...), pmap, "
                    "check_vma=False), leave axis_name out."
                )
        check_scalar("flush", flush)
        if varying_axes(flush) & set(self.axes):
            raise ValueError(f"flush is varying along {self._option}. Pass the same flush to every device.")
