"""`max_array_bytes`, against the function with its arrays whole."""

import jax
import jax.numpy as jnp
import optax
import pytest

import accumax
from benchmarks import large_arrays
from benchmarks.work import multiplications
from tests.helpers import ON_A_GPU, assert_close, normal, scratch


def check(loss_fn, params, batch, size=None, work=1.4):
    whole = jax.value_and_grad(loss_fn, has_aux=True)
    tiled = accumax.microbatch(whole, 1, size, max_array_bytes="1MiB")
    assert multiplications(tiled, params, batch) <= work * multiplications(whole, params, batch)
    whole, tiled = (jax.jit(x).lower(params, batch).compile() for x in (accumax.microbatch(whole, 1, size), tiled))
    assert_close(tiled(params, batch), whole(params, batch), rtol=1e-4, atol=1e-5)
    share = 1 / 4 if jax.__version_info__ >= (0, 10, 2) else 1 / 2  # The compiler of jax 0.10.0 stores more.
    assert tiled.memory_analysis().temp_size_in_bytes < share * whole.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("scanned", [False, True])
def test_causal_attention_with_a_bias_and_dropout(scanned, remat):
    check(*large_arrays.attention(503, scanned, remat), size=1 if remat else None)


@pytest.mark.parametrize("problem", [large_arrays.distillation, large_arrays.pairwise_distances])
def test_any_loss_with_a_large_array(problem):
    check(*problem(2039))


def test_the_logits_of_a_contrastive_loss():
    """The softmax of each column takes two more passes over the rows."""
    check(*large_arrays.contrastive(2039), work=1.7)
    loss_fn, *args = large_arrays.contrastive(2039)
    split = accumax.microbatch(jax.grad(loss_fn, has_aux=True), 1, 64)
    assert_close(jax.jit(split)(*args), jax.grad(loss_fn, has_aux=True)(*args), rtol=1e-4, atol=1e-5)
    assert scratch(split, *args) < 4 * 2039**2 / 3


def test_an_array_with_no_axis_to_cut_stays_whole():
    whole = jax.grad(lambda w, x: jnp.sort(jnp.outer(x, w).ravel())[::7].sum())
    tiled = accumax.microbatch(whole, 1, None, max_array_bytes=100)
    assert_close(jax.jit(tiled)(normal(0, 31), normal(1, 29)), whole(normal(0, 31), normal(1, 29)))


@pytest.mark.counts
def test_a_tile_adds_straight_into_the_sum_of_a_tied_table():
    def loss_fn(table, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(table[tokens] @ table.T, tokens).mean()

    table, tokens = jax.ShapeDtypeStruct((32768, 256), jnp.float32), jax.ShapeDtypeStruct((2, 1024), jnp.int32)
    tiled = accumax.microbatch(jax.grad(loss_fn), 1, 1, max_array_bytes="1MiB")
    # On a CPU, the product for one tile is stored before it is added.
    assert scratch(tiled, table, tokens) < (0.5 if ON_A_GPU else 1.5) * 4 * table.size


def cross_entropy(logits, ids):
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()


def picked(log_probabilities, ids):
    return -jnp.take_along_axis(log_probabilities, ids[..., None], axis=-1).mean()


SLICED = {
    "the next tokens": lambda h, t, ids: cross_entropy((h @ t.T)[:, :-1], ids[:, 1:]),
    "the last tokens": lambda h, t, ids: cross_entropy((h @ t.T)[:, -300:], ids[:, -300:]),
    "after a cast": lambda h, t, ids: cross_entropy((h @ t.T).astype("f2").astype("f4")[:, :-1], ids[:, 1:]),
    "before a cast": lambda h, t, ids: cross_entropy((h @ t.T).astype("f2")[:, :-1].astype("f4"), ids[:, 1:]),
    "after a log_softmax": lambda h, t, ids: picked(jax.nn.log_softmax(h @ t.T)[:, :-1], ids[:, 1:]),
    "before a reshape": lambda h, t, ids: cross_entropy((h @ t.T)[:, :-1].reshape(-1, 4000), ids[:, 1:].ravel()),
    "after a reshape": lambda h, t, ids: cross_entropy(
        (h.reshape(-1, 8) @ t.T + t[:, 0]).reshape(*ids.shape, -1)[:, :-1], ids[:, 1:]
    ),
    "of the vocabulary": lambda h, t, ids: cross_entropy((h @ t.T)[..., :3900], ids % 3900),
    "of both": lambda h, t, ids: cross_entropy((h @ t.T)[:, :-1, :3900], ids[:, 1:] % 3900),
    "two slices": lambda h, t, ids: (
        cross_entropy((z := h @ t.T)[:, :-1], ids[:, 1:]) + cross_entropy(z[:, 2:], ids[:, :-2])
    ),
    "two slices that meet": lambda h, t, ids: jnp.square(jnp.tanh((z := h @ t.T)[:, 1:] - z[:, :-1])).mean(),
    "beside the whole": lambda h, t, ids: cross_entropy((z := h @ t.T)[:, :-1], ids[:, 1:]) + jnp.square(z).mean(),
}


@pytest.mark.parametrize("size", [1, None])
@pytest.mark.parametrize("name", SLICED)
def test_tiles_go_through_a_slice(name, size):
    whole = jax.value_and_grad(lambda table, ids: SLICED[name](jnp.tanh(table[ids]), table, ids))
    args = normal(0, 4000, 8) / 2, jnp.arange(1024).reshape(2, 512) * 7 % 4000
    tiled = jax.jit(accumax.microbatch(whole, 1, size, max_array_bytes="256KiB")).lower(*args).compile()
    assert_close(tiled(*args), jax.jit(whole)(*args), rtol=1e-3, atol=2e-5 if "cast" in name else 1e-6)
    assert tiled.memory_analysis().temp_size_in_bytes < 2 * 2**20


def test_a_shift_of_the_tokens_in_every_layer_is_not_multiplied_twice():
    def loss_fn(w, x):
        for _ in range(3):
            x = jnp.tanh((x + jnp.pad(x[:, :-1], [(0, 0), (1, 0), (0, 0)])) @ w)
        return x.mean()

    whole, args = jax.grad(loss_fn), (normal(0, 16, 16) / 4, normal(1, 2, 512, 16))
    tiled = accumax.microbatch(whole, 1, 1, max_array_bytes="4KiB")
    assert_close(jax.jit(tiled)(*args), whole(*args))
    assert multiplications(tiled, *args) <= 1.5 * multiplications(whole, *args)
