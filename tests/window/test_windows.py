"""Windows at their edges: odd lengths, odd inner optimizers, odd keywords, and metrics."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import accumulate, batch_grad, last_window, make_step
from tests.helpers import assert_close, stepper, train

SGD = optax.sgd(1.0)
WINDOWS = pytest.mark.parametrize("window", [accumulate, accumax.MultiSteps])


@WINDOWS
def test_a_leaf_that_loses_its_gradient_is_refused_and_a_frozen_one_never_moves(window):
    tx, params = window(SGD, 2), {"w": 1.0, "frozen": None}
    _, state = tx.update({"w": 4.0, "frozen": None}, tx.init(params), params)
    with pytest.raises(ValueError, match=r"grads\['w'\] is None.*Pass zeros"):
        tx.update({"w": None, "frozen": None}, state, params)
    assert tx.update({"w": 0.0, "frozen": None}, state, params)[0] == {"w": -2, "frozen": None}
    assert window(SGD, 1).update({"w": None, "frozen": None}, tx.init(params), params)[0] == dict.fromkeys(params)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_flush_of_no_weight_reaches_a_nested_window(depth):
    tx = accumulate(SGD, 4)
    for k in [1] * (depth - 1) + [2]:
        tx = accumulate(tx, k)
    assert train(tx, [1.0, 1.0, 9.0], weight=[1, 1, 0], flush=[False, False, True])[0] == -1


@WINDOWS
@pytest.mark.parametrize("k", [np.int64(2**31), sys.maxsize, 1e12, lambda _: 2**40])
def test_an_endless_window_never_fills(window, k):
    params, state = train(window(SGD, k), [1.0] * 4)
    assert (params, accumax.update_count(state)) == (0, 0)


def test_a_summed_gradient_comes_with_a_summed_value():
    params, state = train(accumulate(optax.polyak_sgd(10), 2, reduction="sum"), [1.0, 1.0], value=[1.0, 1.0])
    assert (params, last_window(state).value) == (-1, 1)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(accumulate, SGD, 16),
        functools.partial(accumax.MultiSteps, SGD, 16, use_grad_mean=False),
        functools.partial(batch_grad, jnp.multiply),
    ],
)
def test_a_sum_that_would_overflow_is_refused(make):
    with pytest.raises(ValueError, match=r"float16 overflows.*Use bfloat16"):
        make(accumulator_dtype=jnp.float16)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_running_mean_does_not_stall(dtype):
    tx, w = accumax.MultiSteps(SGD, 4096, accumulator_dtype=dtype), jnp.zeros(512)
    call = lambda i, carry: stepper(tx)(*carry, jnp.full(512, jnp.where(i < 2048, 1, 1.25)))
    assert jax.lax.fori_loop(0, 4096, call, (w, tx.init(w)))[0].mean() == pytest.approx(-1.125, rel=0.01)


def test_weights_that_would_lose_the_gradient_are_refused_or_give_nan():
    tx = accumulate(SGD, 2)
    for weight in (1e-30, 1e30):
        with pytest.raises(ValueError, match="Rescale the weights"):
            tx.update(1.0, tx.init(0.0), weight=weight)
    assert jnp.isnan(train(tx, [1e-10] * 2, weight=[1e-30] * 2)[0])
    assert train(tx, [9.0, 2.0], weight=[1e-30, 1.0])[0] == -2


def test_a_short_bfloat16_window_is_right():
    assert train(accumulate(SGD, 16, accumulator_dtype=jnp.bfloat16), [1.0] * 16, weight=[8192] * 16)[0] == -1


def test_a_diverged_model_is_logged_as_skipped():
    tx = accumulate(SGD, 1)
    step = make_step(batch_grad(jnp.multiply, select=accumax.hardest(1)), tx)
    _, state, info = step(jnp.nan, tx.init(0.0), jnp.ones(4))
    assert jnp.isnan(info.loss)
    assert last_window(state).skipped == 1


@pytest.mark.parametrize(
    ("tx", "given", "meant"),
    [
        (accumulate(SGD, 2), "weights", "weight"),
        (accumulate(SGD, 2), "values", "value"),
        (accumax.adamw(0.1), "rescale_grads", "rescale_grad"),
    ],
)
def test_a_misspelt_keyword_is_refused(tx, given, meant):
    with pytest.raises(ValueError, match=f"does not read {given}=. If you meant {meant}="):
        tx.update(1.0, tx.init(0.0), 0.0, **{given: 3})


def test_an_inner_that_takes_no_weight_sees_the_mean_gradient():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))
    assert_close(train(accumulate(sam, 2), [1.0, 3.0, 5.0, 7.0])[0], train(sam, [2.0, 6.0])[0])


@WINDOWS
def test_an_inner_with_structures_of_its_own_is_refused(window):
    with pytest.raises(ValueError, match=r"optax\.lookahead.*goes outside"):
        train(window(optax.lookahead(SGD, 2, 0.5), 2), [1.0], optax.LookaheadParams.init_synced(jnp.zeros(())))
    with pytest.raises(ValueError, match=r"optax\.monitor.*outside the window"):
        train(window(optax.monitor({"norm": optax.tree.norm}), 2), [1.0])


@pytest.mark.parametrize("wrap", [accumax.master_weights, lambda tx: accumulate(accumax.master_weights(tx), 1)])
def test_apply_if_finite_inside_a_wrapper_of_bfloat16(wrap):
    one = jnp.ones((), jnp.bfloat16)
    assert train(wrap(optax.apply_if_finite(SGD, 3)), [one, jnp.nan * one, one], 4 * one)[0] == 2


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert train(accumulate(accumulate(SGD, 1), 2), [1.0, 3.0])[0] == -2
        tx = accumulate(SGD, 1)
        assert (
            jax.jit(make_step(batch_grad(jnp.multiply, microbatch_size=1), tx))(0.0, tx.init(0.0), jnp.ones(2))[0] == -1
        )


REDUCTIONS = {"accuracy": "mean", "tokens": "sum", "longest": "max", "shortest": "min"}


def test_metrics_are_those_of_the_last_window():
    tx = accumulate(SGD, 3, metrics=REDUCTIONS)
    values, weights = [9.0, -9.0, 9.0, 1.0, jnp.nan, 5.0, 7.0], [1, 1, 1, 1, 0, 3, 1]
    _, state = train(tx, [1.0] * 7, weight=weights, metrics=[dict.fromkeys(REDUCTIONS, x) for x in values])
    assert last_window(state).metrics == {"accuracy": 4, "tokens": 6, "longest": 5, "shortest": 1}


def test_without_the_option_metrics_reach_the_inner_and_the_state_has_none():
    inner = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda g, state, params=None, *, metrics, **_: (metrics["gain"] * g, state)
    )
    tx = accumulate(inner, 1)
    params, state = stepper(tx)(0.0, tx.init(0.0), 1.0, metrics={"gain": 3.0})
    assert (params, last_window(state).metrics, len(state.tally)) == (3, {}, 4)


def metric_loss(w, batch):
    lengths = batch["mask"].sum(axis=1)
    mean = (batch["x"] * batch["mask"]).sum() / lengths.sum()
    return w * mean, {"accuracy": mean, "tokens": lengths.sum(), "longest": lengths.max(), "shortest": lengths.min()}


def test_make_step_gives_a_window_the_metrics_of_its_whole_batch():
    batch = {"x": jnp.arange(24.0).reshape(8, 3), "mask": jnp.tri(8, 3, dtype=int)}
    options = {"mean_over": lambda batch: batch["mask"].sum(), "has_aux": True, "microbatch_size": 2}
    tx = accumulate(accumulate(SGD, 1, metrics=REDUCTIONS), 2, metrics=REDUCTIONS)
    step, carry = (
        jax.jit(make_step(batch_grad(metric_loss, **options), tx)),
        (0.0, tx.init(0.0)),
    )
    for rows in (slice(4), slice(4, 8)):
        carry = step(*carry, jax.tree.map(lambda x, rows=rows: x[rows], batch))[:2]
    for state in (carry[1], carry[1].inner_state):
        assert_close(last_window(state).metrics, metric_loss(0.0, batch)[1])
    with pytest.raises(ValueError, match=r"but batch_grad takes the mean of it.*aux_reduction="):
        make_step(batch_grad(metric_loss, exact=False, **options), tx)(0.0, tx.init(0.0), batch)


@pytest.mark.parametrize(
    ("metrics", "given", "message"),
    [
        (["a"], {}, "is not a dict of names"),
        ({"a": "median"}, {}, r"metrics\['a'\]='median' is unknown"),
        ({"a": "sum"}, {"b": 1.0}, r"keeps the metric 'a', but this call gave \['b'\]"),
        ({"a": "sum"}, {"a": jnp.ones(2)}, r"metrics\['a'\] has shape \(2,\)"),
    ],
)
def test_bad_metrics(metrics, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(accumulate(SGD, 2, metrics=metrics), [1.0], metrics=[given])
