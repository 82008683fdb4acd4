"""Adding a gradient, dense or of rows, to a dense sum."""

import jax.numpy as jnp
from jax import Array

from accumax._base.abstract import match_type
from accumax._base.average import add_weighted, weighted
from accumax._base.rows import put_rows
from accumax._base.sharding import typed_spec, with_spec
from accumax._containers.gradients import Gradient
from accumax._containers.row_sparse import RowSparse


def weighted_rows(grad: RowSparse, factor: Array) -> RowSparse:
    """Scale the rows. A gradient that weighs nothing touches none."""
    return RowSparse(jnp.where(factor != 0, grad.ids, -1), weighted(grad.values, factor), grad.num_rows)


def add_gradient(total: Array, grad: Gradient, factor: Array) -> Array:
    """Return total + factor·grad, with the type of `total`. Where `factor` is 0, even NaN adds nothing."""
    if isinstance(grad, RowSparse):
        return put_rows(total, grad.ids, weighted(grad.values, factor), add=True)
    return match_type(add_weighted(total, with_spec(jnp.asarray(grad), typed_spec(total), total), factor), total)
