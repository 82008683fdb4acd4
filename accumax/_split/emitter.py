"""Running the tasks of one stage in order, whole or on one microbatch, with the loops and branches around them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from accumax._jaxpr.calls import Scan, Trip
from accumax._jaxpr.interpreter import Traced, bind, trace
from accumax._split.graph import Graph, Node, Scope, Value, upstream
from accumax._split.known import is_zero
from accumax._split.parts import as_term, bind_part
from accumax._split.plan import Stage, Task
from accumax._split.slicing import Cut, Microbatch
from accumax._split.ways import WHOLE, Kind, Way
from accumax._util.leading_axis import where_rows
from accumax._util.sharding import on_own_mesh, zeros_of
from accumax._util.trees import PyTree
from accumax._util.xla import behind_barriers

Key: TypeAlias = tuple[Value, Kind]
Values: TypeAlias = collections.ChainMap[Key, PyTree]
"""What has been computed. Outside its scope, a value has a leading axis for each loop or `shard_map` that it is in."""


class Emitter:
    def __init__(self, stage: Stage, ways: Mapping[Node, Way], microbatch: Microbatch | None = None) -> None:
        self._stage, self._microbatch = stage, microbatch
        self._links: dict[Scope, list[_Link]] = collections.defaultdict(list)
        # For each scope, what runs in it and in which order: tasks with their ways, and inner scopes.
        self._contents: dict[Scope | None, dict[Scope | Task, Way | None]] = collections.defaultdict(dict)
        for task in stage.in_order:
            node = task.node
            way = ways[node] if task.is_split else Way((WHOLE,) * len(node.operands), (WHOLE,) * len(node.results))
            path = [None, *node.scope.path]
            for outer, inner in itertools.pairwise(path):
                self._contents[outer].setdefault(inner or node.scope)
            if node.is_link:
                self._links[node.scope].append(_Link(node, way))
            else:
                self._contents[path[-1]][task] = way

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
        with node.context():
            operands = [self._read(*x, values) for x in zip(node.operands, way.operands, strict=True)]
            if node.function:
                results = node.function(operands)
            elif is_split and self._microbatch:
                results = bind_part(node, way, operands, self._microbatch.here())
            else:
                results = bind(node.eqn, operands)
        values.update(zip(zip(node.results, way.results, strict=True), results, strict=True))

    def _run_scope(self, scope: Scope, outside: Values) -> None:
        """Run the tasks in a scope. What earlier stages stored of it enters it, and what this one stores leaves it."""
        entering, carried, leaving = (
            [x for x in self._links[scope] if x.node.name == name] for name in ("enter", "carry", "leave")
        )
        reads: list[Key] = [(x, WHOLE) for x in self._stage.reads if scope in x.scope.path]
        stores: list[Key] = [(x, kind) for x, kind in self._stage.stores.items() if scope in x.scope.path]
        # Under explicit axes a `shard_map` may close over nothing, so the microbatch's number and start enter it too.
        microbatch = self._microbatch
        counters = [microbatch.number, microbatch.start] if microbatch and scope.name == "shard_map" else []

        def operands(links: Sequence[_Link], i: int, values: Values) -> list[PyTree]:
            having = [x for x in links if i < len(x.node.operands)]
            return [self._read(node.operands[i], way.operands[i], values) for node, way in having]

        def results(links: Sequence[_Link], i: int) -> list[Key]:
            return [(node.results[i], way.results[i]) for node, way in links]

        def body(entered: Sequence[PyTree], current: Sequence[PyTree], branch: int = 0) -> Trip:
            if microbatch and counters:
                *entered, number, start = entered
                self._microbatch = microbatch._replace(number=number, start=start)
            inside = outside.new_child()
            inside.update(zip([*results(entering, 0), *reads], entered, strict=True))
            inside.update(zip(results(carried, 0), current, strict=True))
            own = scope.branches[branch] if scope.branches else scope
            self._run(own, inside)
            stored = [inside[value, kind] if own in value.scope.path else None for value, kind in stores]
            left = [*operands(leaving, branch, inside), *stored]
            return Trip(left, carry=operands(carried, 1, inside), each=operands(carried, 2, inside))

        entered = [*operands(entering, 0, outside), *(outside[x] for x in reads), *counters]
        if scope.name == "barrier":
            with entering[0].node.context():
                outside.update(zip(results(entering, 0), behind_barriers(entered), strict=True))
            return
        with scope.eqn.ctx.manager:
            crossing = _Crossing(
                entering=[*(x.node.position for x in entering), *(x for x, _ in reads), *(None for _ in counters)],
                leaving=[*(x.node.position for x in leaving), *(x for x, _ in stores)],
                branch=self._read(scope.index, "whole", outside) if scope.index else None,
            )
            last = _rebuild(scope, crossing, body, entered, operands(carried, 0, outside))
        self._microbatch = microbatch
        outside.update(zip([*results(leaving, 0), *stores], last.values, strict=True))
        outside.update(zip(results(carried, 1), last.carry, strict=True))


class _Link(NamedTuple):
    node: Node
    way: Way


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
    scope: Scope, crossing: _Crossing, body: _Body, entered: Sequence[PyTree], start: Sequence[PyTree]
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
    return Trip(dataclasses.replace(split, axes=axes).call(lambda entered: body(entered, []).values, entered), [])


def _while(body: _Body, start: list[PyTree]) -> list[PyTree]:
    """Under `vmap` the test has an entry for each example, and an example whose loop has ended keeps its values."""

    def step(current: list[PyTree]) -> list[PyTree]:
        _, following, tests = body([], current)
        triples = zip(tests, following, current, strict=True)
        return [where_rows(goes_on, new, old) if jnp.ndim(goes_on) else new for goes_on, new, old in triples]

    def goes_on(current: list[PyTree]) -> Array:
        tests = {id(x): x for x in body([], current).each}  # Most of the values that are carried share one.
        return functools.reduce(jnp.logical_or, map(jnp.any, tests.values()))

    return lax.while_loop(goes_on, step, start)


def _cond(scope: Scope, crossing: _Crossing, body: _Body, entered: Sequence[PyTree]) -> list[PyTree]:
    """A value that only one branch has leaves the others as zeros."""
    traced = [trace(lambda i=i: body(entered, [], i).values) for i in range(len(scope.branches))]
    of_each_result = zip(*(x.types for x in traced), strict=True)
    types = [next(x for x in each if x is not None) for each in of_each_result]

    def branch(own: Traced) -> list[PyTree]:
        return [zeros_of(like) if x is None else x for x, like in zip(own.with_rule(bind), types, strict=True)]

    branches = [functools.partial(branch, x) for x in traced]
    if not (platforms := scope.eqn.params.get("branches_platforms")):
        return lax.switch(crossing.branch, branches)
    by_platform = {}
    for names, function in zip(platforms, branches, strict=True):
        by_platform |= dict.fromkeys(names or ["default"], function)
    return lax.platform_dependent(**by_platform)


def _shard_map(scope: Scope, crossing: _Crossing, body: _Body, entered: Sequence[PyTree]) -> list[PyTree]:
    """Outside, a value of its own has a leading axis over the devices on which it may differ."""
    settings = scope.eqn.params
    axes = settings.get("newly_manual_axes", settings.get("manual_axes"))

    def spec_of(crosser: int | Value | None, links: Sequence[P]) -> P:
        if not isinstance(crosser, Value):
            return P() if crosser is None else links[crosser]
        varying = axes & crosser.type.manual_axis_type.varying if settings["check_vma"] else axes
        return P(tuple(axis for axis in settings["mesh"].axis_names if axis in varying) or None)

    def on_device(*entered: PyTree) -> list[PyTree]:
        own = [x[0] if isinstance(at, Value) else x for at, x in zip(crossing.entering, entered, strict=True)]
        left = body(own, []).values
        return [x[None] if isinstance(at, Value) else x for at, x in zip(crossing.leaving, left, strict=True)]

    return jax.shard_map(
        on_device,
        mesh=settings["mesh"],
        in_specs=tuple(spec_of(x, settings["in_specs"]) for x in crossing.entering),
        out_specs=[spec_of(x, settings["out_specs"]) for x in crossing.leaving],
        axis_names=axes,
        check_vma=settings["check_vma"],
    )(*entered)


def emit(graph: Graph, inputs: Sequence[PyTree]) -> list[PyTree]:
    """Run a graph whole, and return its outputs."""
    return _whole(graph, graph.nodes, graph.outputs, inputs)


def evaluated(graph: Graph, value: Value, inputs: Sequence[PyTree]) -> PyTree:
    """Compute one value of a graph. If it is inside loops or a `shard_map`, it gets a leading axis for each."""
    return _whole(graph, {x.node for x in upstream([value]) if x.node}, [value], inputs)[0]


def _whole(graph: Graph, nodes: Iterable[Node], wanted: Sequence[Value], inputs: Sequence[PyTree]) -> list[PyTree]:
    stage = Stage({Task(x, is_split=False) for x in nodes}, reads=dict.fromkeys(graph.inputs))
    stage.stores = {x: "whole" for x in wanted if x.constant is None}
    results = dict(zip(stage.stores, Emitter(stage, {}).results(inputs), strict=True))
    return [results.get(x, x.constant) for x in wanted]
