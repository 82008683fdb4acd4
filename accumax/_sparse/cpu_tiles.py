"""Merging and updating many rows in place, a tile at a time, which a CPU does faster than all at once.

Done at once, the merged rows, the gathered state and the update each take a buffer as large as the gradient, and most
of the time goes into the page faults of that fresh memory. In tiles, all three take the gradient's place. An
accelerator is better off with one large kernel, and gets no loop.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import Scan, equations, name_of
from accumax._jaxpr.flow import Facts, Flow
from accumax._jaxpr.interpreter import Program, trace
from accumax._jaxpr.run_if import run_if
from accumax._sparse.tables import keeps_rows
from accumax._util.grouping import group_by_hashing
from accumax._util.leading_axis import in_range, put_rows, take_rows, where_rows
from accumax._util.sharding import mesh_of, same_type
from accumax._util.sums import Rows
from accumax._util.trees import PyTree
from accumax._util.xla import behind_barrier

RowUpdate: TypeAlias = Callable[[Array, Array | None, list[Array]], tuple[Array, list[Array]]]
"""From the gradient, the parameters and the state of some rows, to their update and their new state."""

State = TypeVar("State")

TILE_BYTES = 2**19
MIN_TILES = 8


def gather(x: PyTree, ids: Array, in_a_tile: bool = False) -> PyTree:
    """Return some rows of `x`, and zeros for an id that is padding."""
    if x is None:
        return None
    found = take_rows(x, ids)[:, None]  # For the middle axis, see `_sum_duplicates`.
    found = where_rows(in_range(ids, len(x)), _as_quotient(found) if in_a_tile else found)
    # Without the barrier, XLA's GPU back end gives the rows one more buffer than it needs.
    return behind_barrier(found)[:, 0]


def _as_quotient(x: Array) -> Array:
    """Return `x` divided by ones that XLA does not know to be ones.

    Its CPU back end stores a gather that has several readers, by a kernel that moves one element at a time. It stores a
    quotient too, but fuses the gather into that, and the kernel then moves whole vectors, several times as fast.
    """
    return x / jnp.where(jnp.isnan(x), x, 1) if jnp.issubdtype(x.dtype, jnp.floating) else x


def tile_size(values: Array, *others: Array) -> int | None:
    """Return the rows of a tile, or None where tiles would not pay, or would cut a sharded array."""
    pays = values.nbytes >= MIN_TILES * TILE_BYTES and all(mesh_of(x).empty for x in (values, *others))
    return max(TILE_BYTES * len(values) // values.nbytes, 1) if pays else None


def merge_in_tiles(ids: Array, values: Array, num_rows: int, size: int) -> tuple[Array, Array]:
    """Return each id once and then `num_rows`, and the sums of their values.

    The ids come out in the order of their first occurrence, so no value is added to a row after its own. A tile can
    therefore be taken out, and added back into the same array.
    """
    is_real = in_range(ids, num_rows)
    ids, places = group_by_hashing(jnp.where(is_real, ids, num_rows), num_rows)

    def add_back(sums: Array, _: None, tile: _Tile) -> tuple[Array, None]:
        emptied = tile.written(sums, jnp.zeros_like(tile.values))
        return put_rows(emptied, tile.ids_among(places), tile.values, add=True), None

    return ids, _for_each_tile(add_back, where_rows(is_real, values), None, is_real, size)[0]


def update_in_tiles_on_a_cpu(
    update: RowUpdate, grad: Rows, num_rows: int, param: PyTree, state: list[Array], at_once: tuple[Array, list[Array]]
) -> tuple[Array, list[Array]]:
    """Return the update of the rows and the table's new state: `at_once`, or the same by tiles where that pays."""
    if (size := tile_size(grad.values, *state)) is None:
        return at_once

    def inputs(ids: Array, values: Array, state: list[Array]) -> tuple[Array, Array | None, list[Array]]:
        return values, gather(param, ids, in_a_tile=True), [gather(x, ids, in_a_tile=True) for x in state]

    sample = trace(lambda: inputs(grad.ids[:size], grad.values[:size], state)).types
    traced = trace(update, *sample)
    if _mixes_rows(traced.program, size) or not same_type(traced.types[0], sample[0]):
        return at_once

    def update_tile(values: Array, state: list[Array], tile: _Tile) -> tuple[Array, list[Array]]:
        ids = tile.ids_among(grad.ids)
        change, new = traced.closure_converted()(*inputs(ids, tile.values, state))
        values = tile.written(values, where_rows(in_range(ids, num_rows), change))
        return values, [put_rows(x, ids, rows) for x, rows in zip(state, new, strict=True)]

    is_real = in_range(grad.ids, num_rows)
    return lax.platform_dependent(
        cpu=lambda: _for_each_tile(update_tile, grad.values, state, is_real, size), default=lambda: at_once
    )


class _Tile(NamedTuple):
    start: Array
    values: Array
    is_new: Array  # The last tile overlaps the one before it, whose rows it must leave alone.

    def ids_among(self, ids: Array) -> Array:
        return jnp.where(self.is_new, lax.dynamic_slice_in_dim(ids, self.start, len(self.values)), -1)

    def written(self, whole: Array, values: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, where_rows(self.is_new, values, self.values), self.start, 0)


def _for_each_tile(
    rewrite: Callable[[Array, State, _Tile], tuple[Array, State]],
    values: Array,
    state: State,
    is_real: Array,
    size: int,
) -> tuple[Array, State]:
    """Run `values, state = rewrite(values, state, tile)` for each tile, up to the last that has a real row."""
    count = len(values)
    end = jnp.where(is_real, jnp.arange(count) + 1, 0).max()

    def step(index: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
        start = jnp.minimum(index * size, count - size)
        is_new = start + jnp.arange(size, dtype=start.dtype) >= index * size
        # The tile is sliced out before the branch, and so is stored. XLA would otherwise fuse the slice into kernels
        # that also overwrite `values`, and would copy all of `values` to keep the old ones for them.
        tile = _Tile(start, lax.dynamic_slice_in_dim(carry[0], start, size), is_new)
        return run_if(index * size < end, lambda x: rewrite(*x, tile), carry)

    return lax.fori_loop(0, -(-count // size), step, (values, state))


def _mixes_rows(program: Program, count: int) -> bool:
    """Return whether a row of any result may depend on another row of the inputs, or on which tile it is in."""

    def transfer(eqn: JaxprEqn, facts: Facts) -> Facts:
        # Every tile would get the same random numbers.
        is_mixed = not keeps_rows(eqn, count) if facts else name_of(eqn).startswith("random")
        return facts | {"mixed"} if is_mixed else facts

    flow = Flow(program, [frozenset(["rows"])] * len(program.inputs), transfer)
    return any("mixed" in facts for facts in flow.outputs) or any(map(Scan.of, equations(program)))
