"""`chunked`: an encoder in rematerialised pieces."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from accumax._base.batches import batch_size
from accumax._base.checks import check_function, static_count
from accumax._base.dtypes import dtype_of, is_inexact, widen
from accumax._base.trees import PyTree
from accumax._gradients.pieces import Piece, check_per_example, scan_pieces


def chunked(fn: Callable[..., PyTree], size: int) -> Callable[..., PyTree]:
    """Run `fn` on `size` examples at a time, and keep none of its activations for the backward pass.

    Use it for the encoder of a loss that couples the batch, such as InfoNCE. The loss still sees every example, so its
    gradient is exact; the price is a second forward pass.

    Args:
        fn: `fn(params, batch, *args)`, which returns a pytree of per-example arrays.
        size: Examples in a piece. A remainder runs as a smaller last piece.

    Returns:
        A function `(params, batch, *args, key=None)`. If `key` is given, each piece gets a `key=` of its own, the
        same in both passes.

    Examples:
        >>> encode = chunked(lambda w, x: x @ w, size=4)
        >>> encode(jnp.ones((3, 2)), jnp.ones((10, 3))).shape
        (10, 2)
    """
    check_function("fn", fn, "fn(params, batch, *args)")
    size = static_count("size", size)

    def apply(params: PyTree, batch: PyTree, *args: Any, key: Array | None = None) -> PyTree:
        n, batch = batch_size(batch), jax.tree.map(jnp.asarray, batch)
        # The pieces' gradients add up in the dtype that the loop sees, so it must not see half precision.
        widened = jax.tree.map(lambda x: widen(x) if isinstance(x, jax.Array) and is_inexact(x) else x, params)

        def body(_: None, piece: Piece) -> tuple[None, PyTree]:
            def encode() -> PyTree:
                narrow = jax.tree.map(lambda x, p: p if x is p else x.astype(dtype_of(p)), widened, params)
                return fn(narrow, piece.of(batch), *args, **piece.key_argument(key))

            outputs = jax.checkpoint(encode)()
            check_per_example("The result of fn", outputs, piece.size, "Reduce over examples outside chunked.")
            return None, outputs

        return scan_pieces(body, None, n, size)[1]

    return apply
