import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import accumulate, has_updated, last_window, update_count
from tests.helpers import assert_close, assert_same_bits, compiled, instructions, normal, scratch, stepper, train

SGD = optax.sgd(1.0)
NAN, INF = float("nan"), float("inf")
gates = pytest.mark.parametrize("gate", ["loop", "select"])


def spy(*names):
    """A transform whose state is the extra arguments that it last saw."""
    return optax.GradientTransformationExtraArgs(
        lambda params: dict.fromkeys(names, jnp.zeros(())),
        lambda updates, state, params=None, **extra: (updates, {name: extra[name] for name in names}),
    )


@gates
@pytest.mark.parametrize(
    ("inner", "k", "grads", "per_call", "expected"),
    [
        pytest.param(SGD, 2, [4.0, 0.0], {"weight": [1, 3]}, -1, id="mean of means"),
        pytest.param(SGD, 4, [2.0, 2.0], {"flush": [False, True]}, -2, id="short last window"),
        pytest.param(optax.chain(optax.clip_by_global_norm(1.0), SGD), 2, [10.0, -2.0], {}, -1, id="clipping"),
        pytest.param(optax.apply_if_finite(SGD, 5), 2, [NAN, 1.0, 3.0, 5.0], {}, -4, id="one NaN does not last"),
        pytest.param(SGD, 2, [8.0, 12.0], {"rescale_grad": [1 / 8, 1 / 4]}, -2, id="loss scale changes"),
        pytest.param(accumulate(SGD, 2), 2, [4.0, 4.0, 0.0, 0.0], {"weight": [1, 1, 3, 3]}, -1, id="nested"),
        pytest.param(accumulate(SGD, 9), 9, [4.0, 2.0], {"flush": [False, True]}, -3, id="nested flush"),
        pytest.param(SGD, 2, [NAN, 3.0], {"weight": [0, 2]}, -3, id="weight 0 hides NaN"),
        pytest.param(SGD, 2, [1, 2], {}, -1.5, id="integer gradient of a float"),
        pytest.param(accumax.adagrad(1.0, 3.0, 0.0), 1, [2.0], {"rescale_grad": [0.5]}, -0.5, id="rescaled once"),
    ],
)
def test_known_windows(gate, inner, k, grads, per_call, expected):
    assert train(accumulate(inner, k, gate=gate), grads, **per_call)[0] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_any_split_and_weights_give_the_update_of_the_whole_batch(seed):
    rng = np.random.default_rng(seed)
    n, k = 24, int(rng.integers(1, 7))
    x, y, w = rng.normal(size=(n, 3)), rng.normal(size=n), rng.uniform(0, 3, n) * (rng.random(n) > 0.3)
    start = rng.normal(size=3)
    each = 2 * (x @ start - y)[:, None] * x
    parts = np.split(np.arange(n), np.sort(rng.choice(np.arange(1, n), k - 1, replace=False)))
    grads = [np.float32(w[i] @ each[i] / w[i].sum()) if w[i].any() else np.full(3, NAN, "f") for i in parts]
    whole = w @ each / w.sum()

    tx = accumulate(optax.chain(optax.clip_by_global_norm(0.1), SGD), k)
    params, _ = train(tx, grads, jnp.float32(start), weight=[w[i].sum() for i in parts])
    assert_close(params, start - 0.1 * whole / np.linalg.norm(whole))


@gates
def test_schedule_ema_and_step_count_move_once_a_window(gate):
    inner = optax.chain(optax.scale_by_adam(), optax.ema(0.5), optax.scale_by_schedule(lambda n: -1.0 - n))
    params, state = train(accumulate(inner, 4, gate=gate), [1.0] * 4 + [3.0] * 4)
    assert [int(s.count) for s in state.inner_state] == [2, 2, 2]
    assert update_count(state) == 2
    assert_close((params, state.inner_state), train(inner, [1.0, 3.0]))


@pytest.mark.parametrize(
    ("stage", "inside", "outside"),
    [(optax.add_decayed_weights(1.0), 6, 10), (optax.ema(0.5), 4, 8 / 3)],
    ids=["decay", "ema"],
)
def test_a_stage_acts_once_a_window_inside_and_on_every_call_outside(stage, inside, outside):
    grads, start = [10.0, -2.0], jnp.float32(2)
    assert_close(train(accumulate(stage, 2), grads, start)[0] - start, inside)
    assert_close(train(optax.chain(accumulate(optax.identity(), 2), stage), grads, start)[0] - start, outside)


def test_a_clip_before_the_window_clips_each_batch():
    assert train(optax.chain(optax.clip_by_global_norm(1.0), accumulate(SGD, 2)), [10.0, -2.0])[0] == 0


def test_both_gates_and_eager_calls_give_the_same_numbers_and_state():
    grads, params = [normal(i, 5) for i in range(7)], normal(9, 5)
    loop, select = (accumulate(optax.adamw(0.1), 3, gate=gate) for gate in ("loop", "select"))
    eager = params, loop.init(params)
    for grad in grads:
        eager = stepper(loop)(*eager, grad)
    assert_close(train(loop, grads, params), train(select, grads, params))
    assert_close(train(loop, grads, params), eager)


def test_inner_runs_once_a_window():
    calls = []

    def record(updates, params):
        jax.debug.callback(lambda: calls.append(1))
        return updates

    jax.block_until_ready(train(accumulate(optax.stateless(record), 4), [1.0] * 9))
    jax.effects_barrier()
    assert len(calls) == 2


def test_half_precision_sum_does_not_overflow():
    tx, grads = accumulate(optax.identity(), 300, reduction="sum"), jnp.full(300, 256, jnp.float16)
    _, updates = jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], tx.init(grads[0]), grads)
    assert updates.dtype == jnp.float32
    assert updates.tolist() == [0] * 299 + [76_800]


@pytest.mark.parametrize("dtype", [None, jnp.float32, jnp.bfloat16])
def test_complex_leaves_keep_their_imaginary_part(dtype):
    tx = accumulate(optax.identity(), 2, accumulator_dtype=dtype)
    assert train(tx, [1 + 2j] * 2, jnp.zeros((), jnp.complex64))[0] == 1 + 2j


def test_accumulator_dtype_is_what_is_stored():
    params, state = train(accumulate(SGD, 2, accumulator_dtype=jnp.bfloat16), [1.0, 2.0, 5.0])
    assert (params, state.grad_sum, state.grad_sum.dtype) == (-1.5, 5, jnp.bfloat16)


@pytest.mark.parametrize("k", [np.int64(2), np.array(2), jnp.array(2), 2.0, optax.constant_schedule(2.0)])
def test_every_k_may_be_any_kind_of_two(k):
    assert train(accumulate(SGD, k), [1.0, 3.0, 9.0])[0] == -2


@pytest.mark.parametrize("k", [0, -1, 1.5, NAN, True, "2", jnp.array(0), jnp.array([2]), lambda n: 0 * n])
def test_bad_every_k_is_refused_by_name(k):
    with pytest.raises((ValueError, TypeError), match="every_k"):
        accumulate(SGD, k)


def test_a_schedule_follows_the_update_count():
    params, state = train(accumulate(SGD, lambda n: n + 1), [1.0, 2.0, 4.0, 3.0, 6.0, 9.0, 99.0])
    assert (params, update_count(state)) == (-1 - 3 - 6, 3)


def test_smaller_k_after_a_restore_keeps_every_batch():
    _, state = train(accumulate(SGD, 8), [1.0, 2.0, 3.0])
    assert train(accumulate(SGD, 2), [6.0], state=state)[0] == -3


def test_inner_sees_the_mean_value_and_total_weight_behind_a_chain():
    tx = optax.chain(optax.identity(), accumulate(optax.chain(spy("value", "weight", "other")), 2))
    _, state = train(tx, [0.0, 0.0], value=[2.0, 4.0], weight=[5, 5], other=[7.0, 8.0])
    assert state[1].inner_state[0] == {"value": 3, "weight": 10, "other": 8}
    assert (last_window(state).value, last_window(state).weight) == (3, 10)


def test_a_call_without_a_value_does_not_dilute_the_mean():
    tx = accumulate(SGD, 2)
    _, state = train(tx, [0.0], state=train(tx, [0.0])[1], value=[4.0])
    assert last_window(state).value == 4


def test_a_line_search_gets_its_callable():
    objective = lambda w: jnp.sum((w - 1) ** 2)
    inner, params = optax.lbfgs(), jnp.array([3.0, 5.0])
    value, grad = jax.value_and_grad(objective)(params)
    results = [
        jax.jit(lambda p, tx=tx: tx.update(grad, tx.init(p), p, value=value, grad=grad, value_fn=objective)[0])(params)
        for tx in (accumulate(accumulate(inner, 1), 1), inner)
    ]
    assert_close(*results)


def test_frozen_leaves_have_no_accumulator():
    params = {"frozen": jnp.ones(1000), "trained": jnp.ones(3)}
    tx = optax.selective_transform(accumulate(SGD, 2), freeze_mask={"frozen": True, "trained": False})
    new, state = train(tx, [params] * 2, params)
    assert max(x.size for x in jax.tree.leaves(state)) == 3
    assert_close(new, {"frozen": jnp.ones(1000), "trained": jnp.zeros(3)})


@gates
def test_a_window_of_weight_zero_makes_no_update_and_clears_the_flag(gate):
    tx = accumulate(optax.adamw(0.1, weight_decay=1.0), 2, gate=gate)
    params, state = train(tx, [1.0, 1.0])
    assert has_updated(state)
    after, later = train(tx, [NAN, 1.0], params, state, weight=[0, 0])
    assert (has_updated(later), update_count(later), last_window(later).weight) == (False, 1, 0)
    assert_same_bits((after, later.inner_state), (params, state.inner_state))


@pytest.mark.parametrize(
    ("name", "bad"), [("weight", x) for x in (-1.0, NAN, INF)] + [("rescale_grad", x) for x in (0.0, NAN, -INF)]
)
def test_a_skipped_batch_counts_toward_k_and_adds_nothing(name, bad):
    params, state = train(accumulate(SGD, 2), [NAN, 3.0], value=[NAN, 5.0], **{name: [bad, 1.0]})
    window = last_window(state)
    assert (params, window.value, window.weight, window.skipped) == (-3, 5, 1, 1)


def test_skip_nonfinite_drops_the_whole_batch():
    grads = [{"a": 9.0, "b": INF}, {"a": 1.0, "b": 2.0}]
    params, state = train(accumulate(SGD, 2, skip_nonfinite=True), grads, {"a": 0.0, "b": 0.0})
    assert (params, last_window(state).skipped) == ({"a": -1, "b": -2}, 1)


@pytest.mark.parametrize(
    "extra",
    [{"weight": -1}, {"weight": NAN}, {"weight": jnp.ones(2)}, {"flush": jnp.ones(2)}, {"value": jnp.ones(2)}],
    ids=str,
)
def test_bad_extra_arguments_are_refused_by_name(extra):
    tx = accumulate(SGD, 2)
    with pytest.raises(ValueError, match=next(iter(extra))):
        tx.update(1.0, tx.init(0.0), **extra)


@pytest.mark.parametrize(
    "option", [{"reduction": "avg"}, {"gate": "cond"}, {"accumulator_dtype": int}, {"sparse": "a"}, {"max_rows": 3}]
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        accumulate(SGD, 2, **option)


def test_a_gradient_that_would_broadcast_is_refused():
    tx = accumulate(SGD, 2)
    with pytest.raises(ValueError, match=r"params\['w'\] has shape \(1,\)"):
        tx.update({"w": jnp.ones(3)}, tx.init({"w": jnp.ones(1)}))


@pytest.mark.parametrize("reader", [has_updated, update_count, last_window])
def test_readers_need_exactly_one_accumulator(reader):
    with pytest.raises(ValueError, match="no accumulator"):
        reader(SGD.init(0.0))
    with pytest.raises(ValueError, match="2 accumulators side by side"):
        reader(optax.chain(accumulate(SGD, 2), accumulate(SGD, 2)).init(0.0))


def test_readers_read_the_outermost_of_nested_windows():
    _, state = train(accumulate(accumulate(SGD, 2), 2), [1.0] * 6)
    assert (update_count(state), update_count(state.inner_state)) == (3, 1)


@gates
def test_the_gate_has_the_derivatives_of_the_plain_optimizer(gate):
    grads = normal(0, 4, 3).at[0].set(0)  # Adam has no derivative at 0, which only a dropped result sees.

    def final(wrap, rate, grads):
        tx, params = wrap(optax.adam(rate)), jnp.ones(3)
        (params, _), _ = jax.lax.scan(lambda c, g: (stepper(tx)(*c, g), None), (params, tx.init(params)), grads)
        return jnp.sum(params**2)

    ours = jax.jit(lambda rate, g: final(lambda tx: accumulate(tx, 2, gate=gate), rate, g))
    plain = lambda rate, g: final(lambda tx: tx, rate, g.reshape(2, 2, 3).mean(1))
    for derivative in (lambda f: jax.grad(f, (0, 1)), jax.jacfwd, lambda f: jax.grad(jax.grad(f))):
        assert_close(derivative(ours)(0.1, grads), derivative(plain)(0.1, grads), rtol=1e-4)


@pytest.mark.counts
def test_the_gate_works_in_place():
    params = [jnp.zeros((256, 256))] * 4
    tx = accumulate(accumax.adamw(1e-3), 8)
    args = stepper(tx), params, tx.init(params), params
    assert scratch(*args, donate=(0, 1)) < params[0].nbytes
    assert not [x for x in instructions(compiled(*args, donate=(0, 1)), "copy") if "256" in x]


@pytest.mark.counts
def test_the_gate_works_in_place_whatever_the_order_of_the_results():
    params, tx = [jnp.zeros((256, 256))] * 4, accumulate(accumax.adamw(1e-3), 8)
    step = lambda state, params, grads: stepper(tx)(params, state, grads)[::-1]
    assert scratch(step, tx.init(params), params, params, donate=(0, 1)) < params[0].nbytes


def test_accumulation_steps():
    assert accumax.accumulation_steps(np.int64(96), 32) == 3
    with pytest.raises(ValueError, match=r"=1000 .*=32 .*=4\. Use 896 or 1024\."):
        accumax.accumulation_steps(1000, 32, 4)
    with pytest.raises(ValueError, match=r"Use 32\."):
        accumax.accumulation_steps(8, 32)
    with pytest.raises(ValueError, match="batch_size=0"):
        accumax.accumulation_steps(8, 0)
