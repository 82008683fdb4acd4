"""A test for each hint in `accumax/_util/xla.py`, which fails without it on a CPU, for an H100, or both."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
from accumax import accumulate, batch_grad, make_step
from benchmarks import h100_target, layouts, training, transformer
from benchmarks.harness import peak_bytes
from benchmarks.hlo import Program
from tests.helpers import ADAMW, DEVICE, ON_A_GPU, bytes_a_parameter, compiled, on_a_cpu, scratch, stepper

pytestmark = pytest.mark.counts


def test_tied_to():
    """On a CPU, the casts of unrolled layers would be kept from one microbatch to the next."""
    assert bytes_a_parameter(training.fused(ADAMW, 1), layers=4, scanned=False) < 21


def test_zero_if():
    """For an H100, the zero updates of a call that closes no window would be stored."""
    assert bytes_a_parameter(training.whole_batch(accumulate(ADAMW, 4))) < 22.5


def test_own_zeros():
    """For an H100, the sum would share its zeros with the updates of a step that is skipped."""
    way = training.fused(optax.apply_if_finite(ADAMW, 3), 1)
    assert bytes_a_parameter(way) < (17.5 if ON_A_GPU else 21)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_add_rows(platform):
    """On a mesh of TPUs, an affected XLA would lose terms that a scatter adds straight into a carried sum."""
    grad = accumax.microbatch(jax.grad(lambda table, ids: jnp.sin(table[ids]).sum()), 1, 4)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        traced = jax.jit(grad).trace(*jax.device_put((jnp.ones((96, 8)), jnp.arange(16)), P("data")))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    goes_through_zeros = re.search(r"optimization_barrier.*tensor<96x8xf32>$", text, re.MULTILINE) is not None
    assert goes_through_zeros == (platform == "tpu" and jax.__version_info__ < (0, 12))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_as_factor(platform):
    """A CPU could not run some of these products, as that of the Linen port's test. A GPU would copy the operands."""
    grad = accumax.microbatch(jax.grad(lambda w, x: jnp.sin(x @ w).sum()), 1, 2)
    traced = jax.jit(grad).trace(jnp.ones((8, 8), jnp.bfloat16), jnp.ones((64, 8), jnp.bfloat16))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("xbf16>) -> tensor<8x8xf32>" in re.findall(r"dot_general.*", text)[-1]) == (platform == "cuda")


def test_kept_as_loop():
    """Three examples are a microbatch of two and a lone one."""
    grad_fn = batch_grad(lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w.T).sum(axis=(1, 2)), microbatch_size=2)
    w, x = jax.ShapeDtypeStruct((16, 4096), jnp.float32), lambda n: jax.ShapeDtypeStruct((n, 4096, 16), jnp.float32)
    assert scratch(grad_fn, w, x(3)) < 1.1 * scratch(grad_fn, w, x(4))


@pytest.mark.parametrize(
    "loss", [lambda p, ids: p["table"][ids].sum(axis=(1, 2)), lambda p, ids: p["table"][ids].sum(axis=1) @ p["w"]]
)
@pytest.mark.parametrize("size", [None, 8])
def test_read_before_written(loss, size):
    """On a CPU, a loss that is linear in its lookups would copy the table."""
    params = {"table": jax.ShapeDtypeStruct((10**6, 16), jnp.float32), "w": jnp.ones(16)}
    tx = accumax.partition_tables("table", tables=accumax.adagrad(0.1, rowwise=True), dense=optax.sgd(1.0))
    step = make_step(batch_grad(loss, sparse="table", microbatch_size=size), tx)
    assert scratch(step, params, jax.eval_shape(tx.init, params), jnp.ones((16, 4), int), donate=(0, 1)) < 10**6


@pytest.mark.parametrize(("ids", "on_the_cpu"), [(81_920, 1.4), (8192, 3.5)])
def test_gathered_rows(ids, on_the_cpu):
    """The gathered state would take one more buffer: for an H100 without `behind_barrier`, and on a CPU, with too few
    ids for tiles, without the middle axis in `cpu_tiles.gather`."""
    table, tx = jax.ShapeDtypeStruct((10**6, 64), jnp.float32), accumax.sparse_rows(accumax.adagrad(0.1))
    grad = jax.eval_shape(lambda: accumax.RowSparse(jnp.zeros(ids, int), jnp.zeros((ids, 64)), 10**6))
    buffers = scratch(stepper(tx), table, jax.eval_shape(tx.init, table), grad, donate=(0, 1)) / (ids * 64 * 4)
    assert buffers < (2.5 if ON_A_GPU else on_the_cpu)


def test_behind_barrier_for_a_checkpoint():
    """For an H100, a checkpoint that a sink has entered would no longer recompute."""

    @jax.checkpoint
    def block(table, x, ids):
        return jnp.sin(jnp.tanh(table[ids] + x) @ table.T) @ table

    def loss(tables, ids):
        x = jnp.zeros((*ids.shape, 16))
        for table in tables:
            x = block(table, x, ids)
        return x.sum(axis=(1, 2))

    tables, ids = [jax.ShapeDtypeStruct((4096, 16), jnp.float32)] * 8, jax.ShapeDtypeStruct((2, 4096), jnp.int32)
    plain = jax.grad(lambda tables, ids: loss(tables, ids[:1]).mean())
    assert scratch(batch_grad(loss, microbatch_size=1), tables, ids) < 1.2 * scratch(plain, tables, ids)


def test_behind_barrier_for_unpack():
    """The tiers of the split would be merged into one concatenation of every gradient, which is slow to compile."""
    packed = accumax.pack([jnp.ones(128)] * 128)
    loss = lambda packed: sum(jnp.sum(x ** (i % 3 + 2)) for i, x in enumerate(packed.unpack()))
    widest = max(x.operands for x in Program(compiled(jax.grad(loss), packed)).everywhere("concatenate"))
    assert widest <= 32


@on_a_cpu
def test_sharded_like():
    """Every device would compute all the chosen examples."""
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    w, x = jax.device_put(
        (np.ones((16, 16), "f"), np.ones((128, 16), "f")), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data")))
    )
    grad_fn = batch_grad(lambda w, x: jnp.tanh(x @ w).sum(axis=1), select=accumax.hardest(32), microbatch_size=32)
    assert Program(compiled(grad_fn, w, x)).operations() <= (128 + 2 * 32) * 2 * 16 * 16 / 4


def test_pass_over():
    """Every call would clear and divide the sums of scanned layers, though only the first and the last need to."""

    def loss(layers, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0].sum(axis=1)

    layers, tx = jnp.ones((8, 64, 64)), accumax.accumulate(optax.sgd(0.1), 4)
    step = accumax.make_step(accumax.batch_grad(loss), tx)
    program = Program(compiled(step, layers, tx.init(layers), jnp.ones((2, 64)), donate=(0, 1)))
    assert not [x for x in program.on_every_call("fusion", "copy") if x.elements >= layers.size]


@pytest.mark.skipif(DEVICE != "h100", reason="this takes eight GPUs")
def test_in_usual_layout():
    """Under ZeRO-1, each stacked sum would be transposed into a second buffer."""
    layout, params = layouts.LAYOUTS["ZeRO-1"], transformer.shapes(8, 1024, vocabulary=128)
    way = training.fused(training.own_adamw(), 1, transformer.mean_loss, axis_name="data")
    program = layouts.compile_step(way, layout, h100_target.mesh_of(layout.sizes(8)), params, 16, 8)
    assert peak_bytes(program) / transformer.size(params) < 10
