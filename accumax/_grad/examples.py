"""A weighted batch, the chosen part of one, and what the loss sees of an example that has no weight."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._split.slicing import Microbatch, Microbatches
from accumax._util.dtypes import is_inexact, widen
from accumax._util.leading_axis import along_rows, join_runs, leading_size, put_rows, split_runs, take_rows, where_rows
from accumax._util.sharding import mesh_of
from accumax._util.trees import PyTree
from accumax._util.xla import sharded_like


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
    has_bad_weight: Array | bool = False  # Negative or not finite, even if that example was not chosen.
    spare: PyTree = None  # Of a part of a batch: an example of the whole that can stand in for one of no weight.

    @classmethod
    def of(cls, batch: PyTree, weights: ArrayLike | None) -> "Examples":
        batch = jax.tree.map(jnp.asarray, batch)
        size = 1 if (size := leading_size(batch)) is None else size
        if weights is None:
            return cls(batch, size, None)
        weights = widen(weights)
        return cls(batch, size, weights, ~jnp.all(jnp.isfinite(weights) & (weights >= 0)))

    def masked(self, rows: Array, valid: Array) -> "Examples":
        """Return the same batch, in which only these rows have weight."""
        times = put_rows(jnp.zeros(self.size, jnp.float32), rows, valid, add=True)
        if self.weights is not None:
            times = self.weights * along_rows(times, self.weights).astype(self.weights.dtype)
        return dataclasses.replace(self, weights=times)

    def chosen(self, rows: Array, valid: Array) -> "Examples":
        """Return a batch of just these rows, spread over devices as this one is."""
        runs = Microbatches.of(self.batch, rows.size, None).runs

        def take(x: Array) -> Array:
            chosen = take_rows(x, rows, spread=True)
            if runs == 1 or not mesh_of(x).auto_axes or len(x) % runs or len(x) < rows.size:
                return chosen
            return sharded_like(chosen, Microbatch(0, 0, rows.size, runs).of(x), rows >= 0)

        weights = widen(valid) if self.weights is None else where_rows(valid, take_rows(self.weights, rows))
        return dataclasses.replace(self, batch=jax.tree.map(take, self.batch), size=rows.size, weights=weights)

    def shown(self, beside: PyTree, sees_padding: bool) -> PyTree:
        """Return what the loss sees of arrays outside the batch that have a row for each example."""
        assert self.weights is not None
        if sees_padding:
            return without_nan_padding(beside, self.weights)
        return with_stand_ins(beside, self.weights, dataclasses.replace(self, batch=beside).first_with_weight(), None)

    def first_with_weight(self) -> PyTree:
        """Return a batch of one example that has weight, if any has."""
        assert self.weights is not None
        first = jnp.argmax(has_weight(self.weights))[None]
        return jax.tree.map(lambda x: take_rows(x, first), self.batch)


def with_stand_ins(batch: PyTree, weights: Array, spare: PyTree, runs: int | None) -> PyTree:
    """Return a batch in which others stand in for the examples of no weight.

    A weight of 0 cannot cancel a NaN in the backward pass, so the loss must not see such an example at all. With
    `runs`, the other examples of its run stand in for it in turn, which keeps batch statistics near theirs and moves
    nothing between devices. Otherwise the `spare` does, which needs no other example.
    """
    real = has_weight(weights)
    if runs is not None:
        real = split_runs(real, runs)
        shown = jax.vmap(_stand_ins)(real)
        batch = jax.tree.map(lambda x: _take_within_runs(x, shown), batch)
        real = join_runs(jnp.broadcast_to(real.any(axis=1, keepdims=True), real.shape))
    return batch if runs == 1 else jax.tree.map(functools.partial(where_rows, real), batch, spare)


def without_nan_padding(batch: PyTree, weights: Array) -> PyTree:
    """Where the examples see each other, one of no weight stays in the batch, but with zeros for what is not finite."""

    def finite(x: Array) -> Array:
        return jnp.where(along_rows(has_weight(weights), x) | jnp.isfinite(x), x, 0) if is_inexact(x) else x

    return jax.tree.map(finite, batch)


def _stand_ins(real: Array) -> Array:
    turn = jnp.cumsum(~real, dtype=jnp.int32) % jnp.maximum(real.sum(dtype=jnp.int32), 1)
    return jnp.where(real, jnp.arange(real.size, dtype=jnp.int32), jnp.argsort(~real)[turn].astype(jnp.int32))


def _take_within_runs(x: Array, shown: Array) -> Array:
    runs = split_runs(x, len(shown))
    return join_runs(jax.vmap(take_rows)(runs, along_rows(shown, runs).reshape(shown.shape)))
