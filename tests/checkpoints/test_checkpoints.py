import functools
import pickle

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import accumax
from tests.checkpoints.jobs import CALLS, FOLDER, JOBS, SAVED_AT, advance
from tests.helpers import assert_close, assert_same_bits, train


def from_bytes(target, data):
    restored = serialization.from_bytes(target, data)
    return jax.tree.map(lambda x, like: jax.device_put(x, like.sharding), restored, target)


@pytest.fixture(params=["orbax", "flax"])
def round_trip(request, tmp_path):
    def with_orbax(saved, target):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", {"all": saved})
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "saved", {"all": target})["all"]

    return (
        with_orbax
        if request.param == "orbax"
        else lambda saved, target: from_bytes(target, serialization.to_bytes(saved))
    )


@functools.cache
def unbroken(name):
    start, step = JOBS[name]()
    middle = advance(step, start, 0, SAVED_AT)
    return start, step, middle, advance(step, middle, SAVED_AT, CALLS)


@pytest.mark.parametrize("name", JOBS)
def test_a_run_resumes_bit_for_bit_from_the_middle_of_a_window(name, round_trip):
    start, step, middle, end = unbroken(name)
    assert_same_bits(advance(step, round_trip(middle, start), SAVED_AT, CALLS), end)


@pytest.mark.parametrize("name", JOBS)
def test_the_checkpoints_of_every_release_open_whole(name):
    start, step, middle, end = unbroken(name)
    data = (FOLDER / f"{name}.msgpack").read_bytes()
    if name == "sparse":  # Its buffer has more ids than its table has rows, and such a table now gets a sum of rows.
        params, state = serialization.msgpack_restore(data).values()
        data = serialization.to_bytes((params, accumax.convert_state(state, start[1])))
    assert_close(serialization.msgpack_restore(data), serialization.to_state_dict(middle), atol=1e-5)
    assert_close(advance(step, from_bytes(start, data), SAVED_AT, CALLS), end, atol=1e-5)


def test_a_pickle_of_the_first_release_finds_its_classes():
    saved = pickle.loads((FOLDER / "classes.pickle").read_bytes())
    tx = accumax.accumulate(accumax.sparse_rows(accumax.master_weights(optax.sgd(1.0))), 2, max_rows={"table": 2})
    params = {"table": jnp.ones((4, 2), jnp.bfloat16), "w": jnp.ones(2)}
    grads = {"table": accumax.RowSparse([3], [[1.0, 1.0]], 4), "w": jnp.zeros(2)}
    params, _ = train(tx, [grads], params, saved["window"])
    assert (params["table"][:, 0].tolist(), params["w"].tolist()) == ([1, 0.5, 1, 0.5], [0.5, 0.5])
    assert saved["mask"] == accumax.mask_hard_examples(accumax.hardest(1)).init(0.0)
    assert saved["pool"].add(jnp.array([9.0]), jnp.array([9.0])).batch.tolist() == [9, 2]


def test_a_pickle_of_every_class_of_0_3_finds_them():
    saved = pickle.loads((FOLDER / "every_class.pickle").read_bytes())
    assert accumax.last_window(saved["window"]).metrics == saved["summary"].metrics == {"a": 0}
    assert [x.tolist() for x in saved["packed"].unpack().values()] == [[1, 1], [0, 0, 0]]
    assert saved["rows"].to_dense().tolist() == [0, 2, 0]
    assert (saved["info"].selection.indices, saved["negatives"].indices, saved["fit"].budget) == (2, 2, 3)


ONE = jnp.ones((2, 2))


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (accumax.pack({"dense": ONE, "head": 2 * ONE}), accumax.pack({"head": ONE, "proj": ONE})),
        (accumax.pack({"w": ONE}), accumax.pack({"w": jnp.ones((1, 4))})),
        (accumax.HardPool.create(accumax.hardest(2), ONE), accumax.HardPool.create(accumax.hardest(3), ONE)),
    ],
    ids=["names", "shapes", "pool size"],
)
def test_a_container_of_another_model_is_refused(saved, target, round_trip):
    with pytest.raises(ValueError, match=r"does not fit|do not match|not compatible"):
        round_trip(saved, target)


@pytest.mark.parametrize(
    "tx",
    [accumax.accumulate(accumax.adamw(0.1), 2), accumax.MultiSteps(accumax.adamw(0.1), 2), accumax.adagrad(0.1)],
    ids=["accumulate", "MultiSteps", "adagrad"],
)
def test_state_of_another_shape_is_refused_by_the_first_update_at_the_latest(tx, round_trip):
    with pytest.raises(ValueError, match="shape"):
        train(tx, [ONE], ONE, round_trip(tx.init(jnp.ones((1, 2))), tx.init(ONE)))
