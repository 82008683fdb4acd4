"""What smaller state does to quality: a byte-level language model on Python's language reference."""

import pydoc_data.topics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

import accumax
from benchmarks import training, transformer
from benchmarks.harness import Row, Table, sized

LENGTH, SEEDS = 32, sized(3, 1)


def sequences() -> tuple[np.ndarray, np.ndarray]:
    """Return the text to train on, and held-out sequences. Every tenth paragraph is held out; none occurs twice."""
    parts = (" ".join(part.split()) for text in pydoc_data.topics.topics.values() for part in text.split("\n\n"))
    paragraphs = list(dict.fromkeys(parts))
    train, held_out = (
        np.frombuffer("\n".join(x for i, x in enumerate(paragraphs) if (i % 10 == 0) == test).encode(), np.uint8)
        for test in (False, True)
    )
    return train, held_out[: len(held_out) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)


def batch_of(tokens: np.ndarray) -> transformer.Batch:
    return {"tokens": jnp.asarray(tokens, jnp.int32), "mask": jnp.ones((len(tokens), LENGTH))}


class Option(NamedTuple):
    optimizer: optax.GradientTransformation
    dtype: DTypeLike = jnp.float32  # Of the parameters.
    accumulator_dtype: DTypeLike | None = None


def held_out_losses(option: Option, steps: int, examples: int, size: int | None) -> list[float]:
    """All compute in float32, so that only the storage differs."""
    (train, held_out), losses = sequences(), []
    tx = optax.chain(accumax.clip_by_global_norm(1.0), option.optimizer)
    way = training.fused(tx, size, training.FLOAT32_LOSS, accumulator_dtype=option.accumulator_dtype)
    step, evaluate = jax.jit(way.step, donate_argnums=(0, 1)), jax.jit(training.FLOAT32_LOSS)
    for seed in range(SEEDS):
        params = transformer.initial(transformer.shapes(2, 128, 256, option.dtype), seed)
        state = way.tx.init(params)
        for starts in np.random.default_rng(seed).integers(len(train) - LENGTH, size=(steps, examples, 1)):
            params, state = step(params, state, batch_of(train[starts + np.arange(LENGTH + 1)]))
        losses.append(float(evaluate(params, batch_of(held_out))))
    return losses


def compare(options: Mapping[str, Option], steps: int, examples: int, size: int | None = None) -> list[Row]:
    rows: list[Row] = []
    means = []
    for name, option in options.items():
        means.append(np.mean(losses := held_out_losses(option, steps, examples, size)))
        row: Row = {"": name} | {f"seed {seed}": f"{loss:.4f}" for seed, loss in enumerate(losses)}
        rows.append(row | {"mean against float32": f"{100 * (means[-1] / means[0] - 1):+.2f}%"})
    return rows


def schedule(steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, 1e-3, steps // 20, steps)


def run() -> Iterator[Table]:
    rate, half = schedule(steps := sized(800, 2)), jnp.bfloat16
    options = {
        "float32 optax.adamw": Option(optax.adamw(rate)),
        "8-bit moments": Option(accumax.adamw(rate, state_bits=8)),
        "bfloat16 moments": Option(accumax.adamw(rate, mu_dtype=half, nu_dtype=half)),
        "bfloat16 weights, stochastic_rounding": Option(accumax.stochastic_rounding(accumax.adamw(rate)), half),
        "the same, 8-bit moments": Option(accumax.stochastic_rounding(accumax.adamw(rate, state_bits=8)), half),
        "plain bfloat16, optax.adamw": Option(optax.adamw(rate), half),
    }
    options = dict(list(options.items())[: sized(None, 1)])
    yield Table(
        f"Held-out loss in nats a byte: 0.4M parameters, {steps} updates of 8 sequences", compare(options, steps, 8)
    )

    rate = schedule(steps := sized(300, 2))
    smallest = accumax.stochastic_rounding(accumax.adamw(rate, state_bits=8))
    options = {
        "float32 optax.adamw": Option(optax.adamw(rate)),
        "a bfloat16 sum": Option(optax.adamw(rate), accumulator_dtype=half),
        "the same, bfloat16 weights and 8-bit moments": Option(smallest, half, half),
    }
    options = dict(list(options.items())[sized(0, -1) :])
    yield Table(f"The same, {steps} updates of 64 microbatches of one sequence", compare(options, steps, 64, 1))
