"""A language model as people write one: scanned or unrolled layers, remat, bfloat16 compute, tied output weights."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

Params: TypeAlias = dict[str, optax.Params]
Batch: TypeAlias = dict[str, Array]
"""`tokens`, of shape (examples, length + 1), and a `mask` that is 1 for each real token after the first."""

HEAD = 64


def shapes(
    layers: int = 24, width: int = 1024, vocabulary: int = 32_000, dtype: DTypeLike = jnp.float32, scanned: bool = True
) -> Params:
    """Return the parameters as shapes. The defaults make 335 million."""
    layer = {
        "attention_gain": (width,),
        "attention_in": (width, 3 * width),
        "attention_out": (width, width),
        "mlp_gain": (width,),
        "mlp_in": (width, 4 * width),
        "mlp_out": (4 * width, width),
    }
    stack = {name: jax.ShapeDtypeStruct((layers,) * scanned + shape, dtype) for name, shape in layer.items()}
    return {
        "embedding": jax.ShapeDtypeStruct((vocabulary, width), dtype),
        "layers": stack if scanned else [stack] * layers,
    }


def batch_shapes(examples: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        "tokens": jax.ShapeDtypeStruct((examples, length + 1), jnp.int32),
        "mask": jax.ShapeDtypeStruct((examples, length), jnp.float32),
    }


def size(params: Params) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(params))


def initial(params: Params, seed: int) -> Params:
    """Return arrays for these shapes: gains of 1, and small random matrices."""
    rng = np.random.default_rng(seed)

    def draw(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> Array:
        is_gain = "gain" in jax.tree_util.keystr(path)
        return jnp.asarray(np.ones(x.shape) if is_gain else rng.normal(0, 0.02, x.shape), x.dtype)

    return jax.tree.map_with_path(draw, params)


def random_batch(examples: int, length: int, vocabulary: int, seed: int = 0) -> Batch:
    """It has no padding, so that peers which take a mean of means agree."""
    rng = np.random.default_rng(seed)
    return {
        "tokens": jnp.asarray(rng.integers(0, vocabulary, (examples, length + 1))),
        "mask": jnp.ones((examples, length)),
    }


def normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6)


def _layer(x: Array, weights: dict[str, Array]) -> Array:
    weights = optax.tree.cast(weights, x.dtype)
    heads = (normalize(x) * weights["attention_gain"]) @ weights["attention_in"]
    query, key, value = jnp.unstack(heads.reshape(*x.shape[:2], -1, 3, HEAD), axis=3)
    x += jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape) @ weights["attention_out"]
    return x + jax.nn.gelu((normalize(x) * weights["mlp_gain"]) @ weights["mlp_in"]) @ weights["mlp_out"]


def logits(params: Params, tokens: Array, dtype: DTypeLike, spec: P | None = None) -> Array:
    """`spec` constrains the activations, as a sharded model does."""

    @jax.checkpoint
    def layer(x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
        return _layer(x if spec is None else jax.lax.with_sharding_constraint(x, spec), weights), None

    table = params["embedding"].astype(dtype)
    x = table[tokens]
    if isinstance(params["layers"], dict):
        x, _ = jax.lax.scan(layer, x, params["layers"])
    else:
        for weights in params["layers"]:
            x, _ = layer(x, weights)
    return (normalize(x) @ table.T).astype(jnp.float32)


def token_losses(params: Params, batch: Batch, dtype: DTypeLike = jnp.bfloat16, spec: P | None = None) -> Array:
    """Return the loss of each token after the first."""
    tokens = batch["tokens"]
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens[:, :-1], dtype, spec), tokens[:, 1:])


def real_tokens(batch: Batch) -> Array:
    return batch["mask"].sum()


def mean_loss(params: Params, batch: Batch, dtype: DTypeLike = jnp.bfloat16, spec: P | None = None) -> Array:
    return (token_losses(params, batch, dtype, spec) * batch["mask"]).sum() / real_tokens(batch)
