"""Other people's models under the one line: run at a tiny size, and compiled for an H100 at their real one."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

import accumax
from benchmarks import h100_target, real_models
from benchmarks.harness import Row, Table, Tree, peak_bytes, sized
from benchmarks.real_models import Job
from benchmarks.work import multiplications


class Model(NamedTuple):
    job: Callable[[bool], Job]
    size: int = 1
    has_tiles: bool = True


MODELS = {
    "keras-hub's Llama, 1.24B": Model(real_models.keras_llama),
    "Tunix's Qwen3, 8B with LoRA": Model(real_models.tunix_qwen),
    "transformers' Llama, 1.5B": Model(real_models.transformers_llama),
    "Keras's ResNet-50": Model(real_models.keras_resnet, has_tiles=False),
    "diffusers' U-Net, 0.86B": Model(real_models.diffusers_unet, size=2),
    "transformers' Whisper, 0.76B": Model(real_models.transformers_whisper),
}


def with_remedies(model: Model, job: Job, limit: str) -> Callable[..., Tree]:
    max_array_bytes = limit if model.has_tiles else None
    return accumax.microbatch(job.step, job.batch, model.size, max_array_bytes=max_array_bytes, remat=True)


def difference(model: Model) -> float:
    """Return how far the tiny model's step is from its unsplit self, as a share of what that step changes."""
    job = model.job(True)
    found, expected = (jax.jit(x)(*job.args) for x in (with_remedies(model, job, "8KiB"), job.step))

    def flat(tree: Tree) -> np.ndarray:
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree) if x.dtype == np.float32])

    # Keras returns its logs first, and the others their loss last.
    before = flat(job.args[: job.batch])
    found, expected = (flat(x[1] if isinstance(x[0], dict) and "loss" in x[0] else x[:-1]) for x in (found, expected))
    share = float(np.linalg.norm(found - expected) / np.linalg.norm(expected - before))
    if not share < 1e-2:
        raise AssertionError(f"The split step differs from the unsplit one by {share:.2%} of its change.")
    return share


def cost(job: Job, step: Callable[..., Tree]) -> tuple[float, float]:
    """Return the peak in GiB, and the seconds that tracing and lowering take."""
    args, start = h100_target.shapes_on_one(job.args), time.perf_counter()
    lowered = jax.jit(lambda *args: step(*args), donate_argnums=range(job.batch)).lower(*args)
    seconds = time.perf_counter() - start
    return peak_bytes(lowered.compile()) / 2**30, seconds


def run() -> Iterator[Table]:
    h100_target.prepare(h100_target.NO_REMAT)
    rows: list[Row] = []
    for name, model in MODELS.items():
        rows.append({"": name, "difference, millionths": 1e6 * difference(model)})
        if sized(False, True):
            continue
        job = model.job(False)
        step = with_remedies(model, job, "256MiB")
        (plain, plain_seconds), (peak, seconds) = cost(job, job.step), cost(job, step)
        times = multiplications(step, *job.args) / multiplications(job.step, *job.args)
        rows[-1] |= {"plain GiB": plain, "GiB": peak, "multiplications": times, "tracing": seconds / plain_seconds}
        jax.clear_caches()
    yield Table("H100: other people's steps under microbatch, with remat=True and tiles of 256 MiB", rows)
