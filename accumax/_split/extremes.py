"""Comparisons with a maximum or a minimum, in a form that survives recomputation.

The gradient of `max` goes to the elements that equal it. A pass may read the maximum from an earlier pass and recompute
the elements, and XLA need not round them the same way twice. None would then equal it, and the gradient would be lost.
So such a comparison becomes one node, which reads only the elements.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive

from accumax._util.trees import PyTree

_SAME_ELEMENTS = ("reshape", "broadcast_in_dim", "stop_gradient")


class _IsExtreme:
    """Stands in for a primitive, and is run as the two that it replaces."""

    name, multiple_results = "is_extreme", False

    def get_bind_params(self, params: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
        return params

    def bind(self, x: Array, *, axes: tuple[int, ...], is_max: bool) -> Array:
        return x == (jnp.max if is_max else jnp.min)(x, axes, keepdims=True)


def without_extreme(eqn: JaxprEqn, operands: Sequence[PyTree]) -> tuple[JaxprEqn, list[PyTree]]:
    """Return an equation and its operands, the values of a graph, rewritten if it is such a comparison."""
    for i, (x, extreme) in enumerate([operands, operands[::-1]] if eqn.primitive.name == "eq" else []):
        shape, node = extreme.shape, extreme.node
        while node and node.name in _SAME_ELEMENTS and node.operands[0].size == extreme.size:
            node = node.operands[0].node
        if not (node and x in node.operands and jnp.issubdtype(x.type.dtype, jnp.floating)):
            continue
        if node.name in ("max", "min") and node is extreme.node:
            other = node.operands[node.operands[0] is x]
            invars = [eqn.invars[i], node.eqn.invars[node.operands[0] is x]]
            return eqn.replace(primitive=lax.ge_p if node.name == "max" else lax.le_p, invars=invars), [x, other]
        if node.name in ("reduce_max", "reduce_min"):
            axes = tuple(node.eqn.params["axes"])
            if not shape or shape == tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)):
                primitive, settings = cast(Primitive, _IsExtreme()), {"axes": axes, "is_max": node.name == "reduce_max"}
                return eqn.replace(primitive=primitive, invars=[eqn.invars[i]], params=settings), [x]
    return eqn, list(operands)
