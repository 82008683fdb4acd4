"""Many tables, said once."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
import accumax.flax
from accumax import RowSparse, accumulate, batch_grad, make_step, partition_tables, sparse_rows
from accumax._sparse import row_sparse
from accumax._util import grouping
from benchmarks.hlo import COLLECTIVES, Program
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compiled,
    dense,
    needs_nnx,
    nnx,
    normal,
    scratch,
    stepper,
    train,
)

SGD = optax.sgd(1.0)
PARAMS = {
    "tables": {"users": normal(0, 4000, 4), "items": normal(1, 2000, 4), "days": normal(2, 7, 4)},
    "w": normal(3, 4),
}


def loss_fn(params, batch):
    pooled = [table[batch[name]].sum(axis=1) for name, table in params["tables"].items()]
    return jnp.square(jnp.tanh(sum(pooled)) @ params["w"] - 1)


def batch_of(seed):
    rng = np.random.default_rng(seed)
    return {
        "users": 100 * rng.integers(0, 40, (8, 1)),
        "items": 20 * rng.integers(0, 100, (8, 5)),
        "days": rng.integers(0, 5, (8, 1)),
    }


GRAD_FN = batch_grad(loss_fn, sparse="tables", microbatch_size=4)
LIKE = jax.eval_shape(GRAD_FN, PARAMS, batch_of(0))[0]
INNER = optax.chain(
    accumax.clip_by_global_norm(0.5), partition_tables("tables", tables=accumax.adagrad(0.1), dense=accumax.adamw(0.1))
)
WINDOWS = {
    "grads_like": accumulate(INNER, 3, grads_like=LIKE),
    "patterns": accumulate(INNER, 3, max_rows={"items": 120, "tables": 24}),
    "one size": accumulate(INNER, 3, max_rows={"tables": 500}),
    "dense": accumulate(INNER, 3),
}


@functools.cache
def dense_twin(calls, k=3):
    parts = {"tables": optax.adagrad(0.1), "w": optax.adamw(0.1)}
    tx = optax.MultiSteps(
        optax.chain(optax.clip_by_global_norm(0.5), optax.partition(parts, {"tables": "tables", "w": "w"})), k
    )
    step = jax.jit(lambda p, s, b: stepper(tx)(p, s, jax.grad(lambda p: loss_fn(p, b).mean())(p)))
    carry = PARAMS, tx.init(PARAMS)
    for i in range(calls):
        carry = step(*carry, batch_of(i))
    return jax.device_get(carry[0])


@functools.cache
def step_of(tx):
    return jax.jit(make_step(GRAD_FN, tx))


def run(tx, calls, carry=None):
    carry = carry or (PARAMS, tx.init(PARAMS))
    for i in calls:
        carry = step_of(tx)(*carry, batch_of(i))[:2]
    return carry


@pytest.mark.parametrize("name", ["grads_like", "patterns"])
def test_each_table_has_the_room_that_it_needs_and_equals_dense_optax(name):
    params, state = run(WINDOWS[name], range(6))
    assert {key: len(x.row_ids) for key, x in state.rows.items()} == {
        "params.tables.users": 24,
        "params.tables.items": 120,
        "params.tables.days": 7,
    }
    assert_close(params, dense_twin(6), atol=1e-5)


def test_the_plain_calls_and_the_accelerators_way_to_merge_give_the_same(monkeypatch):
    monkeypatch.setattr(row_sparse, "group_quickly", grouping.group_by_sorting)
    tx = accumulate(INNER, 3, grads_like=LIKE)
    step, carry = jax.jit(lambda p, s, b: stepper(tx)(p, s, GRAD_FN(p, b)[0])), (PARAMS, tx.init(PARAMS))
    assert "sort" in step.lower(*carry, batch_of(0)).as_text()
    for i in range(6):
        carry = step(*carry, batch_of(i))
    assert_close(carry[0], dense_twin(6), atol=1e-5)


def test_rows_of_a_small_table_that_this_window_did_not_look_up_do_not_decay():
    grads, table = [RowSparse([i] * 4, jnp.zeros((4, 1)), 3) for i in (0, 0, 1, 1)], jnp.ones((3, 1))
    tx = accumulate(sparse_rows(optax.add_decayed_weights(-0.5)), 2, grads_like=grads[0])
    assert train(tx, grads, table)[0].ravel().tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("other", ["one size", "dense"])
def test_an_open_window_moves_between_all_ways_to_keep_rows(other):
    for before, after in itertools.permutations([WINDOWS["grads_like"], WINDOWS[other]]):
        params, state = run(before, range(5))
        carry = params, accumax.convert_state(state, after.init(params))
        assert_close(run(after, [5], carry)[0], dense_twin(6), atol=1e-5)


def test_rows_that_would_be_lost_in_a_conversion_are_refused():
    _, state = run(WINDOWS["grads_like"], range(2))
    with pytest.raises(ValueError, match=r"items.* holds \d+ rows a device, but like has room for 30"):
        accumax.convert_state(state, accumulate(INNER, 3, max_rows={"tables": 30}).init(PARAMS))


def test_a_checkpoint_does_not_overrule_max_rows():
    old, new = (accumulate(INNER, lambda _: 3, max_rows={"tables": rows}) for rows in (80, 160))
    with pytest.raises(ValueError, match=r"room for 80 ids .* max_rows says 160.*convert_state"):
        run(new, [0], (PARAMS, old.init(PARAMS)))


@pytest.mark.parametrize(
    ("every_k", "options", "message"),
    [
        (4, {"max_rows": {"tables": 16}}, r"\['items'\].*Use 160"),
        (4, {"max_rows": {"items": 160, "users": 31, "days": 32}}, r"\['users'\].*Use 32"),
        (4, {"max_rows": 9}, "does not say which tables it is for"),
        (4, {"max_rows": {"usrs": 32}}, "'usrs' matches no parameter"),
        (4, {"max_rows": {"users": 0}}, r"max_rows\['users'\]=0"),
        (4, {"grads_like": LIKE, "max_rows": {"": 9}}, "Leave that out"),
        (4, {"grads_like": LIKE["tables"]}, "grads_like and the parameters differ"),
        (lambda _: 4, {"grads_like": LIKE}, "every_k is scheduled"),
    ],
)
def test_a_size_that_cannot_serve_is_named(every_k, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(accumulate(INNER, every_k, **options), [0])


@pytest.mark.counts
def test_a_call_that_closes_no_window_does_not_pass_over_the_buffer():
    table, ids = jax.ShapeDtypeStruct((10**6, 8), jnp.float32), jnp.arange(64)
    tx = accumulate(sparse_rows(SGD), 320, max_rows={"": 320 * 64})
    step = make_step(batch_grad(lambda table, ids: jnp.sin(table[ids]), sparse=True), tx)
    program = Program(compiled(step, table, jax.eval_shape(tx.init, table), ids, donate=(0, 1)))
    passes = [x for x in program.on_every_call("fusion", "copy") if x.elements >= 320 * 64]
    assert all("scatter" in x.attributes for x in passes)  # Those write in place.


@pytest.mark.counts
def test_the_rows_of_bags_are_freed_before_their_gradient_is_stored():
    table, ids = jax.ShapeDtypeStruct((10**6, 64), jnp.float32), jnp.ones((4096, 20), int)
    tx = sparse_rows(accumax.adagrad(0.1, rowwise=True))
    step = make_step(batch_grad(lambda t, ids: jnp.square(t[ids].sum(axis=1)).sum(axis=1), sparse=True), tx)
    assert scratch(step, table, jax.eval_shape(tx.init, table), ids, donate=(0, 1)) < 2.5 * ids.size * 64 * 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("window_axis", [None, "data"])
def test_a_table_that_is_sharded_along_axis_name_is_never_gathered(window_axis, kind):
    expected, grad_fn = dense_twin(6), batch_grad(loss_fn, sparse="tables", microbatch_size=1, axis_name="data")
    tx, host = accumulate(INNER, 3, grads_like=LIKE, axis_name=window_axis), jax.device_get(PARAMS)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        params = jax.device_put(host, {"tables": {"users": P("data"), "items": P("data"), "days": P()}, "w": P()})
        place, carry = lambda batch: jax.device_put(batch, P("data")), (params, tx.init(params))
        step = jax.jit(make_step(grad_fn, tx)).lower(*carry, place(batch_of(0))).compile()
        for i in range(6):
            carry = step(*carry, place(batch_of(i)))[:2]
    assert_close(carry[0], expected, atol=1e-5)
    assert carry[0]["tables"]["users"].sharding.shard_shape((4000, 4)) == (1000, 4)
    assert not [x for x in Program(step).everywhere(*COLLECTIVES) if x.first_operand in [(1000, 4), (500, 4)]]


def test_a_sharded_table_is_not_gathered_for_scoring_or_for_ids_out_of_range():
    def loss(table, ids):
        filled, clipped = (
            jnp.take(table, ids, axis=0, mode=mode, fill_value=fill) for mode, fill in [("fill", 2), ("clip", None)]
        )
        losses = jnp.square(filled + clipped + table[5]).sum(axis=1)
        return losses, {"mean": losses.mean()}

    table, ids = np.asarray(normal(0, 400, 4)), np.array([0, 399, 400, 7, 7, 250, -1, 1000])
    options = {"sparse": True, "select": accumax.hardest(7), "has_aux": True}
    expected = jax.device_get(dense(jax.jit(batch_grad(loss, **options))(table, ids)))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        args = jax.device_put((table, ids), P("data"))
        program = compiled(batch_grad(loss, axis_name="data", **options), *args)
        assert_close(dense(program(*args)), expected, atol=1e-5)
    assert all(x.elements < table.size for x in Program(program).everywhere(*COLLECTIVES))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_table_is_not_gathered_for_a_function_of_its_rows(kind):
    def loss(p, ids):
        return jnp.sin(jax.nn.softplus(jax.nn.relu(p["table"]) * p["gain"])[ids]).sum(axis=1)

    params, ids = jax.device_get({"table": normal(0, 400, 4), "gain": normal(1, 4)}), np.arange(8) * 50
    expected = jax.device_get(jax.jit(jax.grad(lambda p: loss(p, ids).mean()))(params))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        args = jax.device_put((params, ids), ({"table": P("data"), "gain": P()}, P("data")))
        program = compiled(batch_grad(loss, sparse="table", axis_name="data"), *args)
        assert_close(dense(program(*args)[0]), expected, atol=1e-5)
    assert all(x.elements < 400 for x in Program(program).everywhere(*COLLECTIVES))


@pytest.mark.parametrize(
    ("rows", "use"),
    [
        (9, lambda t, ids: t[ids] + t[0]),
        (9, lambda t, ids: t[ids] * t[1:3].sum() + t[-1] + t[::4].mean()),
        (9, lambda t, ids: t[ids] * jax.lax.dynamic_slice_in_dim(t, ids[1], 3).sum()),
        (1, lambda t, ids: linen.Embed(1, 3).apply({"params": {"embedding": t}}, ids)),
    ],
    ids=["row", "slices", "dynamic slice", "one row"],
)
def test_fixed_rows_give_the_dense_gradient(rows, use):
    table, ids, loss = normal(0, rows, 3), jnp.array([0, 8, 2, 2]), lambda t, ids: jnp.sin(use(t, ids))
    expected = jax.jit(jax.grad(lambda t: loss(t, ids).mean()))(table)
    assert_close(dense(jax.jit(batch_grad(loss, sparse=True))(table, ids)[0]), expected)


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="this jax has only the old remat")
def test_a_lookup_under_the_new_remat():
    table, ids = normal(0, 9, 3), jnp.array([0, 8, 2, 2])
    expected, before = jax.grad(lambda t: jnp.sin(t[ids]).mean())(table), jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        grads, _ = batch_grad(jax.checkpoint(lambda t, ids: jnp.sin(t[ids])), sparse=True)(table, ids)
    finally:
        jax.config.update("jax_remat3", before)
    assert_close(dense(grads), expected)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (optax.clip_by_block_rms(1.0), "depends on the number of rows"),
        (
            optax.add_decayed_weights(0.1, lambda p: jax.tree.map(lambda x: x.shape[0] < 100, p)),
            "a mask that reads shapes",
        ),
        (accumax.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: x.size < 100, p)), "a mask that reads shapes"),
        (optax.contrib.sam(SGD, SGD), "would lose gradients"),
    ],
    ids=["mean", "mask", "own mask", "sam"],
)
def test_an_inner_that_rows_would_mislead_is_refused(inner, message):
    with pytest.raises(ValueError, match=message):
        train(
            sparse_rows(inner),
            [{"t": RowSparse([0, -1, -1, -1], jnp.full((4, 1), 10.0), 1000)}],
            {"t": jnp.ones((1000, 1))},
        )


def test_row_wise_state_of_a_linen_box_is_sharded_by_rows():
    params, tx = (
        {"table": linen.Partitioned(jnp.ones((8, 2)), ("data", "model"))},
        sparse_rows(accumax.adagrad(1.0, 0, 0, rowwise=True)),
    )
    grads = batch_grad(lambda p, ids: p["table"].value[ids], sparse="table")(params, jnp.array([3]))[0]
    params, state = train(tx, [grads], params)
    assert linen.get_partition_spec(state[0].sum_of_squares) == {"table": P("data")}
    assert params["table"].value[:, 0].tolist() == [1, 1, 1, 0, 1, 1, 1, 1]


@needs_nnx
def test_row_wise_state_of_an_nnx_table_is_sharded_by_rows():
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)):
        initial = nnx.with_partitioning(nnx.initializers.ones, ("data", "model"))
        model = nnx.Embed(8, 2, embedding_init=initial, rngs=nnx.Rngs(0))
        tx = partition_tables("embedding", tables=accumax.adagrad(1.0, 0, 0, rowwise=True), dense=SGD)
        optimizer, grad_fn = (
            nnx.Optimizer(model, tx, wrt=nnx.Param),
            accumax.flax.module_grad(nnx.Embed.__call__, sparse="embedding"),
        )
        nnx.jit(lambda model, optimizer: optimizer.update(model, grad_fn(model, jnp.array([3]))[0]))(model, optimizer)
    sums = [x for x in jax.tree.leaves(nnx.state(optimizer)) if x.ndim]
    assert [x.sharding.shard_shape(x.shape) for x in sums] == [(4,)]
    assert np.asarray(model.embedding[...])[:, 0].tolist() == [1, 1, 1, 0, 1, 1, 1, 1]
    assert model.embedding.get_metadata("out_sharding") == ("data", "model")


def test_labels_that_are_a_function_of_paths_get_an_error_that_names_partition_tables():
    labels = lambda tree: jax.tree.map_with_path(lambda path, _: "a" if "tables" in str(path) else "b", tree)
    with pytest.raises(ValueError, match="partition_tables"):
        run(optax.partition({"a": sparse_rows(SGD), "b": SGD}, labels), [0])


def test_rows_survive_pickle():
    rows = RowSparse([2, -1, 2], normal(0, 3, 2), 5)
    copy = pickle.loads(pickle.dumps(rows))
    assert_same_bits((copy.ids, copy.values, copy.num_rows), (rows.ids, rows.values, 5))


def test_only_rows_that_were_merged_skip_the_next_merge():
    merged = row_sparse.merged(RowSparse([0, 1], jnp.ones(2), 2))
    assert row_sparse.merged(merged) is merged
    repeated = jax.tree.map(lambda x: x[jnp.array([0, 0])], merged)
    assert train(sparse_rows(optax.clip(1.5)), [repeated], jnp.zeros(2))[0].tolist() == [1.5, 0]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_window_with_no_buffer_leaves_the_other_rows_alone(depth):
    inner = partition_tables("table", tables=accumax.adamw(0.1, weight_decay=1.0), dense=SGD)
    params, grads = {"table": jnp.ones((3, 2))}, {"table": RowSparse([0], [[1.0, 0.0]], 3)}
    tx = accumulate(accumulate(inner, 1) if depth == 2 else inner, 2)
    assert_close(train(tx, [grads] * 2, params)[0]["table"], jnp.array([[0.8, 0.9], [1, 1], [1, 1]]))
