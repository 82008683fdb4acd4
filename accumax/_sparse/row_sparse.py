"""`RowSparse`: a few rows of a table."""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, Self, TypeGuard, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from accumax._sparse.cpu_tiles import merge_in_tiles, tile_size
from accumax._util.checks import static_count
from accumax._util.dtypes import is_inexact, wide, widen
from accumax._util.grouping import group_by_sorting, group_quickly
from accumax._util.leading_axis import in_range, put_rows, take_rows, whole_rows
from accumax._util.sharding import Axes, explicit_sharding, gather_all, typed_spec
from accumax._util.trees import PyTree

_MAX_ID = np.iinfo(np.int32).max


def _refuse(*_: object) -> NoReturn:
    raise TypeError("The ids of a RowSparse are not a random key.")


# Ids are kept in a key type, because JAX refuses arithmetic on keys. Its error quotes the tag.
_ID_DTYPE = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="row_ids",
    tag="RowSparse ids: use accumax.clip_by_global_norm, or wrap this transform in accumax.sparse_rows",
)


def _seal(ids: Array) -> Array:
    # Stored as id + 1, so that `zeros_like` of a RowSparse is all padding and touches no row.
    return jax.random.wrap_key_data((ids.astype(jnp.uint32) + 1)[..., None], impl=_ID_DTYPE)


def _int32_ids(ids: PyTree) -> Array:
    """Narrow ids to int32. Those that do not fit become padding instead of wrapping round to a real row."""
    xp = jnp if isinstance(ids, jax.Array) else np
    ids = xp.asarray(ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids has dtype {ids.dtype}. Pass integer row numbers.")
    if ids.size and np.iinfo(ids.dtype).max > _MAX_ID:
        ids = xp.where((ids >= 0) & (ids <= _MAX_ID), ids.astype(np.int32), -1)
    return jnp.asarray(ids, jnp.int32)


class _WithAdvice(type):
    def __repr__(cls) -> str:
        # JAX quotes this where a tree of labels or masks was made by mapping over the parts of a RowSparse.
        return "<class 'accumax.RowSparse': to treat tables apart, use accumax.partition_tables or sparse_rows>"


@jax.tree_util.register_pytree_with_keys_class
class RowSparse(metaclass=_WithAdvice):
    """A table that is zero except in some rows: the gradient or the update of an embedding.

    Values that share an id add up. A negative or too large id is padding and touches no row. `table + rows` adds the
    rows to a table and rounds once, which is all that `optax.apply_updates` needs. Two of them add and subtract, which
    joins their entries, and one scales by a number. A stock Optax transform that would do arithmetic on the ids raises
    instead; wrap it in `sparse_rows`.

    Args:
        ids: Row numbers, of any shape. They are flattened.
        values: One row for each id, of shape `ids.shape + row_shape`.
        num_rows: Rows in the whole table.

    Examples:
        >>> rows = RowSparse(jnp.array([1, 1, -1]), jnp.array([[3.0], [4.0], [9.0]]), num_rows=3)
        >>> rows.to_dense().ravel().tolist()
        [0.0, 7.0, 0.0]
    """

    __array_ufunc__ = None  # A NumPy table then defers to `__radd__`, as a JAX one does.

    values: Array
    """One row for each id."""
    num_rows: int
    """Rows in the whole table."""
    _sealed: Array
    # Whether it is known that no id occurs twice, which saves a second merge. Only `distinct_rows` makes such an
    # object. The pytree leaves the knowledge out, since whoever maps over the leaves may change the ids.
    _distinct: bool = False

    def __init__(
        self,
        ids: ArrayLike | Sequence[int],
        values: ArrayLike | Sequence[ArrayLike | Sequence[ArrayLike]],
        num_rows: int,
    ) -> None:
        ids, values = _int32_ids(ids), jnp.asarray(values)
        if values.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"values has shape {values.shape} and ids {ids.shape}. Pass one row of values for each id."
            )
        self.num_rows = static_count("num_rows", num_rows)
        if self.num_rows > _MAX_ID:
            raise ValueError(f"num_rows={num_rows} does not fit int32 ids. Split the table.")
        self._sealed = _seal(whole_rows(ids, ids.ndim).ravel())
        self.values = whole_rows(values, ids.ndim).reshape(ids.size, *values.shape[ids.ndim :])

    @property
    def ids(self) -> Array:
        """The row numbers, as a flat int32 array."""
        return (jax.random.key_data(self._sealed)[..., 0] - 1).astype(jnp.int32)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole table."""
        return (self.num_rows, *self.values.shape[1:])

    def coalesce(self) -> "RowSparse":
        """Sum the values that share an id, in float32 or wider.

        The result has as many entries: each id once and in order, then padding whose id is `num_rows` and whose
        values are 0.
        """
        return _sum_duplicates([self], group_by_sorting)

    def to_dense(self) -> Array:
        """Return the whole table, in float32 or wider."""
        return self + jnp.zeros(self.shape, wide(self.values.dtype))

    @overload
    def __add__(self, table: "RowSparse") -> "RowSparse": ...

    @overload
    def __add__(self, table: ArrayLike) -> Array: ...

    def __add__(self, table: "ArrayLike | RowSparse") -> "Array | RowSparse":
        if isinstance(table, RowSparse):
            if table.shape != self.shape:
                raise ValueError(f"A RowSparse of shape {self.shape} cannot be added to one of shape {table.shape}.")
            return concatenate_rows([self, table])
        if type(table) is int and table == 0:  # Python's `sum` starts from this.
            return self
        table = jnp.asarray(table)
        if table.shape != self.shape:
            raise ValueError(f"A RowSparse of shape {self.shape} cannot be added to an array of shape {table.shape}.")
        rows = merged(self)
        dtype = wide(table.dtype, rows.values.dtype)
        if table.dtype == dtype:
            return put_rows(table, rows.ids, rows.values, add=True)
        return put_rows(table, rows.ids, take_rows(table, rows.ids).astype(dtype) + rows.values.astype(dtype))

    __radd__ = __add__

    def __mul__(self, factor: ArrayLike) -> "RowSparse":
        return map_values(lambda x: x * _checked_factor(factor), self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "RowSparse":
        return map_values(lambda x: x / _checked_factor(divisor), self)

    def __neg__(self) -> "RowSparse":
        return self * -1

    def __sub__(self, other: "RowSparse") -> "RowSparse":
        return self + -other

    def __rsub__(self, table: ArrayLike) -> Array:
        return -self + table

    def __repr__(self) -> str:
        if not hasattr(self.values, "shape"):
            return f"RowSparse(values={self.values!r}, num_rows={self.num_rows})"
        return f"RowSparse(values={self.values.dtype}{list(self.values.shape)}, num_rows={self.num_rows})"

    def __reduce__(self) -> tuple[type, tuple[Array, Array, int]]:
        return RowSparse, (self.ids, self.values, self.num_rows)  # The key type of the ids cannot be pickled.

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Array]], int]:
        return [(GetAttrKey("_sealed"), self._sealed), (GetAttrKey("values"), self.values)], self.num_rows

    @classmethod
    def tree_unflatten(cls, num_rows: int, children: Sequence[PyTree]) -> Self:
        rows = object.__new__(cls)
        rows.num_rows, (rows._sealed, rows.values) = num_rows, children
        return rows


def _checked_factor(factor: ArrayLike) -> ArrayLike:
    if isinstance(factor, RowSparse) or jnp.shape(factor) != ():
        raise TypeError(
            f"A RowSparse can be scaled only by a number, not by shape {np.shape(factor)}. For other arithmetic, write "
            "an optimizer and wrap it in accumax.sparse_rows, or call to_dense()."
        )
    return factor


def is_sparse(node: object) -> TypeGuard[RowSparse]:
    return isinstance(node, RowSparse)


def is_row(rows: RowSparse) -> Array:
    """Return which entries are not padding."""
    return in_range(rows.ids, rows.num_rows)


def distinct_rows(ids: Array, values: Array, num_rows: int) -> RowSparse:
    """Make a `RowSparse` of ids among which the caller knows that no row occurs twice."""
    rows = RowSparse(ids, values, num_rows)
    rows._distinct = True
    return rows


def merged(rows: RowSparse) -> RowSparse:
    """Like `coalesce`, but the rows and the padding come in any order, which is quicker."""
    return rows if rows._distinct else merged_sum([rows])


def merged_sum(parts: Sequence[RowSparse]) -> RowSparse:
    """Return `merged(concatenate_rows(parts))`, with one buffer for both."""
    joined = concatenate_rows(parts)
    if (size := tile_size(joined.values, joined.ids)) is None:
        return _sum_duplicates(parts, group_quickly)

    def at_once() -> tuple[Array, Array]:
        rows = _sum_duplicates(parts, group_quickly)
        return rows.ids, rows.values

    ids, values = lax.platform_dependent(
        cpu=lambda: merge_in_tiles(joined.ids, joined.values, joined.num_rows, size), default=at_once
    )
    return distinct_rows(ids, values, joined.num_rows)


def _sum_duplicates(parts: Sequence[RowSparse], group: Callable[[Array, int], tuple[Array, Array]]) -> RowSparse:
    num_rows, real = parts[0].num_rows, jnp.concatenate([is_row(part) for part in parts])
    ids = jnp.where(real, jnp.concatenate([part.ids for part in parts]), num_rows)
    if not ids.size:
        return distinct_rows(ids, widen(parts[0].values), num_rows)
    ids, places = group(ids, num_rows)
    segments = jnp.split(jnp.where(real, places, ids.size), np.cumsum([part.ids.size for part in parts[:-1]]))
    # This is `segment_sum`, into an array of shape (n, 1, ...). XLA rewrites every gather and scatter of rows to that
    # shape, and a reshape between the two shapes keeps its CPU back end from fusing an optimizer's gather with the
    # arithmetic. So the sums have that shape from the start, which saves a buffer of all the rows.
    first = parts[0].values
    sharding = explicit_sharding(first, (None, None, *typed_spec(first)[1:]))
    sums = jnp.zeros((ids.size, 1, *first.shape[1:]), widen(first).dtype, out_sharding=sharding)
    for part, places in zip(parts, segments, strict=True):
        sums = put_rows(sums, (places, 0), part.values, add=True)
    return distinct_rows(ids, sums[:, 0], num_rows)


def map_values(fn: Callable[[Array], Array], tree: PyTree) -> PyTree:
    """Apply `fn` to every floating dense leaf and to the values of every `RowSparse`."""

    def apply(x: PyTree) -> PyTree:
        if is_sparse(x):
            return (distinct_rows if x._distinct else RowSparse)(x.ids, fn(x.values), x.num_rows)
        return fn(x) if is_inexact(x) else x

    return jax.tree.map(apply, tree, is_leaf=is_sparse)


def concatenate_rows(parts: Sequence[RowSparse]) -> RowSparse:
    dtype = wide(*(part.values.dtype for part in parts))
    values = jnp.concatenate([part.values.astype(dtype) for part in parts])
    return RowSparse(jnp.concatenate([part.ids for part in parts]), values, parts[0].num_rows)


def sum_over_devices(tree: PyTree, axes: Axes) -> PyTree:
    """Add up a tree over mesh axes. The sum of each device's `RowSparse` is all their rows."""

    def total(x: PyTree) -> PyTree:
        if is_sparse(x):
            return RowSparse(gather_all(x.ids, axes), gather_all(x.values, axes), x.num_rows)
        return jax.lax.psum(x, axes).astype(x.dtype)

    return jax.tree.map(total, tree, is_leaf=is_sparse)
