"""A gradient tree as every transform sees it: leaf by leaf, beside the parameters."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from accumax._base.checks import check_state_fits
from accumax._base.dtypes import dtype_of, is_inexact
from accumax._base.trees import Path, PyTree, describe, flatten_named, is_absent
from accumax._containers.row_sparse import RowSparse, is_row, is_sparse


def is_trained(grad: Any, param: Any = None) -> bool:
    """Tell a leaf that moves from an absent, float0 or integer one."""
    if is_sparse(grad):
        return True
    if is_absent(grad) or dtype_of(grad) == jax.dtypes.float0:
        return False
    return param is None or (not is_absent(param) and is_inexact(param))


def no_update(grad: Any, param: Any = None) -> Any:
    """Return the update of a leaf that is not trained: zeros that `optax.apply_updates` adds without rounding."""
    if is_absent(grad):
        return grad
    if not is_absent(param):
        return jnp.zeros_like(param)
    return jnp.zeros_like(grad) if jnp.issubdtype(dtype_of(grad), jnp.integer) else jnp.zeros(jnp.shape(grad), bool)


class Gradients:
    """The leaves of a gradient tree. A `RowSparse` is one leaf, and so is an absent node."""

    def __init__(self, grads: PyTree, params: PyTree = None) -> None:
        self.paths, self.leaves, self._treedef = flatten_named(grads, RowSparse)
        self.params = [None] * len(self.leaves) if params is None else self.align(params, "params")

    def __iter__(self) -> Iterator[tuple[Path, Any, Any]]:
        return zip(self.paths, self.leaves, self.params, strict=True)

    def align(self, tree: PyTree, name: str) -> list[Any]:
        """Return what `tree` holds at each leaf."""
        try:
            return self._treedef.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(
                f"The gradients and {name} have different structures. Make both from the same parameters. {error}"
            ) from None

    def unflatten(self, leaves: Sequence[Any]) -> PyTree:
        return self._treedef.unflatten(leaves)

    def rebuild(self, results: Sequence[Any]) -> PyTree:
        """Return a tree of `results`, where None stands for a leaf that is not trained."""
        leaves = zip(results, self.leaves, self.params, strict=True)
        return self.unflatten([no_update(grad, param) if x is None else x for x, grad, param in leaves])

    def results_for(self, given: Sequence[Any], updates: PyTree) -> list[Any]:
        """Return an inner transform's answer to `rebuild(given)`, less what it made of the untrained leaves."""
        return [None if x is None else update for x, update in zip(given, self.align(updates, "updates"), strict=True)]

    def all_finite(self) -> Array:
        finite = jnp.asarray(True)
        for _, grad, param in self:
            if is_sparse(grad):
                rows = jnp.isfinite(grad.values).all(axis=range(1, grad.values.ndim))
                finite &= jnp.all(rows | ~is_row(grad))
            elif is_trained(grad, param):
                finite &= jnp.isfinite(grad).all()
        return finite

    def refuse_rows(self, who: str, remedy: str) -> None:
        for path, grad, _ in self:
            if is_sparse(grad):
                raise TypeError(f"{describe(path, 'grads')} is a RowSparse, which {who} does not take. {remedy}")


def check_shapes(path: Path, grad: Any, *held: Any) -> None:
    """Refuse a gradient whose shape is not that of the arrays `held` for it."""
    for x in held:
        if not is_absent(x):
            check_state_fits(describe(path), jnp.shape(x), grad.shape if is_sparse(grad) else jnp.shape(grad))
