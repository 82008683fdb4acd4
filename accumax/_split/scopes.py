"""Making a loop, a branch, a `shard_map` or a nested split again, around the part of its body that a stage needs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from accumax._jaxpr.calls import Scan, Trip
from accumax._jaxpr.interpreter import Program, Traced, bind, trace
from accumax._split.graph import Scope, Value
from accumax._util.leading_axis import where_rows
from accumax._util.sharding import zeros_of
from accumax._util.trees import PyTree

Expand: TypeAlias = Callable[[Program, Sequence[PyTree], PyTree], Sequence[PyTree]]
"""From a program, its arguments and the settings of a split, to its outputs."""


class Body(Protocol):
    def __call__(self, entered: Sequence[PyTree], current: Sequence[PyTree], branch: int = 0) -> Trip:
        """Return what leaves, the next carry, and in a while loop the test for each value that is carried."""
        ...


class Crossing(NamedTuple):
    """What crosses the edge of a scope: links, by their positions, and values of its own that stages hand on."""

    entering: Sequence[int | Value | None]  # None for a scalar that is the same on all devices.
    leaving: Sequence[int | Value]
    branch: Array | None  # Of a `cond`.


def run_scope(
    scope: Scope, crossing: Crossing, body: Body, entered: Sequence[PyTree], start: Sequence[PyTree], expand: Expand
) -> Trip:
    """Return what leaves a scope, and its last carry."""
    if scan := Scan.of(scope.eqn):

        def step(carry: Sequence[PyTree], each: Sequence[PyTree]) -> tuple[PyTree, PyTree]:
            trip = body(each, carry)
            return trip.carry, trip.values

        last, stacked = lax.scan(step, list(start), list(entered), **scan.options)
        return Trip(stacked, last)
    if scope.kind == "while":
        return Trip([], _while(body, list(start)))
    if scope.kind == "cond":
        return Trip(_cond(scope, crossing, body, entered), [])
    if scope.kind == "shard_map":
        return Trip(_shard_map(scope, crossing, body, entered), [])
    split = scope.eqn.params["split"]
    axes = tuple(split.axes[x] if isinstance(x, int) else None for x in crossing.entering)
    program = trace(lambda entered: body(entered, []).values, entered).program
    return Trip(expand(program, entered, dataclasses.replace(split, axes=axes)), [])


def _while(body: Body, start: list[PyTree]) -> list[PyTree]:
    """Under `vmap` the test has an entry for each example, and an example whose loop has ended keeps its values."""

    def step(current: list[PyTree]) -> list[PyTree]:
        _, following, tests = body([], current)
        return [
            where_rows(on, new, old) if jnp.ndim(on) else new
            for on, new, old in zip(tests, following, current, strict=True)
        ]

    def goes_on(current: list[PyTree]) -> Array:
        return functools.reduce(jnp.logical_or, {id(x): jnp.any(x) for x in body([], current).each}.values())

    return lax.while_loop(goes_on, step, start)


def _cond(scope: Scope, crossing: Crossing, body: Body, entered: Sequence[PyTree]) -> list[PyTree]:
    """A value of one branch leaves the others as zeros."""
    traced = [trace(functools.partial(lambda i: body(entered, [], i).values, i)) for i in range(len(scope.branches))]
    types = [next(x for x in each if x is not None) for each in zip(*(x.types for x in traced), strict=True)]

    def branch(own: Traced) -> list[PyTree]:
        return [zeros_of(like) if x is None else x for x, like in zip(own.with_rule(bind), types, strict=True)]

    branches = [functools.partial(branch, x) for x in traced]
    if platforms := scope.eqn.params.get("branches_platforms"):
        named = {name: fn for names, fn in zip(platforms, branches, strict=True) for name in names or ["default"]}
        return lax.platform_dependent(**named)
    return lax.switch(crossing.branch, branches)


def _shard_map(scope: Scope, crossing: Crossing, body: Body, entered: Sequence[PyTree]) -> list[PyTree]:
    """Outside, a value of its own has a leading axis over the devices on which it may differ."""
    settings = scope.eqn.params
    axes = settings.get("newly_manual_axes", settings.get("manual_axes"))

    def specs(edge: Sequence[int | Value | None], name: str) -> list[P]:
        def own(x: Value) -> P:
            varying = axes & x.type.manual_axis_type.varying if settings["check_vma"] else axes
            return P(tuple(axis for axis in settings["mesh"].axis_names if axis in varying) or None)

        return [settings[name][x] if isinstance(x, int) else own(x) if x else P() for x in edge]

    def on_device(*entered: PyTree) -> list[PyTree]:
        left = body(
            [x[0] if isinstance(at, Value) else x for at, x in zip(crossing.entering, entered, strict=True)], []
        )
        return [x if isinstance(at, int) else x[None] for at, x in zip(crossing.leaving, left.values, strict=True)]

    return jax.shard_map(
        on_device,
        mesh=settings["mesh"],
        in_specs=tuple(specs(crossing.entering, "in_specs")),
        out_specs=specs(crossing.leaving, "out_specs"),
        axis_names=axes,
        check_vma=settings["check_vma"],
    )(*entered)
