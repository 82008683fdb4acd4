"""The accumulators that keep the rows of sparse gradients until their window closes."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from accumax._accumulation.replicas import Replicas
from accumax._base.average import average
from accumax._base.checks import check_state_fits
from accumax._base.rows import put_rows
from accumax._base.trees import Path, describe
from accumax._containers.gradients import Gradient, Leaf
from accumax._containers.row_sparse import RowSparse, distinct_rows, is_sparse, map_values, merged_sum
from accumax._containers.sums import add_gradient, weighted_rows


class RowBufferState(NamedTuple):
    """The weighted rows of one table, in the order they came."""

    row_ids: Array  # -1 in a free place, whose values mean nothing.
    row_values: Array
    used: Array


class RowSumState(NamedTuple):
    """The weighted sum of each row of one table, for a table that has fewer rows than its window has ids."""

    row_ids: Array  # A row's own number if it was looked up, else -1.
    row_values: Array


def table_key(path: Path) -> str:
    """Return the key of a table in `AccumulateState.rows`."""
    return ".".join(("params", *path))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowBuffer:
    """A sum of rows, kept as a list of them."""

    state: RowBufferState
    replicas: Replicas = dataclasses.field(metadata={"static": True})
    spilled: RowSparse | None = None  # The rows of this call that did not fit.
    divisor: Array | float = 1.0

    def add(self, leaf: Leaf, scale: Array, seed: Array) -> Self:
        def append(buffer: tuple[Array, Array], grad: RowSparse) -> tuple[Array, Array, RowSparse]:
            (ids, values), grad = buffer, _checked_rows(leaf._replace(grad=grad), buffer[1], scale)
            places = self.state.used + jnp.arange(grad.ids.size, dtype=jnp.int32)
            spilled = RowSparse(jnp.where(places >= ids.size, grad.ids, -1), grad.values, grad.num_rows)
            return put_rows(ids, places, grad.ids), put_rows(values, places, grad.values), spilled

        ids, values, spilled = self.replicas.each(append, self.state[:2], leaf.grad)
        used = self.state.used + spilled.ids.shape[-1]
        return dataclasses.replace(self, state=RowBufferState(ids, values, used), spilled=spilled)

    def overflows(self) -> Array:
        return self.state.used > self.state.row_ids.shape[-1]

    def divided(self, divisor: Array) -> Self:
        return dataclasses.replace(self, divisor=divisor)  # Divided later, only if the window closes.

    def gradient(self) -> RowSparse:
        def join(stored: tuple[Array, Array, RowSparse]) -> RowSparse:
            ids, values, spilled = stored
            rows = merged_sum([RowSparse(ids, values, spilled.num_rows), spilled])
            return map_values(lambda x: average(x, self.divisor), rows)

        return self.replicas.each(join, (*self.state[:2], self.spilled))

    def closed(self, pooled: Gradient | None = None) -> Self:
        return dataclasses.replace(self, state=self.state._replace(row_ids=jnp.full_like(self.state.row_ids, -1)))

    def stored(self, closes: Array) -> RowBufferState:
        ids, values = map(self.replicas.with_whole_rows, self.state[:2])
        return RowBufferState(ids, values, jnp.where(closes, 0, self.state.used))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowSum:
    """A sum of rows with a place for each row of the table. Unlike a dense sum, it knows which were looked up."""

    state: RowSumState
    replicas: Replicas = dataclasses.field(metadata={"static": True})
    divisor: Array | float = 1.0

    def add(self, leaf: Leaf, scale: Array, seed: Array) -> Self:
        def add_to(state: RowSumState, grad: RowSparse) -> RowSumState:
            grad = _checked_rows(leaf._replace(grad=grad), state.row_values, scale)
            check_state_fits(describe(leaf.path), state.row_values.shape, grad.shape)
            values = add_gradient(state.row_values, grad, jnp.ones(()), seed, leaf.path)
            return RowSumState(put_rows(state.row_ids, grad.ids, grad.ids), values)

        return dataclasses.replace(self, state=self.replicas.each(add_to, self.state, leaf.grad))

    def overflows(self) -> bool:
        return False

    def divided(self, divisor: Array) -> Self:
        return dataclasses.replace(self, divisor=divisor)

    def gradient(self) -> RowSparse:
        return self.replicas.each(lambda x: distinct_rows(x[0], average(x[1], self.divisor), len(x[0])), self.state)

    def closed(self, pooled: Gradient | None = None) -> Self:
        ids, values = self.state
        return dataclasses.replace(self, state=RowSumState(jnp.full_like(ids, -1), jnp.zeros_like(values)))

    def stored(self, closes: Array) -> RowSumState:
        return RowSumState(*map(self.replicas.with_whole_rows, self.state))


def _checked_rows(leaf: Leaf, stored: Array, scale: Array) -> RowSparse:
    if not is_sparse(leaf.grad):
        raise TypeError(
            f"{describe(leaf.path)} is marked by sparse=, but its gradient is dense. Give batch_grad the same "
            "sparse=, or leave it out here."
        )
    check_state_fits(f"a row of {describe(leaf.path)}", stored.shape[1:], leaf.shape[1:])
    return weighted_rows(leaf.grad, scale)
