"""Checks for a function that is called for each microbatch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from accumax._sparse.gradients import refuse_overwritten
from accumax._split.microbatches import Microbatches
from accumax._util.checks import warn
from accumax._util.dtypes import is_key
from accumax._util.mesh_axes import Axes
from accumax._util.trees import Path, PyTree, flatten_named


def key_argument(key: PyTree) -> dict[str, PyTree]:
    return {} if key is None else {"key": key}


def check_per_example(name: str, tree: PyTree, size: int, remedy: str) -> None:
    for path, x in jax.tree.leaves_with_path(tree):
        if jnp.shape(x)[:1] != (size,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(x)} for {size} examples, but must be "
                f"per-example, of shape ({size}, ...). {remedy}"
            )


def leaves_that_grow(fn: Callable[[PyTree], PyTree], batch: PyTree, result: PyTree) -> set[Path] | None:
    """Return the leaves of `result`, which is `fn(batch)`, that have another shape for twice as many examples.

    Return None if `fn` does not take that many, as one that has the size of its batch built in does not.
    """
    try:
        larger = jax.eval_shape(lambda: fn(jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)))
    except Exception:  # The user's own assertion is as likely as an error of JAX's.
        return None
    old, new = (flatten_named(jax.tree.map(lambda x: str(jnp.shape(x)), tree))[0] for tree in (result, larger))
    return {path for path in old if old[path] != new.get(path)}


def check_repeatable(microbatches: Microbatches, axes: Axes, params: PyTree, args: PyTree) -> None:
    """Catch what goes wrong when a function that was written for one call gets several."""
    if microbatches.number > 1 or axes:
        refuse_overwritten("a sum over microbatches or devices", params, "Use one microbatch, and no axis_name.")
        if any(map(is_key, jax.tree.leaves(args))):
            warn(
                "A random key among the arguments after the batch is the same for every microbatch and device, so they "
                "would share one dropout mask. Pass it as key=, and let your function take key=."
            )
