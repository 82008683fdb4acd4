"""Real models on four devices, against one."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
import accumax.flax
from accumax import batch_grad, chunked, make_step
from benchmarks.hlo import Program
from tests.devices import layouts
from tests.devices.layouts import LAYOUTS, on_one_device, start
from tests.helpers import assert_close, assert_same_bits, compiled, compiles_of, crossed, needs_nnx, nnx, normal

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
SGD = optax.sgd(1.0)


def data_mesh(kind):
    return jax.make_mesh((4,), ("data",), (kind,))


def shard(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def executed(program, opcode, gates_open=True):
    return list(Program(program).executed(opcode, gates_open))


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_language_model_equals_one_device_and_compiles_once(name):
    expected, params, mesh = on_one_device(), start(), layouts.mesh_for(LAYOUTS[name])
    with jax.set_mesh(mesh), compiles_of("step") as compiles:
        step, *carry = layouts.make(LAYOUTS[name], mesh, params)
        before = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(carry)]
        params, state = layouts.train(step, *carry, mesh)
        window = accumax.last_window(state)
    assert_close((params, (window.value, window.metrics)), expected, rtol=1e-3, atol=2e-5)
    assert [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves((params, state))] == before
    assert len(compiles) == 1


def test_a_run_resumes_on_fewer_devices_in_the_middle_of_a_window(tmp_path):
    expected, params, layout = on_one_device()[0], start(), layouts.ONE_REDUCTION_A_WINDOW
    with jax.set_mesh(mesh := layouts.mesh_for(layout)):
        params, state = layouts.train(*layouts.make(layout, mesh, params), mesh, range(3))
    by_flax = serialization.msgpack_restore(serialization.to_bytes(state))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        as_numpy = jax.tree.map(
            lambda _: ocp.RestoreArgs(restore_type=np.ndarray),
            checkpointer.metadata(tmp_path / "state").item_metadata.tree,
        )
        by_orbax = checkpointer.restore(tmp_path / "state", restore_args=as_numpy)
    params, layout = jax.device_get(params), dataclasses.replace(layout, shape=(2, 1))
    with jax.set_mesh(mesh := layouts.mesh_for(layout)):
        step, params, fresh = layouts.make(layout, mesh, params)
        state = accumax.convert_state(by_flax, fresh)
        assert_same_bits(accumax.convert_state(by_orbax, fresh), state)
        params, _ = layouts.train(step, params, state, mesh, [3])
    assert_close(params, expected, rtol=1e-3, atol=2e-5)


def test_state_of_another_number_of_devices_is_refused():
    tx, w = accumax.accumulate(SGD, 2, axis_name="data"), np.zeros(3, np.float32)
    with jax.set_mesh(data_mesh(AxisType.Auto)):
        state = jax.device_get(tx.init(w))
    with jax.set_mesh(layouts.mesh_for(layouts.Layout((2, 1)))), pytest.raises(ValueError, match="convert_state"):
        make_step(batch_grad(lambda w, x: x @ w, axis_name="data"), tx)(w, state, jnp.ones((4, 3)))


def plain(w, x):
    return jnp.tanh(x @ w).sum(axis=1)


def constrained(mesh):
    place = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return lambda w, x: jnp.tanh(place(x @ w, NamedSharding(mesh, P("data")))).sum(axis=1)


def with_out_sharding(mesh):
    sharding = NamedSharding(mesh, P("data")) if mesh.explicit_axes else None
    return lambda w, x: jnp.tanh(jnp.dot(x, w, out_sharding=sharding)).sum(axis=1)


def with_shard_map(mesh):
    return jax.shard_map(plain, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))


LOSSES = {
    "plain": lambda mesh: plain,
    "constraint": constrained,
    "out_sharding": with_out_sharding,
    "shard_map": with_shard_map,
}
W, X = np.asarray(normal(0, 16, 16)) / 4, np.asarray(normal(1, 128, 16))


def in_place(loss, **options):
    def run(w, x):
        after, _, info = make_step(batch_grad(loss, microbatch_size=32, **options), SGD)(w, SGD.init(w), x)
        return jax.reshard(w, P()) - jax.reshard(after, P()) if jax.typeof(
            w
        ).sharding.spec.reduced else w - after, info.losses

    return run


def alone(loss, **options):
    def run(w, x):
        grads, info = batch_grad(loss, microbatch_size=32, **options)(w, x)
        return grads, info.losses

    return run


def in_chunks(loss, **options):
    return jax.grad(lambda w, x: ((losses := chunked(loss, 32, **options)(w, x)).mean(), losses), has_aux=True)


WAYS = pytest.mark.parametrize("way", [alone, in_place, in_chunks])


@KINDS
@crossed(name=LOSSES, way=[alone, in_place, in_chunks], set_mesh=[True, False])
def test_without_axis_name_each_device_computes_its_share(name, set_mesh, way, kind):
    expected, mesh = (jax.grad(lambda w: plain(w, X).mean())(W), plain(W, X)), data_mesh(kind)
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        args = shard(W, mesh), shard(X, mesh, "data")
        program = compiled(way(LOSSES[name](mesh)), *args)
        assert_close(program(*args), expected, atol=1e-5)
    passes = 3 if way is in_chunks else 2
    assert Program(program).operations() <= passes * 2 * X.size * 16 / 4
    assert all(
        x.elements <= len(X) for x in Program(program).everywhere("all-gather", "all-to-all", "collective-permute")
    )


@KINDS
@pytest.mark.parametrize("name", ["plain", "constraint"])
def test_without_axis_name_scoring_and_the_chosen_are_shared_too(name, kind):
    mesh, top = data_mesh(kind), lambda w: jax.lax.top_k(plain(w, X), 32)[0]
    expected = jax.grad(lambda w: top(w).mean())(W), top(W)
    with jax.set_mesh(mesh):
        args = shard(W, mesh), shard(X, mesh, "data")
        program = compiled(in_place(LOSSES[name](mesh), select=accumax.hardest(32)), *args)
        assert_close(program(*args), expected, atol=1e-5)
    assert Program(program).operations() <= (128 + 2 * 32) * 2 * 16 * 16 / 4
    assert all(x.elements < X.size for x in Program(program).everywhere("all-gather"))


@KINDS
@pytest.mark.parametrize(
    ("examples", "size", "sizes"), [(36, 16, {12}), (20, 12, {12, 8}), (12, 2, {2}), (8, 3, {2, 3})]
)
def test_sizes_that_do_not_divide(examples, size, sizes, kind):
    loss = lambda w, x: (plain(w, x), jnp.full_like(x[:, 0], len(x)))
    weights, x = np.float32(np.arange(examples) % 5 > 1), X[:examples]
    expected = jax.grad(lambda w: jnp.average(plain(w, x), weights=weights))(W), plain(W, x) * weights
    with jax.set_mesh(mesh := data_mesh(kind)):
        x, sharded_weights = shard((np.where(weights[:, None], x, np.nan), weights), mesh, "data")
        grads, info = jax.jit(batch_grad(loss, has_aux=True, microbatch_size=size, exact=False))(
            shard(W, mesh), x, weights=sharded_weights
        )
    assert_close((grads, info.losses), expected, atol=1e-5)
    assert set(np.asarray(info.aux)[weights > 0].tolist()) == sizes


RNN = linen.RNN(linen.GRUCell(4))
CONTROL_FLOW = {
    "ctc": (
        lambda: W,
        lambda w, x: optax.ctc_loss(
            (x @ w).reshape(-1, 4, 4), jnp.zeros((len(x), 4)), jnp.ones((len(x), 1), int), jnp.zeros((len(x), 1))
        ),
    ),
    "RNN": (
        lambda: RNN.init(jax.random.key(0), jnp.ones((1, 4, 4))),
        lambda params, x: RNN.apply(params, x.reshape(-1, 4, 4)).sum(axis=(1, 2)),
    ),
    "cond": (lambda: W, lambda w, x: jax.lax.cond(w[0, 0] < 9, lambda: plain(w, x), lambda: jnp.zeros(len(x)))),
}


@KINDS
@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_with_axis_name_control_flow_may_have_constants(name, kind):
    params, loss = jax.device_get(CONTROL_FLOW[name][0]()), CONTROL_FLOW[name][1]
    expected = jax.jit(jax.grad(lambda params: loss(params, X).mean()))(params)
    with jax.set_mesh(mesh := data_mesh(kind)):
        args = shard(params, mesh), shard(X, mesh, "data")
        assert_close(jax.jit(batch_grad(loss, microbatch_size=8, axis_name="data"))(*args)[0], expected, atol=1e-5)
        in_chunks = jax.jit(jax.grad(lambda *args: chunked(loss, 8, axis_name="data")(*args).mean()))
        assert_close(in_chunks(*args), expected, atol=1e-5)


@KINDS
@WAYS
@pytest.mark.parametrize("make", [constrained, with_shard_map])
def test_with_axis_name_a_model_that_names_that_axis_is_refused(make, way, kind):
    with jax.set_mesh(mesh := data_mesh(kind)), pytest.raises(ValueError, match="Leave axis_name out"):
        jax.jit(way(make(mesh), axis_name="data"))(shard(W, mesh), shard(X, mesh, "data"))


@KINDS
def test_chunked_with_axis_name_reduces_once(kind):
    loss = lambda encode: lambda w, x: jnp.sin(encode(w, x)).sum()
    expected = jax.grad(loss(plain))(W, X)
    with jax.set_mesh(mesh := data_mesh(kind)):
        args = shard(W, mesh), shard(X, mesh, "data")
        program = compiled(jax.grad(loss(chunked(plain, 4, axis_name="data"))), *args)
        assert_close(program(*args), expected, atol=1e-4)
    assert len(executed(program, "all-reduce")) == 1


@KINDS
@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
def test_make_step_reduces_once_a_window_in_place(shape, kind):
    tx, mesh = accumax.accumulate(SGD, 2, axis_name="data"), layouts.mesh_for(layouts.Layout(shape), kind)
    layers = np.stack([np.asarray(normal(i, 64, 64)) / 8 for i in range(16)])
    batch, weights = np.asarray(normal(0, 32, 64)), np.float32(np.arange(32) % 7 > 2)

    def loss(layers, x):
        return jax.lax.scan(lambda y, w: (y + jnp.tanh(x @ w).sum(axis=1), None), jnp.zeros_like(x[:, 0]), layers)[0]

    expected = layers - jax.grad(lambda w: jnp.average(loss(w, batch), weights=weights))(layers)
    with jax.set_mesh(mesh):
        step = make_step(batch_grad(loss, microbatch_size=2, axis_name="data"), tx)
        params = shard(layers, mesh, None, None, "model")
        carry, halves = (params, tx.init(params)), [shard((batch[i::2], weights[i::2]), mesh, "data") for i in (0, 1)]
        program = compiled(lambda carry, x, w: step(*carry, x, weights=w)[:2], carry, *halves[0], donate=(0,))
        for half in halves:
            carry = program(carry, *half)
    assert_close(carry[0], expected, atol=1e-5)
    large = lambda opcode, gates_open: [x for x in executed(program, opcode, gates_open) if x.elements >= 64 * 32]
    assert (len(large("all-reduce", False)), len(large("all-reduce", True))) == (0, 1)
    # jax 0.10 gathers what enters a shard_map along the explicit axes that it leaves alone.
    if kind == AxisType.Auto or shape[1] == 1 or jax.__version_info__ >= (0, 12):
        assert not large("all-gather", True)
        assert program.memory_analysis().temp_size_in_bytes < 1.5 * layers.nbytes / shape[1]


def test_a_pair_with_axis_name_works_only_through_make_step():
    tx, grad_fn = accumax.accumulate(SGD, 2, axis_name="data"), batch_grad(plain, axis_name="data")
    with jax.set_mesh(mesh := data_mesh(AxisType.Auto)), pytest.raises(ValueError, match="join the two with make_step"):
        tx.update(grad_fn(W, shard(X, mesh, "data"))[0], tx.init(W))


@KINDS
@pytest.mark.parametrize(
    "inner", [accumax.adamw(0.1), optax.adamw(0.1), accumax.adamw(0.1, state_bits=8)], ids=["ours", "stock", "8"]
)
def test_zero_1_state_stays_sharded_beside_replicated_parameters(inner, kind):
    tx, w, x = accumax.accumulate(inner, 2), np.asarray(normal(0, 128, 32)) / 8, np.asarray(normal(1, 16, 128))
    step = make_step(batch_grad(plain, microbatch_size=8), tx)

    def run(step, carry, x):
        for _ in range(4):
            carry = step(*carry, x)[:2]
        return carry

    expected = jax.device_get(run(jax.jit(step), (w, tx.init(w)), x)[0])
    with jax.set_mesh(mesh := data_mesh(kind)), compiles_of("step") as compiles:
        carry = shard(w, mesh), tx.init(shard(w, mesh, "data"))
        placed = jax.tree.map(lambda x: x.sharding, carry)
        step = jax.jit(step, out_shardings=(*placed, None) if kind == AxisType.Auto else None)
        params, state = run(step, carry, shard(x, mesh, "data"))
    assert_close(params, expected, atol=0.02 if "codes" in repr(state) else 1e-4)
    assert params.sharding.is_fully_replicated
    assert {x.sharding.shard_shape(x.shape)[0] for x in jax.tree.leaves(state) if x.ndim} == {32}
    assert len(compiles) == 1


@WAYS
def test_reduced_parameters(way):
    if way is in_chunks and jax.__version_info__ < (0, 10, 2):
        pytest.skip("this jax cannot differentiate a scan of a checkpoint with reduced parameters")
    expected = jax.grad(lambda w: plain(w, X).mean())(W)
    with jax.set_mesh(mesh := data_mesh(AxisType.Explicit)):
        w = jax.device_put(W, P(reduced={"data"}))
        grads = jax.jit(lambda w, x: jax.reshard(way(plain)(w, x)[0], P()))(w, shard(X, mesh, "data"))
    assert_close(grads, expected, atol=1e-5)


@KINDS
def test_a_buffer_of_rows_keeps_its_sharding_beside_a_sharded_table(kind):
    tx = accumax.accumulate(accumax.sparse_rows(accumax.adagrad(0.1)), 2, max_rows={"": 32})
    with jax.set_mesh(mesh := data_mesh(kind)), compiles_of("step") as compiles:
        lookup = lambda table, ids: table.at[ids].get(out_sharding=P("data") if mesh.explicit_axes else None)
        step = jax.jit(make_step(batch_grad(lambda *args: jnp.sin(lookup(*args)), sparse=True), tx))
        table, ids = shard((X, np.arange(16) * 7), mesh, "data")
        carry = table, tx.init(table)
        for _ in range(3):
            carry = step(*carry, ids)[:2]
    assert len(compiles) == 1


@needs_nnx
@KINDS
def test_an_nnx_stream_gives_each_device_a_mask_of_its_own(kind):
    def masks(model, x):
        return model(x).sum(axis=1), model(x) == 0

    with jax.set_mesh(mesh := data_mesh(kind)):
        model, x = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), shard(np.ones((4, 64), np.float32), mesh, "data")
        grad_fn = nnx.jit(accumax.flax.module_grad(masks, has_aux=True, axis_name="data"))
        assert len(np.unique(np.concatenate([np.asarray(grad_fn(model, x)[1].aux) for _ in range(2)]), axis=0)) == 8


@KINDS
def test_with_axis_name_a_counter_that_depends_on_the_examples_is_refused(kind):
    def counting(w, x, state):
        return plain(w, x), {"positive": state["positive"] + (x > 0).sum(), "calls": state["calls"] + 1}

    grad_fn = batch_grad(counting, has_state=True, axis_name="data", microbatch_size=8)
    with jax.set_mesh(mesh := data_mesh(kind)), pytest.raises(ValueError, match=r"state\['positive'\].*metric"):
        jax.jit(grad_fn)(shard(W, mesh), shard(X, mesh, "data"), state={"positive": 0, "calls": 0})
