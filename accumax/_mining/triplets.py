"""`mine_triplets`: the chosen triplets of a batch of embeddings, in quadratic memory.

There are n³ triplets, but the k best lie in the k best (anchor, positive) pairs, where a pair is as good as its best
triplet. So the pairs are ranked first, and only the negatives of the chosen pairs are ever listed.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._mining.selectors import Selector, TopK, best_of, fixed_top_k
from accumax._util.checks import check_choice, check_number
from accumax._util.dtypes import Scalar, scalar_as, wide, widen
from accumax._util.leading_axis import where_rows, whole_rows
from accumax._util.sums import power_of_two_near

Distance = Literal["euclidean", "squared", "cosine"]

# The elements that one step over a block of anchors works on. A CPU wants the differences between embeddings to stay in
# its cache. An accelerator never stores those, and wants few kernels, so there only the distances count.
_CACHED, _LAUNCHED = 2**19, 2**23


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Triplets:
    """The triplets that `mine_triplets` chose, the chosen first."""

    indices: Array
    """Of shape (k, 3): the anchor, the positive and the negative. Zeros where `valid` is false."""
    losses: Array
    """d(a, p) - d(a, n) + margin, not clamped at 0, and differentiable. 0 where `valid` is false, and NaN if the
    model has diverged: no embedding is finite, or one is so large that its distances overflow."""
    valid: Array
    """Which entries are chosen. The others fill the shape when too few triplets are eligible."""


def mine_triplets(
    embeddings: ArrayLike,
    labels: ArrayLike,
    select: Selector,
    *,
    margin: ArrayLike,
    per: Literal["anchor", "pair"] | None = "pair",
    distance: Distance = "euclidean",
    valid: ArrayLike | None = None,
    key: Array | None = None,
    references: ArrayLike | None = None,
    reference_labels: ArrayLike | None = None,
    reference_valid: ArrayLike | None = None,
) -> Triplets:
    """Choose among all triplets of a batch, by their loss d(anchor, positive) - d(anchor, negative) + margin.

    A positive is another example with the anchor's label, and a negative is one with another label. The choice is
    exact, and ties go to the lowest indices. The losses are differentiable, so call this inside your loss.

    Args:
        embeddings: Of shape (n, d). One that is not finite is never chosen.
        labels: Of shape (n,).
        select: `hardest(k)` or `random_hard(k)`, with their bounds. For semi-hard triplets, give `min_loss=0` and
            `max_loss=margin`.
        margin: How much farther than the positive a negative should be.
        per: `"anchor"` (batch-hard) lets each anchor give one triplet at most, `"pair"` each anchor and positive, and
            None sets no limit. `random_hard` draws the anchors or pairs uniformly, then one eligible triplet of each.
        distance: `"euclidean"`, `"squared"`, or `"cosine"`, which is 1 less the cosine.
        valid: Which examples are not padding; by default all.
        key: For `random_hard`.
        references: Of shape (m, d): another modality, or a memory of past batches. The anchors then come from
            `embeddings`, and the positives and the negatives from these, which the last two columns of `indices` count.
            The cost follows n · m. An anchor that is among them is its own positive.
        reference_labels: Of shape (m,).
        reference_valid: Which references are not padding; by default all.

    Returns:
        The `Triplets`.

    References:
        Schroff et al., [FaceNet: A Unified Embedding for Face Recognition and
        Clustering](https://arxiv.org/abs/1503.03832), 2015.

    Examples:
        >>> points, labels = jnp.array([[0.0], [4.0], [1.0]]), jnp.array([0, 0, 1])
        >>> triplets = mine_triplets(points, labels, accumax.hardest(2), margin=0.5)
        >>> triplets.indices.tolist(), triplets.losses.tolist()
        ([[0, 1, 2], [1, 0, 2]], [3.5, 1.5])
    """
    select, k = fixed_top_k(select, "mine_triplets")
    check_number("margin", margin, math.isfinite, "Use a finite number.")
    check_choice("per", per, ("anchor", "pair", None))
    check_choice("distance", distance, ("euclidean", "squared", "cosine"))
    if select.random and key is None:
        raise ValueError("random_hard got key=None. Pass key= to mine_triplets.")
    if (references is None) != (reference_labels is None) or (references is None and reference_valid is not None):
        raise ValueError("references and reference_labels go together, and reference_valid needs both. Pass both.")
    labels, reference_labels = _comparable(labels, labels if reference_labels is None else reference_labels)
    anchors = others = _Points.of(("embeddings", "labels", "valid"), embeddings, labels, valid, distance)
    if references is not None:
        names = "references", "reference_labels", "reference_valid"
        others = _Points.of(names, references, reference_labels, reference_valid, distance)
        if others.points.shape[1] != anchors.points.shape[1]:
            raise ValueError(
                f"references has shape {others.points.shape} and embeddings {anchors.points.shape}. "
                "Give both one width."
            )

    if per != "anchor" and (pairs := len(anchors.points) * len(others.points)) >= 2**31:
        raise ValueError(
            f"{len(anchors.points):,} embeddings make {pairs:,} pairs, and with per={per!r} the limit is 2**31. Mine "
            'in smaller batches, or pass per="anchor".'
        )

    margin = scalar_as(margin, wide(anchors.points.dtype, others.points.dtype))
    miner = _Miner(*lax.stop_gradient((anchors, others, margin)), references is None, distance, select)
    indices, chosen = _mine(miner, k, per, key)
    own, (positives, negatives) = anchors.points[indices[:, 0]], others.points[indices[:, 1:].T]
    losses = _between(own, positives, distance) - _between(own, negatives, distance) + margin
    # A model that has diverged must not pass for one that has no hard triplets left.
    has_diverged = anchors.has_diverged | others.has_diverged
    return Triplets(indices, jnp.where(has_diverged, jnp.nan, jnp.where(chosen, losses, 0)), chosen)


def _comparable(labels: ArrayLike, others: ArrayLike) -> tuple[Array, Array]:
    """Return labels as JAX arrays. Of NumPy's, which JAX might cut to 32 bits, only which are equal is kept."""
    on_host = [np.asarray(x) for x in (labels, others) if not any(isinstance(y, jax.Array) for y in jax.tree.leaves(x))]
    if all(np.array_equal(x, x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), equal_nan=True) for x in on_host):
        return jnp.asarray(labels), jnp.asarray(others)
    if len(on_host) == 1:
        raise ValueError("Some labels do not fit in 32 bits, and others are a JAX array. Pass all as NumPy arrays.")
    first, second = on_host
    # Python's numbers compare exactly, where NumPy would turn int64 beside uint64 into floats.
    numbers = np.unique(np.append(first.astype(object), second.astype(object)), return_inverse=True)[1]
    return jnp.asarray(numbers[: first.size].reshape(first.shape)), jnp.asarray(
        numbers[first.size :].reshape(second.shape)
    )


def _are_equal(x: Array, y: Array) -> Array:
    """Compare numbers. `==` casts two dtypes to one, which makes the int32 -1 equal to the uint32 2³² - 1."""
    if x.dtype == y.dtype:
        return x == y
    return (x == y.astype(x.dtype)) & (x.astype(y.dtype) == y) & ((x < 0) == (y < 0))


class _Points(NamedTuple):
    points: Array  # Zeros where they are not usable. For the cosine, of length 1.
    labels: Array
    usable: Array
    has_diverged: Array

    @classmethod
    def of(
        cls, names: tuple[str, str, str], points: ArrayLike, labels: Array, valid: ArrayLike | None, distance: Distance
    ) -> "_Points":
        points, valid = widen(points), jnp.ones(labels.shape, bool) if valid is None else jnp.asarray(valid, bool)
        if points.ndim != 2 or not points.size or not labels.shape == valid.shape == points.shape[:1]:
            raise ValueError(
                f"{names[0]} has shape {points.shape}, {names[1]} {labels.shape} and {names[2]} {valid.shape}. Pass "
                "shapes (n, d), (n,) and (n,), with n and d above 0."
            )
        points, labels, valid = whole_rows(points, 2), whole_rows(labels), whole_rows(valid)
        usable = valid & jnp.isfinite(points).all(axis=1)
        points = where_rows(usable, points)
        if distance == "cosine":
            points /= power_of_two_near(jnp.abs(points).max(axis=1, keepdims=True))  # So that no square overflows.
            length = _root(jnp.square(points).sum(axis=1, keepdims=True))
            points /= jnp.where(length > 0, length, 1)
        overflows = ~jnp.isfinite(4 * jnp.square(points).sum(axis=1)).all()
        return cls(points, labels, usable, overflows | (valid.any() & ~usable.any()))


def _root(x: Array) -> Array:
    """A square root whose gradient at 0 is 0."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def _between(x: Array, y: Array, distance: Distance) -> Array:
    if distance == "cosine":
        return 1 - (x * y).sum(axis=-1)
    # A matrix product would lose the distances between close points to cancellation.
    squared = jnp.square(x - y).sum(axis=-1)
    return squared if distance == "squared" else _root(squared)


class _Miner(NamedTuple):
    anchors: _Points
    others: _Points  # The positives and the negatives.
    margin: Scalar
    are_the_same: bool
    distance: Distance
    select: TopK

    def are_alike(self, anchor: Array) -> Array:
        return _are_equal(self.others.labels, self.anchors.labels[anchor])

    def distances(self, anchor: Array) -> tuple[Array, Array]:
        """Return an anchor's distances to its positives and to its negatives. The other entries are infinite."""
        found = _between(self.anchors.points[anchor], self.others.points, self.distance)
        alike, both = self.are_alike(anchor), self.others.usable & self.anchors.usable[anchor]
        is_positive = both & alike & ((jnp.arange(len(found)) != anchor) | (not self.are_the_same))
        return jnp.where(is_positive, found, jnp.inf), jnp.where(both & ~alike, found, jnp.inf)

    def loss(self, to_positive: Array, to_negative: Array) -> Array:
        return to_positive - to_negative + self.margin

    def rank_pairs(self, to_positives: Array, to_negatives: Array) -> Array:
        """For each positive of an anchor: its highest eligible loss or, for a random choice, its eligible negatives."""
        select, n = self.select, len(to_negatives)
        if select.max_loss is None and not select.random:
            return select.mask(self.loss(to_positives, to_negatives.min()))
        # With the negatives in order of distance, a pair's losses fall, so the eligible ones are one stretch.
        ordered = _sort(to_negatives)

        def loss_at(places: Array) -> Array:
            return self.loss(
                to_positives, ordered.at[places].get(mode="fill", fill_value=jnp.inf, wrap_negative_indices=False)
            )

        start = _count_while(lambda places: ~select.is_below_max(loss_at(places)), n)
        if not select.random:
            return select.mask(loss_at(start))
        stop = _count_while(lambda places: select.is_above_min(loss_at(places)), n)
        return jnp.where(jnp.isfinite(to_positives), jnp.maximum(stop - start, 0), 0).astype(ordered.dtype)


def _sort(x: Array) -> Array:
    """Sort floats by their bits, which a CPU does several times faster."""

    def in_order(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    bits = in_order(lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}")))
    return lax.bitcast_convert_type(in_order(jnp.sort(bits, stable=False)), x.dtype)


def _count_while(holds: Callable[[Array], Array], n: int) -> Array:
    """Run n binary searches at once: for how many of the places 0, 1, ... n - 1 does each condition hold?"""

    def refine(i: Array, counts: Array) -> Array:
        more = counts + (1 << (n.bit_length() - 1 - i)).astype(jnp.int32)
        return jnp.where((more <= n) & holds(more - 1), more, counts)

    return lax.fori_loop(0, n.bit_length(), refine, jnp.zeros(n, jnp.int32))


def _mine(miner: _Miner, k: int, per: str | None, key: Array | None) -> tuple[Array, Array]:
    """Return the indices of the chosen triplets, and which are valid."""
    count, (n, width) = len(miner.anchors.points), miner.others.points.shape
    keys = jax.random.split(key, 3) if key is not None and miner.select.random else None

    def of_anchor(anchor: Array) -> tuple[Array, Array]:
        to_positives, to_negatives = miner.distances(anchor)
        return miner.rank_pairs(to_positives, to_negatives), jnp.minimum(to_positives, to_negatives)

    def in_blocks(most: int) -> tuple[Array, Array]:
        block = min(max(most, 1), count)
        ranks, distances = lax.map(of_anchor, jnp.arange(count + -count % block), batch_size=block)
        return ranks[:count], distances[:count]

    ranks, distances = lax.platform_dependent(
        cpu=lambda: in_blocks(_CACHED // (n * width)), default=lambda: in_blocks(_LAUNCHED // n)
    )
    if keys is not None:
        # Give each triplet a waiting time, and choose those that wait least. The least of c exponential times is one
        # such time over c, which ranks the pairs.
        ranks = jnp.where(ranks > 0, -jax.random.exponential(keys[0], ranks.shape, ranks.dtype) / ranks, -jnp.inf)
    pairs = jnp.arange(count * n, dtype=jnp.int32).reshape(count, n)
    if per == "anchor":
        ranks, pairs = ranks.max(axis=1), pairs[:, 0] + ranks.argmax(axis=1).astype(jnp.int32)
    if keys is not None and per is not None:
        ranks = jnp.where(ranks > -jnp.inf, jax.random.uniform(keys[1], ranks.shape, ranks.dtype), -jnp.inf)
    ranks, places = lax.top_k(ranks.ravel(), min(k, ranks.size))
    pairs, ranks = lax.sort((pairs.ravel()[places], ranks), num_keys=1)  # So that ties go to the lowest indices.

    def rank_negatives(pair: Array, rank: Array) -> Array:
        anchor, positive = jnp.divmod(pair, n)
        losses = miner.select.mask(miner.loss(distances[anchor, positive], distances[anchor]))
        eligible = (losses > -jnp.inf) & ~miner.are_alike(anchor) & (rank > -jnp.inf)
        if keys is not None:
            # The first of a pair's triplets has the pair's time. The others wait as if they had just begun.
            waits = jnp.where(
                eligible, jax.random.exponential(jax.random.fold_in(keys[2], pair), (n,), rank.dtype), jnp.inf
            )
            losses = rank - (waits - waits.min())
        losses = jnp.where(eligible, losses, -jnp.inf)
        return losses if per is None else jnp.where(jnp.arange(n) == losses.argmax(), losses, -jnp.inf)

    def add(best: tuple[Array, Array], group: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        def triplets(places: Array) -> Array:
            return jnp.stack([*jnp.divmod(group[0][places // n], n), places % n], axis=1)

        return best_of(best, jax.vmap(rank_negatives)(*group).ravel(), triplets), None

    size = min(len(pairs), max(count, _CACHED // n))  # Pairs at a time, which keeps the memory quadratic whatever k is.
    padding = (0, -len(pairs) % size)
    groups = (
        jnp.pad(pairs, padding).reshape(-1, size),
        jnp.pad(ranks, padding, constant_values=-jnp.inf).reshape(-1, size),
    )
    (ranks, indices), _ = lax.scan(add, (jnp.full(k, -jnp.inf, ranks.dtype), jnp.zeros((k, 3), jnp.int32)), groups)
    return indices, ranks > -jnp.inf
