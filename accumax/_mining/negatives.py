"""`hard_negatives`: for each query, the wrong documents of a corpus that score highest."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._mining.selectors import best_of
from accumax._util.checks import check_not_negative, check_number, is_traced, optional_count, static_count
from accumax._util.dtypes import Scalar, scalar_as, wide
from accumax._util.leading_axis import along_rows, put_rows, row_devices, split_runs, take_rows, whole_rows

_DEFAULT_SIZE = 4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Negatives:
    """The documents that `hard_negatives` found. Each field has shape (queries, k), the highest score first."""

    indices: Array
    """Rows of the corpus; -1 where `valid` is false."""
    scores: Array
    """Their dot products with the query; -inf where `valid` is false."""
    valid: Array
    """Which entries are documents. The others fill the shape when too few are eligible."""


def hard_negatives(
    queries: ArrayLike,
    corpus: ArrayLike,
    k: int,
    *,
    positives: ArrayLike | None = None,
    relative_margin: ArrayLike | None = None,
    skip_top: int = 0,
    size: int | None = None,
) -> Negatives:
    """Return each query's `k` wrong documents of the highest dot product. The search is exact.

    Ties go to the lower index, and a score that is not finite is never chosen. Under `jax.jit`, each device searches
    its own part of a corpus that is sharded by rows.

    Args:
        queries: Embeddings of shape (queries, d).
        corpus: Embeddings of shape (documents, d).
        k: Negatives for each query.
        positives: Each query's right documents, of shape (queries,) or (queries, p), padded with -1.
        relative_margin: Drop a document that scores above s - relative_margin·|s|, where s is the score of the query's
            worst positive. It is likely a right one that has no label. Even with 0, a copy of a positive is dropped.
        skip_top: Also drop this many of the best that remain.
        size: Documents to score at a time, which is what the memory follows; by default 4,096.

    Returns:
        The `Negatives`. They have no gradient.

    References:
        Moreira et al., [NV-Retriever: Improving text embedding models with effective hard-negative
        mining](https://arxiv.org/abs/2407.15831), 2024, for a threshold that follows the positive's score.

    Examples:
        >>> corpus = jnp.array([[1.0], [10.0], [9.9], [5.0]])
        >>> hard_negatives(jnp.ones((1, 1)), corpus, 2, positives=[1], relative_margin=0.05).indices.tolist()
        [[3, 0]]
    """
    k, size = static_count("k", k), optional_count("size", size) or _DEFAULT_SIZE
    check_number("skip_top", skip_top, lambda x: x >= 0 and x.is_integer(), "Use a whole number of 0 or more.")
    kept = static_count("skip_top", skip_top + k)
    queries, corpus = lax.stop_gradient((jnp.asarray(queries), jnp.asarray(corpus)))
    if queries.ndim != 2 or corpus.shape[1:] != queries.shape[1:] or not len(corpus):
        raise ValueError(
            f"queries has shape {queries.shape} and corpus {corpus.shape}. Pass shapes (queries, d) and "
            "(documents, d), with at least one document."
        )
    dtype = wide(queries.dtype, corpus.dtype)
    queries, right = whole_rows(queries, 2).astype(dtype), _checked_positives(positives, len(queries), len(corpus))

    limits = None
    if relative_margin is not None:
        check_not_negative("relative_margin", relative_margin)
        if positives is None:
            raise ValueError(f"relative_margin={relative_margin} is relative to a positive's score. Pass positives=.")
        documents = take_rows(corpus, right.ravel()).reshape(*right.shape, corpus.shape[1]).astype(dtype)
        limits = jax.vmap(_Limit.of, (0, 0, 0, None))(queries, documents, right >= 0, scalar_as(relative_margin, dtype))

    # Each run is one device's part of the corpus, or a part of that, and has a list of its own until the end.
    runs = split_runs(corpus, math.gcd(row_devices(corpus), len(corpus)))
    length = runs.shape[1]
    size = min(max(size // len(runs), 1), length)

    def search(run: Array, first: Array) -> tuple[Array, Array]:
        def add(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            start = jnp.minimum(block * size, length - size)  # The last block overlaps the one before it.
            documents = lax.dynamic_slice_in_dim(run, start, size).astype(dtype)
            ids = (first + start).astype(jnp.int32) + jnp.arange(size, dtype=jnp.int32)

            def for_query(
                best: tuple[Array, Array], query: Array, right: Array, limit: _Limit | None
            ) -> tuple[Array, Array]:
                scores = _dot(documents, query)
                eligible = (ids >= first + block * size) & jnp.isfinite(scores)
                if limit is not None:
                    eligible &= limit.admits(documents, scores)
                places = jnp.where(right >= 0, right - ids[0], -1)
                scores = put_rows(jnp.where(eligible, scores, -jnp.inf), places, jnp.full(right.shape, -jnp.inf))
                return best_of(best, scores, lambda places: ids[0] + places)

            return jax.vmap(for_query)(best, queries, right, limits)

        shape = len(queries), kept
        return lax.fori_loop(
            0, -(-length // size), add, (jnp.full(shape, -jnp.inf, dtype), jnp.full(shape, -1, jnp.int32))
        )

    firsts = along_rows(length * jnp.arange(len(runs), dtype=jnp.int32), runs).ravel()
    scores, indices = (
        whole_rows(x).swapaxes(0, 1).reshape(len(queries), len(runs) * kept) for x in jax.vmap(search)(runs, firsts)
    )
    scores, places = (x[:, kept - k :] for x in lax.top_k(scores, kept))
    return Negatives(jnp.take_along_axis(indices, places, axis=1), scores, scores > -jnp.inf)


def _dot(documents: Array, vector: Array) -> Array:
    return jnp.matmul(documents, vector, precision=lax.Precision.HIGHEST)


class _Limit(NamedTuple):
    """The highest score that a negative of one query may have, and how to know a copy of its worst positive.

    The search sums its products in another order, so a copy may score a few roundings below the positive itself. What
    tells it from a document that merely scores as much is that it also agrees in a second, arbitrary direction.
    """

    highest: Array
    positive: Array  # Its score, and its product with that direction.
    rounding: Array  # Of those two.

    @classmethod
    def of(cls, query: Array, positives: Array, is_real: Array, margin: Scalar) -> "_Limit":
        # With one more that is not real, there is a worst even of none.
        scores = jnp.append(jnp.where(is_real, _dot(positives, query), jnp.inf), jnp.inf)
        score, worst = scores.min(), jnp.pad(positives, [(0, 1), (0, 0)])[scores.argmin()]
        sizes = _dot(jnp.abs(jnp.stack([query, _direction(query)])), jnp.abs(worst))
        return cls(
            jnp.where(score == jnp.inf, score, score - margin * jnp.abs(score)),
            jnp.stack([score, _dot(worst, _direction(query))]),
            jnp.finfo(query.dtype).eps * (2 + len(query) ** 0.5) * sizes,
        )

    def admits(self, documents: Array, scores: Array) -> Array:
        marks = _dot(documents, _direction(documents[0]))
        is_copy = (jnp.abs(scores - self.positive[0]) <= self.rounding[0]) & (
            jnp.abs(marks - self.positive[1]) <= self.rounding[1]
        )
        return (scores <= self.highest) & ~is_copy


def _direction(like: Array) -> Array:
    return jnp.sin(jnp.arange(1, len(like) + 1, dtype=like.dtype))


def _checked_positives(positives: ArrayLike | None, queries: int, documents: int) -> Array:
    right = jnp.zeros((queries, 0), jnp.int32) if positives is None else jnp.asarray(positives)
    if right.ndim not in (1, 2) or len(right) != queries or not jnp.issubdtype(right.dtype, jnp.integer):
        raise ValueError(f"positives is {jax.typeof(right)}. Pass integers of shape ({queries},) or ({queries}, p).")
    last = max((np.asarray(x).max(initial=0) for x in jax.tree.leaves(positives) if not is_traced(x)), default=0)
    if last >= documents:
        raise ValueError(
            f"positives holds {last}, but the corpus has {documents} documents. Pass rows of the corpus, "
            "and pad with -1."
        )
    return whole_rows(right if right.ndim == 2 else right[:, None], 2).astype(jnp.int32)
