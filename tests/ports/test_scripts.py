"""Scripts in the style of public ones, each beside its port. The two share the model and the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
import accumax.flax
from tests.helpers import assert_close, needs_nnx, nnx

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.02, eps=1e-3))


class PackedModel(linen.Module):
    """Each row holds several sequences, which see only themselves. Segment 0 is padding."""

    @linen.compact
    def __call__(self, tokens, segments):
        embed, same = linen.Embed(16, 8), linen.make_attention_mask(segments, segments, jnp.equal)
        x = embed(tokens)
        x += linen.MultiHeadDotProductAttention(2)(x, mask=linen.combine_masks(same, linen.make_causal_mask(tokens)))
        return embed.attend(x)


def packed_batch(seed):
    rng = np.random.default_rng(seed)
    segments = np.sort(rng.integers(1, 4, (2, 4, 6))) * (np.arange(6) < rng.integers(0, 7, (2, 4, 1)))
    return {"inputs": rng.integers(0, 16, (2, 4, 6)), "targets": rng.integers(0, 16, (2, 4, 6)), "segments": segments}


def packed_sums(params, batch):
    logits, real = PackedModel().apply(params, batch["inputs"], batch["segments"]), batch["segments"] > 0
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return {"loss": losses.sum(where=real), "tokens": real.sum()}


def packed_original(params, opt_state, batch):
    def loss_fn(params):
        sums = packed_sums(params, batch)
        return sums["loss"] / lax.psum(sums["tokens"], "batch"), lax.psum(sums, "batch")

    grads, metrics = jax.grad(loss_fn, has_aux=True)(params)
    updates, opt_state = OPTIMIZER.update(lax.psum(grads, "batch"), opt_state, params)
    return optax.apply_updates(params, updates), opt_state, metrics


def packed_port(params, opt_state, batch):
    def loss_fn(params, batch):
        sums = packed_sums(params, batch)
        return sums["loss"] / sums["tokens"], lax.psum(sums, "batch")

    options = {"has_aux": True, "aux_reduction": "sum", "microbatch_size": 2, "axis_name": "batch"}
    grad_fn = accumax.batch_grad(loss_fn, mean_over=lambda batch: (batch["segments"] > 0).sum(), **options)
    params, opt_state, info = accumax.make_step(grad_fn, OPTIMIZER)(params, opt_state, batch)
    return params, opt_state, info.aux


def test_a_packed_sequence_model_under_pmap():
    def train(step):
        params = jax.jit(PackedModel().init)(jax.random.key(0), *np.ones((2, 1, 6), int))
        carry = jax.tree.map(lambda x: np.stack([x, x]), (params, OPTIMIZER.init(params)))
        step = jax.pmap(step, "batch", devices=jax.devices("cpu")[:2])
        for i in range(3):
            *carry, metrics = step(*carry, packed_batch(i))
        return jax.device_get((carry[0], metrics))

    assert_close(train(packed_port), train(packed_original), rtol=1e-3, atol=1e-5)


def sharded_model():
    class Model(nnx.Module):
        def __init__(self, rngs):
            sharded = nnx.with_partitioning(nnx.initializers.normal(0.3), ("data", None))
            self.embed, self.norm = nnx.Embed(16, 8, embedding_init=sharded, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)
            self.hidden, self.dropout = nnx.Linear(8, 8, kernel_init=sharded, rngs=rngs), nnx.Dropout(0.0)

        def __call__(self, tokens, rngs):
            x = lax.with_sharding_constraint(self.embed(tokens), P("data"))
            return self.embed.attend(x + self.dropout(nnx.gelu(self.hidden(self.norm(x))), rngs=rngs))

    return Model(nnx.Rngs(0))


def next_token_loss(model, tokens, rngs):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1], rngs), tokens[:, 1:])
    return losses.mean(where=tokens[:, 1:] > 3)


def fsdp_original(model, optimizer, tokens, rngs):
    optimizer.update(model, nnx.grad(next_token_loss)(model, tokens, rngs))


def fsdp_port(model, optimizer, tokens, rngs):
    grad_fn = accumax.flax.module_grad(next_token_loss, mean_over=lambda x: (x[:, 1:] > 3).sum(), microbatch_size=4)
    accumax.flax.module_step(grad_fn)(model, optimizer, tokens, rngs)


@needs_nnx
def test_an_nnx_model_under_fsdp():
    def train(step):
        optimizer, rngs = nnx.Optimizer(model := sharded_model(), OPTIMIZER, wrt=nnx.Param), nnx.Rngs(1)
        step = nnx.jit(step, donate_argnums=(0, 1))
        for i in range(3):
            step(model, optimizer, jax.device_put(np.random.default_rng(i).integers(0, 16, (8, 5)), P("data")), rngs)
        assert model.embed.embedding[...].sharding.shard_shape((16, 8)) == (4, 8)
        return jax.device_get(nnx.state((model, optimizer)))

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        assert_close(train(fsdp_port), train(fsdp_original), rtol=1e-3, atol=1e-5)


class GraphNetwork(linen.Module):
    @linen.compact
    def __call__(self, graphs):
        nodes = linen.Dense(8)(graphs["nodes"])
        for _ in range(2):
            messages = linen.relu(linen.Dense(8)(nodes[graphs["senders"]]))
            nodes += jax.ops.segment_sum(messages, graphs["receivers"], len(nodes))
        return linen.Dense(1)(jax.ops.segment_sum(nodes, graphs["graph"], len(graphs["labels"])))[:, 0]


def graph_batch(seeds):
    """Rings of 2 to 5 nodes, padded to fixed sizes with a last graph that has no label."""
    rngs, size = [np.random.default_rng(seed) for seed in seeds], 5 * len(seeds) + 1
    nodes = [rng.normal(size=(rng.integers(2, 6), 3)) for rng in rngs]
    starts, padding = np.cumsum([0, *map(len, nodes)]), size - sum(map(len, nodes))
    receivers = [start + np.roll(np.arange(len(x)), 1) for start, x in zip(starts, nodes, strict=False)]
    return {
        "nodes": np.concatenate([*nodes, np.zeros((padding, 3))]),
        "senders": np.minimum(np.arange(size + 2), size - 1),
        "receivers": np.concatenate([*receivers, np.full(padding + 2, size - 1)]),
        "graph": np.repeat(np.arange(len(seeds) + 1), [*map(len, nodes), padding]),
        "labels": np.array([*(rng.choice([0, 1, 1, -1]) for rng in rngs), -1]),
    }


def graph_loss(params, graphs):
    losses = optax.sigmoid_binary_cross_entropy(GraphNetwork().apply(params, graphs), graphs["labels"])
    return losses.mean(where=graphs["labels"] >= 0)


def test_a_graph_network_with_one_padded_batch_a_call():
    @jax.jit
    def original(params, opt_state, graphs):
        updates, opt_state = OPTIMIZER.update(jax.grad(graph_loss)(params, graphs), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    tx, params = accumax.accumulate(OPTIMIZER, 3), jax.jit(GraphNetwork().init)(jax.random.key(0), graph_batch([0]))
    port = jax.jit(accumax.make_step(accumax.batch_grad(graph_loss, mean_over=lambda x: (x["labels"] >= 0).sum()), tx))

    def train(step, tx, size):
        batches = map(graph_batch, np.arange(18).reshape(-1, size))
        return functools.reduce(lambda carry, graphs: step(*carry, graphs)[:2], batches, (params, tx.init(params)))[0]

    assert_close(train(port, tx, 2), train(original, OPTIMIZER, 6), rtol=1e-3, atol=1e-5)
