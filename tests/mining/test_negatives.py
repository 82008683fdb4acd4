import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from accumax import hard_negatives
from benchmarks.hlo import COLLECTIVES, Program
from tests.helpers import compiled, scratch

RNG = np.random.default_rng(0)
# Small whole numbers have exact dot products, and many ties.
QUERIES, CORPUS = np.float32(RNG.integers(-3, 4, (5, 32))), np.float32(RNG.integers(-2, 3, (200, 32)))
CORPUS[17] = np.nan
POSITIVES = np.array([[3, 150], [199, -1], [-1, -1], [0, 0], [-1, 42]])


def brute_force(k, positives=None, relative_margin=None, skip_top=0):
    rows = []
    for i, scores in enumerate(QUERIES @ CORPUS.T):
        right = [] if positives is None else [j for j in np.ravel(positives[i]) if j >= 0]
        limit = np.inf
        if relative_margin is not None and right:
            limit = scores[right].min() - relative_margin * abs(scores[right].min())
        ranked = sorted(
            (j for j in range(len(CORPUS)) if j not in right and scores[j] <= limit), key=lambda j: -scores[j]
        )
        rows.append((ranked[skip_top:] + [-1] * k)[:k])
    return np.array(rows)


def assert_exact(found, expected):
    np.testing.assert_array_equal(found.indices, expected)
    np.testing.assert_array_equal(found.valid, expected >= 0)
    scores = np.take_along_axis(QUERIES @ CORPUS.T, expected, axis=1)
    np.testing.assert_array_equal(found.scores, np.where(expected >= 0, scores, -np.inf))


@pytest.mark.parametrize("size", [None, 1, 64])
@pytest.mark.parametrize(
    "options",
    [
        {"k": 4},
        {"k": 250, "positives": POSITIVES[:, 0]},
        {"k": 6, "positives": POSITIVES, "relative_margin": 0.25, "skip_top": 2},
        {"k": 3, "positives": POSITIVES, "relative_margin": 0},
    ],
)
def test_the_negatives_are_those_of_brute_force(options, size):
    search = jax.jit(functools.partial(hard_negatives, size=size, **options))
    assert_exact(search(QUERIES, CORPUS.astype(jnp.bfloat16)), brute_force(**options))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_corpus_is_searched_where_it_is(kind):
    options = {"k": 6, "positives": POSITIVES, "relative_margin": 0.25}
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        args = jax.device_put(QUERIES, P()), jax.device_put(CORPUS, P("data"))
        program = compiled(functools.partial(hard_negatives, size=64, **options), *args)
        assert_exact(program(*args), brute_force(**options))
    assert all(x.elements < CORPUS.size / 8 for x in Program(program).everywhere(*COLLECTIVES))
    # Each document is multiplied by every query, and by the direction that tells a copy of a positive.
    assert Program(program).operations() < 0.4 * 2 * CORPUS.size * (len(QUERIES) + 1)


@pytest.mark.counts
def test_memory_follows_the_size_and_not_the_corpus():
    def needed(documents, size):
        shapes = (jax.ShapeDtypeStruct((n, 32), jnp.float32) for n in (64, documents))
        return scratch(functools.partial(hard_negatives, k=8, size=size), *shapes)

    assert needed(10**7, 1000) == needed(10**5, 1000) < needed(10**5, 10_000) / 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k=0 is not allowed"),
        ({"skip_top": -1}, "skip_top=-1 is not allowed"),
        ({"relative_margin": 0.05}, "Pass positives="),
        ({"relative_margin": -1, "positives": POSITIVES}, "relative_margin=-1"),
        ({"positives": POSITIVES[:2]}, r"Pass integers of shape \(5,\)"),
        ({"positives": POSITIVES + 1}, "positives holds 200"),
        ({"corpus": CORPUS[:, :3]}, r"corpus \(200, 3\)"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        hard_negatives(**{"queries": QUERIES, "corpus": CORPUS, "k": 2} | options)


def test_no_copy_of_a_positive_is_mined():
    documents = np.random.default_rng(0).standard_normal((500, 32), np.float32)
    queries, positives = documents + np.float32(0.1), jnp.arange(500)  # A JAX array, which the search closes over.
    search = jax.jit(lambda *args: hard_negatives(*args, 1, positives=positives, relative_margin=0))
    found = search(queries, np.concatenate([documents, documents]))
    assert found.valid.all()
    assert not (found.indices[:, 0] % 500 == positives).any()


@pytest.mark.counts
def test_no_kernel_compares_every_document_with_every_positive():
    shapes = [jax.ShapeDtypeStruct((n, 32), jnp.float32) for n in (64, 10**5)]
    search = lambda queries, corpus, positives: hard_negatives(queries, corpus, 8, positives=positives)
    program = Program(compiled(search, *shapes, jnp.zeros((64, 200), int)))
    assert max(x.elements for x in program.everywhere("compare")) < 2 * 64 * 4096
