"""Counting the arithmetic of a program, with its split calls expanded as they are for the compiler."""

from accumax._jaxpr.calls import equations
from accumax._jaxpr.interpreter import Program, shape_of, trace
from accumax._split.building import graph_of
from accumax._split.emitter import emit
from accumax._split.graph import Node
from accumax._split.plan import work
from accumax._split.split_call import expanded, split_p


def as_lowered(program: Program) -> Program:
    def expand(node: Node) -> Node:
        if node.name != split_p.name:
            return node
        return Node.calling(lambda x: expanded(*x, **node.eqn.params), node.operands, node.results, node.scope, node)

    while any(eqn.primitive is split_p for eqn in equations(program)):
        graph = graph_of(program, opens_splits=False)
        graph = graph.with_nodes(map(expand, graph.nodes))
        program = trace(lambda x, graph=graph: emit(graph, x), list(map(shape_of, program.inputs))).program
    return program


def multiplications(program: Program) -> int:
    """Count those of the products and convolutions that the results need, on every trip of every scan."""
    return work(graph_of(as_lowered(program)).nodes)
