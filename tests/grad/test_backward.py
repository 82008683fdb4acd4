"""Whatever `jax.grad` takes, and whichever way a parameter travels. `test_random_programs.py` combines the ways."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
from accumax import accumulate, batch_grad, chunked, make_step
from tests.helpers import assert_close, dense, normal, through_a_step

SGD = optax.sgd(1.0)
W, X = normal(0, 4, 4) / 2, normal(1, 4, 4)


def product(a, b, x):
    return jnp.tanh(x @ a) @ b.T


@jax.custom_jvp
def first_rows(w):
    return w[:2]


first_rows.defjvp(lambda primals, tangents: (primals[0][:2], tangents[0][:2]))


@jax.custom_vjp
def narrow_cotangent(w):
    return w


narrow_cotangent.defvjp(lambda w: (w, None), lambda _, g: (g.astype(jnp.bfloat16),))


def rule_that_closes_over_an_activation(w, x):
    signs = jnp.sign(x)
    signed = jax.custom_vjp(lambda y: y)
    signed.defvjp(lambda y: (y, None), lambda _, g: (g * signs,))
    return signed(lax.scan(lambda y, row: (jnp.sin(y + row), None), x, w)[0])


def solved(w, x):
    matrix = w @ w.T + jnp.eye(4)
    return x @ jax.scipy.sparse.linalg.cg(lambda v: matrix @ v, w[0], tol=1e-7)[0]


def root(w, x):
    return x * lax.custom_root(lambda y: y - w[1], w[0], lambda *_: w[1], lambda g, y: y / g(jnp.ones(4)))


def swapped_carries(w, x):
    def body(carry, _):
        return (carry[1], carry[0] + carry[1]), x @ carry[0]

    last, each = lax.scan(body, (w, w), length=3)
    return each.sum(axis=0) @ last[0]


def with_a_ref(w, x):
    total = jax.new_ref(jnp.zeros_like(x))
    lax.fori_loop(0, 4, lambda i, _: jax.ref.addupdate(total, ..., x * w[i]), None)
    return total[...]


ROUTES = {
    "twice into a jit": lambda w, x: jax.jit(product)(w, w, x),
    "a tied table in a jit": lambda w, x: jax.jit(lambda a, b: a[(x[:, 0] > 0).astype(int)] @ b.T)(w, w),
    "kron": lambda w, x: x @ jnp.kron(w, w)[:4],
    "into a cond and closed over": lambda w, x: lax.cond(w[0, 0] < 9, lambda v: product(v, w, x), lambda _: x, w),
    "scanned and closed over": lambda w, x: x @ lax.map(lambda row: w @ row, w),
    "a scan of a parameter and an activation": lambda w, x: chunked(lambda v, y: y @ v, 1)(w, jnp.tanh(x @ w.T)),
    "carried": swapped_carries,
    "a scan of no trips": lambda w, x: lax.scan(lambda y, row: (y * row @ w, None), x @ w, w[:0])[0],
    "a filled id": lambda w, x: x + jnp.take(w, jnp.array([0, -6]), axis=0, fill_value=0).sum(axis=0),
    "a clamped start": lambda w, x: (
        x * lax.dynamic_slice_in_dim(w, -jnp.int32(w[0, 0] < 9), 1, allow_negative_indices=False)
    ),
    "a constant clamped start": lambda w, x: x * lax.dynamic_slice_in_dim(w, 9, 2).sum(axis=0),
    "some columns": lambda w, x: x[:, :2] @ w[jnp.array([3, 3]), 1:],
    "a slice in a custom_jvp": lambda w, x: x @ first_rows(w).T,
    "a rule that closes over an activation": rule_that_closes_over_an_activation,
    "cg": solved,
    "custom_root": root,
    "a barrier": lambda w, x: x @ lax.optimization_barrier(w),
    "a ref of the user's": with_a_ref,
    "complex": lambda w, x: lax.scan(lambda y, row: (y * row * 1j, None), x + 0j, w.astype(jnp.complex64))[0].real,
}


def assert_same_gradient(fn, w=W, x=X, rtol=1e-4, **options):
    loss = lambda w, x: jnp.sin(fn(w, x)).reshape(len(x), -1).sum(axis=1)
    grad_fn = batch_grad(loss, microbatch_size=2, **options)
    found = jax.jit(lambda w, x: [dense(grad_fn(w, x)[0]), through_a_step(grad_fn)(w, x)[0]])(w, x)
    assert_close(found, [jax.jit(jax.grad(lambda w, x: loss(w, x).mean()))(w, x)] * 2, rtol=rtol, atol=rtol / 10)


@pytest.mark.parametrize("name", ROUTES)
def test_every_route_gives_the_gradient_of_jax(name):
    assert_same_gradient(ROUTES[name])


def test_a_cotangent_may_be_narrower_than_its_parameter():
    assert_same_gradient(lambda w, x: x @ narrow_cotangent(w), rtol=5e-2)


def test_a_loss_may_branch_on_a_value_outside_jit():
    loss = lambda w, x: w * x if w > 0 else x
    assert batch_grad(loss)(1.0, jnp.arange(4.0))[0] == through_a_step(batch_grad(loss))(1.0, jnp.arange(4.0))[0] == 1.5


def layers(w, x):
    return lax.scan(jax.checkpoint(lambda y, row: (jnp.tanh(y @ w + row), None)), x + w[jnp.zeros(len(x), int)], w)[
        0
    ].sum(axis=1)


@pytest.mark.parametrize(
    "outer",
    [
        lambda fn: jax.vmap(fn)(jnp.stack([W, -W])),
        lambda fn: jax.grad(lambda w: jnp.square(fn(w)).sum())(W),
        lambda fn: jax.jvp(fn, (W,), (X,)),
    ],
    ids=["vmap", "grad", "jvp"],
)
def test_a_step_can_be_mapped_and_differentiated(outer):
    weights, grad_fn = jnp.array([1.0, 2, 0, 0]), batch_grad(layers, microbatch_size=2)
    expected = jax.jit(lambda: outer(jax.grad(lambda w: jnp.average(layers(w, X), weights=weights))))()
    assert_close(
        jax.jit(lambda: outer(lambda w: through_a_step(grad_fn)(w, X, weights=weights)[0]))(), expected, 1e-3, 1e-5
    )


@contextlib.contextmanager
def flag(name):
    if name not in jax.config.values:
        pytest.skip(f"this jax has no {name}")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


@pytest.mark.parametrize("name", ["jax_remat3", "jax_custom_vjp3", None])
def test_float16_is_seen_inside_a_checkpoint_or_a_rule(name):
    with flag(name) if name else contextlib.nullcontext():
        layer = lambda w, x: (w.astype(jnp.float16) * x.astype(jnp.float16) * jnp.float16(0.001)).astype(float)
        own = jax.custom_vjp(layer)
        own.defvjp(lambda *args: jax.vjp(layer, *args), lambda pullback, g: pullback(g))
        grad_fn = batch_grad(own if name == "jax_custom_vjp3" else jax.checkpoint(layer), microbatch_size=8)
        assert_close(jax.jit(through_a_step(grad_fn))(jnp.zeros(()), jnp.ones(65_536))[0], 0.001, rtol=2e-3)


def test_a_lookup_in_the_new_scan():
    loss, ids = lambda t, ids: lax.map(lambda i: jnp.sin(t[i]).sum(), ids), jnp.array([0, 3, 3, 1])
    expected = jax.grad(lambda t: loss(t, ids).mean())(W)
    with flag("jax_scan3"):
        assert_close(dense(jax.jit(batch_grad(loss, sparse=True, microbatch_size=2))(W, ids)[0]), expected)


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}])
def test_a_float64_sum_adds_float32_gradients_in_float64(options):
    with jax.enable_x64():
        tx, w = accumulate(SGD, 1, accumulator_dtype=jnp.float64, **options), jnp.float32(0)
        step = jax.jit(make_step(batch_grad(jnp.multiply, microbatch_size=1), tx))
        assert step(w, tx.init(w), jnp.float32([1e8, 3, -1e8]))[0] == pytest.approx(-1)


def test_with_the_select_gate_a_step_has_no_branch_and_no_loop_of_unknown_length():
    tx, masked = accumulate(accumax.adamw(0.1), 2, gate="select"), lambda w, x: layers(w, x).mean(where=x[:, 0] > 0)
    for grad_fn, keywords in [
        (batch_grad(layers, microbatch_size=2), {"weights": jnp.ones(4)}),
        (batch_grad(masked, microbatch_size=2, mean_over=lambda x: (x[:, 0] > 0).sum()), {}),
    ]:
        text = str(jax.make_jaxpr(make_step(grad_fn, tx))(W, tx.init(W), X, **keywords))
        assert ("scan[" in text, "while[" in text, "cond[" in text) == (True, False, False)


def mesh_of(kind, devices=4):
    return jax.set_mesh(jax.make_mesh((devices,), ("data",), (kind,), devices=jax.devices()[:devices]))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_shard_map_inside_the_loss(check_vma):
    with mesh_of(AxisType.Auto, 2):
        mapped = jax.shard_map(layers, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=check_vma)
        assert_same_gradient(mapped, np.asarray(W), np.asarray(X))


@pytest.mark.parametrize("spec", [P(), P("data"), P(None, "data")])
def test_a_lookup_with_out_sharding(spec):
    table, ids = np.asarray(normal(0, 8, 4)), np.arange(8) % 5
    with mesh_of(AxisType.Explicit):
        loss = lambda t, i: jnp.sin(t.at[i].get(out_sharding=P("data"))).sum(axis=1)
        args = jax.device_put(table, spec), jax.device_put(ids, P("data"))
        found = jax.device_get(jax.jit(through_a_step(batch_grad(loss, microbatch_size=4)))(*args)[0])
    assert_close(found, jax.grad(lambda t: jnp.sin(t[ids]).sum(axis=1).mean())(table))


def with_metrics(w, x):
    return jnp.square(x @ w), {"mean": x.mean(), "sum": x.sum(), "max": x.max()}


@pytest.mark.parametrize("axis_name", [None, "data"])
@pytest.mark.parametrize("select", [None, accumax.hardest(8)], ids=["weights", "select"])
def test_metrics_under_explicit_axes_are_those_of_one_device(select, axis_name):
    reductions, x, w = {"mean": "mean", "sum": "sum", "max": "max"}, np.asarray(normal(0, 16, 4)), np.asarray(W[0])
    weights = np.float32(np.arange(16) % 3)

    def window(axis_name, w, x, weights):
        options = {"microbatch_size": 2 if axis_name else 8, "select": select, "axis_name": axis_name}
        grad_fn = batch_grad(with_metrics, has_aux=True, aux_reduction=reductions, **options)
        tx = accumulate(SGD, 1, metrics=reductions, axis_name=axis_name)
        w, state, _ = jax.jit(make_step(grad_fn, tx))(w, tx.init(w), x, weights=weights)
        return jax.device_get((w, accumax.last_window(state).metrics))

    expected = window(None, w, x, weights)
    with mesh_of(AxisType.Explicit):
        assert_close(
            window(axis_name, jax.device_put(w, P()), *jax.device_put((x, weights), P("data"))), expected, atol=1e-5
        )


@pytest.mark.parametrize(
    "make",
    [functools.partial(batch_grad, microbatch_size=1), functools.partial(chunked, size=1)],
    ids=["batch_grad", "chunked"],
)
def test_a_key_that_is_split_in_the_state_gives_every_device_other_numbers(make):
    def noisy(w, x, state):
        key, state = jax.random.split(state)
        return w * x * jax.random.uniform(key, x.shape), state

    with mesh_of(AxisType.Auto, 2):
        result = jax.jit(make(noisy, has_state=True, axis_name="data"))(1.0, jnp.ones(8), state=jax.random.key(0))
    assert len(set((result[1].losses if make.func is batch_grad else result[0]).tolist())) == 8
