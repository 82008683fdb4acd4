"""Updating many rows a tile at a time, which on a CPU keeps them in the cache and skips the padding.

Done at once, the gathered state and the update each take a buffer as large as the gradient, and most of the time goes
into getting fresh memory for them. An accelerator is better off with the one large kernel, and gets no loop.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import Scan, equations, kind
from accumax._jaxpr.flow import Facts, Flow
from accumax._jaxpr.interpreter import Program, trace
from accumax._jaxpr.run_if import run_if
from accumax._sparse.row_sparse import RowSparse, is_row
from accumax._sparse.tables import keeps_rows
from accumax._util.leading_axis import put_rows, take_rows, where_rows
from accumax._util.sharding import mesh_of, same_type
from accumax._util.trees import PyTree
from accumax._util.xla import behind_barrier

RowUpdate: TypeAlias = Callable[[Array, Array | None, list[Array]], tuple[Array, list[Array]]]
"""From the gradient, the parameters and the state of some rows, to their update and their new state."""

TILE_BYTES = 2**19
MIN_TILES = 8


def gather(x: PyTree, rows: RowSparse) -> PyTree:
    """Return the rows of `x` that a gradient touches, and zeros for its padding."""
    if x is None:
        return None
    found = where_rows(is_row(rows), take_rows(x, rows.ids)[:, None])  # For the middle axis, see `_sum_duplicates`.
    # Without the barrier, XLA's GPU back end gives the rows one more buffer than it needs.
    return behind_barrier(found)[:, 0]


def in_tiles_on_a_cpu(
    update: RowUpdate, grad: RowSparse, param: PyTree, state: list[Array], at_once: tuple[Array, list[Array]]
) -> tuple[Array, list[Array]]:
    """Return the update of the rows and the table's new state: `at_once`, or the same by tiles where that pays."""
    count = len(grad.values)
    size = max(TILE_BYTES * count // max(grad.values.nbytes, 1), 1)
    if grad.values.nbytes < MIN_TILES * TILE_BYTES or not all(mesh_of(x).empty for x in (grad.values, *state)):
        return at_once

    def inputs(tile: RowSparse, state: list[Array]) -> tuple[Array, Array | None, list[Array]]:
        return tile.values, gather(param, tile), [gather(x, tile) for x in state]

    sample = trace(lambda: inputs(RowSparse(grad.ids[:size], grad.values[:size], grad.num_rows), state)).types
    traced = trace(update, *sample)
    if _mixes_rows(traced.program, size) or not same_type(traced.types[0], sample[0]):
        return at_once

    def step(index: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        # The last tile overlaps the one before it, whose rows are then padding here.
        start = jnp.minimum(index * size, count - size)
        ids = lax.dynamic_slice_in_dim(grad.ids, start, size)
        ids = jnp.where(start + jnp.arange(size, dtype=start.dtype) >= index * size, ids, -1)

        # The tile is sliced out before the branch. Inside, XLA would fuse the slice into kernels that also overwrite
        # `values`, and would copy all of `values` to keep the old ones for them.
        old = lax.dynamic_slice_in_dim(carry[0], start, size)

        def update_tile(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            values, state = carry  # Each tile's update takes the place of its gradient.
            tile = RowSparse(ids, old, grad.num_rows)
            change, new = traced.closure_converted()(*inputs(tile, state))
            values = lax.dynamic_update_slice_in_dim(values, where_rows(is_row(tile), change, old), start, 0)
            return values, [put_rows(x, ids, rows) for x, rows in zip(state, new, strict=True)]

        return run_if(jnp.any((ids >= 0) & (ids < grad.num_rows)), update_tile, carry)

    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(0, -(-count // size), step, (grad.values, state)), default=lambda: at_once
    )


def _mixes_rows(program: Program, count: int) -> bool:
    """Return whether a row of any result may depend on another row of the inputs, or on which tile it is in."""

    def transfer(eqn: JaxprEqn, facts: Facts) -> Facts:
        # Every tile would get the same random numbers.
        is_mixed = not keeps_rows(eqn, count) if facts else kind(eqn).startswith("random")
        return facts | {"mixed"} if is_mixed else facts

    flow = Flow(program, [frozenset(["rows"])] * len(program.inputs), transfer)
    return any("mixed" in facts for facts in flow.outputs) or any(map(Scan.of, equations(program)))
