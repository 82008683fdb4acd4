"""Recognising a program that has been traced again, so that a call outside `jit` is compiled once."""

from collections.abc import Hashable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from accumax._jaxpr.calls import CUSTOM_DERIVATIVES, called_body, name_of
from accumax._jaxpr.interpreter import Atom, Program
from accumax._util.dtypes import is_typed_key
from accumax._util.trees import is_array

_LARGEST = 2**20  # Elements. A larger constant must be the same object.


def fingerprint(program: Program) -> Hashable:
    """Return what is equal for two programs only if they compute the same. Their custom derivatives may differ."""
    made = [*program.constants, *program.inputs, *(x for eqn in program.eqns for x in eqn.outvars)]
    numbers = {var: i for i, var in enumerate(made)}

    def of_atom(atom: Atom) -> Hashable:
        return (atom.aval, _of_setting(np.asarray(atom.val))) if isinstance(atom, Literal) else numbers[atom]

    eqns = tuple((eqn.primitive, eqn.ctx, tuple(map(of_atom, eqn.invars)), _of_settings(eqn)) for eqn in program.eqns)
    constants = tuple(map(_of_setting, program.constants.values()))
    return tuple(x.aval for x in made), constants, eqns, tuple(map(of_atom, program.outputs))


def _of_settings(eqn: JaxprEqn) -> Hashable:
    if name_of(eqn) in CUSTOM_DERIVATIVES and (body := called_body(eqn)):  # Its rules are new objects in every trace.
        return fingerprint(body)
    return tuple((name, _of_setting(x)) for name, x in eqn.params.items())


def _of_setting(setting: object) -> Hashable:
    if isinstance(setting, Jaxpr | ClosedJaxpr):
        return fingerprint(Program.of(setting))
    if type(setting) in (tuple, list):
        return tuple(map(_of_setting, setting))  # pyright: ignore[reportArgumentType]
    if isinstance(setting, np.ndarray | jax.Array) and setting.size <= _LARGEST and not is_typed_key(setting):
        return setting.shape, setting.dtype, np.asarray(setting).tobytes()
    return _Same(setting) if is_array(setting) or type(setting).__hash__ is None else setting


class _Same:
    """Equals only what holds the very same object."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __hash__(self) -> int:
        return id(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._held is self._held
