"""Gradients of embedding lookups as rows, from a model that knows nothing of it.

The model is traced to a jaxpr, which is then run with a zero *offset* added to the result of each lookup. The tables
themselves are constants, so nothing table-sized is made, and the gradient of an offset is that of the rows looked up.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._base.abstract import zeros_of
from accumax._base.dtypes import wide
from accumax._base.sharding import on_current_mesh
from accumax._base.trees import Path, PyTree, describe
from accumax._base.xla import read_before_written
from accumax._containers.row_sparse import RowSparse, concatenate_rows
from accumax._jaxprs.interpreter import Program, bind, run, type_of
from accumax._jaxprs.nested import Call, Scan, Trip
from accumax._jaxprs.rows import clip_ids, row_ids, rows_last
from accumax._jaxprs.tables import Table
from accumax._jaxprs.tracing import trace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Site:
    """One lookup: its ids, and rows of shape `ids.shape + row_shape`. As an offset it has no ids."""

    ids: PyTree
    rows: PyTree
    path: Path = dataclasses.field(metadata={"static": True})


def _is_site(node: PyTree) -> bool:
    return isinstance(node, _Site)


def _plain(x: PyTree) -> PyTree:
    return x.cast(x.array) if isinstance(x, Table) else x


class WithOffsets(NamedTuple):
    """A function `fn(dense, tables)`, as a function of offsets in place of its tables."""

    fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]  # From `dense` and offsets to its result and its lookups.
    tables: dict[Path, Table]

    @classmethod
    def of(
        cls, fn: Callable[[PyTree, dict[Path, Array]], PyTree], dense: PyTree, tables: dict[Path, Table]
    ) -> "WithOffsets":
        if not tables:
            return cls(lambda dense, _: (fn(dense, {}), []), tables)
        traced = trace(fn, dense, {path: table.array for path, table in tables.items()})
        marked = jax.tree.leaves(tables, lambda x: isinstance(x, Table))

        def with_offsets(dense: PyTree, offsets: PyTree) -> tuple[PyTree, PyTree]:
            outputs, sites = _run(traced.program, [*jax.tree.leaves(dense), *marked], offsets)
            return traced.as_results([_plain(x) for x in outputs]), sites

        return cls(with_offsets, tables)

    def zeros(self, dense: PyTree) -> PyTree:
        """Return the offsets to differentiate at."""
        sites = trace(lambda dense: self.fn(dense, None)[1], dense).types if self.tables else []
        return jax.tree.map(lambda site: _Site(None, zeros_of(site.rows), site.path), sites, is_leaf=_is_site)

    def gradients(self, lookups: PyTree, offset_grads: PyTree) -> dict[Path, RowSparse]:
        parts: dict[Path, list[RowSparse]] = {path: [] for path in self.tables}
        for site, grad in zip(jax.tree.leaves(lookups, _is_site), jax.tree.leaves(offset_grads, _is_site), strict=True):
            parts[site.path].append(RowSparse(site.ids, grad.rows, len(self.tables[site.path].array)))
        return {path: concatenate_rows(rows or [_no_rows(self.tables[path].array)]) for path, rows in parts.items()}


def _no_rows(table: Array) -> RowSparse:
    return RowSparse([], jnp.zeros((0, *table.shape[1:]), table.dtype), len(table))


def _run(program: Program, args: Sequence[PyTree], offsets: PyTree) -> tuple[list[PyTree], list[PyTree]]:
    """Return the outputs of a program and its sites. `offsets` is None, or is structured like those."""
    rule = _Lookups(offsets)
    return run(program, args, rule), jax.tree.map(on_current_mesh, rule.sites)


class _Lookups:
    """The rule for equations that have a `Table` among their operands, and the sites that it has met."""

    def __init__(self, offsets: Sequence[PyTree] | None) -> None:
        self._offsets = offsets
        self.sites: list[PyTree] = []  # A call or a scan has one entry, which is the list of its own.

    def __call__(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if not any(isinstance(x, Table) for x in operands):
            return bind(eqn, operands)
        if call := Call.of(eqn):
            results, sites = call.run(lambda x: _run(call.body, x, self._next_offset()), operands)
            self.sites.append(sites)
            return results
        if scan := Scan.of(eqn):
            return self._scan(eqn, scan, operands)
        return _RULES.get(eqn.primitive.name, _Lookups.other_use)(self, eqn, operands)

    def _next_offset(self) -> PyTree:
        return None if self._offsets is None else self._offsets[len(self.sites)]

    def _scan(self, eqn: JaxprEqn, scan: Scan, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if tables := [operands[i] for i in scan.scanned if isinstance(operands[i], Table)]:
            _refuse(eqn, tables)

        def body(trip: Trip) -> Trip:
            outputs, sites = _run(scan.body, trip.values, trip.each)
            old, new = [trip.values[i] for i in scan.carried], outputs[: len(scan.carried)]
            stacks_a_table = any(isinstance(x, Table) for x in outputs[len(new) :])
            if stacks_a_table or jax.tree.structure(new) != jax.tree.structure(old):
                _refuse(eqn, [*outputs, *old])
            return Trip(outputs, each=sites)

        last = scan.run(body, Trip(operands, each=self._next_offset()))
        self.sites.append(last.each)
        return last.values

    def _add_offset(self, table: Table, ids: Array, found: Array, row_axes: Sequence[int]) -> list[Array]:
        """Add the offset to the rows `found`, whose elements lie along `row_axes`."""
        offset = self._next_offset()
        if found.size and offset is not None:
            ids, found = read_before_written(ids, found)
        moved = rows_last(found, row_axes)
        rows = moved.reshape(ids.shape + table.array.shape[1:]).astype(wide(found.dtype))
        self.sites.append(_Site(ids, rows, table.path))
        if offset is not None:
            moved = (rows + on_current_mesh(offset.rows)).reshape(moved.shape).astype(found.dtype)
            found = jnp.moveaxis(moved, range(found.ndim - len(row_axes), found.ndim), row_axes)
        return [table.cast(found)]

    def _look_up(self, table: Table, ids: Array) -> list[Array]:
        return self._add_offset(table, ids, table.rows(ids), range(1, table.array.ndim))

    def gather(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        (table, starts), numbers, sizes = operands, eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
        is_lookup = _reads_whole_rows(table, sizes) and sizes[0] == 1 and 0 in numbers.start_index_map
        if not is_lookup or numbers.operand_batching_dims:
            return self.other_use(eqn, operands)
        starts, column, num_rows = jnp.asarray(starts), numbers.start_index_map.index(0), len(table.array)
        if table.shard is not None and starts.size:
            # The same gather then reads the fetched rows, and so keeps its layout and its way with ids out of range.
            ids = starts[..., column]
            places = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
            if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
                places = jnp.where(ids == clip_ids(ids, num_rows), places, ids.size)
            places = jnp.where(jnp.arange(starts.shape[-1]) == column, places[..., None], starts.astype(jnp.int32))
            (found,) = bind(eqn, [table.rows(clip_ids(ids, num_rows).ravel()), places])
        else:
            (found,) = bind(eqn, [table.array, starts])
        return self._add_offset(
            table, row_ids(starts, column, eqn.params["mode"], num_rows), found, numbers.offset_dims
        )

    def dynamic_slice(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        (table, start, *_), sizes = operands, eqn.params["slice_sizes"]
        if not _reads_whole_rows(table, sizes):
            return self.other_use(eqn, operands)
        start = clip_ids(jnp.asarray(start), len(table.array) - sizes[0] + 1).astype(jnp.int32)
        return self._look_up(table, start + jnp.arange(sizes[0], dtype=jnp.int32))

    def slice(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if not _reads_whole_rows(operands[0], type_of(eqn.outvars[0]).shape):
            return self.other_use(eqn, operands)
        start, stop, step = ((eqn.params[name] or (1,))[0] for name in ("start_indices", "limit_indices", "strides"))
        return self._look_up(operands[0], jnp.arange(start, stop, step, dtype=jnp.int32))

    def other_use(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        """Any use of a table that has one row is a lookup of that row. `nn.Embed` broadcasts such a table."""
        if larger := [x for x in operands if isinstance(x, Table) and len(x.array) != 1]:
            _refuse(eqn, larger)
        first = jnp.zeros(1, jnp.int32)
        return bind(eqn, [self._look_up(x, first)[0] if isinstance(x, Table) else x for x in operands])

    def cast(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        (table,), dtype = operands, eqn.params["new_dtype"]
        if not jnp.issubdtype(dtype, jnp.inexact):
            _refuse(eqn, operands)
        return [dataclasses.replace(table, casts=(*table.casts, dtype))]

    def identity(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        results = bind(eqn, [x.array if isinstance(x, Table) else x for x in operands])
        pairs = zip(operands, results, strict=True)
        return [dataclasses.replace(x, array=y) if isinstance(x, Table) else y for x, y in pairs]

    def stop_gradient(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        return bind(eqn, [_plain(x) for x in operands])


def _reads_whole_rows(table: PyTree, shape: Sequence[int]) -> bool:
    return isinstance(table, Table) and tuple(shape[1:]) == table.array.shape[1:]


def _refuse(eqn: JaxprEqn, operands: Sequence[PyTree]) -> NoReturn:
    table = next(x for x in operands if isinstance(x, Table))
    raise TypeError(
        f"{describe(table.path)} is marked sparse, but {eqn.primitive.name} uses it other than by looking up whole "
        "rows (tied weights? some columns?). Leave it out of sparse=."
    )


_RULES = {
    "gather": _Lookups.gather,
    "dynamic_slice": _Lookups.dynamic_slice,
    "slice": _Lookups.slice,
    "convert_element_type": _Lookups.cast,
    "stop_gradient": _Lookups.stop_gradient,
    **dict.fromkeys(("copy", "name", "pvary", "reshard", "sharding_constraint", "device_put"), _Lookups.identity),
}
