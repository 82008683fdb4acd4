"""`offload`: any optimizer's state in host memory."""

import functools

import jax
import optax
from jax import lax
from jax.sharding import NamedSharding

from accumax._optim.streaming import is_large, streamed
from accumax._sparse.row_sparse import RowSparse, is_sparse
from accumax._util.checks import checked_transform, is_traced
from accumax._util.protocol import is_for_rows, states_that
from accumax._util.trees import Argument, Path, PyTree, arrays_of, describe, flatten_named, with_static

_ORDER = (
    "Offload only the other parameters' optimizer, as in "
    "accumax.partition_tables(..., tables=for_tables, dense=accumax.offload(for_the_rest))."
)


def offload(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Keep the state of an optimizer in host memory, and bring it to the device one parameter at a time.

    The numbers and the tree of the state are those of `inner`, so a checkpoint of either opens in the other. Arrays of
    less than 64 KiB stay on the device. Every update reads all the rest over the bus and writes it back, so put a
    window around this, and donate the state. A state that was restored onto the device goes back with its first update.
    On a CPU, whose memory is the host's, nothing moves.

    Args:
        inner: Any transformation with dense gradients, such as a chain with a global clip.

    Returns:
        A transformation with the same `init` and `update`.

    Raises:
        ValueError: If `inner` holds a window, or gets the sparse gradient of a large table. The message gives the order
            that works.

    Examples:
        >>> tx = offload(optax.adamw(1e-4))
        >>> params = jnp.ones((256, 256))
        >>> updates, state = jax.jit(tx.update)(params, tx.init(params), params)
        >>> state[0].mu.shape
        (256, 256)
    """
    inner = checked_transform("inner", inner)

    def init(params: optax.Params) -> optax.OptState:
        if is_for_rows.get():
            raise ValueError(
                f"Inside sparse_rows, offload would move the state of a whole table for a few rows. {_ORDER}"
            )

        def on_device(arrays: PyTree, _: PyTree) -> tuple[None, PyTree]:
            state = inner.init(with_static(arrays, params))
            _refuse_windows(state)
            return None, _sharded_as_parameters(state, params)

        # Under `jit` each array leaves the device as soon as it is made. Op by op, all would be there together.
        return jax.jit(lambda x: streamed(functools.partial(on_device, x), None)[1], keep_unused=True)(
            arrays_of(params)
        )

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra: Argument
    ) -> tuple[optax.Updates, optax.OptState]:
        _refuse_windows(state)
        _refuse_large_tables(updates)
        return streamed(functools.partial(inner.update, updates, params=params, **extra), state)

    return optax.GradientTransformationExtraArgs(init, update)


def _refuse_windows(state: optax.OptState) -> None:
    if states_that(state, lambda x: x.is_window):
        raise ValueError(
            "inner holds a window, so offload would move all its state on every call. Put the window outside, as in "
            "accumax.accumulate(accumax.offload(optimizer), ...), where the state moves only when the window closes."
        )


def _refuse_large_tables(grads: PyTree) -> None:
    for path, x in flatten_named(grads, RowSparse)[0].items():
        if is_sparse(x) and is_large(jax.ShapeDtypeStruct(x.shape, x.values.dtype)):
            raise ValueError(
                f"The gradient of {describe(path)} is a RowSparse, and offload would move the state of that whole "
                f"table for a few rows. {_ORDER}"
            )


def _sharded_as_parameters(state: optax.OptState, params: optax.Params) -> optax.OptState:
    """Outside `jit`, `zeros_like` shards its result as the parameter is. Inside, every device would get it all."""
    concrete = {path: x for path, x in flatten_named(params)[0].items() if not is_traced(x)}

    def sharded(path: Path, x: PyTree) -> PyTree:
        for like in (concrete.get(path[start:]) for start in range(len(path) + 1)):
            sharding = getattr(like, "sharding", None)
            if isinstance(sharding, NamedSharding) and not sharding.mesh.explicit_axes and is_traced(x):
                return lax.with_sharding_constraint(x, sharding) if x.shape == jax.typeof(like).shape else x
        return x

    leaves, treedef = flatten_named(state)
    return treedef.unflatten([sharded(path, x) for path, x in leaves.items()])
