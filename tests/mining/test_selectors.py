import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accumax
from accumax import hardest, random_hard

NAN, INF = float("nan"), float("inf")


def chosen(selection):
    return selection.indices[selection.valid].tolist()


@pytest.mark.parametrize(
    ("select", "losses", "indices", "eligible", "nonfinite"),
    [
        pytest.param(hardest(2), [1, 1, 1, 1], [0, 1], 4, 0, id="ties"),
        pytest.param(hardest(1), [-0.0, 0.0], [0], 2, 0, id="signed zeros tie"),
        pytest.param(hardest(1), [NAN, 2, 1], [1], 2, 1, id="NaN"),
        pytest.param(hardest(3), [INF, -INF, -5], [2], 1, 2, id="infinities"),
        pytest.param(hardest(3), [3, 1], [0, 1], 2, 0, id="k above the batch"),
        pytest.param(hardest(4, min_loss=0, max_loss=0.2), [0, 0.2, 0.1, 0.3], [2], 1, 0, id="strict bounds"),
        pytest.param(hardest(2), [], [], 0, 0, id="empty"),
    ],
)
def test_known_choices(select, losses, indices, eligible, nonfinite):
    selection = jax.jit(select)(jnp.array(losses, jnp.float32))
    assert (chosen(selection), selection.num_eligible, selection.num_nonfinite) == (indices, eligible, nonfinite)


@pytest.mark.parametrize("seed", range(5))
def test_hardest_is_a_stable_sort_of_the_eligible(seed):
    rng = np.random.default_rng(seed)
    losses, valid, k = rng.integers(6, size=300).astype("f"), rng.random(300) > 0.2, int(rng.integers(1, 300))
    expected = [i for i in np.argsort(-losses, kind="stable") if valid[i] and 0 < losses[i] < 5][:k]
    assert chosen(hardest(k, min_loss=0, max_loss=5)(losses, valid=valid)) == expected


def test_random_hard_is_uniform_over_the_eligible():
    losses = jnp.array([0, 1, 100, NAN, 2, 3, 0.001])
    indices = jax.vmap(lambda key: random_hard(2)(losses, key=key).indices)(jax.random.split(jax.random.key(0), 4000))
    assert (indices[:, 0] != indices[:, 1]).all()
    np.testing.assert_allclose(np.bincount(indices.ravel()) / 4000, [0, 0.4, 0.4, 0, 0.4, 0.4, 0.4], rtol=0.08)


def test_k_is_static_and_bounds_may_be_traced():
    losses = jnp.array([1.0, 2.0, 3.0])
    assert chosen(jax.jit(lambda bound: hardest(2, max_loss=bound)(losses))(2.5)) == [1, 0]
    with pytest.raises(TypeError, match="k is traced"):
        jax.jit(lambda k: hardest(k)(losses))(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hardest(0), "k=0"),
        (lambda: hardest(1, min_loss=NAN), "min_loss=nan"),
        (lambda: random_hard(1, max_loss=0), "min_loss=0.0 and max_loss=0"),
        (lambda: hardest(1)(jnp.ones((2, 2))), r"shape \(2, 2\)"),
        (lambda: hardest(1)(jnp.ones(2), valid=jnp.ones(3)), r"valid has shape \(3,\)"),
        (lambda: random_hard(1)(jnp.ones(2)), "key=None"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("fraction", "n", "k"), [(0.1, 30, 3), (np.float32(0.1), 30, 3), (0.25, 9, 3), (1e-9, 5, 1), (1, 4, 4)]
)
def test_a_fraction_is_rounded_up(fraction, n, k):
    assert hardest(fraction=fraction)(jnp.arange(float(n))).indices.tolist() == list(range(n))[::-1][:k]


@pytest.mark.parametrize("seed", range(6))
def test_skip_fraction_drops_the_hardest_share_of_the_valid_examples_first(seed):
    rng = np.random.default_rng(seed)
    losses, valid = rng.choice([0, 1, 2, 3, 4, 5, np.nan], 20), rng.random(20) < 0.7
    ranked = sorted(np.flatnonzero(valid), key=lambda i: -np.nan_to_num(losses[i], nan=np.inf))
    expected = [i for i in ranked[valid.sum() * 3 // 10 :] if losses[i] < 4]
    selection = hardest(6, skip_fraction=0.3, max_loss=4)(losses, valid=valid)
    assert (selection.indices[selection.valid].tolist(), selection.num_eligible) == (expected[:6], len(expected))


def test_fractions_are_of_the_batch_on_all_devices():
    grad_fn = accumax.batch_grad(jnp.multiply, select=hardest(fraction=0.25, skip_fraction=0.2), axis_name="data")
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        assert jax.jit(grad_fn)(1.0, jax.device_put(jnp.arange(16.0), jax.P("data")))[0] == (12 + 11 + 10 + 9) / 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (hardest, "Give one of the two"),
        (lambda: hardest(2, fraction=0.5), "Give one of the two"),
        (lambda: hardest(fraction=0), r"fraction=0 .*\(0, 1\]"),
        (lambda: hardest(2, skip_fraction=1), r"skip_fraction=1 .*\[0, 1\)"),
        (lambda: accumax.HardPool.create(hardest(fraction=0.5), jnp.ones(2)), "HardPool never sees all"),
        (lambda: accumax.HardPool.create(hardest(2, skip_fraction=0.5), jnp.ones(2)), "HardPool never sees all"),
    ],
)
def test_bad_fractions(make, message):
    with pytest.raises(ValueError, match=message):
        make()
