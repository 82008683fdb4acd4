"""A language model of the kind that people fine-tune on one card, written with no checkpoint and with whole logits.

It has grouped attention, gated MLPs, scanned layers, bfloat16 compute and tied output weights.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from benchmarks.transformer import HEAD, Batch, Params, normalize

Head = Callable[[Array, tuple[Array, Array]], Array]
"""From the table, and the hidden vectors and targets of some tokens, to their losses."""


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """The defaults make 1.24 billion parameters."""

    layers: int = 16
    width: int = 2048
    vocabulary: int = 128_256
    compute: DTypeLike = jnp.bfloat16
    checkpoint: bool = False  # Placed by hand, around each layer.
    plain_attention: bool = False  # As a textbook writes it, with all the scores at once.

    def shapes(self, dtype: DTypeLike = jnp.float32) -> Params:
        width = self.width
        layer = {"attention_gain": (width,), "query": (width, width), "key_value": (width, width // 2)}
        layer |= {"attention_out": (width, width), "mlp_gain": (width,), "mlp_out": (4 * width, width)}
        layer |= dict.fromkeys(("gate", "up"), (width, 4 * width))
        return {
            "embedding": jax.ShapeDtypeStruct((self.vocabulary, width), dtype),
            "layers": {name: jax.ShapeDtypeStruct((self.layers, *shape), dtype) for name, shape in layer.items()},
        }

    def _layer(self, x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
        weights = optax.tree.cast(weights, self.compute)
        y = normalize(x) * weights["attention_gain"]
        heads = [y @ weights["query"], *jnp.split(y @ weights["key_value"], 2, axis=-1)]
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=True) if self.plain_attention else _attention
        x += attend(*(z.reshape(*x.shape[:2], -1, HEAD) for z in heads)).reshape(x.shape) @ weights["attention_out"]
        y = normalize(x) * weights["mlp_gain"]
        return x + (jax.nn.silu(y @ weights["gate"]) * (y @ weights["up"])) @ weights["mlp_out"], None

    def head(self, table: Array, tokens: tuple[Array, Array]) -> Array:
        hidden, targets = tokens
        logits = jnp.einsum("td,vd->tv", hidden, table.astype(self.compute), preferred_element_type=jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets)

    def mean_loss(self, params: Params, batch: Batch, head: Head | None = None) -> Array:
        x = params["embedding"][batch["tokens"][:, :-1]].astype(self.compute)
        x, _ = jax.lax.scan(jax.checkpoint(self._layer) if self.checkpoint else self._layer, x, params["layers"])
        tokens = normalize(x).reshape(-1, self.width), batch["tokens"][:, 1:].ravel()
        return jnp.average((head or self.head)(params["embedding"], tokens), weights=batch["mask"].ravel())


def _attention(query: Array, key: Array, value: Array) -> Array:
    """Causal attention for 256 queries at a time. It stands in for a fused kernel, which needs a device to compile."""
    examples, length, *heads = query.shape
    size = min(256, length)

    @jax.checkpoint
    def attend(_: None, block: tuple[Array, Array]) -> tuple[None, Array]:
        queries, positions = block
        return None, jax.nn.dot_product_attention(queries, key, value, mask=positions[:, None] >= jnp.arange(length))

    blocks = query.reshape(examples, -1, size, *heads).swapaxes(0, 1), jnp.arange(length).reshape(-1, size)
    return jax.lax.scan(attend, None, blocks)[1].swapaxes(0, 1)
