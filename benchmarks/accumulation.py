"""Accumulation across steps, beside `optax.MultiSteps`."""

from collections.abc import Iterator

import jax
import optax

import accumax
from benchmarks.harness import Jitted, Table, optimizer, race, random_arrays
from benchmarks.workloads import TRANSFORMER, clipped


def run() -> Iterator[Table]:
    params, grads = random_arrays(TRANSFORMER, 0), jax.device_put(random_arrays(TRANSFORMER, 1))
    window = {
        "accumulate": accumax.accumulate(clipped(), 8),
        "accumulate, accumax.adamw inside": accumax.accumulate(clipped(accumax.adamw), 8),
        "accumulate, gate='select'": accumax.accumulate(clipped(), 8, gate="select"),
        "accumax.MultiSteps": accumax.MultiSteps(clipped(), 8),
        "optax.MultiSteps": optax.MultiSteps(clipped(), 8),
    }
    contenders = {name: optimizer(tx, params, grads, steps=8) for name, tx in window.items()}
    yield race("A window of 8 calls: clip and AdamW on 147 tensors, 25M parameters", contenders, rounds=9)

    never = 1_000_000
    contenders = {
        "accumulate": optimizer(accumax.accumulate(clipped(), never), params, grads),
        "optax.MultiSteps": optimizer(optax.MultiSteps(clipped(), never), params, grads),
        "floor: sum += gradient": Jitted(optax.tree.add, optax.tree.zeros_like(params), grads, result=None),
    }
    yield race("One call that does not close its window, on the same tree", contenders, rounds=9, calls=4)
