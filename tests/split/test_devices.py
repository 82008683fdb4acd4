"""`microbatch` on several devices."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
from benchmarks.hlo import Program
from tests.helpers import assert_close, normal

W, X = normal(0, 8, 64) / 3, normal(1, 80, 24, 8)


def loss_fn(w, x):
    def layer(h, _):
        return jnp.tanh(h @ w) * jax.random.bernoulli(jax.random.key(0), 0.9, (*x.shape[:2], 64)) @ w.T, None

    h = lax.scan(layer, x, length=2)[0].reshape(-1, 8)
    return jnp.sqrt(jnp.square(h).mean())


def compiled_pair(whole, split, *args):
    whole, split = (jax.jit(x).lower(*args).compile() for x in (whole, split))
    assert_close(split(*args), whole(*args), rtol=1e-4)
    assert split.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes / 3
    return Program(whole), Program(split)


@pytest.mark.parametrize("size", [3, 12])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_each_device_works_on_its_own_share_of_a_sharded_batch(axis_type, size):
    size = 4 if size == 3 and axis_type == AxisType.Auto else size
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        args = jax.device_put((W, X), (P(), P("data")))
        whole, split = compiled_pair(jax.grad(loss_fn), accumax.microbatch(jax.grad(loss_fn), 1, size), *args)
    assert not split.everywhere("all-gather", "all-to-all", "collective-permute")
    assert split.operations() <= 1.5 * whole.operations()


def step(w, x):
    loss, grad = jax.value_and_grad(lambda w: lax.pmean(loss_fn(w, x), "data"))(w)
    return w - lax.pmean(grad, "data"), loss


@pytest.mark.parametrize(
    ("check_vma", "axis_type"), [(True, AxisType.Explicit), (True, AxisType.Auto), (False, AxisType.Auto)]
)
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_step_under_shard_map(where, check_vma, axis_type):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        mapped = jax.shard_map(in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
        split = mapped(accumax.microbatch(step, 1, 1)) if where == "inside" else accumax.microbatch(mapped(step), 1, 4)
        compiled_pair(mapped(step), split, *jax.device_put((W, X), (P(), P("data"))))


def test_a_step_under_pmap():
    args = jnp.stack([W] * jax.device_count()), X.reshape(jax.device_count(), -1, 24, 8)
    assert_close(jax.pmap(accumax.microbatch(step, 1, 3), "data")(*args), jax.pmap(step, "data")(*args), rtol=1e-4)


def test_negatives_gathered_from_all_devices():
    def contrastive(w, x):
        z = jnp.tanh(jnp.tanh(x @ w) @ w.T).mean(axis=1)
        return lax.pmean(jax.nn.logsumexp(z @ lax.all_gather(z, "data", tiled=True).T, axis=1).mean(), "data")

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    compiled_pair(mapped(jax.grad(contrastive)), mapped(accumax.microbatch(jax.grad(contrastive), 1, 1)), W, X)


def test_a_jitted_step_keeps_its_out_shardings():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    whole = jax.jit(jax.grad(loss_fn), out_shardings=NamedSharding(mesh, P(None, "data")))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    assert jax.jit(accumax.microbatch(whole, 1, 8))(W, x).sharding == whole(W, x).sharding


def test_a_tied_table_takes_one_collective_for_each_microbatch():
    def loss_fn(table, tokens):
        hidden = lax.scan(lambda h, _: (jnp.tanh(h), None), table[tokens], length=2)[0]
        return jax.nn.logsumexp(hidden @ table.T, axis=-1).mean()

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        args = jax.device_put((normal(0, 256, 16), jnp.zeros((16, 8), int)), (P(), P("data")))
        program = Program(jax.jit(accumax.batch_grad(loss_fn, microbatch_size=4)).lower(*args).compile())
    assert sum(x.elements >= 256 * 16 for x in program.executed("all-reduce", True)) == 4
