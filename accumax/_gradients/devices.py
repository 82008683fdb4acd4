"""What `batch_grad` does with `axis_name`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from accumax._base.average import average, weighted
from accumax._base.dtypes import is_inexact, widen
from accumax._base.mesh import Axes, as_axes, keep_axes, typed_spec, with_spec
from accumax._base.trees import PyTree
from accumax._containers.row_sparse import sum_over_devices
from accumax._gradients.passes import Totals


def needs_shard_map(axes: Axes) -> bool:
    """Tell axes of the current mesh from axes that a `shard_map` or `pmap` has bound already."""
    mesh = jax.sharding.get_abstract_mesh()
    if axes and set(axes) <= set(mesh.axis_names) - set(mesh.manual_axes):
        return True
    try:
        for axis in axes:
            lax.axis_size(axis)
    except NameError:
        raise ValueError(
            f"axis_name={axes} is not among the mesh axes {mesh.axis_names}. Call grad_fn under jax.set_mesh, or "
            "inside jax.shard_map."
        ) from None
    return False


def on_each_device(
    fn: Callable[[Any, Any], Any], axes: Axes, size: int, sharded: PyTree, shared: PyTree, out_specs: Any
) -> Any:
    """Run `fn(sharded, shared)` in a `shard_map` over `axes`. The mesh's other axes stay as they are."""
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[axis] for axis in axes)
    if size % devices:
        raise ValueError(
            f"batch has {size} examples, which the {devices} devices along axis_name={axes} cannot share evenly. Pad "
            f"it to {size + -size % devices} and give the padding weight 0."
        )
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)

    def arrange(x: Any, leading: Axes) -> Array:
        x = jnp.asarray(x)
        spec = keep_axes(typed_spec(x), set(mesh.axis_names) - set(axes))
        return with_spec(x, ((*leading, *as_axes(spec[0])), *spec[1:]) if leading else spec)

    # Python values among the shared arguments stay what they are: the loss may branch on them.
    leaves, treedef = jax.tree.flatten(shared)
    arrays = {i: arrange(x, ()) for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def local(sharded: PyTree, arrays: dict[int, Array]) -> Any:
        return fn(sharded, treedef.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)]))

    mapped = jax.shard_map(local, in_specs=(P(axes), P()), out_specs=out_specs, axis_names=set(axes))
    return jax.jit(mapped)(jax.tree.map(lambda x: arrange(x, explicit), sharded), arrays)


def own_choices(indices: Array, valid: Array, size: int, axes: Axes) -> tuple[Array, Array]:
    """Turn a choice over all devices into rows of this device's `size` examples. The others' are not valid here."""
    rows = indices - lax.axis_index(axes).astype(indices.dtype) * size
    return rows, valid & (rows >= 0) & (rows < size)


def pool_totals(totals: Totals, old_state: PyTree, axes: Axes, chosen: bool) -> Totals:
    """Add up every device's totals, in sums that XLA joins into one all-reduce.

    Floating state moves by the weighted mean of the devices' changes. A `chosen` example is zeros on every device but
    its own, so the sum puts those in order.
    """
    olds, state_def = jax.tree.flatten(old_state)
    news = state_def.flatten_up_to(totals.state)
    changes = {i: weighted(widen(news[i]) - widen(old), totals.weight) for i, old in enumerate(olds) if is_inexact(old)}
    local = totals._replace(state=changes, per_example=totals.per_example if chosen else None)
    pooled = sum_over_devices(local, axes)
    for i, change in pooled.state.items():
        news[i] = (widen(olds[i]) + average(change, pooled.weight)).astype(news[i].dtype)
    return pooled._replace(state=state_def.unflatten(news), per_example=pooled.per_example or totals.per_example)
