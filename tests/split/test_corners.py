"""Functions that a split could get wrong in silence, could crash on, or could leave whole."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.experimental import checkify, io_callback, layout
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
from accumax._split import budget, emitter
from tests.helpers import assert_close, assert_same_bits, normal, scratch, through_a_step

KEY = random.key(0)
W, X = normal(0, 6, 64) / 2, normal(1, 13, 16, 6)


@pytest.fixture
def _split_however_small(monkeypatch):
    monkeypatch.setattr(budget, "small_bytes", lambda *_: [0])


def assert_is_unsplit(fn, *args, size=2, **options):
    split = accumax.microbatch(fn, len(args) - 1, size, **options)
    assert_close(jax.jit(split)(*args), jax.jit(fn)(*args), rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("_split_however_small")
@pytest.mark.parametrize("limit", [None, 256])
@pytest.mark.parametrize("draw", [random.gamma, lambda key, a: random.beta(key, a, a), random.poisson, random.t])
def test_a_draw_from_one_key_is_not_repeated(draw, limit):
    fn = lambda x: jnp.sin(x[:, None] * draw(KEY, jnp.full((len(x), 64), 2.0))).sum(axis=1)
    if draw is random.t:
        fn = lambda x: x * random.t(KEY, 3.0, x.shape)
    assert_is_unsplit(fn, jnp.ones(4), max_array_bytes=limit)


@pytest.mark.usefixtures("_split_however_small")
@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.uint16, jnp.uint32, jnp.uint64])
def test_the_bits_of_the_original_threefry(dtype):
    with jax.threefry_partitionable(False), jax.enable_x64(dtype == jnp.uint64):
        fn = lambda x: random.bits(KEY, (3, 13, 5), dtype) + x[:, None]
        assert_same_bits(jax.jit(accumax.microbatch(fn, 0, 3))(jnp.zeros(13, dtype)), fn(jnp.zeros(13, dtype)))


@pytest.mark.usefixtures("_split_however_small")
def test_bits_are_not_combined_as_extremes():
    fn = lambda x: (jnp.bitwise_or.reduce(x), jnp.bitwise_and.reduce(15 - x))
    assert jax.jit(accumax.microbatch(fn, 0, 2))(jnp.array([1, 2, 4, 8])) == (15, 0)


@pytest.mark.usefixtures("_split_however_small")
def test_a_term_is_not_rounded_to_float16():
    grad = jax.grad(lambda w, x: (x @ w.astype(jnp.float16)).astype(jnp.float32).mean())
    found = jax.jit(accumax.microbatch(grad, 1, 8))(jnp.ones(1), jnp.full((65536, 1), 1e-4, jnp.float16))
    assert_close(found, jnp.full(1, 1e-4), rtol=2e-3, atol=0)
    sums = lambda x: (x @ jnp.ones(4, x.dtype), lax.reduce_sum(x, [0]), jax.ops.segment_sum(x, jnp.zeros(4, int), 1)[0])
    assert jax.jit(accumax.microbatch(sums, 0, 2))(jnp.float16([4e4, 4e4, -4e4, -4e4])) == (0, 0, 0)


@pytest.mark.parametrize("count", [2048, 2049, 10**6])
@pytest.mark.parametrize("way", ["microbatch", "batch_grad", "in a window", "exact=False"])
def test_a_long_sum_does_not_drift(way, count):
    grad_fn = accumax.batch_grad(jnp.multiply, microbatch_size=1, exact=way != "exact=False")
    fn = {"microbatch": accumax.microbatch(lambda w, x: [x.mean()], 1, 1), "in a window": through_a_step(grad_fn)}
    assert_close(jax.jit(fn.get(way, grad_fn))(0.0, jnp.full(count, 0.1))[0], 0.1, rtol=1e-4, atol=0)


def test_an_ordinary_number_of_microbatches_takes_one_array_for_a_sum():
    grad = accumax.microbatch(jax.grad(lambda w, x: jnp.sin(x @ w).sum()), 1, 1)
    ordinary, many = (scratch(grad, jnp.ones((256, 256)), jnp.ones((count, 256))) for count in (2048, 4096))
    assert ordinary <= many - 4 * 256 * 256


def test_a_callback_with_a_result_runs_once_or_is_refused():
    counter = itertools.count(1)
    fn = lambda w, x: (w * x).mean() * io_callback(lambda: np.float32(next(counter)), jax.ShapeDtypeStruct((), "f4"))
    assert jax.jit(accumax.microbatch(jax.value_and_grad(fn), 1, 2))(1.0, jnp.ones(4)) == (1, 1)
    with pytest.raises(ValueError, match=r"io_callback at .*test_corners.py:\d+ twice.*Take the gradient inside"):
        jax.value_and_grad(accumax.microbatch(fn, 1, 2))(1.0, jnp.ones(4))


def test_checkify_works_inside_and_is_refused_outside():
    fn, x = lambda x: jnp.log(x).sum(), jnp.array([1.0, -1, 1, 1])
    assert "nan" in jax.jit(accumax.microbatch(checkify.checkify(fn, checkify.nan_checks), 0, 2))(x)[0].get()
    with pytest.raises(NotImplementedError, match=r"(?i)checkify.*accumax"):
        checkify.checkify(accumax.microbatch(fn, 0, 2), checkify.nan_checks)(x)


def top_half(h):
    return jnp.where(h >= lax.top_k(h.ravel(), h.size // 2)[0][-1], h, 0)


POOLS = {
    "max": lambda h: h.max(axis=1),
    "relu": lambda h: jnp.maximum(h[:, 0], 0),
    "max of the batch": lambda h: h - h.max(),
    "segment_max": lambda h: jax.ops.segment_max(h.reshape(-1, 64), jnp.arange(13 * 16) // 16, 13),
    "segment_max of each": lambda h: jax.vmap(lambda x: jax.ops.segment_max(x, jnp.arange(16) // 4, 4))(h),
    "a transposed max": lambda h: (
        h * (h[:, :2, :2] == lax.reshape(h[:, :2, :2].max(1, keepdims=True), (13, 2, 1))).sum()
    ),
    "at most the least": lambda h: (h * (h <= h.min(axis=1, keepdims=True))).sum(axis=1),
    "the k-th": lambda h: top_half(h[:, 0, :2]),
    "the median": lambda h: (x := h[:, 0, :3]) * (x > jnp.median(x)),
}


@pytest.mark.parametrize("drift", [1e-6, -1e-6])
@pytest.mark.parametrize("name", POOLS)
def test_a_comparison_with_an_own_element_survives_a_pass_that_rounds_differently(name, drift, monkeypatch):
    """XLA may fuse a recomputation differently. Here every product that is emitted is a little off from the last."""
    factors, bind_part = (1 + drift * i for i in itertools.count()), emitter.bind_part

    def drifting(node, *args):
        return [x * next(factors) if node.name == "dot_general" else x for x in bind_part(node, *args)]

    def loss_fn(w, x):
        return jax.nn.logsumexp((z := POOLS[name](x @ w).reshape(len(x), -1)[:, :8]) @ z.T / 64)

    monkeypatch.setattr(emitter, "bind_part", drifting)
    monkeypatch.setattr(budget, "MAX_WORK", 100)
    found, expected = (jax.jit(fn)(W, X) for fn in (accumax.microbatch(jax.grad(loss_fn), 1, 2), jax.grad(loss_fn)))
    assert_close(found, expected, 1e-3, 1e-3 * np.abs(expected).max())


def test_a_reshape_that_transposes_a_maximum_is_not_seen_through():
    fn = lambda x: (x == lax.reshape(x.max(axis=2, keepdims=True), (4, 4, 1), dimensions=(1, 0, 2))).sum()
    assert jax.jit(accumax.microbatch(fn, 0, 2))(normal(0, 4, 4, 3)) == 4


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_dropout_with_a_key_for_each_device(where):
    def fn(x):
        mask = random.bernoulli(random.fold_in(KEY, lax.axis_index("d")), 0.5, (*x.shape[:2], 64))
        return (jnp.tanh(x @ W) * mask).sum(axis=(1, 2))

    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Auto,))):
        mapped, x = jax.shard_map(in_specs=P("d"), out_specs=P("d")), normal(0, 32, 16, 6)
        split = mapped(accumax.microbatch(fn, 0, 2)) if where == "inside" else accumax.microbatch(mapped(fn), 0, 8)
        assert_close(jax.jit(split)(jax.device_put(x, P("d"))), jax.jit(mapped(fn))(x), atol=1e-4)


@pytest.mark.usefixtures("_split_however_small")
def test_strict_settings():
    def fn(w, x):
        h = (x @ w) * random.normal(KEY, (*x.shape[:2], 64)) + lax.broadcasted_iota(x.dtype, (len(x), 1, 1), 0)
        return h[jnp.arange(len(x)), jnp.ones(len(x), int)].mean()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_is_unsplit(jax.grad(fn), W, X)
        assert_close(jax.jit(accumax.batch_grad(fn, microbatch_size=2))(W, X)[0], jax.grad(fn)(W, X))


@pytest.mark.usefixtures("_split_however_small")
def test_one_sum_in_float64():
    def fn(x):
        with jax.enable_x64():
            return x.astype(jnp.float64).sum().astype(jnp.float32)

    assert jax.jit(accumax.microbatch(fn, 0, 1))(jnp.array([2.0**30, 1, 1, -(2.0**30)])) == 2


@pytest.mark.parametrize("limit", [None, 1024])
def test_a_result_for_the_host(limit):
    fn = lambda w, x: jax.device_put(jnp.tanh(x @ w), jax.memory.Space.Host)
    found, expected = (jax.jit(x)(W, X) for x in (accumax.microbatch(fn, 1, 2, max_array_bytes=limit), fn))
    assert found.sharding.memory_kind == expected.sharding.memory_kind
    assert_close(found, expected)


def test_a_symbolic_batch_is_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), jnp.float32)
    with pytest.raises(ValueError, match="argument 0 has the symbolic shape"):
        jax.export.export(jax.jit(accumax.microbatch(jnp.sum, 0, 2)))(x)


def test_a_function_that_writes_to_a_dict_leaves_no_tracer_in_the_callers():
    def fn(notes, x):
        notes["total"] = x.sum()
        return notes

    assert (accumax.microbatch(fn, 1, 2)(notes := {}, jnp.ones(4)), notes) == ({"total": 4}, {})


@jax.custom_vjp
def with_optimized_remat(x):
    return jnp.sin(x)


with_optimized_remat.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda cos, g: (cos * g,), optimize_remat=True)
GRID = np.linspace(-3, 3, 7, dtype=np.float32)


def shard_alike(h):
    return pytest.importorskip("jax.experimental.shard_alike").shard_alike(h, jnp.sin(h))[1]


def scaled_dot(h):
    x, scales = (
        lax.stop_gradient(h).reshape(-1, 64).astype(jnp.float8_e4m3fn),
        jnp.ones((h.size // 64, 2), "float8_e8m0fnu"),
    )
    w, w_scales = jnp.eye(64, dtype=x.dtype), jnp.ones((2, 64), scales.dtype)
    return h + lax.scaled_dot(x, w, lhs_scale=scales, rhs_scale=w_scales).reshape(h.shape)


LAYERS = {
    "exact gelu": lambda h: jax.nn.gelu(h, approximate=False),
    "sinc": jnp.sinc,
    "polyval": lambda h: jnp.polyval(GRID / 9, jnp.tanh(h)),
    "interp": lambda h: jnp.interp(h, GRID, np.sin(GRID)),
    "searchsorted": lambda h: h + jnp.searchsorted(GRID, h) / 7,
    "log_ndtr": jax.scipy.special.log_ndtr,
    "ldexp": lambda h: jnp.ldexp(jnp.frexp(h)[0], 1),
    "a device_put of a tuple": lambda h: jnp.multiply(*jax.device_put((h, W[0]), jax.memory.Space.Device)),
    "optimize_remat": with_optimized_remat,
    "a layout": lambda h: layout.with_layout_constraint(h, layout.Layout((0, 2, 1))),
    "shard_alike": shard_alike,
    "scaled_dot": scaled_dot,
    "groups of four examples": lambda h: jax.nn.softmax(h.reshape(-1, 4, 16, 64), axis=1).reshape(h.shape),
}


def four_layers(layer, last=lambda h: h):
    def loss_fn(w, x):
        h = x @ w
        for _ in range(4):
            h = layer(jnp.tanh(h) @ w.T @ w / 4)
        return jnp.square(last(h)).mean()

    return jax.grad(loss_fn)


def assert_is_split(whole, *args, share=1 / 6):
    whole, split = (jax.jit(x).lower(*args).compile() for x in (whole, accumax.microbatch(whole, 1, 4)))
    for found, expected in zip(jax.tree.leaves(split(*args)), jax.tree.leaves(whole(*args)), strict=True):
        assert_close(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())
    assert split.memory_analysis().temp_size_in_bytes < share * whole.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_a_rare_primitive_is_split(name):
    assert_is_split(four_layers(LAYERS[name]), W, normal(0, 128, 16, 6))


@pytest.mark.parametrize("last", ["the psum of a vmap", "error_if"])
def test_examples_that_meet_once_in_a_rare_primitive_are_split(last):
    centered = jax.vmap(lambda h: h - lax.pmean(h, "batch"), axis_name="batch")
    checked = jax.vmap(lambda h: eqx.error_if(h, jnp.isnan(h).any(), "NaN"))
    assert_is_split(four_layers(jnp.sin, checked if last == "error_if" else centered), W, normal(0, 128, 16, 6))


def test_error_if_raises_for_one_example():
    fn = lambda x: jax.vmap(lambda h: eqx.error_if(h, h[0, 0] > 1e3, "too large"))(x @ W).sum()
    with pytest.raises(Exception, match="too large"):
        eqx.filter_jit(accumax.microbatch(fn, 0, 2))(X.at[7].set(1e6 * W[:, 0])).block_until_ready()


def test_a_poisson_draw_is_made_whole_and_the_rest_is_split():
    grad = four_layers(lambda h: h + random.poisson(KEY, 2.0, h.shape) / 9)
    assert_is_unsplit(grad, W, X)
    large = jax.ShapeDtypeStruct((8192, 16, 6), jnp.float32)
    with pytest.warns(UserWarning, match="random_poisson at .* cannot be drawn a part at a time"):
        assert scratch(accumax.microbatch(grad, 1, 4), W, large) < scratch(grad, W, large)


def test_a_gradient_for_each_image_is_split():
    def cnn(kernels, image):
        for kernel in kernels:
            image = jnp.tanh(lax.conv(image, kernel, (1, 1), "SAME"))
        return image.mean()

    def clipped_sum(kernels, images):
        grads = jax.vmap(jax.grad(cnn), (None, 0))(kernels, images)
        norms = jnp.sqrt(sum(jnp.square(x).sum(axis=(1, 2, 3, 4)) for x in grads))
        return [jnp.tensordot(1 / jnp.maximum(norms, 0.1), x, 1) for x in grads]

    assert_is_split(clipped_sum, [normal(i, 4, 4, 3, 3) / 4 for i in range(3)], normal(3, 64, 1, 4, 16, 16))
