import jax
import jax.numpy as jnp
import optax
import pytest

from accumax import batch_grad, chunked
from tests.helpers import assert_close, dense, normal, scratch


def encode(params, x, gain=1.0):
    return gain * jnp.tanh(x @ params["in"]) @ params["out"]


def info_nce(encoder, params, batch):
    logits = encoder(params, batch[0]) @ encoder(params, batch[1]).T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits)))


@pytest.mark.parametrize("size", [1, 4, 5, 99])
def test_a_loss_that_couples_the_batch_has_its_exact_gradient(size):
    params, batch = {"in": normal(0, 3, 8), "out": normal(1, 8, 2)}, (normal(2, 10, 3), normal(3, 10, 3))
    grad = jax.grad(lambda p, b, encoder: info_nce(lambda p, x: encoder(p, x, 0.5), p, b).mean(), (0, 1))
    assert_close(grad(params, batch, chunked(encode, size)), grad(params, batch, encode), atol=1e-5)


def test_microbatches_would_hide_the_other_negatives():
    params, batch = {"in": normal(0, 3, 8), "out": normal(1, 8, 2)}, (normal(2, 10, 3), normal(3, 10, 3))
    loss = lambda encoder, **options: batch_grad(lambda p, b: info_nce(encoder, p, b), **options)(params, batch)[1].loss
    assert_close(loss(chunked(encode, 1)), loss(encode))
    assert loss(encode, microbatch_size=1) == 0


def test_each_piece_has_its_own_key_and_the_same_in_both_passes():
    noisy = chunked(lambda w, x, key: w * jax.random.normal(key, x.shape), 2)
    noise = noisy(1.0, jnp.ones(5), key=jax.random.key(0))
    assert len(set(noise.tolist())) == 5
    assert_close(jax.jacrev(lambda w: noisy(w, jnp.ones(5), key=jax.random.key(0)))(1.0), noise)


def test_half_precision_gradients_add_up_in_float32():
    total = lambda w: chunked(jnp.multiply, 1)(w, jnp.ones(1024, jnp.bfloat16)).sum()
    assert jax.grad(total)(jnp.bfloat16(1)) == 1024


def test_sparse_tables_in_the_encoder():
    def loss_fn(params, batch):
        return info_nce(chunked(lambda p, ids: encode(p, p["table"][ids].mean(1)), 3), params, batch)

    params = {"table": normal(4, 11, 3), "in": normal(0, 3, 8), "out": normal(1, 8, 2)}
    batch = tuple(jax.random.randint(jax.random.key(0), (2, 7, 2), 0, 11))
    grads, _ = batch_grad(loss_fn, sparse="table")(params, batch)
    assert grads["table"].ids.shape == (28,)
    assert_close(dense(grads), jax.grad(lambda p: loss_fn(p, batch).mean())(params), atol=1e-5)


@pytest.mark.counts
def test_scratch_follows_the_piece():
    params, x = {"in": jnp.ones((8, 512)), "out": jnp.ones((512, 2))}, jnp.ones((2048, 8))
    used = lambda encoder: scratch(jax.grad(lambda p, x: jnp.square(encoder(p, x).sum())), params, x)
    assert used(chunked(encode, 32)) < used(encode) / 10


def test_bad_input():
    with pytest.raises(ValueError, match="size=0"):
        chunked(encode, 0)
    with pytest.raises(ValueError, match="per-example"):
        chunked(lambda w, x: x.sum(), 2)(1.0, jnp.ones(4))
