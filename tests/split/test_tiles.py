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
