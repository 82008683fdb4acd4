"""What a transformation must know of the transformations inside it and around it."""

import re
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import jax
import optax

from accumax._util.dtypes import dtype_of, is_narrow
from accumax._util.trees import Argument, PyTree, find_nodes

Result = TypeVar("Result")


def states_with(state: optax.OptState, *fields: str) -> list[PyTree]:
    """Return the outermost parts of a state that have any of these fields."""
    return find_nodes(state, lambda node: isinstance(node, tuple) and any(hasattr(node, name) for name in fields))


def refuse_outermost_inside(wrapper: str, inner_state: optax.OptState) -> None:
    """Refuse a transformation that works only outside all wrappers. The class of its state says so, and why."""
    for state in states_with(inner_state, "why_outermost"):
        raise ValueError(state.why_outermost.format(wrapper=wrapper))


def call_with_extras(
    update: Callable[..., Result], state: optax.OptState, extra: Mapping[str, Argument], offered: Collection[str]
) -> Result:
    """Return `update(**extra)`, less those of the `offered` arguments that it refuses.

    accumax offers `weight`, `value` and `flush` unasked. The convention is to ignore what one does not use, but
    `optax.contrib.sam` does not follow it, and a chain hides the signatures of its members. So only a call can tell.
    """
    try:
        return update(**extra)
    except TypeError as error:
        refused = re.search(r"got an unexpected keyword argument '(\w+)'", str(error))
        if refused and refused[1] in offered and refused[1] in extra:
            if refused[1] in ("weight", "flush") and states_with(state, "tally"):
                raise TypeError(
                    f"A transformation refuses {refused[1]}=, which the accumulate beside it or inside it needs. "
                    "Put that transformation inside accumulate."
                ) from error
            return call_with_extras(update, state, {k: v for k, v in extra.items() if k != refused[1]}, offered)
        if "cond branches" in str(error) and re.search("b?float16", str(error)):
            raise TypeError(
                "A wrapper such as optax.apply_if_finite needs its inner optimizer to keep its dtypes, but float32 "
                "gradients widen the half-precision state of a stock one. Wrap that optimizer in "
                "accumax.master_weights, or use accumax.adamw."
            ) from error
        raise


def as_wrapper_needs(updates: PyTree, grads: PyTree) -> PyTree:
    """Return the float32 updates of half-precision gradients, rounded if a wrapper can take no others.

    Optax's conditional wrappers, such as `apply_if_finite`, run their inner transformation in one branch of a
    `lax.cond` whose other branch has the gradients' dtypes. Nothing but the call stack shows that one is around us.
    """
    if not any(map(is_narrow, jax.tree.leaves(grads))):
        return updates
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if optax.apply_if_finite.__module__ not in callers:
        return updates
    return jax.tree.map(lambda u, g: u.astype(dtype_of(g)) if is_narrow(g) else u, updates, grads)
