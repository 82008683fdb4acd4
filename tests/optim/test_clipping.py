import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import RowSparse, clip_by_global_norm
from tests.helpers import assert_close, dense, normal, scratch, train

GRADS = {"w": normal(0, 4, 3), "b": normal(1, 3), "z": jnp.complex64([1 + 2j])}


@pytest.mark.parametrize("max_norm", [0.0, 0.5, 100.0, np.inf])
def test_it_has_the_numbers_and_the_state_of_optax(max_norm):
    ours, theirs = (clip(max_norm) for clip in (clip_by_global_norm, optax.clip_by_global_norm))
    assert_close(ours.update(GRADS, ours.init(GRADS)), theirs.update(GRADS, theirs.init(GRADS)))


def test_rows_and_packed_buffers_are_clipped_as_their_dense_tensors():
    rows = RowSparse([1, 1, -1, 3], normal(2, 4, 2), 5)
    found, _ = clip_by_global_norm(0.5).update({"rows": rows, "packed": accumax.pack(GRADS)}, optax.EmptyState())
    expected, _ = optax.clip_by_global_norm(0.5).update([rows.to_dense(), GRADS], optax.EmptyState())
    assert_close([dense(found["rows"]), found["packed"].unpack()], expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_the_norm_of_a_long_tensor_is_that_of_float64(dtype):
    x = (300 + normal(0, 2**22)).astype(dtype)
    assert_close(jax.jit(accumax.global_norm)(x), np.linalg.norm(np.asarray(x, np.float64)), rtol=1e-4)


def test_the_norm_of_a_window_is_kept_before_clipping():
    tx = accumax.accumulate(optax.chain(clip_by_global_norm(1.0, keep_norm=True), optax.sgd(1.0)), 2)
    params, state = train(tx, [2.0, 4.0, 100.0])
    assert (params, optax.tree.get(state, "grad_norm")) == (-1, 3)


@pytest.mark.counts
def test_it_stores_no_squares():
    x = jnp.ones((1024, 1024))
    assert scratch(lambda x: clip_by_global_norm(1.0).update(x, optax.EmptyState())[0], x, donate=(0,)) < x.nbytes / 100


def test_a_negative_norm_is_refused():
    with pytest.raises(ValueError, match=r"max_norm=-1 .*0 or more"):
        clip_by_global_norm(-1)


def test_the_norm_is_that_of_the_rescaled_gradient():
    tx, w = optax.chain(accumax.clip_by_global_norm(2.5), accumax.adagrad(1.0)), jnp.zeros(2)
    for grad in (jnp.array([3.0, 4.0]), jnp.array([0.3, 0.4])):
        assert_close(tx.update(1024 * grad, tx.init(w), w, rescale_grad=1 / 1024), tx.update(grad, tx.init(w), w))
