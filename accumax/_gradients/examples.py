"""A weighted batch, or the chosen part of one, cut into pieces."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from accumax._base.batches import along_rows, batch_size, where_rows
from accumax._base.dtypes import widen
from accumax._base.mesh import take_rows, whole_rows
from accumax._base.trees import PyTree
from accumax._gradients.pieces import Piece


def has_weight(weights: Array) -> Array:
    """Return which examples have any weight above 0."""
    return jnp.any(weights > 0, axis=range(1, weights.ndim))


def spread_weights(weights: Array | None, losses: Array) -> Array:
    """Return a weight for each loss, in the dtype of the losses."""
    if weights is None:
        return jnp.ones_like(losses)
    if losses.shape[: weights.ndim] != weights.shape:
        raise ValueError(
            f"weights has shape {weights.shape} and the losses {losses.shape} for the same examples. The weights must "
            "cover the leading axes of the losses: one for each example, or for each token."
        )
    return jnp.ones_like(losses) * along_rows(weights, losses).astype(losses.dtype)


@dataclasses.dataclass(frozen=True)
class Examples:
    batch: PyTree
    size: int
    weights: Array | None
    rows: Array | None = None  # Where each example is in `batch`, if they are not all of it in order.

    @classmethod
    def of(cls, batch: PyTree, weights: Any) -> "Examples":
        size = batch_size(batch)
        if weights is not None:
            weights = jnp.asarray(weights)
            if weights.shape[:1] != (size,):
                raise ValueError(f"weights has shape {weights.shape} for {size} examples. Pass shape ({size}, ...).")
            weights = whole_rows(weights)
        return cls(jax.tree.map(jnp.asarray, batch), size, weights)

    def has_bad_weight(self) -> Array:
        if self.weights is None:
            return jnp.asarray(False)
        return ~jnp.all(jnp.isfinite(self.weights) & (widen(self.weights) >= 0))

    def choose(self, rows: Array, valid: Array) -> "Examples":
        weights = valid if self.weights is None else where_rows(valid, take_rows(self.weights, rows))
        return Examples(self.batch, rows.size, weights, rows)

    def cut(self, piece: Piece) -> tuple[PyTree, Array | None]:
        """Return the batch and the weights of a piece.

        A weight of 0 cannot cancel a NaN in the backward pass, so the loss must not see a weightless example at all.
        The piece's other examples stand in for them, in turn.
        """
        if self.weights is None or not piece.size:
            return piece.of(self.batch), None
        weights = widen(piece.of(self.weights))
        real, own = has_weight(weights), jnp.arange(piece.size, dtype=jnp.int32)
        turn = jnp.cumsum(~real, dtype=jnp.int32) % jnp.maximum(real.sum(dtype=jnp.int32), 1)
        shown = jnp.where(real, own, jnp.argsort(~real)[turn].astype(jnp.int32))
        rows = piece.start + shown if self.rows is None else piece.of(self.rows)[shown]
        return jax.tree.map(lambda x: take_rows(x, rows, spread=True), self.batch), weights
