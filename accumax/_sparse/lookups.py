"""Gradients of embedding lookups as rows, from a model that knows nothing of it.

The model is traced to a jaxpr, which is then run with a zero *offset* added to the result of each lookup. The tables
themselves are constants, so nothing table-sized is made, and the gradient of an offset is that of the rows looked up.
A function that treats each row of a table by itself waits for the lookup: `f(table)[ids]` is run as `f(table[ids])`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import Call, Scan, Trip, is_librarys
from accumax._jaxpr.interpreter import Program, bind, run, trace, type_of, users_line
from accumax._jaxpr.scatters import clip_ids, row_ids, rows_last, sets_rows
from accumax._sparse.row_sparse import RowSparse, concatenate_rows
from accumax._sparse.tables import AnyTable, Derived, Table, keeps_rows, refuse, rows_of, whole
from accumax._util.checks import warn
from accumax._util.dtypes import is_inexact, wide
from accumax._util.leading_axis import where_rows
from accumax._util.sharding import on_current_mesh, zeros_of
from accumax._util.trees import Path, PyTree, describe, find_nodes
from accumax._util.xla import read_before_written


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Site:
    """One lookup: its ids, and rows of shape `ids.shape + row_shape`. As an offset it has no ids."""

    ids: PyTree
    rows: PyTree
    path: Path = dataclasses.field(metadata={"static": True})
    is_slice: bool = dataclasses.field(metadata={"static": True})  # Its rows are a range, such as `table[1:]`.


def run_with_offsets(
    program: Program, args: Sequence[PyTree], offsets: PyTree, line: str = ""
) -> tuple[list[PyTree], list[PyTree]]:
    """Return the outputs of a program and its sites. `offsets` is None, or is structured like those."""
    rule = _Lookups(offsets, line)
    return run(program, args, rule), jax.tree.map(on_current_mesh, rule.sites)


class _Lookups:
    """The rule for equations that have a table among their operands, and the sites that it has met."""

    def __init__(self, offsets: Sequence[PyTree] | None, line: str) -> None:
        self._offsets = offsets
        self._line = line  # Of the user's call, if the program is a library's function.
        self.sites: list[PyTree] = []  # A call or a scan has one entry, which is the list of its own.

    def __call__(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if not (tables := [x for x in operands if isinstance(x, AnyTable)]):
            return bind(eqn, operands)
        if call := Call.of(eqn):
            return self._call(eqn, call, operands)
        if scan := Scan.of(eqn):
            return self._scan(eqn, scan, operands)
        if (rule := _RULES.get(eqn.primitive.name)) and (results := rule(self, eqn, operands)):
            return results
        if single := [id(x) for x in tables if len(x.array) == 1]:
            # Any use of a table of one row is a lookup of that row. `nn.Embed` broadcasts it.
            first = jnp.zeros(1, jnp.int32)
            return self(eqn, [self._fetch(x, first, first) if id(x) in single else x for x in operands])
        count = len(tables[0].array)
        has_its_rows = all(len(x.array) == count for x in tables)
        if has_its_rows and (
            keeps_rows(eqn, count) or (sets_rows(eqn) and len(tables) == 1 and tables[0] is operands[0])
        ):
            return Derived.results_of(eqn, operands)
        if any(is_inexact(x.array) for x in tables):
            self._refuse(eqn, tables)
        return bind(eqn, [whole(x) for x in operands])  # Such as a comparison, which has no gradient to lose.

    def _refuse(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> NoReturn:
        refuse(eqn, next(x for x in operands if isinstance(x, AnyTable)).path, self._line or users_line(eqn))

    def _next_offset(self) -> PyTree:
        return None if self._offsets is None else self._offsets[len(self.sites)]

    def _call(self, eqn: JaxprEqn, call: Call, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        line = self._line or (users_line(eqn) if is_librarys(eqn) else "")
        results, sites = call.run(lambda x: run_with_offsets(call.body, x, self._next_offset(), line), operands)
        self.sites.append(sites)
        return results

    def _scan(self, eqn: JaxprEqn, scan: Scan, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if tables := [operands[i] for i in scan.scanned if isinstance(operands[i], AnyTable)]:
            self._refuse(eqn, tables)

        def body(trip: Trip) -> Trip:
            outputs, sites = run_with_offsets(scan.body, trip.values, trip.each, self._line)
            old, new = [trip.values[i] for i in scan.carried], outputs[: len(scan.carried)]
            stacks_a_table = any(isinstance(x, AnyTable) for x in outputs[len(new) :])
            if stacks_a_table or jax.tree.structure(new) != jax.tree.structure(old):
                self._refuse(eqn, [*outputs, *old])
            return Trip(outputs, each=sites)

        last = scan.run(body, Trip(operands, each=self._next_offset()))
        self.sites.append(last.each)
        return last.values

    def _add_offset(self, table: Table, ids: Array, found: Array, row_axes: Sequence[int], is_slice: bool) -> Array:
        """Add the offset to the rows `found`, whose elements lie along `row_axes`."""
        offset = self._next_offset()
        moved = rows_last(found, row_axes)
        rows = moved.reshape(ids.shape + table.array.shape[1:])
        if found.size and offset is not None:
            ids, rows = read_before_written(ids, rows)
        rows = rows.astype(wide(found.dtype))
        self.sites.append(Site(ids, rows, table.path, is_slice))
        if offset is None:
            return found
        moved = (rows + on_current_mesh(offset.rows)).reshape(moved.shape).astype(found.dtype)
        return jnp.moveaxis(moved, range(found.ndim - len(row_axes), found.ndim), row_axes)

    def _fetch(self, table: AnyTable, read: Array, written: Array, is_slice: bool = False) -> Array:
        """Return the rows `read`, a vector of ids that are in range. Their gradient goes to the rows `written`."""

        def of_parameter(source: Table) -> Array:
            return self._add_offset(source, written, source.rows(read), range(1, source.array.ndim), is_slice)

        return rows_of(table, read, of_parameter)

    def gather(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree] | None:
        (table, starts), numbers, sizes = operands, eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
        if not isinstance(table, AnyTable) or isinstance(starts, AnyTable) or numbers.operand_batching_dims:
            return None
        if sizes[0] != 1 or 0 not in numbers.start_index_map:
            return None
        starts, column, num_rows = jnp.asarray(starts), numbers.start_index_map.index(0), len(table.array)
        mode, has_whole_rows = eqn.params["mode"], tuple(sizes[1:]) == table.array.shape[1:]
        if isinstance(table, Table) and has_whole_rows and (table.shard is None or not starts.size):
            (found,) = bind(eqn, [table.array, starts])
            ids = row_ids(starts, column, mode, num_rows)
            return [table.cast(self._add_offset(table, ids, found, numbers.offset_dims, is_slice=False))]
        if not starts.size:
            return bind(eqn, [lax.stop_gradient(whole(table)), starts])

        # The same gather then reads the fetched rows, and so keeps its layout, its columns and its fill value.
        ids = starts[..., column].ravel()
        read = clip_ids(ids, num_rows)
        counts = (ids == read) | (mode == lax.GatherScatterMode.CLIP)
        rows = self._fetch(table, read, jnp.where(counts, read.astype(jnp.int32), -1))
        places = jnp.arange(ids.size, dtype=jnp.int32)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            places = jnp.where(counts, places, ids.size)
        else:  # JAX reads the nearest row for an id out of range, and drops its gradient.
            rows = where_rows(counts, rows, lax.stop_gradient(rows))
        is_id = jnp.arange(starts.shape[-1]) == column
        return bind(eqn, [rows, jnp.where(is_id, places.reshape(*starts.shape[:-1], 1), starts.astype(jnp.int32))])

    def dynamic_slice(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree] | None:
        (table, start, *others), count = operands, eqn.params["slice_sizes"][0]
        if any(isinstance(x, AnyTable) for x in (start, *others)):
            return None
        start = clip_ids(jnp.asarray(start), len(table.array) - count + 1)
        ids = start.astype(jnp.int32) + jnp.arange(count, dtype=jnp.int32)
        return bind(eqn, [self._fetch(table, ids, ids, is_slice=True), jnp.zeros_like(start), *others])

    def slice(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree] | None:
        (table,), (starts, stops) = operands, (eqn.params[name] for name in ("start_indices", "limit_indices"))
        if type_of(eqn.outvars[0]).shape[0] == len(table.array):  # Some columns of every row.
            return None
        steps = eqn.params["strides"] or (1,) * len(starts)
        ids = jnp.arange(starts[0], stops[0], steps[0], dtype=jnp.int32)
        rows = self._fetch(table, ids, ids, is_slice=True)
        return [lax.slice(rows, (0, *starts[1:]), (len(ids), *stops[1:]), (1, *steps[1:]))]

    def cast(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree] | None:
        (table,), dtype = operands, eqn.params["new_dtype"]
        if not (isinstance(table, Table) and jnp.issubdtype(dtype, jnp.inexact)):
            return None
        return [dataclasses.replace(table, casts=(*table.casts, dtype))]

    def identity(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        results = bind(eqn, [x.array if isinstance(x, AnyTable) else x for x in operands])
        pairs = zip(operands, results, strict=True)
        return [dataclasses.replace(x, array=y) if isinstance(x, AnyTable) else y for x, y in pairs]

    def stop_gradient(self, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        return bind(eqn, [whole(x) for x in operands])


# A rule returns None for a form that it does not take.
_RULES: dict[str, Callable[[_Lookups, JaxprEqn, Sequence[PyTree]], Sequence[PyTree] | None]] = {
    "gather": _Lookups.gather,
    "dynamic_slice": _Lookups.dynamic_slice,
    "slice": _Lookups.slice,
    "convert_element_type": _Lookups.cast,
    "stop_gradient": _Lookups.stop_gradient,
    **dict.fromkeys(("copy", "name", "pvary", "reshard", "sharding_constraint", "device_put"), _Lookups.identity),
}


_LARGE = 2**16  # Elements, from which it matters that a table is read whole.


class WithOffsets(NamedTuple):
    """A function `fn(dense, tables)`, as a function of offsets in place of its tables."""

    fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]  # From `dense` and offsets to its result and its lookups.
    tables: dict[Path, Table]

    @classmethod
    def of(
        cls, fn: Callable[[PyTree, dict[Path, Array]], PyTree], dense: PyTree, tables: dict[Path, Table]
    ) -> "WithOffsets":
        """The first leaf of the result of `fn` is its losses, and the others are not differentiated."""
        if not tables:
            return cls(lambda dense, _: (fn(dense, {}), []), tables)
        traced = trace(fn, dense, {path: table.array for path, table in tables.items()})
        marked = jax.tree.leaves(tables, lambda x: isinstance(x, Table))

        def with_offsets(dense: PyTree, offsets: PyTree) -> tuple[PyTree, PyTree]:
            outputs, sites = run_with_offsets(traced.program, [*jax.tree.leaves(dense), *marked], offsets)
            if isinstance(outputs[0], AnyTable):
                raise TypeError(
                    f"{describe(outputs[0].path)} is marked sparse, but the losses are computed from all of its rows, "
                    "with no lookup. Leave it out of sparse=."
                )
            return traced.as_results([whole(x) for x in outputs]), sites

        return cls(with_offsets, tables)

    def zeros(self, dense: PyTree) -> PyTree:
        """Return the offsets to differentiate at."""
        sites = trace(lambda dense: self.fn(dense, None)[1], dense).types if self.tables else []
        return jax.tree.map(lambda x: dataclasses.replace(x, ids=None, rows=zeros_of(x.rows)), sites, is_leaf=_is_site)


def row_gradients(tables: Mapping[Path, Table], lookups: PyTree, offset_grads: PyTree) -> dict[Path, RowSparse]:
    pairs = list(zip(find_nodes(lookups, _is_site), find_nodes(offset_grads, _is_site), strict=True))

    def of_table(path: Path, table: Array) -> RowSparse:
        _warn_if_read_whole(path, table, [site for site, _ in pairs if site.path == path])
        parts = [RowSparse(site.ids, grad.rows, len(table)) for site, grad in pairs if site.path == path]
        return concatenate_rows(parts or [RowSparse([], jnp.zeros((0, *table.shape[1:]), table.dtype), len(table))])

    return {path: of_table(path, table.array) for path, table in tables.items()}


def _is_site(node: PyTree) -> bool:
    return isinstance(node, Site)


def _warn_if_read_whole(path: Path, table: Array, sites: list[Site]) -> None:
    """Such rows would be gathered, merged and scattered, which takes many times as long as a dense update."""
    sliced = sum(site.ids.size for site in sites if site.is_slice)
    if table.size // len(table) >= _LARGE:
        warn(
            f"{describe(path)} has shape {table.shape}, so a lookup takes a whole table as one row, which is slower "
            "than a dense gradient. Store it with a row for each id, as in table[level * rows + ids]."
        )
    elif table.size >= _LARGE and 2 * sliced > len(table):
        warn(
            f"Slices take {sliced:,} of the {len(table):,} rows of {describe(path)}, which is slower than a dense "
            "gradient. Leave it out of sparse=; or for a padding row, write table.at[0].set(0)[ids]."
        )
