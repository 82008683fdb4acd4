"""The files of a pretrained GPT-2 or BERT, and a text as sequences of its tokens."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jax import Array
from tokenizers import Tokenizer

from helpers.cli import fail, saving
from helpers.text import split_sections

Encoder = Callable[[str], list[int]]
Config = dict[str, Any]


class Pretrained(NamedTuple):
    config: Config
    encode: Encoder
    weights: dict[str, Array]


def load_model(name: str, needed: dict[str, object], example: str, prefix: str) -> Pretrained:
    """Load from a folder, or else by name from Hugging Face. The model's config must have the `needed` settings."""

    def find(file: str) -> str:
        return str(Path(name, file)) if Path(name).is_dir() else huggingface_hub.hf_hub_download(name, file)

    try:
        config = json.loads(Path(find("config.json")).read_bytes())
        # A forward pass knows one variant, and would silently compute something else for another.
        if other := {key: config[key] for key in needed if config.get(key, needed[key]) != needed[key]}:
            fail(f"--model {name} has {other}. Use {example}.")
        encode = _load_encoder(Path(find("tokenizer.json")))
        tensors = safetensors.numpy.load_file(find("model.safetensors"))
    except Exception as error:  # The three libraries share no narrower type.
        fail(f"--model {name} cannot be loaded ({str(error).strip().splitlines()[0]}). Name {example}.")
    # Checkpoints also store buffers, such as a causal mask, which are no weights.
    names = [key for key in tensors if not key.endswith((".attn.bias", "masked_bias", "position_ids"))]
    return Pretrained(
        config, encode, {key.removeprefix(prefix): jnp.asarray(tensors[key], jnp.float32) for key in names}
    )


def load_gpt2(name: str) -> Pretrained:
    needed = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    return load_model(name, needed, "a plain GPT-2, such as distilbert/distilgpt2", "transformer.")


def load_bert(name: str) -> Pretrained:
    needed = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
    return load_model(name, needed, "a plain BERT, such as sentence-transformers/all-MiniLM-L6-v2", "bert.")


def _load_encoder(file: Path) -> Encoder:
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(file.read_bytes()) | {"padding": None, "truncation": None}))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0, only a compiled tokenizer encodes.
        tokenizer = tokenizer.compile()
    return lambda text: list(tokenizer.encode(text).ids)


def layer_norm(weights: dict[str, Array], name: str, x: Array, epsilon: float) -> Array:
    x = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=epsilon)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def save_weights(file: Path, weights: optax.Params) -> None:
    pairs = jax.tree.leaves_with_path(weights)
    tensors = {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(x, np.float32, order="C")
        for path, x in pairs
    }
    with saving(file):
        file.write_bytes(safetensors.numpy.save(tensors))


class Sequences(NamedTuple):
    """All of shape (sequences, length), and padded on the right."""

    tokens: np.ndarray
    targets: np.ndarray  # The token that follows each.
    mask: np.ndarray  # False for padding.

    def take(self, rows: np.ndarray | slice) -> "Sequences":
        return Sequences(*(x[rows] for x in self))


def token_sequences(text: str, encode: Encoder, length: int) -> Sequences:
    """Return each section of a text as a sequence. A long section is cut into several."""
    rows = [
        ids[start : start + length + 1]
        for ids in map(encode, split_sections(text))
        for start in range(0, len(ids) - 1, length)
    ]
    ids = np.full((len(rows), length + 1), -1, np.int32)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return Sequences(ids[:, :-1].clip(0), ids[:, 1:].clip(0), ids[:, 1:] >= 0)
