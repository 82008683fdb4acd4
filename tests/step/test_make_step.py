import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
import accumax.flax
from accumax import accumulate, apply_gradients, batch_grad, make_step
from benchmarks import training, transformer
from tests.helpers import (
    ADAMW,
    assert_close,
    assert_same_bits,
    bytes_a_parameter,
    compiled,
    normal,
    scratch,
    stepper,
)

SGD = optax.sgd(1.0)
PARAMS = {"table": normal(0, 7, 3), "w": normal(1, 3), "steps": jnp.int32(5)}


def loss_fn(params, batch):
    params = params.unpack() if isinstance(params, accumax.Packed) else params
    return jnp.square(params["table"][batch["ids"]] @ params["w"] - batch["y"])


def batch_of(seed):
    return {"ids": np.random.default_rng(seed).integers(0, 7, 6), "y": normal(seed, 6)}


def plain_step(grad_fn, tx):
    def step(params, state, batch, flush=False, **keywords):
        grads, info = grad_fn(params, batch, **keywords)
        return *stepper(tx)(params, state, grads, weight=info.weight, value=info.loss, flush=flush), info

    return step


def meaningful(state):
    """The sum of a closed window means nothing."""
    is_window = lambda x: hasattr(x, "grad_sum")

    def clear(x):
        if not is_window(x):
            return x
        sums = jax.tree.map(lambda total: jnp.where(x.mini_step == 0, 0, total), x.grad_sum)
        return x._replace(grad_sum=sums, inner_state=meaningful(x.inner_state))

    return jax.tree.map(clear, state, is_leaf=is_window)


ROWS = accumax.sparse_rows(accumax.adagrad(0.1))
JOBS = {
    "optimizer": ({}, ADAMW),
    "sum": ({}, accumulate(optax.sgd(0.01), 3, reduction="sum")),
    "select gate, stock inner": ({}, accumulate(optax.adamw(0.1), 3, gate="select")),
    "nested": ({}, accumulate(accumulate(ADAMW, 2), 2)),
    "chained window": ({}, optax.chain(accumulate(ADAMW, 3), optax.scale(0.5))),
    "MultiSteps": ({}, accumax.MultiSteps(ADAMW, 3)),
    "chosen rows": (
        {"sparse": "table", "select": accumax.hardest(3)},
        accumulate(ROWS, 3, max_rows={"table": 18}),
    ),
    "rows into a dense sum": ({"sparse": "table"}, accumulate(ADAMW, 3)),
    "packed": ({}, accumulate(ADAMW, 3)),
    "skipping": ({}, accumulate(ADAMW, 3, skip_nonfinite=True)),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_step_equals_the_plain_calls_and_either_closes_the_window_of_the_other(name):
    options, tx = JOBS[name]
    grad_fn = batch_grad(loss_fn, microbatch_size=2, **options)
    params = accumax.pack(PARAMS) if name == "packed" else PARAMS
    fused, plain = jax.jit(make_step(grad_fn, tx)), jax.jit(plain_step(grad_fn, tx))
    runs = {steps: (params, tx.init(params)) for steps in [(plain,), (fused,), (fused, plain)]}
    for i in range(8):
        batch, weights = batch_of(i), np.float32([1, 0, 2, 1, 0, 0]) * (i != 1) + (i == 5)
        weights = None if name == "MultiSteps" else weights
        if name == "skipping" and i == 3:
            batch["y"] *= jnp.nan
        results = {steps: steps[i % len(steps)](*x, batch, weights=weights, flush=i == 4) for steps, x in runs.items()}
        runs = {steps: result[:2] for steps, result in results.items()}
        expected, *others = map(meaningful, runs.values())
        for found in others:
            assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert accumax.global_norm(jax.tree.map(jnp.subtract, expected[0], params)) > 0.05
    assert fused._cache_size() == 1


def test_any_gradient_function_will_do():
    grad_fn, tx = batch_grad(loss_fn), accumulate(SGD, 1)
    found = make_step(lambda *args: grad_fn(*args), tx)(PARAMS, tx.init(PARAMS), batch_of(0))
    assert_close(found[0], plain_step(grad_fn, tx)(PARAMS, tx.init(PARAMS), batch_of(0))[0])
    with pytest.raises(TypeError, match=r"beside the gradients\. Use accumax\.batch_grad"):
        make_step(lambda params, batch: (params, 0.0), tx)(PARAMS, tx.init(PARAMS), batch_of(0))


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: accumulate(tx, 1)], ids=["alone", "in a window"])
@pytest.mark.parametrize(
    ("tx", "needs_value"),
    [
        (optax.contrib.sam(optax.sgd(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(0.01))), False),
        (optax.polyak_sgd(0.1), True),
        (optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()), True),
        (optax.GradientTransformation(optax.init_empty_state, lambda g, state, params=None: (g, state)), False),
    ],
    ids=["sam", "polyak", "plateau", "no extras"],
)
def test_a_transformation_gets_only_the_extras_that_it_takes(tx, needs_value, wrap):
    params, x, loss = jnp.ones(2), normal(0, 4, 2), lambda w, x: jnp.square(x @ w)
    value, grads = jax.value_and_grad(lambda w: loss(w, x).mean())(params)
    extra = {"value": value} if needs_value else {}
    expected, _ = stepper(tx)(params, tx.init(params), grads, **extra)
    step = jax.jit(make_step(batch_grad(loss, microbatch_size=2), wrap(tx)))
    assert_close(step(params, wrap(tx).init(params), x)[0], expected)


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, lambda tx: optax.chain(accumulate(tx, 2))], ids=["alone", "in a window in a chain"]
)
def test_a_line_search_takes_the_step_of_optax(wrap):
    w, x, loss, tx = jnp.ones(2), normal(0, 4, 2), lambda w, x: jnp.square(x @ w - 3), optax.lbfgs()
    value, grads = jax.value_and_grad(value_fn := lambda w: loss(w, x).mean())(w)
    expected, _ = stepper(tx)(w, tx.init(w), grads, value=value, grad=grads, value_fn=value_fn)
    step = functools.partial(
        make_step(batch_grad(loss, microbatch_size=2), wrap(tx)), extra_args={"value_fn": value_fn}
    )
    carry, step = (w, wrap(tx).init(w)), jax.jit(step)
    for part in [x] if wrap(tx) is tx else jnp.split(x, 2):
        carry = step(*carry, part)[:2]
    assert_close(carry[0], expected, rtol=1e-4)


def test_extra_args_reach_the_optimizer():
    tx = accumulate(SGD, 1)
    step = make_step(batch_grad(jnp.multiply, microbatch_size=1), tx)
    assert step(0.0, tx.init(0.0), jnp.array([2.0, 6.0]), extra_args={"rescale_grad": 0.25})[0] == -1


@pytest.mark.parametrize("tx", [optax.adam(0.1), accumulate(optax.adam(0.1), 1)], ids=["alone", "in a window"])
def test_float32_gradients_leave_the_dtypes_of_a_stock_optimizer_alone(tx):
    params = jnp.ones(2, jnp.bfloat16)
    types = lambda tree: jax.tree.map(jax.typeof, tree)
    start = params, tx.init(params)
    assert types(apply_gradients(tx, jnp.ones(2), start[1], params)) == types(start)
    assert types(make_step(batch_grad(lambda w, x: x @ w), tx)(*start, jnp.ones((3, 2)))[:2]) == types(start)


def test_a_call_that_closes_no_window_leaves_every_bit_of_the_parameters():
    tx, params = accumulate(ADAMW, 2), jnp.array([-0.0, jnp.inf, 1.0])
    assert_same_bits(jax.jit(functools.partial(apply_gradients, tx))(jnp.ones(3), tx.init(params), params)[0], params)


def test_a_flush_closes_the_window_of_multi_steps_or_is_refused():
    def flushed(tx):
        return make_step(batch_grad(jnp.multiply), tx)(0.0, tx.init(0.0), jnp.array([1.0, 3.0]), flush=True)[0]

    assert flushed(accumax.MultiSteps(SGD, 4)) == flushed(optax.chain(accumax.MultiSteps(SGD, 4))) == -2
    for tx in (stock := optax.MultiSteps(SGD, 4), optax.chain(stock), optax.chain(accumax.MultiSteps(SGD, 1), stock)):
        with pytest.raises(ValueError, match=r"optax\.MultiSteps ignores flush="):
            flushed(tx)


@pytest.mark.parametrize("window", [optax.MultiSteps, accumax.MultiSteps, lambda *x: optax.chain(optax.MultiSteps(*x))])
def test_multi_steps_refuses_calls_that_may_weigh_unequally(window):
    tx, x, refusal = (
        window(SGD, 2),
        jnp.ones(4),
        pytest.raises(ValueError, match=r"mean of means\. Use accumax\.accumulate"),
    )
    with refusal:
        make_step(batch_grad(lambda w, x: (w * x).mean(where=x > 0), mean_over=lambda x: (x > 0).sum()), tx)(
            0.0, tx.init(0.0), x
        )
    step = make_step(batch_grad(jnp.multiply), tx)
    with refusal:
        step(0.0, tx.init(0.0), x, weights=x)
    with refusal:
        apply_gradients(tx, 1.0, tx.init(0.0), 0.0, weight=3)
    carry = step(0.0, tx.init(0.0), x)[:2]
    assert step(*carry, 3 * x)[0] == -2
    with refusal:
        step(*carry, x[:1])


@pytest.mark.parametrize(
    "tx",
    [SGD, optax.chain(optax.clip_by_global_norm(8.0), SGD), optax.MultiSteps(SGD, 1), accumax.MultiSteps(SGD, 1)],
    ids=["stock", "a clip", "optax.MultiSteps", "MultiSteps"],
)
def test_a_step_undoes_a_loss_scale_for_any_optimizer(tx):
    step = jax.jit(make_step(batch_grad(jnp.multiply), tx))
    after = lambda factor: step(0.0, tx.init(0.0), jnp.full(2, 4096.0), extra_args={"rescale_grad": factor})[:2]
    assert after(1 / 1024)[0] == -4
    assert_close(after(jnp.nan), (0, tx.init(0.0)))


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, lambda tx: accumulate(tx, 2), lambda tx: optax.chain(accumulate(tx, 2))]
)
@pytest.mark.parametrize("name", ["weights", "loss_scale"])
def test_an_extra_argument_that_nothing_reads_is_refused(wrap, name):
    def step(tx):
        return make_step(batch_grad(jnp.multiply), tx)(
            0.0, tx.init(0.0), jnp.ones(2), flush=True, extra_args={name: 3.0}
        )

    with pytest.raises(ValueError, match=f"No transformation reads {name}="):
        step(wrap(SGD))
    reader = lambda g, state, params=None, **extra: (extra[name] * g, state)
    assert step(wrap(optax.GradientTransformationExtraArgs(optax.init_empty_state, reader)))[0] == 3


MEAN_LOSS = batch_grad(transformer.mean_loss, mean_over=transformer.real_tokens, microbatch_size=1)
TOKEN_LOSSES = batch_grad(transformer.token_losses, microbatch_size=1)
WINDOW = accumulate(ADAMW, 4)


def through(grad_fn, tx, **options):
    return training.Training(tx, lambda *args: make_step(grad_fn, tx, **options)(*args)[:2])


@pytest.mark.counts
@pytest.mark.parametrize(
    "way",
    [
        through(MEAN_LOSS, ADAMW),
        through(TOKEN_LOSSES, WINDOW),
        training.plain_loop(ADAMW, lambda *args: MEAN_LOSS(*args)[0]),
    ],
    ids=["alone", "token losses in a window", "plain loop"],
)
def test_a_step_keeps_one_gradient(way):
    assert bytes_a_parameter(way) < 17  # The weights and two moments are 12 bytes, and each gradient is 4.


@pytest.mark.counts
@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda fn: accumax.chunked(fn, 1)], ids=["jit", "checkpoint", "chunked"]
)
def test_sums_follow_the_parameters_through_calls_casts_and_nested_scans(wrap):
    def loss(params, ids):
        def layer(x, w):
            return jnp.tanh(x @ w) + x @ params["shared"], None

        stacks = jax.jit(lambda x: x.astype(jnp.float32))(params["stacks"])
        return jax.lax.scan(lambda x, stack: jax.lax.scan(layer, x, stack), params["table"][ids], stacks)[0].sum(axis=1)

    shapes = {"table": (65_536, 512), "shared": (512, 512), "stacks": (8, 16, 512, 512)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    tx, ids = accumulate(SGD, 2), jax.ShapeDtypeStruct((4,), jnp.int32)
    step = make_step(batch_grad(wrap(loss), microbatch_size=2), tx)
    assert scratch(step, params, jax.eval_shape(tx.init, params), ids, donate=(0, 1)) < 65_536 * 512 * 4 / 2


@pytest.mark.counts
def test_a_plain_loop_with_multi_steps_keeps_a_sum_and_a_gradient():
    assert bytes_a_parameter(training.whole_batch(accumax.MultiSteps(ADAMW, 4))) < 22.5


@pytest.mark.counts
def test_apply_gradients_needs_no_scratch_in_the_form_that_the_manual_shows():
    params = [jnp.zeros((256, 256))] * 8
    update = lambda params, state, grads: apply_gradients(WINDOW, grads, state, params)
    assert scratch(update, params, WINDOW.init(params), params, donate=(0, 1)) < 2 * params[0].nbytes


@pytest.mark.counts
def test_a_train_state_stores_no_update():
    params = [jnp.zeros((256, 256))] * 8
    state = accumax.flax.TrainState.create(apply_fn=None, params=params, tx=accumulate(ADAMW, 4))
    program = compiled(lambda state, grads: state.apply_gradients(grads=grads), state, params, donate=(0,))
    assert program.memory_analysis().temp_size_in_bytes < 2 * params[0].nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_step(None, SGD), "grad_fn=None is not callable"),
        (lambda: make_step(TOKEN_LOSSES, optax.sgd), "tx=.* is not a gradient transformation"),
        (lambda: apply_gradients(0.1, 1.0, (), 1.0), r"tx=0\.1 is not a gradient transformation"),
        (lambda: make_step(TOKEN_LOSSES, SGD)(1.0, SGD.init(1.0), jnp.ones(2), train=True), r"train=.*partial"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(TypeError, match=message):
        call()
