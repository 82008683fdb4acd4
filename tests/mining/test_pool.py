import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accumax import HardPool, batch_grad, hardest, random_hard


@pytest.mark.parametrize("seed", range(5))
def test_any_stream_keeps_the_choice_over_the_whole(seed):
    rng = np.random.default_rng(seed)
    losses, valid, k = rng.integers(5, size=30).astype("f"), rng.random(30) > 0.2, int(rng.integers(1, 30))
    losses[rng.integers(30, size=3)] = np.nan
    batch = {"id": np.arange(30), "x": rng.normal(size=(30, 2))}
    pool = HardPool.create(hardest(k, min_loss=0), batch)
    for rows in np.split(np.arange(30), np.sort(rng.integers(30, size=3))):
        pool = jax.jit(HardPool.add)(
            pool, {name: x[rows] for name, x in batch.items()}, losses[rows], valid=valid[rows]
        )

    expected = [i for i in np.argsort(-losses, kind="stable") if valid[i] and losses[i] > 0][:k]
    assert pool.batch["id"][pool.valid].tolist() == expected
    np.testing.assert_array_equal(pool.losses, np.pad(losses[expected], (0, k - len(expected))))
    np.testing.assert_allclose(pool.batch["x"][pool.valid], batch["x"][expected], rtol=1e-6)


def test_random_hard_is_uniform_over_unequal_batches():
    def draw(key):
        pool = HardPool.create(random_hard(2), jnp.arange(1))
        for i, ids in enumerate([jnp.arange(1), jnp.arange(1, 5)]):
            pool = pool.add(ids, ids + 1.0, key=jax.random.fold_in(key, i))
        return pool.batch

    ids = jax.vmap(draw)(jax.random.split(jax.random.key(0), 4000))
    np.testing.assert_allclose(np.bincount(ids.ravel()) / 4000, 0.4, rtol=0.08)


def test_a_half_empty_pool_trains_on_what_it_holds():
    x = jnp.array([4.0, 1.0])
    pool = HardPool.create(hardest(5), x).add(x, x)
    assert batch_grad(lambda w, x: jnp.sqrt(w * x))(1.0, pool.batch, weights=pool.valid)[0] == 0.75


def test_bad_input():
    pool = HardPool.create(hardest(2), jnp.zeros((1, 3), int))
    with pytest.raises(TypeError, match="hardest or random_hard"):
        HardPool.create(lambda losses, **_: None, jnp.ones(2))
    with pytest.raises(ValueError, match="one loss for each"):
        pool.add(jnp.zeros((4, 3), int), jnp.ones(3))
    for batch in (jnp.zeros((4, 3)), jnp.zeros((4, 1), int), {"x": jnp.zeros((4, 3), int)}):
        with pytest.raises(ValueError, match=r"pool holds int32\[2, 3\]"):
            pool.add(batch, jnp.ones(4))
