import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accumax
from accumax import batch_grad, hardest
from tests.helpers import assert_close, normal, scratch

NAN = float("nan")


def linear(w, x):
    """At w = 1, each example's loss and gradient are its value."""
    return w * x


def run(values, loss_fn=linear, weights=None, dtype=jnp.float32, **options):
    weights = None if weights is None else jnp.asarray(weights)
    grad_fn = jax.jit(batch_grad(loss_fn, **options))
    return grad_fn(jnp.ones((), dtype), jnp.asarray(values, dtype), weights=weights)


@pytest.mark.parametrize(
    ("values", "options", "mean"),
    [
        pytest.param([9, 8, 1, 2], {"select": hardest(2), "microbatch_size": 2}, 8.5, id="top k over the batch"),
        pytest.param([3, 1], {"select": hardest(3)}, 2, id="k above the batch"),
        pytest.param([NAN, 2, 1], {"select": hardest(1)}, 2, id="NaN does not rank first"),
        pytest.param([NAN, 2, 4], {"select": hardest(3), "microbatch_size": 2}, 3, id="NaN as filler"),
        pytest.param([1, 3, NAN, NAN], {"weights": [1, 1, 0, 0], "microbatch_size": 2}, 2, id="only padding"),
        pytest.param([NAN, 3, 1, NAN], {"weights": [False, True, True, False]}, 2, id="padding among real"),
        pytest.param(range(10), {"microbatch_size": 4}, 4.5, id="batch not divisible"),
        pytest.param([1] * 1024, {"microbatch_size": 1, "dtype": jnp.bfloat16}, 1, id="bfloat16 mean"),
        pytest.param([1] * 9, {"microbatch_size": 3, "dtype": jnp.bfloat16}, 1, id="bfloat16 thirds"),
        pytest.param([20] * 4096, {"dtype": jnp.float16}, 20, id="float16 sum of a microbatch"),
        pytest.param(
            [1, 1], {"weights": [2.0**30, 1], "microbatch_size": 1, "dtype": jnp.float16}, 1, id="huge weight"
        ),
        pytest.param([NAN, 1], {"weights": [0, 0]}, 0, id="nothing to weigh"),
        pytest.param([NAN, 1], {"weights": [0, 0], "select": hardest(1)}, 0, id="nothing valid"),
        pytest.param([9, 5, 1], {"weights": [0, 1, 3], "select": hardest(2)}, 2, id="weightless is not chosen"),
        pytest.param([], {"microbatch_size": 2, "weights": []}, 0, id="empty batch"),
    ],
)
def test_known_batches(values, options, mean):
    grad, info = run(list(values), **options)
    assert (grad, info.loss, grad.dtype) == (mean, mean, jnp.float32)


def test_nothing_eligible_gives_zeros():
    grad, info = run([0, 0, 0], select=hardest(2, min_loss=0))
    assert (grad, info.loss, info.weight, info.selection.num_eligible) == (0, 0, 0, 0)


def test_the_nan_gradient_of_an_unchosen_example_reaches_nothing():
    root = lambda w, x: jnp.sqrt(w * x)  # At x = 0 the loss is finite and its gradient is not.
    assert run([0, 4, 0], root, select=hardest(2, min_loss=0))[0] == 1
    assert run([0, 4, 0], root, weights=[0, 1, 0])[0] == 1


def test_divergence_is_not_hidden_by_selection():
    grad, info = run([NAN, NAN], select=hardest(1))
    assert jnp.isnan(info.loss)
    assert (grad, info.weight, info.selection.num_nonfinite) == (0, 0, 2)


@pytest.mark.parametrize("select", [None, hardest(1)])
@pytest.mark.parametrize("bad", [-1.0, NAN, float("inf")])
def test_a_bad_weight_makes_everything_nan(bad, select):
    grad, info = run([5, 1], weights=[1.0, bad], select=select)
    assert jnp.isnan(jnp.stack([grad, info.loss, info.weight])).all()


@pytest.mark.parametrize("seed", range(12))
def test_any_split_weights_and_k_give_the_float64_answer(seed):
    rng = np.random.default_rng(seed)
    n, tokens = int(rng.integers(2, 20)), 3
    x, y, w = rng.normal(size=(n, tokens, 4)), rng.normal(size=(n, tokens)), rng.normal(size=4)
    shape = [None, (n,), (n, tokens)][seed % 3]
    weights = None if shape is None else rng.uniform(0.1, 3, shape) * (rng.random(shape) > 0.3)
    k = int(rng.integers(1, n + 3)) if seed % 2 else None
    sizes = {"microbatch_size": int(rng.integers(1, n + 2)), "scoring_size": k and int(rng.integers(1, n + 2))}

    errors = x @ w - y
    each = np.ones((n, tokens)) * (1 if weights is None else weights.reshape(n, -1))
    real = np.flatnonzero(each.any(1))
    scores = (each * errors**2).sum(1)[real] / each.sum(1)[real]
    rows = np.arange(n) if k is None else real[np.argsort(-scores)][:k]
    total = each[rows].sum()

    def loss_fn(params, batch, power):
        errors = batch["x"] @ params["w"] - batch["y"]
        return errors**power, {"errors": errors}

    grad_fn = batch_grad(loss_fn, select=k and hardest(k), has_aux=True, **sizes)
    grads, info = jax.jit(lambda: grad_fn({"w": w}, {"x": x, "y": y}, 2, weights=weights))()
    assert_close(grads["w"], np.einsum("nt,ntd->d", (2 * each * errors)[rows], x[rows]) / total, atol=1e-5)
    assert_close((info.loss, info.weight), ((each * errors**2)[rows].sum() / total, total))
    shown = (errors * each.any(1)[:, None])[rows]
    assert_close((info.losses[: len(rows)], info.aux["errors"][: len(rows)]), (shown**2, shown), atol=1e-5)
    assert k is None or info.selection.indices[info.selection.valid].tolist() == rows.tolist()


def test_batches_of_unequal_length_accumulate_to_the_mean_over_tokens():
    tx = accumax.accumulate(accumax.adagrad(1.0, 0.0, 0.0), 3)
    state = tx.init(1.0)
    for batch in (jnp.array([[4.0]]), jnp.zeros((1, 3))):
        grad, info = batch_grad(linear)(1.0, batch)
        _, state = tx.update(grad, state, weight=info.weight)
    assert state.grad_sum / state.tally.weight_sum == 1


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_every_call_gets_a_key_of_its_own(make_key):
    seen = []

    def loss_fn(w, x, *, key):
        jax.debug.callback(lambda x: seen.append(float(x)), jax.random.uniform(key))
        return w * x

    batch_grad(loss_fn, select=hardest(5), microbatch_size=2, exact=False)(1.0, jnp.ones(5), key=make_key(0))
    jax.effects_barrier()
    assert len(seen) == len(set(seen)) == 6


def test_equal_pieces_get_different_dropout_masks():
    loss_fn = lambda w, x, key: w * x * jax.random.bernoulli(key, 0.5, x.shape)
    _, info = batch_grad(loss_fn, microbatch_size=1)(1.0, jnp.ones((2, 64)), key=jax.random.key(0))
    assert (info.losses[0] != info.losses[1]).any()


def test_state_is_carried_through_the_pieces_and_scoring_leaves_no_trace():
    def loss_fn(w, x, *, state):
        return w * x, x, {"digits": 10 * state["digits"] + x.mean(), "calls": state["calls"] + 1}

    state, x = {"digits": 0.0, "calls": 0}, jnp.array([1.0, 3.0, 4.0, 6.0, 7.0])
    options = {"microbatch_size": 2, "has_aux": True, "has_state": True, "exact": False}
    assert batch_grad(loss_fn, **options)(1.0, x, state=state)[1].state == {"digits": 257, "calls": 3}
    assert batch_grad(loss_fn, select=hardest(3), **options)(1.0, x, state=state)[1].state == {"digits": 69, "calls": 2}
    padded = batch_grad(loss_fn, **options)(1.0, x, state=state, weights=jnp.array([1, 1, 0, 0, 1]))
    assert padded[1].state["digits"] == 27


def test_scores_and_select_key_reach_the_selector():
    x = jnp.array([1.0, 2.0, 3.0, 4.0])
    assert batch_grad(linear, select=hardest(1))(1.0, x, scores=-x)[0] == 1
    select, key = accumax.random_hard(2), jax.random.key(3)
    assert batch_grad(linear, select=select)(1.0, x, select_key=key)[0] == x[select(x, key=key).indices].mean()


def test_any_callable_can_select():
    def twice_the_last(losses, *, valid=None, key=None):
        return accumax.Selection(jnp.array([2, 2, 0]), jnp.array([True, True, True]), 3, 0)

    assert run([1, 2, 4], select=twice_the_last)[0] == 3


def test_odd_parameters():
    params = {"w": jnp.bfloat16(2), "z": jnp.complex64(1 + 2j), "n": jnp.int32(3), "none": None, "empty": jnp.ones(0)}
    loss_fn = lambda p, x: p["w"] * p["n"] * x + jnp.abs(p["z"]) ** 2
    grads, _ = batch_grad(loss_fn, microbatch_size=2)(params, jnp.ones(3))
    assert_close(grads, {"w": 3, "z": 2 - 4j, "n": 0, "none": None, "empty": jnp.ones(0)})
    assert [grads[name].dtype for name in "wzn"] == [jnp.float32, jnp.complex64, jnp.int32]


def test_under_grad_vmap_and_strict_promotion():
    x, weights = normal(0, 7), jnp.arange(1.0, 8.0)
    loss_fn = lambda w, x: jnp.sin(w * x)
    ours = lambda w, weights: batch_grad(loss_fn, microbatch_size=3)(w, x, weights=weights)[0]
    plain = jax.grad(lambda w, weights: jnp.average(loss_fn(w, x), weights=weights))
    assert_close(jax.grad(ours, (0, 1))(0.5, weights), jax.grad(plain, (0, 1))(0.5, weights))
    assert_close(jax.vmap(ours, (0, None))(x, weights), jax.vmap(plain, (0, None))(x, weights))
    for x64 in (False, True):
        with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            options = {"select": hardest(3, min_loss=0), "microbatch_size": 2, "dtype": jnp.bfloat16}
            assert run([[1, 1], [2, 4], [9, 9]], weights=[1, 1, 0], **options)[0] == 2


@pytest.mark.counts
@pytest.mark.parametrize("select", [None, hardest(16)])
def test_scratch_follows_the_pieces_not_the_batch(select):
    grad_fn = batch_grad(lambda w, x: jnp.tanh(x @ w).sum(-1), microbatch_size=8, select=select)
    batch = jax.ShapeDtypeStruct((4099, 256), jnp.float32)
    used = scratch(lambda w, x, weights: grad_fn(w, x, weights=weights), jnp.ones((256, 16)), batch, jnp.ones(4099))
    assert used < 4099 * 256 * 4 / 20


@pytest.mark.parametrize(
    ("loss_fn", "options", "call", "message"),
    [
        (lambda w, x: (w * x).mean(), {}, {"weights": jnp.ones(4)}, "per-example"),
        (linear, {}, {"select_key": jax.random.key(0)}, "select_key= does nothing"),
        (linear, {"exact": "no"}, {}, "exact='no'"),
        (lambda w, x: (w * x, x), {}, {}, "has_aux=False"),
        (linear, {"has_aux": True}, {}, "must return losses, aux"),
        (
            lambda w, x: (w * x, {"acc": jnp.ones(7)}),
            {"has_aux": True},
            {"weights": jnp.ones(4)},
            r"aux\['acc'\].*per-example",
        ),
        (lambda w, x: (w * x).astype(int), {}, {}, "floating"),
        (linear, {"microbatch_size": 2}, {"batch": {"x": jnp.ones(4), "y": jnp.ones(5)}}, r"\(4,\).*\(5,\)"),
        (linear, {"microbatch_size": 2}, {"batch": {}}, "no leaves"),
        (linear, {}, {"weights": jnp.ones(3)}, r"weights has shape \(3,\)"),
        (linear, {}, {"weights": jnp.ones((4, 2))}, "leading axes"),
        (linear, {}, {"scores": jnp.ones(4)}, "select="),
        (linear, {"select": hardest(1)}, {"scores": jnp.ones(3)}, r"scores has shape \(3,\)"),
        (linear, {}, {"state": 0.0}, "has_state=True"),
        (linear, {"select": accumax.random_hard(1)}, {}, "select_key="),
        (linear, {"select": 3}, {}, "select=3"),
        (linear, {"select": lambda losses, **_: losses}, {}, "Selection"),
        (linear, {"microbatch_size": 0}, {}, "microbatch_size=0"),
        (linear, {"scoring_size": 2}, {}, "scoring_size=2"),
        (linear, {"axis_name": "data"}, {}, "jax.set_mesh"),
    ],
)
def test_bad_input_names_its_cause(loss_fn, options, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        batch_grad(loss_fn, **options)(1.0, **{"batch": jnp.ones(4), **call})
