import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
from accumax import accumulate, batch_grad, make_step, split_by_length
from tests.helpers import assert_close, normal, train

SGD = optax.sgd(1.0)


def batch_of(lengths, length):
    mask = np.arange(length) < np.asarray(lengths)[:, None]
    return {
        "tokens": (1 + np.arange(mask.size).reshape(mask.shape) % 7) * mask,
        "mask": mask,
        "id": np.arange(len(mask)),
    }


@pytest.mark.parametrize("seed", range(60))
def test_every_real_token_is_in_one_part_of_a_known_shape(seed):
    rng = np.random.default_rng(seed)
    length, devices, rows = int(rng.integers(1, 200)), int(rng.choice([1, 1, 2, 3])), int(rng.integers(1, 7))
    max_tokens = rows * devices * length + int(rng.integers(length))
    size = devices * (rows * int(rng.integers(1, 20)) if seed % 2 else int(rng.integers(1, 90)))
    lengths = np.minimum(rng.exponential(length / 4, size) + 1, length).astype(int) * (
        rng.random(size) > 0.2 * (seed % 3)
    )
    batch = batch_of(lengths, length)
    parts = split_by_length(batch, batch["mask"], max_tokens, multiple_of=devices)

    ids = [i for part in parts for i in part["id"]]
    assert len(set(ids)) == len(ids)
    assert lengths[ids].tolist() == sorted(lengths, reverse=True)[: len(ids)]
    assert sum(part["tokens"].sum() for part in parts) == batch["tokens"].sum()
    assert all(part["mask"].any(axis=1).all() for part in parts[:-1])
    whole = {(max_tokens // b // devices * devices, b) for b in (-(-length // 2**i) for i in range(5))}
    remainders = set() if size % (rows * devices) == 0 else {(devices << i, length) for i in range(rows.bit_length())}
    assert {part["mask"].shape for part in parts} <= whole | remainders
    assert all(np.array_equal(part["tokens"], batch["tokens"][part["id"], : part["mask"].shape[1]]) for part in parts)


def test_known_parts():
    def shapes(lengths, length=8, **options):
        batch = batch_of(lengths, length)
        return [part["mask"].shape for part in split_by_length(batch, batch["mask"], **options)]

    assert shapes([0, 0]) == []
    assert shapes([8, 1, 1, 1, 1, 1], max_tokens=16) == [(2, 8), (4, 4)]
    assert shapes([1, 0, 0, 0, 0, 0, 0, 0], max_tokens=8, buckets=[8, 2]) == [(4, 2)]
    assert shapes([8] * 7, max_tokens=64) == [(4, 8), (2, 8), (1, 8)]
    assert shapes([5, 5], length=100, max_tokens=5) == [(1, 5), (1, 5)]


def test_only_the_second_axis_is_cut_and_only_on_the_right():
    mask, key = jnp.array([[0, 1, 0, 0], [0, 0, 0, 0]]), jax.random.split(jax.random.key(0))
    batch = [mask, jnp.ones((2, 4, 4)), np.ones((2, 1, 4)), np.full((2, 5), 2), key]
    (part,) = split_by_length(batch, mask, max_tokens=2)
    assert [x.shape for x in part] == [(1, 2), (1, 2, 4), (1, 1, 4), (1, 5), (1,)]
    assert [isinstance(x, jax.Array) for x in part] == [True, True, False, False, True]
    assert (part[0].tolist(), part[4][0]) == ([[0, 1]], key[0])


def loss_fn(table, batch):
    losses = jnp.square(jnp.cumsum(table[batch["tokens"]], axis=1) - 1).sum(axis=-1)
    return losses.mean(where=batch["mask"]), {"tokens": batch["mask"].sum()}


TABLE, BATCH = np.asarray(normal(0, 8, 2)), batch_of([8, 0, 1, 2, 2, 1, 0, 3, 1, 2, 1, 2, 7, 0, 1, 1], 8)


@pytest.mark.parametrize("way", ["checkpoints", "rows", "mesh"])
def test_a_window_of_parts_makes_the_update_of_the_whole_batch(way):
    rows = {"max_rows": {"": 128}} if way == "rows" else {}
    options = {"has_aux": True, "aux_reduction": "sum", "sparse": True if rows else None}
    axis = {"axis_name": "data"} if way == "mesh" else {}
    grad_fn = batch_grad(loss_fn, mean_over=lambda batch: batch["mask"].sum(), **options, **axis)
    tx = accumulate(accumax.sparse_rows(SGD), every_k=None, metrics={"tokens": "sum"}, **rows, **axis)
    (loss, metrics), grads = jax.device_get(jax.value_and_grad(loss_fn, has_aux=True)(TABLE, BATCH))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,)) if axis else None):
        step, table, state = jax.jit(make_step(grad_fn, tx)), TABLE, tx.init(TABLE)
        parts = split_by_length(jax.device_put(BATCH, P("data")) if axis else BATCH, BATCH["mask"], 32, [2, 8], 4)
        for part in parts:
            assert not accumax.has_updated(state)
            if way == "checkpoints":
                saved = serialization.msgpack_restore(serialization.to_bytes(state))
                state = accumax.convert_state(saved, tx.init(TABLE))
            table, state, _ = step(table, state, part, flush=part is parts[-1])
        window = accumax.last_window(state)
    assert len(parts) > 1
    assert_close((table, window.value, window.metrics), (TABLE - grads, loss, metrics))


def test_with_no_length_a_buffer_that_fills_closes_the_window():
    tx, grad = accumulate(accumax.sparse_rows(SGD), None, max_rows={"": 2}), accumax.RowSparse([0], [1.0], 2)
    assert [accumax.update_count(train(tx, [grad] * n, jnp.zeros(2))[1]) for n in (2, 3)] == [0, 1]
    with pytest.raises(ValueError, match=r"None\. Give max_rows="):
        accumulate(SGD, None, grads_like=grad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((16, 7))}, r"mask has shape \(16, 7\).*Pass a mask of shape \(16, length\)"),
        ({"mask": np.ones(16)}, r"mask has shape \(16,\)"),
        ({"mask": np.where(BATCH["mask"], 0, -np.inf)}, "mask holds -inf.*mask == 0"),
        ({"max_tokens": 7}, "example 0 has. Use max_tokens=8 or more"),
        ({"max_tokens": 16, "multiple_of": 4}, "Use max_tokens=32 or more"),
        ({"buckets": [2, 4]}, "Let the longest be from 8 to 8"),
        ({"buckets": [16]}, "Let the longest be"),
        ({"buckets": []}, "Let the longest be"),
        ({"buckets": [0, 8]}, "buckets=0"),
        ({"buckets": 8}, "is not a list"),
        ({"multiple_of": 3}, "Pad it to 18"),
        ({"cut": "tokns"}, "cut='tokns' matches no leaf"),
        ({"cut": "id"}, r"marks batch\['id'\].*no axis as long"),
        ({"multiple_of": 0}, "multiple_of=0"),
    ],
)
def test_bad_input_names_its_remedy(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        split_by_length(BATCH, **{"mask": BATCH["mask"]} | options)


def test_a_call_under_jit_is_refused():
    with pytest.raises(TypeError, match=r"Call it outside jax\.jit"):
        jax.jit(lambda batch: split_by_length(batch, BATCH["mask"]))(BATCH)


def test_a_source_that_is_longer_than_its_target_is_kept():
    batch = {"source": np.arange(8) < np.array([[8], [8], [8]]), "target": np.arange(8) < np.array([[1], [1], [0]])}
    parts = split_by_length(batch, batch["target"], max_tokens=8)
    assert sum(part["source"].sum() for part in parts) == 16


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"response": np.ones((16, 3), bool), "advantages": np.full((16, 3), 0.5)}, "mask of the last tokens"),
        ({"features": np.full((16, 8), 0.5)}, "or features"),
    ],
)
def test_a_leaf_that_leaves_room_for_doubt_needs_cut(others, message):
    with pytest.raises(ValueError, match=rf"batch\['{next(iter(others))}'\].*{message}.*cut="):
        split_by_length(BATCH | others, BATCH["mask"], 8)
    for cut in ("tokens|mask", {name: name in ("tokens", "mask") for name in BATCH | others}):
        last = split_by_length(BATCH | others, BATCH["mask"], 8, cut=cut)[-1]
        assert last["tokens"].shape[1] == last["mask"].shape[1] < 8
        assert all(last[name].shape[1] == x.shape[1] for name, x in others.items())


def test_pairs_are_split_by_the_longer_of_the_two():
    mask = np.arange(8) < np.array([[1, 2], [8, 1], [2, 1], [1, 1], [2, 2]])[..., None]
    batch = {"mask": mask, "x": np.ones((5, 2, 8, 3)), "prompt": np.full((5, 8), 7)}
    with pytest.raises(ValueError, match=r"batch\['prompt'\].*cut="):
        split_by_length(batch, mask, 16)
    parts = split_by_length(batch, mask, 16, cut="mask|x")
    assert [part["x"].shape for part in parts] == [(1, 2, 8, 3), (4, 2, 2, 3)]
    assert sum(part["mask"].sum() for part in parts) == mask.sum()
