"""Whole NNX and Equinox models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import accumulate, batch_grad
from accumax.flax import module_grad, module_step
from tests.helpers import ADAMW, assert_close, crossed, needs_nnx, nnx, normal, peak

X = normal(0, 8, 3)


def nnx_model(rate=0.5):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 64, rngs=rngs), nnx.Dropout(rate, rngs=nnx.Rngs(1)))


def masks(model, x):
    outputs = model(x)
    return jnp.square(outputs).mean(axis=1), outputs == 0


@needs_nnx
def test_a_module_as_params_gets_a_warning():
    with pytest.raises(TypeError, match=r"accumax\.flax\.module_grad"):
        batch_grad(lambda model, x: x.sum(axis=1))(nnx_model(), X)


@needs_nnx
def test_every_microbatch_and_every_call_of_module_grad_has_a_mask_of_its_own():
    model, grad_fn = nnx_model(), nnx.jit(module_grad(masks, has_aux=True, microbatch_size=1))
    assert len(np.unique(np.concatenate([grad_fn(model, X)[1].aux for _ in range(2)]), axis=0)) == 16


@needs_nnx
def test_every_scored_microbatch_has_a_mask_of_its_own():
    def select(losses, **_):
        distinct = 1 + jnp.sum(jnp.diff(jnp.sort(losses)) > 0)
        return accumax.Selection(jnp.arange(1), jnp.ones(1, bool), distinct, 0)

    grad_fn = module_grad(masks, has_aux=True, select=select, scoring_size=1)
    assert grad_fn(nnx_model(), jnp.ones((8, 3)))[1].selection.num_eligible == 8


@needs_nnx
def test_module_grad_differentiates_what_wrt_names():
    wrt, loss = nnx.All(nnx.Param, nnx.PathContains("bias")), lambda model, x: jnp.square(model(x)).mean()
    grad_fn, model = module_grad(loss, wrt=wrt, mean_over="examples", microbatch_size=3), nnx_model(0.0)
    assert_close(grad_fn(model, X)[0], nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model, X))
    accumax.check_exact(grad_fn, model, X)


@needs_nnx
def test_check_exact_leaves_a_module_as_it_was():
    model = nnx_model()
    accumax.check_exact(module_grad(masks, has_aux=True, microbatch_size=2), model, X)
    with pytest.raises(ValueError, match="dropout"):
        accumax.check_exact(module_grad(masks, has_aux=True, microbatch_size=2, exact=False), model, X)
    assert model.layers[1].rngs.count[...] == 0


@needs_nnx
def test_module_grad_takes_no_state():
    with pytest.raises(TypeError, match="takes no has_state="):
        module_grad(masks, has_state=True)
    with pytest.raises(TypeError, match="takes no state="):
        module_grad(masks, has_aux=True)(nnx_model(), X, state=0)


def equinox_model():
    mlp = eqx.nn.MLP(3, 2, 8, 1, key=jax.random.key(0))
    return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25, inference=True), eqx.nn.Lambda(jnp.tanh)])


def equinox_loss(model, x):
    return jnp.square(jax.vmap(model)(x) - 1).sum(axis=1)


DECAY = {"learning_rate": 0.1, "weight_decay": 1.0}
OPTIMIZERS = {
    "adamw": accumax.adamw(**DECAY),
    "accumulate": accumulate(optax.chain(accumax.clip_by_global_norm(1e3), optax.adamw(**DECAY)), 1),
    "MultiSteps": accumax.MultiSteps(accumax.adamw(**DECAY), 1),
    "master_weights": accumax.master_weights(optax.adamw(**DECAY)),
    "stochastic_rounding": accumax.stochastic_rounding(optax.adamw(**DECAY)),
    "sparse_rows": accumax.sparse_rows(accumax.adamw(**DECAY)),
}


@crossed(name=OPTIMIZERS, in_one_step=[True, False], way=["apply_gradients", "update"])
def test_a_whole_equinox_model_needs_no_filter_and_its_dropout_rate_stays(name, in_one_step, way):
    model, tx, grad_fn = equinox_model(), OPTIMIZERS[name], batch_grad(equinox_loss, microbatch_size=3)

    @eqx.filter_jit
    def step(model, state, x):
        if in_one_step:
            return accumax.make_step(grad_fn, tx)(model, state, x)[0]
        if way == "apply_gradients":
            return accumax.apply_gradients(tx, grad_fn(model, x)[0], state, model)[0]
        return eqx.apply_updates(model, tx.update(grad_fn(model, x)[0], state, model)[0])

    found, arrays, stock = step(model, tx.init(model), X), eqx.filter(model, eqx.is_array), optax.adamw(**DECAY)
    grads = eqx.filter_grad(lambda model: equinox_loss(model, X).mean())(model)
    expected = optax.apply_updates(arrays, stock.update(grads, stock.init(arrays), arrays)[0])
    assert_close(eqx.filter(found, eqx.is_array), expected, rtol=1e-4)
    assert (found[1].p, found[2].fn) == (0.25, jnp.tanh)


def test_a_whole_equinox_model_in_the_other_functions():
    model, mean = equinox_model(), lambda fn: lambda model: fn(model, X).mean()
    expected = eqx.filter_grad(mean(equinox_loss))(model)
    assert_close(eqx.filter_grad(mean(accumax.chunked(equinox_loss, 3)))(model), expected)
    packed = batch_grad(lambda packed, x: equinox_loss(packed.unpack(), x))(accumax.pack(model), X)[0]
    assert_close(eqx.filter(packed.unpack(), eqx.is_array), expected)
    assert_close(accumax.global_norm(model), optax.tree.norm(eqx.filter(model, eqx.is_array)))
    accumax.check_exact(batch_grad(equinox_loss, microbatch_size=3), model, X)


def test_equinox_batch_statistics_move_from_microbatch_to_microbatch():
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")

    def loss(model, x, state):
        outputs, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)
        return jnp.sin(outputs).sum(axis=1), state

    run = lambda exact: eqx.filter_jit(batch_grad(loss, has_state=True, microbatch_size=4, exact=exact))(
        model, X, state=state
    )[1]
    assert_close(jax.tree.leaves(run(True).state), jax.tree.leaves(loss(model, X, jax.tree.map(lambda x: x, state))[1]))
    info = run(False)
    assert_close(jax.tree.leaves(info.state), jax.tree.leaves(loss(model, X[4:], loss(model, X[:4], state)[1])[1]))


@needs_nnx
def test_rngs_and_other_modules_among_the_arguments_are_state():
    def loss(model, x, rngs, others):
        outputs = nnx.Dropout(0.5)(model(others["norm"](x)), rngs=rngs)
        return jnp.square(outputs).mean(axis=1) * others["gain"], outputs == 0

    model, rngs, norm = (
        nnx.Linear(3, 64, rngs=nnx.Rngs(0)),
        nnx.Rngs(1),
        nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(2)),
    )
    grad_fn = nnx.jit(module_grad(loss, has_aux=True, microbatch_size=4, exact=False))
    (grads, first), (_, second) = (grad_fn(model, X, rngs, {"norm": norm, "gain": 2.0}) for _ in range(2))
    assert len(np.unique(np.concatenate([first.aux, second.aux]), axis=0)) == 16
    assert (rngs.default.count[...], set(grads)) == (4, {"kernel", "bias"})
    assert_close(norm.mean[...], (X[:4].mean(axis=0) * 5 + X[4:].mean(axis=0) * 10) / 16)


def writer(sows=False):
    class Writer(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(jnp.array([3.0, 0, 4])), nnx.Param(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            self.w[...] /= jax.lax.stop_gradient(jnp.linalg.norm(self.w[...]))
            if sows:
                self.seen = nnx.Intermediate(x.sum(axis=0))
            return jnp.sin(x @ self.w[...]).mean()

    return Writer()


@needs_nnx
@pytest.mark.parametrize("exact", [True, False])
def test_writes_to_parameters_are_kept(exact):
    ours, theirs, wrt, loss = writer(exact), writer(exact), nnx.PathContains("w"), lambda model, x: model(x)
    grads, _ = nnx.jit(module_grad(loss, wrt=wrt, mean_over="examples", microbatch_size=2, exact=exact))(ours, X)
    assert_close(grads, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(theirs, X))
    theirs.calls[...] *= 1 if exact else 4
    assert_close(nnx.state(ours), nnx.state(theirs))


@needs_nnx
def test_a_variable_that_separate_calls_create_is_refused():
    grad_fn = module_grad(lambda model, x: model(x), mean_over="examples", microbatch_size=2, exact=False)
    with pytest.raises(ValueError, match=r"makes or reshapes module\['seen'\].*Return it in the aux"):
        grad_fn(writer(sows=True), X)


def stacked(layers, width):
    """Scanned layers under `nnx.remat`, whose transforms hand every parameter back."""

    class Stacked(nnx.Module):
        def __init__(self):
            self.embedding = nnx.Embed(64, width, rngs=nnx.Rngs(0))
            make = nnx.vmap(lambda key: nnx.Linear(width, width, rngs=nnx.Rngs(key)))
            self.layers, self.dropout = (
                make(jax.random.split(jax.random.key(0), layers)),
                nnx.Dropout(0.1, rngs=nnx.Rngs(1)),
            )

        def __call__(self, ids):
            layer = nnx.remat(lambda x, linear: x + jnp.tanh(linear(x)))
            x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(self.embedding(ids), self.layers)
            losses = jnp.square(self.dropout(x)).mean(axis=1)
            return losses, {"worst": losses.max()}

    return Stacked()


@needs_nnx
def test_module_step_equals_the_gradient_and_then_the_stock_update():
    inner = accumax.sparse_rows(accumax.adamw(0.1, state_bits=8))
    tx = accumulate(inner, 3, metrics={"worst": "max"}, max_rows={"embedding": 24})
    grad_fn = module_grad(
        lambda model, ids: model(ids), has_aux=True, aux_reduction="max", microbatch_size=4, sparse="embedding"
    )

    def by_two_calls(model, optimizer, ids, flush, weights):
        grads, info = grad_fn(model, ids, weights=weights)
        optimizer.update(model, grads, weight=info.weight, value=info.loss, flush=flush, metrics=info.aux)

    def trained(step):
        optimizer = nnx.Optimizer(model := stacked(2, 64), tx, wrt=nnx.Param)
        for i in range(4):
            step(model, optimizer, jnp.arange(8) * i, flush=i == 3, weights=jnp.arange(8.0) + i)
        counts = optimizer.step[...], accumax.update_count(optimizer), model.dropout.rngs.count[...]
        return nnx.state(model, nnx.Param), accumax.last_window(optimizer), counts

    found = trained(nnx.jit(module_step(grad_fn), donate_argnums=(0, 1)))
    assert_close(found, trained(nnx.jit(by_two_calls)), rtol=1e-2, atol=1e-2)
    assert found[2] == (4, 2, 4)


@needs_nnx
def test_module_step_updates_what_the_loss_wrote():
    loss, wrt, results = lambda model, x: model(x), nnx.PathContains("w"), []
    for ours in (True, False):
        optimizer = nnx.Optimizer(model := writer(), optax.sgd(0.1), wrt=wrt)
        if ours:
            nnx.jit(module_step(module_grad(loss, mean_over="examples", microbatch_size=4)))(model, optimizer, X)
        else:
            optimizer.update(model, nnx.grad(loss)(model, X))
        results.append(model.w[...])
    assert_close(*results)


@needs_nnx
@pytest.mark.counts
def test_module_step_keeps_one_gradient():
    def create():
        model = stacked(64, 1024)
        return model, nnx.Optimizer(model, accumulate(ADAMW, 4), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(create))
    step = module_step(module_grad(lambda model, ids: model(ids)[0], microbatch_size=1))

    def pure(state, ids):
        step(*(objects := nnx.merge(graph, state)), ids)
        return nnx.state(objects)

    assert peak(pure, state, jnp.arange(4), donate=(0,)) < 17 * 64 * 1024**2


@needs_nnx
def test_the_two_steps_name_each_other():
    loss, model = lambda model, x: model(x).sum(axis=1), nnx_model()
    with pytest.raises(TypeError, match=r"accumax\.flax\.module_step"):
        accumax.make_step(module_grad(loss), optax.sgd(1.0))
    with pytest.raises(TypeError, match=r"module_grad returned.*make_step"):
        module_step(batch_grad(loss))
    with pytest.raises(TypeError, match=r"Pass nnx\.Optimizer"):
        module_step(module_grad(loss))(model, optax.sgd(1.0), X)
    with pytest.raises(ValueError, match=r"\['kernel'\].*the same wrt="):
        module_step(module_grad(loss, wrt=nnx.PathContains("bias")))(
            model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), X
        )
