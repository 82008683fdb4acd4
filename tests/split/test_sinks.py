"""Sums that the backward pass adds into: terms that cancel, long sums, and the time that tracing takes."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from accumax import accumulate, batch_grad, make_step
from accumax._split import sinks
from tests.helpers import assert_close, normal, through_a_step

HALF = jnp.bfloat16


@pytest.fixture(autouse=True, params=[sinks.MIN_BYTES, 0], ids=["small", "as if large"])
def _size_of_the_weights(request, monkeypatch):
    monkeypatch.setattr(sinks, "MIN_BYTES", request.param)


def decay(w, x):
    return x * lax.scan(lambda h, _: (h - 0.1 * h, None), w.astype(HALF), length=100)[0].astype(float)


def unrolled_decay(table, x):
    h = table.astype(HALF)
    for _ in range(6):
        h = h - 0.7 * h[jnp.arange(2)]
    return x * h.sum().astype(float)


@pytest.mark.parametrize(("loss", "w"), [(decay, jnp.ones(())), (unrolled_decay, jnp.ones(2))])
def test_terms_that_cancel_are_rounded_together(loss, w):
    x = jnp.ones(4)
    found = jax.jit(batch_grad(loss, microbatch_size=2))(w, x)[0]
    assert_close(found, jax.jit(jax.grad(lambda w: loss(w, x).mean()))(w), rtol=0.02, atol=0)


def test_the_program_grows_linearly_with_the_values_that_are_read_twice():
    def lines(depth):
        def loss(params, x):
            h, w = params
            for _ in range(depth):
                h = h + (h + jnp.tanh(h @ w))
            return lax.scan(lambda x, row: (jnp.sin(x * row), None), x, h)[0].sum(axis=1)

        params = normal(0, 2, 2), normal(1, 2, 2)
        return jax.jit(batch_grad(loss, microbatch_size=2)).lower(params, jnp.ones((4, 2))).as_text().count("\n")

    assert lines(14) < 1.5 * lines(10)


def every_trip(b, x):
    return lax.scan(lambda h, _: (h + b / 1000, None), jnp.outer(x, jnp.zeros_like(b)), length=1000)[0].sum(axis=1)


@pytest.mark.parametrize("dtype", [jnp.float32, HALF])
def test_a_bfloat16_sum_of_a_weight_that_every_trip_reads_does_not_stall(dtype):
    grad_fn = batch_grad(every_trip, microbatch_size=1, accumulator_dtype=HALF)
    assert_close(jax.jit(grad_fn)(jnp.ones(8, dtype), jnp.ones(16))[0], jnp.ones(8), rtol=0.03)


def test_a_float32_sum_of_the_same_does_not_drift():
    tx, b = accumulate(optax.sgd(1.0), 64), jnp.zeros(2)
    step = make_step(batch_grad(every_trip, microbatch_size=1), tx)
    after = lax.fori_loop(0, 64, lambda _, carry: step(*carry, jnp.ones(16))[:2], (b, tx.init(b)))[0]
    assert_close(after, -jnp.ones(2), rtol=1e-4)


def test_a_carry_that_is_also_stacked_keeps_its_sum():
    def loss(w, x):
        return x * lax.scan(lambda c, row: (c, jnp.sin(c * row).sum()), w[0], w)[1].sum()

    w, x = normal(0, 3, 3), normal(1, 4)
    assert_close(through_a_step(batch_grad(loss, microbatch_size=2))(w, x)[0], jax.grad(lambda w: loss(w, x).mean())(w))
