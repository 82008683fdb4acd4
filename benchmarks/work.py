"""Counting the arithmetic of a function, with its split calls expanded as they are for the compiler."""

from collections.abc import Callable

from accumax._jaxpr.interpreter import Program, trace
from accumax._split import expansion
from benchmarks.harness import Tree


def as_lowered(fn: Callable[..., Tree], *args: Tree) -> Program:
    return expansion.as_lowered(trace(fn, *args).program)


def multiplications(fn: Callable[..., Tree], *args: Tree) -> int:
    return expansion.multiplications(trace(fn, *args).program)
