"""Running a function over a batch, a piece at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._base.mesh import take_rows, typed_spec, whole_rows
from accumax._base.trees import PyTree


class Piece(NamedTuple):
    """`size` consecutive examples."""

    number: Any
    start: Any
    size: int

    def of(self, batch: PyTree) -> PyTree:
        """Slice this piece out of the batch, in place."""

        def cut(x: Array) -> Array:
            if x.shape[0] == self.size:
                return x
            if typed_spec(x)[0]:  # A slice of an explicitly sharded axis has no sharding rule.
                return take_rows(x, self.start + jnp.arange(self.size, dtype=jnp.int32), spread=True)
            return lax.dynamic_slice_in_dim(x, self.start, self.size, allow_negative_indices=False)

        return jax.tree.map(cut, batch)

    def key_argument(self, key: Array | None) -> dict[str, Array]:
        """Return `key=` for this piece, if there is a key."""
        return {} if key is None else {"key": jax.random.fold_in(key, self.number)}


def scan_pieces(
    body: Callable[[Any, Piece], tuple[Any, PyTree]], carry: Any, n: int, size: int | None
) -> tuple[Any, PyTree]:
    """Like `lax.scan` over the pieces of `n` examples, but the outputs are concatenated. The last may be smaller."""
    if size is None or n <= size:
        return body(carry, Piece(0, 0, n))

    def run(carry: Any, number: Any, length: int = size) -> tuple[Any, PyTree]:
        carry, outputs = body(carry, Piece(number, number * size, length))
        return carry, jax.tree.map(whole_rows, outputs)

    full, rest = divmod(n, size)
    carry, stacked = lax.scan(run, carry, jnp.arange(full, dtype=jnp.int32))
    outputs = jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked)
    if rest:
        carry, last = run(carry, full, rest)
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return carry, outputs


def check_per_example(name: str, tree: PyTree, size: int, remedy: str) -> None:
    for path, x in jax.tree.leaves_with_path(tree):
        if jnp.shape(x)[:1] != (size,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(x)} for {size} examples, but must be "
                f"per-example, of shape ({size}, ...). {remedy}"
            )
