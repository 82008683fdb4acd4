"""`axis_name` on four devices, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
from accumax import accumulate, batch_grad
from benchmarks.hlo import Program
from tests.helpers import assert_close, compiled, crossed, dense, normal, stepper

WEIGHTS = np.array([1, 2, 0, 5, 0, 0, 0, 0, 3, 1, 1, 9, 0, 0, 0.5, 0], np.float32)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((4,), ("data",), (request.param,))


def model():
    return jax.device_get({"table": normal(0, 11, 3), "w": normal(1, 3, 80)})


def data(seed):
    x = np.where(WEIGHTS[:, None] > 0, normal(seed, 16, 80), np.nan)
    return {"ids": np.random.default_rng(seed).integers(11, size=16, dtype=np.int32), "x": x}


def loss_fn(params, batch):
    return jnp.square(jnp.tanh(params["table"][batch["ids"]] @ params["w"]) - batch["x"]).mean(1)


def specs(tree):
    return jax.tree.map(lambda x: x.sharding.spec, tree)


@crossed(
    options=[{}, {"select": accumax.hardest(5)}, {"select": accumax.random_hard(99), "sparse": "table"}],
    inside=[False, True],
    kind=[AxisType.Auto, AxisType.Explicit],
)
def test_batch_grad_equals_one_device_with_one_all_reduce(options, inside, kind):
    def run(axis_name, params, batch, weights):
        with_aux = lambda params, batch, power: (loss_fn(params, batch) ** power, 1.0 * batch["ids"])
        grad_fn = batch_grad(with_aux, microbatch_size=3, has_aux=True, axis_name=axis_name, **options)
        grads, info = grad_fn(
            params, batch, 2, weights=weights, select_key=jax.random.key(1) if "select" in options else None
        )
        return (grads, info.loss, info.weight, info.selection), (info.losses, info.aux)

    expected = jax.device_get(dense(jax.jit(run, static_argnums=0)(None, model(), data(0), WEIGHTS)))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        args = jax.device_put(model(), P()), *jax.device_put((data(0), WEIGHTS), P("data"))
        fn = lambda *args: run("data", *args)
        if inside:
            fn = jax.shard_map(fn, in_specs=specs(args), out_specs=(P(), P() if options else P("data")))
        program = compiled(fn, *args)
        assert_close(dense(program(*args)), expected, atol=1e-5)
    assert len(list(Program(program).executed("all-reduce", True))) == 1
    assert all(x.elements < 16 * 80 / 4 for x in Program(program).everywhere("all-gather"))


def test_devices_get_keys_of_their_own_and_share_their_state(mesh):
    def noisy(w, x, *, key, state):
        return w * jax.random.uniform(key, x.shape), {"mean": x.mean(), "calls": state["calls"] + 1}

    with jax.set_mesh(mesh):
        grad_fn = batch_grad(noisy, has_state=True, microbatch_size=1, axis_name="data", exact=False)
        x, weights = jnp.repeat(jnp.array([1.0, 2.0, jnp.nan, 6.0]), 2), jnp.repeat(jnp.array([1, 1, 0, 2]), 2)
        _, info = grad_fn(1.0, x, weights=weights, key=jax.random.key(0), state={"mean": 9.0, "calls": 0})
    assert len(set(info.losses.tolist()) - {0}) == 6
    assert info.state == {"mean": 3.75, "calls": 2}


def test_batch_grad_under_pmap_and_unchecked_shard_map(mesh):
    grad_fn = batch_grad(jnp.multiply, select=accumax.hardest(3), axis_name="data")
    fn, x = lambda x: grad_fn(1.0, x)[0], np.arange(8.0)
    assert jax.pmap(fn, "data")(x.reshape(4, 2)).tolist() == [6] * 4
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(fn, in_specs=P("data"), out_specs=P(), check_vma=False)
        assert jax.jit(mapped)(jax.device_put(x, P("data"))) == 6


POOLING_LOSSES = {
    "mean": (lambda w, x: lax.pmean((w * x).mean(), "data"), {}, 3.5),
    "count": (lambda w, x: lax.psum((w * x * (x > 2)).sum(), "data") / lax.psum((x > 2).sum(), "data"), {}, 5),
    "coupled": (lambda w, x: lax.pmean((w * x).mean(), "data") ** 2, {"coupled": True, "mean_over": "examples"}, 24.5),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", POOLING_LOSSES)
def test_a_loss_that_is_one_number_for_all_devices_has_its_whole_gradient(mesh, name, check_vma):
    loss, options, expected = POOLING_LOSSES[name]
    grad_fn = batch_grad(loss, axis_name="data", microbatch_size=1, **options)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(lambda x: grad_fn(1.0, x)[0], in_specs=P("data"), out_specs=P(), check_vma=check_vma)
        assert_close(jax.jit(mapped)(jax.device_put(np.arange(8.0), P("data"))), expected)


def window_step(tx, sparse=None, axes=()):
    def step(params, state, batch, weights, flush):
        own = lax.pcast(params, axes, to="varying") if axes else params
        grads, info = batch_grad(loss_fn, microbatch_size=3, sparse=sparse)(own, batch, weights=weights)
        return stepper(tx)(params, state, grads, weight=info.weight, value=info.loss, flush=flush)

    return step


@pytest.mark.parametrize("options", [{"gate": "select"}, {"max_rows": {"table": 48}}], ids=["select", "rows"])
def test_accumulate_equals_one_device_with_one_all_reduce_a_window(mesh, options):
    inner = accumax.sparse_rows(optax.chain(optax.clip_by_global_norm(0.1), accumax.adamw(0.1)))
    calls = [(data(i), WEIGHTS * [1, 3, 2, 1, 7, 0, 0, 0][i], i == 4) for i in range(8)]
    tx = accumulate(inner, 3, **options)
    step, expected = jax.jit(window_step(tx, "table" if "max_rows" in options else None)), [(model(), tx.init(model()))]
    for call in calls:
        expected.append(step(*expected[-1], *call))

    report = lambda params, state: jax.device_get((params, accumax.last_window(state), accumax.has_updated(state)))
    expected = [report(*carry) for carry in expected[1:]]
    with jax.set_mesh(mesh):
        tx, params = accumulate(inner, 3, axis_name="data", **options), jax.device_put(model(), P())
        carry = params, tx.init(params)
        assert carry[1].grad_sum["w"].shape == (4, 3, 80)
        in_specs = *specs(carry), P("data"), P("data"), P()
        step = jax.shard_map(
            window_step(tx, "table" if "max_rows" in options else None, "data"),
            in_specs=in_specs,
            out_specs=specs(carry),
        )
        calls = [(*jax.device_put(call[:2], P("data")), call[2]) for call in calls]
        step = compiled(step, *carry, *calls[0])
        for call, reference in zip(calls, expected, strict=True):
            carry = step(*carry, *call)
            assert_close(report(*carry), reference, atol=1e-5)
    executed = lambda opcode, closing: len(list(Program(step).executed(opcode, closing)))
    assert (executed("all-reduce", False), executed("all-gather", False), executed("all-reduce", True)) == (0, 0, 1)


def test_init_inside_shard_map_under_jit_and_over_two_axes():
    axes, x = ("a", "b"), np.arange(4.0, dtype=np.float32)
    tx = accumulate(optax.sgd(1.0), 1, axis_name=axes)
    with jax.set_mesh(jax.make_mesh((2, 2), axes, (AxisType.Auto,) * 2)):
        mapped = jax.shard_map(lambda x: tx.update(x[0], tx.init(0.0), weight=x[0])[0], in_specs=P(axes), out_specs=P())
        assert jax.jit(mapped)(x) == pytest.approx(-14 / 6)
        assert batch_grad(jnp.multiply, select=accumax.hardest(2), axis_name=axes)(1.0, x)[0] == 2.5
        assert jax.jit(tx.init)(x).grad_sum.sharding.shard_shape((4, 4)) == (1, 4)


def test_mistakes_that_would_count_a_gradient_once_a_device_are_refused(mesh):
    tx = accumulate(optax.sgd(1.0), 2, axis_name="data")
    with pytest.raises(ValueError, match=r"axis_name='data' is not among the mesh axes"):
        tx.init(0.0)
    with jax.set_mesh(mesh):
        state, x = tx.init(0.0), jax.device_put(np.ones(4), P("data"))

        def run(fn, **options):
            return jax.jit(jax.shard_map(fn, in_specs=(specs(state), P("data")), out_specs=P(), **options))(state, x)

        with pytest.raises(ValueError, match="pcast"):
            run(lambda state, x: tx.update(jax.grad(lambda w: w * x[0])(1.0), state))
        with pytest.raises(ValueError, match="check_vma=False"):
            run(lambda state, x: tx.update(x[0], state), check_vma=False)
        with pytest.raises(ValueError, match="flush is varying"):
            run(lambda state, x: tx.update(x[0], state, flush=x[0] > 0))
        with pytest.raises(ValueError, match="the state's own specs"):
            run(lambda _, x: tx.update(x[0], jax.device_get(state)))
        with pytest.raises(ValueError, match="Give batch_grad that axis_name"):
            run(lambda _, x: batch_grad(jnp.multiply)(1.0, x))
        with pytest.raises(ValueError, match="Pad it to 8"):
            batch_grad(jnp.multiply, axis_name="data")(1.0, np.ones(6))
        with pytest.raises(ValueError, match="is sharded along axis_name='data'"):
            tx.init(x)
