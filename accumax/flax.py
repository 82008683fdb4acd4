"""Flax support. Importing this module also lets `flax.serialization` store a `Packed` and a `HardPool`."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import optax

from accumax._containers.packed import Packed
from accumax._selection.pool import HardPool

try:
    from flax import serialization
    from flax.training import train_state
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"accumax.flax needs Flax ({error}). Install it with: pip install flax") from error

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, with a way to give the optimizer extra arguments.

    `step` counts calls; `accumax.update_count(state)` counts updates.

    Examples:
        >>> tx = accumax.accumulate(optax.sgd(1.0), every_k=4)
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
        >>> state = state.apply_gradients(grads={"w": 2.0}, extra_args={"weight": 32, "flush": True})
        >>> float(state.params["w"])
        -2.0
    """

    def apply_gradients(self, *, grads: Any, extra_args: Mapping[str, Any] | None = None, **fields: Any) -> Self:
        """Return the state after one call of the optimizer.

        Args:
            grads: The gradients.
            extra_args: Keyword arguments for the optimizer, such as `weight` and `flush`.
            **fields: Fields to replace, such as `batch_stats`.
        """
        update = functools.partial(optax.with_extra_args_support(self.tx).update, **(extra_args or {}))
        bound = self.replace(tx=optax.GradientTransformation(self.tx.init, update))
        return super(TrainState, bound).apply_gradients(grads=grads, **{"tx": self.tx, **fields})


def _children(node: Any) -> tuple[dict[str, Any], Any]:
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, treedef


def _save(node: Any) -> dict[str, Any]:
    return {name: serialization.to_state_dict(child) for name, child in _children(node)[0].items()}


def _restore(target: Any, saved: Mapping[str, Any]) -> Any:
    children, treedef = _children(target)
    problem = f"The checkpoint does not fit the {type(target).__name__} at {serialization.current_path()}"
    remedy = "Restore into one that is made from the same tree, with the same arguments."
    if set(saved) != set(children):
        raise ValueError(f"{problem}: it holds {sorted(saved)}, not {sorted(children)}. {remedy}")
    restored = treedef.unflatten([serialization.from_state_dict(x, saved[name], name) for name, x in children.items()])
    found, needed = ([np.shape(x) for x in jax.tree.leaves(tree)] for tree in (restored, target))
    if found != needed:
        raise ValueError(f"{problem}: it holds shapes {found}, not {needed}. {remedy}")
    return restored


for _container in (Packed, HardPool):
    serialization.register_serialization_state(_container, _save, _restore)
