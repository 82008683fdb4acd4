"""A loss of tables as a loss of offsets, and the gradient of those as rows. `lookups.py` has the rule that does it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accumax._base.abstract import zeros_of
from accumax._base.checks import warn
from accumax._base.trees import Path, PyTree, describe, find_nodes
from accumax._containers.row_sparse import RowSparse, concatenate_rows
from accumax._jaxprs.lookups import Site, run_with_offsets
from accumax._jaxprs.tables import AnyTable, Table, whole
from accumax._jaxprs.tracing import trace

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

    def gradients(self, lookups: PyTree, offset_grads: PyTree) -> dict[Path, RowSparse]:
        pairs = list(zip(find_nodes(lookups, _is_site), find_nodes(offset_grads, _is_site), strict=True))

        def of_table(path: Path, table: Array) -> RowSparse:
            _warn_if_read_whole(path, table, [site for site, _ in pairs if site.path == path])
            parts = [RowSparse(site.ids, grad.rows, len(table)) for site, grad in pairs if site.path == path]
            return concatenate_rows(parts or [RowSparse([], jnp.zeros((0, *table.shape[1:]), table.dtype), len(table))])

        return {path: of_table(path, table.array) for path, table in self.tables.items()}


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
