"""The gradient sums of a window: a dense sum for most leaves, held rows for the tables that `sparse=` marks."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from accumax._accumulation.gate import clear
from accumax._accumulation.held_rows import (
    HeldRows,
    append_rows,
    check_rows_fit,
    table_key,
    weighted_rows,
)
from accumax._accumulation.slots import Slots
from accumax._accumulation.state import AccumulateState
from accumax._base.average import add_weighted
from accumax._base.checks import static_count
from accumax._base.dtypes import is_inexact, storage_dtype, widen
from accumax._base.trees import PyTree, describe, flatten_named, is_absent
from accumax._containers.gradients import Gradients, check_shapes, is_trained
from accumax._containers.per_tensor import Mask, find_tables
from accumax._containers.row_sparse import RowSparse, is_sparse

Sums = list[Array | list[RowSparse] | None]
"""For each leaf of the gradients: its dense sum, the parts that hold its rows, or None if it is not trained."""


def empty_sums(
    params: PyTree,
    slots: Slots,
    mesh: Mesh | AbstractMesh,
    dtype: DTypeLike | None,
    sparse: str | Mask | None,
    max_rows: int | None,
) -> tuple[PyTree, Any]:
    """Return `grad_sum` and `rows` of a new state."""
    if not jax.tree.leaves(params):
        # `optax.tree_map_params` calls init on a tree with no leaves, and needs a prefix of the real state back.
        return params, {} if sparse is None else jnp.zeros((), jnp.int32)
    tables = find_tables(sparse, params)
    paths, leaves, treedef = flatten_named(params)
    sums, rows = [], {}
    for path, param in zip(paths, leaves, strict=True):
        if is_absent(param):
            sums.append(param)
        elif path in tables:
            size = static_count("max_rows", max_rows)
            if table_key(path) in rows:
                raise ValueError(f"Two tables are both called {table_key(path)}. Rename one.")
            rows[table_key(path)] = HeldRows(
                row_ids=slots.full(mesh, (None,), (size,), -1, jnp.int32),
                row_values=slots.zeros_like(mesh, path, param, storage_dtype(dtype, param), rows=size),
                used=jnp.zeros((), jnp.int32),
            )
            sums.append(optax.MaskedNode())
        elif is_inexact(param):
            sums.append(slots.zeros_like(mesh, path, param, storage_dtype(dtype, param)))
        else:
            sums.append(optax.MaskedNode())
    return treedef.unflatten(sums), rows


def add_gradients(
    state: AccumulateState, grads: Gradients, scale: Array, slots: Slots, every_k: float | None
) -> tuple[Sums, dict[str, HeldRows], Array]:
    """Add scale·grads. Return the sums, the tables' buffers, and whether one of those overflowed."""
    sums: Sums = []
    rows, overflows = state.rows, jnp.asarray(False)
    for (path, grad, param), slot in zip(grads, _open_sums(state, grads), strict=True):
        if not is_trained(grad, param):
            sums.append(None)
        elif not is_absent(slot):
            total = slots.read(slot)
            check_shapes(path, grad, total, param)
            sums.append(
                weighted_rows(grad, scale) + widen(total) if is_sparse(grad) else add_weighted(total, grad, scale)
            )
        elif (key := table_key(path)) in rows:
            check_rows_fit(path, grad, rows[key], slots, every_k)
            held, parts, overflow = append_rows(rows[key], weighted_rows(grad, scale), slots)
            rows, overflows = rows | {key: held}, overflows | overflow
            sums.append(parts)
        elif param is None and not is_sparse(grad):
            sums.append(None)  # An integer parameter, which only the state shows.
        else:
            raise ValueError(f"The state holds no sum for {describe(path)}. Make it with init(params).")
    return sums, rows, overflows


def store_sums(state: AccumulateState, grads: Gradients, sums: Sums, slots: Slots) -> PyTree:
    """Return `grad_sum` of the next state."""
    stored = zip(sums, _open_sums(state, grads), strict=True)
    return grads.unflatten([slots.write(x, slot) if isinstance(x, jax.Array) else slot for x, slot in stored])


def _open_sums(state: AccumulateState, grads: Gradients) -> list[Any]:
    # A sum is cleared when the next window opens, not when its own closes: its buffer then holds the update, and
    # overwriting that costs a pass, and a copy unless XLA happens to run `apply_updates` first.
    return grads.align(clear(state.grad_sum, state.mini_step == 0), "the state")
