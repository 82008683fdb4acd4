"""Losses as people write them, against the unsplit function."""

import jax
import pytest

import accumax
from benchmarks.work import multiplications
from tests.helpers import assert_close
from tests.split import losses

LOSSES = losses.MEANS | losses.COUPLED


def both(name, n, size):
    loss_fn, *args = LOSSES[name](n)
    whole = jax.value_and_grad(loss_fn, has_aux=True)
    return whole, accumax.microbatch(whole, 1, size, in_axes=losses.axis_of(name)), args


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_the_unsplit_result_in_a_share_of_the_memory_and_little_more_work(name):
    whole, split, args = both(name, 64, 2)
    assert multiplications(split, *args) / multiplications(whole, *args) <= (
        1.05 if name in losses.MEANS else 3 if name == "batch_norm" else 1.6
    )
    whole, split = (jax.jit(x).lower(*args).compile() for x in (whole, split))
    assert_close(split(*args), whole(*args), rtol=2e-4, atol=2e-5)
    used, unsplit = (x.memory_analysis().temp_size_in_bytes for x in (split, whole))
    assert used / unsplit <= (0.3 if name == "clip" else 0.12)
