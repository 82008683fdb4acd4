"""Trees whose leaves have one entry for each example."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from accumax._base.mesh import typed_spec, with_spec
from accumax._base.trees import PyTree


def batch_size(batch: PyTree, name: str = "batch") -> int:
    """Return the leading size that all leaves share."""
    shapes = {name + jax.tree_util.keystr(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(batch)}
    sizes = {shape[:1] for shape in shapes.values()}
    if len(sizes) != 1 or sizes == {()}:
        listed = ", ".join(f"{path} has shape {shape}" for path, shape in shapes.items()) or "it has no leaves"
        raise ValueError(
            f"Every leaf of {name} needs the same leading size, one entry for each example, but {listed}. "
            "Pass what the examples share as a further argument."
        )
    return sizes.pop()[0]


def along_rows(leading: Array, x: Array) -> Array:
    """Shape and shard an array that covers the leading axes of `x`, so that it broadcasts against `x`."""
    leading = with_spec(leading, typed_spec(x)[: leading.ndim], x)
    return leading.reshape(leading.shape + (1,) * (x.ndim - leading.ndim)) if leading.ndim else leading


def where_rows(keep: Array, x: Array, other: Any = None) -> Array:
    """Return `x` where `keep`, which covers its leading axes, and `other` (by default zeros) elsewhere."""
    return jnp.where(along_rows(keep, x), x, jnp.zeros_like(x) if other is None else other)
