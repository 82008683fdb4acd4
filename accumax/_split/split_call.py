"""The primitive that stands for a split call until it is compiled.

A program is split only once nothing more will be done to it. An outer `jax.grad` or `jax.vmap` transforms the unsplit
program, with its custom rules, and gets another split call. So the backward pass of one keeps no activation either.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters import ad, batching, mlir

from accumax._jaxpr.calls import CallPrimitive, Rebind, bind_through, bodies, equations, has_effect, name_of, refs_of
from accumax._jaxpr.fingerprint import fingerprint
from accumax._jaxpr.interpreter import Program, as_shape, bind, run, shape_of, trace, type_of, users_line
from accumax._split.rewrite import Rewrite, uses_refs
from accumax._split.sinks import NO_SUMS, Sums
from accumax._util.checks import is_traced
from accumax._util.dtypes import dtype_of, is_inexact
from accumax._util.sums import Sum
from accumax._util.trees import PyTree, TreeDef, is_array
from accumax._util.xla import platforms


class _SplitPrimitive(CallPrimitive):
    def rebinder(self, eqn: JaxprEqn) -> Rebind | None:
        split: Split = eqn.params["split"]
        return split.call if split.sums is None else None

    def as_plain_call(self, eqn: JaxprEqn) -> Program:
        def call_and_add(*operands: Array) -> list[Array]:
            args, sums = _apart(operands, eqn.params["split"])
            without_sums = dataclasses.replace(eqn.params["split"], sums=None)
            return sums.added(self.bind(*args, call_jaxpr=eqn.params["call_jaxpr"], split=without_sums))

        with eqn.ctx.manager:
            return trace(call_and_add, *map(shape_of, eqn.invars)).program

    def bind(self, *args: PyTree, **params: PyTree) -> PyTree:
        # `checkify` passes over a primitive that it does not know, unless that has a parameter named `call_jaxpr`. New
        # versions of JAX then refuse it, and older ones bind it with a function in that parameter's place.
        if "call_jaxpr" not in params:
            raise NotImplementedError(
                "checkify cannot see into accumax.microbatch, and would miss its errors. Put it inside, as in "
                "accumax.microbatch(checkify.checkify(fun), ...)."
            )
        return super().bind(*args, **params)


split_p = _SplitPrimitive("accumax_split")
_INDICES = (np.bool_, np.int32, np.int64)
_KNOWN = 2**20  # Integer constants up to this size stay in the program, where indices that count can be seen.


@dataclasses.dataclass(frozen=True)
class Split(Rewrite):
    """The settings of a split call."""

    sums: TreeDef = None  # Of the list of `Sum`s that the first outputs are added to. The last operands are its leaves.
    has_effects: bool = True  # A derivative recomputes the function, but must not print a second time.

    def call(self, fn: Callable[[Sequence[PyTree]], PyTree], operands: Sequence[PyTree]) -> PyTree:
        """Return `fn(operands)`, as a split call."""
        batch = {i: operands[i] for i, axis in enumerate(self.axes) if axis is not None and is_array(operands[i])}
        jaxpr, as_results = _stage(lambda batch: fn([batch.get(i, x) for i, x in enumerate(operands)]), batch)
        split = dataclasses.replace(self, axes=tuple(self.axes[i] for i in batch))
        return as_results(_bind(jaxpr, batch, split, ()))

    def __call__(self, program: Program, args: Sequence[PyTree], sums: Sums = NO_SUMS) -> list[PyTree]:
        if not self.has_effects:
            program = trace(functools.partial(run, program, rule=_without_effects), args).program
        return super().__call__(program, args, sums)


class UsesRefs(ValueError):
    """The function reads or writes a ref, which only a call on the whole batch does in the right order."""


def split_call(fn: Callable[[PyTree], PyTree], batch: PyTree, split: Split, sums: Sequence[Sum] = ()) -> PyTree:
    """Return `fn(batch)`, as a split call. Its first arrays are added to the `sums`, and give way to the totals."""
    jaxpr, as_results = _stage(fn, batch)
    if uses_refs(Program.of(jaxpr)):
        raise UsesRefs(
            "The function reads or writes a jax.Ref, and a split would change the order of that. Pass the array in and "
            "return its new value, or use the ref outside accumax.microbatch."
        )
    return as_results(_bind(jaxpr, batch, split, sums))


def _stage(fn: Callable[[PyTree], PyTree], batch: PyTree) -> tuple[ClosedJaxpr, Callable[[Sequence[Array]], PyTree]]:
    """Return a jaxpr for the JAX arrays in a function's result, and what puts them back among its other leaves."""
    results: list[PyTree] = []

    def arrays(batch: PyTree) -> list[Array]:
        leaves, treedef = jax.tree.flatten(fn(batch))
        results[:] = treedef, [_Output if isinstance(x, jax.Array) else x for x in leaves]
        return [x for x in leaves if isinstance(x, jax.Array)]

    def as_results(outputs: Sequence[Array]) -> PyTree:
        (treedef, leaves), remaining = results, iter(outputs)
        return treedef.unflatten([next(remaining) if x is _Output else x for x in leaves])

    return jax.make_jaxpr(arrays)(batch), as_results


def _bind(jaxpr: ClosedJaxpr, batch: PyTree, split: Split, sums: Sequence[Sum]) -> Sequence[Array]:
    """Bind the primitive. Its operands are the batch, what the function closed over, and the leaves of the sums."""

    def is_known(x: PyTree) -> bool:
        return not is_traced(x) and dtype_of(x) in _INDICES and jnp.size(x) <= _KNOWN

    program, old = Program.of(jaxpr), jaxpr.jaxpr
    closed_over = {var: x for var, x in program.constants.items() if not is_known(x)}
    known = {var: x for var, x in program.constants.items() if var not in closed_over}
    names = old.debug_info.with_unknown_names()
    opened = Jaxpr(list(known), [*program.inputs, *closed_over], old.outvars, old.eqns, old.effects, names)
    parts, structure = jax.tree.flatten(list(sums))
    axes = (*split.axes, *[None] * len(closed_over))
    return split_p.bind(
        *map(jnp.asarray, (*jax.tree.leaves(batch), *closed_over.values(), *parts)),
        call_jaxpr=ClosedJaxpr(opened, list(known.values())),
        split=dataclasses.replace(split, axes=axes, sums=structure if sums else None),
    )


class _Output:
    """Marks a leaf of a result that the program computes."""


def _without_effects(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
    """The rule that drops each effect which returns nothing, such as a print."""
    if not has_effect(eqn) or refs_of(eqn):
        return bind(eqn, operands)
    return bind_through(_without_effects, eqn, operands) if eqn.outvars else []


def _refuse_effects_with_results(program: Program) -> None:
    """A derivative computes the function again, and would get another answer from such an effect the second time."""
    for eqn in equations(program):
        if has_effect(eqn) and eqn.outvars and not (bodies(eqn) or refs_of(eqn)):
            raise ValueError(
                f"A gradient taken outside accumax.microbatch or accumax.chunked would run the {name_of(eqn)} at "
                f"{users_line(eqn) or 'an unknown line'} twice, and might get two results. Take the gradient inside, "
                "as in accumax.microbatch(jax.grad(fun), ...), or pass that result in as an argument."
            )


def _apart(operands: Sequence[PyTree], split: Split) -> tuple[Sequence[PyTree], Sums]:
    """Return the arguments of the program, and the sums."""
    count = len(split.axes)
    sums = [] if split.sums is None else split.sums.unflatten(operands[count:])
    return operands[:count], Sums(dict(enumerate(sums)))


def expanded(*operands: PyTree, call_jaxpr: ClosedJaxpr, split: Split) -> Sequence[PyTree]:
    args, sums = _apart(operands, split)
    limit = "" if split.max_array_bytes is None else f"/accumax.max_array_bytes_{split.max_array_bytes}"
    # `fit_size` reads which remedies are in use from this name.
    with jax.named_scope(f"accumax.microbatch{limit}"), _own_settings(program := Program.of(call_jaxpr)):
        return split(program, args, sums)


@contextlib.contextmanager
def _own_settings(program: Program) -> Iterator[None]:
    """The user's strict settings are not meant for the code that splits, and a part of theirs may have had 64 bits."""
    dtypes = {getattr(type_of(x), "dtype", None) for eqn in equations(program) for x in eqn.outvars}
    has_64_bits = jax.enable_x64.value or not dtypes.isdisjoint(map(np.dtype, ("f8", "c16", "i8", "u8")))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.enable_x64(has_64_bits):
        yield


@dataclasses.dataclass(frozen=True)
class _Settings:
    """The parameters of a split call. Those of two calls are equal if their programs compute the same."""

    call_jaxpr: ClosedJaxpr = dataclasses.field(compare=False)
    split: Split
    fingerprint: Hashable


@functools.lru_cache(maxsize=64)
def _jitted(settings: _Settings) -> Callable[..., Sequence[Array]]:
    def accumax_split(*operands: Array) -> Sequence[Array]:
        # To find a NaN, `jax.debug_nans` calls this again outside `jit`, where the primitive would come back here.
        call = split_p.bind if any(map(is_traced, operands)) or not operands else expanded
        return call(*operands, call_jaxpr=settings.call_jaxpr, split=settings.split)

    return jax.jit(accumax_split)


def _eagerly(*operands: Array, call_jaxpr: ClosedJaxpr, split: Split) -> Sequence[Array]:
    """Outside `jit` the function is compiled once. It is traced on every call, since it may read changing values."""
    with jax.disable_jit(False):
        return _jitted(_Settings(call_jaxpr, split, fingerprint(Program.of(call_jaxpr))))(*operands)


def _lower(context: mlir.LoweringRuleContext, *operands: PyTree, **settings: PyTree) -> PyTree:
    token = platforms.set(context.platforms or context.module_context.platforms)
    try:
        return mlir.lower_fun(expanded, multiple_results=True)(context, *operands, **settings)
    finally:
        platforms.reset(token)


def _unsplit(operands: Sequence[PyTree], call_jaxpr: ClosedJaxpr, split: Split) -> list[PyTree]:
    """Return what the primitive computes, as plain JAX that any transformation understands."""
    args, sums = _apart(operands, split)
    return sums.added(run(Program.of(call_jaxpr), args))


def _types(*operands: PyTree, call_jaxpr: ClosedJaxpr, split: Split) -> tuple[list[PyTree], PyTree]:
    sums = _apart(operands, split)[1].of
    return [sums[i].total if i in sums else x for i, x in enumerate(call_jaxpr.out_avals)], call_jaxpr.effects


def _jvp(
    primals: Sequence[PyTree], tangents: Sequence[PyTree], *, call_jaxpr: ClosedJaxpr, split: Split
) -> tuple[Sequence[PyTree], Sequence[PyTree]]:
    """The tangents come from a second call, which is linear in those of the operands, and so can be transposed."""
    _refuse_effects_with_results(Program.of(call_jaxpr))
    moving = _nonzero(tangents)
    results = split_p.bind(*primals, call_jaxpr=call_jaxpr, split=split)

    def derivative(primals: Sequence[PyTree]) -> list[PyTree]:
        def of_moving(changed: dict[int, Array]) -> dict[int, Array]:
            outputs = _unsplit([changed.get(i, x) for i, x in enumerate(primals)], call_jaxpr, split)
            return {i: x for i, x in enumerate(outputs) if is_inexact(x)}

        return jax.linearize(of_moving, {i: primals[i] for i in moving})[1](moving)

    found = dataclasses.replace(split, has_effects=False).call(derivative, primals)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[PyTree], *operands: PyTree, call_jaxpr: ClosedJaxpr, split: Split) -> list[PyTree]:
    types = [*call_jaxpr.in_avals, *(getattr(x, "aval", None) for x in operands[len(split.axes) :])]
    linear = {i: as_shape(types[i]) for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    given = _nonzero(cotangents)

    def pullback(known: Sequence[PyTree]) -> dict[int, Array]:
        def of_linear(changed: dict[int, Array]) -> dict[int, Array]:
            outputs = _unsplit([changed.get(i, x) for i, x in enumerate(known)], call_jaxpr, split)
            return {i: outputs[i] for i in given}

        return jax.linear_transpose(of_linear, linear)(given)[0]

    found = split.call(pullback, operands)
    return [found.get(i) for i in range(len(operands))]


def _nonzero(tangents: Sequence[PyTree]) -> dict[int, Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


def _batch(
    axis_data: PyTree, operands: Sequence[PyTree], dims: Sequence[int | None], *, call_jaxpr: ClosedJaxpr, split: Split
) -> tuple[Sequence[PyTree], list[int | None]]:
    names = {getattr(effect, "name", None) for effect in call_jaxpr.effects}
    if all(dim is None for dim in dims) and axis_data.name not in names:
        return split_p.bind(*operands, call_jaxpr=call_jaxpr, split=split), [None] * len(call_jaxpr.out_avals)
    mapped = jax.vmap(
        lambda operands: _unsplit(operands, call_jaxpr, split),
        in_axes=(list(dims),),
        axis_name=axis_data.name,
        axis_size=axis_data.size,
        spmd_axis_name=axis_data.spmd_name,
    )
    axes = [
        axis if axis is None or dim is None else axis + (dim <= axis)
        for axis, dim in zip(split.axes, dims, strict=False)
    ]
    return dataclasses.replace(split, axes=tuple(axes)).call(mapped, list(operands)), [0] * len(call_jaxpr.out_avals)


split_p.def_impl(_eagerly)
split_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(split_p, _lower, cacheable=False)
ad.primitive_jvps[split_p] = _jvp
ad.primitive_transposes[split_p] = _transpose
batching.fancy_primitive_batchers[split_p] = _batch


# Newer versions of JAX rewrite some types, such as an unreduced gradient's, before they lower a program. A call that
# takes or returns one is expanded then.
vars(split_p).update(
    is_high=lambda *types, call_jaxpr, split: any(x.is_high for x in (*types, *call_jaxpr.out_avals)),
    to_lojax=expanded,
)
