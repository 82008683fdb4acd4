"""Counting the arithmetic of a function, with its split calls expanded as they are for the compiler."""

from collections.abc import Callable

from accumax._jaxpr.interpreter import trace
from accumax._split.emitter import rerun
from accumax._split.graph import Graph
from accumax._split.plan import Step, work
from accumax._split.primitive import expand
from benchmarks.harness import Tree


def multiplications(fn: Callable[..., Tree], *args: Tree) -> int:
    """Count those of the products and convolutions that the results need, on every trip of every scan."""
    expanded = Graph(rerun(Graph(trace(fn, *args).program), expand))
    return work(Step(node, False) for node in expanded.nodes)
