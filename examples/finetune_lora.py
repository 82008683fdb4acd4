"""Fine-tune GPT-2 with LoRA on a text file.

Batches differ in length, so each counts by its tokens. The adapters are packed: AdamW updates one buffer.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import accumax
from helpers import cli
from helpers.pretrained import load_gpt2, save_adapters, token_batches
from helpers.text import python_manual, read_text

ADAPTED = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
Tensors = dict[str, Any]


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: Python's language reference)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--no-pack", action="store_true", help="keep the adapters as separate tensors, for comparison")
    parser.count("--rank", 8, "of each adapter")
    parser.count("--batch-size", 4, "paragraphs in a batch")
    parser.count("--max-length", 64, "tokens in a paragraph, beyond which it is cut")
    parser.count("--accumulate-grad-batches", 4, "multiplies the batch: batches in one update")
    parser.count("--updates", 30, "updates to make")
    parser.number("--learning-rate", 2e-3, "at the start; it falls to 0")
    parser.output("--adapters", "out/lora.safetensors", "where to save them")
    parser.seed()
    return parser.parse_args(argv)


def init_adapters(key: Array, weights: Tensors, layers: int, rank: int) -> Tensors:
    """Each adds x·down·up to a linear layer. With `up` at 0, training starts from the pretrained model."""
    adapters = {}
    for i, name in enumerate(f"h.{layer}.{part}" for layer in range(layers) for part in ADAPTED):
        inputs, outputs = weights[f"{name}.weight"].shape
        down = jax.random.normal(jax.random.fold_in(key, i), (inputs, rank)) / inputs**0.5
        adapters[name] = {"down": down, "up": jnp.zeros((rank, outputs))}
    return adapters


def gpt2(config: dict[str, Any], weights: Tensors, adapters: Tensors, tokens: Array) -> Array:
    """Return the logits of the token that follows each token."""

    def linear(name: str, x: Array) -> Array:
        change = x @ adapters[name]["down"] @ adapters[name]["up"]
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"] + change

    def norm(name: str, x: Array) -> Array:
        x = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{layer}" for layer in range(config["n_layer"])):
        heads = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(*tokens.shape, 3, config["n_head"], -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += linear(f"{block}.attn.c_proj", attended.reshape(x.shape))
        x += linear(f"{block}.mlp.c_proj", jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    flags = parse_flags(argv)
    text = read_text(flags.text) if flags.text else python_manual()
    config, encode, frozen = load_gpt2(flags.model)
    if flags.max_length > config["n_positions"]:
        cli.fail(f"--max-length {flags.max_length} is beyond the model. Use {config['n_positions']} or less.")
    batches = token_batches(text, encode, flags.batch_size, flags.max_length, flags.seed)
    if len(batches) < 2:
        cli.fail("The text does not make one batch to train on and one to hold out. Give more, or lower --batch-size.")
    split = int(np.clip(len(batches) // 10, 1, 24))
    held_out, train = batches[:split], itertools.cycle(batches[split:])

    @jax.jit
    def loss_fn(params: Any, tokens: Array, frozen: Tensors) -> Array:
        """One loss for each token."""
        logits = gpt2(config, frozen, params if flags.no_pack else params.unpack(), tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])

    def perplexity(params: Any) -> float:
        total = sum((loss_fn(params, tokens, frozen) * weights).sum() for tokens, weights in held_out)
        return float(jnp.exp(total / sum(weights.sum() for _, weights in held_out)))

    grad_fn = accumax.batch_grad(loss_fn)
    adamw = accumax.adamw(optax.cosine_decay_schedule(flags.learning_rate, flags.updates))
    tx = accumax.accumulate(optax.chain(optax.clip_by_global_norm(1.0), adamw), flags.accumulate_grad_batches)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, frozen: Tensors, tokens: Array, weights: Array) -> Any:
        grads, info = grad_fn(params, tokens, frozen, weights=weights)
        # `info.weight` counts the real tokens, so the window's gradient is the mean over all of its tokens.
        updates, state = tx.update(grads, state, params, weight=info.weight, value=info.loss)
        return optax.apply_updates(params, updates), state

    adapters = init_adapters(jax.random.key(flags.seed), frozen, config["n_layer"], flags.rank)
    params = adapters if flags.no_pack else accumax.pack(adapters)
    state, seconds = tx.init(params), []
    print(f"held-out perplexity before: {(before := perplexity(params)):.1f}")
    for _ in (bar := cli.progress(range(flags.updates), "update")):
        for batch in itertools.islice(train, flags.accumulate_grad_batches):
            start = time.perf_counter()
            params, state = jax.block_until_ready(step(params, state, frozen, *batch))
            seconds.append(time.perf_counter() - start)
        window = accumax.last_window(state)
        bar.set_postfix(loss=f"{window.value:.2f}", tokens=int(window.weight), refresh=False)
    print(f"held-out perplexity after:  {(after := perplexity(params)):.1f}")
    print(f"median step, {'unpacked' if flags.no_pack else 'packed'}: {1e3 * np.median(seconds):.0f} ms")
    save_adapters(flags.adapters, params if flags.no_pack else params.unpack())
    return before, after


if __name__ == "__main__":
    main()
