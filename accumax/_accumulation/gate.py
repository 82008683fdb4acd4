"""The gate: run an update only when a traced flag is set, without copying what it updates."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import eval_jaxpr

from accumax._base.checks import is_traced
from accumax._base.mesh import cast_like, trace, typed_spec, varying_axes, zeros_of
from accumax._base.trees import PyTree

Gate = Literal["auto", "loop", "select"]


def gated_update(
    run: Array, update: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], held: PyTree, state: PyTree, gate: Gate
) -> tuple[PyTree, PyTree, PyTree]:
    """Return `update(held, state)` if `run`, else zeros and `state`; and, third, what became of `held`.

    An update leaves the gate in the buffer of the `held` leaf at its own path, if their types agree. So the third
    result equals `held` only if `run` is false.
    """

    def stable_update(held: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        updates, new_state = update(held, state)
        return updates, jax.tree.map(cast_like, new_state, state)

    # One trace gives the types of the updates, and turns all that `update` closes over into arguments, as custom_jvp
    # needs. `jax.closure_convert` would leave integer tracers behind.
    traced, (shapes, _) = trace(stable_update, held, state)
    held_pairs, held_def = jax.tree.flatten_with_path(held)
    update_pairs, update_def = jax.tree.flatten_with_path(shapes)
    state_leaves, state_def = jax.tree.flatten(state)

    inputs = dict(held_pairs)
    buffers = {
        path: inputs.pop(path) if path in inputs and _same_type(inputs[path], shape) else zeros_of(shape)
        for path, shape in update_pairs
    }
    order = list(buffers)

    def held_leaves(others: list[Any], buffers: list[Any]) -> list[Any]:
        found = dict(zip(order, buffers, strict=True)) | dict(zip(inputs, others, strict=True))
        return [found[path] for path, _ in held_pairs]

    def step(constants: Any, carry: Any) -> Any:
        (consts, others), (buffers, state) = constants, carry
        results = eval_jaxpr(traced.jaxpr, consts, *held_leaves(others, buffers), *state)
        return results[: len(order)], results[len(order) :]

    others = list(inputs.values())
    results, state_leaves = _maybe(
        run, step, (list(traced.consts), others), (list(buffers.values()), state_leaves), gate
    )
    reused = {path for path, _ in held_pairs} - inputs.keys()
    updates = [clear(x, ~run) if path in reused else x for path, x in zip(order, results, strict=True)]
    return (
        update_def.unflatten(updates),
        state_def.unflatten(state_leaves),
        held_def.unflatten(held_leaves(others, results)),
    )


def clear(tree: PyTree, when: Array) -> PyTree:
    """Return zeros if `when`, even in place of NaN."""
    return jax.tree.map(lambda x: jnp.where(when, jnp.zeros_like(x), x), tree)


def _same_type(x: Any, y: Any) -> bool:
    return (x.shape, x.dtype, typed_spec(x), varying_axes(x)) == (y.shape, y.dtype, typed_spec(y), varying_axes(y))


def _maybe(run: Array, step: Callable[[Any, Any], Any], constants: Any, carry: Any, gate: Gate) -> Any:
    """Return `step(constants, carry)` if `run`, else `carry`."""
    if not is_traced(run):  # Outside `jit`, a loop would be compiled anew on every call.
        return step(constants, carry) if run else carry

    @jax.custom_jvp
    def maybe(run: Array, constants: Any, carry: Any) -> Any:
        if gate == "select":
            return jax.tree.map(lambda new, old: jnp.where(run, new, old), step(constants, carry), carry)
        # A loop of zero or one trip updates its operands in place; lax.cond would copy them.
        return lax.while_loop(lambda x: x[0], lambda x: (jnp.zeros_like(x[0]), step(constants, x[1])), (run, carry))[1]

    @maybe.defjvp
    def maybe_jvp(primals: Any, tangents: Any) -> Any:
        # A loop has no reverse mode, and a select would pass on the NaN derivatives of the result it drops.
        def branch(constants: Any, carry: Any) -> Any:
            return lax.cond(primals[0], step, lambda _, carry: carry, constants, carry)

        return jax.jvp(branch, primals[1:], tangents[1:])

    return maybe(run, constants, carry)
