"""Which selection for which data: a classifier of digits with a fifth of its labels wrong."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import accumax
from benchmarks.harness import Row, Table, Tree, random_arrays, sized

BATCH, CHOSEN, STEPS, WARM_UP, SEEDS = 128, 32, sized(1500, 2), sized(100, 2), sized(3, 1)


def logits(params: Tree, pixels: Array) -> Array:
    return jax.nn.relu(pixels @ params[0] + params[1]) @ params[2]


def loss_fn(params: Tree, batch: Tree) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, batch["pixels"]), batch["labels"])


def train(
    params: Tree, data: Tree, select: accumax.Selector | None, seed: int, steps: int, baseline: Array | None = None
) -> Tree:
    """With a `baseline` for each example, the scores are the losses less that."""
    tx = accumax.adamw(3e-3)
    step = accumax.make_step(accumax.batch_grad(loss_fn, select=select), tx)

    def advance(carry: Tree, keys: Array) -> tuple[Tree, None]:
        rows = jax.random.choice(keys[0], len(data["labels"]), (BATCH,), replace=False)
        batch = jax.tree.map(lambda x: x[rows], data)
        scores = None if baseline is None else loss_fn(carry[0], batch) - baseline[rows]
        return step(*carry, batch, scores=scores, select_key=select and keys[1])[:2], None

    return jax.lax.scan(advance, (params, tx.init(params)), jax.random.split(jax.random.key(seed), (steps, 2)))[0][0]


def accuracies(noise: float, seed: int) -> dict[str, float]:
    rng, digits = np.random.default_rng(seed), load_digits()
    training, holdout, test = np.split(rng.permutation(len(digits.target)), [1000, 1300])
    noisy = np.where(rng.random(len(digits.target)) < noise, rng.integers(1, 10, len(digits.target)), 0)

    def part(rows: np.ndarray, labels: np.ndarray = (digits.target + noisy) % 10) -> Tree:
        return {"pixels": jnp.float32(digits.data[rows] / 16), "labels": jnp.int32(labels[rows])}

    # The holdout model has noisy labels too, and is stopped before it learns them by heart.
    start = jax.device_put(random_arrays([(64, 256), (256,), (256, 10)], seed))
    baseline = loss_fn(train(start, part(holdout), None, seed, WARM_UP), part(training))
    warm, skipping = train(start, part(training), None, seed, WARM_UP), accumax.hardest(CHOSEN, skip_fraction=0.25)
    ways = {
        "all 128": (start, None, None),
        "32 at random": (start, accumax.random_hard(CHOSEN, min_loss=None), None),
        "hardest(32)": (start, accumax.hardest(CHOSEN), None),
        "hardest(32, max_loss=2)": (start, accumax.hardest(CHOSEN, max_loss=2), None),
        "hardest(32, skip_fraction=0.25)": (start, skipping, None),
        "the same, after 100 more updates on all": (warm, skipping, None),
        "hardest(32), reducible holdout loss": (start, accumax.hardest(CHOSEN), baseline),
    }
    clean = part(test, digits.target)
    trained = {name: train(x, part(training), select, seed, STEPS, base) for name, (x, select, base) in ways.items()}
    return {
        name: 100 * float(jnp.mean(logits(x, clean["pixels"]).argmax(1) == clean["labels"]))
        for name, x in trained.items()
    }


def run() -> Iterator[Table]:
    rows: dict[str, Row] = {}
    for noise in sized((0.0, 0.2), (0.2,)):
        runs = [accuracies(noise, seed) for seed in range(SEEDS)]
        for name in runs[0]:
            found = [run[name] for run in runs]
            rows.setdefault(name, {"": name})[f"{noise:.0%} wrong labels"] = f"{min(found):.0f} to {max(found):.0f}"
    yield Table(f"Accuracy on held-out digits, {STEPS:,} updates, the range of {SEEDS} seeds", list(rows.values()))
