"""Gathers and scatters that move whole rows of a table."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.interpreter import type_of
from accumax._util.leading_axis import where_rows, whole_rows
from accumax._util.sums import Rows

_FEW = 16


def clip_ids(ids: Array, num_rows: int) -> Array:
    return jnp.clip(ids, 0, min(num_rows - 1, jnp.iinfo(ids.dtype).max))


def row_ids(starts: Array, column: int, mode: lax.GatherScatterMode, num_rows: int) -> Array:
    """Return the rows that a scatter, or the gradient of a gather, writes to. An id out of range writes nothing.

    The last axis of `starts` says where each slice begins, and its entry `column` is the row.
    """
    ids = starts[..., column]
    if mode == lax.GatherScatterMode.CLIP:
        return clip_ids(ids, num_rows)
    if starts.shape[-1] == 1:
        return ids
    # A whole row that does not begin at its first element is out of range too.
    begins_in_place = jnp.all((starts == 0) | (jnp.arange(starts.shape[-1]) == column), axis=-1)
    return jnp.where(begins_in_place, ids.astype(int), -1)


def rows_last(x: Array, row_axes: Sequence[int]) -> Array:
    return jnp.moveaxis(x, row_axes, range(x.ndim - len(row_axes), x.ndim))


def scatters_rows(eqn: JaxprEqn) -> bool:
    """Recognise the gradient of a lookup: a scatter-add, each of whose slices is one whole row."""
    return eqn.primitive.name == "scatter-add" and _writes_whole_rows(eqn)


def sets_rows(eqn: JaxprEqn) -> bool:
    """Recognise `table.at[ids].set(rows)` for a few ids, such as that of padding."""
    return eqn.primitive.name == "scatter" and _writes_whole_rows(eqn) and type_of(eqn.invars[1]).size <= _FEW


def with_rows_set(eqn: JaxprEqn, rows: Array, ids: Array, starts: Array, updates: Array) -> Array:
    """Return what an equation that `sets_rows` makes of these rows of its table."""
    written = scattered_rows(eqn, starts, updates)
    for i in range(len(written.values)):
        rows = where_rows(ids != written.ids[i], rows, written.values[i])
    return rows


def _writes_whole_rows(eqn: JaxprEqn) -> bool:
    numbers, table, updates = eqn.params["dimension_numbers"], type_of(eqn.invars[0]), type_of(eqn.invars[2])
    if numbers.operand_batching_dims or 0 not in numbers.scatter_dims_to_operand_dims or not table.size:
        return False
    sizes = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in numbers.inserted_window_dims else next(sizes) for axis in range(table.ndim))
    return window == (1, *table.shape[1:]) and not table.sharding.spec.unreduced


def scattered_rows(eqn: JaxprEqn, starts: Array, updates: Array) -> Rows:
    """Return the rows that an equation which scatters whole ones writes to its table."""
    numbers, (num_rows, *row_shape) = eqn.params["dimension_numbers"], type_of(eqn.invars[0]).shape
    ids = row_ids(jnp.asarray(starts), numbers.scatter_dims_to_operand_dims.index(0), eqn.params["mode"], num_rows)
    ids = jnp.where(ids == clip_ids(ids, num_rows), ids.astype(jnp.int32), -1)
    values = rows_last(jnp.asarray(updates), numbers.update_window_dims).reshape(*ids.shape, *row_shape)
    return Rows(whole_rows(ids, ids.ndim).ravel(), whole_rows(values, ids.ndim).reshape(ids.size, *row_shape))
