"""Where to cut a forward pass, so that few bytes cross the cuts and no segment between two of them is large."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from accumax._jaxpr.liveness import Lifetime, crossing_bytes

_MAX_PLACES = 1024  # The search is quadratic in the places that it considers.
_CAPS = 32  # So many limits on the size of a segment are tried.
_NEARLY = 1.15  # Of the ways that take at most so many times the least memory, the one that repeats least is chosen.


class Operation(NamedTuple):
    activations: float  # The bytes that it leaves for the backward pass.
    work: float  # Its multiplications.


class _Segments(NamedTuple):
    cuts: list[int]
    memory: float
    repeated: float  # Multiplications.


def plan_segments(operations: Sequence[Operation], lifetimes: Sequence[Lifetime], alone: Collection[int]) -> list[int]:
    """Return the number of the first operation of each segment. Each of those in `alone` is a segment by itself.

    The memory of a choice is that of all values that cross a cut, and of the activations of its largest segment.
    """
    forced = {0, len(operations), *alone, *(i + 1 for i in alone)}
    places = np.array(sorted(forced | _narrow_places(len(operations), lifetimes)))

    # Each of these matrices has an entry [i, j] for the segment from place i to place j.
    def between_places(each: Sequence[float]) -> np.ndarray:
        repeatable = [0 if i in alone else x for i, x in enumerate(each)]
        totals = np.cumsum([0, *repeatable], dtype=float)[places]
        return totals[None, :] - totals[:, None]

    size, work = between_places([x.activations for x in operations]), between_places([x.work for x in operations])
    saved = _saved(places, lifetimes)
    forced_so_far = np.cumsum(np.isin(places, list(forced)))
    spans_a_forced_cut = forced_so_far[:, None] != np.roll(forced_so_far, 1)[None, :]
    saved[spans_a_forced_cut] = np.inf
    is_shortest = np.eye(len(places), k=1, dtype=bool)

    def cheapest(cap: float) -> _Segments:
        cuts, total = _shortest_path(np.where((size <= cap) | is_shortest, saved, np.inf))
        largest = max((size[i, j] for i, j in itertools.pairwise(cuts)), default=0)
        start_of_last = cuts[-2]  # The last segment is not recomputed.
        return _Segments(cuts, total + largest, work[0, start_of_last])

    choices = [cheapest(cap) for cap in size[0, -1] * np.geomspace(1, 1 / 256, _CAPS)]
    least = min(x.memory for x in choices)
    chosen = min((x for x in choices if x.memory <= _NEARLY * least), key=lambda x: (x.repeated, x.memory))
    return [int(places[i]) for i in chosen.cuts[:-1]]


def _shortest_path(cost: np.ndarray) -> tuple[list[int], float]:
    """Return the places on the cheapest way from the first to the last, and its cost."""
    best, previous = np.zeros(len(cost)), np.zeros(len(cost), int)
    for j in range(1, len(cost)):
        previous[j] = np.argmin(best[:j] + cost[:j, j])
        best[j] = best[previous[j]] + cost[previous[j], j]
    path = [len(cost) - 1]
    while path[0]:
        path.insert(0, int(previous[path[0]]))
    return path, best[-1]


def _narrow_places(count: int, lifetimes: Sequence[Lifetime]) -> set[int]:
    """Return, of each few neighbouring places before an operation, the one that the fewest bytes cross."""
    crossing, step = crossing_bytes(lifetimes, count + 1), count // _MAX_PLACES + 1
    return {start + int(np.argmin(crossing[start : start + step])) for start in range(0, count, step)}


def _saved(places: np.ndarray, lifetimes: Sequence[Lifetime]) -> np.ndarray:
    """Return the bytes that are made in each segment and read after it. A value counts once, for all its cuts."""
    born, dies, nbytes = np.array(lifetimes, float).reshape(-1, 3).T
    born, dies = (np.searchsorted(places, x, "right") - 1 for x in (born, dies))
    # A value counts for the segments that start no later than it is born, and that end between its birth and its death.
    changes = np.zeros((len(places), len(places)))
    np.add.at(changes, (born, born + 1), nbytes)
    np.add.at(changes, (born, dies + 1), -nbytes)
    return changes.cumsum(axis=1)[::-1].cumsum(axis=0)[::-1]
