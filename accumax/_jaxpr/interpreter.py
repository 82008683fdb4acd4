"""Tracing a function to a program, and the interpreter, which runs one an equation at a time, each through a *rule*."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import AbstractValue
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.tree_util import Partial

from accumax._util.checks import is_framework_file, is_users_file
from accumax._util.trees import PyTree, TreeDef

Atom: TypeAlias = Var | Literal

Rule: TypeAlias = Callable[[JaxprEqn, Sequence[PyTree]], Sequence[PyTree]]
"""From an equation and its operands to its results. A rule hands whatever it does not understand to `bind`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr, in one form for all versions of JAX and for open and closed ones alike."""

    inputs: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outputs: Sequence[Atom]
    constants: Mapping[Var, PyTree]
    source_file: str = ""  # Of the function that was traced, if that is known.

    @classmethod
    def of(cls, jaxpr: Jaxpr | ClosedJaxpr) -> "Program":
        constants = dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))
        return cls(jaxpr.invars, jaxpr.eqns, jaxpr.outvars, constants, jaxpr.debug_info.func_filename or "")

    def opened(self) -> "Program":
        """Return the program with its constants as leading inputs, so that it keeps no tracer alive."""
        return Program([*self.constants, *self.inputs], self.eqns, self.outputs, {})


def type_of(atom: Atom) -> PyTree:
    """Return the abstract value of a variable. Most have a shape and a dtype, which JAX's annotation does not say."""
    aval: AbstractValue = atom.aval
    return aval


def bind(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
    """Run an equation as it is."""
    if eqn.primitive.name == "custom_vjp_call":  # Its rule may index an operand by a tracer, which NumPy cannot.
        operands = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in operands]
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def run(program: Program, args: Sequence[PyTree], rule: Rule = bind) -> list[PyTree]:
    """Return the outputs of a program. What a rule emits keeps the source line and the scope of its equation."""
    values: dict[Var, PyTree] = {**program.constants, **dict(zip(program.inputs, args, strict=True))}

    def read(atom: Atom) -> PyTree:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in program.eqns:
        scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=scope), eqn.ctx.manager:
            values.update(zip(eqn.outvars, rule(eqn, [read(x) for x in eqn.invars]), strict=True))
    return [read(x) for x in program.outputs]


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
    return as_shape(type_of(atom))


def as_shape(aval: PyTree) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type)


def trace(fn: Callable[..., PyTree], *args: PyTree) -> Traced:
    traced: PyTree = jax.make_jaxpr(fn, return_shape=True)(*args)
    program = Program.of(traced[0])
    return Traced(program, jax.tree.structure(traced[1]).unflatten(map(shape_of, program.outputs)))


READS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
"""What tracing raises for a function that reads the values of its arguments, as one may outside `jit`."""


def try_trace(fn: Callable[..., PyTree], *args: PyTree) -> Traced | None:
    """Return None for a function that reads values."""
    try:
        return trace(fn, *args)
    except READS_VALUES:
        return None


def users_line(eqn: JaxprEqn) -> str:
    """Return the innermost line that led to an equation and is in no installed package, or "" if there is none."""
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    return next((f"{x.file_name}:{x.line_num}" for x in frames if is_users_file(x.file_name)), "")


def described_line(eqn: JaxprEqn) -> str:
    """Return the user's line of an equation, and the line of the library that it is in, if it is in one."""
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    innermost = next((f"{x.file_name}:{x.line_num}" for x in frames if not is_framework_file(x.file_name)), "")
    return ", by way of ".join(filter(None, dict.fromkeys([users_line(eqn), innermost])))
