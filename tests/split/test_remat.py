"""`remat=True`, and an output layer in chunks. The random programs cover `remat=True` too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
from accumax import batch_grad
from accumax._jaxpr.interpreter import trace
from accumax._split.building import graph_of
from accumax._split.known import elements
from accumax._split.remat import with_remat
from benchmarks import one_card, training, transformer
from benchmarks.hlo import Program
from benchmarks.language_model import LanguageModel
from benchmarks.work import multiplications
from tests.helpers import AS_FOR_REMAT, ON_A_GPU, assert_close, compiled, dense, normal, on_a_cpu, peak, scratch


class Network(linen.Module):
    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(9, 8)(ids)
        for _ in range(4):
            x += linen.Dropout(0.3, deterministic=False)(linen.BatchNorm(False)(linen.tanh(linen.Dense(8)(x))))
        return jnp.square(x).mean(axis=1)


@pytest.mark.parametrize(
    "options",
    [{"sparse": "embedding", "select": accumax.hardest(8)}, {"axis_name": "data"}],
    ids=["tables and selection", "mesh"],
)
def test_no_mask_statistic_or_number_changes(options):
    def loss(params, ids, key, state):
        return Network().apply({"params": params} | state, ids, mutable="batch_stats", rngs={"dropout": key})

    ids, key = np.arange(16) % 9, jax.random.key(0)
    params = (state := jax.device_get(jax.jit(Network().init)(key, ids))).pop("params")
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,)) if "axis_name" in options else None):
        make = functools.partial(batch_grad, loss, has_state=True, microbatch_size=4, **options)
        traced = [jax.jit(make(remat=flag)).trace(params, ids, key=key, state=state) for flag in (True, False)]
        assert ["rematted_computation" in x.lower().as_text(debug_info=True) for x in traced] == [True, False]
        assert_close(*(dense(x.lower().compile()(params, ids, key=key, state=state)) for x in traced), 1e-4, 1e-5)


def test_indices_are_still_known_behind_a_barrier():
    def loss(w):
        x, rows = w, jnp.arange(4)
        for _ in range(8):
            x = jnp.tanh(x[rows] @ w)
        return x.sum()

    graph = with_remat(graph_of(trace(jax.grad(loss), jnp.eye(4)).program))
    behind = [x for x in graph.values if x.node.scope.name == "barrier" and x.type.dtype == jnp.int32]
    assert {tuple(elements(x).flat) for x in behind} == {(0, 1, 2, 3)}


def test_an_effect_happens_once():
    seen = []

    def layer(x, w):
        jax.debug.callback(seen.append, x)
        return jnp.tanh(x @ w), None

    def loss(layers, x):
        for w in layers:
            x, _ = layer(x, w)
        return lax.scan(layer, x, layers)[0].sum(axis=1)

    layers, x = normal(0, 3, 4, 4), normal(1, 2, 4)
    grads = jax.block_until_ready(jax.jit(batch_grad(loss, remat=True))(layers, x)[0])
    jax.effects_barrier()
    assert len(seen) == 6
    assert_close(grads, jax.grad(lambda layers: loss(layers, x).mean())(layers))


def block(x, w):
    return x + jax.nn.gelu(x @ w) @ w.T, None


MODELS = {
    "scanned": lambda block: lambda layers, x: lax.scan(block, x, jnp.stack(layers))[0].sum(axis=1),
    "unrolled": lambda block: (
        lambda layers, x: functools.reduce(lambda *y: jax.jit(block)(*y)[0], layers, x).sum(axis=1)
    ),
}


@pytest.mark.counts
@pytest.mark.parametrize("name", MODELS)
def test_it_takes_about_the_memory_of_checkpoints_by_hand(name):
    args = [jax.ShapeDtypeStruct((256, 1024), jnp.float32)] * 12, jax.ShapeDtypeStruct((16_384, 256), jnp.float32)
    none, ours, by_hand = (
        scratch(batch_grad(MODELS[name](wrapped), remat=flag), *args, **AS_FOR_REMAT)
        for wrapped, flag in [(block, False), (block, True), (jax.checkpoint(block), False)]
    )
    assert ours < 1.25 * by_hand < 0.6 * none


@on_a_cpu
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_of_the_users_is_not_recomputed_twice(name):
    def products(remat):
        grad_fn = batch_grad(MODELS[name](jax.checkpoint(block)), remat=remat)
        return Program(compiled(grad_fn, [jnp.ones((2, 4))] * 3, jnp.ones((5, 2)))).operations()

    assert products(True) == products(False)


@pytest.mark.counts
@pytest.mark.skipif(not ON_A_GPU, reason="a CPU computes bfloat16 products in float32, and keeps its old moments")
@pytest.mark.parametrize(("name", "gib"), [("and the output layer in chunked", 20.6), ("and a bfloat16 sum", 10.2)])
def test_the_peak_of_a_language_model(name, gib):
    (tx, step), dtype, _ = one_card.ways(model := LanguageModel(), 512)[name]
    args = model.shapes(dtype), jax.eval_shape(tx.init, model.shapes(dtype)), transformer.batch_shapes(8, 8192)
    assert peak(step, *args, donate=(0, 1)) < gib * 2**30


@pytest.mark.counts
@pytest.mark.skipif(not ON_A_GPU, reason="a CPU computes bfloat16 products in float32")
def test_the_peak_of_a_textbook_model_at_32768_tokens():
    model = LanguageModel(checkpoint=True, plain_attention=True)
    (tx, step), params = (
        training.decorated(training.stock_adamw(), 1, model.mean_loss, max_array_bytes="512MiB"),
        model.shapes(),
    )
    assert (
        peak(step, params, jax.eval_shape(tx.init, params), transformer.batch_shapes(8, 32_768), donate=(0, 1))
        < 24.7 * 2**30
    )


@pytest.mark.parametrize(
    ("kind", "spec"),
    [(AxisType.Auto, P()), (AxisType.Auto, P("data")), (AxisType.Explicit, P())],
    ids=["data parallel", "FSDP", "explicit"],
)
def test_a_tied_output_layer_in_chunks_on_a_mesh(kind, spec):
    def head(table, tokens):
        logits = 3 * jnp.tanh(tokens[0] @ table.T / 3)
        return jax.nn.logsumexp(logits, axis=-1) - (logits * jax.nn.one_hot(tokens[1], len(table))).sum(axis=-1)

    def loss(table, batch, head):
        hidden = jnp.sin(jax.nn.one_hot(batch["tokens"], len(table)) @ table)
        losses = head(table, jax.tree.map(lambda x: lax.collapse(x, 0, 2), (hidden, batch["tokens"] // 2)))
        return losses.mean(where=batch["mask"].ravel())

    table, tokens = np.asarray(normal(0, 12, 4)), np.arange(48).reshape(8, 6) % 11
    batch, count = {"tokens": tokens, "mask": tokens > 3}, lambda batch: batch["mask"].sum()
    expected = jax.device_get(jax.grad(loss)(table, batch, head))
    grad_fn = batch_grad(
        functools.partial(loss, head=accumax.chunked(head, 8)), mean_over=count, microbatch_size=4, remat=True
    )
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        assert_close(jax.jit(grad_fn)(jax.device_put(table, spec), jax.device_put(batch, P("data")))[0], expected)


def tower(layers, x):
    return functools.reduce(lambda x, w: block(x, w)[0], layers, x)


def scanned(layers, x):
    return lax.scan(block, x, jnp.stack(layers))[0]


def two_gradients(model):
    def gan(layers, x):
        critic = lambda own, made: jnp.tanh(model(own[6:], made)).mean()
        first = jax.grad(lambda own: critic(own, lax.stop_gradient(model(layers[:6], x))) - critic(own, x))(layers)
        return first, jax.grad(lambda own: critic(layers, model(own[:6], x)))(layers)

    return gan


def sharpness_aware(model):
    grad = jax.grad(lambda layers, x: jnp.tanh(model(layers, x)).mean())
    return lambda layers, x: grad(jax.tree.map(jnp.add, layers, grad(layers, x)), x)


def with_a_penalty(model):
    slopes = jax.grad(lambda layers, x: jnp.tanh(model(layers, x)).sum(), 1)
    return jax.grad(lambda layers, x: jnp.square(slopes(layers, x)).mean())


def plain_gradient(model):
    return jax.grad(lambda layers, x: jnp.tanh(model(layers, x)).mean())


def in_a_loop_of_updates(model):
    update = lambda x: lambda layers, _: (jax.tree.map(jnp.subtract, layers, plain_gradient(model)(layers, x)), None)
    return lambda layers, x: lax.scan(update(x), layers, length=2)[0]


@on_a_cpu
@pytest.mark.parametrize("model", [tower, scanned])
@pytest.mark.parametrize("step", [plain_gradient, two_gradients, sharpness_aware, with_a_penalty, in_a_loop_of_updates])
def test_a_step_that_holds_its_gradients(step, model):
    whole, args = step(model), ([normal(i, 8, 64) / 16 for i in range(12)], normal(12, 1024, 8))
    split = accumax.microbatch(whole, microbatch_size=None, remat=True)
    found, expected = (compiled(x, *args, **AS_FOR_REMAT) for x in (split, whole))
    assert_close(found(*args), expected(*args), rtol=1e-3, atol=1e-5)
    # The last pass of a penalty reads the cotangents of the one before, and jax 0.12 saves less there.
    share = 0.5 if step is not with_a_penalty else 0.75 if jax.__version_info__ < (0, 11) else 0.9
    assert found.memory_analysis().temp_size_in_bytes < share * expected.memory_analysis().temp_size_in_bytes
    assert multiplications(split, *args) <= (2 if step is with_a_penalty else 1.4) * multiplications(whole, *args)


@on_a_cpu
def test_it_works_inside_each_microbatch_and_for_a_gradient_taken_outside():
    loss_fn, args = (
        lambda *x: jnp.tanh(tower(*x)).mean(),
        ([normal(i, 8, 64) / 16 for i in range(12)], normal(12, 4096, 8)),
    )
    for wrap in (
        lambda **x: accumax.microbatch(jax.grad(loss_fn), **x),
        lambda **x: jax.grad(accumax.microbatch(loss_fn, **x)),
    ):
        used = [scratch(wrap(argnums=1, microbatch_size=1024, remat=x), *args, **AS_FOR_REMAT) for x in (True, False)]
        assert used[0] < 0.5 * used[1]


@pytest.mark.parametrize("layout", ["automatic", "explicit", "shard_map inside", "shard_map outside"])
def test_a_step_on_a_mesh(layout):
    whole, args = plain_gradient(tower), ([normal(i, 8, 64) / 16 for i in range(6)], normal(12, 64, 8))
    split, expected = functools.partial(accumax.microbatch, argnums=1, microbatch_size=8, remat=True), whole(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit if layout == "explicit" else AxisType.Auto,))):
        mapped = jax.shard_map(in_specs=(P(), P("data")), out_specs=P())
        local = jax.grad(lambda layers, x: lax.pmean(jnp.tanh(tower(layers, x)).mean(), "data"))
        step = {"shard_map inside": split(mapped(local)), "shard_map outside": mapped(split(local))}.get(
            layout, split(whole)
        )
        lowered = jax.jit(step).lower(*(args := jax.device_put(jax.device_get(args), (P(), P("data")))))
        assert "rematted_computation" in lowered.as_text(debug_info=True)
        assert_close(lowered.compile()(*args), expected)


def test_what_a_policy_saves_or_offloads_stays_so():
    policies = jax.checkpoint_policies
    for policy in (policies.dots_saveable, policies.offload_dot_with_no_batch_dims("device", "pinned_host")):
        layer = jax.checkpoint(block, policy=policy, prevent_cse=False)
        whole = jax.grad(lambda layers, x, layer=layer: lax.scan(layer, x, layers)[0].mean())
        args = normal(0, 3, 4, 8), normal(1, 5, 4)
        assert multiplications(accumax.microbatch(whole, (), None, remat=True), *args) == multiplications(whole, *args)


@pytest.mark.counts
@pytest.mark.skipif(not ON_A_GPU, reason="it is XLA's scheduler for a GPU that would put them off")
def test_the_gradients_of_a_segments_weights_are_added_before_the_next_is_recomputed():
    def gated(layers, x):
        for gate, up, down in layers:
            x += (jax.nn.silu(x @ gate.astype(x.dtype)) * (x @ up.astype(x.dtype))) @ down.astype(x.dtype)
        return jnp.square(x).astype(float).mean()

    layers = [[jax.ShapeDtypeStruct(x, jnp.float32) for x in [(512, 2048), (512, 2048), (2048, 512)]]] * 16
    split = accumax.microbatch(jax.grad(gated), 1, 1, remat=True)
    assert scratch(split, layers, jax.ShapeDtypeStruct((2, 4096, 512), jnp.bfloat16)) < 200 * 2**20
