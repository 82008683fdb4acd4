"""Holding the rows of sparse gradients until their window closes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accumax._accumulation.slots import Slots
from accumax._base.average import weighted
from accumax._base.checks import check_state_fits
from accumax._base.mesh import put_rows
from accumax._base.trees import Path, PyTree, describe
from accumax._containers.row_sparse import RowSparse, is_sparse


class HeldRows(NamedTuple):
    """The weighted rows of one table, in the order they came."""

    row_ids: Array  # -1 in a free slot, whose values mean nothing.
    row_values: Array
    used: Array


def table_key(path: Path) -> str:
    """Return the key of a table in `AccumulateState.rows`."""
    return ".".join(("params", *path))


def weighted_rows(grad: RowSparse, scale: Array) -> RowSparse:
    """Scale the rows. A batch that weighs nothing touches none."""
    return RowSparse(jnp.where(scale != 0, grad.ids, -1), weighted(grad.values, scale), grad.num_rows)


def check_rows_fit(path: Path, grad: RowSparse, held: HeldRows, slots: Slots, every_k: float | None) -> None:
    if not is_sparse(grad):
        raise TypeError(
            f"{describe(path)} is marked by sparse=, but its gradient is dense. Give batch_grad the same sparse=, or "
            "leave it out here."
        )
    max_rows, *row_shape = slots.read(held.row_values).shape
    check_state_fits(f"a row of {describe(path)}", row_shape, grad.shape[1:])
    ids = grad.values.shape[0]
    if every_k is not None and every_k * ids > max_rows:
        raise ValueError(
            f"max_rows={max_rows} is too small for {describe(path)}: every_k={every_k:.0f} calls of {ids} ids each. "
            f"Use max_rows={every_k * ids:.0f} or more."
        )


def append_rows(held: HeldRows, grad: RowSparse, slots: Slots) -> tuple[HeldRows, list[RowSparse], Array]:
    """Return the new buffer, all the rows of the window, and whether some did not fit and must be applied now."""
    positions = held.used + jnp.arange(grad.values.shape[0], dtype=jnp.int32)
    ids = put_rows(slots.read(held.row_ids), positions, grad.ids)
    values = put_rows(slots.read(held.row_values), positions, grad.values)
    used = held.used + positions.size
    spilled = RowSparse(jnp.where(positions >= ids.size, grad.ids, -1), grad.values, grad.num_rows)
    held = HeldRows(slots.write(ids, held.row_ids), slots.write(values, held.row_values), used)
    return held, [RowSparse(ids, values, grad.num_rows), spilled], used > ids.size


def release_rows(rows: PyTree, when: Array) -> PyTree:
    """Free every slot of every table if `when`."""

    def release(held: Any) -> Any:
        if not isinstance(held, HeldRows):
            return held
        return held._replace(row_ids=jnp.where(when, -1, held.row_ids), used=jnp.where(when, 0, held.used))

    return jax.tree.map(release, rows, is_leaf=lambda node: isinstance(node, HeldRows))
