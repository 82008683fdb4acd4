"""Finding the loss scale that a loss applies by itself, as in `1024 * loss` or `total * (scale / count)`."""

from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax import Array

from accumax._forms.program import scalar_of
from accumax._forms.reading import linear_operands
from accumax._split.graph import Graph, Node, Value, downstream, unique


def loss_scales(graph: Graph, batch: Collection[Value], trained: Collection[Value], inputs: Sequence[Array]) -> Array:
    """Compute the size of each scalar that multiplies the loss, or one of its terms, and owes nothing to the batch.

    The search starts at the first output and ends at the first operation that is not linear, where the model begins.
    """
    of_batch, of_trained = downstream(batch), downstream(trained)
    # An effect runs just once, so its result cannot be computed apart.
    of_effects = downstream([x for node in graph.effects for x in node.results])
    changing, decays = of_batch | of_trained | of_effects, of_trained - of_batch

    def is_setting(value: Value) -> bool:
        return value.size == 1 and value not in changing

    def size_of(value: Value) -> Array:
        return jnp.abs(scalar_of(graph, value, inputs)).astype(jnp.float32)

    found: list[Array] = []
    seen, pending = {graph.outputs[0]}, [graph.outputs[0]]
    while pending:
        if is_setting(value := pending.pop()):
            found.append(size_of(value))
        elif (node := value.node) and value not in decays:
            if node.name == "div" and is_setting(divisor := node.operands[1]):
                found.append(1 / size_of(divisor))
            operands = _terms_and_factors(node, of_trained)
            pending += [x for x in unique(operands) if x not in seen]
            seen.update(operands)
    return jnp.array(found, jnp.float32)


def _terms_and_factors(node: Node, of_trained: Collection[Value]) -> list[Value]:
    """Return the operands that a node hands its cotangent on to linearly, and those that it multiplies it by."""
    groups = [node.operands[x] for x in linear_operands(node) or node.traits.linear]
    trained = [x for x in node.operands if x in of_trained]
    if not trained:  # The node is part of a factor.
        return [x for group in groups for x in group]
    if node.name == "mul":
        return node.operands if len(trained) == 1 else []
    # What is only added, such as a large bias that masks a logit, scales no gradient.
    is_linear = any(sum(x in of_trained for x in group) == len(trained) for group in groups)
    return trained if is_linear and node.name != "stop_gradient" else []
