"""The two uses of a transformation: `update` returns its updates, and `apply_gradients` applies them."""

import abc
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple, Self, TypeVar

import jax
import optax

from accumax._sparse.gradients import Gradients
from accumax._sparse.row_sparse import is_sparse, merged
from accumax._util.checks import known, warn
from accumax._util.protocol import call_with_extras, states_with
from accumax._util.sharding import match_type, match_types
from accumax._util.trees import Argument, PyTree, is_absent
from accumax._window.gate import Updates


class Extras(NamedTuple):
    """The keyword arguments for an `update`."""

    given: Mapping[str, Argument]
    offered: Collection[str] = ()  # Those that the user did not ask for, and that a transformation may refuse.


class Updating(NamedTuple):
    """The caller wants the updates, and applies them itself."""

    state: PyTree

    def run_inner(
        self, inner: optax.GradientTransformation, grads: Gradients, window: Updates, extras: Extras
    ) -> tuple[Updates, Self]:
        """Return the inner optimizer's updates for the gradient of a window."""
        updates, state = _update(inner, grads.tree(window), self.state, grads.params, extras)
        # Duplicate rows are merged here, once a window. Otherwise `optax.apply_updates` would merge them on every call.
        updates = {path: merged(x) if is_sparse(x) else x for path, x in grads.pick(updates, window).items()}
        return updates, self._replace(state=_with_structure_of(self.state, state))


class Applying(NamedTuple):
    """The caller wants the new parameters. They go through the gate too, so that no update is ever stored."""

    params: PyTree
    state: PyTree

    def run(self, tx: optax.GradientTransformation, grads: PyTree, extras: Extras) -> "Applying":
        """Return the parameters and the state after one call of any transformation, with the types that they had."""
        if window := windowed(tx):
            return window.call(Gradients(grads, self.params), self, extras)[1]
        updates, state = _update(tx, grads, self.state, self.params, extras)
        leaves = Gradients(updates, self.params)
        moved = {
            path: match_type(optax.apply_updates(x, u), x)
            for path, u, x in leaves
            if not is_absent(u) and x is not None
        }
        return Applying(leaves.replace(self.params, moved), state)

    def run_inner(
        self, inner: optax.GradientTransformation, grads: Gradients, window: Updates, extras: Extras
    ) -> tuple[Updates, Self]:
        """Apply the inner optimizer to the gradient of a window. Leaves that are not in `window` do not move."""
        params, state = self.run(inner, grads.tree(window), extras)
        params = grads.replace(self.params, grads.pick(params, window))
        return {}, self._replace(params=params, state=_with_structure_of(self.state, state))


Use = TypeVar("Use", bound=Updating | Applying)


class Windowed(abc.ABC):
    """A transformation with a gate. `apply_gradients` recognises it by its `update`, which is a method of it."""

    @abc.abstractmethod
    def call(self, grads: Gradients, use: Use, extras: Extras) -> tuple[Updates, Use]:
        """Take one more gradient."""


def windowed(tx: optax.GradientTransformation) -> Windowed | None:
    owner = getattr(tx.update, "__self__", None)
    return owner if isinstance(owner, Windowed) else None


def _update(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, extras: Extras
) -> tuple[PyTree, PyTree]:
    is_optax_window = isinstance(getattr(tx.update, "__self__", None), optax.MultiSteps)
    if is_optax_window and known(extras.given.get("flush", False)) != 0:
        warn("optax.MultiSteps ignores flush=, so its window stays open. Use accumax.MultiSteps or accumax.accumulate.")
    # A line search takes the gradient a second time. Inside a window it must be the window's, which is given there.
    if "value_fn" in extras.given and "grad" not in extras.given and not states_with(state, "mini_step"):
        extras = Extras({**extras.given, "grad": grads}, {*extras.offered, "grad"})
    update = functools.partial(optax.with_extra_args_support(tx).update, grads, state, params)
    updates, new_state = call_with_extras(update, state, *extras)
    return updates, match_types(new_state, state)


def _with_structure_of(old: PyTree, new: PyTree) -> PyTree:
    if (after := jax.tree.structure(new)) != (before := jax.tree.structure(old)):
        raise ValueError(
            f"The inner transformation changes the structure of its state, as optax.monitor does, from {before} to "
            f"{after}. A call that skips it could not match that. Chain that transformation outside the window."
        )
    return new
