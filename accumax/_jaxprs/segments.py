"""Where to cut a straight program into segments, each of which the backward pass will recompute.

What stays in memory is every value that crosses a cut, and the activations of one segment at a time.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from accumax._jaxprs.interpreter import Program, type_of
from accumax._jaxprs.nested import bodies, within

_MAX_PLACES = 1024  # The search is quadratic in the places that it considers.
_CAPS = 32
_NEARLY = 1.15
# XLA stores the results of these. It fuses most others into their readers, so those count for a quarter.
_STORED = ("dot_general", "conv_general_dilated", "gather")


class _Plan(NamedTuple):
    cuts: list[int]
    memory: float
    repeated: float  # Multiplications.


def plan_segments(program: Program, alone: Collection[int]) -> list[range]:
    """Return the segments, as ranges of equations. Each equation in `alone` is one by itself."""
    eqns = program.eqns
    born, dies, nbytes = _lifetimes(eqns)
    forced = {0, len(eqns), *alone, *(i + 1 for i in alone)}
    places = np.array(sorted(forced | _narrow_places(len(eqns), born, dies, nbytes)))

    def between_places(each: Sequence[float]) -> np.ndarray:
        totals = np.cumsum([0, *(0 if i in alone else x for i, x in enumerate(each))], dtype=float)[places]
        return totals[None, :] - totals[:, None]

    # Each matrix has an entry [i, j] for the segment from place i to place j.
    size, work = between_places(list(map(_activations, eqns))), between_places(list(map(multiplications, eqns)))
    saved = _saved(
        len(places), np.searchsorted(places, born, "right") - 1, np.searchsorted(places, dies, "right") - 1, nbytes
    )
    stretch = np.cumsum(np.isin(places, list(forced)))
    saved[stretch[:, None] != np.roll(stretch, 1)[None, :]] = np.inf  # No segment spans a forced cut.

    def cheapest(cap: float) -> _Plan:
        cost = np.where((size <= cap) | np.eye(len(places), k=1, dtype=bool), saved, np.inf)
        best, start = np.zeros(len(places)), np.zeros(len(places), int)
        for j in range(1, len(places)):
            start[j] = np.argmin(best[:j] + cost[:j, j])
            best[j] = best[start[j]] + cost[start[j], j]
        cuts = [len(places) - 1]
        while cuts[0]:
            cuts.insert(0, int(start[cuts[0]]))
        largest = max((size[i, j] for i, j in itertools.pairwise(cuts)), default=0)
        return _Plan(cuts, best[-1] + largest, work[0, cuts[-2:][0]])  # The last segment is not recomputed.

    plans = [cheapest(cap) for cap in size[0, -1] * np.geomspace(1, 1 / 256, _CAPS)]
    least = min(plan.memory for plan in plans)
    chosen = min((plan for plan in plans if plan.memory <= _NEARLY * least), key=lambda x: (x.repeated, x.memory))
    return [range(places[i], places[j]) for i, j in itertools.pairwise(chosen.cuts)]


def _nbytes(var: Var) -> int:
    aval = type_of(var)
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _lifetimes(eqns: Sequence[JaxprEqn]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return which equation makes each value, which reads it last, and its bytes. Inputs are in memory anyway."""
    born = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars}
    dies = {var: i for i, eqn in enumerate(eqns) for var in eqn.invars if isinstance(var, Var) and var in born}
    return (
        np.array([born[x] for x in dies], int),
        np.array(list(dies.values()), int),
        np.array(list(map(_nbytes, dies)), float),
    )


def _narrow_places(count: int, born: np.ndarray, dies: np.ndarray, nbytes: np.ndarray) -> set[int]:
    """Return, of each few neighbouring places before an equation, the one that the fewest bytes cross."""
    live = np.cumsum(np.bincount(born + 1, nbytes, count + 1) - np.bincount(dies + 1, nbytes, count + 1))
    step = count // _MAX_PLACES + 1
    return {start + int(np.argmin(live[start : start + step])) for start in range(0, count, step)}


def _saved(places: int, born: np.ndarray, dies: np.ndarray, nbytes: np.ndarray) -> np.ndarray:
    """Return the bytes that are made in each segment and read after it. A value counts once, for all its cuts."""
    changes = np.zeros((places, places))
    np.add.at(changes, (born, born + 1), nbytes)
    np.add.at(changes, (born, dies + 1), -nbytes)
    return changes.cumsum(axis=1)[::-1].cumsum(axis=0)[::-1]


def _activations(eqn: JaxprEqn) -> float:
    return sum(
        _nbytes(var) * (1 if x.primitive.name in _STORED else 0.25)
        for x in within(eqn)
        if not bodies(x)
        for var in x.outvars
    )


def multiplications(eqn: JaxprEqn) -> int:
    """Count those of the matrix products and convolutions in an equation. A loop's body counts once."""

    def count(eqn: JaxprEqn) -> int:
        if eqn.primitive.name == "dot_general":
            terms = math.prod(type_of(eqn.invars[0]).shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
        elif eqn.primitive.name == "conv_general_dilated":
            terms = math.prod(
                type_of(eqn.invars[1]).shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:]
            )
        else:
            return 0
        return terms * math.prod(type_of(eqn.outvars[0]).shape)

    return sum(map(count, within(eqn)))
