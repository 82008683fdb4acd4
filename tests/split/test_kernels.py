"""Pallas kernels and cuDNN's attention, whose shapes are built in."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import accumax
from accumax._jaxpr.axes import cudnn_attention
from accumax._jaxpr.calls import equations
from accumax._jaxpr.interpreter import trace
from accumax._split import budget
from benchmarks.work import as_lowered
from tests.helpers import assert_close, normal


def loss_of(attend):
    def loss_fn(w, x):
        heads = (x @ w).reshape(*x.shape[:2], 3, 1, -1)
        return jnp.square(attend(*jnp.unstack(heads, axis=2))).mean()

    return jax.grad(loss_fn)


def splash(q, k, v):
    from jax.experimental.pallas.ops.tpu import splash_attention as sa

    kernel = sa.make_splash_mha_single_device(sa.MultiHeadMask([sa.CausalMask((128, 128))]), interpret=True)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)))


def mha(q, k, v):
    attention = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")  # The newest jax has dropped it.
    return attention.mha(q, k, v, None, causal=True, interpret=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("attend", [splash, mha])
def test_pallas_attention_is_split(attend):
    whole, args = loss_of(attend), (normal(0, 4, 384) / 8, normal(1, 11, 128, 4))
    whole, split = (jax.jit(x).lower(*args).compile() for x in (whole, accumax.microbatch(whole, 1, 2)))
    assert_close(split(*args), whole(*args), rtol=1e-4)
    assert split.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes / 3


@pytest.mark.parametrize("use", ["its place", "another example", "one result"])
def test_a_kernel_that_looks_beyond_its_example_runs_whole(use):
    def kernel(x, out):
        out[...] = x[...] + (pl.program_id(0) if use == "its place" else 0)

    def fn(x):
        read = pl.BlockSpec((1, 64), lambda i: (len(x) - 1 - i if use == "another example" else i, 0))
        written = pl.BlockSpec((1, 64), lambda i: (0 if use == "one result" else i, 0))
        shape = jax.ShapeDtypeStruct((1 if use == "one result" else len(x), 64), x.dtype)
        call = pl.pallas_call(kernel, shape, grid=(len(x),), in_specs=[read], out_specs=written, interpret=True)
        return call(x @ jnp.ones((1, 64)))

    assert_close(jax.jit(accumax.microbatch(fn, 0, 2))(normal(0, 6, 1)), fn(normal(0, 6, 1)))


def test_cudnn_attention_is_lowered_for_a_microbatch(monkeypatch):
    """It cannot run here, and asks for the device that it is on."""
    module = inspect.getmodule(jax.nn.dot_product_attention).cudnn_dot_product_attention.__globals__
    monkeypatch.setitem(module, "check_cudnn_version", lambda: 91000)
    monkeypatch.setitem(module, "check_compute_capability", lambda _: True)
    monkeypatch.setitem(module, "is_cuda_compute_capability_equal", lambda version: version == "9.0")
    whole = loss_of(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True, implementation="cudnn"))
    args = jnp.zeros((4, 192), jnp.bfloat16), jnp.zeros((12, 128, 4), jnp.bfloat16)
    expanded = as_lowered(accumax.microbatch(whole, 1, 2), *args)
    calls = [eqn for eqn in equations(expanded) if "dot_product_attention" in eqn.primitive.name]
    assert [eqn.invars[0].aval.shape for eqn in calls] == [(2, 128, 1, 64)] * 2


def test_cudnn_attention_with_a_score_mod_runs_whole():
    shapes = [(4, 128, 4, 64)] * 3 + [(0,)] * 7 + [(4, 1, 1)]
    eqn = trace(lambda *x: jax.lax.optimization_barrier(x), *map(jnp.zeros, shapes)).program.eqns[0]
    for score_mod, expected in [(None, 1), (jnp.add, 0)]:
        assert len(list(cudnn_attention(eqn.replace(params={"dropout_rate": 0, "score_mod": score_mod})))) == expected


def row_by_row(kernel, x, index_map=lambda i: (i, 0), **options):
    read, written = pl.BlockSpec((1, 64), index_map), pl.BlockSpec((1, 64), lambda i: (i, 0))
    options = {"in_specs": [read], "out_specs": written} | options
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(len(x),), interpret=True, **options)


def copy(x, *others):
    others[-1][...] = x[...]


def running_sum(x, out, total):
    total[...] = jnp.where(x[0, 0] == 0, 0, total[...]) + x[...]
    out[...] = total[...]


KERNELS = {
    "its place in an index map": lambda x: (
        row_by_row(copy, x, lambda i: (pl.program_id(0), 0))(jnp.arange(6.0)[:, None] + 0 * x[0]) + x
    ),
    "a sum in scratch": lambda x: row_by_row(running_sum, x, scratch_shapes=[pltpu.VMEM((1, 64), x.dtype)])(x),
    "an alias": lambda x: row_by_row(
        copy,
        x,
        in_specs=[pl.BlockSpec((1, 64), lambda i: (i, 0)), pl.BlockSpec(memory_space=pl.ANY)],
        input_output_aliases={1: 0},
    )(x, jnp.zeros(x.shape)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_whose_steps_are_not_independent_runs_whole(name, monkeypatch):
    monkeypatch.setattr(budget, "small_bytes", lambda *_: [0])
    fn, x = lambda x: KERNELS[name](x @ jnp.ones((1, 64))), jnp.arange(6.0)[:, None]
    assert_close(jax.jit(accumax.microbatch(fn, 0, 2))(x), fn(x))


@pytest.mark.parametrize("size", [32, 300])
def test_a_kernel_on_blocks_of_rows_gets_whole_blocks(size):
    def centered(x, out):
        out[...] = x[...] - x[...].mean(axis=0)

    def fn(w, x):
        h, block = jnp.tanh(x @ w), pl.BlockSpec((128, 256), lambda i: (i, 0))
        like = jax.ShapeDtypeStruct(h.shape, h.dtype)
        return jnp.sin(
            pl.pallas_call(centered, like, grid=(32,), in_specs=[block], out_specs=block, interpret=True)(h)
        ).std()

    args = normal(0, 4, 256), normal(1, 4096, 4)
    whole, split = (jax.jit(x).lower(*args).compile() for x in (fn, accumax.microbatch(fn, 1, size)))
    assert_close(split(*args), whole(*args), rtol=1e-4)
    assert split.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes / 6
