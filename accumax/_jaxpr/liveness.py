"""The one count of live bytes: how much memory some arrays take at each moment of a program."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Lifetime(NamedTuple):
    born: int  # The number of the operation that makes the array.
    dies: int  # That of the last one to read it.
    nbytes: float


def live_bytes(lifetimes: Iterable[Lifetime] | np.ndarray, operations: int = 0) -> np.ndarray:
    """Return the bytes that are alive during each operation: its operands, its results, and all that wait for later."""
    born, dies, nbytes = np.reshape(lifetimes if isinstance(lifetimes, np.ndarray) else list(lifetimes), (-1, 3)).T
    count = max(operations, int(dies.max(initial=0)) + 1) + 1
    changes = np.bincount(born.astype(int), nbytes, count) - np.bincount(dies.astype(int) + 1, nbytes, count)
    return np.cumsum(changes)[:-1]


def crossing_bytes(lifetimes: Iterable[Lifetime], operations: int) -> np.ndarray:
    """Return the bytes that are made before each operation, and are read by it or by a later one."""
    return live_bytes((x._replace(born=x.born + 1) for x in lifetimes), operations)
