import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
from accumax._optim import streaming
from benchmarks import h100_target, training, transformer
from tests.helpers import DEVICE, assert_close, compiles_of, needs_nnx, nnx, normal, on_a_cpu, stepper, train

CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
INNER = {
    "clip and AdamW": CLIPPED,
    "a clip afterwards": optax.chain(optax.adam(0.01), optax.clip_by_global_norm(0.1)),
    "Adafactor": optax.adafactor(0.01, momentum=0.9),
    "Muon": optax.contrib.muon(0.01),
    "Prodigy": optax.contrib.prodigy(),
    "8 bits": accumax.adamw(0.01, state_bits=8),
    "master_weights": accumax.master_weights(CLIPPED),
    "apply_if_finite": optax.apply_if_finite(CLIPPED, 3),
    "no state": optax.sgd(0.1),
}


def tree(seed, dtype=np.float32):
    shapes = {"a": (256, 256), "b": (128, 512), "bias": (256,)}
    return {name: normal(seed + i, *shape, dtype=dtype) / 16 for i, (name, shape) in enumerate(shapes.items())}


def loss_fn(params, x):
    return jnp.square(jnp.tanh(x @ params["a"] + params["bias"])[:, :128] @ params["b"]).mean()


def ordinary_step(tx):
    return lambda params, state, x: stepper(tx)(params, state, jax.grad(loss_fn)(params, x))


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """JAX gives a CPU's arrays the types of host memory too, and can run them as long as none is donated."""
    monkeypatch.setattr(streaming, "_has_own_memory", lambda _: True)


def on_the_host(state):
    return [jax.typeof(x).memory_space == jax.memory.Space.Host for x in jax.tree.leaves(state)]


def assert_large_ones_are_on_the_host(state):
    assert on_the_host(state) == [x.nbytes >= 2**16 for x in jax.tree.leaves(state)]


@pytest.mark.usefixtures("as_on_an_accelerator")
@pytest.mark.parametrize("name", INNER)
def test_the_numbers_and_the_state_are_the_inner_ones(name):
    params, grads = tree(0, jnp.bfloat16 if name == "master_weights" else np.float32), [tree(i) for i in (3, 6, 9)]
    if name == "apply_if_finite":
        grads[1]["b"] *= jnp.nan
    found = train(accumax.offload(INNER[name]), grads, params)
    assert_large_ones_are_on_the_host(found[1])
    assert_close(found, train(INNER[name], grads, params), atol=1.01 if name == "8 bits" else 1e-6)
    assert_close(found[0], train(INNER[name], grads, params)[0], atol=1e-4)


@pytest.mark.usefixtures("as_on_an_accelerator")
@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize("way", ["jax.jit", "microbatch", "accumax.jit", "make_step"])
def test_the_state_stays_on_the_host_with_one_compile_and_a_restored_one_goes_back(way, window):
    wrap = lambda tx: accumax.accumulate(tx, 2) if window else tx
    tx, plain, x = wrap(accumax.offload(CLIPPED)), wrap(CLIPPED), normal(9, 1024, 256)
    fused = lambda *args: accumax.make_step(accumax.batch_grad(loss_fn, microbatch_size=256), tx)(*args)[:2]
    fn = {"microbatch": accumax.microbatch(ordinary_step(tx), 2, 256), "make_step": fused}.get(way, ordinary_step(tx))

    def step(*args):
        return fn(*args)

    jitted = accumax.jit(step, memory="7MiB") if way == "accumax.jit" else jax.jit(step)
    found, expected = ((tree(0), x.init(tree(0))) for x in (tx, plain))
    found = jax.tree.map(lambda x: jax.device_put(x, x.sharding), found)  # As a step's results are, it is committed.
    found, expected = jitted(*found, x), jax.jit(ordinary_step(plain))(*expected, x)
    with compiles_of("step") as compiles:
        found, expected = jitted(*found, x), jax.jit(ordinary_step(plain))(*expected, x)
    assert not compiles
    restored = serialization.from_bytes(found, serialization.to_bytes(expected))
    for carry in (found, restored):
        params, state = jitted(*carry, x)
        assert sum(on_the_host(state)) == 4
        assert_close(params, jax.jit(ordinary_step(plain))(*expected, x)[0], atol=2e-3)


@on_a_cpu
def test_on_a_cpu_nothing_moves_and_the_state_can_be_donated():
    state, expected = (
        TrainState.create(apply_fn=None, params=tree(0), tx=x) for x in (accumax.offload(CLIPPED), CLIPPED)
    )
    assert not any(on_the_host(state))
    state = jax.jit(lambda state: state.apply_gradients(grads=tree(3)), donate_argnums=0)(state)
    state = state.apply_gradients(grads=tree(6))
    assert_close(state.params, expected.apply_gradients(grads=tree(3)).apply_gradients(grads=tree(6)).params)


@needs_nnx
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_in_an_nnx_optimizer():
    def trained(tx):
        optimizer = nnx.Optimizer(model := nnx.Linear(128, 128, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)
        step = accumax.jit(lambda m, o: o.update(m, nnx.grad(lambda m: jnp.square(m(normal(0, 4, 128))).mean())(m)))
        step(model, optimizer)
        step(model, optimizer)
        return model.kernel[...], sum(on_the_host(nnx.state(optimizer)))

    assert_close(trained(accumax.offload(CLIPPED)), (trained(CLIPPED)[0], 2), atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_state_is_sharded_as_the_parameters_are(kind):
    mesh, tx = jax.make_mesh((4,), ("data",), (kind,)), accumax.offload(CLIPPED)
    params, grads = jax.device_put((tree(0), tree(3)), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh if kind == AxisType.Explicit else None):
        state = tx.init(params)
        found = jax.jit(stepper(tx))(params, state, grads)
    for x in (state, found[1]):
        assert optax.tree.get(x, "mu")["a"].sharding.shard_shape((256, 256)) == (64, 256)
    assert_close(found, train(CLIPPED, [tree(3)], tree(0)))


def test_a_gradient_goes_through_an_update():
    def after(tx):
        return jax.jit(jax.grad(lambda g: stepper(tx)(tree(0), tx.init(tree(0)), g)[0]["b"].var()))(tree(3))

    momentum = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(10.0, momentum=0.9))
    assert_close(after(accumax.offload(momentum)), after(momentum), atol=1e-9)


def test_what_cannot_work_is_refused_with_the_right_order():
    for window in (accumax.accumulate(CLIPPED, 2), optax.MultiSteps(CLIPPED, 2)):
        with pytest.raises(ValueError, match=r"accumulate\(accumax.offload"):
            accumax.offload(window).init(tree(0))
    table, adagrad = normal(0, 256, 256), accumax.adagrad(0.1)
    with pytest.raises(ValueError, match=r"dense=accumax.offload"):
        accumax.sparse_rows(accumax.offload(adagrad)).init(table)
    tx = accumax.offload(accumax.sparse_rows(adagrad))
    with pytest.raises(ValueError, match=r"dense=accumax.offload"):
        tx.update(accumax.RowSparse([2], table[:1], num_rows=256), tx.init(table), table)
    with pytest.raises(TypeError, match="inner=1 is not"):
        accumax.offload(1)


def test_the_order_that_a_refusal_gives_works():
    grads = tree(3) | {"a": accumax.RowSparse(jnp.array([2]), normal(1, 1, 256), num_rows=256)}
    found, expected = (
        train(accumax.partition_tables("^a$", tables=accumax.adagrad(0.1), dense=x), [grads], tree(0))
        for x in (accumax.offload(CLIPPED), CLIPPED)
    )
    assert_close(found, expected)


@pytest.mark.counts
@pytest.mark.skipif(DEVICE != "h100", reason="a CPU has no memory apart from the host's")
@pytest.mark.parametrize("inner", [CLIPPED, optax.apply_if_finite(CLIPPED, 3)])
def test_only_one_parameters_state_is_on_the_device_at_a_time(inner, monkeypatch):
    way = training.decorated(accumax.offload(inner), 1)
    params = transformer.shapes(24, 1024, 128)
    args = h100_target.shapes_on_one((params, jax.eval_shape(way.tx.init, params), transformer.batch_shapes(4, 2)))

    def bytes_a_parameter():
        fit = accumax.jit(lambda *x: way.step(*x), memory="80GB", donate_argnums=(0, 1)).plan(*args)
        return fit.peak_bytes / transformer.size(params), fit.host_bytes / transformer.size(params)

    device, host = bytes_a_parameter()
    assert device < 10.6
    assert 7.9 < host < 8.1
    monkeypatch.setattr(streaming, "behind_barriers", list)
    assert bytes_a_parameter()[0] > 11.5
