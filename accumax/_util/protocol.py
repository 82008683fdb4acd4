"""How transformations know of each other, and all that accumax knows of foreign ones.

A chain or a wrapper hides its members, but not their states. So a state that matters to the transformations around it
says why in a property `traits`. For the states of Optax's own transformations, this file says it.
"""

import contextvars
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import optax

from accumax._util.dtypes import check_full_precision, is_narrow
from accumax._util.trees import Argument, PyTree, find_nodes, nodes_of

Result = TypeVar("Result")


class Traits(NamedTuple):
    holds_gradients: bool = False  # It keeps the gradients, or the updates, of earlier calls for a later one.
    is_window: bool = False  # It runs an inner transformation once for several calls, which it counts in `mini_step`.
    weighs_calls: bool = False  # It needs `weight=` and `flush=`, and undoes `rescale_grad=`.
    why_outermost: str = ""  # It cannot work inside `{wrapper}`.


@runtime_checkable
class DeclaresTraits(Protocol):
    @property
    def traits(self) -> Traits: ...


_FOREIGN = {
    optax.MultiStepsState: Traits(holds_gradients=True, is_window=True),
    **dict.fromkeys((optax.ApplyEvery, optax.LookaheadState, optax.contrib.SAMState), Traits(holds_gradients=True)),
}


is_for_rows: contextvars.ContextVar[bool] = contextvars.ContextVar("is_for_rows", default=False)
"""Whether `sparse_rows` is making the state. `offload` has no state of its own by which that could know it."""


def traits_of(node: object) -> Traits:
    if not isinstance(node, tuple):
        return Traits()
    return node.traits if isinstance(node, DeclaresTraits) else _FOREIGN.get(type(node), Traits())


def states_that(state: optax.OptState, holds: Callable[[Traits], object]) -> list[PyTree]:
    """Return the outermost parts of a state whose traits are such."""
    return find_nodes(state, lambda node: bool(holds(traits_of(node))))


def check_inner_state(wrapper: str, state: optax.OptState) -> None:
    """Refuse the fresh state of a transformation that would go wrong inside a wrapper."""
    for found in states_that(state, lambda x: x.why_outermost):
        raise ValueError(traits_of(found).why_outermost.format(wrapper=wrapper))
    check_injected_settings(state)


def check_injected_settings(state: optax.OptState) -> None:
    for found in nodes_of(state, optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState):
        for name, value in found.hyperparams.items():
            if name != "learning_rate":
                check_full_precision(name, value)


def call_with_extras(
    update: Callable[..., Result], state: optax.OptState, extra: Mapping[str, Argument], offered: Collection[str]
) -> Result:
    """Return `update(**extra)`, less the fewest of the `offered` arguments that it takes to be accepted.

    accumax offers some arguments unasked, such as `weight` and `value`. The convention is to ignore what one does not
    use, but `optax.contrib.sam` and the line searches do not follow it, and a chain hides the signatures of its
    members. So only a call can tell.
    """
    needed = ("weight", "flush", "count_floor") if states_that(state, lambda x: x.weighs_calls) else ()
    optional = [name for name in extra if name in offered and name not in needed]
    errors = []
    for count in range(len(optional) + 1):
        for left_out in itertools.combinations(optional, count):
            try:
                return update(**{name: x for name, x in extra.items() if name not in left_out})
            except TypeError as error:
                errors.append(error)
    if needed:
        errors[0].add_note(
            "If a transformation refuses the weight= or flush= that accumulate needs, put it inside that."
        )
    if nodes_of(state, optax.ApplyIfFiniteState) and any(map(is_narrow, jax.tree.leaves(state))):
        errors[0].add_note(
            "optax.apply_if_finite needs its inner optimizer to keep its dtypes, but float32 gradients widen the "
            "half-precision state of a stock one. Wrap that optimizer in accumax.master_weights, or use accumax.adamw."
        )
    raise errors[0]
