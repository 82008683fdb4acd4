"""Master weights, stochastic rounding, and moments in 16 and 8 bits."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import RowSparse, adamw, master_weights, sparse_rows, stochastic_rounding
from tests.helpers import assert_close, assert_same_bits, needs_nnx, nnx, normal, scratch, stepper, train

HALF = jnp.bfloat16
SMALL_STATE = pytest.mark.parametrize(
    "options", [{"state_bits": 8}, {"mu_dtype": HALF, "nu_dtype": HALF}], ids=["8", "16"]
)


def run(tx, params, grad_of, steps, state=None):
    def step(carry, i):
        return stepper(tx)(*carry, grad_of(i)), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), jnp.arange(steps))[0]


def noise(shape):
    return lambda i: jax.random.normal(jax.random.key(i), shape) + jnp.sin(jnp.arange(shape[-1]))


def test_master_weights_follow_weights_that_are_loaded_after_init():
    tx, one = master_weights(optax.sgd(0.5)), jnp.ones((), HALF)
    assert train(tx, [one], 7 * one, tx.init(one))[0] == 6.5


@pytest.mark.parametrize("wrapper", [master_weights, stochastic_rounding])
def test_frozen_parameters_keep_their_bits(wrapper):
    params = jnp.array([-jnp.inf, jnp.inf, 1e-30, 0.1], HALF)
    assert_same_bits(train(wrapper(optax.set_to_zero()), [jnp.ones(4, HALF)] * 3, params)[0], params)


@pytest.mark.parametrize("dtype", [HALF, jnp.float16])
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0])
def test_stochastic_rounding_is_unbiased_far_below_the_spacing(dtype, start):
    params, _ = run(
        stochastic_rounding(optax.sgd(1e-5)), jnp.full(20_000, start, dtype), lambda _: jnp.ones(20_000), 500
    )
    moved = np.float64(params) - start
    assert params.dtype == dtype
    assert abs(moved.mean() + 5e-3) < 4 * moved.std() / np.sqrt(moved.size) + 1e-6


def test_the_rounding_depends_on_the_seed_the_leaf_and_the_step_alone():
    params = {"a": jnp.ones(1000, HALF), "b": jnp.ones(1000, HALF), "wide": jnp.ones(3)}
    after = lambda seed: train(stochastic_rounding(optax.sgd(2e-3), seed=seed), [params], params)[0]
    assert_same_bits(after(1), after(1))
    assert 0.4 < np.mean(after(1)["a"] == after(2)["a"]) < 0.6
    assert 0.4 < np.mean(after(1)["a"] == after(1)["b"]) < 0.6
    assert_close(after(1)["wide"], jnp.full(3, 0.998))


def test_stochastic_rounding_of_rows_is_unbiased_and_leaves_the_others():
    table = normal(0, 6, 4096, dtype=HALF)
    grad = RowSparse([1, 4, 1, -1], jnp.ones((4, 4096)), 6)
    after, _ = run(sparse_rows(stochastic_rounding(optax.sgd(1e-4))), table, lambda _: grad, 200)
    assert_same_bits(after[jnp.array([0, 2, 3, 5])], table[jnp.array([0, 2, 3, 5])])
    assert_close((np.float64(after) - np.float64(table)).mean(axis=1)[[1, 4]], np.array([-0.04, -0.02]), rtol=0.05)
    with pytest.raises(TypeError, match=r"Write sparse_rows\(stochastic_rounding"):
        train(stochastic_rounding(sparse_rows(optax.sgd(1.0))), [grad], table)


@SMALL_STATE
@pytest.mark.parametrize("shape", [(64, 96), (4099,), (300, 5, 7)])
def test_small_state_follows_float32_adamw(options, shape):
    found, expected = (
        run(tx, jnp.zeros(shape), noise(shape), 100)[0] for tx in (adamw(0.01, **options), optax.adamw(0.01))
    )
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@SMALL_STATE
def test_the_second_moment_decays_after_the_gradient_shrinks(options):
    def last_step(tx):
        _, state = run(tx, jnp.zeros(4096), lambda i: jnp.full(4096, jnp.where(i < 1000, 1.0, 0.01)), 5000)
        return tx.update(jnp.full(4096, 0.01), state, jnp.zeros(4096))[0].mean()

    assert_close(last_step(adamw(1.0, **options)), last_step(optax.adamw(1.0)), rtol=0.1)


@pytest.mark.parametrize("small", [1e-2, 1e-4, 1e-7, 0.0])
def test_a_small_gradient_beside_a_large_one_makes_no_large_step(small):
    tx, grad = adamw(1.0, weight_decay=0, state_bits=8), jnp.tile(jnp.array([1.0, small]), 2048)

    def step(state, i):
        updates, state = tx.update(grad * (i % 50 < 40), state, grad)
        return state, jnp.abs(updates).max()

    assert jax.lax.scan(step, tx.init(grad), jnp.arange(300))[1].max() < 3


def test_an_outlier_in_a_group_gives_its_neighbours_no_large_step():
    ratios = jnp.repeat(jnp.array([1, 100, 300, 1000, 3000, 10_000]), 8)[:, None]
    sizes = jnp.where(jnp.arange(128) % 32 == 0, ratios, 1)
    grads = sizes * (0.5 + np.random.default_rng(0).standard_normal((3000, *sizes.shape), np.float32))

    def steps(tx):
        return jax.lax.scan(lambda state, g: tx.update(g, state, 0.0 * sizes)[::-1], tx.init(0.0 * sizes), grads)[1]

    found, expected = steps(adamw(1.0, state_bits=8)), steps(optax.adamw(1.0))
    assert jnp.abs(found).max() < 3 * jnp.abs(expected).max()
    assert_close(found[:, :24].mean(), expected[:, :24].mean(), rtol=0.05)  # Up to 300 times, they keep their speed.


def test_a_gradient_whose_square_overflows_leaves_8_bit_weights_finite():
    ones = jnp.ones(4096)
    assert jnp.isfinite(train(adamw(0.1, state_bits=8), [ones, ones.at[0].set(1e20), ones, ones], ones)[0]).all()


def test_8_bit_moments_take_2_1_bytes_and_small_tensors_stay_float32():
    state = adamw(0.1, state_bits=8).init({"w": jnp.zeros((128, 128)), "b": jnp.zeros(128)})
    assert sum(x.nbytes for x in jax.tree.leaves((state[0].mu["w"], state[0].nu["w"]))) == 2.125 * 128 * 128
    assert state[0].nu["b"].dtype == jnp.float32


@pytest.mark.counts
@pytest.mark.parametrize(
    ("tx", "dtype", "copied"),
    [
        (adamw(0.1, state_bits=8), jnp.float32, 2.125),
        (adamw(0.1, mu_dtype=HALF, nu_dtype=HALF), jnp.float32, 4),
        (stochastic_rounding(adamw(0.1)), HALF, 0),
        (stochastic_rounding(adamw(0.1, state_bits=8)), HALF, 2.125),
    ],
    ids=["8", "16", "rounded", "rounded, 8"],
)
@pytest.mark.parametrize("width", [512, 500])
def test_an_update_stores_no_float32_values_of_what_is_narrower(tx, dtype, copied, width):
    params = jnp.ones((512, width), dtype)
    assert scratch(stepper(tx), params, tx.init(params), params, donate=(0, 1)) < (copied + 1) * params.size


def test_8_bit_moments_hold_the_largest_and_the_smallest_squares():
    sizes = jnp.array([1e-17, 1.0, 1.5e19])[:, None] * jnp.ones(4096)
    tx = adamw(1.0, b1=0.5, b2=0.5, eps=0, weight_decay=0, state_bits=8)
    assert_close(train(tx, [sizes, sizes / 2], 0 * sizes)[0], np.full(sizes.shape, -1 - 2 / 3 / 0.5**0.5), rtol=0.03)


def test_a_skipped_step_keeps_8_bit_moments():
    tx = adamw(0.1, state_bits=8)
    carry = run(tx, jnp.zeros(4096), noise((4096,)), 3)
    assert_same_bits(jax.jit(stepper(tx))(*carry, jnp.full(4096, jnp.nan), rescale_grad=0.0), carry)


@pytest.mark.parametrize("rows", [63, 64, 100])
@pytest.mark.parametrize("wrapper", [lambda tx: tx, master_weights, stochastic_rounding])
def test_8_bit_moments_of_a_table_follow_float32_ones(wrapper, rows):
    table, grad = jnp.zeros((rows, 64)), lambda i: RowSparse(jnp.array([i % 3, 7, -1]), noise((3, 64))(i), rows)
    found, expected = (
        run(sparse_rows(wrapper(adamw(0.01, state_bits=bits))), table, grad, 60)[0] for bits in (8, None)
    )
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "wrapper", [master_weights, stochastic_rounding, functools.partial(accumax.accumulate, every_k=2)]
)
def test_8_bit_moments_of_packed_half_precision_parameters(wrapper):
    pack = lambda x: accumax.pack([x[:30], x[30:].T])
    params, grad = pack(jnp.zeros((100, 50), HALF)), lambda i: pack(noise((100, 50))(i).astype(HALF))
    found, expected = (run(wrapper(adamw(0.01, state_bits=bits)), params, grad, 40)[0] for bits in (8, None))
    assert accumax.global_norm(optax.tree.sub(found, expected)) < 0.03 * accumax.global_norm(expected)


@needs_nnx
def test_8_bit_moments_in_an_nnx_optimizer():
    def trained(tx):
        model = nnx.Linear(64, 64, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda model, opt, x: opt.update(model, nnx.grad(lambda m: jnp.square(m(x) - x).mean())(model)))
        for i in range(5):
            step(model, optimizer, normal(i, 32, 64))
        return model.kernel[...]

    found, expected = trained(adamw(0.01, state_bits=8)), trained(optax.adamw(0.01))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: adamw(0.1, state_bits=4), "state_bits=4 is not allowed. Use 8"),
        (lambda: adamw(0.1, state_bits=8, mu_dtype=HALF), "Leave those out"),
        (lambda: adamw(0.1, nu_dtype=jnp.float16), "nu_dtype=float16 .*Use bfloat16"),
        (lambda: stochastic_rounding(optax.sgd(1.0), seed=-1), "seed=-1 is not allowed"),
        (lambda: stochastic_rounding(optax.sgd(1.0)).update(1.0, None), "needs params"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "tx",
    [
        accumax.adamw(1e-4),
        accumax.adagrad(1e-3),
        accumax.adagrad(1e-3, rowwise=True),
        optax.apply_if_finite(accumax.adamw(1e-4), 1),
        accumax.accumulate(accumax.adamw(1e-4), 2),
        accumax.sparse_rows(accumax.adagrad(1e-3)),
    ],
    ids=["adamw", "adagrad", "rowwise", "apply_if_finite", "a window", "sparse rows"],
)
def test_half_precision_weights_move_as_float32_ones_do_on_average(tx, dtype, request):
    def change(dtype):
        w = jnp.ones((256, 64), dtype)
        grad = accumax.RowSparse(jnp.arange(256), w, 256) if "sparse" in request.node.name else w
        return 1 - np.float64(jax.lax.fori_loop(0, 100, lambda _, x: stepper(tx)(*x, grad), (w, tx.init(w)))[0])

    found, expected = change(dtype), change(jnp.float32)
    assert found.mean() == pytest.approx(expected.mean(), rel=0.03)
    assert found.var() < 1.3 * expected.mean() * float(jnp.finfo(dtype).eps) / 2  # No element keeps a bias.


def test_adagrad_cannot_round_for_half_precision_weights_that_it_does_not_get():
    tx, w = accumax.adagrad(0.1), jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match="adagrad needs params"):
        tx.update(w, tx.init(w))


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: accumax.accumulate(tx, 1)], ids=["alone", "in a window"])
@pytest.mark.parametrize("adamw", [accumax.adamw, optax.adamw], ids=["accumax", "optax"])
def test_settings_that_were_rounded_to_bfloat16_are_refused(adamw, wrap):
    def step(**options):
        tx, w = wrap(optax.inject_hyperparams(adamw, **options)(0.25, weight_decay=0.0)), jnp.ones(2, jnp.bfloat16)
        return jax.jit(lambda w: accumax.apply_gradients(tx, w.astype(float), tx.init(w), w)[0])(w)

    with pytest.raises(ValueError, match=r"rounded to bfloat16.*hyperparam_dtype"):
        step()
    assert_close(step(hyperparam_dtype=jnp.float32), jnp.full(2, 0.75), atol=2**-8)


def test_no_element_is_encoded_by_a_float_operation_that_checks_for_nan():
    """On a CPU, each of these takes several instructions."""
    params, tx = jnp.ones((64, 128)), adamw(0.1, state_bits=8)
    text = jax.jit(stepper(tx)).lower(params, tx.init(params), params).as_text()
    assert "64x128xi8" in text
    assert not re.findall(
        r"stablehlo.(?:sign|clamp|minimum|maximum) .*64x128xf32|64x128xf32>\) -> .*xu?i8>", text.split("\n", 2)[2]
    )
