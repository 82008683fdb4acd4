"""Random losses of sums, counts, guards and constants. Joined calls of each give the large batch, or are refused."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import accumax
from tests.helpers import assert_close, normal

BATCH = {"x": normal(0, 8, 4), "mask": jnp.arange(4) < jnp.array([4, 2, 2, 3, 3, 2, 4, 4])[:, None]}
BATCH["share"] = jnp.abs(normal(1, 8, 4)) / 20

# Each list has what an ordinary mean is made of, and then what makes it something else, or only looks as if it did.
TERMS = (
    [
        lambda w, b: jnp.sin(w * b["x"]),
        lambda w, b: jnp.cumsum(w * b["x"], axis=1) ** 2,
        lambda w, b: jax.nn.log_softmax(w * b["x"]) * jnp.arange(4),
        lambda w, b: w * jnp.ones(b["x"].shape),
        lambda w, b: jnp.where(w * b["x"] > 0, w * b["x"], 0) / b["mask"].sum(axis=1, keepdims=True),
    ],
    [
        lambda w, b: w * b["x"] * jnp.arange(len(b["x"]))[:, None],
        lambda w, b: w * b["x"] / len(b["x"]),
        lambda w, b: jnp.tanh(w * b["x"] * len(b["x"])),
        lambda w, b: w * (b["x"] - b["x"].mean(axis=0)) ** 2,
        lambda w, b: w * b["x"] * jnp.roll(b["x"], 1, axis=0),
        lambda w, b: w * b["x"] / b["mask"].sum(),
    ],
)
WEIGHTS = [
    lambda b: np.ones(b["x"].shape, np.int32),
    lambda b: b["mask"],
    lambda b: b["mask"].at[:, 0].set(False),
    lambda b: b["mask"].astype(jnp.float32),
    lambda b: b["share"],
]
SUMS = [jnp.sum, lambda x: jnp.sum(x, axis=0).sum(), lambda x: jnp.sum(x, axis=1) @ jnp.ones(len(x))]
GUARDS = (
    [lambda n: n, lambda n: n + 1e-9, lambda n: jnp.where(n > 0, n, 1), lambda n: 3 * n],
    [
        lambda n: n + 1,
        lambda n: jnp.maximum(n, 1),
        lambda n: jnp.maximum(n, 9),
        lambda n: jnp.minimum(n, 9),
        lambda n: jnp.where(n > 9, n, 1),
        lambda n: jnp.sqrt(n),
        lambda n: n * n,
        lambda n: n // 2,
    ],
)
ENDS = (
    [
        lambda mean, w, n: mean,
        lambda mean, w, n: 2 * mean - w**2,
        lambda mean, w, n: w * mean,
        lambda mean, w, n: jnp.where(w > 0, mean, -mean),
    ],
    [
        lambda mean, w, n: mean + w / n,
        lambda mean, w, n: mean * n,
        lambda mean, w, n: mean**2,
        lambda mean, w, n: jnp.maximum(mean, 0.1),
        lambda mean, w, n: lax.cond(mean > 0.1, lambda: mean, lambda: 3 * mean),
        lambda mean, w, n: jnp.where(n > 9, mean, 0),
    ],
)


def random_loss(seed):
    """Return a loss, and whether it is an ordinary mean."""
    r, oddities = random.Random(seed), []

    def pick(ordinary, odd):
        oddities.append(seed % 3 > 0 and r.random() < 0.2)
        return r.choice(odd if oddities[-1] else ordinary)

    shared, guard = r.choice(WEIGHTS), pick(*GUARDS)
    quotients = [(pick(*TERMS), pick([shared], WEIGHTS), r.choice(SUMS), pick(*ENDS)) for _ in range(r.randint(1, 3))]

    def loss_fn(w, batch):
        def quotient(term, weights, total, end):
            count = jnp.sum(weights(batch))
            return end(total(term(w, batch) * weights(batch)) / guard(count), w, count)

        return sum(quotient(*x) for x in quotients)

    return loss_fn, not any(oddities)


def by_a_window(loss_fn, batch):
    tx = accumax.accumulate(optax.sgd(1.0), 2)
    step, w, state = jax.jit(accumax.make_step(accumax.batch_grad(loss_fn), tx)), 0.5, tx.init(0.5)
    for part in (slice(3), slice(3, None)):
        w, state, _ = step(w, state, jax.tree.map(lambda x, part=part: x[part], batch))
    return 0.5 - w


def by_devices(loss_fn, batch):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        return jax.jit(accumax.batch_grad(loss_fn, axis_name="data"))(0.5, batch)[0]


def by_a_selection_of_all(loss_fn, batch):
    return jax.jit(accumax.batch_grad(loss_fn, select=accumax.hardest(8)))(0.5, batch)[0]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(6 * metafunc.config.getoption("programs")))


def test_a_random_loss_is_the_large_batch_or_is_refused(seed):
    loss_fn, is_ordinary = random_loss(seed)
    joined = [by_a_window, by_a_window, by_devices, by_a_selection_of_all][seed % 4]
    try:
        found = joined(loss_fn, BATCH)
    except ValueError as error:
        if is_ordinary or not re.search("would not be the loss of the large batch|each example alone", str(error)):
            pytest.fail(f"refused: {error}")
    else:
        assert_close(found, jax.jit(jax.grad(loss_fn))(0.5, BATCH), rtol=1e-4, atol=1e-5)


ZERO_GUARDS = [
    lambda total, n: total / n,
    lambda total, n: total / (n / 2),
    lambda total, n: total / jnp.maximum(3 * n, 1),
    lambda total, n: total / jnp.maximum(n, 1),
    lambda total, n: total * (1 / (n + 1e-6)),
    lambda total, n: total / (n + (n == 0)),
    lambda total, n: total / (3 * jnp.maximum(n, 1)),
    lambda total, n: jnp.where(n > 0, total / jnp.maximum(n, 1), 0),
]


def test_a_random_loss_with_a_call_that_counts_nothing_is_the_large_batch_or_is_refused(seed):
    r, batch = random.Random(seed), BATCH | {"mask": BATCH["mask"].at[:3].set(False)}
    terms = [*TERMS[0][:4], lambda w, b: w * jnp.ones_like(b["x"]) + b["x"] * b["mask"]]
    choices = terms, [True, True, False], SUMS, ZERO_GUARDS, ENDS[0]
    quotients = [[r.choice(x) for x in choices] for _ in range(r.randint(1, 2))]

    def loss_fn(w, batch):
        def quotient(term, is_masked, total, guard, end):
            count, losses = batch["mask"].sum(), term(w, batch)
            return end(guard(total(losses * batch["mask"] if is_masked else losses), count), w, count)

        return sum(quotient(*x) for x in quotients)

    joined = [by_a_window, by_devices, by_a_selection_of_all][seed % 3]
    refusal = "not masked by what is counted" if joined is by_a_selection_of_all else "not masked by what it counts"
    try:
        found = joined(loss_fn, batch)
    except ValueError as error:
        if all(x[1] for x in quotients) or refusal not in str(error):
            pytest.fail(f"refused: {error}")
    else:
        assert_close(found, jax.jit(jax.grad(loss_fn))(0.5, batch), rtol=1e-4, atol=1e-5)
