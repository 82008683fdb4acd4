"""Running one equation on a microbatch: most as they are, some with other sizes, and a few by a formula."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from accumax._jaxpr.interpreter import as_shape, bind
from accumax._split.axes import Shape, is_threefry, shapes
from accumax._split.graph import Node
from accumax._split.kernels import kernel_settings
from accumax._split.kinds import Kind, Way
from accumax._split.slicing import Cut, Microbatch
from accumax._util.sharding import typed_spec, vary, varying_axes, with_spec
from accumax._util.trees import PyTree


def bind_part(node: Node, way: Way, operands: Sequence[Array], microbatch: Microbatch) -> Sequence[Array]:
    """Return a microbatch's parts, or terms, of the results of a node."""
    eqn, cut, whole = node.eqn, way.results[0], node.results[0].type

    def part_shape(shape: Shape, kind: Kind) -> Shape:
        return microbatch.shape_of(shape, kind) if isinstance(kind, Cut) else shape

    results = [part_shape(x.shape, kind) for x, kind in zip(node.results, way.results, strict=True)]
    if isinstance(cut, Cut) and node.name == "iota" and eqn.params["dimension"] == cut.axis:
        places = microbatch.places(whole.shape[cut.axis], cut).astype(whole.dtype)
        return [_spread(places, cut.axis, results[0], as_shape(whole))]
    if isinstance(cut, Cut) and node.name == "random_bits" and not node.operands[0].shape:
        if has_indexed_bits(eqn):
            return [_bits_of_part(operands[0], as_shape(whole), cut, microbatch)]
        operands = [jax.random.fold_in(operands[0], microbatch.number)]
    if way.column is not None and isinstance(along := way.operands[1], Cut):
        if along.axis in eqn.params["dimension_numbers"][-1]:
            eqn = _across_diagonal(eqn, way.column, along.axis)
        else:  # The column counts through the whole batch, and now has to count through the part.
            indices = jnp.asarray(operands[1])
            own = jnp.arange(indices.shape[along.axis], dtype=indices.dtype)
            is_counting = jnp.arange(indices.shape[-1]) == way.column
            indices = jnp.where(is_counting, _spread(own, along.axis, indices.shape, indices), indices)
            operands = [operands[0], indices, *operands[2:]]
    return bind(resized(eqn, [jnp.shape(x) for x in operands], results), operands)


def _across_diagonal(eqn: JaxprEqn, column: int, axis: int) -> JaxprEqn:
    """Where row i reads its element i, as the labels of in-batch negatives do, column i reads its element i too."""
    numbers = eqn.params["dimension_numbers"]
    window, collapsed, indexed, operand_batching, indices_batching = numbers
    pair = indexed[column], operand_batching[indices_batching.index(axis)]
    swap = dict(zip(pair, pair[::-1], strict=True))
    collapsed, indexed, operand_batching = (tuple(swap.get(x, x) for x in axes) for axes in numbers[1:4])
    swapped = type(numbers)(window, tuple(sorted(collapsed)), indexed, operand_batching, indices_batching)
    return eqn.replace(params={**eqn.params, "dimension_numbers": swapped})


def resized(eqn: JaxprEqn, operands: Sequence[Shape], results: Sequence[Shape]) -> JaxprEqn:
    """Return an equation with the sizes in its parameters changed, for arrays of these shapes."""
    changes = _sizes(eqn, operands, results)
    return eqn.replace(params={**eqn.params, **changes}) if changes else eqn


def _sizes(eqn: JaxprEqn, operands: Sequence[Shape], results: Sequence[Shape]) -> Mapping[str, PyTree]:
    settings = eqn.params

    def scaled(length: int, axis: int) -> int:
        old = shapes(eqn.invars)[0][axis]
        return length * operands[0][axis] // old if old else length

    match eqn.primitive.name:
        case "broadcast_in_dim" | "iota" | "empty":
            return {"shape": results[0]}
        case "random_bits":
            return {"shape": results[0][len(operands[0]) :]}
        case "reshape":
            return {"new_sizes": results[0]}
        case "split":
            return {"sizes": tuple(x[settings["axis"]] for x in results)}
        case "slice":
            names = ("start_indices", "limit_indices")
            return {name: tuple(scaled(x, axis) for axis, x in enumerate(settings[name])) for name in names}
        case "pad":
            edges = enumerate(settings["padding_config"])
            return {"padding_config": tuple((scaled(lo, i), scaled(hi, i), between) for i, (lo, hi, between) in edges)}
        case "dynamic_slice" | "gather":  # A slice of one element stays one.
            return {"slice_sizes": tuple(map(min, settings["slice_sizes"], operands[0]))}
        case "scan":
            olds = shapes([*eqn.invars, *eqn.outvars])
            return {"length": next(new[0] for new, old in zip([*operands, *results], olds, strict=True) if new != old)}
        case "pallas_call":
            return kernel_settings(eqn, operands, results)
    return {}


def _spread(vector: Array, axis: int, shape: Shape, like: PyTree) -> Array:
    """Broadcast a vector along the other axes of a part, sharded as the whole is."""
    vector = with_spec(vector, typed_spec(like)[axis : axis + 1], like)
    return with_spec(lax.broadcast_in_dim(vector, shape, (axis,)), typed_spec(like), like)


def has_indexed_bits(eqn: JaxprEqn) -> bool:
    """Return whether each element of a random draw depends on the key and on its own flat index alone."""
    with eqn.ctx.manager:
        return is_threefry(eqn.invars[0]) and jax.threefry_partitionable.value


def _bits_of_part(key: Array, whole: PyTree, cut: Cut, microbatch: Microbatch) -> Array:
    """Return a part of `jax.random.bits(key, whole.shape, whole.dtype)`, without making the rest."""
    shape = microbatch.shape_of(whole.shape, cut)
    high = low = with_spec(jnp.zeros(shape, jnp.uint32), typed_spec(whole), whole)
    for axis, length in enumerate(whole.shape):  # The flat index has 64 bits, in two words.
        stride = math.prod(whole.shape[axis + 1 :])
        places = microbatch.places(length, cut) if axis == cut.axis else jnp.arange(length, dtype=jnp.int32)
        if length * stride < 2**32:
            words = None, places.astype(jnp.uint32) * np.uint32(stride)
        else:
            offsets = np.arange(length, dtype=np.uint64) * np.uint64(stride)
            words = [jnp.asarray(x.astype(np.uint32))[places] for x in (offsets >> np.uint64(32), offsets)]
        before, low = low, low + _spread(words[1], axis, shape, whole)
        if whole.size > 2**32:
            carry = (low < before).astype(jnp.uint32)
            high += carry if words[0] is None else carry + _spread(words[0], axis, shape, whole)
    operands = [*jax.random.key_data(key), high, low]
    first, second = threefry2x32_p.bind(*(vary(x, varying_axes(operands)) for x in operands))
    if whole.dtype.itemsize == 8:
        return first.astype(whole.dtype) << 32 | second.astype(whole.dtype)
    return (first ^ second).astype(whole.dtype)
