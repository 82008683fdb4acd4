import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import RowSparse, accumulate, sparse_rows
from tests.helpers import assert_close, assert_same_bits, dense, normal, train

PARAMS = {"table": normal(0, 9, 2), "bias": normal(1, 2)}
ADAGRAD = sparse_rows(accumax.adagrad(0.5))


def gradient(seed, ids=None):
    ids = np.random.default_rng(seed).integers(-1, 10, 4) if ids is None else ids
    return {"table": RowSparse(ids, normal(seed, len(ids), 2), 9), "bias": normal(seed, 2)}


@pytest.mark.parametrize("gate", ["loop", "select"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("options", [{"max_rows": {"table": 12}}, {}], ids=["rows", "dense sum"])
def test_a_window_of_rows_equals_the_dense_window(options, reduction, gate):
    grads, weights = [gradient(i) for i in range(6)], [1.0, 0.0, 3.0, 2.0, 0.5, 1.0]
    params, _ = train(accumulate(ADAGRAD, 3, reduction=reduction, gate=gate, **options), grads, PARAMS, weight=weights)

    def window(start):
        total = sum(weights[start : start + 3]) if reduction == "mean" else 1
        return optax.tree.add(*(optax.tree.scale(weights[i] / total, dense(grads[i])) for i in range(start, start + 3)))

    assert_close(params, train(optax.adagrad(0.5), [window(0), window(3)], PARAMS)[0])


def test_a_max_rows_that_k_shows_too_small_is_refused():
    with pytest.raises(ValueError, match=r"max_rows gives params\['table'\] 9 ids.*Use 12"):
        train(accumulate(ADAGRAD, 3, max_rows={"table": 9}), [gradient(0)], PARAMS)


@pytest.mark.parametrize(("max_rows", "calls"), [(3, 1), (6, 2), (8, 3)])
def test_a_call_that_does_not_fit_closes_the_window_with_all_its_rows(max_rows, calls):
    grads = [gradient(i) for i in range(2 * calls)]
    params, state = train(accumulate(ADAGRAD, lambda _: 99, max_rows={"table": max_rows}), grads, PARAMS)
    assert accumax.update_count(state) == 2
    assert_close(params, train(optax.MultiSteps(optax.adagrad(0.5), calls), dense(grads), PARAMS)[0])


def test_rows_of_a_skipped_batch_or_an_earlier_window_do_not_decay():
    tx = sparse_rows(accumax.adamw(0.1, weight_decay=1.0))
    tx = accumulate(tx, 2, max_rows={"table": 4}, skip_nonfinite=True)
    before, state = train(tx, [gradient(0, [0, 1]), gradient(1, [2, 3])], PARAMS)
    broken = gradient(2) | {"table": RowSparse([4, 5], jnp.full((2, 2), jnp.nan), 9)}
    padded = gradient(3) | {"table": RowSparse([8, -1], jnp.array([[1, 1], [jnp.nan, 0]]), 9)}
    after, state = train(tx, [broken, padded], before, state)
    assert_same_bits(after["table"][:8], before["table"][:8])
    assert (after["table"][8] != before["table"][8]).all()
    assert accumax.last_window(state).skipped == 1


def test_mismatches_are_refused():
    tx = accumulate(ADAGRAD, 2, max_rows={"table": 8})
    with pytest.raises(TypeError, match=r"params\['table'\].*gradient is dense"):
        train(tx, [PARAMS], PARAMS)
    with pytest.raises(ValueError, match="pattern='tabel' matches no parameter"):
        accumulate(ADAGRAD, 2, max_rows={"tabel": 8}).init(PARAMS)
    with pytest.raises(TypeError, match="Use accumulate"):
        train(accumax.MultiSteps(ADAGRAD, 2), [gradient(0)], PARAMS)
