"""Scalar losses with nothing declared: exact in one call, and where calls are joined, read or refused."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.sharding import AxisType

import accumax
from accumax import batch_grad, make_step
from tests.helpers import assert_close, dense, normal
from tests.split import losses

SGD, X = optax.sgd(1.0), jnp.arange(8.0)
MASKED = {"x": normal(0, 8, 4), "mask": jnp.arange(4) < jnp.array([4, 1, 0, 0, 3, 2, 4, 1])[:, None]}
BOXES = jnp.array([1, 1, 0, 0])


def count(batch):
    return batch["mask"].sum()


def masked_mean(w, batch):
    return jnp.mean(w * batch["x"], where=batch["mask"])


def per_box(w, boxes):
    return (w * jnp.ones(len(boxes))).sum() / jnp.maximum(boxes.sum(), 1)


def over(divisor):
    return lambda w, batch: (w * batch["x"] * batch["mask"]).sum() / divisor(batch)


def z_loss(w, batch):
    mean = lambda x: (x * batch["mask"]).sum() / jnp.maximum(count(batch), 1)
    return mean(jnp.sin(w * batch["x"])) + 0.1 * mean(w**2 * batch["x"]) + w**2


def scanned_sum(w, batch):
    add = lambda total, x: (total + (jnp.sin(w * x[0]) * x[1]).sum(), None)
    total = lax.scan(add, 0.0, (batch["x"].T, batch["mask"].T))[0]
    return jnp.where(count(batch) > 0, total / (count(batch) + 1e-9), 0)


def mean_in_each_layer(w, batch):
    layer = lambda h, _: (jnp.sin(w * h), jnp.mean(h, where=batch["mask"]))
    return lax.scan(layer, batch["x"], length=3)[1].sum()


def next_tokens(w, batch):
    return jnp.mean(w * batch["x"][:, 1:], where=batch["mask"][:, 1:])


def of_labels(w, batch):
    return jnp.sin(w * batch["x"])[jnp.arange(len(batch["x"])), batch["mask"].argmin(1)].mean()


def with_class_token(w, batch):
    return jnp.sin(jnp.concatenate([jnp.tile(w * jnp.ones((1, 1)), (len(batch["x"]), 1)), batch["x"]], 1)).mean()


def as_keras_writes_it(w, batch):
    size = jnp.prod(jnp.array(batch["x"].shape)).astype(float)
    return jnp.where(size == 0, 0, jnp.sin(w * batch["x"]).sum() / jnp.where(size == 0, 1, size))


@jax.custom_jvp
def straight_through(x):
    return (x > 0).astype(x.dtype)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))

TOKENS = int(MASKED["mask"].sum())
MEANS = {
    "a mean over real tokens": (masked_mean, TOKENS),
    "a mean over the next tokens": (next_tokens, TOKENS - 6),
    "two quotients and a decay": (z_loss, TOKENS),
    "a sum in a loop": (scanned_sum, TOKENS),
    "a mean in a loop": (mean_in_each_layer, TOKENS),
    "a divided mask": (lambda w, b: (jnp.sin(w * b["x"]) * (b["mask"] / count(b))).sum(), TOKENS),
    "a quotient of means": (lambda w, b: (w * b["x"] * b["mask"]).mean() / b["mask"].mean(), TOKENS),
    "a count that is replaced": (over(lambda b: jnp.where(count(b) == 0, 1, count(b))), TOKENS),
    "a count that is raised": (over(lambda b: (n := count(b)) + (n == 0)), TOKENS),
    "a count that is clipped": (over(lambda b: jnp.clip(count(b), min=1)), TOKENS),
    "a branch on the count": (lambda w, b: lax.cond(count(b) > 0, masked_mean, lambda *_: 0.0, w, b), TOKENS),
    "all but the padding": (over(lambda b: b["mask"].size - (~b["mask"]).sum()), TOKENS),
    "class weights": (lambda w, b: jnp.average(w * b["x"], weights=1.0 + 2 * b["mask"]), 32 + 2 * TOKENS),
    "nanmean": (lambda w, b: jnp.nanmean(jnp.where(b["mask"], w * b["x"] @ jnp.eye(4), jnp.nan)), TOKENS),
    "a mean and a decay": (lambda w, b: jnp.sin(w * b["x"]).mean() + w**2, 32),
    "a mean of means": (lambda w, b: jnp.sin(w * b["x"]).mean(axis=1).mean(), 8),
    "times one over the length": (lambda w, b: (jnp.sin(w * b["x"]) * (1 / len(b["x"]))).sum(), 8),
    "a guarded length": (lambda w, b: jnp.sin(w * b["x"]).sum() / jnp.maximum(len(b["x"]), 1), 8),
    "a map over the examples": (lambda w, b: lax.map(lambda x: jnp.sin(w * x).sum(), b["x"]).mean(), 8),
    "labels": (of_labels, 8),
    "a class token": (with_class_token, 40),
    "the size as a product": (as_keras_writes_it, 32),
}


def of_x(loss_fn):
    return lambda w, batch: loss_fn(w, batch["x"][:, 0])


OTHERS = {
    "a sum": (of_x(lambda w, x: (w * x).sum()), "a sum over the examples"),
    "a fixed divisor": (of_x(lambda w, x: (w * x).sum() / 8), "a sum over the examples"),
    "pairs": (of_x(lambda w, x: jnp.mean(w * jnp.subtract(*jnp.split(x, 2)))), "meet at"),
    "dice": (of_x(lambda w, y: 1 - 2 * (w * y).sum() / (w * len(y) + y.sum())), "parameters move at"),
    "cox": (of_x(lambda w, x: -(w * x - lax.cumlogsumexp(w * x)).mean()), "meet at"),
    "chosen tokens": (of_x(lambda w, x: (w * x).mean(where=x > jnp.median(x))), "meet at"),
    "a variance": (of_x(lambda w, x: w * x.var()), "meet at"),
    "a maximum": (of_x(lambda w, x: (w * x).max()), "meet"),
    "a branch on the loss": (of_x(lambda w, x: lax.cond((m := (w * x).mean()) > 4, lambda: m / 10, lambda: m)), "meet"),
    "decay by the size": (of_x(lambda w, x: (w * x).mean() + w / len(x)), "divided once"),
    "divided twice": (lambda w, b: over(count)(w, b) / len(b["x"]), "divided once"),
    "a constant above the line": (lambda w, b: ((w * b["x"] * b["mask"]).sum() + w) / count(b), "divided once"),
    "a place": (of_x(lambda w, x: (w * x * 0.5 ** jnp.arange(len(x))).mean()), "place in the batch at"),
    "a place in NumPy": (of_x(lambda w, x: (w * x * 0.5 ** np.arange(len(x))).mean()), "place in the batch at"),
    "a row for each place": (of_x(lambda w, x: (w * x * X.repeat(4)[: len(x)]).mean()), "the batch at"),
    "the length in a term": (of_x(lambda w, x: jnp.sin(w * x / len(x)).mean()), "length of the batch at"),
    "the length as a power": (of_x(lambda w, x: ((w * x) ** len(x)).mean()), "length of the batch at"),
    "the length in a map": (of_x(lambda w, x: lax.map(lambda y: w * y / len(x), x).mean()), "length of the batch"),
    "one more than the length": (of_x(lambda w, x: (w * x).sum() / (len(x) + 1)), "length of the batch at"),
    "one more than the count": (over(lambda b: count(b) + 1), "change a count"),
    "a high floor": (over(lambda b: jnp.maximum(count(b), 64)), "change a count"),
    "a floor under weights": (over(lambda b: jnp.maximum((b["mask"] / 100).sum(), 1)), "change a count"),
    "a threshold": (lambda w, b: jnp.where(count(b) > 3, masked_mean(w, b), 0), "change a count"),
    "two counts": (lambda w, b: masked_mean(w, b) + next_tokens(w, b), "different counts at"),
    "a count and the length": (lambda w, b: masked_mean(w, b) + (w * b["x"]).mean(), "different counts at"),
    "a test of another count": (lambda w, b: jnp.where(count(b) > 0, (w * b["x"]).mean(), 0), "divided once"),
    "a count for each trip": (lambda w, b: lax.map(lambda x: jnp.mean(w * x, where=x > 0), b["x"].T).sum(), "counts"),
    "a count with a gradient": (lambda w, b: b["x"].sum() / straight_through(w * b["x"]).sum(), "parameters move"),
}


def in_a_window(grad_fn, w, batch, *args, first=4, **keywords):
    """Return the gradient of two calls, of the first examples and of the others."""
    tx = accumax.accumulate(SGD, 2)
    step, after, state = jax.jit(make_step(grad_fn, tx)), w, tx.init(w)
    for part in (slice(first), slice(first, None)):
        after, state, _ = step(after, state, *jax.tree.map(lambda x, part=part: x[part], (batch, *args)), **keywords)
    return optax.tree.sub(w, after), state


def on_four_devices():
    return jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,)))


@pytest.mark.parametrize("name", OTHERS)
def test_a_loss_that_is_no_mean_is_exact_in_one_call_and_refused_where_calls_are_joined(name):
    loss_fn, message = OTHERS[name]
    assert_close(jax.jit(batch_grad(loss_fn, microbatch_size=2))(0.5, MASKED)[0], jax.grad(loss_fn)(0.5, MASKED))
    with pytest.raises(ValueError, match=message):
        in_a_window(batch_grad(loss_fn, mean_over=count), 0.5, MASKED)
    with pytest.raises(ValueError, match=message):
        batch_grad(loss_fn, select=accumax.hardest(2))(0.5, MASKED)
    with on_four_devices(), pytest.raises(ValueError, match=message):
        batch_grad(loss_fn, axis_name="data")(0.5, jax.tree.map(lambda x: jnp.concatenate([x, x]), MASKED))


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_weighed_by_its_own_count_however_it_is_written(name):
    loss_fn, weight = MEANS[name]
    loss, expected = jax.jit(jax.value_and_grad(loss_fn))(0.5, MASKED)
    grads, info = jax.jit(batch_grad(loss_fn, microbatch_size=3))(0.5, MASKED)
    assert_close((grads, info.weight), (expected, weight))
    assert_close(in_a_window(batch_grad(loss_fn), 0.5, MASKED, first=1)[0], expected)
    with on_four_devices():  # One device has nothing but padding.
        grads, info = jax.jit(batch_grad(loss_fn, axis_name="data"))(0.5, MASKED)
    assert_close((grads, info.loss, info.weight), (expected, loss, weight))


def test_a_count_that_is_declared_is_not_believed_where_the_loss_is_read():
    for mean_over in (count, "examples", lambda batch: batch["mask"].mean()):
        found = in_a_window(batch_grad(next_tokens, mean_over=mean_over), 0.5, MASKED)[0]
        assert_close(found, jax.grad(next_tokens)(0.5, MASKED))


def test_a_mean_of_tokens_that_is_declared_to_be_of_examples_is_weighed_by_those():
    assert batch_grad(lambda w, x: (w * x).mean(), mean_over="examples")(1.0, MASKED["x"])[1].weight == 8


@pytest.mark.parametrize("select", [accumax.hardest(3), accumax.hardest(7)], ids=["three", "more than have tokens"])
def test_a_selection_takes_a_masked_mean_apart(select):
    loss_fn = lambda w, b: (z_loss(w, b), {"tokens": count(b), "mean": masked_mean(w, b), "first": b["x"][:, 0]})
    grads, info = jax.jit(batch_grad(loss_fn, has_aux=True, select=select, microbatch_size=2))(0.5, MASKED)
    alone = np.array([z_loss(0.5, jax.tree.map(lambda x, i=i: x[i : i + 1], MASKED)) for i in range(8)])
    hardest = [i for i in np.argsort(-alone) if MASKED["mask"][i].any()][: len(info.losses)]
    chosen = jax.tree.map(lambda x: x[np.array(hardest)], MASKED)
    aux = info.aux | {"first": info.aux["first"][: len(hardest)]}
    assert_close(((info.loss, aux), grads), jax.value_and_grad(loss_fn, has_aux=True)(0.5, chosen))
    assert info.weight == count(chosen)


def test_a_selection_gives_each_example_of_a_scalar_loss_its_own_dropout_mask():
    loss_fn = lambda w, x, key: (w * x * jax.random.uniform(key, x.shape)).mean()
    info = batch_grad(loss_fn, select=accumax.hardest(4))(1.0, jnp.ones(8), key=jax.random.key(0))[1]
    assert len(set(info.losses.tolist())) == 4
    with pytest.raises(ValueError, match="Pass its key as key="):
        batch_grad(functools.partial(loss_fn, key=jax.random.key(0)), select=accumax.hardest(4))(1.0, jnp.ones(8))


def test_a_mask_that_the_loss_draws_is_counted():
    def loss_fn(w, x, key):
        return (w * x).mean(where=(mask := jax.random.bernoulli(key, 0.5, x.shape))), mask.sum()

    for size in (1, 8):
        info = jax.jit(batch_grad(loss_fn, has_aux=True))(1.0, jnp.ones((size, 32)), key=jax.random.key(0))[1]
        assert info.weight == info.aux


def test_a_window_reads_a_loss_whose_labels_come_after_the_batch():
    loss_fn = lambda w, x, mask: masked_mean(w, {"x": x, "mask": mask})
    args = MASKED["x"], MASKED["mask"]
    assert_close(in_a_window(batch_grad(loss_fn), 0.5, *args)[0], jax.grad(loss_fn)(0.5, *args))
    with pytest.raises(ValueError, match="divided once"):
        in_a_window(batch_grad(lambda w, x, mask: loss_fn(w, x, mask) / len(x)), 0.5, *args)


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 2, "remat": True, "sparse": "table"}], ids=str)
def test_a_windowed_step_traces_its_loss_twice(options):
    lengths, tx, params = [], accumax.accumulate(SGD, 2), {"table": jnp.ones(5), "w": 0.5}

    def loss_fn(params, batch):
        lengths.append(len(batch["x"]))
        return masked_mean(jax.nn.relu(params["w"] * params["table"][batch["mask"].sum(1, keepdims=True)]), batch)

    jax.jit(make_step(batch_grad(loss_fn, **options), tx)).lower(params, tx.init(params), MASKED)
    assert lengths == [8, 16]


def test_a_backward_rule_may_close_over_the_batch():
    def loss_fn(w, batch):
        masked_cotangent = jax.custom_vjp(lambda x: x)
        masked_cotangent.defvjp(lambda x: (x, None), lambda _, g: (g * batch["mask"],))
        return masked_cotangent(w * batch["x"]).mean()

    assert_close(in_a_window(batch_grad(loss_fn, microbatch_size=2), 0.5, MASKED)[0], jax.grad(loss_fn)(0.5, MASKED))


def test_a_window_reads_a_loss_that_takes_only_one_size():
    loss_fn = lambda w, x: (w * x).reshape(4, 2, 2).mean()
    assert_close(in_a_window(batch_grad(loss_fn), 0.5, MASKED["x"])[0], MASKED["x"].mean())


def test_a_device_that_counts_nothing_keeps_its_gradient():
    with on_four_devices():
        grads, info = jax.jit(batch_grad(per_box, axis_name="data"))(1.0, jnp.array([1, 1, 0, 0, 2, 0, 0, 0]))
    assert (grads, info.weight) == (2, 4)


def test_a_loss_may_add_up_its_sum_and_its_count_over_the_devices_but_not_its_means():
    pooled = lambda w, b: lax.psum((w * b["x"] * b["mask"]).sum(), "data") / lax.psum(count(b), "data")
    with on_four_devices():
        grads, info = jax.jit(batch_grad(pooled, axis_name="data"))(0.5, MASKED)
        with pytest.raises(ValueError, match="meet at"):
            batch_grad(lambda w, b: lax.pmean(masked_mean(w, b), "data"), axis_name="data")(0.5, MASKED)
    assert_close((grads, info.weight), (jax.grad(masked_mean)(0.5, MASKED), TOKENS))


@pytest.mark.parametrize("name", ["scanned", "remat", "dpo", "diffusion", "pinn", "gradient_penalty"])
def test_a_window_takes_real_models(name):
    loss_fn, params, batch = losses.MEANS[name](4)
    tx = accumax.accumulate(SGD, 2)
    step = make_step(batch_grad(loss_fn, has_aux=True), tx)
    assert jax.eval_shape(step, params, tx.init(params), batch)[2].loss.shape == ()


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda w, batch: w * batch["x"] @ batch["x"].T, "meet at"),
        (lambda w, batch: w * batch["x"].T, "is not the examples"),
        (lambda w, batch: w * batch["x"] / len(batch["x"]), "length of the batch"),
        (lambda w, batch: w * batch["x"] / count(batch), "meet"),
        (lambda w, batch: w * batch["x"][:, 0] * jnp.arange(len(batch["x"])), "place in the batch"),
    ],
)
def test_a_window_refuses_losses_of_examples_that_are_not_their_own(loss_fn, message):
    with pytest.raises(ValueError, match=message):
        in_a_window(batch_grad(loss_fn), 0.5, MASKED)


@pytest.mark.parametrize("options", [{"coupled": True}, {"exact": False}], ids=str)
def test_a_call_that_is_declared_a_batch_of_its_own_is_one(options):
    loss_fn = lambda w, x: w * x.var()
    assert_close(in_a_window(batch_grad(loss_fn, mean_over="examples", **options), 1.0, X)[0], 1.25)
    with pytest.raises(ValueError, match="must know what each one weighs"):
        in_a_window(batch_grad(loss_fn, **options), 1.0, X)


def test_a_window_sees_through_a_wrapper_around_the_gradient_function():
    grad_fn = jax.jit(batch_grad(lambda w, x: w * x.var()))
    grad_fn(0.5, X[:4])
    with pytest.raises(ValueError, match="with a window"):
        in_a_window(grad_fn, 0.5, X)


@pytest.mark.parametrize("follows", [lambda x: 1.0, jnp.mean, jnp.sum])
def test_a_state_that_the_loss_does_not_read_excuses_nothing(follows):
    grad_fn = batch_grad(lambda w, x, state: (w * x.var(), state + follows(x)), mean_over="examples", has_state=True)
    with pytest.raises(ValueError, match="meet at"):
        in_a_window(grad_fn, 1.0, X, state=0.0)


def test_a_state_that_counts_tokens_leaves_a_masked_mean_its_weight():
    grad_fn = batch_grad(
        lambda w, b, state: (masked_mean(w, b), state + count(b)), mean_over="examples", has_state=True
    )
    assert_close(in_a_window(grad_fn, 0.5, MASKED, state=0)[0], jax.grad(masked_mean)(0.5, MASKED))


@pytest.mark.parametrize("is_masked", [False, True])
def test_batch_norm_takes_the_statistics_of_its_call_and_the_rest_is_read(is_masked):
    norm = linen.BatchNorm(use_running_average=False, use_bias=False, use_scale=False)

    def loss_fn(w, batch, state, end=masked_mean):
        x, state = norm.apply(state, batch["x"] + w, mask=batch["x"] > -1 if is_masked else None, mutable=True)
        return end(w, batch | {"x": jnp.sin(x)}), state

    state, halves = norm.init({}, MASKED["x"]), [jax.tree.map(lambda x, i=i: x[i : i + 4], MASKED) for i in (0, 4)]
    grads = jnp.array([jax.grad(loss_fn, has_aux=True)(0.5, x, state)[0] for x in halves])
    found = in_a_window(batch_grad(loss_fn, has_state=True), 0.5, MASKED, state=state)[0]
    assert_close(found, jnp.average(grads, weights=jnp.array(list(map(count, halves)))))
    spread = functools.partial(loss_fn, end=lambda w, batch: batch["x"].std())
    with pytest.raises(ValueError, match="meet at"):
        in_a_window(batch_grad(spread, has_state=True), 0.5, MASKED, state=state)


def test_a_selection_refuses_examples_that_meet():
    with pytest.raises(ValueError, match=r"meet at .*test_undeclared.py.*select="):
        batch_grad(lambda w, x: w * (x - x.mean()), select=accumax.hardest(2))(1.0, X)


def test_a_call_that_counts_nothing_but_has_a_gradient_is_right_alone():
    grad_fn = batch_grad(per_box, microbatch_size=1)
    assert (grad_fn(1.0, BOXES)[0], grad_fn(1.0, 0 * BOXES)[0]) == (2, 4)


WINDOWS = {
    "alone": lambda: accumax.accumulate(SGD, 2),
    "in a chain": lambda: optax.chain(optax.identity(), accumax.accumulate(SGD, 2)),
    "nested": lambda: accumax.accumulate(accumax.accumulate(SGD, 2), 1),
    "that checks for NaN": lambda: accumax.accumulate(SGD, 2, skip_nonfinite=True),
    "on devices": lambda: accumax.accumulate(SGD, 2, axis_name="data"),
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("boxes", [[1, 2, 0, 0, 0, 0, 0, 0], [0] * 8], ids=["an empty call", "an empty window"])
def test_a_call_that_counts_nothing_keeps_its_gradient_in_a_window(window, boxes):
    tx, w, boxes, on_devices = WINDOWS[window](), 1.0, jnp.array(boxes), window == "on devices"
    step = jax.jit(make_step(batch_grad(per_box, microbatch_size=1, axis_name="data" if on_devices else None), tx))
    with on_four_devices() if on_devices else contextlib.nullcontext():
        state = tx.init(w)
        for part in np.split(np.array(boxes), 2):
            w, state, _ = step(w, state, part)
    assert_close(1 - w, jax.grad(per_box)(1.0, boxes))
    if window == "alone":
        assert_close(accumax.last_window(state).value, per_box(1.0, boxes))


def total(w, batch):
    return jnp.sin(w * batch["x"]).sum()


def in_float16(w, batch):
    return (jnp.float16(w) * batch["x"].astype(jnp.float16)).astype(jnp.float32).sum()


def in_a_scan(w, batch):
    n = batch["boxes"].sum()
    return lax.scan(lambda loss, k: (loss + total(k * w, batch) / n, None), 0.0, jnp.arange(2.0))[0]


@jax.custom_vjp
def with_half_the_gradient(w):
    return w


with_half_the_gradient.defvjp(lambda w: (w, None), lambda _, ct: (ct / 2,))


def in_a_branch(index, w, batch):
    """Only the branch that is taken is not masked."""
    branches = [lambda terms: terms * batch["boxes"]] * 2
    branches[index] = lambda terms: terms
    return lax.switch(index, branches, jnp.sin(w * batch["x"])).sum() / batch["boxes"].sum()


UNMASKED = {
    "one quotient": lambda w, b: total(w, b) / b["boxes"].sum(),
    "terms that add up to 0": lambda w, b: total(w - 1, b) / b["boxes"].sum(),
    "beside 0/0": lambda w, b: total(w, b) / b["boxes"].sum() + (w * b["boxes"]).sum() / b["boxes"].sum(),
    "each term divided": lambda w, b: (w * (b["x"] - 2) * b["boxes"].sum().astype(float) ** -1).sum(),
    "multiples of the count": lambda w, b: (
        total(w, b) / (3 * b["boxes"].sum()) + total(w * w, b) / jnp.broadcast_to(b["boxes"], (2, len(b["x"]))).sum()
    ),
    "a quotient of means": lambda w, b: (w * b["x"]).mean() / b["boxes"].mean(),
    "one of two guarded": lambda w, b: total(w, b) / (n := b["boxes"].sum()) + total(-w, b) / (2 * jnp.maximum(n, 1)),
    "beside a decay": lambda w, b: total(w, b) / b["boxes"].sum() + w**2,
    "an epsilon beside a decay": lambda w, b: total(w, b) / (b["boxes"].sum() + 1e-6) + w**2,
    "float16 over an epsilon": lambda w, b: in_float16(w, b) / (b["boxes"].sum() + 1e-6),
    "float16 beside a decay": lambda w, b: in_float16(w, b) / b["boxes"].sum() + w**2,
    "inside calls": jax.jit(jax.checkpoint(lambda w, b: total(w, b) / b["boxes"].sum())),
    "inside a scan": in_a_scan,
    "in the first branch": lambda w, b: in_a_branch(0, w, b),
    "in the second branch": lambda w, b: in_a_branch(1, w, b),
    "with a rule of the user's": lambda w, b: total(with_half_the_gradient(w), b) / b["boxes"].sum(),
}
NO_BOXES_AT_FIRST = {"boxes": np.array([0, 0, 0, 0, 1, 2, 1, 4]), "x": np.float32([1, 2, -1, 3, 1, 2, 3, 4])}


@pytest.mark.parametrize("name", UNMASKED)
@pytest.mark.parametrize("joined", ["a call of one", "a call of four", "devices"])
def test_terms_over_a_count_of_0_are_kept(name, joined):
    loss_fn, batch = UNMASKED[name], NO_BOXES_AT_FIRST
    if joined == "devices":
        with on_four_devices():
            found = jax.jit(batch_grad(loss_fn, axis_name="data"))(1.0, batch)[0]
    else:
        found = in_a_window(batch_grad(loss_fn), 1.0, batch, first=1 if joined == "a call of one" else 4)[0]
    assert_close(found, jax.grad(loss_fn)(1.0, batch), rtol=2e-3 if "float16" in name else 1e-5)


@pytest.mark.parametrize("name", ["one quotient", "beside a decay", "one of two guarded", "masked"])
@pytest.mark.parametrize("boxes", [NO_BOXES_AT_FIRST["boxes"], np.zeros(8, int)], ids=["some devices", "all devices"])
def test_a_metric_keeps_the_terms_of_devices_that_count_nothing(name, boxes):
    def loss_fn(w, batch):
        n, terms = batch["boxes"].sum(), total(w, batch)
        loss = UNMASKED.get(name, lambda w, b: (w * b["boxes"]).sum() / n)(w, batch)
        aux = {"guarded": terms / jnp.maximum(n, 1), "masked": 1 - (w * batch["boxes"]).sum() / jnp.maximum(n, 1)}
        return loss, (aux | {"loss": loss, "unguarded": terms / n} if boxes.any() else aux["guarded"])

    batch = NO_BOXES_AT_FIRST | {"boxes": boxes}
    with on_four_devices():
        info = jax.jit(batch_grad(loss_fn, has_aux=True, axis_name="data"))(1.0, batch)[1]
    assert_close(info.aux, jax.jit(loss_fn)(1.0, batch)[1])


def test_a_metric_whose_terms_a_device_would_lose_is_refused_unless_it_is_named():
    loss_fn = lambda w, boxes: (per_box(w, boxes), {"share": jnp.where(boxes.sum() > 0, per_box(w, boxes), 0)})
    with on_four_devices():
        with pytest.raises(ValueError, match=r"terms of aux\['share'\] are not masked"):
            batch_grad(loss_fn, has_aux=True, axis_name="data")(1.0, BOXES)
        named = batch_grad(loss_fn, has_aux=True, axis_name="data", aux_reduction={"share": "mean"})
        assert jax.jit(named)(1.0, BOXES)[1].aux["share"] == 1


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("empty", [0, 1], ids=["padding", "terms"])
def test_every_window_takes_an_unguarded_count_of_0(window, empty):
    loss_fn, batch = UNMASKED["beside a decay"], NO_BOXES_AT_FIRST | {"x": np.float32([empty] * 4 + [1] * 4)}
    tx, w, on_devices = WINDOWS[window](), 1.0, window == "on devices"
    step = jax.jit(make_step(batch_grad(loss_fn, microbatch_size=1, axis_name="data" if on_devices else None), tx))
    with on_four_devices() if on_devices else contextlib.nullcontext():
        state = tx.init(w)
        for part in (slice(4), slice(4, None)):
            w, state, _ = step(w, state, {name: x[part] for name, x in batch.items()})
    assert_close(1 - w, jax.grad(loss_fn)(1.0, batch))


@pytest.mark.parametrize("sparse", [None, True])
def test_a_device_that_would_divide_by_0_keeps_its_rows(sparse):
    loss_fn, table, boxes = lambda table, boxes: table[boxes].sum() / boxes.sum(), jnp.ones(4), jnp.arange(4)
    with on_four_devices():
        grads, info = jax.jit(batch_grad(loss_fn, sparse=sparse, axis_name="data"))(table, boxes)
    assert_close((info.loss, dense(grads)), jax.value_and_grad(loss_fn)(table, boxes))


def test_a_call_by_itself_reports_an_infinite_loss():
    assert batch_grad(lambda w, boxes: (w + 0 * boxes).sum() / boxes.sum())(1.0, 0 * BOXES)[1].loss == jnp.inf


@pytest.mark.parametrize("options", [{}, {"coupled": True, "mean_over": jnp.sum}], ids=["read", "declared"])
@pytest.mark.parametrize("boxes", [BOXES, 0 * BOXES, -BOXES], ids=["positive", "zero", "negative"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["direct", "wrapped"])
def test_a_window_of_one_call_runs_whatever_it_counts(options, boxes, wrap):
    loss_fn, tx = lambda w, boxes: per_box(w, boxes) + w**2, accumax.accumulate(SGD, 1)
    w, _, _ = jax.jit(make_step(wrap(batch_grad(loss_fn, **options)), tx))(1.0, tx.init(1.0), boxes)
    assert_close(1 - w, jax.grad(loss_fn)(1.0, boxes))


@pytest.mark.parametrize("guard", [0, 1e-9], ids=["0/0", "0"])
def test_a_window_of_one_call_of_padding_makes_no_update(guard):
    loss_fn, tx = lambda w, mask: (w * mask).sum() / (mask.sum() + guard), accumax.accumulate(optax.adamw(1.0), 1)
    w, state, _ = make_step(batch_grad(loss_fn), tx)(1.0, tx.init(1.0), jnp.zeros(2))
    assert (w, accumax.has_updated(state)) == (1, False)


def test_terms_that_a_declared_count_of_0_drops_are_counted_as_skipped():
    found, state = in_a_window(batch_grad(per_box, coupled=True, mean_over=jnp.sum), 1.0, jnp.array([0, 0, 1]), first=2)
    assert (found, accumax.last_window(state).skipped) == (1, 1)


@pytest.mark.parametrize(
    ("loss_fn", "inner", "every_k", "message"),
    [
        (lambda w, boxes: w * boxes.std(), accumax.accumulate, 1, "meet"),
        (per_box, accumax.MultiSteps, 1, "mean of means"),
        (per_box, optax.MultiSteps, 2, "mean of means"),
    ],
)
def test_a_window_inside_another_is_checked_too(loss_fn, inner, every_k, message):
    tx = accumax.accumulate(inner(SGD, 2), every_k)
    with pytest.raises(ValueError, match=message):
        make_step(batch_grad(loss_fn), tx)(1.0, tx.init(1.0), BOXES)


@pytest.mark.parametrize("max_rows", [None, {"table": 8}])
def test_a_call_that_counts_nothing_keeps_its_rows(max_rows):
    def loss_fn(params, boxes):
        return jnp.square(params["table"][boxes]).sum() / jnp.maximum(boxes.sum(), 1)

    params, grad_fn = {"table": normal(0, 64, 2)}, batch_grad(loss_fn, sparse="table")
    tx = accumax.accumulate(accumax.sparse_rows(SGD), 2, max_rows=max_rows)
    step, after, state = jax.jit(make_step(grad_fn, tx)), params, tx.init(params)
    for part in jnp.split(BOXES, 2):
        after, state, _ = step(after, state, part)
    assert_close(optax.tree.sub(params, after), jax.grad(loss_fn)(params, BOXES))


def test_devices_that_pool_a_count_of_nothing_share_its_floor():
    pooled = lambda w, boxes: lax.psum((w + 0 * boxes).sum(), "data") / jnp.maximum(lax.psum(boxes.sum(), "data"), 1)
    with on_four_devices():
        assert jax.jit(batch_grad(pooled, axis_name="data"))(1.0, jnp.zeros(8, int))[0] == 8


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, boxes: per_box(w, boxes) + w**2,
        lambda w, boxes: jnp.where(boxes.sum() > 0, (w + 0 * boxes).sum() / boxes.sum(), 0),
        lambda w, boxes: w * jnp.cos(boxes).sum() / jnp.maximum(boxes.sum(), 1) + w**2,
        lambda w, boxes: (w * (jnp.arange(-1, 2) < boxes[:, None])).sum() / jnp.maximum(boxes.sum(), 1) + w**2,
        lambda w, boxes: per_box(w, boxes) + (w + 0 * boxes).sum() / jnp.maximum(3 * boxes.sum(), 1),
        lambda w, boxes: (w + 0 * boxes).sum() / (w * boxes.sum()),
        lambda w, boxes: lax.cond(w > 0, jnp.divide, lambda *_: 0.0, (w + 0 * boxes).sum(), 1.0 * boxes.sum()),
        lambda w, boxes: jnp.float16((w + 0 * boxes).sum() / boxes.sum()) + jnp.float16(w**2),
    ],
    ids=[
        "beside a decay",
        "set to 0",
        "a sum of the data alone",
        "more places than the length",
        "two floors",
        "an unknown multiple",
        "inside a branch",
        "a quotient in float16",
    ],
)
def test_terms_that_a_call_with_no_count_would_lose_are_refused(loss_fn):
    with pytest.raises(ValueError, match="not masked by what it counts"):
        in_a_window(batch_grad(loss_fn), 1.0, BOXES, first=2)
    with on_four_devices(), pytest.raises(ValueError, match="not masked by what it counts"):
        batch_grad(loss_fn, axis_name="data")(1.0, BOXES)


@pytest.mark.parametrize("loss_fn", [per_box, lambda w, boxes: (w + 0 * boxes).sum() / boxes.sum()])
def test_a_selection_refuses_terms_that_an_example_with_no_count_would_lose(loss_fn):
    with pytest.raises(ValueError, match="would never be trained on"):
        batch_grad(loss_fn, select=accumax.hardest(4))(1.0, BOXES)


MASKINGS = {
    "a product": lambda x, y: (x * (y != 0), y != 0),
    "a choice": lambda x, y: (jnp.where(y > 0, x, 0), y > 0),
    "an ignored label": lambda x, y: (jnp.where(y == 0, 0, x), y != 0),
    "a mask of the padding": lambda x, y: (jnp.where(padding := y < 1, 0, x), ~padding),
    "inside a square": lambda x, y: ((x * y) ** 2, y),
    "weights whose support is counted": lambda x, y: (x * y, y != 0),
    "a matrix product": lambda x, y: (jnp.einsum("et,et->e", x, y.astype(float)), y),
    "a mask made from the lengths": lambda x, y: (x * (jnp.arange(x.shape[1]) < (n := y.sum(axis=1))[:, None]), n),
    "the support of a mask that is made twice": lambda x, y: (x * (y > 0), (y > 0) != 0),
    "a test for NaN, as in nanmean": lambda x, y: (
        jnp.where(jnp.isnan(z := jnp.where(y, x, jnp.nan)), 0, z),
        ~jnp.isnan(z),
    ),
    "a narrower mask": lambda x, y: (x[:, 1:] * ((y > 0) & (x < 9))[:, 1:], y > 0),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_a_masked_mean_beside_a_decay_may_have_a_call_of_padding(name):
    def loss_fn(w, batch):
        terms, counted = MASKINGS[name](jnp.sin(w * batch["x"]), batch["mask"].astype(int))
        return terms.sum() / jnp.maximum(counted.sum(), 1) + w**2

    batch = MASKED | {"mask": MASKED["mask"].at[:4].set(False)}
    found, state = in_a_window(batch_grad(loss_fn), 0.5, batch)
    assert_close((found, accumax.last_window(state).skipped), (jax.grad(loss_fn)(0.5, batch), 0))
    assert_close(batch_grad(loss_fn, select=accumax.hardest(8))(0.5, batch)[0], found)


def test_a_key_that_the_loss_closes_over_and_labels_after_the_batch():
    noise = lambda x: jax.random.normal(jax.random.key(0), x.shape)
    grads, info = batch_grad(lambda w, x, y: w * noise(x) * y, microbatch_size=2)(1.0, X, X + 1)
    assert_close((grads, info.losses), ((noise(X) * (X + 1)).mean(), noise(X) * (X + 1)))


def test_weights_mask_the_losses_of_examples_that_meet_and_padding_may_hold_nan():
    loss_fn, weights = lambda w, x: jnp.sin(w * (x - x.mean())), jnp.array([1, 0, 2, 0])
    found = batch_grad(loss_fn, microbatch_size=1)(1.0, jnp.array([1, 5, 3, jnp.nan]), weights=weights)[0]
    assert_close(found, jax.grad(lambda w: jnp.average(loss_fn(w, jnp.array([1.0, 5, 3, 0])), weights=weights))(1.0))


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("way", ["after the batch", "closed over", "beside examples that meet"])
def test_padding_may_hold_nan_outside_the_batch(way, size):
    x, y, weights = X[:4], jnp.array([1, jnp.nan, 3, 4]), jnp.array([1, 0, 1, 1])
    loss_fn = lambda w, x, y=y: (w * (x - x.mean() if "meet" in way else x) - y) ** 2
    found = jax.jit(batch_grad(loss_fn, microbatch_size=size))(1.0, x, *[y] * (way != "closed over"), weights=weights)
    assert_close(found[0], jax.grad(lambda w: jnp.average(loss_fn(w, x, jnp.nan_to_num(y)), weights=weights))(1.0))


def metrics_of(x):
    return {"count": (x > 1).sum(), "largest": x.max(), "least": x.min(), "mean": x.mean()}


def test_a_plain_sum_or_extreme_in_the_aux_is_not_averaged():
    grad_fn = lambda **options: batch_grad(
        lambda w, x: (w * x, metrics_of(x)), has_aux=True, microbatch_size=1, **options
    )
    assert_close(grad_fn()(1.0, X)[1].aux, metrics_of(X))
    assert_close(grad_fn()(1.0, X, weights=X % 3 > 0)[1].aux, metrics_of(X[X % 3 > 0]))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        assert_close(jax.jit(grad_fn(axis_name="data"))(1.0, jnp.arange(8.0))[1].aux, metrics_of(jnp.arange(8.0)))
        with pytest.raises(ValueError, match="is no sum, extreme or mean"):
            batch_grad(lambda w, x: (w * x, x.std()), has_aux=True, axis_name="data")(1.0, jnp.arange(8.0))
