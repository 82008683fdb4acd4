import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from accumax import RowSparse, global_norm
from tests.helpers import assert_close, assert_same_bits, dense, normal


def test_coalesce_sorts_merges_and_pads():
    rows = jax.jit(RowSparse.coalesce)(RowSparse([[3, -1, 1], [3, 7, 0]], [[1.0, jnp.nan, 2], [4, 8, 16]], 5))
    assert (rows.ids.tolist(), rows.values.tolist()) == ([0, 1, 3, 5, 5, 5], [16, 2, 5, 0, 0, 0])


@pytest.mark.parametrize(
    "ids", [[-1], [3], np.array([2**32 + 1]), np.array([-(2**32)]), jnp.array([2**32 - 1], jnp.uint32), jnp.int8([-2])]
)
def test_padding_moves_no_row(ids):
    table = jnp.array([-0.0, 1.0, 2.0])
    assert_same_bits(optax.apply_updates(table, RowSparse(ids, [5.0], 3)), table)


def test_bfloat16_duplicates_round_once():
    rows = RowSparse(np.zeros(1000, int), jnp.ones(1000, jnp.bfloat16), 1)
    assert rows.coalesce().values[0] == rows.to_dense()[0] == 1000
    assert_same_bits(optax.apply_updates(jnp.zeros(1, jnp.bfloat16), rows), jnp.bfloat16([1000]))
    assert optax.apply_updates(jnp.bfloat16([1]), RowSparse([0], [-0.999], 1)) == jnp.bfloat16(0.001)
    assert (np.float32([2**24]) + rows)[0] == 2**24 + 1000


def test_global_norm_merges_duplicates_and_does_not_overflow():
    assert global_norm(RowSparse([1, 1, -1], [3.0, 4.0, jnp.nan], 2)) == 7
    assert global_norm([jnp.float16(300), 400j, jnp.int32(5), None]) == 500
    assert global_norm({}) == 0


def test_it_works_under_vmap_and_grad():
    ids, values = jnp.array([[0, 0], [1, -1]]), jnp.array([[1.0, 2.0], [3.0, 4.0]])
    rows = jax.vmap(lambda i, v: RowSparse(i, v, 2))(ids, values)
    assert jax.vmap(RowSparse.to_dense)(rows).tolist() == [[3, 0], [0, 3]]
    assert jax.grad(lambda v: RowSparse(ids[1], v, 2).to_dense().sum())(values[1]).tolist() == [1, 0]


def test_the_error_of_stock_optax_gives_the_remedy():
    with pytest.raises(TypeError, match=r"wrap this transform in accumax\.sparse_rows"):
        optax.scale(2.0).update(RowSparse([1], [1.0], 2), ())


ARGUMENTS = {
    "inner": optax.sgd(0.1),
    "fast_optimizer": optax.sgd(0.1),
    "optimizer": optax.sgd(0.1),
    "opt": optax.sgd(0.1),
    "step_size_fn": optax.constant_schedule(0.5),
    "transforms": {"a": optax.sgd(0.1)},
    "param_labels": "a",
    "mask": True,
    "freeze_mask": True,
    "key": 0,
    "f": lambda updates, params: jax.tree.map(jnp.sin, updates),
    "measure": optax.tree.norm,
    "measures": {"norm": optax.tree.norm},
    "measure_name": "norm",
    "should_transform_fn": lambda step: step >= 0,
    **dict.fromkeys(
        ["k", "sync_period", "max_consecutive_errors", "max_backtracking_steps", "max_linesearch_steps"], 1
    ),
}


def stock_transforms():
    for name, make in inspect.getmembers(optax, inspect.isfunction):
        signature = inspect.signature(make)
        if "GradientTransformation" in str(signature.return_annotation) and "Callable" not in str(
            signature.return_annotation
        ):
            needed = [
                p.name
                for p in signature.parameters.values()
                if p.name == "key" or (p.default is p.empty and p.kind != p.VAR_POSITIONAL)
            ]
            if name not in ("chain", "named_chain", "with_extra_args_support", "lookahead") and name[0] != "_":
                yield pytest.param(make, {arg: ARGUMENTS.get(arg, 0.5) for arg in needed}, id=name)


# With these arguments, they leave the ids alone.
TAKE_ROWS = {"add_decayed_weights", "centralize", "freeze", "identity", "scale_by_learning_rate", "selective_transform"}
TAKE_ROWS |= {"set_to_zero", "zero_nans"}


@pytest.mark.parametrize(("make", "arguments"), list(stock_transforms()))
def test_stock_optax_gives_the_dense_answer_or_raises(make, arguments):
    params, grads = {"t": normal(0, 4, 4)}, {"t": RowSparse([1, 1, 3, -1], normal(1, 4, 4), 4)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        tx = make(**arguments)
    step = jax.jit(lambda grads: optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0]))
    if make.__name__ in TAKE_ROWS:
        assert_close(step(grads), step(dense(grads)))
    else:
        with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError)):
            step(grads)


def test_bad_input():
    with pytest.raises(TypeError, match="integer row numbers"):
        RowSparse([0.5], [1.0], 2)
    with pytest.raises(ValueError, match="one row of values for each id"):
        RowSparse([0, 1], [1.0], 2)
    with pytest.raises(ValueError, match="num_rows=0"):
        RowSparse([0], [1.0], 0)
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(3,\)"):
        jnp.zeros(3) + RowSparse([0], [1.0], 2)


@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda a, b: a + b,
        lambda a, b: sum([a, b]) / 3,
        lambda a, b: jnp.float32(0.5) * a - b * 2,
        lambda a, _: np.ones((3, 1)) - a,
    ],
)
def test_arithmetic_gives_the_dense_result(arithmetic):
    a, b = RowSparse([1, 1, -1], [[3.0], [4.0], [9.0]], 3), RowSparse([2, 1], [[5.0], [6.0]], 3)
    for fn in (arithmetic, jax.jit(arithmetic)):
        assert_close(dense(fn(a, b)), arithmetic(a.to_dense(), b.to_dense()))


def test_other_arithmetic_names_what_to_use():
    rows = RowSparse([1], [[3.0]], 3)
    with pytest.raises(TypeError, match="only by a number"):
        rows * jnp.ones((3, 1))
    with pytest.raises(ValueError, match=r"one of shape \(4, 1\)"):
        rows + RowSparse([1], [[3.0]], 4)
    with pytest.raises(TypeError, match=r"accumax\.clip_by_global_norm"):
        jax.jit(optax.clip_by_global_norm(1.0).update)(rows, optax.EmptyState())
