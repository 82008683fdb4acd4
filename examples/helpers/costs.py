"""What a run of a language model costs: its speed, and the memory that its process really took."""

import contextlib
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np


class Report(NamedTuple):
    before: float  # The held-out perplexity.
    after: float
    tokens_a_second: float
    peak_bytes: float  # That the process has really held.
    budget: int | None  # That each step had.

    def __str__(self) -> str:
        speed, peak = f"{self.tokens_a_second:,.0f} tokens a second", f"{self.peak_bytes / 1e6:,.0f} MB at the peak"
        budget = f", with a budget of {self.budget / 1e6:,.0f} MB for a step" if self.budget else ""
        return f"held-out perplexity {self.after:.1f}, {speed}, {peak}{budget}"


class Meter:
    """Counts real tokens and their time. A shape's first call compiles, so it is taken to last as the others do."""

    def __init__(self) -> None:
        self.tokens = 0
        self.seconds: dict[tuple[int, ...], list[float]] = {}

    @contextlib.contextmanager
    def timing(self, mask: np.ndarray) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.tokens += np.count_nonzero(mask)
        self.seconds.setdefault(mask.shape, []).append(time.perf_counter() - start)

    def tokens_a_second(self) -> float:
        return self.tokens / sum(len(times) * float(np.mean(times[1:] or times)) for times in self.seconds.values())


def peak_bytes() -> float:
    """Return the most that this process has held: on its accelerator or, with none, in all."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "win32":
        return math.nan
    import resource  # Windows has no such module.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_a_new_process(run: Callable[..., Report], *args: object) -> Report | str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(run, *args).result()
        except (BrokenProcessPool, jax.errors.JaxRuntimeError) as error:  # The two ways to run out of memory.
            return f"did not finish: {str(error).splitlines()[0]}"
