"""The accumulators that keep the rows of sparse gradients until their window closes."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from accumax._sparse.gradients import Gradient, Gradients, Leaf, as_term, weighted_rows
from accumax._sparse.row_sparse import RowSparse, distinct_rows, is_sparse, map_values, merged_sum
from accumax._util.checks import check_count, check_state_fits, is_traced, static_count
from accumax._util.leading_axis import put_rows
from accumax._util.per_tensor import find_tables
from accumax._util.replicas import Replicas
from accumax._util.sums import Sum, average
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
            values = Sum(state.row_values, seed=seed).plus(as_term(grad), leaf.path)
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
            f"{describe(leaf.path)} has a buffer of rows, but its gradient is dense. Give batch_grad a sparse= that "
            "matches it, or leave it out of max_rows."
        )
    check_state_fits(f"a row of {describe(leaf.path)}", stored.shape[1:], leaf.shape[1:])
    return weighted_rows(leaf.grad, scale)


@dataclasses.dataclass(frozen=True, eq=False)
class Capacity:
    """Which tables a window keeps as rows, and how many ids it has room for: `max_rows` and `grads_like`."""

    max_rows: Mapping[str, int] | None = None
    grads_like: PyTree = None
    every_k: float | None = None

    def __post_init__(self) -> None:
        if self.max_rows is not None:
            if not isinstance(self.max_rows, Mapping):
                raise TypeError(
                    f"max_rows={self.max_rows!r} does not say which tables it is for. Pass a dict from a pattern to "
                    f"the ids of a window, such as {{'embedding': {self.max_rows!r}}}, or give grads_like instead."
                )
            for pattern, rows in self.max_rows.items():
                check_count(f"max_rows[{pattern!r}]", rows)
        if self.grads_like is not None and self.max_rows is not None:
            raise ValueError(f"grads_like says what max_rows={self.max_rows} would. Leave that out.")
        if self.grads_like is not None and self.every_k is None:
            raise ValueError(
                "grads_like sizes a window of fixed length, but every_k is scheduled, traced or None. Give "
                "max_rows={pattern: rows} instead."
            )

    @property
    def has_tables(self) -> bool:
        return self.max_rows is not None or self.grads_like is not None

    def of_tables(self, params: PyTree, devices: int) -> dict[Path, int]:
        """Return the ids that each table has room for, on each of `devices` that share a batch."""
        if self.grads_like is None:
            found: dict[Path, int] = {}
            for pattern, rows in (self.max_rows or {}).items():
                matches = find_tables(pattern, params, "max_rows: pattern")
                found = dict.fromkeys(matches, static_count("max_rows", rows)) | found  # The first pattern wins.
            return found
        grads, leaves = flatten_named(self.grads_like, RowSparse)[0], flatten_named(params)[0]
        if unknown := [path for path in grads.keys() ^ leaves.keys() if is_sparse(grads.get(path)) or path in leaves]:
            raise ValueError(
                f"grads_like and the parameters differ at {describe_all(unknown)}. Pass "
                "jax.eval_shape(grad_fn, params, batch)[0]."
            )
        ids = {path: -(-len(x.values) // devices) for path, x in grads.items() if is_sparse(x)}
        return {path: max(int(self.every_k or 1) * count, 1) for path, count in ids.items()}

    def check(self, buffers: Mapping[str, RowBufferState | RowSumState], grads: Gradients) -> None:
        """Refuse buffers that were made for other options, or that a window of fixed length would overflow."""
        ids = {x.path: x.grad.ids.shape[-1] for x in grads if is_sparse(x.grad) and table_key(x.path) in buffers}
        lists = {path: x for path in ids if isinstance(x := buffers[table_key(path)], RowBufferState)}
        sizes = {path: x.row_ids.shape[-1] for path, x in lists.items()}
        # With `grads_like` the length is fixed, so a buffer of another size either is enough or is refused below.
        if sizes and self.max_rows and not any(map(is_traced, self.max_rows.values())):
            for path, wanted in self.of_tables(grads.shapes(), 1).items():
                if sizes.get(path, wanted) != wanted:
                    raise ValueError(
                        f"The state has room for {sizes[path]} ids of {describe(path)}, but max_rows says {wanted}. "
                        "To resume under another max_rows, use accumax.convert_state(state, tx.init(params))."
                    )
        k = self.every_k or 0
        for path in sorted(sizes, key=lambda path: -ids[path]):
            if k * ids[path] > sizes[path]:
                remedy = "" if self.grads_like is None else ", or make grads_like from the largest batch"
                raise ValueError(
                    f"max_rows gives {describe(path)} {sizes[path]} ids, too few for every_k={k:.0f} calls of "
                    f"{ids[path]} each. Use {k * ids[path]:.0f} or more{remedy}."
                )
