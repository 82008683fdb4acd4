"""Running one equation on a microbatch: most as they are, some with other sizes, and a few by a formula."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.axes import Shape, shapes
from accumax._jaxpr.interpreter import as_shape, bind
from accumax._split.draws import bits_of_part
from accumax._split.graph import Node
from accumax._split.kernels import kernel_settings
from accumax._split.slicing import Cut, Microbatch, spread_along
from accumax._split.ways import Kind, Way
from accumax._util.dtypes import is_narrow, wide, widen
from accumax._util.trees import PyTree
from accumax._util.xla import as_factor


def bind_part(node: Node, way: Way, operands: Sequence[Array], microbatch: Microbatch) -> Sequence[Array]:
    """Return a microbatch's parts, or terms, of the results of a node."""
    eqn, cut, whole = node.eqn, way.results[0], node.results[0].type

    def part_shape(shape: Shape, kind: Kind) -> Shape:
        return microbatch.shape_of(shape, kind) if isinstance(kind, Cut) else shape

    results = [part_shape(x.shape, kind) for x, kind in zip(node.results, way.results, strict=True)]
    if isinstance(cut, Cut) and node.name == "iota" and eqn.params["dimension"] == cut.axis:
        places = microbatch.places(whole.shape[cut.axis], cut).astype(whole.dtype)
        return [spread_along(places, cut.axis, results[0], as_shape(whole))]
    if isinstance(cut, Cut) and node.name == "random_bits" and not node.operands[0].shape:
        return [bits_of_part(eqn, operands[0], cut, microbatch)]
    if way.column is not None and isinstance(along := way.operands[1], Cut):
        eqn, operands = _counting_in_the_part(eqn, operands, way.column, along.axis)
    eqn = resized(eqn, [jnp.shape(x) for x in operands], results)
    return _wide_terms(node, way, eqn, operands) if "sum" in way.results else bind(eqn, operands)


def as_term(x: Array) -> Array:
    """A term of a sum is in float32 or wider. In float16 it could underflow or overflow where the sum does not."""
    return widen(x) if is_narrow(x) else x


def _wide_terms(node: Node, way: Way, eqn: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
    """Run an equation that gives terms, such that none is rounded to half precision on the way."""
    settings, result = eqn.params, as_shape(node.results[0].type)
    if node.role == "product" and is_narrow(result):
        return bind(_with(eqn, preferred_element_type=wide(result.dtype)), list(map(as_factor, operands)))
    if node.role == "product":
        return bind(eqn, operands)
    if node.name == "convert_element_type":
        return bind(_with(eqn, new_dtype=wide(result.dtype)) if is_narrow(result) else eqn, operands)
    if not node.traits.linear:  # A loop or a kernel has its dtypes built in, and rounds no more than it does unsplit.
        results = zip(_narrowed(node, eqn, operands), way.results, strict=True)
        return [as_term(x) if kind == "sum" else x for x, kind in results]
    operands = list(map(as_term, operands))
    if node.name in _SCATTERS and is_narrow(result):  # Its equation holds an addition for the old dtype.
        options = {
            name: settings[name] for name in ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
        }
        return [_SCATTERS[node.name](*operands, **options)]
    return bind(_with(eqn, out_dtype=None) if settings.get("out_dtype") else eqn, operands)


def _with(eqn: JaxprEqn, **changes: PyTree) -> JaxprEqn:
    return eqn.replace(params={**eqn.params, **changes})


def _narrowed(node: Node, eqn: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
    """Run an equation on operands of the dtypes that it was traced with."""
    pairs = zip(operands, node.operands, strict=True)
    return bind(eqn, [jnp.astype(x, own.type.dtype) if is_narrow(as_shape(own.type)) else x for x, own in pairs])


_SCATTERS: dict[str, Callable[..., Array]] = {"scatter-add": lax.scatter_add, "scatter-sub": lax.scatter_sub}


def _counting_in_the_part(
    eqn: JaxprEqn, operands: Sequence[Array], column: int, axis: int
) -> tuple[JaxprEqn, Sequence[Array]]:
    """A column of the indices of a gather or a scatter counts through the batch. Make it count through the part."""
    indices_batching = eqn.params["dimension_numbers"][-1]
    if axis in indices_batching:
        return _across_diagonal(eqn, column, axis), operands
    indices = jnp.asarray(operands[1])
    own = spread_along(jnp.arange(indices.shape[axis], dtype=indices.dtype), axis, indices.shape, indices)
    is_counting = jnp.arange(indices.shape[-1]) == column
    return eqn, [operands[0], jnp.where(is_counting, own, indices), *operands[2:]]


def _across_diagonal(eqn: JaxprEqn, column: int, axis: int) -> JaxprEqn:
    """Where row i reads its element i, as the labels of in-batch negatives do, column i reads its element i too."""
    numbers = eqn.params["dimension_numbers"]
    window, collapsed, indexed, operand_batching, indices_batching = numbers
    columns, rows = indexed[column], operand_batching[indices_batching.index(axis)]

    def swapped(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple({rows: columns, columns: rows}.get(x, x) for x in axes)

    collapsed = tuple(sorted(swapped(collapsed)))
    numbers = type(numbers)(window, collapsed, swapped(indexed), swapped(operand_batching), indices_batching)
    return _with(eqn, dimension_numbers=numbers)


def resized(eqn: JaxprEqn, operands: Sequence[Shape], results: Sequence[Shape]) -> JaxprEqn:
    """Return an equation with the sizes in its parameters changed, for arrays of these shapes."""
    changes = _sizes(eqn, operands, results)
    return _with(eqn, **changes) if changes else eqn


def _sizes(eqn: JaxprEqn, operands: Sequence[Shape], results: Sequence[Shape]) -> Mapping[str, PyTree]:
    settings = eqn.params

    def scaled(length: int, axis: int) -> int:
        """Shrink a length along an axis of the first operand as that axis has shrunk."""
        old = shapes(eqn.invars)[0][axis]
        return length * operands[0][axis] // old if old else length

    match eqn.primitive.name:
        case "broadcast_in_dim" | "iota" | "empty":
            return {"shape": results[0]}
        case "random_bits":
            return {"shape": results[0][len(operands[0]) :]}
        case "reshape":
            return {"new_sizes": results[0]}
        case "tile" if 0 not in operands[0]:
            return {"reps": tuple(new // old for new, old in zip(results[0], operands[0], strict=True))}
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
        case "conv_general_dilated":
            return _group_counts(eqn, operands)
        case "scan":
            pairs = zip([*operands, *results], shapes([*eqn.invars, *eqn.outvars]), strict=True)
            return {"length": next((new[0] for new, old in pairs if new != old), settings["length"])}
        case "pure_callback":
            pairs = zip(settings["result_avals"], results, strict=True)
            types = tuple(aval.update(shape=shape) for aval, shape in pairs)
            return {"result_avals": types}
        case "pallas_call":
            return kernel_settings(eqn, operands, results)
    return {}


def _group_counts(eqn: JaxprEqn, operands: Sequence[Shape]) -> Mapping[str, int]:
    """A convolution has fewer groups if both its operands have shrunk along the axes that hold them."""
    (batch, features, *_), (kernel_out, kernel_in, *_), _ = eqn.params["dimension_numbers"]
    (image, kernel), (old_image, old_kernel) = operands, shapes(eqn.invars)
    batch_groups = eqn.params["batch_group_count"]
    if kernel[kernel_out] != old_kernel[kernel_out]:
        batch_groups = batch_groups * image[batch] // old_image[batch]
    return {"batch_group_count": batch_groups, "feature_group_count": image[features] // kernel[kernel_in]}
