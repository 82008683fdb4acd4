"""Running the steps of one stage in order, whole or on one microbatch, with the loops and branches around them."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.sharding import PartitionSpec as P

from accumax._jaxpr.calls import Scan, Trip
from accumax._jaxpr.interpreter import Program, Traced, as_shape, bind, trace
from accumax._split.graph import LINKS, Graph, Node, Scope, Value, upstream
from accumax._split.kinds import WHOLE, Kind, Way
from accumax._split.known import is_zero
from accumax._split.parts import as_term, bind_part
from accumax._split.plan import Stage, Step
from accumax._split.slicing import Cut, Microbatch
from accumax._util.leading_axis import where_rows
from accumax._util.sharding import on_own_mesh, zeros_of
from accumax._util.trees import PyTree
from accumax._util.xla import behind_barrier

Expand: TypeAlias = Callable[[Program, Sequence[PyTree], PyTree], Sequence[PyTree]]
"""From a program, its arguments and the settings of a split, to its outputs."""

Values: TypeAlias = collections.ChainMap[tuple[Value, Kind], PyTree]
"""What has been computed. Outside its scope, a value has a leading axis for each loop or `shard_map` that it is in."""


class Emitter:
    def __init__(self, stage: Stage, ways: Mapping[Node, Way], expand: Expand, microbatch: Microbatch | None) -> None:
        self._stage, self._expand, self._microbatch = stage, expand, microbatch
        self._links: dict[Scope, list[tuple[Node, Way]]] = collections.defaultdict(list)
        self._contents: dict[Scope | None, dict[Scope | tuple[Node, bool], Way | None]] = collections.defaultdict(dict)
        for step in stage.in_order:
            node = step.node
            way = ways[node] if step.is_split else Way((WHOLE,) * len(node.operands), (WHOLE,) * len(node.results))
            for scope in node.scope.path:
                self._contents[scope.parent if scope.parent and scope.parent.path else None][scope] = None
            if node.name in LINKS:
                self._links[node.scope].append((node, way))
            else:
                self._contents[node.scope if node.scope.path else None][step] = way

    def results(self, read: Sequence[PyTree]) -> list[PyTree]:
        """Return what the stage stores, given what it reads."""
        values: Values = collections.ChainMap({(x, "whole"): y for x, y in zip(self._stage.reads, read, strict=True)})
        self._run(None, values)
        return [values[key] for key in self._stage.stores.items()]

    def _read(self, value: Value, kind: Kind, values: Values) -> PyTree:
        if (value, kind) in values:
            return values[value, kind]
        whole = value.constant if value.constant is not None else values[value, "whole"]
        if kind == "whole" or self._microbatch is None:
            return whole
        if kind == "sum" and is_zero(value):
            return as_term(whole)
        if isinstance(kind, Cut):
            with on_own_mesh(whole):
                values[value, kind] = self._microbatch.here().part(jnp.asarray(whole), kind)
        else:  # A whole value joins a sum as a term of the first microbatch.
            is_first, whole = self._microbatch.here().number == 0, as_term(whole)
            values[value, kind] = jnp.where(is_first, whole, jnp.zeros_like(whole))
        return values[value, kind]

    def _run(self, scope: Scope | None, values: Values) -> None:
        for item, way in self._contents[scope].items():
            if isinstance(item, Scope):
                self._run_scope(item, values)
            elif way:
                self._run_node(*item, way, values)

    def _run_node(self, node: Node, is_split: bool, way: Way, values: Values) -> None:
        name_stack = source_info_util.current_name_stack() + node.name_stack
        with (
            source_info_util.user_context(node.origin.source_info.traceback, name_stack=name_stack),
            node.eqn.ctx.manager,
        ):
            operands = [self._read(*x, values) for x in zip(node.operands, way.operands, strict=True)]
            if node.function:
                results = node.function(operands)
            elif is_split and self._microbatch:
                results = bind_part(node, way, operands, self._microbatch.here())
            else:
                results = bind(node.eqn, operands)
        values.update(zip(zip(node.results, way.results, strict=True), results, strict=True))

    def _run_scope(self, scope: Scope, outside: Values) -> None:
        """Run the steps in a scope. What earlier stages stored of it enters it, and what this one stores leaves it."""
        entering, carried, leaving = (
            [x for x in self._links[scope] if x[0].name == name] for name in ("enter", "carry", "leave")
        )
        reads = [x for x in self._stage.reads if scope in x.scope.path]
        stores = [x for x in self._stage.stores.items() if scope in x[0].scope.path]

        microbatch = self._microbatch
        counters = microbatch[:2] if microbatch and scope.name == "shard_map" else ()

        def operands(links: Sequence[tuple[Node, Way]], i: int, values: Values) -> list[PyTree]:
            return [
                self._read(node.operands[i], way.operands[i], values) for node, way in links if i < len(node.operands)
            ]

        def keys(links: Sequence[tuple[Node, Way]], i: int) -> list[tuple[Value, Kind]]:
            return [(node.results[i], way.results[i]) for node, way in links]

        def body(entered: Sequence[PyTree], current: Sequence[PyTree], branch: int = 0) -> Trip:
            if counters:  # Under explicit axes, a `shard_map` may close over nothing.
                *entered, number, start = entered
                self._microbatch = microbatch and microbatch._replace(number=number, start=start)
            inside = outside.new_child()
            inside.update(zip([*keys(entering, 0), *((x, "whole") for x in reads)], entered, strict=True))
            inside.update(zip(keys(carried, 0), current, strict=True))
            own = scope.branches[branch] if scope.branches else scope
            self._run(own, inside)
            stored = [inside[x] if own in x[0].scope.path else None for x in stores]
            left = [*operands(leaving, branch, inside), *stored]
            return Trip(left, operands(carried, 1, inside), operands(carried, 2, inside))

        entered = [*operands(entering, 0, outside), *(outside[x, "whole"] for x in reads), *counters]
        with scope.eqn.ctx.manager:
            if scope.name == "barrier":
                return outside.update(zip(keys(entering, 0), behind_barrier(entered), strict=True))
            crossing = _Crossing(
                [*(node.position for node, _ in entering), *reads, *(None for _ in counters)],
                [*(node.position for node, _ in leaving), *(x for x, _ in stores)],
                self._read(scope.index, "whole", outside) if scope.index else None,
            )
            last = _rebuild(scope, crossing, body, entered, operands(carried, 0, outside), self._expand)
        self._microbatch = microbatch
        outside.update(zip([*keys(leaving, 0), *stores, *keys(carried, 1)], [*last.values, *last.carry], strict=True))
        return None


class _Body(Protocol):
    def __call__(self, entered: Sequence[PyTree], current: Sequence[PyTree], branch: int = 0) -> Trip:
        """Return what leaves, the next carry, and in a while loop the test for each value that is carried."""
        ...


class _Crossing(NamedTuple):
    """What crosses the edge of a scope: links, by their positions, and values of its own that stages hand on."""

    entering: Sequence[int | Value | None]  # None for a scalar that is the same on all devices.
    leaving: Sequence[int | Value]
    branch: Array | None  # Of a `cond`.


def _rebuild(
    scope: Scope, crossing: _Crossing, body: _Body, entered: Sequence[PyTree], start: Sequence[PyTree], expand: Expand
) -> Trip:
    """Make a loop, a branch, a `shard_map` or a nested split again. Return what leaves it, and its last carry."""
    if scan := Scan.of(scope.eqn):

        def step(carry: Sequence[PyTree], each: Sequence[PyTree]) -> tuple[PyTree, PyTree]:
            trip = body(each, carry)
            return trip.carry, trip.values

        last, stacked = lax.scan(step, list(start), list(entered), **scan.options)
        return Trip(stacked, last)
    if scope.name == "while":
        return Trip([], _while(body, list(start)))
    if scope.name == "cond":
        return Trip(_cond(scope, crossing, body, entered), [])
    if scope.name == "shard_map":
        return Trip(_shard_map(scope, crossing, body, entered), [])
    split = scope.eqn.params["split"]
    axes = tuple(split.axes[x] if isinstance(x, int) else None for x in crossing.entering)
    program = trace(lambda entered: body(entered, []).values, entered).program
    return Trip(expand(program, entered, dataclasses.replace(split, axes=axes)), [])


def _while(body: _Body, start: list[PyTree]) -> list[PyTree]:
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


def _cond(scope: Scope, crossing: _Crossing, body: _Body, entered: Sequence[PyTree]) -> list[PyTree]:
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


def _shard_map(scope: Scope, crossing: _Crossing, body: _Body, entered: Sequence[PyTree]) -> list[PyTree]:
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


def evaluated(
    graph: Graph, wanted: Sequence[Value], inputs: Sequence[PyTree], expand: Expand, effects: Sequence[Node] = ()
) -> list[PyTree]:
    """Compute some values of a graph. One inside a loop or a `shard_map` gets a leading axis for each."""
    needed = upstream([*wanted, *(x for node in effects for x in (*node.operands, *node.controls))])
    nodes = {*effects, *(x.node for x in needed if x.node)}
    stage = Stage({Step(x, False) for x in nodes}, dict.fromkeys(graph.inputs))
    stage.stores = {x: "whole" for x in wanted if x.constant is None}
    results = dict(zip(stage.stores, Emitter(stage, {}, expand, None).results(inputs), strict=True))
    return [results.get(x, x.constant) for x in wanted]


def rerun(graph: Graph, expand: Expand) -> Program:
    """Return a graph as a program again."""
    inputs = [as_shape(x.type) for x in graph.inputs]
    return trace(lambda inputs: evaluated(graph, graph.outputs, inputs, expand, graph.effects), inputs).program
