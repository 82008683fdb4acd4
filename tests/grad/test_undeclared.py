"""Losses that are not what `mean_over` declares: exact in one call, and refused where calls are joined."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import accumax
from accumax import batch_grad, make_step
from tests.helpers import assert_close, normal, through_a_step
from tests.split import losses

SGD, X, Y = optax.sgd(1.0), jnp.arange(8.0), jnp.array([0.0, 0, 1, 1])
MASKED = {"x": normal(0, 8, 4), "mask": jnp.arange(4) < jnp.array([4, 1, 0, 0, 3, 2, 4, 1])[:, None]}
BOXES = jnp.array([1, 1, 0, 0])


def count(batch):
    return batch["mask"].sum()


def masked_mean(w, batch):
    return jnp.mean(w * batch["x"], where=batch["mask"])


def per_box(w, boxes):
    return (w * jnp.ones(len(boxes))).sum() / jnp.maximum(boxes.sum(), 1)


CASES = {
    "a mean over real tokens": (masked_mean, 1.0, MASKED, MASKED["x"][MASKED["mask"]].mean(), "divides by a count"),
    "a sum": (lambda w, x: (w * x).sum(), 1.0, X, 28, "a sum over them"),
    "pairs": (lambda w, x: jnp.mean(w * jnp.subtract(*jnp.split(x, 2))), 1.0, X, -4, "meet at"),
    "class weights": (lambda w, y: jnp.average(w * y, weights=1 + 2 * y), 1.0, Y, 0.75, "divides by a count"),
    "dice": (lambda w, y: 1 - 2 * (w * y).sum() / (w * len(y) + y.sum()), 0.5, Y, -0.5, "meet at"),
    "cox": (lambda w, x: -(w * x - lax.cumlogsumexp(w * x)).mean(), 0.0, X[:4], -0.75, "meet at"),
    "chosen tokens": (lambda w, x: (w * x).mean(where=x > jnp.median(x)), 1.0, X, 5.5, "meet at"),
    "no boxes": (per_box, 1.0, BOXES, 2, "divides by a count"),
    "a variance": (lambda w, x: w * x.var(), 1.0, X, 5.25, "meet at"),
    "a maximum": (lambda w, x: (w * x).max(), 1.0, X, 7, "meet"),
    "a fixed divisor": (lambda w, x: (w * x).sum() / 8, 1.0, X, 3.5, "a sum over them"),
    "decay by the size": (lambda w, x: (w * x).mean() + w / len(x), 1.0, X, 3.625, "not a mean of"),
}


def in_a_window(grad_fn, w, batch, **keywords):
    """Return the gradient of two calls, each with half of the batch."""
    tx = accumax.accumulate(SGD, 2)
    step, after, state = jax.jit(make_step(grad_fn, tx)), w, tx.init(w)
    for i in range(2):
        after, state, _ = step(after, state, jax.tree.map(lambda x, i=i: jnp.split(x, 2)[i], batch), **keywords)
    return optax.tree.sub(w, after), state


@pytest.mark.parametrize("name", CASES)
def test_one_call_is_exact_whatever_is_declared(name):
    loss_fn, w, batch, expected, _ = CASES[name]
    assert_close(jax.jit(batch_grad(loss_fn, microbatch_size=1))(w, batch)[0], expected)
    grad_fn = batch_grad(loss_fn, microbatch_size=2, mean_over="examples")
    assert_close(jax.jit(through_a_step(grad_fn))(w, batch)[0], expected)


@pytest.mark.parametrize("name", CASES)
def test_a_window_and_an_axis_name_refuse_what_they_would_get_wrong(name):
    loss_fn, w, batch, _, message = CASES[name]
    with pytest.raises(ValueError, match=message):
        in_a_window(
            batch_grad(loss_fn, mean_over="examples"), w, jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)
        )
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))), pytest.raises(ValueError, match=message):
        batch_grad(loss_fn, mean_over="examples", axis_name="data")(
            w, jax.tree.map(lambda x: jnp.concatenate([x] * 4), batch)
        )


def z_loss(w, batch):
    mean = lambda x: (x * batch["mask"]).sum() / jnp.maximum(count(batch), 1)
    return mean(jnp.sin(w * batch["x"])) + 0.1 * mean(w**2 * batch["x"]) + w**2


def scanned_sum(w, batch):
    total = lax.scan(
        lambda total, x: (total + (jnp.sin(w * x[0]) * x[1]).sum(), None), 0.0, (batch["x"].T, batch["mask"].T)
    )[0]
    return jnp.where(count(batch) > 0, total / (count(batch) + 1e-9), 0)


@pytest.mark.parametrize(
    ("loss_fn", "mean_over"),
    [
        (masked_mean, count),
        (z_loss, count),
        (scanned_sum, count),
        (lambda w, batch: (jnp.sin(w * batch["x"]) * (batch["mask"] / count(batch))).sum(), count),
        (lambda w, batch: jnp.sin(w * batch["x"]).mean() + w**2, "examples"),
        (lambda w, batch: (jnp.sin(w * batch["x"]) * (1 / len(batch["x"]))).sum(), "examples"),
        (
            lambda w, batch: jnp.sin(w * batch["x"])[jnp.arange(len(batch["x"])), batch["mask"].argmin(1)].mean(),
            "examples",
        ),
        (lambda w, batch: jnp.sin(w * batch["x"]).mean(), lambda batch: batch["x"].size),
    ],
)
def test_a_window_takes_a_true_mean_however_it_is_written(loss_fn, mean_over):
    found = in_a_window(batch_grad(loss_fn, mean_over=mean_over, microbatch_size=3), 0.5, MASKED)[0]
    assert_close(found, jax.grad(loss_fn)(0.5, MASKED))


@pytest.mark.parametrize("name", ["scanned", "remat", "dpo", "diffusion", "pinn", "gradient_penalty"])
def test_a_window_takes_real_models(name):
    loss_fn, params, batch = losses.MEANS[name](4)
    tx, mean_over = accumax.accumulate(SGD, 2), count if name in ("scanned", "remat") else "examples"
    step = make_step(batch_grad(loss_fn, has_aux=True, mean_over=mean_over), tx)
    assert jax.eval_shape(step, params, tx.init(params), batch)[2].loss.shape == ()


@pytest.mark.parametrize(
    ("loss_fn", "mean_over", "message"),
    [
        (masked_mean, None, "returns a scalar, and a window must know"),
        (masked_mean, lambda batch: batch["mask"].mean(), "does not add up"),
        (lambda w, batch: (w * batch["x"]).mean(), count, "not a mean of what mean_over counts"),
        (lambda w, batch: masked_mean(w, batch) + (w * batch["x"]).mean(), count, "meet at"),
        (lambda w, batch: masked_mean(w, batch) + (w * batch["x"]).mean(where=batch["x"] > 0), count, "meet at"),
        (lambda w, batch: w * batch["x"] @ batch["x"].T, None, "meet at"),
        (lambda w, batch: w * batch["x"].T, None, "is not the examples"),
    ],
)
def test_a_window_refuses_other_denominators(loss_fn, mean_over, message):
    with pytest.raises(ValueError, match=message):
        in_a_window(batch_grad(loss_fn, mean_over=mean_over), 0.5, MASKED)


@pytest.mark.parametrize("options", [{"coupled": True}, {"exact": False}, {"has_state": True}], ids=str)
def test_a_call_that_is_declared_a_batch_of_its_own_is_one(options):
    loss_fn = lambda w, x, **state: (w * x.var(), x.mean()) if state else w * x.var()
    keywords = {"state": 0.0} if "has_state" in options else {}
    assert_close(in_a_window(batch_grad(loss_fn, mean_over="examples", **options), 1.0, X, **keywords)[0], 1.25)


def test_a_window_sees_through_a_wrapper_around_the_gradient_function():
    grad_fn = jax.jit(batch_grad(masked_mean))
    grad_fn(0.5, jax.tree.map(lambda x: x[:4], MASKED))
    with pytest.raises(ValueError, match="a window must know"):
        in_a_window(grad_fn, 0.5, MASKED)


def test_a_state_that_only_counts_does_not_declare_that():
    grad_fn = batch_grad(lambda w, x, state: (w * x.var(), state + 1), mean_over="examples", has_state=True)
    with pytest.raises(ValueError, match="meet at"):
        in_a_window(grad_fn, 1.0, X, state=0)


def test_a_selection_refuses_examples_that_meet():
    with pytest.raises(ValueError, match=r"meet at .*test_undeclared.py.*select="):
        batch_grad(lambda w, x: w * (x - x.mean()), select=accumax.hardest(2))(1.0, X)


def test_a_call_that_counts_nothing_but_has_a_gradient_is_right_alone_and_skipped_in_a_window():
    grad_fn = batch_grad(per_box, mean_over=jnp.sum, microbatch_size=1)
    assert (grad_fn(1.0, BOXES)[0], grad_fn(1.0, 0 * BOXES)[0]) == (2, 4)
    assert accumax.last_window(in_a_window(grad_fn, 1.0, BOXES)[1]).skipped == 1


def test_a_key_that_the_loss_closes_over_and_labels_after_the_batch():
    noise = lambda x: jax.random.normal(jax.random.key(0), x.shape)
    grads, info = batch_grad(lambda w, x, y: w * noise(x) * y, microbatch_size=2)(1.0, X, X + 1)
    assert_close((grads, info.losses), ((noise(X) * (X + 1)).mean(), noise(X) * (X + 1)))


def test_weights_mask_the_losses_of_examples_that_meet_and_padding_may_hold_nan():
    loss_fn, weights = lambda w, x: jnp.sin(w * (x - x.mean())), jnp.array([1, 0, 2, 0])
    found = batch_grad(loss_fn, microbatch_size=1)(1.0, jnp.array([1, 5, 3, jnp.nan]), weights=weights)[0]
    assert_close(found, jax.grad(lambda w: jnp.average(loss_fn(w, jnp.array([1.0, 5, 3, 0])), weights=weights))(1.0))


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
