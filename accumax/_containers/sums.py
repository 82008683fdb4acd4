"""Adding a gradient, dense or of rows, to a dense sum."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._base.abstract import match_type
from accumax._base.average import add_weighted, weighted
from accumax._base.dtypes import is_narrow, widen
from accumax._base.rounding import add_stochastically, noise_for
from accumax._base.rows import put_rows, take_rows
from accumax._base.sharding import typed_spec, with_spec
from accumax._base.trees import Path
from accumax._containers.gradients import Gradient
from accumax._containers.row_sparse import RowSparse


def weighted_rows(grad: RowSparse, factor: Array) -> RowSparse:
    """Scale the rows. A gradient that weighs nothing touches none."""
    return RowSparse(jnp.where(factor != 0, grad.ids, -1), weighted(grad.values, factor), grad.num_rows)


def add_gradient(total: Array, grad: Gradient, factor: Array, seed: ArrayLike, path: Path) -> Array:
    """Return total + factor·grad, with the type of `total`. Where `factor` is 0, even NaN adds nothing.

    Rounded to nearest, a half-precision sum would stop growing once its terms were below its spacing. So it is rounded
    stochastically, by a hash of `seed`, which must differ from term to term, and of the unrounded sum. Without the
    latter, every batch would round an element the same way, and leave it a lasting bias.
    """
    if isinstance(grad, RowSparse):
        if not is_narrow(total):
            return put_rows(total, grad.ids, weighted(grad.values, factor), add=True)
        rows = grad.coalesce()  # Each row must be rounded once.
        return put_rows(total, rows.ids, add_gradient(take_rows(total, rows.ids), rows.values, factor, seed, path))
    grad = with_spec(jnp.asarray(grad), typed_spec(total), total)  # The sum may be sharded more finely, as in ZeRO-1.
    if not is_narrow(total):
        return match_type(add_weighted(total, grad, factor), total)
    with jax.named_scope("accumax.narrow_sum"):
        old, term = widen(total), weighted(grad, factor).astype(jnp.float32)
        noise = noise_for(old + term, seed, path, of_value=True)
        return match_type(add_stochastically(old, term, total.dtype, noise), total)
