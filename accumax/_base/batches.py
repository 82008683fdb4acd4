"""Trees whose leaves have one entry for each example."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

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


def where_rows(keep: Array, x: Array, other: Any = None) -> Array:
    """Return `x` where `keep`, which covers its leading axes, and `other` (by default zeros) elsewhere."""
    keep = keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim))
    return jnp.where(keep, x, jnp.zeros_like(x) if other is None else other)
