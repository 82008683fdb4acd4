"""What is known of a value before the program runs: zeros, constants, and indices that count."""

import functools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from accumax._split.graph import Node, Value
from accumax._util.checks import is_traced

_DEPTH = 12  # JAX takes fewer equations than this to make an index from `arange`.
_LARGEST = 2**20  # A larger constant, such as a frozen weight, is not looked through.
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    # Unlike NumPy's comparisons, these give NaN for what is unknown.
    "lt": lambda x, y: np.heaviside(y - x, 0),
    "le": lambda x, y: np.heaviside(y - x, 1),
    "gt": lambda x, y: np.heaviside(x - y, 0),
    "ge": lambda x, y: np.heaviside(x - y, 1),
    "eq": lambda x, y: 1 - np.sign(np.abs(x - y)),
    "ne": lambda x, y: np.sign(np.abs(x - y)),
}


def is_zero(value: Value) -> bool:
    while value.node and value.node.role == "view":
        value = value.node.operands[0]
    is_literal = isinstance(value.constant, int | float | complex | np.generic | np.ndarray) and not value.shape
    return is_literal and not value.constant


def number(value: Value, given: Mapping[Value, float] | None = None) -> float | None:
    """Return the one number that all the elements of a value are known to be, if there is one."""
    while value.node and value.node.role == "view" and value.node.operands[0].type.dtype == value.type.dtype:
        value = value.node.operands[0]
    if value.size != 1 and (value.node or not 0 < value.size <= _LARGEST):
        return None
    found = elements(value, given)
    return found.item(0) if (found == found.item(0)).all() else None


def counts_along(indices: Value, axis: int, column: int) -> bool:
    """Return whether a column of some indices holds each one's own place along `axis`, as in `x[arange(n), labels]`."""
    known = np.moveaxis(elements(indices)[..., column], axis, -1)
    return bool((known == np.arange(indices.shape[axis])).all())


def elements(value: Value, given: Mapping[Value, float] | None = None, depth: int = _DEPTH) -> np.ndarray:
    """Evaluate a value in NumPy, as far as simple arithmetic on constants gives it. An unknown element is NaN.

    The values in `given` are taken to be those numbers.
    """
    dtype, found = getattr(value.type, "dtype", None), None
    is_real = dtype is not None and any(jnp.issubdtype(dtype, x) for x in (jnp.bool_, jnp.integer, jnp.floating))
    if given and value in given:
        found = given[value]
    elif is_real and value.node and depth:
        with np.errstate(all="ignore"):
            found = _evaluated(value.node, value, functools.partial(_operand, value.node, given, depth - 1))
    elif is_real and value.constant is not None and not is_traced(value.constant):
        found = np.asarray(value.constant).astype(float)
    return np.broadcast_to(np.nan if found is None else found, value.shape)


def _operand(node: Node, given: Mapping[Value, float] | None, depth: int, position: int) -> np.ndarray:
    operand = node.operands[position]
    # Only indices and a few scalars are of interest, and a large array of floats would take long to evaluate.
    is_large_float = operand.size > 64 and jnp.issubdtype(operand.type.dtype, jnp.inexact)
    return elements(operand, given, 0 if is_large_float and operand.node else depth)


def _evaluated(node: Node, result: Value, operand: Callable[[int], np.ndarray]) -> np.ndarray | None:
    settings, dtype = node.eqn.params if node.eqn else {}, result.type.dtype
    is_float = jnp.issubdtype(dtype, jnp.floating)
    is_narrow_integer = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4  # It may wrap around.
    if is_narrow_integer:
        return None
    match node.name:
        case name if name in _ARITHMETIC and (name == "lt" or result.size == 1):
            return _ARITHMETIC[name](operand(0), operand(1))
        case "div" if is_float and result.size == 1:
            return operand(0) / np.where(operand(1) == 0, np.nan, operand(1))
        case "reduce_prod" if result.size == 1:
            return operand(0).prod()
        case "reduce_sum" if result.size == 1 and (each := number(node.operands[0])) is not None:
            return np.array(each * node.operands[0].size)
        case "iota":
            return np.indices(result.shape, float, sparse=True)[settings["dimension"]]
        case "broadcast_in_dim":
            new = [axis for axis in range(len(result.shape)) if axis not in settings["broadcast_dimensions"]]
            return np.expand_dims(operand(0), new)
        case "concatenate":
            return np.concatenate([operand(i) for i in range(len(node.operands))], settings["dimension"])
        case "reshape" | "squeeze" if node.name == "squeeze" or not settings["dimensions"]:
            return operand(0).reshape(result.shape)
        case "select_n" if len(node.operands) == 3:  # This is how JAX wraps a negative index.
            which = operand(0)
            return np.where(np.isnan(which), np.nan, np.where(which == 0, operand(1), operand(2)))
        case "convert_element_type" if dtype != np.bool_:
            return operand(0) if is_float else np.trunc(operand(0))
        case "pvary" | "stage" | "copy" | "stop_gradient" | "reshard":
            return operand(0)
        case "enter" | "leave" if node.scope.name in ("barrier", "scan", "split"):
            given = operand(0)
            if given.ndim <= len(result.shape):
                return given
            is_same_on_every_trip = (given == given[0]).all(axis=0)
            return np.where(is_same_on_every_trip, given[0], np.nan)
    return None
