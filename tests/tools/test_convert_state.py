import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType

import accumax
import accumax.flax
from accumax import accumulate, convert_state
from tests.helpers import assert_close, assert_same_bits, normal, train

PARAMS = {"w": normal(0, 64, 70), "b": normal(1, 3), "steps": jnp.int32(3)}
GRADS = [{"w": normal(i, 64, 70), "b": normal(i, 3), "steps": jnp.int32(0)} for i in range(6)]
FORMS = pytest.mark.parametrize(
    "form",
    [lambda state: state, lambda state: serialization.msgpack_restore(serialization.to_bytes(state))],
    ids=["state", "raw"],
)


def resumed(old, new, form, calls=4, params=PARAMS, grads=GRADS, weight=1, **options):
    params, state = train(old, grads[:calls], params)
    state = convert_state(form(state), like := new.init(params), **options)
    assert list(map(jax.typeof, jax.tree.leaves(state))) == list(map(jax.typeof, jax.tree.leaves(like)))
    return train(new, grads[calls:], params, state, weight=[weight] * len(grads))


@FORMS
def test_a_state_of_the_same_form_keeps_its_bits(form):
    tx, pack = accumulate(accumax.adamw(0.1, state_bits=8), 3), accumax.pack
    grads = list(map(pack, GRADS))
    assert_same_bits(
        resumed(tx, tx, form, params=pack(PARAMS), grads=grads), train(tx, grads, pack(PARAMS), weight=[1] * 6)
    )


@FORMS
@pytest.mark.parametrize("calls", [3, 5])
@pytest.mark.parametrize("summed", [False, True])
def test_an_open_window_of_optax_multi_steps_goes_on(summed, calls, form):
    params, grads = PARAMS | {"steps": None}, [x | {"steps": None} for x in GRADS]
    old = optax.MultiSteps(optax.chain(optax.scale(1 / 3 if summed else 1), optax.adamw(0.1)), 3, not summed)
    new = accumulate(optax.chain(optax.identity(), accumax.adamw(0.1)), 3)
    found, state = resumed(old, new, form, calls, params, grads, weight=32, call_weight=32, summed=summed)
    assert_close(found, train(old, grads, params)[0], atol=1e-4)
    assert (accumax.update_count(state), accumax.last_window(state).weight) == (2, 96)


def test_a_summed_window_stays_a_sum():
    old, new = optax.MultiSteps(optax.sgd(1.0), 3, use_grad_mean=False), accumulate(optax.sgd(1.0), 3, reduction="sum")
    assert resumed(old, new, lambda x: x, 2, jnp.zeros(()), [1.0, 2.0, 4.0], summed=True, call_weight=1)[0] == -7


def test_an_open_window_of_multi_steps_needs_its_weight():
    old, new = optax.MultiSteps(optax.sgd(1.0), 2), accumulate(optax.sgd(1.0), 2)
    with pytest.raises(ValueError, match=r"holds 1 calls.*Pass call_weight="):
        convert_state(train(old, [4.0])[1], new.init(0.0))
    assert accumax.update_count(convert_state(train(old, [4.0, 4.0])[1], new.init(0.0))) == 1


@FORMS
@pytest.mark.parametrize(
    "small", [{"state_bits": 8}, {"mu_dtype": jnp.bfloat16, "nu_dtype": jnp.bfloat16}], ids=["8", "16"]
)
def test_moments_shrink_and_grow(small, form):
    wide, narrow = (accumulate(accumax.adamw(0.1, **options), 3) for options in ({}, small))
    expected = train(wide, GRADS, PARAMS)[0]["w"]
    for pair in ((wide, narrow), (narrow, wide)):
        assert np.linalg.norm(resumed(*pair, form)[0]["w"] - expected) < 0.01 * np.linalg.norm(expected - PARAMS["w"])


RATE = optax.constant_schedule(0.1)
WRAPPED = {
    "adamw": accumax.adamw(0.1),
    "schedules": accumax.adamw(RATE, weight_decay=optax.constant_schedule(1e-4)),
    "master_weights": accumax.master_weights(accumax.adamw(0.1)),
    "stochastic_rounding": accumax.stochastic_rounding(accumax.adamw(0.1)),
    "accumulate": accumulate(accumax.adamw(0.1), 1),
    "all": accumulate(accumax.master_weights(accumax.adamw(RATE)), 1),
    "MultiSteps": accumax.MultiSteps(accumax.stochastic_rounding(accumax.adamw(0.1)), 1),
}


@FORMS
@pytest.mark.parametrize("old", WRAPPED)
def test_moments_and_counts_carry_over_when_a_remedy_is_added_or_removed(old, form):
    params = {"w": jnp.ones(3, jnp.bfloat16), "master": jnp.ones(2)}
    params, state = train(WRAPPED[old], [params] * 3, params)
    for name, new in WRAPPED.items():
        if name == "MultiSteps" and old in ("accumulate", "all"):
            continue  # It keeps a mean, and no weights.
        found = convert_state(form(state), new.init(params))
        assert_same_bits(*([optax.tree.get(x, field) for field in ("mu", "nu")] for x in (found, state)))
        assert {int(count) for _, count in optax.tree.get_all_with_path(found, "count")} == {3}
        assert name not in ("accumulate", "all") or accumax.update_count(found) == 3
        assert name != "master_weights" or jnp.allclose(found.master["w"], params["w"], atol=0.01)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_device_converts_only_its_own_shard(kind, monkeypatch):
    module, seen, w = sys.modules["accumax._tools.convert_state"], [], np.asarray(normal(0, 64, 128))

    def watched(fn):
        def run(x, *others):
            jax.debug.inspect_array_sharding(
                jax.tree.leaves(x)[0], callback=lambda x: seen.append(x.shard_shape(w.shape))
            )
            return fn(x, *others)

        return run

    for name in ("quantize", "dequantize"):
        monkeypatch.setattr(module, name, watched(getattr(module, name)))
    wide, narrow = accumax.adamw(0.1), accumax.adamw(0.1, state_bits=8)
    state = jax.device_get(train(wide, [w], w)[1])
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        sharded = jax.device_put(w, jax.P("data"))
        found = convert_state(convert_state(state, narrow.init(sharded)), wide.init(sharded))
    assert (set(seen), found[0].mu.sharding) == ({(16, 128)}, sharded.sharding)
    assert_close(found[0].mu, state[0].mu, atol=0.01)


def test_a_metric_that_an_open_window_did_not_keep_is_unknown():
    old, new = accumulate(optax.sgd(1.0), 2), accumulate(optax.sgd(1.0), 2, metrics={"a": "max"})
    carry = 0.0, convert_state(train(old, [1.0])[1], new.init(0.0))
    carry = train(new, [3.0], *carry, metrics=[{"a": 5.0}])
    assert (carry[0], bool(jnp.isnan(accumax.last_window(carry[1]).metrics["a"]))) == (-2, True)
    assert accumax.last_window(train(new, [3.0] * 2, *carry, metrics=[{"a": 5.0}] * 2)[1]).metrics == {"a": 5}


def test_the_sums_and_metrics_of_all_devices_are_pooled():
    kept = {"a": "min", "b": "sum"}
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        state = jax.device_get(accumulate(optax.sgd(1.0), 2, axis_name="data", metrics=kept).init(jnp.zeros(())))
    each, new = np.arange(1, 5, dtype=np.float32), accumulate(optax.sgd(1.0), 2, metrics=kept)
    tally = state.tally._replace(weight_sum=each, metrics={"a_min": each, "b_sum": each})
    state = convert_state(state._replace(mini_step=1, grad_sum=3 * each, tally=tally), new.init(0.0))
    params, state = train(new, [0.0], state=state, weight=[5], metrics=[{"a": 7, "b": 7}])
    assert (params, accumax.last_window(state).metrics) == (-2, {"a": 1, "b": 17})


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (accumax.adamw(0.1).init(PARAMS), "only opt_state has"),
        (accumulate(accumax.adagrad(0.1), 3).init(PARAMS), r"Only like has .*sum_of_squares"),
        (
            accumulate(accumax.adamw(0.1), 3).init(PARAMS | {"b": jnp.ones(4)}),
            r"\['grad_sum'\]\['b'\] has shape \(3,\)",
        ),
        (accumulate(accumax.adamw(0.1), 3).init(PARAMS | {"b": None}), r"only opt_state has .*\['grad_sum'\]\['b'\]"),
    ],
    ids=["no window", "another optimizer", "another shape", "a lost leaf"],
)
def test_what_does_not_match_is_named(like, message):
    with pytest.raises(ValueError, match=message):
        convert_state(train(accumulate(accumax.adamw(0.1), 3), GRADS[:1], PARAMS)[1], like)
