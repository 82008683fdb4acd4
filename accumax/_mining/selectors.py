"""Selectors: which examples to train on."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._util.checks import check_function, check_number, known, optional_count, static_count
from accumax._util.dtypes import scalar_as, widen
from accumax._util.leading_axis import take_rows, where_rows, whole_rows
from accumax._util.trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """The examples that a selector chose."""

    indices: Array
    """Positions in the batch. The built-in selectors give `min(k, n)`, the chosen first."""
    valid: Array
    """Which entries of `indices` are chosen. The others fill the shape when too few examples are eligible."""
    num_eligible: Array
    """How many examples could have been chosen."""
    num_nonfinite: Array
    """How many valid examples had a NaN or infinite loss."""


class Selector(Protocol):
    """What `select=` takes: a function from per-example losses to a `Selection`.

    `valid` says which examples may be chosen (by default all), and `key` is the caller's `select_key`.
    """

    def __call__(self, losses: Array, /, *, valid: Array | None = None, key: Array | None = None) -> Selection: ...


def check_selector(select: object) -> None:
    check_function("select", select, "a selector, such as accumax.hardest(100)")


def run_selector(select: Selector, losses: Array, valid: Array | None, key: Array | None) -> Selection:
    selection = select(lax.stop_gradient(losses), valid=valid, key=key)
    if not isinstance(selection, Selection):
        raise TypeError(f"select returned a {type(selection).__name__}. Return an accumax.Selection.")
    indices, chosen = jnp.asarray(selection.indices), jnp.asarray(selection.valid, bool)
    if indices.ndim != 1 or chosen.shape != indices.shape:
        raise ValueError(
            f"select returned indices {indices.shape} and valid {chosen.shape}. Both must have shape (k,)."
        )
    return dataclasses.replace(selection, indices=indices, valid=chosen)


@dataclasses.dataclass(frozen=True)
class TopK:
    """Chooses the k eligible examples of the highest priority: their loss, or a random number."""

    k: int | None
    min_loss: ArrayLike | None
    max_loss: ArrayLike | None
    random: bool
    fraction: Fraction | None = None  # Of the batch, in place of k.
    skip_fraction: Fraction = Fraction(0)

    def is_above_min(self, losses: Array) -> Array:
        return losses > (-jnp.inf if self.min_loss is None else scalar_as(self.min_loss, losses.dtype))

    def is_below_max(self, losses: Array) -> Array:
        return losses < (jnp.inf if self.max_loss is None else scalar_as(self.max_loss, losses.dtype))

    def mask(self, losses: Array) -> Array:
        """Return the losses that are finite and within the bounds, and -inf for the others."""
        return jnp.where(self.is_above_min(losses) & self.is_below_max(losses), _without_signed_zero(losses), -jnp.inf)

    def _after_skipping(self, losses: Array, valid: Array) -> Array:
        """Drop the hardest share of the valid examples. A loss that is not finite counts as the hardest."""
        counts = np.arange(len(losses) + 1) * self.skip_fraction.numerator // self.skip_fraction.denominator
        hardness = jnp.where(valid, jnp.where(jnp.isfinite(losses), _without_signed_zero(losses), jnp.inf), -jnp.inf)
        _, hardest_first = lax.top_k(hardness, int(counts[-1]))
        return valid.at[hardest_first].min(jnp.arange(counts[-1]) >= jnp.asarray(counts)[valid.sum()])

    def priorities(self, losses: ArrayLike, valid: ArrayLike | None, key: Array | None) -> tuple[Array, Array]:
        """Return each example's priority, which is -inf unless it is eligible, and the count of non-finite losses."""
        losses = widen(losses)
        if losses.ndim != 1:
            raise ValueError(f"losses has shape {losses.shape}. Pass one per-example loss each, of shape (n,).")
        valid = jnp.ones(losses.shape, bool) if valid is None else jnp.asarray(valid, bool)
        if valid.shape != losses.shape:
            raise ValueError(f"valid has shape {valid.shape} and losses {losses.shape}. Pass one flag for each loss.")
        losses, valid = whole_rows(losses), whole_rows(valid)
        num_nonfinite = jnp.sum(valid & ~jnp.isfinite(losses), dtype=jnp.int32)
        priority = self.mask(losses)
        eligible = (self._after_skipping(losses, valid) if self.skip_fraction else valid) & (priority > -jnp.inf)
        if self.random and key is None:
            raise ValueError("random_hard got key=None. Pass key= to it or to HardPool.add, select_key= elsewhere.")
        if self.random and key is not None:
            priority = jax.random.uniform(key, losses.shape, jnp.float32)
        return jnp.where(eligible, priority, -jnp.inf), num_nonfinite

    def __call__(self, losses: ArrayLike, *, valid: ArrayLike | None = None, key: Array | None = None) -> Selection:
        priority, num_nonfinite = self.priorities(losses, valid, key)
        k = self.k or math.ceil((self.fraction or 1) * priority.size)
        top, indices = lax.top_k(priority, min(k, priority.size))
        return Selection(indices, top > -jnp.inf, jnp.sum(priority > -jnp.inf, dtype=jnp.int32), num_nonfinite)


def _without_signed_zero(x: Array) -> Array:
    return jnp.where(x == 0, 0, x)  # top_k would rank 0.0 above -0.0.


def fixed_top_k(select: Selector, who: str) -> tuple[TopK, int]:
    """Refuse a selector that must see all its examples at once, and return it with its k."""
    if not isinstance(select, TopK):
        raise TypeError(
            f"select={select!r} cannot be continued part by part, as {who} needs. Use hardest or random_hard."
        )
    if select.k is None or select.skip_fraction:
        raise ValueError(
            f"{who} never sees all the losses at once, so it cannot take a fraction= or a skip_fraction= of them. Give "
            "hardest a k, and max_loss= to leave out the very hardest."
        )
    return select, select.k


def best_of(best: tuple[Array, PyTree], priorities: Array, items_at: Callable[[Array], PyTree]) -> tuple[Array, PyTree]:
    """Continue a list of the k highest priorities, and their items, with more candidates. Ties go to the earlier."""
    old_priorities, old_items = best
    k = len(old_priorities)
    top, order = lax.top_k(
        jnp.concatenate([old_priorities, _without_signed_zero(priorities).astype(old_priorities.dtype)]), k
    )
    # An empty place comes before every candidate of priority -inf, so none of those gets in.
    new_items = items_at(jnp.maximum(order - k, 0))
    return top, jax.tree.map(lambda old, new: where_rows(order < k, take_rows(old, order), new), old_items, new_items)


def _share(name: str, value: float, holds: Callable[[float], bool], remedy: str) -> Fraction:
    check_number(name, value, holds, remedy)
    if (number := known(value)) is None:
        raise TypeError(f"{name} is traced, but it decides a shape. Pass a Python number.")
    return Fraction(number).limit_denominator(10**6) or Fraction(number)  # A tenth of 30 must be 3, not just over.


def _top_k(k: int | None, min_loss: ArrayLike | None, max_loss: ArrayLike | None, random: bool) -> TopK:
    def bound(name: str, value: ArrayLike | None) -> ArrayLike | None:
        if value is None:
            return None
        check_number(name, value, lambda x: not math.isnan(x), "Use a number, or None for no bound.")
        # As a Python number it is hashable, which the static half of a HardPool must be.
        return value if known(value) is None else known(value)

    low, high = bound("min_loss", min_loss), bound("max_loss", max_loss)
    if isinstance(low, float) and isinstance(high, float) and low >= high:
        raise ValueError(f"min_loss={min_loss} and max_loss={max_loss} leave no loss between them. Lower min_loss.")
    return TopK(optional_count("k", k), low, high, random)


def hardest(
    k: int | None = None,
    *,
    fraction: float | None = None,
    skip_fraction: float = 0,
    min_loss: ArrayLike | None = None,
    max_loss: ArrayLike | None = None,
) -> Selector:
    """Return a selector of the `k` highest losses. Ties go to the lower index, and a non-finite loss is never chosen.

    A selector is called as `selector(losses, *, valid=None, key=None)` and returns a `Selection`.

    Args:
        k: The most examples to choose.
        fraction: In place of `k`: a share of the batch, rounded up.
        skip_fraction: First drop this share of the valid examples, rounded down, hardest first. Under label noise
            those are mostly the wrong labels.
        min_loss: Only a loss strictly above this is eligible.
        max_loss: Only a loss strictly below this is eligible. For semi-hard triplets, use `min_loss=0` and the margin.

    Returns:
        A `Selector`.

    Examples:
        >>> hardest(2)(jnp.array([1.0, 9.0, jnp.nan, 8.0])).indices.tolist()
        [1, 3]
    """
    if (k is None) == (fraction is None):
        raise ValueError(f"k={k} and fraction={fraction} do not say how many to choose. Give one of the two.")
    share = None if fraction is None else _share("fraction", fraction, lambda x: 0 < x <= 1, "Use a share in (0, 1].")
    skipped = _share("skip_fraction", skip_fraction, lambda x: 0 <= x < 1, "Use a share in [0, 1).")
    return dataclasses.replace(_top_k(k, min_loss, max_loss, random=False), fraction=share, skip_fraction=skipped)


def random_hard(k: int, *, min_loss: ArrayLike | None = 0.0, max_loss: ArrayLike | None = None) -> Selector:
    """Return a selector of `k` examples, drawn uniformly and without replacement from the eligible. It needs a key.

    Args:
        k: The most examples to choose.
        min_loss: Only a loss strictly above this is eligible.
        max_loss: Only a loss strictly below this is eligible.

    Returns:
        A `Selector`.

    Examples:
        >>> selection = random_hard(3)(jnp.array([0.0, 2.0, 0.0, 1.0]), key=jax.random.key(0))
        >>> sorted(selection.indices[selection.valid].tolist())
        [1, 3]
    """
    return _top_k(static_count("k", k), min_loss, max_loss, random=True)
