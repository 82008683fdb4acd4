"""Under any budget, a function gives the plain result within it, or raises; and it raises only where it must."""

import itertools

import jax
import numpy as np
import pytest

import accumax
from benchmarks.harness import peak_bytes
from tests.helpers import AS_FOR_REMAT, on_a_cpu
from tests.split import losses
from tests.split.functions import random_loss
from tests.split.test_random_functions import assert_same

pytestmark = [on_a_cpu, pytest.mark.filterwarnings("ignore:.*(stay|runs) whole")]
LOSSES = losses.MEANS | losses.COUPLED


def pytest_generate_tests(metafunc):
    programs = metafunc.config.getoption("programs")
    if "seed" in metafunc.fixturenames:
        # In function 7, a region of tiles copies an array that the tiles around it have cut already.
        metafunc.parametrize("seed", sorted({*range(programs // 3), 7}))
    else:
        metafunc.parametrize("name", list(LOSSES)[:: 1 if programs >= 100 else 3])


def assert_keeps_the_promise(seed, loss_fn, args, axis=0):
    whole = jax.value_and_grad(loss_fn, has_aux=True)
    plain = jax.jit(whole).lower(*args).compile()
    scratch = plain.memory_analysis().temp_size_in_bytes
    budget = int(peak_bytes(plain) - scratch * (1 - 2 ** np.random.default_rng(seed).uniform(-4, 0.2)))
    fitted = accumax.jit(whole, memory=budget)
    try:
        peak = peak_bytes(fitted.lower(*args).compile())
    except ValueError as error:
        message = str(error)
    else:
        assert peak <= budget
        return assert_same(fitted(*args), plain(*args))
    assert "does not fit" in message
    for size, (limit, remat) in itertools.product((1, 2), [(None, False), (None, True), (budget // 16, True)]):
        split = accumax.microbatch(whole, 1, size, in_axes=axis, max_array_bytes=limit, remat=remat)
        by_hand = jax.jit(split, compiler_options=AS_FOR_REMAT if remat else None).lower(*args).compile()
        assert peak_bytes(by_hand) > 0.9 * budget, (size, limit, remat, message)


def test_a_random_function(seed):
    loss_fn, *args = random_loss(20_000 + seed)
    assert_keeps_the_promise(seed, loss_fn, args)


def test_a_loss(name):
    loss_fn, *args = LOSSES[name](64)
    assert_keeps_the_promise(list(LOSSES).index(name), loss_fn, args, losses.axis_of(name))
