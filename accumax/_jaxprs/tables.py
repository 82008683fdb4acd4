"""A table as the loss reads it: whole, with its rows spread over devices, or through a function of each row."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from accumax._base.axes import Axes, as_axes, device_count
from accumax._base.rows import take_rows, where_rows
from accumax._base.sharding import typed_spec
from accumax._base.trees import Path, PyTree
from accumax._jaxprs.interpreter import bind
from accumax._jaxprs.rows import sets_rows, with_rows_set
from accumax._jaxprs.rowwise import bind_on_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A table on its way to a lookup. Casts wait until after it, where they cost only the rows."""

    # With a shard this is the all-gather of the shards. It gives the type, and is dead code unless the loss reads the
    # table other than by a lookup, which it may do under `stop_gradient`.
    array: Array
    path: Path = dataclasses.field(metadata={"static": True})
    shard: Array | None = None  # This device's rows.
    axes: Axes = dataclasses.field(default=(), metadata={"static": True})
    casts: tuple[DTypeLike, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of_shard(cls, shard: Array, path: Path, axes: Axes) -> "Table":
        return cls(lax.all_gather(shard, axes, tiled=True), path, shard, axes)

    def cast(self, x: Array) -> Array:
        return functools.reduce(lax.convert_element_type, self.casts, x)

    def rows(self, ids: Array) -> Array:
        """Return the rows of a vector of ids that are in range. Between devices, only ids and those rows move."""
        if self.shard is None:
            return take_rows(self.array, ids)
        own = lax.all_gather(ids.astype(jnp.int32), self.axes, tiled=True) - lax.axis_index(self.axes) * len(self.shard)
        found = where_rows((own >= 0) & (own < len(self.shard)), take_rows(self.shard, own))
        return lax.psum_scatter(found, self.axes, tiled=True)


@dataclasses.dataclass(frozen=True, eq=False)
class _Step:
    """One run of an equation. The calls of a jitted function share their equations, but not these."""

    eqn: JaxprEqn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Derived:
    """A function of tables that treats each row by itself, on its way to a lookup. It will be run on the rows found."""

    array: Array  # All its rows. As for a shard, this gives the type and is otherwise dead code.
    operands: tuple[PyTree, ...]
    step: _Step = dataclasses.field(metadata={"static": True})
    result: int = dataclasses.field(metadata={"static": True})  # Which of its results this is.

    @classmethod
    def results_of(cls, eqn: JaxprEqn, operands: Sequence[PyTree]) -> list["Derived"]:
        results, step = bind(eqn, [whole(x) for x in operands]), _Step(eqn)
        return [cls(x, tuple(operands), step, i) for i, x in enumerate(results)]

    @property
    def path(self) -> Path:
        return next(x.path for x in self.operands if isinstance(x, AnyTable))


AnyTable: TypeAlias = Table | Derived


def whole(x: PyTree) -> PyTree:
    """Return any operand as an array."""
    return x.cast(x.array) if isinstance(x, Table) else x.array if isinstance(x, Derived) else x


def rows_of(table: AnyTable, ids: Array, fetch: Callable[[Table], Array]) -> Array:
    """Return some rows, by a vector of ids that are in range. `fetch` is asked once for each parameter's."""
    found: dict[Hashable, PyTree] = {}

    def rows(x: PyTree) -> Array:
        if isinstance(x, Table):
            if x.path not in found:
                found[x.path] = fetch(x)
            return x.cast(found[x.path])
        if not isinstance(x, Derived):  # It may be a scalar, or the same for every row.
            return take_rows(x, ids) if jnp.shape(x)[:1] == (len(table.array),) else x
        if x.step not in found:
            eqn, (first, *others) = x.step.eqn, x.operands
            found[x.step] = (
                [with_rows_set(eqn, rows(first), ids, *others)]
                if sets_rows(eqn)
                else bind_on_rows(eqn, [rows(operand) for operand in x.operands], len(ids))
            )
        return found[x.step][x.result]

    return rows(table)


def sharded_tables(tables: Mapping[Path, Array], axes: Axes) -> dict[Path, Array]:
    """Return the tables to cut along `axes`. Automatic axes hide a sharding, so there it is all that divide."""
    mesh = jax.sharding.get_abstract_mesh()
    explicit = set(axes) & set(mesh.explicit_axes)

    def may_be_sharded(x: Array) -> bool:
        return explicit <= set(as_axes(typed_spec(x)[0])) and len(x) % device_count(mesh, axes) == 0

    return {path: x for path, x in tables.items() if may_be_sharded(x)}
