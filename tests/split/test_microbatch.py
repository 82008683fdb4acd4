"""`microbatch` around whole steps, under transformations, and what it refuses."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state
from jax import lax

import accumax
from accumax._jaxpr.calls import equations
from accumax._jaxpr.interpreter import trace
from accumax._split import draws
from accumax._split.slicing import Cut, Microbatch
from benchmarks import transformer
from tests.helpers import ON_A_GPU, assert_close, assert_same_bits, needs_nnx, nnx, normal, peak, scratch
from tests.split import losses
from tests.split.functions import clipped_cotangent

KEY = jax.random.key(0)
W, X = normal(0, 6, 64) / 2, normal(1, 13, 16, 6)
TX = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9))


def coupled(w, x):
    return jnp.tanh(x @ w).mean(axis=(1, 2)).std()


def is_split(whole, split, *args):
    return scratch(split, *args) < scratch(whole, *args) / 3


@pytest.mark.parametrize("size", [1, 3, np.int64(5), 13, 100, None])
def test_any_size_works_for_a_prime_batch(size):
    split = accumax.microbatch(jax.value_and_grad(coupled), np.int32(1), size)
    assert_close(jax.jit(split)(W, X), jax.value_and_grad(coupled)(W, X))


def test_it_finds_the_batch_by_position_or_by_name_and_along_any_axis():
    def fn(w, x, *, y, scale=2):
        return coupled(w, x * y.T[..., None]) * scale

    y = normal(2, 16, 13)
    split = accumax.microbatch(fn, 1, 2, argnames="y", in_axes=(0, -1))
    assert inspect.signature(split) == inspect.signature(fn)
    assert_close([split(W, X, y=y), split(W, x=X, y=y, scale=1)], [fn(W, X, y=y), fn(W, X, y=y, scale=1)])
    args = W, normal(0, 64, 16, 6), jnp.ones((16, 64))
    assert is_split(*(jax.grad(lambda w, x, y, f=f: f(w, x, y=y)) for f in (fn, split)), *args)


def test_each_example_solves_its_own_tridiagonal_system():
    def spline(w, x):
        y, ones = jnp.tanh(x @ w), jnp.ones(x.shape[:2])
        return jnp.sin(lax.linalg.tridiagonal_solve(ones.at[:, 0].set(0), 4 * ones, ones.at[:, -1].set(0), y)).mean()

    split = accumax.microbatch(whole := jax.grad(spline), 1, 2)
    assert_close(jax.jit(split)(W, X), jax.jit(whole)(W, X))
    assert is_split(whole, split, W, normal(0, 64, 16, 6))


def test_a_linen_step_is_unchanged():
    loss_fn, params, batch = losses.batch_norm(12)

    def step(state, batch):
        (loss, statistics), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params, batch)
        return state.apply_gradients(grads=grads), loss, statistics

    split = jax.jit(accumax.microbatch(argnums=1, microbatch_size=5)(step))
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=TX)
    assert_close(split(state, batch), jax.jit(step)(state, batch))


@needs_nnx
@pytest.mark.parametrize("jit", [lambda fn: nnx.jit(fn), lambda fn: fn], ids=["jit", "eager"])
def test_an_nnx_step_moves_its_objects_on(jit):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.norm = nnx.Linear(6, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.dropout, self.tied = nnx.Dropout(0.5, rngs=rngs), self.first

        def __call__(self, x, rngs):
            x = self.dropout(self.norm(self.first(x))) + rngs.normal(x.shape[:2])[..., None]
            self.seen = nnx.Intermediate(x.mean(axis=1))
            return x @ self.tied.kernel[...].T

    def step(model, optimizer, rngs, metrics, x):
        loss, grads = nnx.value_and_grad(lambda model, rngs: jnp.std(model(x, rngs)))(model, rngs)
        optimizer.update(model, grads)
        metrics.update(values=loss)
        return loss

    def train(step):
        model, rngs, metrics = Model(nnx.Rngs(0)), nnx.Rngs(1), nnx.metrics.Average()
        objects = model, nnx.Optimizer(model, TX, wrt=nnx.Param), rngs, metrics
        found = [step(*objects, X) for _ in range(2)]
        assert model.tied is model.first
        return found, jax.tree.leaves(nnx.state(objects, nnx.Not(nnx.RngKey)))

    assert_close(train(jit(accumax.microbatch(step, 4, 4))), train(nnx.jit(step)))


def test_an_equinox_step_keeps_its_static_leaves():
    model = eqx.nn.Sequential([eqx.nn.MLP(6, 4, 8, 1, key=KEY), eqx.nn.Dropout(0.5)])

    def step(model, opt_state, x, key):
        loss_fn = lambda model: jax.vmap(lambda x, key: model(x, key=key))(x, jax.random.split(key, len(x))).std()
        updates, opt_state = TX.update(eqx.filter_grad(loss_fn)(model), opt_state)
        return eqx.apply_updates(model, updates), opt_state

    args = model, TX.init(eqx.filter(model, eqx.is_array)), X[:, 0], KEY
    assert eqx.tree_equal(eqx.filter_jit(accumax.microbatch(step, 2, 4))(*args), step(*args), rtol=1e-5, atol=1e-6)


def with_own_rule(w, x):
    return coupled(w, clipped_cotangent(x * w[0, 0]))


TRANSFORMS = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w**2, x**2)),
    "second derivative": lambda f: jax.grad(lambda w, x: jnp.sum(jax.grad(f)(w, x) ** 2)),
    "vmap of parameters": lambda f: lambda w, x: jax.vmap(jax.grad(f), (0, None))(jnp.stack([w, -2 * w]), x),
    "vmap of batches": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, x**2])),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(lambda w, x: lax.scan(lambda w, _: (w * f(w, x), None), w, length=2)[0].sum()),
    "itself": lambda f: accumax.microbatch(jax.grad(f), 1, 5),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_composes_with_transformations(name):
    fn = coupled if name == "jvp" else with_own_rule
    assert_close(jax.jit(TRANSFORMS[name](accumax.microbatch(fn, 1, 2)))(W, X), jax.jit(TRANSFORMS[name](fn))(W, X))


def test_a_gradient_taken_outside_keeps_no_activations():
    assert is_split(jax.grad(coupled), jax.grad(accumax.microbatch(coupled, 1, 1)), W, normal(0, 64, 16, 6))


def test_a_collective_under_vmap_sees_the_mapped_axis():
    fn = lambda x: lax.pmean(coupled(W, x), "i") + lax.axis_index("i")
    x = jnp.stack([X, X**2])
    assert_close(jax.vmap(accumax.microbatch(fn, 0, 4), axis_name="i")(x), jax.vmap(fn, axis_name="i")(x))


def test_fit_size_finds_its_size():
    build = lambda size: jax.jit(accumax.microbatch(jax.grad(coupled), 1, size))
    fit = accumax.fit_size(build, W, jax.ShapeDtypeStruct((256, 16, 6), jnp.float32), batch_size=256, budget="400kB")
    assert 1 < fit.size < 256


@pytest.mark.parametrize("outside", [False, True], ids=["gradient inside", "gradient outside"])
def test_an_effect_happens_once_in_order_and_sees_the_whole_batch(outside):
    seen = []

    def loss_fn(w, x):
        def layer(h, _):
            jax.debug.callback(seen.append, h.mean(axis=(1, 2)), ordered=True)
            return jnp.tanh(h @ w @ w.T), None

        loss = lax.scan(layer, x, length=2)[0].std()
        jax.debug.callback(seen.append, loss, ordered=True)
        jax.debug.callback(seen.append, w[0, 0], ordered=True)
        return loss

    def calls(fn):
        seen.clear()
        jax.block_until_ready(jax.jit(fn)(W, X))
        jax.effects_barrier()
        return list(seen)

    split = jax.grad(accumax.microbatch(loss_fn, 1, 2)) if outside else accumax.microbatch(jax.grad(loss_fn), 1, 2)
    assert_close(calls(split), calls(jax.grad(loss_fn)), rtol=1e-4)


def test_a_function_that_branches_on_a_value_runs_whole_outside_jit():
    fn = lambda x: x.sum() if x.sum() > 0 else -x.sum()
    assert accumax.microbatch(fn, 0, 2)(-jnp.arange(4.0)) == 6
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(accumax.microbatch(fn, 0, 2))(jnp.arange(4.0))


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.uint16, jnp.uint32, jnp.uint64])
def test_a_microbatch_draws_the_bits_that_the_batch_would(dtype):
    with jax.enable_x64(dtype == jnp.uint64):
        fn = lambda x: jax.random.bits(KEY, (40, 13, 50), dtype) + x[:, None]
        assert_same_bits(jax.jit(accumax.microbatch(fn, 0, 3))(jnp.zeros(13, dtype)), fn(jnp.zeros(13, dtype)))


def test_the_bits_of_an_array_of_more_than_four_billion_elements_follow_its_flat_index():
    shape = 5, 70_001, 70_000
    (draw,) = (
        x for x in equations(trace(lambda: jax.random.bits(KEY, shape)).program) if x.primitive.name == "random_bits"
    )
    found = draws.bits_of_part(draw, KEY, Cut(1), Microbatch(0, jnp.int32(61_356), 2, 1))
    index = np.ravel_multi_index(np.ix_(range(5), [61_356, 61_357], range(70_000)), shape)
    words = jnp.stack([(index >> 32).astype(np.uint32), index.astype(np.uint32)])
    assert_same_bits(found, jnp.bitwise_xor(*jax.extend.random.threefry_2x32(jax.random.key_data(KEY), words)))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_draw_the_same_masks_and_a_large_draw_gets_a_warning(impl):
    @jax.checkpoint
    def dropped(x):
        kept = jax.random.bernoulli(jax.random.key(0, impl=impl), 0.5, (len(x), 512))
        return jnp.square(x[:, None] * kept).sum(axis=1)

    def fn(x):
        kept, pullback = jax.vjp(dropped, x)
        return kept, pullback(jnp.ones_like(x))[0]

    split = jax.jit(accumax.microbatch(fn, 0, 1))
    assert_close(split(jnp.ones(64)), jax.jit(fn)(jnp.ones(64)))
    with pytest.warns(UserWarning, match=r"random_bits at .*test_microbatch.py.*threefry2x32"):
        split.lower(jnp.ones(2**16))


def test_terms_that_cancel_are_not_rounded_apart():
    def fn(x):
        total = (x[:, None] * jnp.ones(64, x.dtype)).sum()
        return lax.scan(lambda h, _: (h - 0.1 * h, None), total, length=100)[0], total.astype(jnp.int8)

    x = jnp.full(16, 1 / 1024, jnp.bfloat16)
    assert_close(jax.jit(accumax.microbatch(fn, 0, 1))(x), jax.jit(fn)(x), atol=0)


def test_a_sum_of_many_half_precision_terms_does_not_stall():
    grad = accumax.microbatch(jax.grad(lambda w, x: jnp.sin(x @ w).sum()), 1, 1)
    found = jax.jit(grad)(jnp.zeros((2, 2), jnp.bfloat16), jnp.ones((4096, 2), jnp.bfloat16))
    assert_same_bits(found, jnp.full((2, 2), 4096, jnp.bfloat16))


@pytest.mark.parametrize(
    "layer",
    [
        lambda h: lax.map(lambda row: jnp.sin(row @ W.T @ W), h),
        lambda h: jax.vmap(lambda row: jnp.linalg.solve(row @ row.T + jnp.eye(16), row))(h),
        lambda h: lax.platform_dependent(h, cpu=jnp.sin, default=jnp.cos),
        lambda h: jnp.abs(jnp.fft.fft(h)),
        lambda h: jax.image.resize(h, (len(h), 20, 64), "nearest"),
        lambda h: (
            h
            * jax.vmap(lambda x: lax.while_loop(lambda x: x.sum() < 900, jnp.exp, x))(lax.stop_gradient(h) ** 2).clip(
                0, 1
            )
        ),
    ],
    ids=["map", "solve", "platform", "fft", "resize", "mapped while"],
)
def test_less_common_layers_are_split_too(layer):
    whole, x = jax.grad(lambda w, x: jnp.square(layer(jnp.tanh(x @ w))).mean()), normal(0, 32, 16, 6)
    assert_close(jax.jit(accumax.microbatch(whole, 1, 1))(W, x), jax.jit(whole)(W, x), rtol=1e-3, atol=1e-5)
    assert is_split(whole, accumax.microbatch(whole, 1, 1), W, x)


def test_what_cannot_be_split_runs_whole_if_it_is_small_and_is_otherwise_refused_with_its_line():
    loss_fn, params, batch = losses.batch_norm(8, layers=8)
    whole = jax.grad(loss_fn, has_aux=True)
    assert_close(jax.jit(accumax.microbatch(whole, 1, 2))(params, batch), jax.jit(whole)(params, batch))
    large = jax.tree.map(lambda x: jax.ShapeDtypeStruct((4096, *x.shape[1:]), x.dtype), batch)
    with pytest.raises(ValueError, match=r"meet at .*losses.py:\d+, .*batch_grad\(exact=False\)"):
        jax.jit(accumax.microbatch(whole, 1, 2)).lower(params, large)


@pytest.mark.parametrize("form", ["scanned BatchNorm", "sorted experts"])
def test_a_refusal_names_the_line_at_which_the_examples_meet(form):
    def layer(h, w):
        if form == "scanned BatchNorm":
            return jnp.tanh((h - h.mean(axis=0)) @ w), inspect.currentframe().f_lineno
        return lax.ragged_dot(h[jnp.argsort(h[:, 0])], w[None], jnp.array([len(h)])), inspect.currentframe().f_lineno

    line = layer(jnp.ones((2, 2)), jnp.ones((2, 2)))[1]
    loss_fn = lambda w, x: lax.scan(layer, x @ w[0], w)[0].mean()
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8, 512, 512), (16384, 512)])
    with pytest.raises(ValueError, match=f"meet at {__file__}:{line},"):
        jax.jit(accumax.microbatch(jax.grad(loss_fn), 1, 64)).lower(*shapes)


def writes_to_a_ref(x):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] += x.sum()
    return ref[...]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: accumax.microbatch(coupled, 1), TypeError, "microbatch_size is missing"),
        (lambda: accumax.microbatch(coupled, 1, 0), ValueError, "microbatch_size=0"),
        (lambda: accumax.microbatch(coupled, 1, 2.5), ValueError, "microbatch_size=2.5"),
        (lambda: accumax.microbatch(coupled, "x", 2), TypeError, "argnums='x'"),
        (lambda: accumax.microbatch(coupled, (), 2), ValueError, "name no argument"),
        (lambda: accumax.microbatch(1, 32), TypeError, "microbatch_size is missing"),
        (lambda: accumax.microbatch(coupled, 1, 2, in_axes=(0, 1)), ValueError, r"in_axes=\(0, 1\) is for 2"),
        (lambda: accumax.microbatch(coupled, 1, 2, in_axes=None), TypeError, "in_axes=None"),
        (lambda: accumax.microbatch(coupled, 1, 2, max_array_bytes="big"), ValueError, "max_array_bytes='big'"),
        (lambda: accumax.microbatch(coupled, 2, 2)(W, X), ValueError, "argnums=2 is not among the 2"),
        (lambda: accumax.microbatch(coupled, (), 2, argnames="y")(W, X), ValueError, "argnames='y' is not among"),
        (lambda: accumax.microbatch(coupled, 1, 2, in_axes=3)(W, X), ValueError, "no axis in_axes=3"),
        (lambda: accumax.microbatch(coupled, 1, 2)(W, None), ValueError, "has no arrays"),
        (lambda: accumax.microbatch(coupled, 1, 2, remat="yes"), TypeError, "remat='yes'"),
        (lambda: accumax.microbatch(writes_to_a_ref, 0, 2)(X), ValueError, "jax.Ref"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.counts
def test_an_unchanged_optax_step_keeps_one_gradient_and_no_cast_of_the_weights():
    """On a CPU, Optax's clipping and AdamW take four more bytes a parameter by themselves."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    @accumax.microbatch(argnums=2, microbatch_size=1)
    def step(params, opt_state, batch):
        updates, opt_state = tx.update(jax.grad(transformer.mean_loss)(params, batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = transformer.shapes(vocabulary=128)
    args = params, jax.eval_shape(tx.init, params), transformer.batch_shapes(4, 2)
    assert peak(step, *args, donate=(0, 1)) / transformer.size(params) <= (17.5 if ON_A_GPU else 20.5)
