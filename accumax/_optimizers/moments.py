"""How a moment is stored: as floats of some dtype, or in 8 bits."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._base.abstract import match_type
from accumax._base.dtypes import dtype_of, is_inexact, is_narrow, storage_dtype
from accumax._base.rounding import add_stochastically, noise_for
from accumax._base.trees import Path, PyTree
from accumax._optimizers.quantized import Quantized, dequantize, quantize

Moment: TypeAlias = Array | Quantized


def moment_dtype(param: Array, requested: DTypeLike | None = None) -> DTypeLike:
    """Return float32 or wider for a trained leaf. An integer leaf gets the unused moments that Optax gives it."""
    return storage_dtype(requested, param) if is_inexact(param) or requested is not None else dtype_of(param)


def _quantized(stored: Moment) -> Quantized | None:
    """Recognise 8-bit state by its leaves: `nnx.Optimizer` hands it over as a mapping."""
    leaves = jax.tree.leaves(stored)
    return Quantized(*leaves) if len(leaves) == len(Quantized._fields) else None


def load(stored: Moment) -> Array:
    return dequantize(codes) if (codes := _quantized(stored)) else jnp.asarray(stored)


def store(x: Array, like: PyTree, seed: ArrayLike, path: Path, *, is_slow: bool) -> Moment:
    """Return `x` in the form of `like`.

    An average that `is_slow` changes by less than the spacing of a narrow dtype, so it is rounded stochastically.
    """
    if codes := _quantized(like):
        return jax.tree.structure(like).unflatten(quantize(x, codes, noise_for(x, seed, path)))
    if is_slow and is_narrow(like):
        x = add_stochastically(x.astype(jnp.float32), 0.0, like.dtype, noise_for(x, seed, path))
    return match_type(x, like)
