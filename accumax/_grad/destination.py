"""Where a gradient goes: into the mean of its batch, or into the sum of a window."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from accumax._grad.call import GradCall
from accumax._grad.loss import Arrays
from accumax._grad.plan import Plan
from accumax._sparse.gradients import Gradient
from accumax._sparse.row_sparse import is_sparse, sum_over_devices
from accumax._util.dtypes import is_inexact, storage_dtype
from accumax._util.mesh_axes import vary, varying_axes
from accumax._util.per_tensor import find_tables
from accumax._util.sharding import in_memory_of, typed_spec
from accumax._util.trees import Path, PyTree, arrays_of, flatten_named, is_absent
from accumax._util.xla import own_zeros


class Sums(NamedTuple):
    """For each dense parameter, the sum of its gradients so far."""

    totals: Arrays  # A parameter that gets a single term, and has no earlier ones, needs none to start from.
    factors: Arrays  # What the mean gradient of the batch is multiplied by, as it is added.
    seed: Array | int = 0  # For rounding those of half precision.


class Destination(Protocol):
    """It is a pytree, whose leaves have a leading axis over the devices along `axis_name`, if there are any."""

    keeps_devices_apart: ClassVar[bool]
    """Whether `finish` leaves each device its own share, with that leading axis."""

    def start(self, plan: Plan) -> Sums:
        """Return what this device's microbatches are added to."""
        ...

    def finish(self, plan: Plan, totals: Mapping[Path, Gradient]) -> dict[Path, Gradient]:
        """Return the result. `totals` are those of `start` with all added, and each table's share of the mean."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchMean:
    """The gradient of the batch's mean loss, over all devices."""

    keeps_devices_apart: ClassVar[bool] = False
    dtype: DTypeLike | None = dataclasses.field(metadata={"static": True})  # Of the dense sums.
    # Add even a single microbatch to a sum, as a window would.
    always_sums: bool = dataclasses.field(default=False, metadata={"static": True})

    def start(self, plan: Plan) -> Sums:
        dense = plan.loss.dense
        is_cut = plan.calls.microbatches.number > 1 or plan.calls.size or plan.loss.call.options.max_array_bytes
        zeros = {path: jnp.zeros_like(in_memory_of(x), storage_dtype(self.dtype, x)) for path, x in dense.items()}
        totals = {path: own_zeros(x, jnp.zeros(())) for path, x in zeros.items() if is_cut or self.always_sums}
        is_refused = jnp.isnan(plan.weight) & (not plan.is_lone_scalar)
        return Sums(totals, dict.fromkeys(dense, jnp.where(is_refused, plan.weight, 1)))

    def finish(self, plan: Plan, totals: Mapping[Path, Gradient]) -> dict[Path, Gradient]:
        totals = {path: x if is_sparse(x) else self._stored(x) for path, x in totals.items()}
        return sum_over_devices(totals, plan.axes) if plan.axes else totals

    def _stored(self, x: PyTree) -> Array:
        return x.astype(storage_dtype(self.dtype, x))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WindowSum:
    """The open sums of a window, with weight·gradient added. Other parameters get this device's share of the mean."""

    keeps_devices_apart: ClassVar[bool] = True
    sums: Arrays
    seed: Array  # It differs from call to call.
    others: BatchMean

    @classmethod
    def of(cls, call: GradCall, sums: Arrays, seed: Array, others: BatchMean) -> "WindowSum":
        """Take those of a window's sums that have the type of a dense gradient. Under ZeRO-1, some may not."""
        params, axes = arrays_of(call.model), call.options.axes
        leaves, tables = flatten_named(params)[0], find_tables(call.options.sparse, params)

        def fits(param: PyTree, total: Array) -> bool:
            own = jnp.shape(total)[bool(axes) :], typed_spec(total)[bool(axes) :]
            return not is_absent(param) and is_inexact(param) and own == (jnp.shape(param), typed_spec(param))

        fitting = {path: x for path, x in sums.items() if path not in tables and fits(leaves.get(path), x)}
        return cls(fitting, seed, others)

    def start(self, plan: Plan) -> Sums:
        fresh, dense = self.others.start(plan), plan.loss.dense
        own = {path: vary(x[0] if plan.axes else x, varying_axes(dense[path])) for path, x in self.sums.items()}
        return Sums(
            fresh.totals | own,
            fresh.factors | dict.fromkeys(own, jnp.where(plan.weight > 0, plan.weight, 0)),
            self.seed.ravel()[0],
        )

    def finish(self, plan: Plan, totals: Mapping[Path, Gradient]) -> dict[Path, Gradient]:
        def with_device_axis(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x[None], tree) if plan.axes else tree

        others = {path: x for path, x in totals.items() if path not in self.sums}
        sums = with_device_axis({path: totals[path] for path in self.sums})
        # Inside the user's own `shard_map`, the sums have an axis over devices and a gradient has none.
        return sums | (with_device_axis(others) if plan.loss.call.shares_out_batch else others)
