"""Random functions against their unsplit selves. `--programs 500` makes it a long run."""

import jax
import numpy as np
import pytest

import accumax
from accumax._split import budget
from tests.split.functions import random_loss


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("programs")))


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, rtol=0, atol=5e-4 * (1 + np.abs(y).max()), equal_nan=False)


@pytest.fixture(autouse=True)
def _split_however_small(monkeypatch, seed):
    """Everything here is small enough to run whole, so most seeds forbid that, and allow any number of passes."""
    if seed % 4:
        monkeypatch.setattr(budget, "small_bytes", lambda *_: 0)
        monkeypatch.setattr(budget, "MAX_WORK", 100)
    if seed % 50 == 49:
        jax.clear_caches()


def test_a_random_function_is_the_same_in_microbatches(seed):
    loss_fn, *args = random_loss(seed)
    whole = jax.value_and_grad(loss_fn, has_aux=True)
    if seed % 5:
        split = accumax.microbatch(whole, 1, 1 + seed % 3, max_array_bytes=100 if seed % 5 == 1 else None)
    else:
        split = jax.value_and_grad(accumax.microbatch(loss_fn, 1, 1 + seed % 3), has_aux=True)
    found, expected = (jax.jit(fn)(*args) for fn in (split, whole))
    try:
        assert_same(found, expected)
    except (AssertionError, RuntimeWarning):  # XLA may round a value in two ways, and then not find its own maximum.
        assert_same(found, whole(*args))
