"""What cannot be split: it gets the other remedies, or a message that names the cause. And calls outside `jit`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import accumax
from tests.helpers import AS_FOR_REMAT, ON_A_GPU, assert_close, compiles_of, normal, scratch
from tests.split import losses


def shapes(*each):
    return [jax.ShapeDtypeStruct(x, jnp.float32) for x in each]


def lowered(fn, *args):
    return jax.jit(fn).lower(*args)


def test_a_loss_whose_activations_are_no_larger_than_its_batch_is_split():
    grad = jax.value_and_grad(lambda w, x: jnp.tanh(x @ w).std())
    assert scratch(accumax.microbatch(grad, 1, 32), *shapes((512, 512), (65536, 512))) < 8 * 2**20


def network(w, points):
    return jnp.tanh(jnp.tanh(points @ w) @ w.T @ w).sum(axis=-1)


CHUNKS = {
    "slice": lambda w, x: sum(network(w, x.reshape(-1, 4)[i : i + 40_000]).sum() for i in range(0, 120_000, 40_000)),
    "reshape": lambda w, x: lax.map(lambda chunk: network(w, chunk), x.reshape(-1, 960, 4)).sum(),
}


@pytest.mark.parametrize("name", CHUNKS)
def test_chunks_by_hand_get_a_warning_that_names_them(name):
    with pytest.warns(UserWarning, match=rf"The {name} at .*test_whole.py:\d+ regroups the examples.* stay whole"):
        lowered(accumax.microbatch(jax.grad(CHUNKS[name]), 1, 1), *shapes((4, 256), (8, 15_000, 4)))


def test_a_solver_gets_a_warning_that_says_to_wrap_its_loss():
    def solve(w, x, wrap=lambda f: f):
        grad = wrap(jax.grad(lambda w, x: jnp.square(network(w, x)).mean()))
        return lax.while_loop(lambda w: jnp.abs(w).max() > 0.1, lambda w: w - grad(w, x), w)

    args = shapes((4, 256), (120_000, 4))
    with pytest.warns(UserWarning, match=r"while loop at .*test_whole.py.*around the function that the loop calls"):
        lowered(accumax.microbatch(solve, 1, 1000), *args)
    assert scratch(lambda *args: solve(*args, lambda f: accumax.microbatch(f, 1, 1000)), *args) < 8 * 2**20


def test_a_refusal_for_a_primitive_with_no_rule_does_not_say_that_examples_meet():
    def loss_fn(w, x):
        for _ in range(8):
            x = jnp.tanh(jax.pure_callback(np.sort, jax.ShapeDtypeStruct(x.shape, x.dtype), x) @ w)
        return x.mean()

    with pytest.raises(ValueError, match=r"^accumax has no rule to run the pure_callback at .*test_whole.py:\d+ on"):
        lowered(accumax.microbatch(loss_fn, 1, 8), *shapes((512, 512), (65536, 512)))


def test_a_refusal_names_the_line_in_a_library():
    loss_fn, params, batch = losses.batch_norm(8, layers=8)
    large = jax.tree.map(lambda x: jax.ShapeDtypeStruct((4096, *x.shape[1:]), x.dtype), batch)
    with pytest.raises(ValueError, match=rf"losses.py:\d+, by way of {inspect.getfile(linen.BatchNorm)}:\d+, in a"):
        lowered(accumax.microbatch(jax.grad(loss_fn, has_aux=True), 1, 2), params, large)


def test_tiles_that_change_nothing_get_a_warning():
    grad, args = jax.grad(lambda w, x: network(w, x).sum()), shapes((4, 256), (120_000, 4))
    with pytest.warns(UserWarning, match="runs whole, with .* No array exceeds max_array_bytes"):
        lowered(accumax.microbatch(grad, microbatch_size=None, max_array_bytes="1GiB"), *args)


@pytest.mark.counts
def test_a_deep_batch_norm_runs_as_one_batch_under_remat():
    loss_fn, params, batch = losses.batch_norm(1024, layers=12)
    whole = jax.grad(loss_fn, has_aux=True)
    split = accumax.microbatch(whole, 1, 2, remat=True)
    used, unsplit = (scratch(x, params, batch, **AS_FOR_REMAT) for x in (split, whole))
    assert used < (0.6 if ON_A_GPU else 0.9) * unsplit
    assert_close(jax.jit(split)(params, batch), jax.jit(whole)(params, batch), rtol=1e-3, atol=1e-4)


def graph_loss(layers, graph):
    nodes = graph["nodes"]
    for up, down in layers:
        messages = jnp.tanh((nodes[graph["senders"]] - nodes[graph["receivers"]]) @ up) @ down
        nodes += jax.ops.segment_sum(messages, graph["receivers"], len(nodes)) / graph["degree"]
    return jnp.square(nodes.mean(axis=0) - graph["label"]).sum()


@pytest.mark.parametrize(
    "options",
    [{"microbatch_size": None, "max_array_bytes": "256KiB"}, {"argnums": 1, "microbatch_size": 512, "remat": True}],
    ids=["tiles", "remat"],
)
def test_a_graph_network_gets_the_other_remedies(options):
    edges = np.random.default_rng(0).integers(256, size=(2, 16_384), dtype=np.int32)
    graph = {
        "nodes": normal(0, 256, 8),
        "senders": edges[0],
        "receivers": edges[1],
        "degree": 64.0,
        "label": jnp.ones(8),
    }
    layers, whole = [(normal(i, 8, 128) / 3, normal(i, 128, 8) / 12) for i in range(5)], jax.grad(graph_loss)
    split = accumax.microbatch(whole, **options)
    assert_close(jax.jit(split)(layers, graph), jax.jit(whole)(layers, graph), rtol=1e-3, atol=1e-5)
    assert scratch(split, layers, graph, **AS_FOR_REMAT) < 0.6 * scratch(whole, layers, graph, **AS_FOR_REMAT)


def test_a_batch_may_have_leaves_of_any_shape():
    def dpo(w, batch):
        chosen, rejected = jnp.split(network(w, batch["x"]).mean(axis=1), 2)
        return -jax.nn.log_sigmoid(batch["beta"] * (chosen - rejected - batch["reference"])).mean()

    w, batch = normal(0, 4, 64), {"x": normal(1, 64, 32, 4), "reference": normal(2, 32), "beta": jnp.float32(0.1)}
    split = accumax.microbatch(jax.grad(dpo), 1, 2)
    assert_close(jax.jit(split)(w, batch), jax.grad(dpo)(w, batch))
    assert scratch(split, w, batch) < scratch(jax.grad(dpo), w, batch) / 8


def test_a_call_outside_jit_is_compiled_once_and_sees_what_has_changed():
    tx, settings = optax.adam(0.1), {"scale": 1.0, "rows": np.arange(4)}

    @accumax.microbatch(argnums=2, microbatch_size=2)
    def step(w, state, x):
        loss_fn = lambda w: settings["scale"] * jax.nn.relu(x @ w[settings["rows"]]).mean()
        return tx.update(grad := jax.grad(loss_fn)(w), state)[1], grad

    w, x = normal(0, 4, 3), normal(1, 8, 4)
    with compiles_of("accumax_split") as compiles:
        (*_, grad), *_ = [step(w, tx.init(w), x) for _ in range(3)]
        assert len(compiles) == 1
        settings["scale"] = 2.0
        assert_close(step(w, tx.init(w), x)[1], 2 * grad)
        settings["rows"] = np.arange(4)[::-1]
        assert_close(step(w, tx.init(w), x), step.__wrapped__(w, tx.init(w), x))
