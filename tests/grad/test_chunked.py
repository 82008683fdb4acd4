import jax
import jax.numpy as jnp
import optax
import pytest

from accumax import batch_grad, chunked
from tests.helpers import assert_close, dense, needs_nnx, nnx, normal, scratch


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


def test_only_microbatches_of_their_own_hide_the_other_negatives():
    params, batch = {"in": normal(0, 3, 8), "out": normal(1, 8, 2)}, (normal(2, 10, 3), normal(3, 10, 3))
    loss = lambda encoder, **options: batch_grad(lambda p, b: info_nce(encoder, p, b), **options)(params, batch)[1].loss
    assert_close(loss(chunked(encode, 1)), loss(encode))
    assert_close(loss(chunked(encode, 1), microbatch_size=3), loss(encode))
    assert loss(encode, microbatch_size=1, exact=False) == 0


def test_each_piece_has_its_own_key_and_the_same_in_both_passes():
    noisy = chunked(lambda w, x, key: w * jax.random.normal(key, x.shape), 2, exact=False)
    noise = noisy(1.0, jnp.ones(5), key=jax.random.key(0))
    assert len(set(noise.tolist())) == 5
    assert_close(jax.jacrev(lambda w: noisy(w, jnp.ones(5), key=jax.random.key(0)))(1.0), noise)


@pytest.mark.parametrize("exact", [True, False])
def test_half_precision_gradients_add_up_in_float32(exact):
    total = lambda w: chunked(jnp.multiply, 1, exact=exact)(w, jnp.ones(1024, jnp.bfloat16)).sum()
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


@needs_nnx
def test_an_nnx_module_with_dropout_statistics_and_a_scalar_output_gives_the_plain_call():
    def encoder(model, x):
        return (z := model(x)), z.std()

    def run(encoder):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        loss_fn = lambda model: (lambda z, spread: jnp.sin(z @ z.T).mean() * spread)(*encoder(model, normal(0, 10, 3)))
        found = nnx.jit(nnx.value_and_grad(loss_fn))(model)
        return jax.tree.leaves((found, nnx.state(model, nnx.Not(nnx.RngKey))))

    assert_close(run(chunked(encoder, 3)), run(encoder), atol=1e-5)


@pytest.mark.counts
def test_it_still_saves_memory_inside_a_loss_that_is_itself_split():
    head = lambda w, x: jax.nn.logsumexp(x @ w, axis=1)
    grad_fn = lambda head: batch_grad(lambda w, x: head(w, x.reshape(-1, 8)).mean(), microbatch_size=1)
    w, x = jax.ShapeDtypeStruct((8, 2048), jnp.float32), jax.ShapeDtypeStruct((4, 2048, 8), jnp.float32)
    assert scratch(grad_fn(chunked(head, 32)), w, x) < scratch(grad_fn(head), w, x) / 10


def test_with_axis_name_examples_that_meet_are_refused():
    with (
        jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))),
        pytest.raises(ValueError, match="meet at"),
    ):
        chunked(lambda w, x: x - x.mean(), 2, axis_name="data")(1.0, jnp.ones(8))


def test_bad_input():
    with pytest.raises(ValueError, match="size=0"):
        chunked(encode, 0)
    with pytest.raises(ValueError, match="per-example"):
        chunked(lambda w, x: x.sum(), 2, exact=False)(1.0, jnp.ones(4))
