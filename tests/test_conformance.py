"""What every transform promises. Each is run on the same awkward tree."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from tests.helpers import assert_close, assert_same_bits, dense, normal, stepper, train


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable  # (rate, inner optimizer of that rate) -> transform
    wraps: bool = True
    rows: bool = False
    per_example: bool = False

    def tx(self, rate=0.1):
        return self.make(rate, accumax.adamw(rate))

    def grads(self, params):
        def grad(path, x):
            if not jnp.issubdtype(x.dtype, jnp.inexact):
                return np.zeros((2,) * self.per_example + x.shape, jax.dtypes.float0)
            if self.rows and "table" in str(path):
                return accumax.RowSparse([2, 0, 2], x[:3] + 1, len(x))
            return jnp.stack([x + 1, x]) if self.per_example else x + 1

        return jax.tree.map_with_path(grad, params)

    def step(self, tx):
        extra = {"losses": jnp.array([2.0, 1.0])} if self.per_example else {}
        return lambda params, state: stepper(tx)(params, state, self.grads(params), **extra)

    def run(self, tx, params, jit=jax.jit):
        step, carry = jit(self.step(tx)), (params, tx.init(params))
        for _ in range(3):
            carry = step(*carry)
        return carry


def buffered_rows(rate, inner):
    return accumax.accumulate(accumax.sparse_rows(inner), 2, max_rows={"table": 6})


CASES = {
    "accumulate": Case(lambda rate, inner: accumax.accumulate(inner, 2, skip_nonfinite=True)),
    "accumulate select": Case(lambda rate, inner: accumax.accumulate(inner, 2, gate="select")),
    "accumulate rows": Case(buffered_rows, rows=True),
    "MultiSteps": Case(lambda rate, inner: accumax.MultiSteps(inner, 2)),
    "adamw": Case(lambda rate, _: accumax.adamw(rate, weight_decay=0.5, nesterov=True, clip_gradient=9), wraps=False),
    "adagrad": Case(lambda rate, _: accumax.adagrad(rate), wraps=False),
    "adagrad rowwise": Case(lambda rate, _: accumax.adagrad(rate, rowwise=True), wraps=False),
    "offload": Case(lambda rate, _: accumax.offload(accumax.adamw(rate)), wraps=False),
    "master_weights": Case(lambda rate, inner: accumax.master_weights(inner)),
    "stochastic_rounding": Case(lambda rate, inner: accumax.stochastic_rounding(inner)),
    "clip_by_global_norm": Case(lambda rate, inner: optax.chain(accumax.clip_by_global_norm(1e3), inner), wraps=False),
    "sparse_rows": Case(lambda rate, inner: accumax.sparse_rows(inner), rows=True),
    "mask_hard_examples": Case(
        lambda rate, inner: optax.chain(accumax.mask_hard_examples(accumax.hardest(1)), inner),
        wraps=False,
        per_example=True,
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def plain(dtype=np.float32):
    return {"table": normal(0, 4, 2, dtype=dtype), "scalar": normal(1, dtype=dtype)}


def awkward():
    return plain() | {
        "half": normal(2, 3, dtype=jnp.bfloat16),
        "complex": jnp.complex64([1 + 2j]),
        "int": jnp.int32([7, 2**24 + 1]),
        "empty": jnp.zeros((0, 3)),
        "none": None,
        "masked": optax.MaskedNode(),
    }


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def test_it_is_an_extra_args_transformation_with_plain_state(case):
    tx, params = case.tx(), plain()
    state = tx.init(params)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert isinstance(state, tuple)
    assert all(isinstance(x, jax.Array) and x.size for x in jax.tree.leaves(state))
    assert len(optax.tree.get_all_with_path(state, "count")) <= 1
    assert types(jax.eval_shape(tx.init, params)) == types(state)


@pytest.mark.parametrize("x64", [False, True])
def test_awkward_leaves_under_strict_promotion_keep_their_types(case, x64):
    with jax.enable_x64(x64):
        params = awkward() | ({"double": normal(3, 2, dtype=np.float64)} if x64 else {})
        tx, extra = case.tx(), {"losses": jnp.ones(2), "value": jnp.float16(1), "rescale_grad": jnp.float16(2)}
        grads = case.grads(params)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            state = first = tx.init(params)
            traces = []
            update = jax.jit(lambda *args, **extra: traces.append(1) or tx.update(*args, **extra))
            for _ in range(2):
                updates, state = update(grads, state, params, **extra)
        new = optax.apply_updates(params, updates)
        assert types(state) == types(first)
        assert len(traces) == 1
        assert_same_bits(new["int"], params["int"])
        for name in ("table", "half", "complex", "scalar"):
            assert np.isfinite(new[name]).all()
            assert (new[name] != params[name]).any()
            assert jnp.promote_types(dense(updates)[name].dtype, params[name].dtype) == dense(updates)[name].dtype


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.wraps], indirect=True)
def test_integer_leaves_survive_a_stock_optimizer_inside(case):
    params = plain() | {"int": jnp.int32([7, 2**24 + 1])}
    tx = case.make(0.1, optax.adamw(0.1, weight_decay=1.0))
    assert_same_bits(case.run(tx, params)[0]["int"], params["int"])


def test_an_empty_tree(case):
    assert case.run(case.tx(), {})[0] == {}


def test_eager_scan_vmap_and_donation_agree_with_jit(case):
    tx, params = case.tx(), plain()
    expected = case.run(tx, params, jit=lambda f: f)
    assert_close(case.run(tx, plain(), jit=lambda f: jax.jit(f, donate_argnums=(0, 1))), expected)
    pair = jax.tree.map(lambda x: np.stack([np.add(x, x), x]), (params, tx.init(params)))
    pair, _ = jax.lax.scan(lambda pair, _: (jax.vmap(case.step(tx))(*pair), None), pair, length=3)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[1], pair), expected)


def test_grad_agrees_with_finite_differences(case):
    with jax.enable_x64(True):
        start = plain(np.float64)

        def final(rate, gain):
            tx, params = case.tx(rate), optax.tree.scale(gain, start)
            carry, _ = jax.lax.scan(lambda c, _: (case.step(tx)(*c), None), (params, tx.init(params)), length=3)
            return carry[0]["table"].sum()

        both = jax.jit(jax.value_and_grad(final, (0, 1)))
        slope = lambda a, b: (both(0.1 + a, 1.0 + b)[0] - both(0.1 - a, 1.0 - b)[0]) / 2e-3
        assert_close(both(0.1, 1.0)[1], (slope(1e-3, 0.0), slope(0.0, 1e-3)), rtol=2e-3)


def test_chain_partition_masked_and_inject_hyperparams(case):
    expected, injected = case.run(case.tx(), plain())[0], optax.inject_hyperparams(case.tx)(rate=0.1)
    other = accumax.adamw(0.0) if case.rows else case.tx(0.0)
    partition = optax.partition({"on": injected, "off": other}, {"table": "on", "scalar": "off"})
    masked = optax.chain(
        optax.masked(case.tx(), {"table": True, "scalar": False}), optax.masked(other, {"table": False, "scalar": True})
    )
    for tx in (partition, masked):
        assert_close(case.run(tx, plain())[0], expected | {"scalar": plain()["scalar"]})


def test_tree_map_params_finds_the_per_parameter_state(case):
    tx = case.tx()
    state = tx.init(plain())
    marked = optax.tree_map_params(tx, lambda x: "per parameter", state, transform_non_params=lambda x: "other")
    found = {jax.tree_util.keystr(path): mark for path, mark in jax.tree.leaves_with_path(marked)}
    assert "per parameter" in found.values()
    assert all((mark == "per parameter") == path.endswith(("['table']", "['scalar']")) for path, mark in found.items())


def test_extra_arguments_are_forwarded_or_ignored(case):
    def update(updates, state, params=None, *, fn, gain, **_):
        return jax.tree.map(lambda x: fn(x) * gain, updates), state

    inner = optax.GradientTransformationExtraArgs(optax.init_empty_state, update) if case.wraps else accumax.adamw(0.1)
    tx, params = case.make(0.1, inner), plain()
    extra = {"fn": jnp.ones_like, "gain": jnp.float32(3), "losses": jnp.array([2.0, 1.0])}
    step, carry = jax.jit(lambda p, s: stepper(tx)(p, s, case.grads(params), **extra)), (params, tx.init(params))
    moved = step(*step(*carry))[0]["scalar"] - params["scalar"]
    if case.wraps:
        assert moved == pytest.approx(3 if hasattr(carry[1], "mini_step") else 6, abs=1e-4)
    else:
        needed = {"losses": extra["losses"]} if case.per_example else {}
        without = lambda p, s: stepper(tx)(p, s, case.grads(params), **needed)
        assert_close(step(*step(*carry)), without(*without(*carry)))


def test_counters_saturate(case):
    tx, top = case.tx(), np.iinfo(np.int32).max
    is_counter = lambda path: str(path[-1]) in (".count", ".gradient_step")
    state = jax.tree.map_with_path(lambda path, x: jnp.int32(top) if is_counter(path) else x, tx.init(plain()))
    step = jax.jit(case.step(tx))
    params, state = step(*step(plain(), state))
    assert all(x == top and x.dtype == jnp.int32 for path, x in jax.tree.leaves_with_path(state) if is_counter(path))
    assert np.isfinite(params["table"]).all()


def calls_the_host(fn, *args):
    lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("cpu",))
    return "callback" in lowered.as_text()


@pytest.mark.parametrize(
    "fn",
    [lambda x: jax.debug.print("{}", x), lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x)],
    ids=["print", "pure_callback"],
)
def test_a_host_callback_is_noticed_even_inside_the_gate(fn):
    def update(updates, state, params=None):
        result = fn(updates)
        return updates if result is None else result, state

    tx = accumax.accumulate(optax.GradientTransformation(optax.init_empty_state, update), 2)
    assert calls_the_host(tx.update, 1.0, tx.init(0.0))


def test_it_lowers_for_cuda_and_tpu_without_host_callbacks(case):
    tx, params = case.tx(), awkward()
    exported = jax.export.export(jax.jit(case.step(tx)), platforms=["cuda", "tpu"])(params, tx.init(params))
    assert exported.platforms == ("cuda", "tpu")
    assert not calls_the_host(case.step(tx), params, tx.init(params))


def test_gradient_functions_and_containers_lower_for_cuda_and_tpu():
    def step(params, ids, key):
        encode = accumax.chunked(lambda p, ids: p["table"][ids] * p["packed"].unpack()["scalar"], 2)
        grad_fn = accumax.batch_grad(encode, select=accumax.random_hard(4), microbatch_size=3, sparse="^table")
        pool = accumax.HardPool.create(accumax.hardest(5), ids).add(ids, 1.0 * ids)
        return accumax.global_norm(grad_fn(params, pool.batch, weights=pool.valid, select_key=key)[0])

    params = {"table": normal(0, 4, 2), "packed": accumax.pack(plain())}
    exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(params, jnp.arange(4), jax.random.key(0))
    assert [aval.shape for aval in exported.out_avals] == [()]


def test_inject_hyperparams_takes_the_public_constructors():
    sgd, table = optax.sgd(1.0), {"table": jnp.zeros(1)}
    assert train(optax.inject_hyperparams(accumax.accumulate)(sgd, 2), [1.0, 3.0])[0] == -2
    assert train(optax.inject_hyperparams(accumax.MultiSteps, "accumulator_dtype")(sgd, 2), [1.0, 3.0])[0] == -2
    rows = optax.inject_hyperparams(accumax.accumulate)(accumax.sparse_rows(sgd), 2, max_rows={"table": 2})
    assert train(rows, [{"table": accumax.RowSparse([0], [x], 1)} for x in (1.0, 3.0)], table)[0]["table"] == -2
    for make in (accumax.adamw, accumax.adagrad):
        assert_close(train(optax.inject_hyperparams(make)(0.1), [1.0, 3.0])[0], train(make(0.1), [1.0, 3.0])[0], 1e-4)


def test_results_are_frozen_dataclasses():
    _, info = accumax.batch_grad(jnp.multiply, select=accumax.hardest(1))(1.0, jnp.ones(2))
    for result in (info, info.selection, accumax.last_window(accumax.accumulate(optax.sgd(1.0), 2).init(0.0))):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(result, dataclasses.fields(result)[0].name, 0)
