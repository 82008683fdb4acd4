"""A gradient tree as every transform sees it: leaf by leaf, beside the parameters."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from accumax._sparse.row_sparse import RowSparse, is_row, is_sparse
from accumax._util.checks import check_state_fits
from accumax._util.dtypes import dtype_of, is_inexact
from accumax._util.sums import Rows, Term, weighted
from accumax._util.trees import Path, PyTree, arrays_of, describe, flatten_named, is_absent

Gradient: TypeAlias = Array | RowSparse
"""The gradient of one parameter, or its update."""

Result = TypeVar("Result")

OVERWRITE_WITH_GRADIENT = "_overwrite_with_gradient"
"""Flax's collection for variables, such as the scales of an fp8 layer, whose "gradient" is their next value."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FilledSum:
    """Stands in the place of a gradient that a backward pass has added straight into the sum of a window."""

    total: Array


class Leaf(NamedTuple):
    """One leaf of the gradients. A `RowSparse` is one leaf, and so is an absent node."""

    path: Path
    grad: PyTree
    param: PyTree  # None if the caller gave no parameters.

    @property
    def is_trained(self) -> bool:
        """Tell a leaf that moves from an absent, float0 or integer one."""
        if isinstance(self.grad, RowSparse | FilledSum):
            return True
        if is_absent(self.grad) or dtype_of(self.grad) == jax.dtypes.float0:
            return False
        return self.param is None or (not is_absent(self.param) and is_inexact(self.param))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grad.shape if is_sparse(self.grad) else jnp.shape(self.grad)

    def no_update(self) -> PyTree:
        """Return the update of a leaf that is not trained: zeros that `optax.apply_updates` adds without rounding."""
        if is_absent(self.grad):
            return self.grad
        if not is_absent(self.param):
            return jnp.zeros_like(self.param)
        is_integer = jnp.issubdtype(dtype_of(self.grad), jnp.integer)
        return jnp.zeros_like(self.grad) if is_integer else jnp.zeros(self.shape, bool)

    def check_shapes(self, *stored: PyTree) -> None:
        """Refuse a gradient whose shape is not that of the parameter, and of the arrays `stored` for it."""
        for x in (*stored, self.param):
            if not is_absent(x):
                check_state_fits(describe(self.path), jnp.shape(x), self.shape)


class Gradients:
    """The leaves of a gradient tree. Whatever is computed for some of them is kept in a dict, by path."""

    def __init__(self, grads: PyTree, params: PyTree = None) -> None:
        found, self._treedef = flatten_named(grads, RowSparse, FilledSum)
        self._paths = list(found)
        self.params = arrays_of(params)
        aligned = {} if params is None else self.align(self.params, "params")
        self._leaves = [Leaf(path, grad, aligned.get(path)) for path, grad in found.items()]
        for path, grad, param in self._leaves:
            if not (is_absent(grad) or is_absent(param) or jax.tree_util.all_leaves([param])):
                raise _other_structure("params", f"{describe(path)} is a {type(param).__name__}.")

    def __iter__(self) -> Iterator[Leaf]:
        return iter(self._leaves)

    def align(self, tree: PyTree, name: str) -> dict[Path, PyTree]:
        """Return what `tree` has at each leaf."""
        try:
            return dict(zip(self._paths, self._treedef.flatten_up_to(tree), strict=True))
        except ValueError as error:
            raise _other_structure(name, str(error)) from None

    def map(self, fn: Callable[..., Result | None], *states: PyTree) -> dict[Path, Result]:
        """Return `fn(leaf, *what each state has there)` for each trained leaf. A result of None is left out."""
        aligned = [self.align(state, "the state") for state in states]
        results = {leaf.path: fn(leaf, *(x[leaf.path] for x in aligned)) for leaf in self if leaf.is_trained}
        return {path: result for path, result in results.items() if result is not None}

    def tree(self, values: Mapping[Path, PyTree]) -> PyTree:
        """Return a tree of gradients or updates. A leaf that `values` lacks gets one that moves nothing."""
        return self._treedef.unflatten([values[x.path] if x.path in values else x.no_update() for x in self])

    def replace(self, tree: PyTree, values: Mapping[Path, PyTree]) -> PyTree:
        """Return a tree that is shaped like the parameters, with `values` in place of some leaves."""
        return self._treedef.unflatten((self.align(tree, "the state") | dict(values)).values())

    def pick(self, updates: PyTree, given: Mapping[Path, object]) -> dict[Path, Gradient]:
        """Return an inner transform's answer to `tree(given)`, less what it made of the other leaves."""
        return {path: x for path, x in self.align(updates, "updates").items() if path in given}

    def shapes(self) -> PyTree:
        """Return the parameters; without them, the gradients, with the shape of its table for each `RowSparse`."""
        if self.params is not None:
            return self.params
        tables = {x.path: jax.ShapeDtypeStruct(x.shape, x.grad.values.dtype) for x in self if is_sparse(x.grad)}
        return self.tree({x.path: x.grad for x in self} | tables)

    def all_finite(self) -> Array:
        def is_finite(leaf: Leaf) -> Array:
            if not is_sparse(leaf.grad):
                return jnp.isfinite(leaf.grad).all()
            rows = jnp.isfinite(leaf.grad.values).all(axis=range(leaf.grad.ids.ndim, leaf.grad.values.ndim))
            return jnp.all(rows | ~is_row(leaf.grad))

        return jnp.all(jnp.array(list(self.map(is_finite).values()), bool))

    def refuse_rows(self, who: str, remedy: str) -> None:
        for path, grad, _ in self:
            if is_sparse(grad):
                raise TypeError(f"{describe(path, 'grads')} is a RowSparse, which {who} does not take. {remedy}")


def _other_structure(name: str, detail: str) -> ValueError:
    return ValueError(
        f"The gradients and {name} have different structures. Make both from the same parameters; a transformation "
        f"whose parameters have a structure of their own, as optax.lookahead's do, goes outside accumax's. {detail}"
    )


def refuse_overwritten(who: str, params: PyTree, remedy: str) -> None:
    """Refuse variables whose gradient is their next value: a sum or a mean of such values means nothing."""
    for path in flatten_named(params)[0]:
        if OVERWRITE_WITH_GRADIENT in path:
            raise ValueError(f"The gradient of {describe(path)} is its next value, which {who} would corrupt. {remedy}")


def weighted_rows(grad: RowSparse, factor: Array) -> RowSparse:
    """Scale the rows. A gradient that weighs nothing touches none."""
    return RowSparse(jnp.where(factor != 0, grad.ids, -1), weighted(grad.values, factor), grad.num_rows)


def as_term(grad: Gradient) -> Term:
    return Rows(grad.ids, grad.values) if isinstance(grad, RowSparse) else grad
