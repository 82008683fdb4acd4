import functools
import gc
import itertools
import logging
import re
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
from accumax._fit import available
from benchmarks.harness import peak_bytes
from tests.helpers import assert_close, assert_same_bits, compiles_of, needs_nnx, nnx, normal, on_a_cpu

pytestmark = on_a_cpu
SMALL = 2**20  # The plain step below needs about eight times as much.


def loss_fn(w, batch):
    hidden = jnp.tanh(jnp.tanh(batch["x"] @ w["in"]) @ w["out"])
    return (jnp.square(hidden - batch["y"]).sum(axis=1) * batch["mask"]).sum() / batch["mask"].sum()


def step(w, batch):
    loss, grads = jax.value_and_grad(loss_fn)(w, batch)
    return jax.tree.map(lambda w, g: w - 0.1 * g, w, grads), loss


def arguments(examples=2048):
    w = {"in": normal(0, 4, 512) / 2, "out": normal(1, 512, 4) / 20}
    return w, {"x": normal(2, examples, 4), "y": normal(3, examples, 4), "mask": normal(4, examples) > 0}


def assert_fits(fitted, plain, *args, **kwargs):
    fit = fitted.plan(*args, **kwargs)
    assert peak_bytes(fitted.lower(*args, **kwargs).compile()) == fit.peak_bytes <= fit.budget
    assert_close(fitted(*args, **kwargs), jax.jit(plain)(*args, **kwargs), rtol=1e-4, atol=1e-5)
    return fit


def test_a_step_that_fits_is_the_plain_program_compiled_once():
    args, fitted = arguments(), accumax.jit(step)
    with compiles_of("step") as compiles:
        found = fitted(fitted(*args)[0], args[1])
    assert len(compiles) == 1
    assert_same_bits(found, jax.jit(step)(jax.jit(step)(*args)[0], args[1]))
    assert fitted.lower(*args).as_text() == jax.jit(step).lower(*args).as_text()
    assert list(fitted.plan(*args).tried) == ["plain"]


def test_a_step_is_traced_once_and_keeps_the_executable_that_fitted(caplog):
    traces = []

    @accumax.jit(memory="1MiB", donate_argnums=0)
    def counted(w, batch):
        traces.append(None)
        return step(w, batch)

    (w, batch), expected = arguments(), jax.jit(step)(*arguments())
    with compiles_of("counted") as compiles, caplog.at_level(logging.INFO, "accumax"):
        fit = counted.plan(*jax.eval_shape(arguments))
        assert not w["in"].is_deleted()
        assert_close(found := counted(w, batch), expected, rtol=1e-4)
        counted(found[0], jax.device_get(batch))
    assert w["in"].is_deleted()
    assert len(traces) == 1
    assert len(compiles) == len(fit.tried) <= 3
    assert [x.message for x in caplog.records if x.name == "accumax"] == [str(fit).partition("\n")[0]]


def test_the_plan_is_a_line_that_can_be_pasted():
    args = arguments()
    fit = accumax.jit(step, memory=SMALL).plan(*args)
    pasted = eval(re.search(r"accumax\.microbatch\(.*\)", str(fit))[0])
    assert peak_bytes(jax.jit(pasted).lower(*args).compile()) == fit.peak_bytes
    assert (fit.remat, fit.max_array_bytes, fit.multiplications) == (False, None, 1)
    assert f"1 pass over {2048 // fit.size} microbatches" in str(fit)


def test_a_larger_budget_gives_larger_microbatches():
    sizes = [accumax.jit(step, memory=x).plan(*arguments()).size for x in (SMALL // 4, SMALL, 4 * SMALL)]
    assert sizes[0] < sizes[1] < sizes[2]


def test_the_plan_names_where_the_examples_meet_and_what_stays_whole():
    def contrastive(w, x):
        z = jnp.tanh(x @ w["in"]) @ w["out"]
        return jnp.sort(z @ z.T, axis=None)[-9:].mean()

    w = {"in": normal(0, 4, 8192) / 2, "out": normal(1, 8192, 4) / 90}
    fit = assert_fits(accumax.jit(jax.grad(contrastive), memory="6MiB"), jax.grad(contrastive), w, normal(2, 256, 4))
    assert "2 passes" in str(fit)
    assert re.search(r"The examples meet in the \w+ at .*test_jit.py", str(fit))
    assert re.search(r"f32\[(256,256|65536)\] stays whole, 256 KiB, for the \w+ at", str(fit))
    assert 1.1 < fit.multiplications < 1.6


def test_the_batch_is_found_along_a_later_axis_and_among_keywords():
    def gradient(w, *, steps):
        def loss(w):
            return jax.lax.scan(lambda h, x: (jnp.tanh(h + x @ w), None), jnp.zeros((512, 256)), steps)[0].mean()

        return jax.grad(loss)(w)

    fit = assert_fits(accumax.jit(gradient, memory=SMALL), gradient, normal(0, 4, 256), steps=normal(1, 8, 512, 4))
    assert re.search(r"argnames='steps', microbatch_size=\d+, in_axes=1", str(fit))


def test_a_step_with_no_batch_gets_the_other_remedies():
    def energy(scale):
        points = scale * jnp.sin(jnp.arange(4096.0)).reshape(1024, 4)
        return jax.nn.logsumexp(points @ points.T, axis=1).mean()

    fit = assert_fits(accumax.jit(jax.grad(energy), memory=SMALL), jax.grad(energy), 0.5)
    assert fit.size is None
    assert fit.max_array_bytes


def test_many_layers_of_batch_norm_get_remat():
    def loss(weights, x):
        for w in weights:
            x = jax.nn.gelu(jax.nn.standardize(x @ w, axis=0))
        return x[:, 0].std()

    args = [normal(i, 32, 32) for i in range(32)], normal(99, 32768, 32)
    plain = peak_bytes(jax.jit(jax.grad(loss)).lower(*args).compile())
    fit = accumax.jit(jax.grad(loss), memory=plain * 2 // 3).plan(*args)
    assert (fit.size, fit.remat) == (None, True)
    assert "The batch runs whole. The examples of the batch meet at" in str(fit)


def test_a_refusal_says_what_is_needed_and_consumes_nothing():
    tx, (w, batch) = optax.adam(0.1), arguments(8)

    def adam_step(w, state, batch):
        updates, state = tx.update(jax.grad(loss_fn)(w, batch), state)
        return optax.apply_updates(w, updates), state

    state = tx.init(w)
    with pytest.raises(ValueError, match=r"(?s)memory=9.766 KiB.*least.* is \d+.*state: 32.*Donate.*offload.*more dev"):
        accumax.jit(adam_step, memory=10_000, donate_argnums=0)(w, state, batch)
    assert not w["in"].is_deleted()


@pytest.mark.parametrize("memory", ["lots", "4 GiBs", 0, -1, float("nan"), True, [1]])
def test_a_bad_budget_is_refused(memory):
    with pytest.raises(ValueError, match=r"memory=.* is not an amount of memory"):
        accumax.jit(memory=memory)


def test_the_default_budget_is_what_the_device_can_still_give(monkeypatch):
    class Device:
        platform, process_index = "gpu", 0
        memory_stats = staticmethod(lambda: {"bytes_limit": 1000, "bytes_in_use": 700})

    assert available.available_bytes([Device], held=200) == 500
    assert 0 < accumax.jit(step).plan(*arguments(8)).budget < 2**50
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert available.available_bytes([Device], held=200) == 1000


def test_static_arguments_get_plans_of_their_own():
    def gradient(w, copies, batch, *, name):
        wide = {"in": jnp.tile(w["in"], copies), "out": jnp.tile(w["out"], (copies, 1))}
        return jax.grad(loss_fn)(wide, batch)[name].sum(axis=0)[:4]

    fitted, (w, batch) = accumax.jit(gradient, memory=SMALL, static_argnames=("copies", "name")), arguments(128)
    for copies in (1, 8, 1):
        assert_close(fitted(w, copies, batch, name="in"), gradient(w, copies, batch, name="in"), rtol=1e-3, atol=1e-5)
    assert fitted.plan(w, 1, batch, name="in").size is None
    assert fitted.plan(w, 8, batch, name="in").size < 128


def test_a_python_number_is_traced_and_another_shape_is_planned_anew():
    traces = []
    fitted = accumax.jit(lambda rate, w, batch: traces.append(rate) or rate * step(w, batch)[1], memory=SMALL)
    for rate, examples in [(1.0, 2048), (2.0, 2048), (2.0, 2039), (3.0, 2048)]:
        assert_close(fitted(rate, *arguments(examples)), rate * loss_fn(*arguments(examples)), rtol=1e-4)
    assert len(traces) == 2


def test_a_method():
    class Trainer:
        rate = 3

        @accumax.jit(memory=SMALL, static_argnums=0)
        def gradient(self, w, batch):
            return self.rate * jax.grad(loss_fn)(w, batch)["out"]

    assert_fits(Trainer().gradient, lambda *x: 3 * jax.grad(loss_fn)(*x)["out"], *arguments())
    accumax.check_exact(Trainer().gradient, *arguments(8))


@pytest.mark.parametrize(
    "outer",
    [
        jax.jit,
        jax.grad,
        lambda fn: jax.jit(jax.grad(fn)),
        lambda fn: lambda w, batch: jax.vmap(lambda scale: fn(jax.tree.map(scale.__mul__, w), batch))(jnp.arange(2.0)),
    ],
    ids=["jit", "grad", "jit of grad", "vmap"],
)
def test_an_outer_transformation_gives_the_same_numbers(outer):
    after_a_step = lambda w, batch: loss_fn(step(w, batch)[0], batch)
    fitted = accumax.jit(after_a_step, memory=SMALL // 2)
    fitted(*arguments())
    assert_close(outer(fitted)(*arguments()), outer(after_a_step)(*arguments()), rtol=1e-3, atol=1e-5)


def test_under_an_outer_jit_it_still_saves_memory():
    assert peak_bytes(jax.jit(accumax.jit(step, memory=SMALL)).lower(*arguments()).compile()) < 2 * SMALL


def test_a_function_with_a_ref_runs_as_it_is():
    total = jax.new_ref(0.0)
    accumax.jit(lambda total, x: jax.ref.addupdate(total, (), x.sum()))(total, jnp.arange(4.0))
    assert total[...] == 6


def test_a_linen_step_with_dropout():
    model = linen.Sequential([linen.Dense(512), linen.Dropout(0.5, deterministic=False), linen.tanh, linen.Dense(1)])
    x, key = normal(0, 2048, 4), jax.random.key(0)
    state = TrainState.create(apply_fn=model.apply, params=model.init(key, x), tx=optax.sgd(0.1, momentum=0.9))

    def train(state, x, key):
        grads = jax.grad(lambda p: jnp.square(state.apply_fn(p, x, rngs={"dropout": key})).mean())(state.params)
        return state.apply_gradients(grads=grads)

    assert assert_fits(accumax.jit(train, memory=SMALL), train, state, x, key).size


def test_an_equinox_model_goes_in_and_comes_out():
    def train(model, x, label):
        grads = eqx.filter_grad(lambda m: jnp.square(jax.vmap(m)(x)).mean())(model)
        return eqx.apply_updates(model, grads), label

    model = eqx.nn.Sequential([eqx.nn.MLP(4, 1, 512, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1, inference=True)])
    fitted, x = accumax.jit(train, memory=SMALL), normal(0, 2048, 4)
    for label in ("a", "a", "b"):
        assert eqx.tree_equal(fitted(model, x, label), train(model, x, label), rtol=1e-4, atol=1e-6)
    assert fitted.plan(model, x, "a").size


@needs_nnx
def test_nnx_objects_move_on():
    def create():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 512, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.tanh, nnx.Linear(512, 1, rngs=rngs)
        return (model := nnx.Sequential(*layers)), nnx.Optimizer(model, optax.sgd(0.01, 0.9), wrt=nnx.Param)

    def train(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: jnp.square(m(x)).mean())(model)
        optimizer.update(model, grads)
        return loss

    ours, theirs, x = create(), create(), normal(0, 2048, 4)
    fitted = accumax.jit(train, memory=SMALL, donate_argnums=(0, 1))
    assert fitted.plan(*ours, x).size
    accumax.check_exact(fitted, *ours, x[:8])
    for _ in range(3):
        assert_close(fitted(*ours, x), nnx.jit(train)(*theirs, x), rtol=1e-4)
    assert_close(*(nnx.as_pure(nnx.state(x, nnx.Not(nnx.RngKey))) for x in (ours, theirs)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("how", ["automatic", "explicit", "in_shardings"])
def test_on_a_mesh_every_device_gets_its_share(how):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    options = {"in_shardings": shardings, "out_shardings": shardings[0]} if how == "in_shardings" else {}
    args = jax.device_get(arguments()) if options else jax.device_put(arguments(), shardings)
    fitted = accumax.jit(step, memory=SMALL // 2, **options)
    with jax.set_mesh(mesh if how == "explicit" else None):
        fit, found, text = fitted.plan(*args), fitted(*args), fitted.lower(*args).compile().as_text()
    assert_close(found, step(*arguments()), rtol=1e-4)
    assert max(map(int, re.findall(r"f32\[(?:1,)?(\d+),(?:1,)?512\]", text))) == fit.size // 4
    assert "all-gather" not in text


@pytest.mark.parametrize(
    "wrap", [functools.partial(accumax.jit, donate_argnums=0), accumax.microbatch(argnums=1, microbatch_size=64)]
)
def test_check_exact_takes_a_whole_step_and_finds_a_difference(wrap):
    tx, (w, batch) = optax.adamw(1e-3), arguments(8)

    def adam_step(carry, batch):
        updates, state = tx.update(jax.grad(loss_fn)(carry[0], batch), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    accumax.check_exact(wrap(adam_step), (w, tx.init(w)), batch)
    assert not w["in"].is_deleted()
    answers = itertools.count()

    def unsteady(w, x):
        scale = jax.pure_callback(
            lambda: np.float32(1.1 if next(answers) == 0 else 1), jax.ShapeDtypeStruct((), np.float32)
        )
        return w - 1e-2 * jax.grad(lambda w: scale * jnp.tanh(x @ w).mean())(w)

    with pytest.raises(ValueError, match=r"differs from the plain one.*callback"):
        accumax.check_exact(wrap(unsteady), w["in"] / 1000, batch["x"])


def test_a_generator_that_cannot_draw_a_part_still_gives_the_same_numbers():
    def gradient(w, x):
        noise = jax.random.normal(jax.random.key(0, impl="rbg"), (len(x), 128))
        return jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w).reshape(len(x), 4, 128) + noise[:, None]).mean())(w)

    assert assert_fits(accumax.jit(gradient, memory=4 * SMALL), gradient, normal(0, 4, 512), normal(1, 2048, 4)).size


def test_an_array_that_a_step_closes_over_is_in_its_budget():
    frozen, (w, batch) = normal(5, 512, 1024), arguments()

    def gradient(w, x):
        return jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ frozen).mean())(w)

    fit = accumax.jit(gradient, memory=frozen.nbytes + SMALL).plan(w["in"], batch["x"])
    assert frozen.nbytes < fit.peak_bytes <= frozen.nbytes + SMALL
    with pytest.raises(ValueError, match="does not fit"):
        accumax.jit(gradient, memory=SMALL).plan(w["in"], batch["x"])


def test_a_plan_keeps_no_array_alive():
    fitted, (w, batch) = accumax.jit(step, memory=SMALL), arguments()
    fitted(w, batch)
    fitted(w, batch)
    references = [weakref.ref(x) for x in jax.tree.leaves((w, batch))]
    del w, batch
    gc.collect()
    assert not any(x() is not None for x in references)


def test_it_runs_with_jit_disabled():
    fitted = accumax.jit(step, memory=SMALL)
    expected = fitted(*arguments())
    with jax.disable_jit():
        assert_close([fitted(*arguments()), fitted(*arguments(8))], [expected, step(*arguments(8))], rtol=1e-4)


@pytest.mark.parametrize("window", [False, True])
def test_a_step_from_make_step_is_split_too(window):
    tx, (w, batch) = optax.sgd(0.1, momentum=0.9), arguments()
    fused = accumax.make_step(accumax.batch_grad(loss_fn), tx := accumax.accumulate(tx, 2) if window else tx)
    assert assert_fits(accumax.jit(fused, memory=SMALL), fused, w, tx.init(w), batch).size


def test_inside_a_shard_map():
    def on_a_mesh(fn):
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
        return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()))(*arguments())

    mean_loss = lambda w, batch: jax.lax.pmean(step(w, batch)[1], "data")
    assert_close(on_a_mesh(accumax.jit(mean_loss, memory=SMALL // 4)), on_a_mesh(mean_loss), rtol=1e-4)


def test_debug_nans_finds_a_nan_in_a_split_step():
    w, batch = arguments()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        accumax.jit(step, memory=SMALL)(w, batch | {"mask": batch["mask"] & False})


def test_arguments_that_cannot_be_planned_for_are_named():
    with pytest.raises(ValueError, match=r"static argument 1=\[1\] cannot be hashed"):
        accumax.jit(lambda x, y: x, static_argnums=1)(1.0, [1])
    with pytest.raises(ValueError, match=r"symbolic shape \(b,\)"):
        jax.export.export(accumax.jit(jnp.sin))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), jnp.float32))


@needs_nnx
def test_a_pure_step_on_the_state_of_a_module_reuses_its_memory():
    state = nnx.state(nnx.Linear(256, 256, rngs=nnx.Rngs(0)))
    fitted = accumax.jit(lambda state: jax.tree.map(jnp.sin, state), donate_argnums=0)
    assert fitted.plan(state).peak_bytes < 1.1 * 4 * 256**2
