"""The two passes of `batch_grad` over one device's examples: scoring them, and summing their gradients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._base.average import add_weighted, average, weighted
from accumax._base.batches import where_rows
from accumax._base.dtypes import dtype_of, is_inexact, wide, widen
from accumax._base.mesh import cast_like, vary, varying_axes
from accumax._base.trees import Path, PyTree, describe, flatten_named, is_absent
from accumax._containers.row_sparse import RowSparse
from accumax._gradients.examples import Examples, has_weight, spread_weights
from accumax._gradients.lookups import grad_with_rows
from accumax._gradients.pieces import Piece, check_per_example, scan_pieces


@dataclasses.dataclass(frozen=True)
class Loss:
    """The user's loss function, with the arguments that all pieces share."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    has_aux: bool
    has_state: bool

    def __call__(self, params: PyTree, batch: PyTree, piece: Piece, key: Array | None, state: PyTree) -> Any:
        """Return `(losses, aux, state)`, with the losses in float32 or wider."""
        keywords = piece.key_argument(key) | ({"state": state} if self.has_state else {})
        result = self.fn(params, batch, *self.args, **keywords)
        names = ["losses", *["aux"] * self.has_aux, *["state"] * self.has_state]
        parts = list(result) if isinstance(result, tuple) else [result]
        if len(parts) != len(names) or not hasattr(parts[0], "shape"):
            raise TypeError(
                f"loss_fn returned {jax.tree.structure(result)}, but with has_aux={self.has_aux} and "
                f"has_state={self.has_state} it must return {', '.join(names)}, where losses is a per-example array."
            )
        losses, aux = parts[0], parts[1] if self.has_aux else None
        check_per_example("The result of loss_fn", losses, piece.size, "Leave the mean to batch_grad.")
        check_per_example("aux", aux, piece.size, "Reduce info.aux afterwards.")
        if not jnp.issubdtype(losses.dtype, jnp.floating):
            raise TypeError(f"loss_fn returned losses of dtype {losses.dtype}. Return real floating losses.")
        return widen(losses), aux, parts[-1] if self.has_state else None


class Totals(NamedTuple):
    """Weighted sums, not yet divided, and what each example gave."""

    grads: PyTree  # None for a leaf that is not differentiated.
    loss: Array
    weight: Array
    per_example: tuple[Array, PyTree]  # The losses and aux.
    state: PyTree


def score(loss: Loss, params: PyTree, examples: Examples, size: int | None, key: Array | None, state: PyTree) -> Array:
    """Return each example's weighted mean loss."""
    params = lax.stop_gradient(params)

    def body(_: None, piece: Piece) -> tuple[None, Array]:
        batch, weights = examples.cut(piece)
        losses = loss(params, batch, piece, key, state)[0]
        weights, tokens = spread_weights(weights, losses), range(1, losses.ndim)
        if not tokens:  # Multiplying and dividing by a weight would round, and so break ties and bounds.
            return None, losses
        return None, average(weighted(losses, weights).sum(tokens), weights.sum(tokens))

    return scan_pieces(body, None, examples.size, size)[1]


def differentiate(
    loss: Loss,
    params: PyTree,
    tables: Sequence[Path],
    examples: Examples,
    size: int | None,
    key: Array | None,
    state: PyTree,
) -> Totals:
    paths, leaves, treedef = flatten_named(params)
    given = dict(zip(paths, leaves, strict=True))
    dense_paths = [path for path, x in given.items() if not is_absent(x) and is_inexact(x) and path not in tables]
    dense = [given[path] for path in dense_paths]

    def assemble(dense: Sequence[Any], rows: Sequence[Any], others: dict[Path, Any]) -> PyTree:
        found = others | dict(zip(dense_paths, dense, strict=True)) | dict(zip(tables, rows, strict=True))
        return treedef.unflatten([found.get(path) for path in paths])

    def body(carry: Any, piece: Piece) -> Any:
        sums, state = carry
        batch, weights = examples.cut(piece)

        def objective(dense: list[Array], rows: list[Array]) -> tuple[Array, Any]:
            losses, aux, new_state = loss(assemble(dense, rows, given), batch, piece, key, state)
            _check_not_summed(losses, {path: given[path] for path in (*dense_paths, *tables)})
            spread = spread_weights(weights, losses)
            weight = spread.sum()
            # A float16 backward pass overflows on the sum, and underflows on the mean of a whole large batch. So it
            # sees about the mean of this piece; dividing by a power of two keeps that exact.
            scale = jnp.ldexp(jnp.ones_like(weight), jnp.frexp(lax.stop_gradient(weight))[1])
            total = weighted(losses, spread).sum()
            return total / scale, (total, weight, scale, (losses, aux), new_state)

        (grads, rows), results = grad_with_rows(objective, dense, {path: given[path] for path in tables})
        total, weight, scale, per_example, new_state = results
        counts = weight > 0
        scale = jnp.where(counts, scale, 0)
        sums = [cast_like(add_weighted(x, grad, scale), x) for x, grad in zip(sums, grads, strict=True)]
        rows = [(jnp.where(counts, x.ids, -1), weighted(x.values, scale)) for x in rows]
        if weights is not None:
            per_example = jax.tree.map(lambda x: where_rows(has_weight(weights), jnp.asarray(x)), per_example)
        state = jax.tree.map(lambda new, old: _next_state(new, old, counts), new_state, state)
        return (sums, state), (total[None], weight[None], per_example, rows)

    own_axes = varying_axes(examples.batch, examples.weights)
    state = jax.tree.map(lambda x: vary(x, own_axes) if is_inexact(x) else x, state)
    sums = [jnp.zeros_like(x, wide(dtype_of(x))) for x in dense]
    (sums, state), (totals, weights, per_example, rows) = scan_pieces(body, (sums, state), examples.size, size)
    rows = [RowSparse(ids, values, len(given[path])) for path, (ids, values) in zip(tables, rows, strict=True)]
    return Totals(
        assemble(sums, rows, {path: x for path, x in given.items() if is_absent(x)}),
        totals.sum(),
        weights.sum(),
        per_example,
        state,
    )


def _next_state(new: Any, old: Any, counts: Array) -> Any:
    """A piece that is all padding leaves statistics alone. Counters and keys move on regardless."""
    new = cast_like(new, old)
    return jnp.where(counts, new, old) if is_inexact(old) else new


def _check_not_summed(losses: Array, params: dict[Path, Any]) -> None:
    for path, param in params.items():
        if axes := varying_axes(losses) - varying_axes(param):
            raise ValueError(
                f"The losses vary along {sorted(map(str, axes))} and {describe(path)} does not, so JAX would add up "
                "the devices' mean gradients. Give batch_grad that axis_name; or, for each device's own gradient, pass "
                "jax.lax.pcast(params, axis_name, to='varying')."
            )
