"""Where a gradient goes: into the mean of its batch, or, times the batch's weight, into the sums of a window."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from accumax._grad.call import GradCall
from accumax._grad.calls import Calls
from accumax._grad.loss import Arrays
from accumax._sparse.gradients import Gradient
from accumax._sparse.row_sparse import is_sparse, sum_over_devices
from accumax._util.dtypes import is_inexact, storage_dtype
from accumax._util.per_tensor import find_tables
from accumax._util.sharding import in_memory_of, typed_spec, vary, varying_axes
from accumax._util.trees import Path, PyTree, arrays_of, flatten_named, is_absent
from accumax._util.xla import in_usual_layout, own_zeros


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Destination:
    dtype: DTypeLike | None = dataclasses.field(metadata={"static": True})  # Of the sums for the mean.
    # Add even a single microbatch to a sum, as a window would.
    always_sums: bool = dataclasses.field(default=False, metadata={"static": True})
    # With `axis_name`, these two have a leading axis over the devices.
    window: Arrays | None = None
    seed: Array | None = None  # For rounding a window's sums of half precision. It differs from call to call.

    def in_window(self, call: GradCall, sums: Arrays, seed: Array) -> "Destination":
        """Take those of a window's sums that have the type of a dense gradient. Under ZeRO-1, some may not."""
        params, first_own_axis = arrays_of(call.model), 1 if call.options.axes else 0
        leaves, tables = flatten_named(params)[0], find_tables(call.options.sparse, params)

        def fits(param: PyTree, total: Array) -> bool:
            if is_absent(param) or not is_inexact(param):
                return False
            shape, spec = jnp.shape(total)[first_own_axis:], typed_spec(total)[first_own_axis:]
            return (shape, spec) == (jnp.shape(param), typed_spec(param))

        fitting = {path: x for path, x in sums.items() if path not in tables and fits(leaves.get(path), x)}
        return dataclasses.replace(self, window=fitting, seed=seed)

    def start(self, calls: Calls) -> Arrays:
        """Return this device's sums. A parameter that gets a single term, and has no earlier ones, needs none."""
        dense, totals = calls.loss.dense, {}
        if self.always_sums or calls.are_several or calls.split_size or calls.options.max_array_bytes:
            zeros = {path: jnp.zeros_like(in_memory_of(x), storage_dtype(self.dtype, x)) for path, x in dense.items()}
            totals = {path: own_zeros(x, jnp.zeros(())) for path, x in zeros.items()}
        own = {path: x[0] if calls.options.axes else x for path, x in (self.window or {}).items()}
        return totals | {path: vary(x, varying_axes(dense[path])) for path, x in own.items()}

    def finish(self, call: GradCall, totals: dict[Path, PyTree]) -> dict[Path, Gradient]:
        """Return the mean gradient of all devices, from this device's share of it.

        For a window nothing is sent between devices. Each result is then the window's sum with this call in it, or for
        a parameter that has none, this device's share of the mean.
        """
        axes = call.options.axes
        if self.window is None:
            totals = {path: x if is_sparse(x) else x.astype(storage_dtype(self.dtype, x)) for path, x in totals.items()}
            return jax.tree.map(in_usual_layout, sum_over_devices(totals, axes)) if axes else totals
        if not axes:
            return totals
        # Inside the user's own `shard_map`, the sums have an axis over devices and a gradient has none.
        stacked = totals if call.shares_out_batch else self.window
        return totals | {path: jax.tree.map(lambda x: x[None], totals[path]) for path in stacked}
