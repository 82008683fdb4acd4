"""Checkpoints for a function that was written without them."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import JaxprEqn, Var

from accumax._base.trees import PyTree
from accumax._jaxprs.interpreter import Program, bind, run
from accumax._jaxprs.nested import Call, Scan, Trip, kind, refs_of, within
from accumax._jaxprs.segments import multiplications, plan_segments
from accumax._jaxprs.tracing import trace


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
        inputs = list(
            dict.fromkeys(var for eqn in eqns for var in eqn.invars if isinstance(var, Var) and var in values)
        )
        outputs = [var for eqn in eqns for var in eqn.outvars if last_read.get(var, -1) >= segment.stop]
        compute = functools.partial(run, Program(inputs, eqns, outputs, {}))
        if segment.start not in alone and segment.stop < len(program.eqns):
            compute = jax.checkpoint(compute)
        values.update(zip(outputs, compute([values[var] for var in inputs]), strict=True))
    return flat.as_results(run(Program([], [], program.outputs, values), []))


def _flatten(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
    """The rule that inlines each `jit`, and checkpoints the body of each scan."""
    if (call := Call.of(eqn)) and not (call.is_checkpoint or call.places_arrays):
        return run(call.body, operands, _flatten)
    if not (scan := Scan.of(eqn)) or _has_checkpoint(scan.body):
        return bind(eqn, operands)
    if _cannot_repeat(eqn):
        body = functools.partial(with_checkpoints, functools.partial(run, scan.body))
    else:
        # A loop already keeps XLA from merging the recomputation with the forward pass, unless it is unrolled.
        is_loop = scan.options["unroll"] == 1 and scan.options["length"] > 1
        body = jax.checkpoint(functools.partial(run, scan.body), prevent_cse=not is_loop)
    return scan.run(lambda trip: Trip(body(trip.values)), Trip(operands)).values


def _has_checkpoint(body: Program) -> bool:
    """Return whether the user has checkpointed a body: it has one, and no matrix product outside."""

    def outermost(program: Program) -> list[JaxprEqn]:
        calls = ((eqn, Call.of(eqn)) for eqn in program.eqns)
        return [x for eqn, call in calls for x in (outermost(call.body) if call and not call.is_checkpoint else [eqn])]

    others = [eqn for eqn in outermost(body) if not Call.of(eqn)]
    return len(others) < len(outermost(body)) and not any(map(multiplications, others))


def _cannot_repeat(eqn: JaxprEqn) -> bool:
    """A callback would fire twice, a write would happen twice, and `rng_uniform` would draw other numbers."""
    has_effect = any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)  # A collective has that one.
    return has_effect or any(kind(x) in ("rng_uniform", "new_ref") or refs_of(x) for x in within(eqn))


def _stays_alone(eqn: JaxprEqn) -> bool:
    """Inside a segment, a scan or a checkpoint of the user's would be recomputed twice."""
    return bool(Scan.of(eqn) or ((call := Call.of(eqn)) and call.is_checkpoint)) or _cannot_repeat(eqn)
