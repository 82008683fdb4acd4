"""A part of a random draw, with the bits that the whole draw has there."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from accumax._jaxpr.axes import is_partitionable
from accumax._jaxpr.interpreter import shape_of
from accumax._split.slicing import Cut, Microbatch, spread_along
from accumax._util.sharding import typed_spec, vary, varying_axes, with_spec


def bits_of_part(eqn: JaxprEqn, key: Array, cut: Cut, microbatch: Microbatch) -> Array:
    """Return a microbatch's part of what `random_bits` draws from a single key, without making the rest."""
    whole = shape_of(eqn.outvars[0])
    high, low = _flat_index(whole, cut, microbatch)
    if not is_partitionable(eqn):
        return _original_bits(key, low, whole)
    first, second = _hash(key, high, low)
    if whole.dtype.itemsize == 8:
        return first.astype(whole.dtype) << 32 | second.astype(whole.dtype)
    return (first ^ second).astype(whole.dtype)


def _flat_index(whole: jax.ShapeDtypeStruct, cut: Cut, microbatch: Microbatch) -> tuple[Array, Array]:
    """Return where each element of the part is in the flattened whole, as the high and the low word of 64 bits."""
    shape = microbatch.shape_of(whole.shape, cut)
    high = low = with_spec(jnp.zeros(shape, jnp.uint32), typed_spec(whole), whole)
    for axis, length in enumerate(whole.shape):
        stride = math.prod(whole.shape[axis + 1 :])
        places = microbatch.places(length, cut) if axis == cut.axis else jnp.arange(length, dtype=jnp.int32)
        if length * stride < 2**32:
            low_words = places.astype(jnp.uint32) * np.uint32(stride)
        else:  # JAX may have no integers of 64 bits, so NumPy makes a table of the offsets.
            offsets = np.arange(length, dtype=np.uint64) * np.uint64(stride)
            low_words = jnp.asarray(offsets.astype(np.uint32))[places]
            high_words = jnp.asarray((offsets >> np.uint64(32)).astype(np.uint32))[places]
            high += spread_along(high_words, axis, shape, whole)
        before, low = low, low + spread_along(low_words, axis, shape, whole)
        if whole.size > 2**32:
            has_wrapped = low < before
            high += has_wrapped.astype(jnp.uint32)
    return high, low


def _hash(key: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Under `shard_map`, the types of JAX's hash do not say along which axes it varies, so that is added here."""
    operands, axes = [*jax.random.key_data(key), first, second], varying_axes(key, first, second)
    first, second = threefry2x32_p.bind(*(vary(x, axes) for x in operands))
    return vary(first, axes), vary(second, axes)


def _original_bits(key: Array, index: Array, whole: jax.ShapeDtypeStruct) -> Array:
    """With `jax_threefry_partitionable=False`, JAX draws a stream of 32-bit words and cuts the elements out of it."""
    width = 8 * whole.dtype.itemsize
    words = -(-whole.size * width // 32)
    half = np.uint32(-(-words // 2))

    def word(position: Array) -> Array:
        # The counters of the stream's two halves are hashed in pairs. An odd one out is paired with 0.
        in_first_half = position < half
        counter = jnp.where(in_first_half, position, position - half)
        partner = jnp.where(counter + half < np.uint32(words), counter + half, np.uint32(0))
        return jnp.where(in_first_half, *_hash(key, counter, partner))

    if width == 64:
        return word(index).astype(whole.dtype) << 32 | word(index + np.uint32(whole.size)).astype(whole.dtype)
    in_a_word = np.uint32(32 // width)
    return (word(index // in_a_word) >> (index % in_a_word * np.uint32(width))).astype(whole.dtype)
