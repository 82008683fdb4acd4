"""A table as the loss reads it: whole, or with its rows spread over the devices along `axis_name`."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from accumax._base.axes import Axes, as_axes, device_count
from accumax._base.rows import take_rows, where_rows
from accumax._base.sharding import typed_spec
from accumax._base.trees import Path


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


def sharded_tables(tables: Mapping[Path, Array], axes: Axes) -> dict[Path, Array]:
    """Return the tables to cut along `axes`. Automatic axes hide a sharding, so there it is all that divide."""
    mesh = jax.sharding.get_abstract_mesh()
    explicit = set(axes) & set(mesh.explicit_axes)

    def may_be_sharded(x: Array) -> bool:
        return explicit <= set(as_axes(typed_spec(x)[0])) and len(x) % device_count(mesh, axes) == 0

    return {path: x for path, x in tables.items() if may_be_sharded(x)}
