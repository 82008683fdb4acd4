"""Sharded parameters and tables on four devices, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
from accumax import RowSparse, accumulate, sparse_rows
from benchmarks.hlo import Program
from tests.helpers import assert_close, compiled, crossed, dense, normal, stepper, train

kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
SPECS = {"table": P("model"), "w": P(None, "model"), "b": P()}
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "collective-permute"


def tree(seed, dtype=np.float32):
    shapes = {"table": (400, 4), "w": (4, 400), "b": (400,)}
    return {name: np.asarray(normal(seed, *shape, dtype=dtype)) for name, shape in shapes.items()}


def place(tree, mesh):
    return {name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in tree.items()}


def rows(seed):
    return RowSparse([3, 399, 3, -1, 150, seed], normal(seed, 6, 4), 400)


TRANSFORMS = {
    "adamw": accumax.adamw(0.1),
    "rowwise": accumax.adagrad(0.1, rowwise=True),
    "master_weights": accumax.master_weights(accumax.adamw(0.1)),
    "accumulate": accumulate(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), 2, skip_nonfinite=True),
    "MultiSteps": accumax.MultiSteps(accumax.adamw(0.1), 2),
    "rows": sparse_rows(accumax.adamw(0.1)),
    "rows in a buffer": accumulate(sparse_rows(accumax.adagrad(0.1, rowwise=True)), 2, max_rows={"table": 12}),
    "rows in a dense sum": accumulate(accumax.adagrad(0.1), 2),
}


@kinds
@pytest.mark.parametrize("name", TRANSFORMS)
def test_state_is_sharded_like_its_parameter_and_nothing_is_gathered(name, kind):
    tx, params = TRANSFORMS[name], tree(0, jnp.bfloat16 if name == "master_weights" else np.float32)
    sparse = (lambda seed: {"table": rows(seed)}) if name.startswith("rows") else (lambda seed: {})
    expected = jax.device_get(train(tx, [tree(i) | sparse(i) for i in range(3)], params))

    mesh = jax.make_mesh((4,), ("model",), (kind,))
    params = place(params, mesh)
    carry = first = params, tx.init(params)
    for path, x in jax.tree.leaves_with_path(first[1]):
        if getattr(path[-1], "key", None) == "table":
            assert x.sharding.shard_shape(x.shape)[0] == 100
    with jax.set_mesh(mesh):
        grads = [place(tree(i), mesh) | sparse(i) for i in range(3)]
        step = compiled(stepper(tx), *carry, grads[0])
        for grad in grads:
            carry = step(*carry, grad)
    assert_close(carry, expected, atol=1e-5)
    for new, old in zip(jax.tree.leaves(carry), jax.tree.leaves(first), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, new.ndim)
    assert all(x.elements < 200 for x in Program(step).everywhere(*COLLECTIVES))


@kinds
def test_the_step_is_traced_once_and_the_gate_stays_in_place(kind):
    params, traces = place(tree(0), jax.make_mesh((4,), ("model",), (kind,))), []
    tx = accumulate(optax.adamw(0.1), 2)
    step = jax.jit(lambda *args: traces.append(1) or stepper(tx)(*args))
    carry = params, tx.init(params)
    for _ in range(3):
        carry = step(*carry, params)
    assert len(traces) == 1
    assert compiled(stepper(tx), *carry, params, donate=(0, 1)).memory_analysis().temp_size_in_bytes < 1600


@kinds
def test_a_tensor_above_max_size_keeps_its_sharding(kind):
    tx = accumax.adamw({"table": 0.1, "w": 0.2, "b": 0.3})
    expected = train(tx, [tree(0)], tree(0))[0]
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("model",), (kind,))):
        params = accumax.pack(place(tree(0), mesh), max_size=400)

        def step(params, state):
            grads = jax.grad(lambda p: optax.tree.norm(p.unpack(), squared=True) / 2)(params)
            return stepper(tx)(params, state, grads)[0].unpack()

        step = compiled(step, params, tx.init(params))
        result = step(params, tx.init(params))
        assert_close(accumax.pack(place(tree(0), mesh)).unpack(), tree(0))
    assert_close(result, expected)
    assert result["w"].sharding.shard_shape((4, 400)) == (4, 100)
    assert not Program(step).everywhere("all-gather")


@crossed(kind=[AxisType.Auto, AxisType.Explicit], axis_name=[None, "data"], select=[None, accumax.hardest(3)])
def test_batch_grad_on_a_sharded_model_and_a_sharded_batch(kind, axis_name, select):
    def loss_fn(params, ids):
        sharding = P(*jax.typeof(ids).sharding.spec, None) if jax.sharding.get_abstract_mesh().explicit_axes else None
        return jnp.tanh(params["table"].at[ids].get(out_sharding=sharding) @ params["w"] + params["b"]).mean(1)

    ids, weights = np.array([5, 399, 5, 200, 7, 8, 9, 120, 1, 2]), np.arange(10.0)
    expected = jax.device_get(jax.jit(accumax.batch_grad(loss_fn, select=select))(tree(0), ids, weights=weights)[0])
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
        grad_fn = accumax.batch_grad(loss_fn, microbatch_size=4, select=select, sparse="table", axis_name=axis_name)
        args = place(tree(0), mesh), *jax.device_put((ids, weights), P("data"))
        program = compiled(lambda params, ids, weights: grad_fn(params, ids, weights=weights)[0], *args)
        assert_close(dense(program(*args)), expected)
    # On jax 0.10, any shard_map over some explicit axes gathers its arguments along the others.
    if not (kind == AxisType.Explicit and axis_name and jax.__version_info__ < (0, 12)):
        assert all(x.elements < 1600 for x in Program(program).everywhere("all-gather"))


@kinds
def test_parameters_may_be_sharded_along_the_axis_of_the_batch(kind):
    loss_fn, x = lambda w, x: jnp.tanh(x @ w), np.asarray(normal(1, 8, 4))
    expected = jax.grad(lambda w: loss_fn(w, x).mean())(tree(0)["w"])
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("model",), (kind,))):
        w, x = place(tree(0), mesh)["w"], jax.device_put(x, P("model"))
        grads, _ = jax.jit(accumax.batch_grad(loss_fn, microbatch_size=1, axis_name="model"))(w, x)
    assert_close(grads, expected)
    assert jax.typeof(grads) == jax.typeof(w)


@kinds
def test_chunked_and_a_pool_take_a_sharded_batch(kind):
    x, w = np.asarray(normal(0, 20, 3)), np.asarray(normal(1, 3))
    loss = lambda encode, w, x: jnp.square(encode(w, x).sum())
    encode = lambda w, x: jnp.tanh(x * w).sum(1)
    expected = jax.grad(loss, 1)(encode, w, x)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        batch = jax.device_put(x, P("data"))
        assert_close(jax.jit(jax.grad(loss, 1), static_argnums=0)(accumax.chunked(encode, 8), w, batch), expected)
        pool = accumax.HardPool.create(accumax.hardest(3), batch).add(batch, batch[:, 0])
    assert_close(pool.batch, x[np.argsort(-x[:, 0])[:3]])
