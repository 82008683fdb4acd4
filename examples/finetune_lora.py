"""Fine-tune GPT-2 on long sequences of a text file: with LoRA, or all its weights in little memory.

The model has no checkpoint, and the step is an ordinary one, which `accumax.jit` fits into --memory-budget. Each
update's sequences are split by length, so that little padding is computed.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import accumax
from helpers import cli
from helpers.costs import Meter, Report, in_a_new_process, peak_bytes
from helpers.pretrained import Sequences, layer_norm, load_gpt2, save_weights, token_sequences
from helpers.text import python_manual, read_text

ADAPTED = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
FULL = ("small", "float32", "optax")
Tensors = dict[str, Any]
Step = Callable[..., tuple[optax.Params, optax.OptState, Array]]


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: Python's language reference)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--no-pack", action="store_true", help="keep the adapters as separate tensors, for comparison")
    parser.add_argument(
        "--full",
        choices=FULL,
        help="train all weights, not adapters: small has bfloat16 weights and sums, and 8-bit moments"
        ", and optax is plain Optax",
    )
    parser.add_argument("--no-split", action="store_true", help="pad every sequence to --max-length, for comparison")
    parser.add_argument("--compare", action="store_true", help="first do the same with plain Optax, in another process")
    parser.memory_budget("microbatches, tiles and remat")
    parser.count("--rank", 8, "of each adapter")
    parser.count("--batch-size", 1, "sequences of the full length in a batch; more of shorter ones")
    parser.add_argument(
        "--max-length",
        type=cli.count,
        metavar="N",
        help="tokens in a sequence (default: the most that the model takes)",
    )
    parser.count("--accumulate-grad-batches", 16, "multiplies the batch: batches in one update")
    parser.count("--updates", 8, "updates to make")
    parser.number("--learning-rate", None, "at the start; it falls to 0 (default: 0.002, or with --full 0.0001)")
    parser.output("--adapters", "out/lora.safetensors", "where to save them, or with --full the weights")
    parser.seed()
    flags = parser.parse_args(argv)
    cli.check_output("--adapters", flags.adapters, flags.text, Path(flags.model, "model.safetensors"))
    if flags.full == "optax" and flags.memory_budget:
        cli.fail("--full optax runs under jax.jit, which takes no --memory-budget. Use --full float32 or --full small.")
    flags.learning_rate = flags.learning_rate or (1e-4 if flags.full else 2e-3)
    flags.plain = flags.full == "optax"
    return flags


def init_adapters(key: Array, weights: Tensors, layers: int, rank: int) -> Tensors:
    """Each adds x·down·up to a linear layer. With `up` at 0, training starts from the pretrained model."""
    adapters = {}
    for i, name in enumerate(f"h.{layer}.{part}" for layer in range(layers) for part in ADAPTED):
        inputs, outputs = weights[f"{name}.weight"].shape
        down = jax.random.normal(jax.random.fold_in(key, i), (inputs, rank)) / inputs**0.5
        adapters[name] = {"down": down, "up": jnp.zeros((rank, outputs))}
    return adapters


def gpt2(config: dict[str, Any], weights: Tensors, adapters: Tensors, tokens: Array) -> Array:
    """Return the last hidden vector of each token."""

    def linear(name: str, x: Array) -> Array:
        change = x @ adapters[name]["down"] @ adapters[name]["up"] if adapters else 0
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"] + change

    def norm(name: str, x: Array) -> Array:
        return layer_norm(weights, name, x, config["layer_norm_epsilon"])

    x = jnp.float32(weights["wte.weight"][tokens]) + weights["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{layer}" for layer in range(config["n_layer"])):
        heads = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(*tokens.shape, 3, config["n_head"], -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += linear(f"{block}.attn.c_proj", attended.reshape(x.shape))
        x += linear(f"{block}.mlp.c_proj", jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return norm("ln_f", x)


def accumax_step(flags: argparse.Namespace, loss_fn: Callable[..., Array]) -> tuple[optax.GradientTransformation, Step]:
    rate, is_small = optax.cosine_decay_schedule(flags.learning_rate, flags.updates), flags.full == "small"
    adamw = accumax.stochastic_rounding(accumax.adamw(rate, state_bits=8)) if is_small else accumax.adamw(rate)
    inner = optax.chain(accumax.clip_by_global_norm(1.0), adamw)
    tx = accumax.accumulate(inner, every_k=None, accumulator_dtype=jnp.bfloat16 if is_small else None)

    @accumax.jit(memory=flags.memory_budget, donate_argnums=(0, 1))
    def step(params: optax.Params, state: optax.OptState, part: Sequences, frozen: Tensors, is_last: Array) -> tuple:
        loss, grads = jax.value_and_grad(loss_fn)(params, part, frozen)
        # The window weighs each part by its real tokens, so its gradient is the mean over all of them.
        updates, state = tx.update(grads, state, params, weight=part.mask.sum(), flush=is_last)
        return optax.apply_updates(params, updates), state, loss

    return tx, step


def optax_step(flags: argparse.Namespace, loss_fn: Callable[..., Array]) -> tuple[optax.GradientTransformation, Step]:
    """For comparison. It gives every batch the same weight, however many tokens it has."""
    rate = optax.cosine_decay_schedule(flags.learning_rate, flags.updates)
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)), flags.accumulate_grad_batches)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: optax.Params, state: optax.OptState, part: Sequences, frozen: Tensors, _: Array) -> tuple:
        loss, grads = jax.value_and_grad(loss_fn)(params, part, frozen)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return tx.gradient_transformation(), step


def fine_tune(flags: argparse.Namespace, save: bool = True) -> Report:
    text = read_text(flags.text) if flags.text else python_manual()
    config, encode, frozen = load_gpt2(flags.model)
    length = flags.max_length or config["n_positions"]
    if length > config["n_positions"]:
        cli.fail(f"--max-length {length} is beyond the model. Use {config['n_positions']} or less.")
    sequences = token_sequences(text, encode, length)
    order = np.random.default_rng(flags.seed).permutation(len(sequences.mask))
    if len(order) < 2:
        cli.fail("The text does not make one batch to train on and one to hold out. Give more, or lower --max-length.")
    held_out, train = np.split(order, [np.clip(len(order) // 10, 1, 12)])
    updates = np.resize(train, (flags.updates, flags.accumulate_grad_batches * flags.batch_size))

    if flags.full:
        params, frozen = optax.tree.cast(frozen, jnp.bfloat16 if flags.full == "small" else None), {}
    else:
        params = init_adapters(jax.random.key(flags.seed), frozen, config["n_layer"], flags.rank)
        params = params if flags.no_pack or flags.plain else accumax.pack(params)

    def unpacked(params: optax.Params) -> Tensors:
        return params.unpack() if isinstance(params, accumax.Packed) else params

    def loss_fn(params: optax.Params, batch: Sequences, frozen: Tensors) -> Array:
        weights, adapters = (params, {}) if flags.full else (frozen, unpacked(params))
        logits = gpt2(config, weights, adapters, batch.tokens) @ weights["wte.weight"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean(where=batch.mask)

    tx, step = (optax_step if flags.plain else accumax_step)(flags, loss_fn)
    evaluate = jax.jit(loss_fn) if flags.plain else accumax.jit(loss_fn, memory=flags.memory_budget)
    state, size = tx.init(params), flags.batch_size

    def parts_of(rows: np.ndarray) -> list[Sequences]:
        if flags.plain or flags.no_split:
            return [sequences.take(rows[i : i + size]) for i in range(0, len(rows), size)]
        return accumax.split_by_length(sequences.take(rows), sequences.mask[rows], max_tokens=size * length)

    def perplexity(params: optax.Params) -> float:
        total = sum(evaluate(params, part, frozen) * part.mask.sum() for part in parts_of(held_out))
        return cli.finite(jnp.exp(total / sequences.mask[held_out].sum()))

    if not flags.plain:
        longest = max(parts_of(updates[0]), key=lambda part: part.mask.shape[1])
        print(fit := cli.plan_of(step, params, state, longest, frozen, True))
    print(f"held-out perplexity before: {(before := perplexity(params)):.1f}")
    meter = Meter()
    for rows in (bar := cli.progress(updates, "update")):
        parts, total = parts_of(rows), 0.0
        for part in parts:
            with meter.timing(part.mask):
                params, state, loss = jax.block_until_ready(step(params, state, part, frozen, part is parts[-1]))
            total += cli.finite(loss) * part.mask.sum()
        bar.set_postfix(loss=f"{total / sequences.mask[rows].sum():.2f}", refresh=False)
    report = Report(
        before, perplexity(params), meter.tokens_a_second(), peak_bytes(), None if flags.plain else fit.budget
    )
    if save:
        save_weights(flags.adapters, unpacked(params))
    return report


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    flags, reports = parse_flags(argv), {}
    if flags.compare:  # A process has one peak, so this needs its own.
        reports["plain Optax"] = in_a_new_process(fine_tune, argparse.Namespace(**vars(flags) | {"plain": True}), False)
    report = reports["plain Optax" if flags.plain else "accumax"] = fine_tune(flags)
    for name, result in reports.items():
        print(f"{name:13}{result}")
    return report.before, report.after


if __name__ == "__main__":
    main()
