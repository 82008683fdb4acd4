"""The command line: flags, one-line errors and the progress bar."""

import argparse
import contextlib
import io
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

import accumax


def fail(message: object) -> NoReturn:
    sys.exit(f"error: {' '.join(str(message).splitlines())}")


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description)
        if isinstance(sys.stdout, io.TextIOWrapper):  # A word that the terminal cannot show must not end a run.
            sys.stdout.reconfigure(errors="backslashreplace")

    def error(self, message: str) -> NoReturn:
        fail(message)

    def count(self, flag: str, default: int, meaning: str) -> None:
        self.add_argument(flag, type=count, default=default, metavar="N", help=f"{meaning} (default: {default})")

    def number(self, flag: str, default: float | None, meaning: str) -> None:
        meaning += "" if default is None else f" (default: {default})"
        self.add_argument(flag, type=_positive, default=default, metavar="X", help=meaning)

    def output(self, flag: str, default: str, meaning: str) -> None:
        self.add_argument(flag, type=Path, default=default, metavar="PATH", help=f"{meaning} (default: {default})")

    def memory_budget(self, chooses: str) -> None:
        self.add_argument(
            "--memory-budget", type=_memory, metavar="BYTES", help=f"such as 2GiB: choose {chooses} to fit in this"
        )

    def seed(self) -> None:
        self.add_argument("--seed", type=_seed, default=0, metavar="N", help="of all randomness (default: 0)")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not allowed. Use a whole number of 1 or more.")
    return int(text)


def _memory(text: str) -> str:
    try:
        accumax.jit(memory=text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text} is not allowed. Use a whole number from 0 to {2**32 - 1}.")
    return int(text)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not allowed. Use a number above 0, such as 0.1.")


def window_length(simulated_batch_size: int, batch_size: int, num_replicas: int = 1) -> int:
    try:
        return accumax.accumulation_steps(simulated_batch_size, batch_size, num_replicas)
    except ValueError as error:
        fail(error)


def size_within(
    budget: str, build: Callable[[int], Callable[..., object]], batch_size: int, *args: object, **kwargs: object
) -> int:
    """Return the largest divisor of `batch_size` with which the step fits in `--memory-budget`, and say why."""
    try:
        fit = accumax.fit_size(build, *args, batch_size=batch_size, budget=budget, **kwargs)
    except ValueError as error:
        sys.exit(f"error: --memory-budget {budget}: {error}")
    print(fit)
    return fit.size


def plan_of(step: Callable[..., object], *args: object) -> accumax.Fit:
    """Return the plan of a step under `accumax.jit`, or stop with the reason why nothing fits."""
    try:
        return step.plan(*args)
    except ValueError as error:
        fail(error)


def finite(loss: float) -> float:
    """Stop a run that has diverged. Its model could still score well: NaN is never farther than anything."""
    if not math.isfinite(loss):
        fail(f"Training has diverged: the loss is {float(loss)}. Lower --learning-rate.")
    return float(loss)


def check_output(flag: str, path: Path, *inputs: Path | None, is_folder: bool = False) -> None:
    """Refuse, before any work is done, a place for results that cannot serve."""
    if path.exists() and any(x is not None and x.exists() and path.samefile(x) for x in inputs):
        fail(f"{flag} {path} is also an input, which would be overwritten. Give another path.")
    nearest = next(x for x in (path, *path.absolute().parents) if x.exists())
    if nearest.is_dir() != (is_folder or nearest != path):
        fail(
            f"{flag} {path} cannot serve: {nearest} is a {'folder' if nearest.is_dir() else 'file'}. Give another path."
        )
    if not os.access(nearest, os.W_OK):
        fail(f"{flag} {path} cannot serve: {nearest} is not writable. Give another path.")


@contextlib.contextmanager
def saving(file: Path) -> Iterator[None]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, ValueError) as error:
        fail(f"{file} cannot be written ({error}). Give another path.")
    print(f"Saved {file}")


def progress(steps: Iterable[object], unit: str, leave: bool = True) -> tqdm:
    # In a log file, every redraw stays.
    return tqdm(steps, unit=unit, mininterval=0.2 if sys.stderr.isatty() else 10, leave=leave)
