"""Which tables a window keeps as rows, and how many ids it has room for in each."""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

from jax.typing import ArrayLike

from accumax._base.checks import check_count, static_count
from accumax._base.trees import Path, PyTree, describe, describe_all, flatten_named
from accumax._containers.per_tensor import Mask, find_tables
from accumax._containers.row_sparse import RowSparse, is_sparse

MaxRows: TypeAlias = ArrayLike | Mapping[str, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Capacity:
    """The options `sparse`, `max_rows` and `grads_like` of `accumulate`."""

    sparse: str | Mask | None
    max_rows: MaxRows | None
    grads_like: PyTree
    every_k: float | None

    def __post_init__(self) -> None:
        if self.grads_like is not None:
            self._check_grads_like()
        elif isinstance(self.max_rows, Mapping):
            for pattern, rows in self.max_rows.items():
                check_count(f"max_rows[{pattern!r}]", rows)
        elif (self.sparse is None) != (self.max_rows is None):
            raise ValueError(
                f"sparse={self.sparse!r} and max_rows={self.max_rows} go together. Give both, with max_rows the ids "
                "of a whole window; or give grads_like in place of both."
            )
        elif self.max_rows is not None:
            check_count("max_rows", self.max_rows)

    def _check_grads_like(self) -> None:
        if self.sparse is not None or self.max_rows is not None:
            raise ValueError(
                f"grads_like says what sparse={self.sparse!r} and max_rows={self.max_rows} would. Leave those out."
            )
        if self.every_k is None:
            raise ValueError(
                "grads_like sizes a window of fixed length, but every_k is scheduled, traced or None. Give "
                "max_rows={pattern: rows} instead."
            )

    @property
    def has_tables(self) -> bool:
        return self.max_rows is not None or self.grads_like is not None

    @property
    def is_per_table(self) -> bool:
        """With one `max_rows` for all, every table has a buffer of that size: checkpoints depend on it."""
        return self.grads_like is not None or isinstance(self.max_rows, Mapping)

    def of_tables(self, params: PyTree, devices: int) -> dict[Path, int]:
        """Return the ids that each table has room for, on each of `devices` that share a batch."""
        if self.grads_like is not None:
            grads, leaves = flatten_named(self.grads_like, RowSparse)[0], flatten_named(params)[0]
            if unknown := [
                path for path in grads.keys() ^ leaves.keys() if is_sparse(grads.get(path)) or path in leaves
            ]:
                raise ValueError(
                    f"grads_like and the parameters differ at {describe_all(unknown)}. Pass "
                    "jax.eval_shape(grad_fn, params, batch)[0]."
                )
            ids = {path: -(-len(x.values) // devices) for path, x in grads.items() if is_sparse(x)}
            return {path: max(int(self.every_k or 1) * count, 1) for path, count in ids.items()}
        if not isinstance(self.max_rows, Mapping):
            rows = None if self.max_rows is None else static_count("max_rows", self.max_rows)
            return {path: rows for path in find_tables(self.sparse, params) if rows}
        found: dict[Path, int] = {}
        for pattern, rows in self.max_rows.items():
            matches = find_tables(pattern, params, "max_rows: pattern")
            found = dict.fromkeys(matches, static_count("max_rows", rows)) | found  # The first pattern wins.
        tables = list(found) if self.sparse is None else find_tables(self.sparse, params)
        for path in set(tables) - set(found):
            raise ValueError(
                f"max_rows={self.max_rows} has no size for {describe(path)}. Add a pattern that matches it."
            )
        return {path: found[path] for path in tables}
