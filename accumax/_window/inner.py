"""Running the inner optimizer of a window: only on the call that closes it, and without copying anything."""

import abc
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from accumax._jaxpr.flow import Flow, facts_of_leaves
from accumax._jaxpr.interpreter import trace, try_trace
from accumax._jaxpr.run_if import run_if
from accumax._sparse.gradients import Gradient, Gradients
from accumax._sparse.row_sparse import RowSparse, distinct_rows, is_sparse, map_values, merged
from accumax._util.checks import check_scalar, known
from accumax._util.dtypes import is_usable_factor, scalar_as, widen
from accumax._util.protocol import call_with_extras, check_injected_settings, states_that
from accumax._util.sharding import match_type, match_types, same_type, zeros_of
from accumax._util.trees import Argument, Path, PyTree, is_absent, is_parameter, nodes_of
from accumax._util.xla import zero_if
from accumax._window.state import AccumulateState

Gate: TypeAlias = Literal["auto", "loop", "select"]
Updates: TypeAlias = dict[Path, Gradient]
Sums = TypeVar("Sums")
Carry = TypeVar("Carry")


def gated(
    run: Array,
    fn: Callable[[dict[Path, Sums], Carry], tuple[Updates, Carry, dict[Path, Sums]]],
    sums: dict[Path, Sums],
    carry: Carry,
    gate: Gate,
) -> tuple[Updates, Carry, dict[Path, Sums]]:
    """Return `fn(sums, carry)`, which gives the updates, the next carry and the next sums, if `run`.

    Otherwise return zeros, `carry` and `sums`. An update leaves the gate in the buffer of its own sum, which is the
    sum's first leaf, if their types agree. That sum then means nothing.
    """
    traced = trace(fn, sums, carry)
    types, fn = traced.types[0], traced.closure_converted()
    reused = [path for path, x in types.items() if not is_sparse(x) and same_type(jax.tree.leaves(sums[path])[0], x)]

    def body(old: tuple[Updates, Carry, dict[Path, Sums]]) -> tuple[Updates, Carry, dict[Path, Sums]]:
        updates, carry, sums = fn(old[2], old[1])
        for path in reused:
            leaves, treedef = jax.tree.flatten(sums[path])
            sums[path] = treedef.unflatten([updates.pop(path), *leaves[1:]])
        return updates, carry, sums

    zeros = {path: jax.tree.map(zeros_of, x) for path, x in types.items() if path not in reused}
    updates, carry, sums = run_if(run, body, (zeros, carry, sums), select=gate == "select")
    updates = {path: distinct_rows(x.ids, x.values, x.num_rows) if is_sparse(x) else x for path, x in updates.items()}
    return updates | {path: zero_if(~run, jax.tree.leaves(sums[path])[0]) for path in reused}, carry, sums


class Extras(NamedTuple):
    """The keyword arguments for an `update`."""

    given: Mapping[str, Argument]
    offered: Collection[str] = ()  # Those that the user did not ask for, and that a transformation may refuse.

    def offering(self, **offers: Argument) -> "Extras":
        return Extras({**self.given, **offers}, {*self.offered, *offers})

    def with_defaults(self, **offers: Argument) -> "Extras":
        """Offer those that the user has not given."""
        offers = {name: x for name, x in offers.items() if name not in self.given}
        return Extras({**offers, **self.given}, {*self.offered, *offers})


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
        if isinstance(tx.update, WindowUpdate):
            return tx.update.call(Gradients(grads, self.params), self, extras)[1]
        if "rescale_grad" in extras.given.keys() - extras.offered and not nodes_of(self.state, AccumulateState):
            return self._run_rescaled(tx, grads, extras)
        # Here nothing else can read an argument, as another member of a chain might. The user need not know whether
        # those that describe the batch are of use.
        asked = extras.given.keys() - extras.offered - {"weight", "value", "flush", "rescale_grad"}
        updates, state = _update(tx, grads, self.state, self.params, extras, must_read=asked)
        leaves = Gradients(updates, self.params)
        moved = {
            path: match_type(optax.apply_updates(x, u), x)
            for path, u, x in leaves
            if not is_absent(u) and x is not None
        }
        return Applying(leaves.replace(self.params, moved), state)

    def _run_rescaled(self, tx: optax.GradientTransformation, grads: PyTree, extras: Extras) -> "Applying":
        """Undo a loss scale before any member of a chain sees the gradient, or skip the step, as a window would."""
        check_scalar("rescale_grad", factor := extras.given["rescale_grad"])
        grads = map_values(lambda x: widen(x) * scalar_as(factor, widen(x).dtype), grads)
        return run_if(
            is_usable_factor(jnp.asarray(factor)),
            lambda use: use.run(tx, grads, extras.offering(rescale_grad=1)),
            self,
            select=not nodes_of(grads, RowSparse),  # That would cost the whole of a table.
        )

    def run_inner(
        self, inner: optax.GradientTransformation, grads: Gradients, window: Updates, extras: Extras
    ) -> tuple[Updates, Self]:
        """Apply the inner optimizer to the gradient of a window. Leaves that are not in `window` do not move."""
        params, state = self.run(inner, grads.tree(window), extras)
        params = grads.replace(self.params, grads.pick(params, window))
        return {}, self._replace(params=params, state=_with_structure_of(self.state, state))


Use = TypeVar("Use", bound=Updating | Applying)


class WindowUpdate(abc.ABC):
    """The `update` of a window, which can take the parameters through its gate."""

    @abc.abstractmethod
    def call(self, grads: Gradients, use: Use, extras: Extras) -> tuple[Updates, Use]:
        """Take one more gradient."""

    def __call__(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Argument
    ) -> tuple[PyTree, optax.OptState]:
        grads = Gradients(updates, params)
        results, (state,) = self.call(grads, Updating(state), Extras(extra))
        return grads.tree(results), state


def _update(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    extras: Extras,
    must_read: Collection[str] = (),
) -> tuple[PyTree, PyTree]:
    # A line search takes the gradient a second time. Inside a window it must be the window's, which is given there.
    if "value_fn" in extras.given and "grad" not in extras.given and not states_that(state, lambda x: x.is_window):
        extras = extras.offering(grad=grads)

    def update(**changed: Argument) -> tuple[PyTree, PyTree]:
        call = functools.partial(optax.with_extra_args_support(tx).update, grads, state, params)
        return call_with_extras(call, state, {**extras.given, **changed}, extras.offered)

    check_injected_settings(state)
    for name in must_read:
        if not any(_depend_on(update, name, extras.given[name]) or [True]):
            raise ValueError(f"No transformation reads {name}=. Correct the name, or leave it out.")
    if known(extras.given.get("flush", False)) != 0 and _counters(state):
        closed = _depend_on(lambda flush: _counters(update(flush=flush)[1]), "flush", True)
        if not all(closed):
            raise ValueError(
                "optax.MultiSteps ignores flush=, so its window would stay open. Use accumax.MultiSteps, which has "
                "the same state, or accumax.accumulate."
            )
    updates, new_state = update()
    return updates, match_types(new_state, state)


def _counters(state: optax.OptState) -> list[Array]:
    """Return the calls in each open window of a `MultiSteps`. Only what it does tells Optax's from accumax's."""
    return [x.mini_step for x in nodes_of(state, optax.MultiStepsState)]


def _depend_on(fn: Callable[..., PyTree], name: str, value: Argument) -> list[bool]:
    """Return which results of a function depend on its keyword. If that cannot be traced, the list is empty."""
    if not jax.tree.leaves(value) or not all(is_parameter(value)):
        return []
    if (traced := try_trace(lambda value: fn(**{name: value}), value)) is None:
        return []
    if any(eqn.effects for eqn in traced.program.eqns):  # It may be printed or logged.
        return []
    return list(map(bool, Flow(traced.program, facts_of_leaves(value, name)).outputs))


def _with_structure_of(old: PyTree, new: PyTree) -> PyTree:
    if (after := jax.tree.structure(new)) != (before := jax.tree.structure(old)):
        raise ValueError(
            f"The inner transformation changes the structure of its state, as optax.monitor does, from {before} to "
            f"{after}. A call that skips it could not match that. Chain that transformation outside the window."
        )
    return new
