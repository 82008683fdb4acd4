import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import accumax
from accumax import batch_grad, fit_size
from benchmarks.harness import peak_bytes
from tests.helpers import on_the_target, peak

W, X = jax.ShapeDtypeStruct((64, 4096), jnp.float32), jax.ShapeDtypeStruct((64, 512, 64), jnp.float32)


def logits_loss(w, x):
    return jax.nn.logsumexp(jnp.tanh(x @ w), axis=-1)


USES = {
    "microbatch_size": lambda size: batch_grad(logits_loss, microbatch_size=size),
    "scoring_size": lambda size: batch_grad(logits_loss, select=accumax.hardest(1), scoring_size=size),
    "chunked": lambda size: jax.grad(lambda w, x: jnp.sin(accumax.chunked(logits_loss, size)(w, x).sum())),
}


@pytest.mark.counts
@pytest.mark.parametrize("name", USES)
def test_the_size_fits_and_the_next_does_not(name):
    build, args = lambda size: jax.jit(USES[name](size)), on_the_target(W, X)
    fit, at = (
        fit_size(build, *args, batch_size=64, budget="256MiB"),
        lambda n: peak_bytes(build(n).lower(*args).compile()),
    )
    assert fit.peak_bytes == at(fit.size) <= fit.budget == 2**28 < at(2 * fit.size)
    assert "fixed, and" in str(fit)


def faking(bytes_of, error="RESOURCE_EXHAUSTED: no room"):
    """Return a `build` whose functions only say how much memory they take."""

    def build(size):
        def compile():
            if bytes_of(size) == np.inf:
                raise jax.errors.JaxRuntimeError(error)
            sizes = dict.fromkeys(["argument_size_in_bytes", "output_size_in_bytes", "alias_size_in_bytes"], 0)
            sizes |= {f"host_{name}_size_in_bytes": 0 for name in ("argument", "output", "alias", "temp")}
            return types.SimpleNamespace(
                memory_analysis=lambda: types.SimpleNamespace(temp_size_in_bytes=bytes_of(size), **sizes), as_text=str
            )

        jitted = lambda: None
        jitted.lower = lambda: types.SimpleNamespace(compile=compile)
        return jitted

    return build


CURVES = {
    "linear": lambda size: 1000 + 7 * size,
    "flat, then linear": lambda size: max(3000, 1000 + 7 * size),
    "too much for the compiler": lambda size: 1000 + 7 * size if size < 600 else np.inf,
    "the whole batch needs no sum": lambda size: 1000 + size + 4000 * (size < 1024),
}


@pytest.mark.parametrize(
    ("name", "batch_size"), [*((name, 1024) for name in CURVES), ("linear", 5040), ("flat, then linear", 5040)]
)
def test_six_compiles_find_the_largest(name, batch_size):
    for budget in range(3000, 30_000, 613):
        fit = fit_size(faking(CURVES[name]), batch_size=batch_size, budget=budget)
        assert fit.size == max(n for n in range(1, batch_size + 1) if batch_size % n == 0 and CURVES[name](n) <= budget)
        assert len(fit.tried) <= 6


def test_an_autotuner_that_runs_out_of_memory_means_that_the_size_does_not_fit():
    build = faking(CURVES["too much for the compiler"], "INTERNAL: Autotuning failed: Out of memory while trying")
    assert fit_size(build, batch_size=1024, budget=10**6).size == 512


def test_the_report_says_when_a_size_that_does_not_divide_would_be_larger():
    reports = {n: fit_size(faking(CURVES["linear"]), batch_size=n, budget=1000 + 7 * 64) for n in (257, 256)}
    assert reports[257].size == 1
    assert "room for about 64, which does not divide 257. To try it, pass sizes=." in str(reports[257])
    assert "sizes=" not in str(reports[256])


@pytest.mark.counts
@pytest.mark.parametrize("in_chunks", [False, True])
def test_the_report_names_the_logits_and_only_remedies_that_are_not_in_use(in_chunks):
    def head(table, hidden):
        logits = hidden @ table.T  # The line to name.
        return jax.nn.logsumexp(logits, axis=-1)

    def loss(params, x):
        hidden = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
        return (accumax.chunked(head, 512) if in_chunks else head)(params["table"], hidden.reshape(-1, 64)).mean()

    params = {"table": jax.ShapeDtypeStruct((8000, 64), jnp.float32), "layers": jnp.ones((2, 64, 64))}
    tx = accumax.accumulate(accumax.adamw(0.1, state_bits=8), 2, accumulator_dtype=jnp.bfloat16)
    make = lambda size: accumax.make_step(batch_grad(loss, mean_over="examples", microbatch_size=size, remat=True), tx)
    args = on_the_target(params, jax.eval_shape(tx.init, params), jnp.ones((2, 2048, 64)))
    report = str(fit_size(lambda size: jax.jit(make(size), donate_argnums=(0, 1)), *args, sizes=[1], budget="1GiB"))
    line = rf"{512 if in_chunks else 2048}, 8000\]: [\d.]+ MiB, shaped like logits, made at .*test_fit_size.py:(\d+)"
    assert int(re.findall(line, report)[0]) - head.__code__.co_firstlineno in (1, 2)
    remedies = re.findall(r"\n- (\w+ \w+ \w+)", report)
    assert remedies == ["Compute attention scores"] * (not in_chunks) + ["Shard the parameters"]


def test_the_report_says_what_a_short_last_axis_costs_in_8_bits():
    tx, w = accumax.adamw(0.1, state_bits=8), jax.ShapeDtypeStruct((2**20, 1), jnp.float32)
    step = jax.jit(lambda w, state: accumax.apply_gradients(tx, w, state, w), donate_argnums=(0, 1))
    report = str(fit_size(lambda _: step, w, jax.eval_shape(tx.init, w), sizes=[1], budget="1GiB"))
    assert re.search(r"state: 6 MiB(?s:.*)a last axis of 32 or more.*up to 3.875 MiB", report)


def test_sizes_need_not_divide():
    assert fit_size(faking(CURVES["linear"]), sizes=[300, 7, 100], budget="2 kB").size == 100


def test_the_budget_is_that_of_one_device():
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        args = W.update(sharding=P()), X.update(sharding=P("data"))
        sharded = fit_size(lambda size: jax.jit(USES["microbatch_size"](size)), *args, batch_size=64, budget="256MiB")
    assert (
        sharded.size
        == 4 * fit_size(lambda size: jax.jit(USES["microbatch_size"](size)), W, X, batch_size=64, budget="256MiB").size
    )


def test_if_nothing_fits_the_error_says_what_takes_the_room_and_what_would_help():
    tx, w = accumax.master_weights(optax.adam(0.1)), jax.ShapeDtypeStruct((64, 2**24), jnp.bfloat16)
    build = lambda size: jax.jit(accumax.make_step(batch_grad(logits_loss, microbatch_size=size), tx))
    message = (
        r"(?s)Nothing fits budget=1 GiB.*params: 2 GiB.*opt_state: 12 GiB.*Donate.*state_bits=8.*stochastic_rounding"
    )
    with pytest.raises(ValueError, match=message):
        fit_size(build, w, jax.eval_shape(tx.init, w), jnp.ones((2, 64)), batch_size=2, budget="1GiB")


def test_the_default_budget_is_the_limit_of_the_device(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices("cpu"))
    with pytest.raises(ValueError, match=r"cpu reports none.*budget="):
        fit_size(faking(CURVES["linear"]), batch_size=8)
    monkeypatch.setattr(
        jax, "local_devices", lambda: [types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 1030})]
    )
    assert fit_size(faking(CURVES["linear"]), batch_size=8).size == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 1}, "Give batch_size"),
        ({"budget": 1, "batch_size": 2, "sizes": [1]}, "but not both"),
        ({"budget": "40 apples", "batch_size": 2}, "is not an amount of memory"),
        ({"budget": -1, "batch_size": 2}, "is not an amount of memory"),
        ({"budget": 1, "sizes": [0]}, "sizes=0"),
        ({"budget": 1, "batch_size": 2}, "is not jitted"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_size(USES["chunked"], W, X, **options)


@pytest.mark.counts
@pytest.mark.parametrize("name", ["microbatch_size", "chunked"])
@pytest.mark.parametrize("examples", [64, 63])
def test_a_size_that_does_not_divide_takes_no_more_memory_than_one_that_does(name, examples):
    at = lambda size, n: peak(USES[name](size), W, X.update(shape=(n, 512, 64)))
    assert at(33, examples) < 1.1 * at(32, 64)


def test_the_report_says_where_max_array_bytes_finds_no_axis():
    def loss_fn(w, x):
        return jnp.sort(jnp.outer(x, w).ravel())[::7].sum()

    build = lambda size: jax.jit(accumax.microbatch(jax.grad(loss_fn), 1, size, max_array_bytes="10kB"))
    report = str(fit_size(build, jnp.ones(512), jnp.ones(256), sizes=[256], budget="1GB"))
    assert re.search(r"Write \w+\[131072.* another way: it is above max_array_bytes", report)
    assert "in tiles" not in report


@pytest.mark.parametrize("options", [{"batch_size": 10**20, "budget": "1GB"}, {"batch_size": 4, "budget": "1e400"}])
def test_input_past_any_use_is_refused_at_once(options):
    with pytest.raises(ValueError, match=r"limit of|2\*\*63"):
        fit_size(USES["chunked"], W, X, **options)
