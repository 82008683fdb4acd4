"""The type of an array: its shape, its dtype, its explicit sharding and the manual axes along which it varies."""

import jax
import jax.numpy as jnp
from jax import Array

from accumax._base.axes import vary, varying_axes
from accumax._base.dtypes import Shaped
from accumax._base.sharding import typed_spec, with_spec
from accumax._base.trees import PyTree


def same_type(x: PyTree, y: PyTree) -> bool:
    return (x.shape, x.dtype, typed_spec(x), varying_axes(x)) == (y.shape, y.dtype, typed_spec(y), varying_axes(y))


def match_type(x: PyTree, like: Shaped) -> Array:
    """Give an array the dtype, explicit sharding and varying axes of `like`, which carries and state must keep."""
    aval = jax.typeof(like)
    if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        x = jnp.asarray(x).astype(aval.dtype)
    return vary(with_spec(x, typed_spec(like), like), varying_axes(like))


def match_types(new: PyTree, old: PyTree) -> PyTree:
    """Apply `match_type` to each leaf of `new` for which `old` has an array of the same path and shape."""
    olds = dict(jax.tree.leaves_with_path(old))

    def match(path: jax.tree_util.KeyPath, x: PyTree) -> PyTree:
        return match_type(x, olds[path]) if path in olds and jnp.shape(x) == jnp.shape(olds[path]) else x

    return jax.tree.map_with_path(match, new)


def zeros_of(aval: jax.ShapeDtypeStruct) -> Array:
    """Return zeros of a type that `trace` gave."""
    return match_type(jnp.zeros(aval.shape, aval.dtype), aval)
