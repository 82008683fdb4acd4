import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental import pallas
from jax.sharding import AxisType

from accumax import batch_grad, check_exact, chunked, hardest
from accumax._util.sums import Sum
from tests.grad.test_losses import PAIRS, REDUCTIONS, TOKENS, in_batch_softmax, real_tokens, token_mean
from tests.helpers import normal


def scalar(*args):
    return token_mean(*args)[0]


def half_precision(w, x):
    return jnp.tanh(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).sum(axis=1)


@pytest.mark.parametrize(
    ("grad_fn", "params", "batch", "keywords"),
    [
        (
            batch_grad(token_mean, mean_over=real_tokens, has_aux=True, aux_reduction=REDUCTIONS, microbatch_size=3),
            0.5,
            TOKENS,
            {},
        ),
        (batch_grad(in_batch_softmax, coupled=True, select=hardest(3)), 1.0, PAIRS, {"weights": PAIRS["real"]}),
        (batch_grad(half_precision, microbatch_size=4, select=hardest(20)), normal(0, 32, 32), normal(1, 64, 32), {}),
        (batch_grad(lambda t, ids: t[ids] ** 2, sparse=True, microbatch_size=2), normal(0, 9), jnp.arange(4), {}),
    ],
    ids=["tokens", "coupled", "bfloat16", "rows"],
)
def test_check_exact_passes_what_is_exact(grad_fn, params, batch, keywords):
    assert check_exact(grad_fn, params, batch, **keywords) is None


UNEVEN = jax.tree.map(lambda x: x[jnp.array([0, 6, 1, 5])], TOKENS)


@pytest.mark.parametrize(
    ("loss_fn", "options", "batch", "keywords", "cause"),
    [
        (scalar, {"mean_over": "examples", "microbatch_size": 2}, UNEVEN, {}, "mean_over does not count"),
        (scalar, {"mean_over": "examples", "microbatch_size": 64}, UNEVEN, {}, "mean_over does not count"),
        (in_batch_softmax, {"microbatch_size": 4}, PAIRS | {"real": jnp.ones(16, bool)}, {}, "examples meet"),
        (in_batch_softmax, {"select": hardest(3)}, PAIRS | {"real": jnp.ones(16, bool)}, {}, "examples meet"),
        (in_batch_softmax, {}, PAIRS, {"weights": PAIRS["real"]}, "examples meet"),
        (
            token_mean,
            {"mean_over": real_tokens, "has_aux": True, "aux_reduction": {"counts": "sum"}, "microbatch_size": 2},
            UNEVEN,
            {},
            "For a count",
        ),
        (
            lambda w, x, key: w * jax.random.uniform(key, x.shape),
            {"microbatch_size": 2},
            jnp.ones(4),
            {"key": jax.random.key(0)},
            "dropout",
        ),
    ],
)
def test_check_exact_gives_the_difference_of_separate_calls_and_its_cause(loss_fn, options, batch, keywords, cause):
    if "select" not in options:
        check_exact(batch_grad(loss_fn, **options), 0.5, batch, **keywords)
    grad_fn = batch_grad(loss_fn, exact=False, **options)
    with pytest.raises(ValueError, match=rf"(?s)differs from the whole batch: .* by [\d.]+% of its norm.*{cause}"):
        check_exact(grad_fn, 0.5, batch, **keywords)


def test_check_exact_refuses_what_would_prove_nothing():
    grad_fn = batch_grad(jnp.multiply, microbatch_size=1)
    with pytest.raises(TypeError, match=r"no jax\.jit or other wrapper"):
        check_exact(jax.jit(grad_fn), 1.0, jnp.ones(2))
    with pytest.raises(ValueError, match="Pass two or more"):
        check_exact(grad_fn, 1.0, jnp.ones(1))
    with pytest.raises(ValueError, match="nothing to compare with"):
        check_exact(grad_fn, 1.0, jnp.array([1, jnp.nan]))


@pytest.mark.parametrize("size", [None, 2])
def test_it_runs_the_backward_pass_that_a_step_does(size, monkeypatch):
    real = Sum.plus
    monkeypatch.setattr(Sum, "plus", lambda self, term: real(self, 2 * term))
    with pytest.raises(ValueError, match="the gradient by 100% of its norm"):
        check_exact(batch_grad(jnp.multiply, microbatch_size=size), 1.0, jnp.ones(4))


def test_a_small_leaf_beside_a_bfloat16_trunk_is_named():
    def loss(params, x, balance):
        hidden = jnp.tanh(x.astype(jnp.bfloat16) @ params["trunk"].astype(jnp.bfloat16)).astype(jnp.float32)
        shares = jax.nn.softmax(hidden @ params["router"])
        return jnp.square(hidden).mean() + 1e-3 * (jnp.square(shares.mean(axis=0)) if balance else shares**2).mean()

    params, x = {"trunk": normal(0, 16, 16) / 4, "router": normal(1, 16, 4) / 4}, normal(2, 32, 16)
    grad_fn = batch_grad(loss, mean_over="examples", microbatch_size=4, exact=False)
    check_exact(grad_fn, params, x, False)
    with pytest.raises(ValueError, match=r"batch: the gradient of params\['router'\] by"):
        check_exact(grad_fn, params, x, True)


def fp8(x):
    return x.astype(jnp.float8_e4m3fn).astype(jnp.float32)


@pytest.mark.parametrize("loss", [lambda w, x: w * fp8(x) * x.sum(), lambda w, x: fp8(w) * x * x.sum()], ids=["x", "w"])
def test_a_narrow_dtype_does_not_excuse_a_coupled_loss(loss):
    with pytest.raises(ValueError, match="the gradient by"):
        check_exact(batch_grad(loss, microbatch_size=2, exact=False), 1.0, jnp.arange(4.0))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "a jit that was traced"])
def test_statistics_inside_chunked_are_seen(wrap):
    def check(size, exact):
        encode = wrap(chunked(lambda w, x: jnp.tanh(w * (x - x.mean(axis=0))), size, exact=exact))
        check_exact(batch_grad(lambda w, x: jax.nn.logsumexp(encode(w, x) @ x.T, axis=1)), 1.0, normal(0, 16, 3))

    check(16, exact=True)
    check(4, exact=True)
    with pytest.raises(ValueError, match="inside chunked"):
        check(4, exact=False)


@pytest.mark.parametrize("select", [None, hardest(6)])
def test_a_model_is_proven_with_its_dropout_on(select):
    noisy = lambda w, x, key: w * x * jax.random.bernoulli(key, 0.5, x.shape)
    for loss_fn in (noisy, chunked(noisy, 2)):
        check_exact(batch_grad(loss_fn, microbatch_size=3, select=select), 1.0, normal(0, 16), key=jax.random.key(0))


@pytest.mark.parametrize(("options", "keywords"), [({}, {"weights": jnp.ones(4)}), ({"select": hardest(2)}, {})])
def test_metrics_are_compared_beside_weights_and_a_selection(options, keywords):
    make = functools.partial(
        batch_grad, lambda w, x: (w * x, {"rows": len(x)}), has_aux=True, microbatch_size=2, exact=False
    )
    check_exact(make(aux_reduction="sum", **options), 1.0, jnp.ones(4), **keywords)
    with pytest.raises(ValueError, match=r"aux\['rows'\] by 50%"):
        check_exact(make(**options), 1.0, jnp.ones(4), **keywords)


@pytest.mark.parametrize("mean_over", [None, "examples"])
def test_a_loss_and_a_gradient_of_0_pass(mean_over):
    def surrogate(params, batch):
        logits = batch["x"] @ params["w"] + params["bias"]
        losses = -batch["advantages"] * jnp.exp(logits - lax.stop_gradient(logits))
        return losses.mean() if mean_over else losses

    rewards = normal(0, 12)
    for advantages in (rewards - rewards.mean(), jnp.concatenate([rewards[:6], -rewards[:6]])):
        batch, params = {"x": normal(1, 12, 3), "advantages": advantages}, {"w": jnp.ones(3), "bias": 0.0}
        check_exact(batch_grad(surrogate, mean_over=mean_over, microbatch_size=4), params, batch)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_attention_passes_though_the_bias_of_its_keys_has_only_rounding_for_a_gradient(dtype):
    model, x = linen.MultiHeadDotProductAttention(2, dtype=dtype), normal(0, 12, 6, 8)
    loss = lambda params, x: jnp.square(model.apply(params, x).astype(jnp.float32) - x).mean()
    check_exact(batch_grad(loss, mean_over="examples", microbatch_size=3), jax.jit(model.init)(jax.random.key(0), x), x)


def test_a_kernel_is_traced_at_its_own_precision():
    seen = []

    def kernel(x, out):
        seen.append(jax.config.jax_default_matmul_precision)
        out[...] = x[...]

    loss = lambda w, x: w * pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
    with jax.default_matmul_precision("bfloat16"):
        check_exact(batch_grad(loss, microbatch_size=2), 1.0, jnp.ones(4))
    assert set(seen) == {"bfloat16"}


def test_with_axis_name_it_checks_on_the_mesh_or_as_one_device():
    exact = lambda w, x: (w * x, {"mean": lax.pmean(x.mean(), "data")})
    coupled = lambda w, x: (w * x * x.sum(), {})
    make = functools.partial(batch_grad, has_aux=True, microbatch_size=1, axis_name="data")
    for mesh in (None, jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        with jax.set_mesh(mesh):
            check_exact(make(exact), 1.0, np.arange(8.0))
            with pytest.raises(ValueError, match="examples of the loss meet"):
                check_exact(make(coupled), 1.0, np.arange(8.0))
