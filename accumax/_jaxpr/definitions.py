"""Equations that are defined by other equations, and so need no rule of their own."""

from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import Call, bodies, called_body, equations, name_of
from accumax._jaxpr.interpreter import Program, bind, run, shape_of, trace
from accumax._jaxpr.primitives import PRIMITIVES
from accumax._util.trees import PyTree


def definition_of(eqn: JaxprEqn) -> Program | None:
    """Return a program that computes what an equation does from the same operands, if there is one.

    A custom derivative is left out of it. So it can stand for the equation only once nothing more is differentiated.
    """
    name = name_of(eqn)
    if name == "device_put" and len(eqn.invars) > 1:
        return _traced(eqn, lambda *arrays: _one_by_one(eqn, arrays))
    if name in PRIMITIVES:
        return None
    if (call := Call.of(eqn)) and call.places_arrays:
        return _traced(eqn, lambda *args: _with_shardings(call, args))
    if body := called_body(eqn):
        return body
    if name == "custom_linear_solve":
        return _solver(eqn)
    if "_prim" in eqn.params and name != "Scan3":  # JAX turns such an object into plain equations when it lowers.
        return _if_known(eqn, vars(eqn.primitive)["to_lojax"])
    # Another library's primitive is often lowered from its `impl`. JAX's own may run a callback there, or compile.
    impl = vars(eqn.primitive).get("impl")
    is_foreign = getattr(impl, "__module__", "jax").partition(".")[0] not in ("jax", "functools")
    return _if_known(eqn, impl) if impl and is_foreign and not bodies(eqn) and not eqn.effects else None


def _traced(eqn: JaxprEqn, fn: Callable[..., PyTree]) -> Program:
    with eqn.ctx.manager:
        return trace(fn, *map(shape_of, eqn.invars)).program


def _if_known(eqn: JaxprEqn, impl: Callable[..., PyTree]) -> Program | None:
    """Trace the implementation of a primitive. Return None unless that leads to primitives that the table knows."""
    try:
        program = _traced(eqn, lambda *operands: impl(*operands, **eqn.params))
    except Exception:  # It needs real arrays, as a call into a library does.
        return None
    inside = list(equations(program))
    if any(name_of(x) == name_of(eqn) for x in inside):
        return None
    return program if all(name_of(x) in PRIMITIVES or bodies(x) or definition_of(x) for x in inside) else None


def _one_by_one(eqn: JaxprEqn, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Run a `device_put` of several arrays as one for each, since they need not share any axis."""

    def settings(i: int) -> dict[str, PyTree]:
        return {name: each[i : i + 1] for name, each in eqn.params.items()}

    return [bind(eqn.replace(params=settings(i)), [x])[0] for i, x in enumerate(arrays)]


def _with_shardings(call: Call, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Run the body of a `jit`, with its `in_shardings` and `out_shardings` as constraints."""

    def place(x: jax.Array, sharding: PyTree) -> jax.Array:
        if not isinstance(sharding, jax.sharding.NamedSharding):
            return x
        return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else lax.with_sharding_constraint(x, sharding)

    args = list(map(place, args, call.settings["in_shardings"]))
    return list(map(place, run(call.body, args), call.settings["out_shardings"]))


def _solver(eqn: JaxprEqn) -> Program:
    """The operands of `custom_linear_solve` are the constants of four programs, and then the right-hand side."""
    matvec, vecmat, solve, transposed = eqn.params["const_lengths"]
    start, end = matvec + vecmat, matvec + vecmat + solve + transposed
    solver = Program.of(eqn.params["jaxprs"].solve)
    return _traced(eqn, lambda *operands: run(solver, [*operands[start : start + solve], *operands[end:]]))
