import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import accumax
from accumax import hardest, mine_triplets, random_hard
from benchmarks.hlo import Program
from tests.helpers import ON_A_GPU, assert_close, compiled, crossed, normal, reference_cases, scratch

N = 9
LABELS = np.array([0, 1, 0, 2, 1, 0, 0, 3, 1])
PADDED = np.arange(N) % 4 > 0
GRID = np.float32(np.random.default_rng(0).integers(-1, 2, (N, 2)))
DATA = {
    "random": (normal(0, N, 3), LABELS, np.ones(N, bool)),
    "padding": (np.where(PADDED[:, None], normal(1, N, 3), np.nan), LABELS, PADDED),
    "ties": (np.pad(GRID, ((0, 0), (0, 1))), LABELS, np.ones(N, bool)),
    "equal embeddings": (np.ones((N, 3), np.float32), LABELS, np.ones(N, bool)),
    "one class": (normal(2, N, 3), 0 * LABELS, np.ones(N, bool)),
    "classes of one": (normal(2, N, 3), np.arange(N), np.ones(N, bool)),
}


def brute_force(points, labels, valid, distance, margin, min_loss=-np.inf, max_loss=np.inf):
    """Return the loss of every eligible triplet, hardest first and then by index."""
    points = np.float64(points)
    if distance == "cosine":
        unit = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)
        d = 1 - unit @ unit.T
    else:
        d = np.square(points[:, None] - points).sum(axis=-1) ** (0.5 if distance == "euclidean" else 1)
    triplets = itertools.permutations(np.flatnonzero(valid).tolist(), 3)
    losses = {(a, p, n): d[a, p] - d[a, n] + margin for a, p, n in triplets if labels[a] == labels[p] != labels[n]}
    return dict(sorted((x for x in losses.items() if min_loss < x[1] < max_loss), key=lambda x: (-x[1], x[0])))


def one_for_each(losses, per):
    first = {}
    for triplet in losses:
        first.setdefault(triplet[: {"anchor": 1, "pair": 2, None: 3}[per]], triplet)
    return list(first.values())


def chosen(triplets):
    return list(map(tuple, np.asarray(triplets.indices)[np.asarray(triplets.valid)].tolist()))


@crossed(
    per=["anchor", "pair", None],
    distance=["euclidean", "squared", "cosine"],
    bounds=[{}, {"min_loss": 0.01, "max_loss": 1.6}],
)
def test_the_choice_is_that_of_brute_force(per, distance, bounds):
    k = 40 if bounds else 5
    mine = jax.jit(
        lambda x, y, valid: mine_triplets(
            x, y, hardest(k, **bounds), margin=0.5, per=per, distance=distance, valid=valid
        )
    )
    for name, data in DATA.items():
        found, losses = mine(*data), brute_force(*data, distance, 0.5, **bounds)
        expected = one_for_each(losses, per)[:k]
        assert found.indices.shape == (k, 3)
        assert_close(found.losses, np.pad([losses[x] for x in expected], (0, k - len(expected))), atol=1e-5)
        assert_close(np.array([losses[x] for x in chosen(found)]), np.array([losses[x] for x in expected]), atol=1e-5)
        if name != "ties" or distance == "squared":  # Only there is every tie exact in floating point.
            assert chosen(found) == expected


@pytest.mark.parametrize(
    "case", [*reference_cases("pytorch_metric_learning_miners"), *reference_cases("pytorch_metric_learning_references")]
)
def test_the_triplets_are_those_of_pytorch_metric_learning(case):
    margin = case["margin"]
    bounds = {"semihard": (0, margin), "hard": (margin, None), "all": (0, None), "batch_hard": (None, None)}[
        case["kind"]
    ]
    select, per = (
        hardest(500, min_loss=bounds[0], max_loss=bounds[1]),
        "anchor" if case["kind"] == "batch_hard" else None,
    )
    mine = jax.jit(lambda data: mine_triplets(select=select, margin=margin, per=per, distance=case["distance"], **data))
    data = {x: np.array(case[x]) for x in ("embeddings", "labels", "references", "reference_labels") if x in case}
    assert sorted(chosen(mine(data))) == sorted(map(tuple, case["triplets"]))


@pytest.mark.parametrize("per", ["anchor", "pair", None])
def test_random_hard_draws_uniformly_and_without_replacement(per):
    (points, labels, valid), k, draws = DATA["random"], 3, 6000
    eligible, width = (
        brute_force(points, labels, valid, "euclidean", 0.5, 0, 1.5),
        {"anchor": 1, "pair": 2, None: 3}[per],
    )
    mine = lambda key: mine_triplets(points, labels, random_hard(k, max_loss=1.5), margin=0.5, per=per, key=key)
    found = jax.jit(jax.vmap(mine))(jax.random.split(jax.random.key(0), draws))
    rows = [list(map(tuple, row)) for row in found.indices.tolist()]
    assert all(len({x[:width] for x in row}) == k for row in rows)
    counts, groups = collections.Counter(itertools.chain(*rows)), collections.Counter(x[:width] for x in eligible)
    assert set(counts) == set(eligible)
    for triplet, count in counts.items():
        expected = draws * k / len(groups) / groups[triplet[:width]]
        assert abs(count - expected) < 4.5 * expected**0.5


def test_random_hard_takes_all_when_few_are_eligible():
    found = mine_triplets(
        *DATA["padding"][:2], random_hard(99), margin=0.5, per=None, valid=PADDED, key=jax.random.key(0)
    )
    assert sorted(chosen(found)) == sorted(brute_force(*DATA["padding"], "euclidean", 0.5, 0))


@pytest.mark.parametrize("name", ["random", "padding", "equal embeddings"])
def test_the_losses_have_the_gradient_of_the_chosen_triplets(name):
    points, labels, valid = DATA[name]
    mine = lambda x: mine_triplets(x, labels, hardest(200), margin=0.5, valid=valid)
    expected = np.zeros((N, 3))
    for a, p, n in chosen(jax.jit(mine)(points)):
        for other, sign in ((p, 1), (n, -1)):
            direction = sign * (points[a] - points[other]) / max(np.linalg.norm(points[a] - points[other]), 1e-30)
            expected[a] += direction
            expected[other] -= direction
    assert_close(jax.jit(jax.grad(lambda x: mine(x).losses.sum()))(points), expected, atol=1e-5)


def test_a_diverged_model_has_nan_losses():
    found = mine_triplets(jnp.full((N, 2), jnp.nan), LABELS, hardest(2), margin=0.5)
    assert (jnp.isnan(found.losses).all(), found.valid.any()) == (True, False)


def test_a_sharded_batch_gives_the_same_triplets():
    mine = jax.jit(lambda x, y: mine_triplets(x, y, hardest(5, max_loss=1.0), margin=0.5))
    points, labels = np.asarray(normal(0, 8, 3)), LABELS[:8]
    expected = chosen(mine(points, labels))
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        assert chosen(mine(*jax.device_put((points, labels), P("data")))) == expected


@pytest.mark.counts
@pytest.mark.parametrize("select", [hardest(100, min_loss=0, max_loss=0.2), random_hard(100), hardest(20_000)])
def test_memory_is_quadratic(select):
    mine = lambda x, y, key: mine_triplets(x, y, select, margin=0.2, per=None, key=key)
    assert scratch(mine, jnp.zeros((2048, 128)), jnp.zeros(2048, int), jax.random.key(0)) < 200e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": hardest(fraction=0.5)}, "cannot take a fraction="),
        ({"select": hardest(2, skip_fraction=0.5)}, "skip_fraction="),
        ({"select": max}, "Use hardest or random_hard"),
        ({"select": random_hard(2)}, "Pass key= to mine_triplets"),
        ({"per": "positive"}, "per='positive' is unknown"),
        ({"distance": "l1"}, "distance='l1' is unknown"),
        ({"margin": np.nan}, "margin=nan"),
        ({"labels": LABELS[:3]}, r"labels \(3,\)"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mine_triplets(**{"embeddings": GRID, "labels": LABELS, "select": hardest(2), "margin": 0.5} | options)


@pytest.mark.parametrize("per", ["anchor", "pair", None])
def test_the_choice_among_references_is_that_of_brute_force(per):
    anchors, labels, valid = normal(5, 4, 3), np.array([1, 0, 7, 0]), np.array([True, True, True, False])
    memory = {"references": DATA["padding"][0], "reference_labels": LABELS, "reference_valid": PADDED}
    select, joined = (
        hardest(12, max_loss=1.5),
        [np.concatenate(x) for x in zip((anchors, labels, valid), memory.values(), strict=True)],
    )
    among_all = brute_force(*joined, "euclidean", 0.5, max_loss=1.5)
    losses = {(a, p - 4, n - 4): x for (a, p, n), x in among_all.items() if a < 4 <= min(p, n)}
    found = jax.jit(lambda: mine_triplets(anchors, labels, select, margin=0.5, per=per, valid=valid, **memory))()
    assert chosen(found) == one_for_each(losses, per)[:12] != []
    assert_close(found.losses[found.valid], np.array([losses[x] for x in chosen(found)]), atol=1e-5)


def test_references_get_their_gradient():
    def loss(anchors, references):
        memory = {"references": references, "reference_labels": [0, 1]}
        return mine_triplets(anchors, [0], hardest(1), margin=0, **memory).losses.sum()

    assert_close(
        jax.grad(loss, (0, 1))(jnp.zeros((1, 1)), jnp.array([[2.0], [-1]])), (np.array([[-2]]), np.ones((2, 1)))
    )
    with pytest.raises(ValueError, match="go together"):
        mine_triplets(GRID, LABELS, hardest(1), margin=0, references=GRID)
    with pytest.raises(ValueError, match="one width"):
        mine_triplets(GRID, LABELS, hardest(1), margin=0, references=GRID[:, :1], reference_labels=LABELS)


def test_distances_that_overflow_are_not_taken_for_a_loss_of_0():
    mine = lambda scale, distance: mine_triplets(
        scale * normal(0, N, 3), LABELS, hardest(3), margin=0.5, distance=distance
    )
    assert jnp.isnan(mine(1e20, "euclidean").losses).all()
    assert_close(mine(1e20, "cosine"), mine(1, "cosine"))


def test_labels_past_32_bits_stay_apart():
    found = mine_triplets(GRID[:3], np.array([7, 7, 7 + 2**32]), hardest(2), margin=9)
    assert sorted(chosen(found)) == [(0, 1, 2), (1, 0, 2)]


@pytest.mark.counts
@pytest.mark.skipif(not ON_A_GPU, reason="a CPU wants small blocks, which stay in its cache")
@pytest.mark.parametrize(
    "select", [hardest(100, min_loss=0, max_loss=0.2), random_hard(100)], ids=["hardest", "random"]
)
def test_an_accelerator_launches_few_kernels(select):
    mine = lambda x, y, key: mine_triplets(x, y, select, margin=0.2, key=key)
    assert Program(compiled(mine, jnp.zeros((1024, 768)), jnp.zeros(1024, int), jax.random.key(0))).launches() <= 500


@pytest.mark.parametrize(
    ("label", "other"),
    [
        (jnp.int32(-1), jnp.uint32(2**32 - 1)),
        (jnp.int32(2**24 + 1), jnp.float32(2**24)),
        (np.int64(2**62), np.uint64(2**62 + 1)),
    ],
)
def test_labels_of_two_types_are_compared_as_numbers(label, other):
    points, array = jnp.array([[0.0], [1.0]]), jnp.array if isinstance(label, jax.Array) else np.array
    found = accumax.mine_triplets(
        points,
        array([label, 7], label.dtype),
        accumax.hardest(4),
        margin=9,
        references=points,
        reference_labels=array([other, 7], other.dtype),
    )
    assert found.indices[found.valid].tolist() == [[1, 1, 0]]


def test_more_pairs_than_can_be_numbered_are_refused():
    points, labels = jax.ShapeDtypeStruct((70_000, 2), jnp.float32), jax.ShapeDtypeStruct((70_000,), jnp.int32)
    with pytest.raises(ValueError, match=r"70,000 embeddings .* the limit is 2\*\*31"):
        jax.eval_shape(lambda *x: accumax.mine_triplets(*x, accumax.hardest(4), margin=0.2, per=None), points, labels)
