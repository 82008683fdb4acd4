"""The primitive that stands for a split call until it is compiled.

A program is split only once nothing more will be done to it. An outer `jax.grad` or `jax.vmap` transforms the unsplit
program, with its custom rules, and gets another split call. So the backward pass of one keeps no activation either.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from accumax._jaxpr.calls import Call, Scan, Trip, equations, has_effect, refs_of
from accumax._jaxpr.interpreter import Program, as_shape, bind, run, trace
from accumax._jaxpr.sinks import add_outputs
from accumax._split.budget import choose_plan
from accumax._split.emitter import rerun
from accumax._split.graph import Graph
from accumax._split.microbatches import Cut, Microbatches
from accumax._split.passes import Runner, run_and_add
from accumax._split.tiles import in_tiles
from accumax._util.checks import is_traced
from accumax._util.dtypes import dtype_of, is_inexact
from accumax._util.sums import Sum
from accumax._util.trees import PyTree, TreeDef, is_array

split_p = Primitive("accumax_split")
split_p.multiple_results = True
_INDICES = (np.bool_, np.int32, np.int64)
_KNOWN = 2**20  # Integer constants up to this size stay in the program, where indices that count can be seen.


@dataclasses.dataclass(frozen=True)
class Split:
    """The settings of a split call."""

    axes: tuple[int | None, ...]  # For each operand, its axis of examples.
    size: int | None
    max_array_bytes: int | None = None
    # The structure of a dict of `Sum`s, by the positions of the outputs that are added to them. The last operands are
    # its leaves.
    sums: TreeDef = None
    is_differentiated: bool = False  # The call and its derivative must draw the same random numbers.
    has_effects: bool = True  # A derivative recomputes the function, but must not print a second time.

    def __call__(self, fn: Callable[[Sequence[PyTree]], PyTree], operands: Sequence[PyTree]) -> PyTree:
        """Return `fn(operands)`, as a split call."""
        batch = {i: operands[i] for i, axis in enumerate(self.axes) if axis is not None and is_array(operands[i])}
        staged = Staged.of(lambda batch: fn([batch.get(i, x) for i, x in enumerate(operands)]), batch)
        return staged.run(dataclasses.replace(self, axes=tuple(self.axes[i] for i in batch), sums=None))


class Staged(NamedTuple):
    """A function that has been traced for a batch. Leaves of its result that are not JAX arrays are static."""

    jaxpr: ClosedJaxpr
    batch: list[PyTree]
    leaves: list[PyTree]  # Of the result, with `_Output` for each array.
    treedef: TreeDef

    @classmethod
    def of(cls, fn: Callable[[PyTree], PyTree], batch: PyTree) -> "Staged":
        found: list[PyTree] = []

        def arrays(batch: PyTree) -> list[Array]:
            leaves, treedef = jax.tree.flatten(fn(batch))
            found[:] = [_Output if isinstance(x, jax.Array) else x for x in leaves], treedef
            return [x for x in leaves if isinstance(x, jax.Array)]

        return cls(jax.make_jaxpr(arrays)(batch), jax.tree.leaves(batch), *found)

    @property
    def program(self) -> Program:
        return Program.of(self.jaxpr)

    def as_results(self, outputs: Iterable[PyTree]) -> PyTree:
        """Arrange one value for each output of the program as the function's results are arranged."""
        remaining = iter(outputs)
        return self.treedef.unflatten([next(remaining) if x is _Output else x for x in self.leaves])

    def run(self, split: Split, sums: Mapping[int, Sum] | None = None) -> PyTree:
        """Return the function's result. An output that has a sum at its position is added to it, and that returned."""
        program, sums = self.program, sums or {}

        def is_known(x: PyTree) -> bool:
            return not is_traced(x) and dtype_of(x) in _INDICES and jnp.size(x) <= _KNOWN

        closed_over = {var: x for var, x in program.constants.items() if not is_known(x)}
        known = {var: x for var, x in program.constants.items() if var not in closed_over}
        operands, old = [*self.batch, *closed_over.values()], self.jaxpr.jaxpr
        names = old.debug_info.with_unknown_names()
        opened = Jaxpr(list(known), [*program.inputs, *closed_over], old.outvars, old.eqns, old.effects, names)
        jaxpr = ClosedJaxpr(opened, list(known.values()))
        parts, structure = jax.tree.flatten(dict(sums))
        split = dataclasses.replace(
            split, axes=(*split.axes, *[None] * len(closed_over)), sums=structure if sums else None
        )
        return self.as_results(split_p.bind(*map(jnp.asarray, (*operands, *parts)), jaxpr=jaxpr, split=split))


class _Output:
    """Marks a leaf of a result that the program computes."""


def expand(
    program: Program,
    args: Sequence[PyTree],
    split: Split,
    sums: Mapping[int, Sum] | None = None,
    *,
    is_inner: bool = False,
) -> Sequence[PyTree]:
    """Return the outputs of a program, computed in microbatches and in tiles."""
    sums, nested = sums or {}, functools.partial(expand, is_inner=True)
    runner = Runner(nested, is_inner=is_inner)
    if split.max_array_bytes is not None:
        runner = runner._replace(refine=functools.partial(in_tiles, limit=split.max_array_bytes, expand=nested))
    if not split.has_effects:
        program = trace(lambda *args: _without_effects(program, args), *args).program
    axes = {i: axis for i, axis in enumerate(split.axes) if axis is not None}
    microbatches = Microbatches.along([(args[i], axis) for i, axis in axes.items()], split.size)
    if microbatches.number > 1 and not uses_refs(program):
        cuts = {i: Cut(axis, microbatches.runs) for i, axis in axes.items()}
        share = microbatches.first.size / microbatches.examples
        if plan := choose_plan(
            program, cuts, share, merges_terms=bool(sums or runner.refine), folds_keys=not split.is_differentiated
        ):
            return runner.run(plan, args, microbatches, sums)
    if sums and any(eqn.primitive is split_p for eqn in equations(program)) and not uses_refs(program):
        program = rerun(Graph(program), nested)  # The sinks can enter the loops of a nested split, but not its call.
    if runner.refine and not uses_refs(program):
        program = runner.refine(program)
    return add_outputs(program, args, sums) if sums else run(program, args)


def uses_refs(program: Program) -> bool:
    """Return whether a program reads or writes a ref outside its loops, whose order the graph does not record."""
    return any(refs_of(eqn) or ((call := Call.of(eqn)) and uses_refs(call.body)) for eqn in program.eqns)


def _without_effects(program: Program, args: Sequence[PyTree]) -> list[PyTree]:
    def rule(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if not has_effect(eqn) or refs_of(eqn):
            return bind(eqn, operands)
        if not eqn.outvars:
            return []
        if call := Call.of(eqn):
            return call.run(functools.partial(_without_effects, call.body), operands)
        if scan := Scan.of(eqn):
            return scan.run(lambda trip: Trip(_without_effects(scan.body, trip.values)), Trip(operands)).values
        return bind(eqn, operands)

    return run(program, args, rule)


def _apart(operands: Sequence[PyTree], split: Split) -> tuple[Sequence[PyTree], dict[int, Sum]]:
    """Return the arguments of the program, and the sums."""
    count = len(split.axes)
    return operands[:count], {} if split.sums is None else split.sums.unflatten(operands[count:])


def _expanded(*operands: PyTree, jaxpr: ClosedJaxpr, split: Split) -> Sequence[PyTree]:
    args, sums = _apart(operands, split)
    limit = "" if split.max_array_bytes is None else f"/accumax.max_array_bytes_{split.max_array_bytes}"
    with jax.named_scope(f"accumax.microbatch{limit}"):  # `fit_size` reads which remedies are in use from this.
        return expand(Program.of(jaxpr), args, split, sums)


def _unsplit(operands: Sequence[PyTree], jaxpr: ClosedJaxpr, split: Split) -> list[PyTree]:
    """Return what the primitive computes, as plain JAX that any transformation understands."""
    args, sums = _apart(operands, split)
    return run_and_add(Program.of(jaxpr), args, sums)


def _types(*operands: PyTree, jaxpr: ClosedJaxpr, split: Split) -> tuple[list[PyTree], PyTree]:
    sums = _apart(operands, split)[1]
    return [sums[i].total if i in sums else x for i, x in enumerate(jaxpr.out_avals)], jaxpr.effects


def _jvp(
    primals: Sequence[PyTree], tangents: Sequence[PyTree], *, jaxpr: ClosedJaxpr, split: Split
) -> tuple[Sequence[PyTree], Sequence[PyTree]]:
    """The tangents come from a second call, which is linear in those of the operands, and so can be transposed."""
    split, moving = dataclasses.replace(split, is_differentiated=True), _nonzero(tangents)
    results = split_p.bind(*primals, jaxpr=jaxpr, split=split)

    def derivative(primals: Sequence[PyTree]) -> list[PyTree]:
        def of_moving(changed: dict[int, Array]) -> dict[int, Array]:
            outputs = _unsplit([changed.get(i, x) for i, x in enumerate(primals)], jaxpr, split)
            return {i: x for i, x in enumerate(outputs) if is_inexact(x)}

        return jax.linearize(of_moving, {i: primals[i] for i in moving})[1](moving)

    found = dataclasses.replace(split, has_effects=False)(derivative, primals)
    return results, [
        found[i] if i in found else ad.Zero(jax.typeof(x).to_tangent_aval()) for i, x in enumerate(results)
    ]


def _transpose(cotangents: Sequence[PyTree], *operands: PyTree, jaxpr: ClosedJaxpr, split: Split) -> list[PyTree]:
    types = [*jaxpr.in_avals, *(getattr(x, "aval", None) for x in operands[len(split.axes) :])]
    linear = {i: as_shape(types[i]) for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    given = _nonzero(cotangents)

    def pullback(known: Sequence[PyTree]) -> dict[int, Array]:
        def of_linear(changed: dict[int, Array]) -> dict[int, Array]:
            outputs = _unsplit([changed.get(i, x) for i, x in enumerate(known)], jaxpr, split)
            return {i: outputs[i] for i in given}

        return jax.linear_transpose(of_linear, linear)(given)[0]

    found = split(pullback, operands)
    return [found.get(i) for i in range(len(operands))]


def _nonzero(tangents: Sequence[PyTree]) -> dict[int, Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


def _batch(
    axis_data: PyTree, operands: Sequence[PyTree], dims: Sequence[int | None], *, jaxpr: ClosedJaxpr, split: Split
) -> tuple[Sequence[PyTree], list[int | None]]:
    names = {getattr(effect, "name", None) for effect in jaxpr.effects}
    if all(dim is None for dim in dims) and axis_data.name not in names:
        return split_p.bind(*operands, jaxpr=jaxpr, split=split), [None] * len(jaxpr.out_avals)
    mapped = jax.vmap(
        lambda operands: _unsplit(operands, jaxpr, split),
        in_axes=(list(dims),),
        axis_name=axis_data.name,
        axis_size=axis_data.size,
        spmd_axis_name=axis_data.spmd_name,
    )
    axes = [
        axis if axis is None or dim is None else axis + (dim <= axis)
        for axis, dim in zip(split.axes, dims, strict=False)
    ]
    return dataclasses.replace(split, axes=tuple(axes))(mapped, list(operands)), [0] * len(jaxpr.out_avals)


split_p.def_impl(lambda *operands, **settings: jax.jit(functools.partial(_expanded, **settings))(*operands))
split_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(split_p, mlir.lower_fun(_expanded, multiple_results=True), cacheable=False)
ad.primitive_jvps[split_p] = _jvp
ad.primitive_transposes[split_p] = _transpose
batching.fancy_primitive_batchers[split_p] = _batch


# Newer versions of JAX rewrite some types, such as an unreduced gradient's, before they lower a program. A call that
# takes or returns one is expanded then.
vars(split_p).update(
    is_high=lambda *types, jaxpr, split: any(x.is_high for x in (*types, *jaxpr.out_avals)), to_lojax=_expanded
)
