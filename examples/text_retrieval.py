"""Fine-tune a sentence encoder to find documents, with InfoNCE on in-batch negatives and on mined ones.

The loss couples the whole batch, so the encoder runs in chunks.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import accumax
from helpers import cli
from helpers.pairs import Split, python_functions, read_pairs, split_pairs
from helpers.pretrained import Config, layer_norm, load_bert, save_weights

TEMPERATURE = 0.05
Weights = dict[str, Array]
Embed = Callable[[Weights, Array], Array]


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    parser.add_argument(
        "pairs",
        nargs="?",
        type=Path,
        help='JSON Lines of {"query": ..., "document": ...} (default: Python\'s functions)',
    )
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder (default: %(default)s)"
    )
    parser.count("--batch-size", 32, "queries in a batch")
    parser.count("--chunk-size", 16, "texts to encode at a time")
    parser.memory_budget("--chunk-size")
    parser.count("--max-length", 48, "tokens of a document, beyond which it is cut; a query gets half")
    parser.count("--updates", 30, "updates to make in each of the two runs")
    parser.number("--learning-rate", 5e-5, "at the start; it falls to 0")
    parser.output("--weights", "out/text_retrieval.safetensors", "where to save the better run's")
    parser.seed()
    flags = parser.parse_args(argv)
    cli.check_output("--weights", flags.weights, flags.pairs, Path(flags.model, "model.safetensors"))
    return flags


def bert(config: Config, weights: Weights, tokens: Array) -> Array:
    """Return the mean of each text's last hidden states, of length 1. Negative tokens are padding."""

    def linear(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        return layer_norm(weights, f"{name}.LayerNorm", x, config["layer_norm_eps"])

    words, positions, types = (weights[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type"))
    x, real = norm("embeddings", words[tokens] + positions[: tokens.shape[1]] + types[0]), tokens >= 0
    for layer in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        shape = *tokens.shape, config["num_attention_heads"], -1
        heads = (linear(f"{layer}.attention.self.{name}", x).reshape(shape) for name in ("query", "key", "value"))
        attended = jax.nn.dot_product_attention(*heads, mask=real[:, None, None]).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", attended))
        hidden = jax.nn.gelu(linear(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
    mean = x.mean(axis=1, where=real[..., None])
    return mean / jnp.linalg.norm(mean, axis=1, keepdims=True)


def info_nce(embed: Embed, weights: Weights, batch: dict[str, Array]) -> Array:
    """Each query's loss at telling its document, the first of its row, from all the others in the batch."""
    documents = batch["documents"].reshape(-1, batch["documents"].shape[-1])
    logits = embed(weights, batch["queries"]) @ embed(weights, documents).T / TEMPERATURE
    labels, ids = jnp.arange(len(logits)) * batch["ids"].shape[1], batch["ids"].ravel()
    # A query's answer may be in the batch again, as another's answer or negative. A negative of -1 is padding.
    wrong = (ids != batch["ids"][:, :1]) & (ids >= 0)
    return optax.softmax_cross_entropy_with_integer_labels(
        jnp.where(wrong | (jnp.arange(len(ids)) == labels[:, None]), logits, -1e9), labels
    )


class Quality(NamedTuple):
    mrr: float
    recall_at_1: float

    def __str__(self) -> str:
        return f"Recall@1 {self.recall_at_1:5.1f}   MRR {self.mrr:5.1f}"


def quality(embed: Embed, weights: Weights, pairs: Split) -> Quality:
    scores = np.asarray(embed(weights, pairs.queries) @ embed(weights, pairs.documents).T)
    cli.finite(scores.sum())
    # A tie counts against the right document.
    ranks = (scores >= np.take_along_axis(scores, pairs.answers[:, None], axis=1)).sum(axis=1)
    return Quality(100 * float(np.mean(1 / ranks)), 100 * float(np.mean(ranks == 1)))


def fine_tune(
    flags: argparse.Namespace, encoder: Embed, weights: Weights, train: Split, negatives: np.ndarray
) -> Weights:
    rate = optax.cosine_decay_schedule(flags.learning_rate, flags.updates)
    tx, rng = optax.chain(accumax.clip_by_global_norm(1.0), accumax.adamw(rate)), np.random.default_rng(flags.seed)

    def build(size: int) -> Callable[..., tuple[Weights, optax.OptState, accumax.GradInfo]]:
        grad_fn = accumax.batch_grad(functools.partial(info_nce, accumax.chunked(encoder, size)), coupled=True)
        return jax.jit(accumax.make_step(grad_fn, tx), donate_argnums=(0, 1))

    def batch_of(rows: np.ndarray) -> dict[str, np.ndarray]:
        ids = np.column_stack([train.answers[rows], negatives[rows]]).astype(np.int32)
        return {"queries": train.queries[rows], "documents": train.documents[ids], "ids": ids}

    weights, size, count = jax.tree.map(jnp.copy, weights), flags.chunk_size, min(flags.batch_size, len(negatives))
    state = tx.init(weights)
    if flags.memory_budget:
        size = cli.size_within(flags.memory_budget, build, count, weights, state, batch_of(np.arange(count)))
    step = build(size)
    order = np.resize(rng.permutation(len(negatives)), (flags.updates, count))
    for rows in (bar := cli.progress(order, "update")):
        weights, state, info = step(weights, state, batch_of(rows))
        bar.set_postfix(loss=f"{cli.finite(info.loss):.3f}", refresh=False)
    return weights


def main(argv: Sequence[str] | None = None) -> dict[str, Quality]:
    flags = parse_flags(argv)
    pairs = list(read_pairs(flags.pairs) if flags.pairs else python_functions())
    config, encode, pretrained = load_bert(flags.model)
    if not 2 <= flags.max_length <= config["max_position_embeddings"]:
        cli.fail(f"--max-length {flags.max_length} is beyond the model. Use 2 to {config['max_position_embeddings']}.")
    train, held_out = split_pairs(pairs, encode, flags.max_length)
    print(f"{len(train.queries):,} pairs to train on, {len(held_out.queries):,} held out")

    encoder = functools.partial(bert, config)
    embed = jax.jit(accumax.chunked(encoder, flags.chunk_size))
    results = {"before training": quality(embed, pretrained, held_out)}
    queries, documents = embed(pretrained, train.queries), embed(pretrained, train.documents)
    mined = accumax.hard_negatives(queries, documents, 1, positives=train.answers, relative_margin=0.05)

    negatives = {"in-batch negatives": np.zeros((len(queries), 0), int), "and a mined one": np.asarray(mined.indices)}
    runs = {name: fine_tune(flags, encoder, pretrained, train, ids) for name, ids in negatives.items()}
    results |= {name: quality(embed, weights, held_out) for name, weights in runs.items()}
    for name, result in results.items():
        print(f"{name:20}{result}")
    save_weights(flags.weights, runs[max(runs, key=results.__getitem__)])
    return results


if __name__ == "__main__":
    main()
