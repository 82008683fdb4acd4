"""`mask_hard_examples`: selection as a gradient transformation."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from accumax._mining.selectors import Selector, check_selector, run_selector
from accumax._sparse.gradients import Gradients
from accumax._util.dtypes import is_inexact
from accumax._util.leading_axis import take_rows
from accumax._util.protocol import Traits
from accumax._util.sums import average, weighted
from accumax._util.trees import Argument, PyTree, describe, is_absent


class MaskHardExamplesState(NamedTuple):
    """The empty state of `mask_hard_examples`."""

    @property
    def traits(self) -> Traits:
        return Traits(
            why_outermost="mask_hard_examples needs per-example gradients, which {wrapper} does not pass on. "
            "Write optax.chain(mask_hard_examples(...), {wrapper}(...))."
        )


def mask_hard_examples(select: Selector) -> optax.GradientTransformationExtraArgs:
    """Turn per-example gradients into the mean gradient of the chosen examples. Put it first in the chain.

    Use this where per-example gradients exist anyway; `batch_grad(select=...)` gives the same mean without making them.

    Args:
        select: `hardest(k)`, or another selector.

    Returns:
        A transformation, whose `update` needs `losses=`, of shape `(n,)`, and takes `select_key=` for the selector.

    Examples:
        >>> tx = mask_hard_examples(accumax.hardest(2))
        >>> mean, _ = tx.update(jnp.array([1.0, 2.0, 6.0]), tx.init(0.0), losses=jnp.array([5.0, 0.0, 7.0]))
        >>> float(mean)
        3.5
    """
    check_selector(select)

    def update(
        updates: PyTree,
        state: optax.OptState,
        params: PyTree = None,
        *,
        losses: ArrayLike | None = None,
        select_key: Array | None = None,
        **_: Argument,
    ) -> tuple[PyTree, optax.OptState]:
        if losses is None:
            raise ValueError("mask_hard_examples got no losses. Call update(grads, state, params, losses=losses).")
        grads = Gradients(updates, params)
        grads.refuse_rows("mask_hard_examples", "Use batch_grad(select=..., sparse=...).")
        losses = jnp.asarray(losses)
        selection = run_selector(select, losses, None, select_key)

        means = {}
        for leaf in grads:
            path, grad, param = leaf
            if is_absent(grad):
                continue
            needed = (*losses.shape, *(jnp.shape(grad)[1:] if param is None else jnp.shape(param)))
            if jnp.shape(grad) != needed:
                raise ValueError(
                    f"{describe(path, 'grads')} has shape {jnp.shape(grad)}, but mask_hard_examples needs per-example "
                    f"gradients of shape {needed}. Make them with jax.vmap(jax.grad(...)), and put it first."
                )
            if leaf.is_trained and is_inexact(grad if param is None else param):
                total = weighted(take_rows(grad, selection.indices), selection.valid).sum(axis=0)
                means[path] = average(total, selection.valid.sum())
            else:
                means[path] = jnp.zeros(needed[1:], leaf.no_update().dtype)
        return grads.tree(means), state

    return optax.GradientTransformationExtraArgs(lambda params: MaskHardExamplesState(), update)
