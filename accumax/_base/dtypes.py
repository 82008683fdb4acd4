"""Which leaves are trained, and the precision that arithmetic runs in."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def dtype_of(x: Any) -> np.dtype:
    return jax.typeof(x).dtype


def is_inexact(x: Any) -> bool:
    """Tell floating and complex leaves from integers, bools, keys and float0."""
    return jnp.issubdtype(dtype_of(x), jnp.inexact)


def promote(*dtypes: DTypeLike) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jax.dtypes.canonicalize_dtype(functools.reduce(jnp.promote_types, dtypes))


def wide(*dtypes: DTypeLike) -> np.dtype:
    """Return the narrowest dtype that holds float32 and all of `dtypes`."""
    # 8-bit floats take part in no promotion, and float32 holds every one of them.
    return promote(jnp.float32, *(dtype for dtype in dtypes if jnp.dtype(dtype).itemsize >= 4))


def widen(x: Any) -> Array:
    return jnp.asarray(x).astype(wide(dtype_of(x)))


def scalar_dtype(leaves: Iterable[Any]) -> np.dtype:
    """Return the real dtype for weights and losses that go with `leaves`."""
    return jnp.finfo(wide(*{dtype_of(x) for x in leaves if is_inexact(x)})).dtype


def storage_dtype(requested: DTypeLike | None, leaf: Any) -> np.dtype:
    """Return the dtype of a running statistic of `leaf`. A complex leaf keeps its imaginary part."""
    if requested is None:
        return wide(dtype_of(leaf))
    if jnp.issubdtype(dtype_of(leaf), jnp.complexfloating):
        return wide(requested, jnp.complex64)
    return promote(requested)


def check_storage_dtype(name: str, dtype: DTypeLike | None) -> None:
    if dtype is not None and not jnp.issubdtype(jnp.dtype(dtype), jnp.inexact):
        raise TypeError(f"{name}={jnp.dtype(dtype)} would round gradients to whole numbers. Use a floating dtype.")


def scalar_as(value: Any, dtype: DTypeLike) -> Any:
    """Cast a setting. A Python number stays one, so that `1 - b2` keeps double precision as it does in Optax."""
    return value if type(value) in (int, float) else jnp.real(value).astype(dtype)


def abs_squared(x: Array) -> Array:
    """Return |x|² in the dtype of `x`."""
    return x * jnp.conj(x)


def is_usable_factor(factor: Array) -> Array:
    """Return whether a `rescale_grad` lets its gradient count. A loss scaler reports overflow by 0 or NaN."""
    return jnp.isfinite(factor) & (factor != 0)
