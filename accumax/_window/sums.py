"""Which accumulator keeps each parameter's part of an open window, and where in the state it lies."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from accumax._sparse.gradients import Gradient, Gradients, Leaf, as_term
from accumax._sparse.row_buffers import Capacity, RowBuffer, RowBufferState, RowSum, RowSumState, table_key
from accumax._sparse.row_sparse import is_sparse
from accumax._util.dtypes import is_inexact, is_narrow, storage_dtype
from accumax._util.replicas import Replicas
from accumax._util.sharding import device_count, match_type
from accumax._util.sums import Sum, average, weighted
from accumax._util.trees import Path, PyTree, describe, flatten_named, is_absent
from accumax._util.xla import zero_if
from accumax._window.state import AccumulateState


class Accumulator(Protocol):
    """A weighted sum of gradients. It is a pytree, so that it can pass through the gate."""

    def add(self, leaf: Leaf, scale: Array, seed: Array) -> Self:
        """Return the sum with scale·grad added. `seed` is for rounding one of half precision."""
        ...

    def overflows(self) -> Array | bool:
        """Return whether the last gradient did not fit, so that the window must close now."""
        ...

    def divided(self, divisor: Array) -> Self:
        """Return the sum over `divisor`. On a call that closes no window that is 1, and must cost next to nothing."""
        ...

    def gradient(self) -> Gradient:
        """Return the sum as a gradient."""
        ...

    def closed(self, pooled: Gradient | None = None) -> Self:
        """Return what is left when the window has closed. With `axis_name`, `pooled` is the sum of all devices."""
        ...

    def stored(self, closes: Array) -> PyTree:
        """Return what the next state keeps of it."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseSum:
    """A sum of the shape of its parameter."""

    total: Array
    # Whether `total` is left over from the last window. When a window closes, XLA may write the update into the sum's
    # buffer, and zeros could go there only after the update has been read. So the first addition of the next clears it.
    is_stale: Array
    replicas: Replicas = dataclasses.field(metadata={"static": True})
    divisor: Array | None = None  # Of a half-precision sum, whose mean would not fit in its buffer.

    def add(self, leaf: Leaf, scale: Array, seed: Array) -> Self:
        def add_to(total: Array, grad: PyTree) -> Array:
            leaf._replace(grad=grad).check_shapes(total)
            return Sum(zero_if(self.is_stale, total), scale, seed).plus(as_term(grad), leaf.path)

        return self.holding(self.replicas.each(add_to, self.total, leaf.grad))

    def holding(self, total: Array) -> Self:
        return dataclasses.replace(self, total=total, is_stale=jnp.asarray(False))

    def overflows(self) -> bool:
        return False

    def divided(self, divisor: Array) -> Self:
        if is_narrow(self.total):
            return dataclasses.replace(self, divisor=divisor)
        return self.holding(average(self.total, divisor))

    def gradient(self) -> Array:
        if self.divisor is None:
            return self.total
        # On a CPU, XLA would store a float32 quotient for each element. It fuses a product into the optimizer.
        return weighted(self.total, average(jnp.ones(()), self.divisor))

    def closed(self, pooled: Gradient | None = None) -> Self:
        if not isinstance(pooled, Array):
            return self
        # A closed window's sum is never read. Were it handed on unchanged, XLA would keep it, and would give the
        # all-reduce a second buffer. With the pooled sum in its place, the all-reduce overwrites it.
        return dataclasses.replace(self, total=match_type(jnp.broadcast_to(pooled, self.total.shape), self.total))

    def stored(self, closes: Array) -> Array:
        return self.total


@dataclasses.dataclass(frozen=True, eq=False)
class Storage:
    """Makes, opens and stores the fields `grad_sum` and `rows` of a state."""

    replicas: Replicas
    dtype: DTypeLike | None
    capacity: Capacity

    def empty(self, params: PyTree) -> tuple[PyTree, PyTree]:
        if not jax.tree.leaves(params):
            # `optax.tree_map_params` calls init on a tree with no leaves, and needs a prefix of the real state back.
            return params, jnp.zeros((), jnp.int32) if self.capacity.has_tables else {}
        mesh, (leaves, treedef) = self.replicas.mesh_for(params), flatten_named(params)
        sums, rows = {path: x if is_absent(x) else optax.MaskedNode() for path, x in leaves.items()}, {}
        tables = self.capacity.of_tables(params, device_count(mesh, self.replicas.axes))
        for path, param in leaves.items():
            if path in tables:
                if table_key(path) in rows:
                    raise ValueError(f"Two tables are both called {table_key(path)}. Rename one.")
                is_small = jnp.shape(param)[0] < tables[path]
                size = jnp.shape(param)[0] if is_small else tables[path]
                ids = self.replicas.full(mesh, (None,), (size,), -1, jnp.int32)
                values = self.replicas.zeros_like(mesh, path, param, storage_dtype(self.dtype, param), size)
                used = jnp.zeros((), jnp.int32)
                rows[table_key(path)] = RowSumState(ids, values) if is_small else RowBufferState(ids, values, used)
            elif not is_absent(param) and is_inexact(param):
                sums[path] = self.replicas.zeros_like(mesh, path, param, storage_dtype(self.dtype, param))
        return treedef.unflatten(sums.values()), rows

    def open(self, state: AccumulateState, grads: Gradients) -> dict[Path, Accumulator]:
        """Return the accumulator of each leaf that has a gradient."""
        self.replicas.check_state(state.tally.weight_sum)
        self.capacity.check(state.rows, grads)
        found: dict[Path, Accumulator] = {}
        for leaf, total in zip(grads, grads.align(state.grad_sum, "the state").values(), strict=True):
            totals = jax.tree.leaves(total)
            rows = state.rows.get(table_key(leaf.path)) if isinstance(state.rows, Mapping) else None
            if not leaf.is_trained:
                if (totals or rows) and is_absent(leaf.grad) and self.capacity.every_k != 1:
                    raise ValueError(
                        f"{describe(leaf.path, 'grads')} is {leaf.grad}, so what other calls of the window gave it "
                        "could not be applied. Pass zeros. To freeze it, put optax.selective_transform around the "
                        "window, or give init a tree with None in its place."
                    )
            elif totals:
                found[leaf.path] = DenseSum(totals[0], jnp.asarray(state.mini_step) == 0, self.replicas)
            elif rows:
                is_sum = isinstance(rows, RowSumState)
                found[leaf.path] = RowSum(rows, self.replicas) if is_sum else RowBuffer(rows, self.replicas)
            # Without parameters, only the state shows that a dense leaf is an integer.
            elif leaf.param is not None or is_sparse(leaf.grad):
                raise ValueError(
                    f"The state holds no sum for {describe(leaf.path)}. Make it with init(params). If that is a Python "
                    "number in an Equinox model, which jax.jit turns into an array, use equinox.filter_jit."
                )
        return found

    def store(
        self, state: AccumulateState, grads: Gradients, accumulators: Mapping[Path, Accumulator], closes: Array
    ) -> tuple[PyTree, PyTree]:
        sums, rows = grads.align(state.grad_sum, "the state"), copy.copy(state.rows)
        for path, accumulator in accumulators.items():
            field, key = (sums, path) if jax.tree.leaves(sums[path]) else (rows, table_key(path))
            field[key] = jax.tree.map(match_type, accumulator.stored(closes), field[key])  # pyright: ignore
        return grads.tree(sums), rows
