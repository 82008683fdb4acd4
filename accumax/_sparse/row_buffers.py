"""The accumulators that keep the rows of sparse gradients until their window closes."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._sparse.gradients import Gradient, Leaf, add_gradient, weighted_rows
from accumax._sparse.row_sparse import RowSparse, distinct_rows, is_sparse, map_values, merged_sum
from accumax._util.averages import average
from accumax._util.checks import check_count, check_state_fits, static_count
from accumax._util.leading_axis import put_rows
from accumax._util.per_tensor import Mask, find_tables
from accumax._util.replicas import Replicas
from accumax._util.trees import Path, PyTree, describe, describe_all, flatten_named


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


MaxRows: TypeAlias = ArrayLike | Mapping[str, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Capacity:
    """The options `sparse`, `max_rows` and `grads_like` of `accumulate`."""

    sparse: str | Mask | None
    max_rows: MaxRows | None
    grads_like: PyTree
    every_k: float | None

    def __post_init__(self) -> None:
        if self.grads_like is not None:
            self._check_grads_like()
        elif isinstance(self.max_rows, Mapping):
            for pattern, rows in self.max_rows.items():
                check_count(f"max_rows[{pattern!r}]", rows)
        elif (self.sparse is None) != (self.max_rows is None):
            raise ValueError(
                f"sparse={self.sparse!r} and max_rows={self.max_rows} go together. Give both, with max_rows the ids "
                "of a whole window; or give grads_like in place of both."
            )
        elif self.max_rows is not None:
            check_count("max_rows", self.max_rows)

    def _check_grads_like(self) -> None:
        if self.sparse is not None or self.max_rows is not None:
            raise ValueError(
                f"grads_like says what sparse={self.sparse!r} and max_rows={self.max_rows} would. Leave those out."
            )
        if self.every_k is None:
            raise ValueError(
                "grads_like sizes a window of fixed length, but every_k is scheduled, traced or None. Give "
                "max_rows={pattern: rows} instead."
            )

    @property
    def has_tables(self) -> bool:
        return self.max_rows is not None or self.grads_like is not None

    @property
    def is_per_table(self) -> bool:
        """With one `max_rows` for all, every table has a buffer of that size: checkpoints depend on it."""
        return self.grads_like is not None or isinstance(self.max_rows, Mapping)

    def of_tables(self, params: PyTree, devices: int) -> dict[Path, int]:
        """Return the ids that each table has room for, on each of `devices` that share a batch."""
        if self.grads_like is not None:
            grads, leaves = flatten_named(self.grads_like, RowSparse)[0], flatten_named(params)[0]
            if unknown := [
                path for path in grads.keys() ^ leaves.keys() if is_sparse(grads.get(path)) or path in leaves
            ]:
                raise ValueError(
                    f"grads_like and the parameters differ at {describe_all(unknown)}. Pass "
                    "jax.eval_shape(grad_fn, params, batch)[0]."
                )
            ids = {path: -(-len(x.values) // devices) for path, x in grads.items() if is_sparse(x)}
            return {path: max(int(self.every_k or 1) * count, 1) for path, count in ids.items()}
        if not isinstance(self.max_rows, Mapping):
            rows = None if self.max_rows is None else static_count("max_rows", self.max_rows)
            return {path: rows for path in find_tables(self.sparse, params) if rows}
        found: dict[Path, int] = {}
        for pattern, rows in self.max_rows.items():
            matches = find_tables(pattern, params, "max_rows: pattern")
            found = dict.fromkeys(matches, static_count("max_rows", rows)) | found  # The first pattern wins.
        tables = list(found) if self.sparse is None else find_tables(self.sparse, params)
        for path in set(tables) - set(found):
            raise ValueError(
                f"max_rows={self.max_rows} has no size for {describe(path)}. Add a pattern that matches it."
            )
        return {path: found[path] for path in tables}
