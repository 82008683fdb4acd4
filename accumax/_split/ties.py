"""Comparisons of a value with a copy of its own elements, in a form that survives recomputation.

The gradient of `x.max()` goes to the elements that equal the maximum, and `x >= top_k(x)[-1]` must count the k-th.
A later pass could read the maximum from an earlier one and recompute `x`, and XLA need not round `x` the same way
twice. No element would then equal the maximum, and the gradient would be lost.

So such a comparison gets private copies of the nodes that lead from `x` to its operands. With the comparison they form
a *tie*. No pass stores a private value for a later one, so both operands always come from the same `x`.
"""

from collections.abc import Collection

import jax.numpy as jnp

from accumax._split.graph import Graph, Node, Value

_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")
_DEPTH = 14  # `jnp.median` takes the most equations from its operand to its result.


def with_ties(graph: Graph) -> Graph:
    """Give each such comparison its private copies."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.name in _COMPARISONS and not node.tie and jnp.issubdtype(node.operands[0].type.dtype, jnp.floating):
            nodes += _private_copies(node)
        nodes.append(node)
    return graph.with_nodes(nodes) if len(nodes) > len(graph.nodes) else graph


def _private_copies(comparison: Node) -> list[Node]:
    """Copy the nodes between a comparison and any value whose elements both its operands hold."""
    left, right = (_origins(x, comparison) for x in comparison.operands)
    shared = {x for x in left.keys() & right.keys() if left[x] and right[x] and x.node}
    copies: dict[Node, Node] = {}

    def private(value: Value) -> Value:
        if value in shared or not (node := value.node) or not _leads_to(value, shared, left | right):
            return value
        if node not in copies:
            copies[node] = node.copy(list(map(private, node.operands)))
            copies[node].tie = comparison
        return copies[node].results[node.results.index(value)]

    if shared:
        comparison.operands = list(map(private, comparison.operands))
        comparison.tie = comparison if copies else None
    return list(copies.values())


def _origins(operand: Value, comparison: Node) -> dict[Value, bool]:
    """Return the values on the way to an operand, and for each whether the operand may hold its very elements.

    A median or a quantile interpolates between two elements of a sorted array, often with weights of 0 and 1. So the
    search also looks past one sum and one product for a sort.
    """
    found: dict[Value, bool] = {}
    pending = [(operand, _DEPTH, 0)]
    while pending:
        value, depth, arithmetic = pending.pop(0)
        is_copy = not arithmetic
        if value in found and found[value] >= is_copy:
            continue
        found[value] = is_copy
        if not (depth and (node := value.node) and node.scope is comparison.scope):
            continue
        if node.name in ("add", "mul") and arithmetic < 2:
            arithmetic += 1
        elif node.name == "sort":
            arithmetic = 0
        elif node.role not in ("view", "move", "choice"):
            continue
        floats = [x for x in node.operands if jnp.issubdtype(x.type.dtype, jnp.floating)]
        pending += [(x, depth - 1, arithmetic) for x in floats]
    return found


def _leads_to(value: Value, targets: Collection[Value], among: Collection[Value]) -> bool:
    """Return whether a value is computed from one of the targets, by way of these values alone."""
    pending, seen = [value], {value}
    while pending:
        if (current := pending.pop()) in targets:
            return True
        operands = [x for x in current.node.operands if x in among and x not in seen] if current.node else []
        seen.update(operands)
        pending += operands
    return False
