"""Losses as people write them: scalars, metrics, examples that see each other, backward rules of their own."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import accumax
import accumax.flax
from accumax import batch_grad, chunked, hardest, make_step
from tests.helpers import assert_close, normal, through_a_step

SGD = optax.sgd(1.0)
MASK = np.arange(4) < np.array([4, 1, 0, 0, 3, 2, 4, 0])[:, None]
TOKENS = {"x": normal(0, 8, 4), "mask": jnp.float32(MASK)}


def real_tokens(batch):
    return batch["mask"].sum()


def token_mean(w, batch):
    losses, mask = jnp.square(w * batch["x"] - 1), batch["mask"]
    metrics = {"accuracy": ((losses < 1) * mask).sum() / mask.sum(), "tokens": mask.sum(), "rows": len(mask)}
    metrics |= {"worst": (losses * mask).max(), "least": batch["x"].min(), "counts": mask.sum(axis=0)}
    return (losses * mask).sum() / mask.sum(), metrics | {"sums": batch["x"].sum(axis=1)}


REDUCTIONS = {"tokens": "sum", "rows": "sum", "worst": "max", "least": "min", "counts": "sum"}


BOTH_WAYS = pytest.mark.parametrize("way", [lambda fn: fn, through_a_step], ids=["alone", "in place"])


@BOTH_WAYS
@pytest.mark.parametrize(("size", "exact"), [(None, True), (1, False), (2, False), (3, False), (3, True)])
def test_a_mean_over_tokens_and_its_metrics_are_those_of_the_whole_batch(size, exact, way):
    options = {"aux_reduction": None if exact else REDUCTIONS, "microbatch_size": size, "exact": exact}
    grad_fn = batch_grad(token_mean, mean_over=real_tokens, has_aux=True, **options)
    grads, info = jax.jit(way(grad_fn))(0.5, TOKENS)
    assert_close(((info.loss, info.aux), grads), jax.value_and_grad(token_mean, has_aux=True)(0.5, TOKENS))
    assert (info.weight, info.losses) == (MASK.sum(), None)


@BOTH_WAYS
def test_a_batch_of_padding_gives_no_gradient_and_no_weight(way):
    grad_fn = batch_grad(lambda *args: token_mean(*args)[0], mean_over=real_tokens, microbatch_size=2)
    grads, info = jax.jit(way(grad_fn))(0.5, TOKENS | {"mask": jnp.zeros((8, 4))})
    assert (grads, info.loss, info.weight) == (0, 0, 0)


def test_a_negative_weight_makes_a_step_nan_or_is_skipped_by_a_window():
    grad_fn, weights, window = (
        batch_grad(jnp.multiply, microbatch_size=1),
        jnp.array([2, -1]),
        accumax.accumulate(SGD, 1),
    )
    assert jnp.isnan(jax.jit(make_step(grad_fn, SGD))(1.0, SGD.init(1.0), jnp.ones(2), weights=weights)[0])
    params, state, _ = jax.jit(make_step(grad_fn, window))(1.0, window.init(1.0), jnp.ones(2), weights=weights)
    assert (params, accumax.last_window(state).skipped) == (1, 1)


def test_a_negative_weight_makes_the_rows_of_a_sparse_gradient_nan():
    grad_fn = jax.jit(batch_grad(lambda table, ids: table[ids], sparse=True))
    rows, _ = grad_fn(jnp.ones(3), jnp.arange(2), weights=jnp.array([2.0, -1.0]))
    assert jnp.isnan(rows.to_dense()[0])


def test_a_count_that_does_not_add_up_is_refused():
    grad_fn = batch_grad(lambda w, x: w * x.mean(), mean_over=lambda x: x.max(), microbatch_size=2, exact=False)
    assert jnp.isnan(jax.jit(grad_fn)(1.0, jnp.ones(4))[0])
    with pytest.raises(ValueError, match="so that the parts add up"):
        grad_fn(1.0, jnp.ones(4))


@BOTH_WAYS
def test_stand_ins_do_not_count_in_metrics(way):
    loss = lambda w, x: (w * x, {"mean": x.mean(), "sum": x.sum(), "max": x.max()})
    grad_fn = batch_grad(loss, has_aux=True, aux_reduction={"sum": "sum", "max": "max"}, microbatch_size=3)
    x, weights = jnp.array([1.0, 99.0, 4.0, 99.0, 99.0, 99.0]), jnp.array([1, 0, 1, 0, 0, 0])
    assert jax.jit(way(grad_fn))(1.0, x, weights=weights)[1].aux == {"mean": 2.5, "sum": 5, "max": 4}


@pytest.mark.parametrize("size", [None, 1, 2])
@pytest.mark.parametrize(
    ("x", "weights"), [([0, 4], [1, 3]), ([0, 4, 99], [1, 3, 0]), ([[0, 0], [4, 4]], [[1, 0], [1, 2]])]
)
def test_each_example_counts_by_its_weight_in_a_mean_metric(x, weights, size):
    grad_fn = batch_grad(lambda w, x: (w * x, x.mean()), has_aux=True, microbatch_size=size)
    assert jax.jit(grad_fn)(1.0, jnp.float32(x), weights=jnp.array(weights))[1].aux == 3


@jax.custom_vjp
def clip_cotangent(x):
    return x


clip_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1 / 8, 1 / 8),))


@BOTH_WAYS
@pytest.mark.parametrize("size", [None, 2, 3])
@pytest.mark.parametrize(("gain", "examples", "expected"), [(10, 8, 1), (0.7, 6, 0.7), (0.8, 6, 0.75)])
def test_a_backward_rule_sees_the_cotangent_of_the_whole_mean(gain, examples, expected, size, way):
    grad_fn = batch_grad(lambda w, x: gain * clip_cotangent(w * x), microbatch_size=size)
    assert_close(jax.jit(way(grad_fn))(0.0, jnp.ones(examples))[0], expected)


NONLINEAR_RULES = {
    "clip": lambda g: jnp.clip(g, -1 / 8, 1 / 8),
    "sign": jnp.sign,
    "normalise": lambda g: g / jnp.sqrt(g * g + 1),
    "square": lambda g: g * g,
    "threshold": lambda g: jnp.where(g > 1 / 8, 0, g),
    "shift": lambda g: g + 1,
}


@pytest.mark.parametrize("name", NONLINEAR_RULES)
@pytest.mark.parametrize("kind", ["in float16", "reads a value"])
def test_a_nonlinear_backward_rule_is_never_given_a_scaled_cotangent(name, kind):
    ruled = jax.custom_vjp(lambda x: x)
    ruled.defvjp(lambda x: (x, None), lambda _, g: (NONLINEAR_RULES[name](g),))
    loss = lambda w, x: ruled(jnp.float16(w * x) if kind == "in float16" else w * x * float(x[0])).astype(jnp.float32)
    expected = jax.grad(lambda w: loss(w, jnp.ones(16)).mean())(1.0)
    assert_close(batch_grad(loss, microbatch_size=2)(1.0, jnp.ones(16))[0], expected, rtol=2e-3)


reverse = jax.custom_vjp(lambda x: x)
reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def test_float16_does_not_underflow_beside_a_linear_backward_rule():
    def loss(w, x, dtype=jnp.float16):
        h = reverse((w * x).astype(dtype) * dtype(0.001)).astype(jnp.float32)
        h, _ = jax.lax.scan(lambda h, shift: (jax.nn.gelu(h + shift), None), h, jnp.ones((2, 2)))
        return -jax.nn.log_softmax(h)[:, 0].mean()

    w, x = jnp.ones(2), jnp.ones((65_536, 2))
    found = jax.jit(batch_grad(loss, microbatch_size=8))(w, x)[0]
    assert_close(1000 * found, 1000 * jax.grad(loss)(w, x, jnp.float32), rtol=1e-2)


def test_float16_does_not_underflow_beside_a_branch_and_a_backward_rule():
    loss = lambda w, x: jax.lax.cond(w > 0, jnp.sin, jnp.tanh, reverse(jnp.float16(w) * x)).astype(jnp.float32)
    found = jax.jit(batch_grad(loss, microbatch_size=8))(0.0, jnp.full(65_536, 0.001, jnp.float16))[0]
    assert_close(1000 * found, -1, rtol=2e-3)


def test_float16_data_does_not_change_what_a_backward_rule_sees():
    grad_fn = through_a_step(batch_grad(lambda w, x: 0.7 * clip_cotangent(w * x), microbatch_size=1))
    assert_close(jax.jit(grad_fn)(jnp.float32(0), jnp.ones(64, jnp.float16))[0], 0.7)


@BOTH_WAYS
def test_a_float16_backward_pass_does_not_underflow(way):
    grad_fn = batch_grad(lambda w, x: w.astype(jnp.float16) * x * jnp.float16(0.001), microbatch_size=8)
    assert_close(jax.jit(way(grad_fn))(jnp.zeros(()), jnp.ones(65_536, jnp.float16))[0], 0.001, rtol=2e-3)


def in_float16(w, batch):
    return (w.astype(jnp.float16) * batch["x"]).astype(jnp.float32)


def over_weights(losses):
    return lambda w, batch: (losses(w, batch) * batch["weights"]).sum() / batch["weights"].sum()


@pytest.mark.parametrize("is_scalar", [False, True])
@pytest.mark.parametrize("unit", [1e-5, 1, 100])
@pytest.mark.parametrize(("real", "gain"), [(3, 1000), (65_536, 0.001)], ids=["overflow", "underflow"])
def test_float16_is_scaled_for_the_microbatches_that_the_weights_fill(real, gain, unit, is_scalar):
    batch = {"x": jnp.full(65_536, gain, jnp.float16), "weights": unit * jnp.float32(jnp.arange(65_536) < real)}
    grad_fn = batch_grad(over_weights(in_float16) if is_scalar else in_float16, microbatch_size=8)
    grad, _ = jax.jit(grad_fn)(jnp.zeros(()), batch, weights=None if is_scalar else batch["weights"])
    assert_close(grad, gain, rtol=2e-3)


@pytest.mark.parametrize("total", [lambda x: x, lambda x: jax.lax.psum(x, "data")], ids=["own count", "pooled count"])
@pytest.mark.parametrize(("real", "gain"), [(3, 1000), (65_536, 0.001)], ids=["overflow", "underflow"])
def test_float16_is_scaled_for_the_tokens_on_each_device(real, gain, total):
    def loss_fn(w, batch):
        return total((in_float16(w, batch) * batch["mask"]).sum()) / total(batch["mask"].sum())

    batch = {"x": jnp.full((1024, 64), gain, jnp.float16), "mask": jnp.arange(65_536).reshape(1024, 64) < real}
    mesh, spec = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), jax.sharding.PartitionSpec
    grad_fn = batch_grad(loss_fn, microbatch_size=1, axis_name="data")
    on_devices = jax.shard_map(lambda *x: grad_fn(*x)[0], mesh=mesh, in_specs=(spec(), spec("data")), out_specs=spec())
    assert_close(jax.jit(on_devices)(jnp.zeros(()), batch), gain, rtol=1e-2)


@pytest.mark.parametrize(("weight", "gradient"), [(1e-30, 1e-9), (1e30, 1e9)])
def test_weights_far_from_1(weight, gradient):
    grad_fn = batch_grad(jnp.multiply, microbatch_size=2)
    assert_close(jax.jit(grad_fn)(0.0, jnp.full(4, gradient), weights=jnp.full(4, weight))[0], gradient, atol=0)


def test_keys_that_print_alike_are_two_leaves():
    params = collections.OrderedDict([(1, 0.0), ("1", 0.0)])
    grad_fn = through_a_step(batch_grad(lambda p, x: p[1] * x + 5 * p["1"], microbatch_size=1))
    assert list(grad_fn(params, jnp.array([1.0, 3.0]))[0].values()) == [2, 5]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
def test_gradients_that_are_new_values_are_kept_or_refused():
    model, x = linen.Dense(1, dot_general_cls=linen.Fp8DirectDotGeneralOp), jnp.array([[1.0], [8.0], [2.0], [4.0]])
    params, loss = model.init(jax.random.key(0), x), lambda params, x: model.apply(params, x)[:, 0]
    expected = jax.grad(lambda p: loss(p, x).mean())(params)
    assert_close(batch_grad(loss, microbatch_size=2)(params, x)[0], expected)
    assert_close(jax.grad(lambda p: chunked(loss, 2)(p, x).mean())(params), expected)
    for call in (
        lambda: batch_grad(loss, microbatch_size=2, exact=False)(params, x),
        lambda: chunked(loss, 2, exact=False)(params, x),
        lambda: accumax.accumulate(SGD, 2).init(params),
        lambda: make_step(batch_grad(loss), SGD)(params, SGD.init(params), x),
    ):
        with pytest.raises(ValueError, match=r"_overwrite_with_gradient.* is its next value"):
            call()


PAIRS = {"query": normal(0, 16, 4), "key": normal(1, 16, 4), "real": jnp.arange(16) % 3 > 0}


def in_batch_softmax(w, batch):
    logits = jnp.where(batch["real"], (w * batch["query"]) @ batch["key"].T, -1e9)
    return -jnp.diag(jax.nn.log_softmax(logits))


def test_a_coupled_loss_masks_its_own_padding():
    grads, info = batch_grad(in_batch_softmax, coupled=True)(1.0, PAIRS, weights=PAIRS["real"])
    real = jax.tree.map(lambda x: x[PAIRS["real"]], PAIRS)
    assert_close((info.loss, grads), jax.value_and_grad(lambda w: in_batch_softmax(w, real).mean())(1.0))


def test_a_selection_leaves_a_coupled_loss_all_its_negatives():
    batch = PAIRS | {"real": jnp.ones(16, bool)}
    grads, info = jax.jit(batch_grad(in_batch_softmax, coupled=True, select=hardest(3)))(1.0, batch)
    top = lambda w: jax.lax.top_k(in_batch_softmax(w, batch), 3)[0]
    assert_close((info.losses, grads), (top(1.0), jax.grad(lambda w: top(w).mean())(1.0)))


def test_a_tree_of_keys_gives_each_microbatch_and_stream_its_own():
    def loss(w, x, key):
        return w * x, {name: jax.random.uniform(stream, x.shape) for name, stream in key.items()}

    keys = {"dropout": jax.random.key(0), "noise": jax.random.PRNGKey(1)}
    draws = batch_grad(loss, has_aux=True, microbatch_size=1, exact=False)(1.0, jnp.ones(3), key=keys)[1].aux
    assert len(np.unique(jax.tree.leaves(draws))) == 6


@pytest.mark.parametrize("make", [functools.partial(batch_grad, microbatch_size=1), functools.partial(chunked, size=1)])
@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_among_the_arguments_is_right_or_refused(make, key):
    noisy, x = lambda w, x, key: w * jax.random.normal(key, x.shape), jnp.ones(4)
    found = make(noisy)(1.0, x, key(0))
    assert_close(found[1].losses if make.func is batch_grad else found, noisy(1.0, x, key(0)))
    with pytest.raises(ValueError, match=r"test_losses.py:\d+ is the same for every microbatch.*Pass it as key="):
        make(noisy, exact=False)(1.0, x, key(0))
    with (
        jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))),
        pytest.raises(ValueError, match="every device"),
    ):
        make(noisy, axis_name="data")(1.0, jnp.ones(8), key(0))


def test_microbatches_are_as_equal_as_they_can_be():
    loss = lambda w, x, state: (w * x, jnp.full(len(x), len(x)), state)
    info = batch_grad(loss, has_aux=True, has_state=True, microbatch_size=4, exact=False)(1.0, jnp.ones(9), state=0.0)[
        1
    ]
    assert info.aux.tolist() == [3] * 9


@pytest.mark.parametrize("place", ["argument", "closure"])
def test_chunked_sums_half_precision_outside_params_in_float32(place):
    def total(scale):
        if place == "argument":
            return chunked(lambda _, x, scale: scale * x, 8)(None, jnp.ones(4096, scale.dtype), scale).sum()
        return chunked(lambda _, x: scale * x, 8)(None, jnp.ones(4096, scale.dtype)).sum()

    assert jax.jit(jax.grad(total))(jnp.ones((), jnp.bfloat16)) == 4096


def test_chunked_carries_batch_statistics_once():
    model, x = linen.BatchNorm(use_running_average=False, momentum=0.5), normal(0, 6, 2)
    variables = model.init(jax.random.key(0), x)
    encode = lambda params, x, state: model.apply({"params": params} | state, x, mutable="batch_stats")

    def by_hand(params, x, state):
        first, state = encode(params, x[:3], state)
        second, state = encode(params, x[3:], state)
        return jnp.concatenate([first, second]), state

    def run(fn):
        def loss(params):
            outputs, state = fn(params, x, state={"batch_stats": variables["batch_stats"]})
            return jnp.sin(outputs @ outputs.T).sum(), state

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    assert_close(run(chunked(encode, 4, has_state=True, exact=False)), run(by_hand), rtol=1e-4, atol=1e-4)
    assert_close(run(chunked(encode, 4, has_state=True)), run(encode), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("loss_fn", "options", "keywords", "message"),
    [
        (lambda w, x: (w * x).mean(), {"exact": False}, {}, 'a scalar, .*mean_over="examples"'),
        (lambda w, x: (w * x).ravel(), {}, {}, "losses of all tokens, return their mean"),
        (jnp.multiply, {"mean_over": "examples"}, {}, "leave mean_over out"),
        (jnp.multiply, {"mean_over": "tokens"}, {}, "mean_over='tokens' is unknown"),
        (lambda w, x: w * x.mean(), {"coupled": True, "select": hardest(1)}, {}, "select= needs a loss for each"),
        (lambda w, x: w * x.mean(), {}, {"weights": jnp.ones(4)}, "weights= needs a loss for each"),
        (jnp.multiply, {"coupled": True, "microbatch_size": 2, "exact": False}, {}, "Leave exact=False out"),
        (jnp.multiply, {"aux_reduction": "sum"}, {}, "has_aux=True"),
        (lambda w, x: (w * x, {"a": 1.0}), {"has_aux": True, "aux_reduction": {"b": "sum"}}, {}, "matches nothing"),
        (
            lambda w, x: (w * x, x),
            {"has_aux": True, "aux_reduction": "sum"},
            {"weights": jnp.ones(4)},
            "which is per-example",
        ),
        (jnp.multiply, {}, {"train": True}, r"functools\.partial\(loss_fn, train="),
    ],
)
def test_an_error_names_the_option_that_would_help(loss_fn, options, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch_grad(loss_fn, **options)(1.0, jnp.ones((4, 3)), **keywords)


@pytest.mark.parametrize("size", [8, 4])
def test_batch_statistics_in_the_aux_of_separate_calls_are_refused_whatever_their_size(size):
    model, x = linen.BatchNorm(use_running_average=False), normal(0, 16, 4)
    variables = model.init(jax.random.key(0), x)
    apply = lambda params, x: model.apply(variables | {"params": params}, x, mutable=["batch_stats"])
    with pytest.raises(ValueError, match=r"aux\['batch_stats'\].*has_state=True"):
        batch_grad(apply, has_aux=True, microbatch_size=size, exact=False)(variables["params"], x)
    with pytest.raises(ValueError, match="per-example"):
        chunked(apply, size, exact=False)(variables["params"], x)


def test_a_loss_that_takes_only_one_size_keeps_its_per_example_aux():
    loss = lambda w, x: (w * x, x.reshape(2, 1))
    info = batch_grad(loss, has_aux=True, microbatch_size=2, exact=False)(1.0, jnp.arange(4.0))[1]
    assert info.aux.ravel().tolist() == [0, 1, 2, 3]


def test_logits_in_the_aux_get_a_warning():
    def loss(w, tokens, kept):
        logits = w[tokens]
        return logits.sum(axis=(1, 2)), {"logits": kept(logits)}

    grad_fn, w, tokens = batch_grad(loss, has_aux=True, microbatch_size=2), jnp.ones((4, 1024)), jnp.ones((4, 16), int)
    jax.eval_shape(lambda: grad_fn(w, tokens, lambda logits: logits.argmax(axis=-1)))
    with pytest.warns(UserWarning, match=r"aux\['logits'\] has 16,384 elements.*Return what you compute from it"):
        jax.eval_shape(lambda: grad_fn(w, tokens, lambda logits: logits))


def test_a_metric_that_the_loss_has_summed_over_devices_counts_once():
    def loss(w, x):
        total = jax.lax.psum(x.sum(), "data")
        return w * x, {"pooled": total, "own": x.sum(), "rows": len(x), "share": x.sum() / total}

    grad_fn = batch_grad(loss, has_aux=True, aux_reduction="sum", axis_name="data", microbatch_size=4)
    found = jax.pmap(lambda x: grad_fn(1.0, x)[1].aux, "data", devices=jax.devices("cpu")[:2])(np.ones((2, 8)))
    assert {name: x[0] for name, x in found.items()} == {"pooled": 16, "own": 16, "rows": 16, "share": 1}


@BOTH_WAYS
def test_a_ragged_batch_that_is_not_cut(way):
    def loss(w, graph):
        pooled = jax.ops.segment_sum(w * graph["nodes"], jnp.arange(10) // 5, 2)
        return jnp.square(pooled - graph["labels"]).mean(), {"nodes": graph["nodes"], "top": pooled.max()}

    graph, count = {"nodes": normal(0, 10), "labels": jnp.ones(2), "id": 7}, lambda graph: len(graph["labels"])
    grads, info = jax.jit(way(grad_fn := batch_grad(loss, has_aux=True, mean_over=count)))(0.5, graph)
    assert_close((info.weight, (grads, info.aux)), (2, jax.grad(loss, has_aux=True)(0.5, graph)))
    accumax.check_exact(grad_fn, 0.5, graph)
    with pytest.raises(ValueError, match="such as a graph"):
        batch_grad(loss, has_aux=True, mean_over=count, microbatch_size=1)(0.5, graph)
