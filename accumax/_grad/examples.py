"""A weighted batch, or the chosen part of one, cut into microbatches."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._split.microbatches import Microbatch, Microbatches
from accumax._util.dtypes import widen
from accumax._util.leading_axis import along_rows, batch_size, join_runs, put_rows, split_runs, take_rows, where_rows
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
    coupled: bool = False  # The examples see each other, so the loss gets the batch as it is.
    has_bad_weight: Array | bool = False  # Negative or not finite, even if that example was not chosen.
    rows: Array | None = None  # Where each example is in `batch`, if they are not all of it in order.

    @classmethod
    def of(cls, batch: PyTree, weights: ArrayLike | None, coupled: bool = False) -> "Examples":
        batch = jax.tree.map(jnp.asarray, batch)
        if weights is None:
            return cls(batch, batch_size(batch), None, coupled)
        weights = widen(weights)
        return cls(batch, batch_size(batch), weights, coupled, ~jnp.all(jnp.isfinite(weights) & (weights >= 0)))

    @property
    def has_stand_ins(self) -> bool:
        return self.weights is not None and not self.coupled and self.size > 0

    def microbatches(self, size: int | None) -> Microbatches:
        return Microbatches.of(self.batch, self.size, size)

    def choose(self, rows: Array, valid: Array) -> "Examples":
        if self.coupled:
            times = put_rows(jnp.zeros(self.size, jnp.float32), rows, valid, add=True)
            weights = (
                times
                if self.weights is None
                else self.weights * along_rows(times, self.weights).astype(self.weights.dtype)
            )
            return dataclasses.replace(self, weights=weights)
        weights = widen(valid) if self.weights is None else where_rows(valid, take_rows(self.weights, rows))
        return dataclasses.replace(self, size=rows.size, weights=weights, rows=rows)

    def cutter(self, runs: int) -> "Cutter":
        source = self.batch if self.rows is None else self.rows
        if not self.has_stand_ins or self.weights is None or runs == 1:
            return Cutter(self, source, None)
        first = jnp.argmax(has_weight(self.weights))[None]
        return Cutter(self, source, jax.tree.map(functools.partial(take_rows, ids=first), source))


@dataclasses.dataclass(frozen=True)
class Cutter:
    """Gives the batch and the weights of each microbatch.

    A weight of 0 cannot cancel a NaN in the backward pass, so the loss must not see a weightless example at all. The
    other examples of its run stand in for it, in turn, which moves nothing between devices.
    """

    examples: Examples
    source: PyTree  # The batch, or the rows that are chosen from it.
    spare: PyTree  # One example of the source that has weight, for a run that has none.

    def __call__(self, microbatch: Microbatch) -> tuple[PyTree, Array | None]:
        part, weights = microbatch.of((self.source, self.examples.weights))
        if self.examples.has_stand_ins:
            real = split_runs(has_weight(weights), microbatch.runs)
            shown = jax.vmap(_stand_ins)(real)
            part = jax.tree.map(lambda x: _take_within_runs(x, shown), part)
            if self.spare is not None:
                has_real = join_runs(jnp.broadcast_to(real.any(axis=1, keepdims=True), real.shape))
                part = jax.tree.map(functools.partial(where_rows, has_real), part, self.spare)
        if self.examples.rows is not None:
            part = jax.tree.map(lambda x: _take_chosen(x, part, microbatch), self.examples.batch)
        return part, weights


def _stand_ins(real: Array) -> Array:
    turn = jnp.cumsum(~real, dtype=jnp.int32) % jnp.maximum(real.sum(dtype=jnp.int32), 1)
    return jnp.where(real, jnp.arange(real.size, dtype=jnp.int32), jnp.argsort(~real)[turn].astype(jnp.int32))


def _take_within_runs(x: Array, shown: Array) -> Array:
    runs = split_runs(x, len(shown))
    return join_runs(jax.vmap(take_rows)(runs, along_rows(shown, runs).reshape(shown.shape)))


def _take_chosen(x: Array, rows: Array, microbatch: Microbatch) -> Array:
    chosen = take_rows(x, rows, spread=True)
    if microbatch.runs == 1 or not mesh_of(x).auto_axes or len(x) % microbatch.runs or len(x) < microbatch.size:
        return chosen
    return sharded_like(chosen, microbatch._replace(start=0).of(x), rows >= 0)
