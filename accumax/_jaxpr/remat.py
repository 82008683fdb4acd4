"""Checkpoints for a function that was written without them."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from accumax._jaxpr.calls import Call, Scan, Trip, bodies, has_effect, name_of, refs_of, within
from accumax._jaxpr.interpreter import Program, bind, run, trace, type_of
from accumax._jaxpr.liveness import Lifetime, crossing_bytes
from accumax._jaxpr.primitives import multiplications, traits_of
from accumax._util.trees import PyTree


def with_checkpoints(fn: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    """Return `fn(params)`, computed such that a backward pass recomputes most activations instead of keeping them.

    The body of each scan gets a `jax.checkpoint`. The straight code around the scans is cut into segments, and each but
    the last gets one too. The same equations run on the same values, so every random number stays what it was.
    """
    # The calls of one jitted layer share their variables. Tracing again, with each call inlined, gives each its own.
    flat = trace(functools.partial(trace(fn, params).with_rule, _flatten), params)
    program = flat.program
    alone = {i for i, eqn in enumerate(program.eqns) if _stays_alone(eqn)}
    last_read = {var: i for i, eqn in enumerate(program.eqns) for var in eqn.invars if isinstance(var, Var)}
    last_read |= {var: len(program.eqns) for var in program.outputs if isinstance(var, Var)}

    values: dict[Var, PyTree] = {**program.constants, **dict(zip(program.inputs, jax.tree.leaves(params), strict=True))}
    for segment in plan_segments(program, alone):
        eqns = program.eqns[segment.start : segment.stop]
        read = dict.fromkeys(var for eqn in eqns for var in eqn.invars if isinstance(var, Var))
        inputs = [var for var in read if var in values]
        outputs = [var for eqn in eqns for var in eqn.outvars if last_read.get(var, -1) >= segment.stop]
        compute = functools.partial(run, Program(inputs, eqns, outputs, {}))
        if segment.start not in alone and segment.stop < len(program.eqns):
            compute = jax.checkpoint(compute)
        values.update(zip(outputs, compute([values[var] for var in inputs]), strict=True))
    return flat.as_results(run(Program([], [], program.outputs, values), []))


def _flatten(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
    """The rule that inlines each `jit`, and checkpoints the body of each scan."""
    if (call := Call.of(eqn)) and call.is_plain:
        return run(call.body, operands, _flatten)
    if not (scan := Scan.of(eqn)) or _has_checkpoint(scan.body):
        return bind(eqn, operands)
    # A loop already keeps XLA from merging the recomputation with the forward pass, unless it is unrolled.
    is_unrolled = scan.options["unroll"] != 1 or scan.options["length"] <= 1
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=is_unrolled)
    return scan.run(lambda trip: Trip(_in_one_checkpoint(scan.body, trip.values, checkpoint)), Trip(operands)).values


def _in_one_checkpoint(body: Program, args: Sequence[PyTree], checkpoint: Callable[..., PyTree]) -> Sequence[PyTree]:
    """Run the body of a scan. An effect that returns nothing, such as a print, follows the checkpoint."""
    if any(map(_cannot_repeat, body.eqns)):
        body = trace(functools.partial(run, body, rule=_inlined), args).program
    effects = [eqn for eqn in body.eqns if _cannot_repeat(eqn)]
    if any(eqn.outvars or refs_of(eqn) for eqn in effects):
        return with_checkpoints(functools.partial(run, body), args)
    shown = list(dict.fromkeys(x for eqn in effects for x in eqn.invars if isinstance(x, Var)))
    others = [eqn for eqn in body.eqns if eqn not in effects]
    pure = Program(body.inputs, others, [*shown, *body.outputs], body.constants)
    outputs = checkpoint(functools.partial(run, pure))(args)
    run(Program(shown, effects, [], {}), outputs[: len(shown)])
    return outputs[len(shown) :]


def _inlined(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
    call = Call.of(eqn)
    return run(call.body, operands, _inlined) if call and call.is_plain else bind(eqn, operands)


def _has_checkpoint(body: Program) -> bool:
    """Return whether the user has checkpointed a body: it has one, and no matrix product outside."""

    def outermost(program: Program) -> list[JaxprEqn]:
        calls = ((eqn, Call.of(eqn)) for eqn in program.eqns)
        return [x for eqn, call in calls for x in (outermost(call.body) if call and not call.is_checkpoint else [eqn])]

    others = [eqn for eqn in outermost(body) if not Call.of(eqn)]
    return len(others) < len(outermost(body)) and not any(map(multiplications, others))


def _cannot_repeat(eqn: JaxprEqn) -> bool:
    return has_effect(eqn) or bool(refs_of(eqn)) or any(name_of(x) == "new_ref" for x in within(eqn))


def _stays_alone(eqn: JaxprEqn) -> bool:
    """Inside a segment, a scan or a checkpoint of the user's would be recomputed twice."""
    return bool(Scan.of(eqn) or ((call := Call.of(eqn)) and (call.is_checkpoint or call.rebind))) or _cannot_repeat(eqn)


_MAX_PLACES = 1024  # The search is quadratic in the places that it considers.
_CAPS = 32
_NEARLY = 1.15


class _Segments(NamedTuple):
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

    def cheapest(cap: float) -> _Segments:
        cost = np.where((size <= cap) | np.eye(len(places), k=1, dtype=bool), saved, np.inf)
        best, start = np.zeros(len(places)), np.zeros(len(places), int)
        for j in range(1, len(places)):
            start[j] = np.argmin(best[:j] + cost[:j, j])
            best[j] = best[start[j]] + cost[start[j], j]
        cuts = [len(places) - 1]
        while cuts[0]:
            cuts.insert(0, int(start[cuts[0]]))
        largest = max((size[i, j] for i, j in itertools.pairwise(cuts)), default=0)
        return _Segments(cuts, best[-1] + largest, work[0, cuts[-2:][0]])  # The last segment is not recomputed.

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
    live = crossing_bytes(map(Lifetime, born, dies, nbytes), count + 1)
    step = count // _MAX_PLACES + 1
    return {start + int(np.argmin(live[start : start + step])) for start in range(0, count, step)}


def _saved(places: int, born: np.ndarray, dies: np.ndarray, nbytes: np.ndarray) -> np.ndarray:
    """Return the bytes that are made in each segment and read after it. A value counts once, for all its cuts."""
    changes = np.zeros((places, places))
    np.add.at(changes, (born, born + 1), nbytes)
    np.add.at(changes, (born, dies + 1), -nbytes)
    return changes.cumsum(axis=1)[::-1].cumsum(axis=0)[::-1]


def _activations(eqn: JaxprEqn) -> float:
    """XLA stores the result of a product or a gather. It fuses most others into their readers, so they count less."""
    return sum(
        _nbytes(var) * (1 if traits_of(x).role == "product" or name_of(x) == "gather" else 0.25)
        for x in within(eqn)
        if not bodies(x)
        for var in x.outvars
    )
