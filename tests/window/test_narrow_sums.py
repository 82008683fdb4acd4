"""Sums in bfloat16, which are rounded stochastically."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import accumulate, batch_grad, make_step
from benchmarks import training
from tests.helpers import ON_A_GPU, assert_close, bytes_a_parameter, normal, stepper

HALF, SGD, TERMS = jnp.bfloat16, optax.sgd(1.0), 2048
W = jnp.zeros((4, 512))
LOSSES = {
    "plain": lambda w, x: x * w.sum(),
    "scanned": lambda w, x: jax.lax.map(lambda row: jnp.outer(x, row).sum(axis=1), w).sum(axis=0),
    "looked up": lambda w, x: x * w[jnp.array([0, 1, 2, 3, 3, 2, 1, 0])].sum() / 2,
}


def assert_mean_is_one(grads):
    """Rounded to nearest, the sum would stall at an eighth."""
    assert abs(np.float64(grads).mean() - 1) < 0.01
    assert 0 < np.float64(grads).std() < 0.1


@pytest.mark.parametrize("name", LOSSES)
def test_a_long_sum_of_microbatches_does_not_stall(name):
    grads, _ = jax.jit(batch_grad(LOSSES[name], microbatch_size=1, accumulator_dtype=HALF))(W, jnp.ones(TERMS))
    assert grads.dtype == HALF
    assert_mean_is_one(grads)


@pytest.mark.parametrize("way", ["make_step", "update", "rows", "a sum of rows"])
def test_a_long_window_does_not_stall(way):
    rows = {"max_rows": {"": 8 * TERMS}} if way == "a sum of rows" else {}
    tx = accumulate(accumax.sparse_rows(SGD), TERMS, accumulator_dtype=HALF, **rows)
    grad_fn = batch_grad(LOSSES["looked up"], sparse=True) if "rows" in way else batch_grad(LOSSES["scanned"])

    def call(_, carry):
        if way == "update":
            return stepper(tx)(*carry, jnp.ones_like(W))
        return make_step(grad_fn, tx)(*carry, jnp.ones(1))[:2]

    assert_mean_is_one(-jax.lax.fori_loop(0, TERMS, call, (W, tx.init(W)))[0])


def test_no_element_keeps_a_bias_from_batch_to_batch():
    grad_fn, x = (
        batch_grad(lambda w, x: x @ w, microbatch_size=1, accumulator_dtype=HALF),
        1 + normal(0, 400, 16, 64) / 64,
    )
    errors = jax.jit(jax.vmap(lambda x: grad_fn(jnp.zeros(64), x)[0] - x.mean(axis=0)))(x)
    assert np.abs(errors.mean(axis=0)).max() < 5 * errors.std() / 400**0.5


def test_the_rounding_has_a_derivative_of_1():
    grad_fn = batch_grad(lambda w, x: x * w**2, microbatch_size=1, accumulator_dtype=HALF)
    assert_close(jax.grad(lambda w: grad_fn(w, jnp.array([1.0, 2.0]))[0].astype(float))(0.3), 3.0, rtol=1e-2)
    accumax.check_exact(grad_fn, 0.3, normal(0, 16) + 2)


def test_a_dtype_that_a_window_would_overrule_is_refused():
    tx, grad_fn = accumulate(SGD, 1), batch_grad(jnp.multiply, microbatch_size=1, accumulator_dtype=HALF)
    with pytest.raises(ValueError, match=r"accumulator_dtype=bfloat16.*Give accumulate the same"):
        make_step(grad_fn, tx)(0.0, tx.init(0.0), jnp.ones(2))


@pytest.mark.counts
@pytest.mark.skipif(not ON_A_GPU, reason="a CPU keeps a copy of 8-bit moments, and widens bfloat16 arrays")
@pytest.mark.parametrize("window", [False, True])
def test_the_smallest_step_takes_under_6_7_bytes_a_parameter(window):
    tx = accumax.stochastic_rounding(training.own_adamw(state_bits=8))
    way = training.fused(accumulate(tx, 4, accumulator_dtype=HALF) if window else tx, 1, accumulator_dtype=HALF)
    assert bytes_a_parameter(way, dtype=HALF) < 6.7
