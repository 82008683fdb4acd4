"""Random functions against their unsplit selves. `--programs 500` makes it a long run."""

import jax
import numpy as np
import pytest

import accumax
from accumax._split import budget
from tests.helpers import AS_USERS_COMPILE, through_a_step
from tests.split.functions import random_loss

RETRIED = []


def pytest_generate_tests(metafunc):
    """In function 271, one region of tiles copies a node that another has replaced."""
    metafunc.parametrize("seed", sorted({*range(metafunc.config.getoption("programs")), 271}))


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, rtol=0, atol=5e-4 * (1 + np.abs(y).max() ** 1.3), equal_nan=False)


def assert_is_unsplit(seed, split, whole, *args):
    """A third of the functions get XLA's optimisations, under which a second pass may round a value otherwise."""
    options = AS_USERS_COMPILE if seed % 3 == 0 else None
    found, expected = (jax.jit(fn, compiler_options=options)(*args) for fn in (split, whole))
    try:
        assert_same(found, expected)
    except (AssertionError, RuntimeWarning):
        # A few functions magnify the rounding of float32. That is an excuse only if the plain function is off too.
        with jax.enable_x64():
            args = jax.tree.map(lambda x: jax.device_put(np.float64(x)), args)
            true = whole(*args)
            assert_same(jax.jit(split, compiler_options=options)(*args), true)
        assert distance(found, true) <= 30 * distance(expected, true)
        RETRIED.append(seed)
        assert len(RETRIED) <= 1 + seed // 50, f"too many functions agree only in float64: {RETRIED}"


def distance(found, true):
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(true), strict=True)
    return max(np.abs(np.float64(x) - np.asarray(y)).max() for x, y in pairs)


@pytest.fixture(autouse=True)
def _split_however_small(monkeypatch, seed):
    """Everything here is small enough to run whole, so most seeds forbid that, and allow any number of passes."""
    if seed % 4:
        monkeypatch.setattr(budget, "small_bytes", lambda *_: [0])
        monkeypatch.setattr(budget, "MAX_WORK", 100)
    if seed % 50 == 49:
        jax.clear_caches()


def test_a_random_function_is_the_same_in_microbatches(seed):
    loss_fn, *args = random_loss(seed)
    whole = jax.value_and_grad(loss_fn, has_aux=True)
    if seed % 5:
        split = accumax.microbatch(
            whole, 1, 1 + seed % 3, max_array_bytes=100 if seed % 5 == 1 else None, remat=seed % 2 == 1
        )
    else:
        split = jax.value_and_grad(accumax.microbatch(loss_fn, 1, 1 + seed % 3, remat=seed % 2 == 1), has_aux=True)
    assert_is_unsplit(seed, split, whole, *args)


def test_a_random_function_is_the_same_through_batch_grad_and_make_step(seed):
    loss_fn, w, batch = random_loss(10_000 + seed)
    options = {"remat": seed % 4 == 1, "mean_over": "examples" if seed % 3 else None}
    grad_fn = accumax.batch_grad(loss_fn, microbatch_size=1 + seed % 3, has_aux=True, **options)

    def found(w, batch):
        grads, info = (through_a_step(grad_fn) if seed % 2 else grad_fn)(w, batch)
        return (info.loss, info.aux), grads

    assert_is_unsplit(seed, found, jax.value_and_grad(loss_fn, has_aux=True), w, batch)
