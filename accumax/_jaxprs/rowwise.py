"""Equations that treat each row by itself, and so give the same rows whether they get all of a table or a few."""

from collections.abc import Sequence

from jax import Array
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from accumax._jaxprs.interpreter import bind, type_of

_ELEMENTWISE = frozenset(
    """abs acos add add_any and asin atan atan2 bitcast_convert_type cbrt ceil clamp complex conj convert_element_type
    copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min
    mul ne neg not or pow real rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin")
# The parameters that hold a shape, whose first entry is the number of rows.
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}


def keeps_rows(eqn: JaxprEqn, count: int) -> bool:
    """Return whether row i of each result follows from row i of the operands that have `count` rows, and no other."""
    name, settings = eqn.primitive.name, eqn.params
    if not all(getattr(type_of(x), "shape", ())[:1] == (count,) for x in eqn.outvars):
        return False
    if name in _ELEMENTWISE:
        return True
    if not eqn.invars or getattr(type_of(eqn.invars[0]), "shape", ())[:1] != (count,):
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


def bind_on_rows(eqn: JaxprEqn, operands: Sequence[Array], count: int) -> Sequence[Array]:
    """Run an equation that `keeps_rows` on `count` rows, which every device has."""

    def for_rows(name: str, setting: Sequence[int]) -> object:
        if isinstance(setting, NamedSharding) and len(setting.spec):
            return setting.update(spec=setting.spec.update(partitions=(None, *setting.spec[1:])))
        return (count, *setting[1:]) if name == _SHAPES.get(eqn.primitive.name) else setting

    return bind(eqn.replace(params={name: for_rows(name, x) for name, x in eqn.params.items()}), operands)
