"""Corners of JAX that a model may use, each against plain JAX."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.ode import odeint
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
from accumax import batch_grad
from accumax._jaxpr import calls
from tests.helpers import assert_close, dense, normal, on_a_cpu, scratch

TABLE, IDS = np.asarray(normal(0, 12, 4)) / 4, np.arange(8) % 5


@pytest.mark.parametrize("size", [None, 4])
def test_a_function_of_each_row_under_explicit_axes(size):
    loss = lambda t, ids: jnp.sin(jnp.tanh(t).at[ids].get(out_sharding=P("data"))).sum(axis=1)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        args = jax.device_put((TABLE, IDS), (P(), P("data")))
        found = jax.device_get(jax.jit(batch_grad(loss, sparse=True, microbatch_size=size))(*args)[0])
    assert_close(dense(found), jax.grad(lambda t: jnp.sin(jnp.tanh(t)[IDS]).sum(axis=1).mean())(TABLE))


@pytest.mark.parametrize(
    "fn", [jnp.arctanh, jax.scipy.special.erfinv, lambda t: lax.cummax(t, 1), lambda t: jnp.tile(t, 2)]
)
def test_any_function_that_the_table_of_axes_knows_waits_for_the_lookup(fn):
    loss = lambda t, ids: jnp.sin(fn(t)[ids]).sum(axis=1)
    assert_close(dense(batch_grad(loss, sparse=True)(TABLE, IDS)[0]), jax.grad(lambda t: loss(t, IDS).mean())(TABLE))


@pytest.mark.parametrize("size", [None, 2])
def test_remat_of_an_ode_with_constant_times(size):
    loss = lambda w, x: odeint(lambda y, t, w: -w * y, x, np.float32([0, 0.5, 1]), w)[-1]
    found = jax.jit(batch_grad(loss, remat=True, microbatch_size=size))(0.5, jnp.arange(4.0))[0]
    assert_close(found, -1.5 * np.exp(-0.5), rtol=1e-4)


@jax.custom_vjp
def doubled(x):
    def kernel(x, out):
        out[...] = 2 * x[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (doubled(g),))


def printed(x):
    jax.debug.print("{}", x[0, 0])
    return x


@on_a_cpu
@pytest.mark.parametrize("inside", [doubled, printed])
def test_remat_of_a_layer_with_a_kernel_or_an_effect_takes_the_memory_of_a_checkpoint_by_hand(inside):
    def used(wrap, remat):
        layer = wrap(lambda x, w: (x + inside(jax.nn.gelu(x @ w)) @ w.T, None))
        grad_fn = batch_grad(lambda layers, x: lax.scan(layer, x, layers)[0].sum(axis=1), remat=remat)
        return scratch(grad_fn, *(jax.ShapeDtypeStruct(x, jnp.float32) for x in [(24, 64, 512), (4096, 64)]))

    assert used(lambda fn: fn, True) <= 1.25 * used(jax.checkpoint, False)


@pytest.mark.parametrize("size", [None, 2])
def test_parameters_in_host_memory(size):
    on_host = jnp.zeros(()).sharding.with_memory_kind("pinned_host")
    loss = lambda w, x: jnp.sin(x @ jax.device_put(w, jax.memory.Space.Device)).mean()
    w, x = jax.device_put(TABLE, on_host), normal(0, 4, 12)
    assert_close(jax.jit(batch_grad(loss, microbatch_size=size))(w, x)[0], jax.jit(jax.grad(loss))(w, x))


def test_a_window_of_rows_with_no_gate_never_makes_a_gpu_wait_for_the_host():
    grad_fn = batch_grad(lambda t, ids: t[ids].sum(axis=1), sparse=True)
    inner, like = accumax.sparse_rows(optax.adagrad(0.1)), jax.eval_shape(grad_fn, table := jnp.ones((999, 4)), IDS)[0]
    tx = accumax.accumulate(inner, 4, gate="select", grads_like=like)
    traced = jax.jit(accumax.make_step(grad_fn, tx)).trace(table, tx.init(table), IDS)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" not in text


def test_rebuilding_a_scan_changes_no_flag_for_other_threads():
    seen = []
    jax.config.update("jax_scan3", True)
    try:
        with calls._differentiable_scans():
            (thread := threading.Thread(target=lambda: seen.append(jax.config.jax_scan3))).start()
            thread.join()
            seen.append(jax.config.jax_scan3)
    finally:
        jax.config.update("jax_scan3", False)
    assert seen == [True, False]
