"""A float16 loss that has a loss scale of its own, beside the scale that `batch_grad` gives it against underflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.lax import stop_gradient
from jax.sharding import PartitionSpec

from accumax import batch_grad
from tests.helpers import assert_close

SIZE = 4096


def losses(w, batch):
    return (jnp.tanh((w * batch["x"]).astype(jnp.float16)) * batch["gain"]).astype(jnp.float32)


def batch_with(gain, size=SIZE):
    return {"x": jnp.ones(size), "gain": jnp.full(size, gain, jnp.float16), "mask": jnp.ones(size)}


def keeping_its_value(loss, scale):
    return stop_gradient(loss) + scale * (loss - stop_gradient(loss))


def summed_in_a_scan(terms, scale):
    add = lambda total, share: (total + scale * share * terms, None)
    return jax.lax.scan(add, jnp.zeros_like(terms), jnp.array([0.25, 0.75]))[0]


SCALED = {
    "each loss": lambda w, b, scale: scale * losses(w, b),
    "the mean": lambda w, b, scale: losses(w, b).mean() * scale,
    "the terms": lambda w, b, scale: (scale * losses(w, b)).mean(),
    "a negative one": lambda w, b, scale: -scale * losses(w, b).mean(),
    "a divisor": lambda w, b, scale: losses(w, b).mean() / (1 / scale),
    "beside a decay": lambda w, b, scale: scale * (losses(w, b).mean() + w**2),
    "a masked mean": lambda w, b, scale: scale * (losses(w, b) * b["mask"]).sum() / b["mask"].sum(),
    "over the count": lambda w, b, scale: (losses(w, b) * b["mask"]).sum() * (scale / b["mask"].sum()),
    "the gradient alone": lambda w, b, scale: keeping_its_value(losses(w, b).mean(), scale),
    "chosen by a mask": lambda w, b, scale: jnp.where(b["mask"] > 0, scale, 0) * losses(w, b),
    "in a jit": jax.jit(lambda w, b, scale: scale * losses(w, b).mean()),
    "in a scan": lambda w, b, scale: summed_in_a_scan(losses(w, b), scale).mean(),
    "in a branch": lambda w, b, scale: jax.lax.cond(
        scale > 1, lambda x: scale / 2 * x, lambda x: x, losses(w, b)
    ).mean(),
}


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("is_traced", [False, True], ids=["constant", "traced"])
def test_a_scale_that_suits_the_whole_batch_does_not_overflow(name, is_traced):
    loss_fn, w, batch, scale = SCALED[name], jnp.float32(0), batch_with(64), 2.0**15
    expected = jax.grad(lambda w: loss_fn(w, batch, scale).mean())(w)
    grad_fn = jax.jit(batch_grad(loss_fn, microbatch_size=8), static_argnums=() if is_traced else 2)
    assert jnp.isfinite(expected)
    assert_close(grad_fn(w, batch, scale)[0], expected, rtol=2e-3)


def test_a_scale_in_the_model_state_does_not_overflow():
    grad_fn = batch_grad(lambda w, b, state: (state * losses(w, b), state), microbatch_size=8, has_state=True)
    assert_close(jax.jit(grad_fn)(0.0, batch_with(64), state=jnp.float32(2**15))[0], 64 * 2**15, rtol=2e-3)


@pytest.mark.parametrize(
    ("loss_fn", "multiple"),
    [
        (lambda w, b: 4 * losses(w, b), 4),
        (lambda w, b: losses(w, b) - 1e9 * (1 - b["mask"]), 1),
        (lambda w, b: losses(w, b).mean() + 1e6 * (w**2).sum(), 1),
        (lambda w, b: losses(w, b) + stop_gradient(1e6 * losses(w, b)), 1),
        (lambda w, b: losses(w, b | {"x": 1e6 * (b["x"] / 1e6)}), 1),
    ],
    ids=["a small scale", "a bias that masks", "a strong decay", "a term with no gradient", "inside the model"],
)
def test_what_is_no_large_scale_leaves_the_guard_against_underflow(loss_fn, multiple):
    found = jax.jit(batch_grad(loss_fn, microbatch_size=8))(jnp.float32(0), batch_with(0.001, 65_536))[0]
    assert_close(1000 * found, multiple, rtol=2e-3)


def test_an_effect_that_gives_a_factor_runs_once():
    calls = []

    def factor():
        calls.append(None)
        return np.float32(3)

    loss_fn = lambda w, b: io_callback(factor, jax.ShapeDtypeStruct((), jnp.float32)) * losses(w, b)
    assert_close(jax.jit(batch_grad(loss_fn))(0.0, batch_with(1, 8))[0], 3, rtol=2e-3)
    assert len(calls) == 1


@pytest.mark.parametrize("check_vma", [False, True])
def test_devices_that_pool_their_losses_may_each_have_a_scale(check_vma):
    def on_device(w, batch, scale):
        loss_fn = lambda w, b: jax.lax.pmean(scale[0] * losses(w, b).mean(), "data")
        return batch_grad(loss_fn, microbatch_size=8, axis_name="data")(w, batch)[0]

    mesh, rows = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), PartitionSpec("data")
    specs = {"in_specs": (PartitionSpec(), rows, rows), "out_specs": PartitionSpec()}
    scales = jnp.array([1, 4, 16, 2.0**15])
    found = jax.jit(jax.shard_map(on_device, mesh=mesh, check_vma=check_vma, **specs))(0.0, batch_with(64), scales)
    assert_close(found, 64 * scales.mean(), rtol=2e-3)
