"""The interpreter. It runs a jaxpr one equation at a time, each through a *rule*."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from jax.core import AbstractValue
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from accumax._base.trees import PyTree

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

    @classmethod
    def of(cls, jaxpr: Jaxpr | ClosedJaxpr) -> "Program":
        constants = dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))
        return cls(jaxpr.invars, jaxpr.eqns, jaxpr.outvars, constants)

    def opened(self) -> "Program":
        """Return the program with its constants as leading inputs, so that it keeps no tracer alive."""
        return Program([*self.constants, *self.inputs], self.eqns, self.outputs, {})


def type_of(atom: Atom) -> PyTree:
    """Return the abstract value of a variable. Most have a shape and a dtype, which JAX's annotation does not say."""
    aval: AbstractValue = atom.aval
    return aval


def bind(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
    """Run an equation as it is."""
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
