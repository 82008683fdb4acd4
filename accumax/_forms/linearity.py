"""Proving that a program is linear in one of its inputs. `jax.linear_transpose` assumes that, and does not check."""

from accumax._forms.reading import linear_operands
from accumax._jaxpr.interpreter import Program
from accumax._split.building import graph_of
from accumax._split.graph import Node, downstream
from accumax._split.known import is_zero


def is_linear_in_first_input(program: Program) -> bool:
    graph = graph_of(program)
    dependent = downstream(graph.inputs[:1])

    def is_linear(node: Node) -> bool:
        positions = range(len(node.operands))
        changing = {i for i in positions if node.operands[i] in dependent}
        zeros = {i for i in positions if is_zero(node.operands[i])}
        # What changes is never an integer, whose quotient would drop a fraction.
        linear = node.traits.linear if node.name == "div" else linear_operands(node)
        # Any other operand among those in which the node is linear together would add a constant to the result.
        return not changing or any(changing <= set(positions[x]) <= changing | zeros for x in linear)

    return all(map(is_linear, graph.nodes))
