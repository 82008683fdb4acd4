import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import adagrad, adamw, master_weights, pack
from tests.helpers import assert_close, assert_same_bits, normal, stepper, train


def tree(seed):
    return {
        "body": {"w": normal(seed, 20, 9), "b": normal(seed + 1, 9)},
        "head": [normal(seed + 2, 9, 2), normal(seed)],
    }


PARAMS, GRADS = tree(0), [tree(seed) for seed in range(10, 60, 10)]
FALLING = optax.linear_schedule(0.1, 0.01, 4)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", {}),
        ("adamw", {"b1": 0.5, "b2": 0.8, "eps": 0.1, "eps_root": 0.2, "weight_decay": 0.3, "nesterov": True}),
        ("adamw", {"learning_rate": FALLING, "weight_decay": FALLING, "mask": matrices}),
        ("adamw", {"weight_decay": 0.5, "mask": {"body": True, "head": False}}),
        ("adagrad", {}),
        ("adagrad", {"learning_rate": FALLING, "initial_accumulator_value": 0.0, "eps": 0.1}),
    ],
)
@pytest.mark.parametrize(("first", "second"), [(optax, accumax), (accumax, optax)])
def test_state_moves_to_and_from_optax_with_the_same_numbers(name, options, first, second):
    make = lambda library: getattr(library, name)(**{"learning_rate": 0.1, **options})
    resumed = train(make(second), GRADS[2:], *train(make(first), GRADS[:2], PARAMS))
    assert_close(resumed, train(make(optax), GRADS, PARAMS))


@pytest.mark.parametrize("name", ["adamw", "adagrad"])
@pytest.mark.parametrize("dtype", [np.complex64, np.float64])
def test_complex_and_double_parameters_follow_optax(name, dtype):
    with jax.enable_x64(dtype == np.float64):
        params, *grads = [normal(i, 3, dtype=dtype) * (1 + 2j if dtype == np.complex64 else 1) for i in range(4)]
        results = [train(getattr(library, name)(0.1), grads, params) for library in (accumax, optax)]
        assert_close(*results, rtol=1e-12 if dtype == np.float64 else 1e-4, atol=0)


@pytest.mark.parametrize("max_size", [None, 100, "unpacked"])
@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_per_tensor_settings_equal_one_optax_optimizer_a_tensor(name, max_size):
    rates = {"body": {"w": FALLING, "b": 0.3}, "head": optax.constant_schedule(0.02)}
    each = [{"learning_rate": rate} for rate in (0.3, FALLING, 0.02, 0.02)]
    options = {}
    if name == "adamw":
        options = {"weight_decay": {"body": 0.5, "head": [FALLING, 0.7]}, "mask": matrices}
        each = [own | {"weight_decay": decay} for own, decay in zip(each, (0, 0.5, FALLING, 0), strict=True)]
    labels = jax.tree.structure(PARAMS).unflatten(range(4))
    expected, _ = train(
        optax.partition({i: getattr(optax, name)(**own) for i, own in enumerate(each)}, labels), GRADS, PARAMS
    )

    convert = (lambda x: x) if max_size == "unpacked" else (lambda x: pack(x, max_size=max_size))
    params, _ = train(getattr(accumax, name)(rates, **options), map(convert, GRADS), convert(PARAMS))
    assert_close(params, convert(expected))


def test_settings_may_name_what_a_partition_hides():
    tx = optax.masked(adamw({"body": {"w": 0.1, "b": 0.1}, "head": 9.0}), {"body": False, "head": True})
    assert_close(train(tx, GRADS, PARAMS)[0]["head"], train(optax.adamw(9.0), GRADS, PARAMS)[0]["head"], rtol=1e-4)


def test_eta_scales_the_whole_update():
    ours = adamw(0.1, weight_decay=0.5, eta=FALLING)
    theirs = optax.chain(optax.adamw(0.1, weight_decay=0.5), optax.scale_by_schedule(FALLING))
    assert_close(train(ours, GRADS, PARAMS)[0], train(theirs, GRADS, PARAMS)[0])


@pytest.mark.parametrize("factor", [0.0, float("nan"), float("inf")])
@pytest.mark.parametrize("tx", [adamw(FALLING, weight_decay=FALLING), adagrad(FALLING), master_weights(adamw(0.1))])
def test_an_unusable_factor_skips_the_step_whole(tx, factor):
    before = train(tx, GRADS[:1], optax.tree.cast(PARAMS, jnp.bfloat16))
    broken = optax.tree.full_like(PARAMS, jnp.nan)
    assert_same_bits(train(tx, [broken], *before, rescale_grad=[factor]), before)
    assert_same_bits(stepper(tx)(*before, broken, rescale_grad=factor), before)


def test_a_factor_for_one_call_overrides_the_default_and_comes_before_the_clip():
    tx = adagrad(1.0, 0.0, rescale_grad=100.0, clip_gradient=3.0)
    assert train(tx, [jnp.array([4.0, -8.0])], jnp.zeros(2), rescale_grad=[0.5])[1][0].sum_of_squares.tolist() == [4, 9]
    assert train(tx, [1 - 0.02j], jnp.complex64(0))[1][0].sum_of_squares == pytest.approx(13)


@pytest.mark.parametrize("grad", [0.001, 300])
def test_float16_gradients_neither_underflow_nor_overflow(grad):
    tx, params = adamw(0.1), jnp.float16(0)
    update, state = tx.update(jnp.float16(grad), tx.init(params), params)
    assert (float(update), update.dtype, state[0].nu.dtype) == (pytest.approx(-0.1, rel=1e-3), jnp.float16, jnp.float32)
    assert tx.update(jnp.float32(grad), state, params)[0].dtype == jnp.float32


def test_mu_dtype_is_that_of_the_first_moment():
    moments = train(adamw(0.1, mu_dtype=jnp.bfloat16), [1.0])[1][0]
    assert (moments.mu, moments.mu.dtype, moments.nu.dtype) == (jnp.bfloat16(0.1), jnp.bfloat16, jnp.float32)


def test_the_bfloat16_adagrad_sum_does_not_stall():
    one = jnp.bfloat16(1)
    assert train(adagrad(0.1), [one] * 1000, one)[1][0].sum_of_squares == pytest.approx(1000.1)


def test_adagrad_from_zero_takes_a_zero_gradient():
    tx = adagrad(1.0, 0.0, 0.0, eps_inside_root=False)
    update = lambda g: tx.update(g, tx.init(0.0))[0]
    assert jax.value_and_grad(update)(0.0) == (0, 0)


def test_rowwise_keeps_the_mean_square_of_each_row():
    params, state = train(adagrad(1.0, 0.0, 0.0, rowwise=True), [jnp.array([[1.0, 7.0], [0, 0]])], jnp.zeros((2, 2)))
    assert_close((params, state[0].sum_of_squares), (np.array([[-0.2, -1.4], [0, 0]]), np.array([25, 0])))


def test_master_weights_under_accumulate_keep_a_small_result():
    params, _ = train(accumax.accumulate(master_weights(optax.sgd(1.0)), 2), [0.999] * 2, jnp.bfloat16(1))
    assert params == jnp.bfloat16(0.001)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_parameter_is_always_its_master_rounded(dtype):
    params = {"half": normal(0, 4096, dtype=dtype), "full": normal(1, 3)}
    tx, state, exact = master_weights(optax.adam(1e-3)), None, (optax.tree.cast(params, jnp.float32), None)
    for seed in range(3):
        grads = [{"half": normal(seed, 4096), "full": normal(seed, 3)}] * 3
        params, state = train(tx, grads, params, state)
        exact = train(optax.adam(1e-3), grads, *exact)
        assert_same_bits(params["half"], state.master["half"].astype(dtype))
        assert_close({"half": state.master["half"], "full": params["full"]}, exact[0])
    assert state.master["full"] == optax.MaskedNode()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adamw(0.1, b1=1.0), r"b1=1.0.*\[0, 1\)"),
        (lambda: adamw(0.1, b2=-0.1), "b2=-0.1"),
        (lambda: adamw(0.1, eps=-1), "eps=-1"),
        (lambda: adamw(None), "learning_rate=None"),
        (lambda: adamw("1e-3"), "learning_rate='1e-3'"),
        (lambda: adamw(0.1, eta={"a": float("nan")}), r"eta\['a'\]=nan"),
        (lambda: adamw(0.1, clip_gradient=-1), "clip_gradient=-1.*None"),
        (lambda: adamw(0.1, mu_dtype=int), "mu_dtype"),
        (lambda: adagrad(0.1, rescale_grad=0), "rescale_grad=0"),
        (lambda: adagrad(0.1, -1), "initial_accumulator_value=-1"),
        (lambda: adamw({"body": 0.1}).init(PARAMS), r"learning_rate has no entry for params\['head'\]"),
        (lambda: adagrad({"body": 1, "head": 1, "haed": 1}).init(pack(PARAMS)), r"learning_rate\['haed'\] matches no"),
        (lambda: adamw(0.1, weight_decay=[0.1, 0.2]).init(PARAMS), "weight_decay has no entry"),
        (lambda: adamw(0.1, mask={"body": True}).init(PARAMS), "mask has no entry"),
        (lambda: adamw(0.1, mask=lambda p: p).init(PARAMS), "one bool for each"),
        (lambda: adamw(0.1).update(PARAMS, adamw(0.1).init(PARAMS)), "params=None"),
        (lambda: master_weights(optax.sgd(1)).update(PARAMS, None), "params=None"),
        (lambda: master_weights(adamw), "inner="),
        (lambda: adagrad(0.1, rowwise=True).init({"p": pack(PARAMS)}), "rowwise.*no rows"),
        (lambda: adagrad(0.1).update(jnp.ones(3), adagrad(0.1).init(jnp.ones(1))), r"shape \(1,\)"),
        (lambda: adagrad(0.1).update({"a": 1.0}, adagrad(0.1).init({"b": 1.0})), "different structures"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
