"""Which leaves are trained, and the precision that arithmetic runs in."""

import functools
from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._util.trees import PyTree

Shaped: TypeAlias = ArrayLike | jax.ShapeDtypeStruct
"""An array, or the type of one."""

Scalar: TypeAlias = float | Array


def dtype_of(x: Shaped) -> np.dtype:
    return jax.typeof(x).dtype


def is_inexact(x: Shaped) -> bool:
    """Tell floating and complex leaves from integers, bools, keys and float0."""
    return jnp.issubdtype(dtype_of(x), jnp.inexact)


def is_typed_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_key(x: object) -> bool:
    """Recognise what `jax.random.key` makes, and what `jax.random.PRNGKey` does."""
    return is_typed_key(x) or (isinstance(x, jax.Array) and (x.shape, x.dtype) == ((2,), jnp.uint32))


def is_narrow(x: Shaped) -> bool:
    """Recognise a floating leaf of less than 32 bits."""
    return is_inexact(x) and dtype_of(x).itemsize < 4


def casts_only_round(dtypes: Iterable[np.dtype]) -> bool:
    """A cast to 8 bits or to an integer, or from a complex number, does more than that."""
    return all(jnp.issubdtype(x, jnp.floating) and x.itemsize > 1 for x in dtypes)


def promote(*dtypes: DTypeLike) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jax.dtypes.canonicalize_dtype(functools.reduce(jnp.promote_types, dtypes))


def wide(*dtypes: DTypeLike) -> np.dtype:
    """Return the narrowest dtype that holds float32 and all of `dtypes`."""
    # 8-bit floats take part in no promotion, and float32 holds every one of them.
    return promote(jnp.float32, *(dtype for dtype in dtypes if jnp.dtype(dtype).itemsize >= 4))


def widen(x: ArrayLike) -> Array:
    return jnp.asarray(x).astype(wide(dtype_of(x)))


def scalar_dtype(leaves: Iterable[Shaped]) -> np.dtype:
    """Return the real dtype for weights and losses that go with `leaves`."""
    return jnp.finfo(wide(*{dtype_of(x) for x in leaves if is_inexact(x)})).dtype


def storage_dtype(requested: DTypeLike | None, leaf: Shaped) -> np.dtype:
    """Return the dtype of a running statistic of `leaf`. A complex leaf keeps its imaginary part."""
    if requested is None:
        return wide(dtype_of(leaf))
    if jnp.issubdtype(dtype_of(leaf), jnp.complexfloating):
        return wide(requested, jnp.complex64)
    return promote(requested)


def check_storage_dtype(name: str, dtype: DTypeLike | None) -> None:
    if dtype is not None and not jnp.issubdtype(jnp.dtype(dtype), jnp.inexact):
        raise TypeError(f"{name}={jnp.dtype(dtype)} would round gradients to whole numbers. Use a floating dtype.")


def scalar_as(value: ArrayLike, dtype: DTypeLike) -> Scalar:
    """Cast a setting. A Python number stays one, so that `1 - b2` keeps double precision as it does in Optax."""
    return value if type(value) is int or type(value) is float else jnp.real(value).astype(dtype)


def abs_squared(x: Array) -> Array:
    """Return |x|² in the dtype of `x`."""
    return x * jnp.conj(x)


def is_usable_factor(factor: Array) -> Array:
    """Return whether a `rescale_grad` lets its gradient count. A loss scaler reports overflow by 0 or NaN."""
    return jnp.isfinite(factor) & (factor != 0)


def check_sum_dtype(dtype: DTypeLike | None) -> None:
    check_storage_dtype("accumulator_dtype", dtype)
    if dtype is not None and (largest := float(jnp.finfo(dtype).max)) < 1e30:
        raise ValueError(
            f"accumulator_dtype={jnp.dtype(dtype)} overflows once a sum of gradients passes {largest:,.0f}. Use "
            "bfloat16, or leave accumulator_dtype out."
        )


def check_full_precision(name: str, setting: PyTree) -> None:
    """Refuse a setting of half precision, in which a `b2` of 0.999 is 1."""
    for x in jax.tree.leaves(setting):
        if hasattr(x, "dtype") and is_narrow(x):
            raise ValueError(
                f"{name} has been rounded to {x.dtype}, as optax.inject_hyperparams does beside half-precision "
                "parameters. Give that hyperparam_dtype=jnp.float32, or pass a Python number."
            )
