"""What to tell the user about a use of a table that cannot be sparse."""

from typing import NoReturn

from jax.extend.core import JaxprEqn

from accumax._base.checks import is_users_file
from accumax._base.trees import Path, describe
from accumax._jaxprs.nested import kind

_TIED = "If these are tied weights, score only the rows of sampled negatives, or leave the table out of sparse=."
_TRANSPOSED = "Only its first axis can be looked up. Store it transposed, with a row for each id."
_OUTSIDE = "Look the rows up outside that, and pass them in."
_REMEDIES = {
    "dot_general": _TIED,
    "transpose": f"{_TIED} Otherwise: {_TRANSPOSED}",
    "gather": _TRANSPOSED,
    "reshape": "Store it in the shape that it is looked up in, or reshape the rows after the lookup.",
    "concatenate": "Look up each part by itself, and choose between the rows with jnp.where.",
    "scan": "Close over the table, scan over ids, and look their rows up in the body.",
    "cond": _OUTSIDE,
    "while": _OUTSIDE,
    "shard_map": f"{_OUTSIDE} For a table that is sharded by rows, give batch_grad axis_name=.",
    "reduce": (
        "For a metric, such as its norm, read jax.lax.stop_gradient(table). For an L2 term, penalise the rows that "
        "were looked up, or give the optimizer a weight decay."
    ),
}
_OTHER = "Look the rows up first and apply that to them, or leave the table out of sparse=."


def users_line(eqn: JaxprEqn) -> str:
    """Return the innermost line that led to an equation and is in no installed package, or "" if there is none."""
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    return next((f"{x.file_name}:{x.line_num}" for x in frames if is_users_file(x.file_name)), "")


def refuse(eqn: JaxprEqn, table: Path, line: str) -> NoReturn:
    remedy = _REMEDIES.get("reduce" if kind(eqn).startswith("reduce_") else kind(eqn), _OTHER)
    raise TypeError(
        f"{describe(table)} is marked sparse, but {f'{line} gives' if line else 'the loss gives'} all of it to "
        f"{kind(eqn)}. {remedy}"
    )


def refuse_rule(eqn: JaxprEqn) -> NoReturn:
    raise TypeError(
        f"{users_line(eqn) or 'The loss'} gives all of a table that is marked sparse to a function whose custom_jvp "
        f"rule does not treat each row by itself. {_OTHER}"
    )
