import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen
from flax.training import train_state

import accumax
import accumax.flax
from tests.helpers import ROOT, assert_close, needs_nnx, nnx

IDS = [jnp.array(ids) for ids in ([1, 1, 4], [0, 1, 2], [4, 4, 3], [2, 0, 0])]
KINDS = pytest.mark.parametrize("kind", ["dense", "packed", "sparse"])


def optimizer(kind):
    if kind == "sparse":
        return accumax.accumulate(accumax.sparse_rows(accumax.adagrad(0.1)), 2, max_rows={"embedding$": 6})
    return accumax.accumulate(accumax.adagrad(0.1), 2)


def reference(loss_fn, params, weights=(1, 1, 1, 1)):
    tx = optax.adagrad(0.1)
    state = tx.init(params)
    for i in (0, 2):
        each = jnp.repeat(jnp.array(weights[i : i + 2]), 3)
        mean = lambda p, ids, each: jnp.average(loss_fn(p, ids), weights=each)
        updates, state = tx.update(jax.grad(mean)(params, jnp.concatenate(IDS[i : i + 2]), each), state)
        params = optax.apply_updates(params, updates)
    return params


@KINDS
@pytest.mark.parametrize("state_class", [train_state.TrainState, accumax.flax.TrainState], ids=["stock", "ours"])
def test_train_state(kind, state_class):
    model = linen.Sequential([linen.Embed(5, 3), linen.Dense(1), jnp.square, jnp.ravel])
    params, read = model.init(jax.random.key(0), IDS[0]), accumax.Packed.unpack if kind == "packed" else dict
    weights = (1, 3, 2, 1) if state_class is accumax.flax.TrainState else None
    grad_fn = accumax.batch_grad(
        lambda p, ids: model.apply(read(p), ids), sparse="embedding" if kind == "sparse" else None
    )

    @jax.jit
    def step(state, ids, weight):
        extra = {"extra_args": {"weight": weight}} if weights else {}
        return state.apply_gradients(grads=grad_fn(state.params, ids)[0], **extra)

    start = accumax.pack(params) if kind == "packed" else params
    state = state_class.create(apply_fn=model.apply, params=start, tx=optimizer(kind))
    for ids, weight in zip(IDS, weights or [1] * 4, strict=True):
        state = step(state, ids, weight)
    assert (state.step, accumax.update_count(state)) == (4, 2)
    assert_close(read(state.params), reference(model.apply, params, weights or [1] * 4))


def test_train_state_replaces_fields_and_keeps_its_optimizer():
    class State(accumax.flax.TrainState):
        batch_stats: float

    state = State.create(apply_fn=None, params={"w": 0.0}, tx=optax.scale(2.0), batch_stats=0.0)
    new = state.apply_gradients(grads={"w": 1.0}, extra_args={"weight": 1}, batch_stats=5.0)
    assert (new.params, new.batch_stats, new.tx) == ({"w": 2}, 5, state.tx)


class PackedModel(nnx.Module if nnx else object):
    def __init__(self, model):
        self.graph, params = nnx.split(model)
        self.weights = nnx.data(jax.tree.map(nnx.Param, accumax.pack(nnx.as_pure(params))))

    def __call__(self, ids):
        return nnx.merge(self.graph, self.weights.unpack())(ids)


@KINDS
@needs_nnx
def test_nnx_optimizer(kind):
    model = nnx.Sequential(nnx.Embed(5, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 1, rngs=nnx.Rngs(1)))
    graph, params = nnx.split(model)
    loss = lambda graph: lambda p, ids: nnx.merge(graph, p)(ids).ravel() ** 2
    expected = nnx.as_pure(reference(loss(graph), params, (1, 3, 2, 1)))
    model = PackedModel(model) if kind == "packed" else model
    opt = nnx.Optimizer(model, optimizer(kind), wrt=nnx.Param)

    @nnx.jit
    def step(model, opt, ids, weight):
        graph, params = nnx.split(model)
        grads, info = accumax.batch_grad(loss(graph), sparse="embedding" if kind == "sparse" else None)(params, ids)
        opt.update(model, grads, weight=weight, value=info.loss)

    for ids, weight in zip(IDS, (1, 3, 2, 1), strict=True):
        step(model, opt, ids, weight)
    assert (accumax.has_updated(opt), accumax.update_count(opt), accumax.last_window(opt).weight) == (True, 2, 3)
    result = model.weights.unpack() if kind == "packed" else nnx.as_pure(nnx.state(model))
    assert_close(result, expected)


@needs_nnx
def test_plain_dicts_are_settings_for_an_nnx_model():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    kernel = model.kernel[...]
    opt = nnx.Optimizer(model, accumax.master_weights(accumax.adamw({"kernel": 0.0, "bias": 1.0})), wrt=nnx.Param)
    opt.update(model, optax.tree.ones_like(nnx.state(model)))
    assert_close((model.kernel[...], model.bias[...]), (kernel, -jnp.ones(2)), rtol=1e-4)


def test_importing_accumax_does_not_import_flax():
    code = (
        "import sys, optax; before = set(sys.modules); import accumax; "
        "print([name for name in set(sys.modules) - before if name.startswith('flax')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=120) == "[]\n"
