"""An ordinary Flax script with a contrastive loss, run under `jax.jit`, and then under `accumax.jit`.

Two noisy views of each digit must find each other among all the batch's, so every example meets every other. Both runs
print the same losses. The second stays within --memory-budget.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import Array

import accumax
from helpers import cli
from helpers.images import DATA_HELP, load_images

Step = Callable[[TrainState, Array, Array], tuple[TrainState, Array]]


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help=DATA_HELP)
    parser.count("--batch-size", 512, "images in one update")
    parser.memory_budget("a plan for the second run")
    parser.set_defaults(memory_budget="16MB")
    parser.count("--updates", 10, "updates to make")
    parser.seed()
    return parser.parse_args(argv)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        x = nn.gelu(nn.Conv(32, (3, 3))(pixels[..., None]))
        x = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Conv(64, (3, 3))(x)))
        x = nn.Dense(32)(nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)


def train_step(state: TrainState, pixels: Array, key: Array) -> tuple[TrainState, Array]:
    noise_key, dropout_key = jax.random.split(key)
    views = jnp.concatenate([pixels, pixels])
    views += 0.2 * jax.random.normal(noise_key, views.shape)

    def loss_fn(params: optax.Params) -> Array:
        first, second = jnp.split(state.apply_fn(params, views, rngs={"dropout": dropout_key}), 2)
        return optax.softmax_cross_entropy_with_integer_labels(10 * first @ second.T, jnp.arange(len(first))).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(step: Step, flags: argparse.Namespace, pixels: np.ndarray) -> tuple[list[float], int]:
    """Return the loss of each update, and the peak bytes that XLA counts for the step."""
    model, key = Encoder(), jax.random.key(flags.seed)
    state = TrainState.create(apply_fn=model.apply, params=jax.jit(model.init)(key, pixels[:1]), tx=optax.adam(1e-3))
    batches = pixels[np.random.default_rng(flags.seed).integers(len(pixels), size=(flags.updates, flags.batch_size))]
    state = state.replace(step=jnp.zeros((), int))
    losses = []
    for i, batch in enumerate(batches):
        state, loss = step(state, batch, jax.random.fold_in(key, i))
        losses.append(cli.finite(loss))
    memory = step.lower(state, batches[0], key).compile().memory_analysis()
    return losses, memory.argument_size_in_bytes + memory.temp_size_in_bytes


def main(argv: Sequence[str] | None = None) -> list[tuple[list[float], int]]:
    flags = parse_flags(argv)
    pixels = load_images(flags.data)[0].pixels
    plain_step = jax.jit(train_step, donate_argnums=0)
    fitted_step = accumax.jit(train_step, donate_argnums=0, memory=flags.memory_budget)  # The one line.

    try:
        runs = [train(step, flags, pixels) for step in (plain_step, fitted_step)]
    except ValueError as error:  # Nothing fits.
        cli.fail(error)
    (whole, whole_peak), (split, split_peak) = runs
    print(f"{'update':>8}{'jax.jit':>12}{'accumax.jit':>12}")
    for i, pair in enumerate(zip(whole, split, strict=True), 1):
        print(f"{i:>8}{pair[0]:>12.4f}{pair[1]:>12.4f}")
    print(f"{'peak MB':>8}{whole_peak / 1e6:>12.1f}{split_peak / 1e6:>12.1f}")
    return runs


if __name__ == "__main__":
    main()
