"""Other people's models under accumax: run at a tiny size, and compiled for an H100 at their real one."""

import itertools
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
    budget: int  # GiB.
    size: int = 1
    has_tiles: bool = True
    is_studied: bool = True  # Beside its budget, it is compiled by hand and for a whole card.


CARD = 74  # The GiB of an H100 of 80 GB.
MODELS = {
    "keras-hub's Llama, 1.24B": Model(real_models.keras_llama, 21),
    "Tunix's Qwen3, 8B with LoRA": Model(real_models.tunix_qwen, 21),
    "transformers' Llama, 1.5B": Model(real_models.transformers_llama, 25),
    "Keras's ResNet-50": Model(real_models.keras_resnet, 14, has_tiles=False),
    "diffusers' U-Net, 0.86B": Model(real_models.diffusers_unet, 21, size=2, is_studied=False),
    "transformers' Whisper, 0.76B": Model(real_models.transformers_whisper, 21, is_studied=False),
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


class Cost(NamedTuple):
    peak: float  # GiB.
    tracing: float  # Seconds, with lowering.
    in_all: float  # Seconds, with compiling too.


def cost(job: Job, step: Callable[..., Tree]) -> Cost:
    args, start = h100_target.shapes_on_one(job.args), time.perf_counter()
    lowered = jax.jit(lambda *args: step(*args), donate_argnums=range(job.batch)).lower(*args)
    tracing = time.perf_counter() - start
    return Cost(peak_bytes(lowered.compile()) / 2**30, tracing, time.perf_counter() - start)


def planned(job: Job, gib: int) -> tuple[accumax.Fit, float]:
    """Return the plan of `accumax.jit`, and the seconds that a first call would wait for it."""
    step = accumax.jit(lambda *args: job.step(*args), memory=gib * 2**30, donate_argnums=range(job.batch))
    args, start = h100_target.shapes_on_one(job.args), time.perf_counter()
    step.trace(*args)
    seconds = time.perf_counter() - start
    return step.plan(*args), seconds


def described(fit: accumax.Fit) -> str:
    words = [f"size {fit.size}"] * bool(fit.size) + ["remat"] * fit.remat
    words += [f"tiles of {fit.max_array_bytes >> 20} MiB"] if fit.max_array_bytes else []
    return ", ".join(words) or "plain"


def within_the_budget(model: Model, job: Job, plain: Cost) -> Row:
    fit, seconds = planned(job, model.budget)
    chosen = accumax.microbatch(job.step, job.batch, fit.size, max_array_bytes=fit.max_array_bytes, remat=fit.remat)
    row: Row = {"plain GiB": plain.peak, "budget": model.budget, "GiB": fit.peak_bytes / 2**30, "plan": described(fit)}
    row |= {"multiplications": fit.multiplications, "programs": len(fit.tried)}
    return row | {"wait": seconds / cost(job, chosen).in_all if model.is_studied else None}


def on_a_whole_card(model: Model, job: Job, plain: Cost, work: int) -> Row:
    """The grid goes from the fewest multiplications to the most, so its best is the first setting that fits."""
    fit, by_hand = planned(job, CARD)[0], 1.0
    for remat, limit in itertools.product((False, True), (None, "1GiB", "256MiB")) if plain.peak > CARD else ():
        step = accumax.microbatch(job.step, job.batch, model.size, max_array_bytes=limit, remat=remat)
        if cost(job, step).peak <= CARD:
            by_hand = multiplications(step, *job.args) / work
            break
    row: Row = {"GiB": fit.peak_bytes / 2**30, "plan": described(fit), "programs": len(fit.tried)}
    return row | {"multiplications": fit.multiplications, "the best of a grid": by_hand}


def offloaded() -> Row:
    fit = planned(real_models.transformers_llama(False, accumax.offload), 20)[0]
    row: Row = {"": "transformers' Llama, with offload", "budget": 20, "GiB": fit.peak_bytes / 2**30}
    return row | {"plan": described(fit), "multiplications": fit.multiplications, "programs": len(fit.tried)}


def rows_of(name: str) -> tuple[Row, Row | None, Row | None]:
    """Return a model's row by hand, within its budget, and on a whole card."""
    by_hand: Row = {"": name, "difference, millionths": 1e6 * difference(model := MODELS[name])}
    if sized(False, True):
        return by_hand, None, None
    job = model.job(False)
    plain = cost(job, job.step)
    tight = {"": name} | within_the_budget(model, job, plain)
    if not model.is_studied:
        return by_hand, tight, None
    step, work = with_remedies(model, job, "256MiB"), multiplications(job.step, *job.args)
    ours = cost(job, step)
    by_hand |= {"GiB": ours.peak, "multiplications": multiplications(step, *job.args) / work}
    by_hand |= {"tracing": ours.tracing / plain.tracing}
    return by_hand, tight, {"": name} | on_a_whole_card(model, job, plain, work)


def tables(by_hand: list[Row], tight: list[Row], roomy: list[Row]) -> Iterator[Table]:
    yield Table("H100: other people's steps under accumax.jit", tight)
    yield Table(f"H100: the same, given {CARD} GiB", roomy)
    yield Table("H100: the same under microbatch, with remat=True and tiles of 256 MiB", by_hand)


def run() -> Iterator[Table]:
    h100_target.prepare(h100_target.NO_REMAT)
    by_hand, tight, roomy = (list(filter(None, rows)) for rows in zip(*map(rows_of, MODELS), strict=True))
    yield from tables(by_hand, tight if sized(False, True) else [*tight, offloaded()], roomy)
