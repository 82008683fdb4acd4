"""Tracing a function, to learn the types of its results or to run it through a rule."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.tree_util import Partial

from accumax._base.trees import PyTree, TreeDef
from accumax._jaxprs.interpreter import Atom, Program, Rule, run, type_of


class Traced(NamedTuple):
    """A function as a program, for arguments of the types that it was traced with."""

    program: Program
    types: PyTree  # Of its results. `jax.eval_shape` would lose some of their sharding.

    def with_rule(self, rule: Rule, *args: PyTree) -> PyTree:
        """Call the function, with `rule` for each of its equations."""
        return self.as_results(run(self.program, jax.tree.leaves(args), rule))

    def as_results(self, outputs: Sequence[PyTree]) -> PyTree:
        """Arrange one value for each output of the program as the function's results are arranged."""
        return jax.tree.structure(self.types).unflatten(outputs)

    def closure_converted(self) -> Partial:
        """Return the function as a pytree, whose leaves are the arrays that it closed over.

        `jax.closure_convert` would leave integer tracers behind.
        """
        evaluate = functools.partial(_evaluate, self.program.opened(), jax.tree.structure(self.types))
        return Partial(evaluate, list(self.program.constants.values()))


def _evaluate(program: Program, results: TreeDef, constants: Sequence[Array], *args: PyTree) -> PyTree:
    return results.unflatten(run(program, [*constants, *jax.tree.leaves(args)]))


def shape_of(atom: Atom) -> jax.ShapeDtypeStruct:
    """Return the type of a variable in the form that `trace` takes for an argument."""
    x = type_of(atom)
    sharding = None if x.sharding.mesh.empty else x.sharding
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, manual_axis_type=x.manual_axis_type)


def trace(fn: Callable[..., PyTree], *args: PyTree) -> Traced:
    traced: PyTree = jax.make_jaxpr(fn, return_shape=True)(*args)
    program = Program.of(traced[0])
    return Traced(program, jax.tree.structure(traced[1]).unflatten(map(shape_of, program.outputs)))


def try_trace(fn: Callable[..., PyTree], *args: PyTree) -> Traced | None:
    """Return None for a function that reads the values of its arguments, as one may outside `jit`."""
    try:
        return trace(fn, *args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return None
