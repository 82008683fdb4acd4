"""Equations that treat each row by itself, and so give the same rows whether they get all of a table or a few."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from accumax._base.trees import PyTree
from accumax._jaxprs.interpreter import Atom, Program, bind, run, type_of
from accumax._jaxprs.nested import Call, bodies
from accumax._jaxprs.refusals import refuse_rule
from accumax._jaxprs.tracing import shape_of, trace

_ELEMENTWISE = frozenset(
    """abs acos add add_any and asin atan atan2 bitcast_convert_type cbrt ceil clamp complex conj convert_element_type
    copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min
    mul ne neg not or pow pvary real rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin")
# The parameters that hold a shape, whose first entry is the number of rows.
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}


def _has_rows(x: Atom, count: int) -> bool:
    return getattr(type_of(x), "shape", ())[:1] == (count,)


def keeps_rows(eqn: JaxprEqn, count: int) -> bool:
    """Return whether row i of each result follows from row i of the operands that have `count` rows, and no other."""
    name, settings = eqn.primitive.name, eqn.params
    if not all(_has_rows(x, count) for x in eqn.outvars):
        return False
    if name in _ELEMENTWISE:
        return True
    if name == "custom_jvp_call":  # Such as `relu`. Its rule is checked when it is differentiated.
        return _all_keep_rows(bodies(eqn)[0], count)
    if not eqn.invars or not _has_rows(eqn.invars[0], count):
        return False
    match name:
        case "broadcast_in_dim":
            return len(eqn.invars) == 1 and settings["broadcast_dimensions"][0] == 0
        case "reshape":
            return settings["dimensions"] is None
        case "slice":  # It has as many rows as its operand, and so all of them.
            return True
        case "pad":
            return tuple(settings["padding_config"][0]) == (0, 0, 0)
        case "transpose":
            return settings["permutation"][0] == 0
        case "squeeze" | "rev":
            return 0 not in settings["dimensions"]
        case "concatenate":
            return settings["dimension"] != 0
        case "split" | "cumsum":
            return settings["axis"] != 0
        case _:
            return name in _REDUCTIONS and 0 not in settings["axes"]


def _all_keep_rows(program: Program, count: int) -> bool:
    """Return whether a program would run on any of its `count` rows, given nothing but other shapes."""

    def is_safe(eqn: JaxprEqn) -> bool:
        if call := Call.of(eqn):
            return _all_keep_rows(call.body, count)
        if any(_has_rows(x, count) for x in eqn.invars):
            return keeps_rows(eqn, count)
        if eqn.primitive.name == "broadcast_in_dim" and 0 not in eqn.params["broadcast_dimensions"][1:]:
            return True  # If it makes rows, they are all alike.
        return not any(_has_rows(x, count) for x in eqn.outvars)

    return all(map(is_safe, program.eqns)) and not any(_has_rows(x, count) for x in program.constants)


def bind_on_rows(eqn: JaxprEqn, operands: Sequence[Array], count: int) -> Sequence[Array]:
    """Run an equation that `keeps_rows` on `count` rows, which every device has."""
    if eqn.primitive.name == "custom_jvp_call":
        return _custom_jvp_on_rows(eqn, operands, count)

    def for_rows(name: str, setting: Sequence[int]) -> object:
        if isinstance(setting, NamedSharding) and len(setting.spec):
            return setting.update(spec=setting.spec.update(partitions=(None, *setting.spec[1:])))
        return (count, *setting[1:]) if name == _SHAPES.get(eqn.primitive.name) else setting

    return bind(eqn.replace(params={name: for_rows(name, x) for name, x in eqn.params.items()}), operands)


def _run_on_rows(program: Program, args: Sequence[Array], total: int, count: int) -> Sequence[Array]:
    """Run a program whose equations `_all_keep_rows` on `count` of its `total` rows."""

    def rule(eqn: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
        if call := Call.of(eqn):
            return _run_on_rows(call.body, operands, total, count)
        has_rows = any(_has_rows(x, total) for x in eqn.outvars)
        return bind_on_rows(eqn, operands, count) if has_rows else bind(eqn, operands)

    return run(program, args, rule)


def _custom_jvp_on_rows(eqn: JaxprEqn, operands: Sequence[Array], count: int) -> Sequence[Array]:
    """Make a function with a custom derivative anew, since JAX has traced its body and its rule for all the rows.

    A rule may call its own function, so it can be traced only as deep as derivatives are taken.
    """
    total, types = type_of(eqn.outvars[0]).shape[0], [shape_of(x) for x in eqn.invars]

    def rule(primals: Sequence[Array], tangents: Sequence[PyTree]) -> tuple[Sequence[Array], Sequence[Array]]:
        moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def of_all_rows(primals: list[Array], tangents: list[Array]) -> PyTree:
            def call(*values: Array) -> Sequence[Array]:
                changed = dict(zip(moving, values, strict=True))
                return bind(eqn, [changed.get(i, x) for i, x in enumerate(primals)])

            return jax.jvp(call, [primals[i] for i in moving], tangents)

        traced = trace(of_all_rows, types, [types[i] for i in moving])
        if not _all_keep_rows(traced.program, total):
            refuse_rule(eqn)
        return traced.as_results(_run_on_rows(traced.program, [*primals, *(tangents[i] for i in moving)], total, count))

    function = jax.custom_jvp(lambda *args: _run_on_rows(bodies(eqn)[0], args, total, count))
    function.defjvp(rule, symbolic_zeros=True)
    return function(*operands)
