import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import RowSparse, sparse_rows
from accumax._sparse import cpu_tiles as tiles
from accumax._sparse import row_sparse
from tests.helpers import assert_close, assert_same_bits, compiled, normal, on_a_cpu, scratch, stepper, train

TABLE = normal(0, 6, 3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(accumax.adagrad, optax.adagrad), (optax.adagrad, optax.adagrad), (optax.sgd, optax.sgd)],
    ids=["adagrad", "optax adagrad", "sgd"],
)
def test_any_ids_duplicates_and_padding_give_the_dense_result(ours, theirs, seed):
    rng = np.random.default_rng(seed)
    rows, count, shape = int(rng.integers(1, 12)), int(rng.integers(1, 25)), [(), (3,), (2, 2), (1,)][seed]
    params, sparse, full = {"table": normal(seed, rows, *shape), "b": normal(seed, 2)}, [], []
    for _ in range(4):
        ids, values, total = (
            rng.integers(-3, rows + 3, count),
            rng.normal(size=(count, *shape)),
            np.zeros((rows, *shape)),
        )
        real = (ids >= 0) & (ids < rows)
        values[~real] = np.nan
        np.add.at(total, ids[real], values[real])
        sparse.append({"table": RowSparse(ids, values, rows), "b": params["b"]})
        full.append({"table": total, "b": params["b"]})
    assert_close(train(sparse_rows(ours(0.3)), sparse, params), train(theirs(0.3), full, params), atol=1e-5)


def test_duplicates_are_summed_before_they_are_squared():
    _, state = train(sparse_rows(accumax.adagrad(1.0, 0.0)), [RowSparse([1, 1], [3.0, 4.0], 3)], jnp.zeros(3))
    assert state[0].sum_of_squares.tolist() == [0, 49, 0]


def test_spare_slots_do_not_update_a_row_again():
    tx = sparse_rows(optax.add_decayed_weights(1.0))
    assert train(tx, [RowSparse([0, 0, 2, 2], jnp.zeros(4), 3)], jnp.ones(3))[0].tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    "inner",
    [
        accumax.adamw(0.1, weight_decay=0.5),
        optax.adamw(0.1, weight_decay=0.5, mask=True),
        optax.inject_hyperparams(optax.rmsprop)(0.1, momentum=0.9),
        optax.lamb(0.1),
        optax.apply_if_finite(optax.lion(0.1), 3),
        accumax.master_weights(accumax.adagrad(0.1, rowwise=True)),
    ],
)
def test_touched_rows_train_alone_and_the_others_keep_their_bits(inner):
    table, touched, others = TABLE.at[0].set(-0.0), np.array([1, 4]), np.array([0, 2, 3, 5])
    grads = [normal(i, 2, 3) for i in range(3)]
    padded = [RowSparse([1, 4, -1], jnp.pad(g, ((0, 1), (0, 0))), 6) for g in grads]
    result = train(sparse_rows(inner), padded, table)
    rows = lambda tree, ids: [x[ids] for x in jax.tree.leaves(tree) if x.ndim]
    assert_same_bits(rows(result, others), rows((table, inner.init(table)), others))
    assert_close(rows(result, touched), rows(train(inner, grads, table[touched]), slice(None)))


def test_master_weights_of_a_half_precision_table():
    grads, table = [RowSparse([1], [1.0], 2)] * 125, jnp.ones(2, jnp.bfloat16)
    assert train(sparse_rows(accumax.master_weights(optax.sgd(1e-3))), grads, table)[0].tolist() == [1, 0.875]
    with pytest.raises(TypeError, match=r"sparse_rows\(master_weights"):
        train(accumax.master_weights(sparse_rows(optax.sgd(1e-3))), grads, table)


def test_a_lifted_clip_merges_duplicates_and_a_bare_one_raises():
    grads, params = [{"t": RowSparse([1, 1], [1.0, 2.0], 2), "w": 4.0}], {"t": jnp.zeros(2), "w": 0.0}
    clip = optax.clip_by_global_norm(1.0)
    assert_close(train(sparse_rows(clip), grads, params)[0], {"t": np.array([0, 0.6]), "w": 0.8})
    with pytest.raises((TypeError, ValueError)):
        train(clip, grads, params)


def test_a_partition_may_be_inside():
    inner = optax.partition({"a": optax.adagrad(1.0, 0.0, 0.0), "b": optax.sgd(1.0, 0.9)}, {"t": "a", "u": "b"})
    rows = RowSparse([1], [3.0], 2)
    params, _ = train(sparse_rows(inner), [{"t": rows, "u": rows}], {"t": jnp.zeros(2), "u": jnp.zeros(2)})
    assert_close(params, {"t": np.array([0, -1]), "u": np.array([0, -3])})


@pytest.mark.parametrize(
    "inner",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.sm3(0.1),
        optax.novograd(0.1),
        optax.scale_by_lbfgs(memory_size=4),
        optax.flatten(optax.adam(0.1)),
    ],
)
def test_state_that_is_not_per_row_is_refused_by_name(inner):
    with pytest.raises(ValueError, match=r"state.* is not per row of params\['t'\]"):
        train(sparse_rows(inner), [{"t": RowSparse([0, 1, 2, 3], jnp.ones((4, 4)), 4)}], {"t": jnp.ones((4, 4))})


@pytest.mark.parametrize("window", [accumax.accumulate, accumax.MultiSteps, optax.MultiSteps])
def test_a_window_inside_is_refused(window):
    with pytest.raises(ValueError, match=r"Write accumulate\(sparse_rows"):
        sparse_rows(optax.chain(window(optax.sgd(1.0), 2))).init(TABLE)


@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_a_bare_optimizer_names_the_remedy(name):
    with pytest.raises(TypeError, match=rf"Write sparse_rows\({name}"):
        train(getattr(accumax, name)(0.1), [RowSparse([0], jnp.ones((1, 3)), 6)], TABLE)


@pytest.mark.counts
@pytest.mark.parametrize(
    "inner",
    [accumax.adagrad(0.1), accumax.adamw(0.1), optax.adamw(0.1), optax.lion(0.1), optax.sgd(0.1, 0.9, nesterov=True)],
    ids=["adagrad", "adamw", "optax adamw", "lion", "nesterov"],
)
def test_neither_the_table_nor_its_state_is_copied(inner):
    tx, table = sparse_rows(inner), jnp.zeros((100_000, 8))
    grads = RowSparse(jnp.arange(64), jnp.ones((64, 8)), len(table))
    assert scratch(stepper(tx), table, tx.init(table), grads, donate=(0, 1)) < 10 * grads.values.nbytes


TILED = {
    "adagrad": (accumax.adagrad(0.1), True),
    "rowwise": (accumax.adagrad(0.1, rowwise=True), True),
    "stock adamw": (optax.adamw(0.1), True),
    "master_weights": (accumax.master_weights(accumax.adamw(0.1)), True),
    "global clip": (optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1)), False),
    "lamb": (optax.lamb(0.1), False),
    "rows that shift": (
        optax.stateless_with_tree_map(lambda g, _: jax.lax.pad(g, 0.0, [(1, -1, 0), (0, 0, 0)][: g.ndim])),
        False,
    ),
    "noise": (optax.noisy_sgd(0.1, key=0), False),
}


@pytest.mark.parametrize("name", TILED)
def test_tiles_give_what_all_rows_at_once_give_and_are_only_for_a_cpu(name, monkeypatch):
    tx, params = sparse_rows(TILED[name][0]), {"a": normal(0, 90, 2), "b": normal(1, 90, 2), "w": normal(2, 2)}
    rows = lambda seed: RowSparse(np.random.default_rng(seed).integers(-9, 99, 67), normal(seed, 67, 2), 90)
    grads = [{"a": rows(i), "b": rows(i + 9), "w": normal(i, 2)} for i in range(2)]

    def loops(platform):
        traced = jax.jit(stepper(tx)).trace(params, tx.init(params), grads[0])
        return traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.while")

    expected, before = train(tx, grads, params), [loops("cpu"), loops("cuda")]
    monkeypatch.setattr(tiles, "TILE_BYTES", 64)
    monkeypatch.setattr(row_sparse, "tile_size", lambda *_: None)  # The loops that are counted are not the merge's.
    unkeyed = lambda tree: [x for x in jax.tree.leaves(tree) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
    assert_close(unkeyed(train(tx, grads, params)), unkeyed(expected))
    assert (loops("cpu") > before[0], loops("cuda")) == (TILED[name][1], before[1])


IDS = {
    "distinct": np.arange(67)[::-1],
    "equal": np.full(67, 5),
    "with padding": np.random.default_rng(0).integers(-9, 99, 67),
    "padding at the end": np.where(np.arange(67) < 20, np.arange(67) % 7, -1),
    "only padding": np.full(67, -1),
}


def test_rows_that_are_merged_in_tiles_add_up_as_numpy_does(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 64)
    norm = lambda values, ids: accumax.global_norm(RowSparse(ids, values, 90))
    run = jax.jit(lambda values, ids: (RowSparse(ids, values, 90).to_dense(), *jax.value_and_grad(norm)(values, ids)))
    for name, ids in IDS.items():
        is_real, values, table = (ids >= 0) & (ids < 90), np.float64(normal(0, 67, 2)), np.zeros((90, 2))
        np.add.at(table, ids[is_real], values[is_real])
        found = run(np.where(is_real[:, None], values, np.nan), ids)
        assert_close(found[:2], (table, np.linalg.norm(table)))
        if name != "only padding":
            assert_close(found[2], is_real[:, None] * table[ids % 90] / np.linalg.norm(table))


def test_the_rows_that_the_last_tile_shares_are_updated_once(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 64)
    grad = RowSparse(np.arange(67), normal(0, 67, 2), 90)
    found, expected = (
        train(sparse_rows(optax.adagrad(0.1)), [grad], jnp.ones((90, 2))),
        train(optax.adagrad(0.1), [grad.to_dense()], jnp.ones((90, 2))),
    )
    assert_close(found, expected)


@pytest.mark.counts
@on_a_cpu
@pytest.mark.parametrize(
    "inner", [accumax.adagrad(0.1), accumax.stochastic_rounding(accumax.adagrad(0.1, rowwise=True))]
)
def test_many_ids_take_one_buffer_of_scratch(inner):
    table, tx = jax.ShapeDtypeStruct((10**6, 64), jnp.float32), sparse_rows(inner)
    grad = jax.eval_shape(lambda: RowSparse(jnp.zeros(81_920, int), jnp.zeros((81_920, 64)), 10**6))

    assert scratch(stepper(tx), table, jax.eval_shape(tx.init, table), grad, donate=(0, 1)) < 30e6


@pytest.mark.counts
@on_a_cpu
@pytest.mark.parametrize("power", [1, 2])
def test_a_step_on_bags_takes_one_buffer_of_rows(power):
    """Above 32 MB, glibc would map the scratch afresh for every call."""
    table, tx = jax.ShapeDtypeStruct((10**6, 64), jnp.float32), sparse_rows(accumax.adagrad(0.1, rowwise=True))
    step = accumax.make_step(accumax.batch_grad(lambda t, ids: (t[ids].sum(1) ** power).sum(1), sparse=True), tx)
    ids = jax.ShapeDtypeStruct((4096, 20), jnp.int32)
    assert scratch(step, table, jax.eval_shape(tx.init, table), ids, donate=(0, 1)) < 30e6


@pytest.mark.counts
@on_a_cpu
def test_the_state_of_a_tile_is_gathered_inside_a_kernel_of_arithmetic():
    table, tx = jax.ShapeDtypeStruct((10**6, 64), jnp.float32), sparse_rows(accumax.adagrad(0.1))
    grad = jax.eval_shape(lambda: RowSparse(jnp.zeros(81_920, int), jnp.zeros((81_920, 64)), 10**6))
    text = compiled(stepper(tx), table, jax.eval_shape(tx.init, table), grad, donate=(0, 1)).as_text()
    gathers = re.findall(r"(ROOT )?%\S+ = f32\[2048,1,64\]\S* gather\(", text)
    assert gathers == [""]
