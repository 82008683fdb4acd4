"""Running the steps of one stage in order, whole or on one microbatch, inside the scopes that they belong to."""

import collections
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax.extend import source_info_util

from accumax._jaxpr.calls import Trip
from accumax._jaxpr.interpreter import Program, as_shape, bind, trace
from accumax._split.graph import LINKS, Graph, Node, Scope, Value, is_zero
from accumax._split.kinds import WHOLE, Kind, Way
from accumax._split.microbatches import Cut, Microbatch
from accumax._split.parts import bind_part
from accumax._split.plan import Stage, Step
from accumax._split.scopes import Crossing, Expand, run_scope
from accumax._util.sharding import on_own_mesh
from accumax._util.trees import PyTree
from accumax._util.xla import behind_barrier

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
        if kind == "whole" or self._microbatch is None or (kind == "sum" and is_zero(value)):
            return whole
        if isinstance(kind, Cut):
            with on_own_mesh(whole := jnp.asarray(whole)):
                values[value, kind] = self._microbatch.here().part(whole, kind)
        else:  # A whole value joins a sum as a term of the first microbatch.
            values[value, kind] = jnp.where(self._microbatch.here().number == 0, whole, jnp.zeros_like(whole))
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
        counters = microbatch[:2] if microbatch and scope.kind == "shard_map" else ()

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
            inside = outside.new_child(
                dict(zip([*keys(entering, 0), *((x, "whole") for x in reads)], entered, strict=True))
            )
            inside.update(zip(keys(carried, 0), current, strict=True))
            own = scope.branches[branch] if scope.branches else scope
            self._run(own, inside)
            left = [
                *operands(leaving, branch, inside),
                *(inside[x] if own in x[0].scope.path else None for x in stores),
            ]
            return Trip(left, operands(carried, 1, inside), operands(carried, 2, inside))

        entered = [*operands(entering, 0, outside), *(outside[x, "whole"] for x in reads), *counters]
        with scope.eqn.ctx.manager:
            if scope.kind == "barrier":
                return outside.update(zip(keys(entering, 0), behind_barrier(entered), strict=True))
            crossing = Crossing(
                [*(node.position for node, _ in entering), *reads, *(None for _ in counters)],
                [*(node.position for node, _ in leaving), *(x for x, _ in stores)],
                self._read(scope.index, "whole", outside) if scope.index else None,
            )
            last = run_scope(scope, crossing, body, entered, operands(carried, 0, outside), self._expand)
        self._microbatch = microbatch
        outside.update(zip([*keys(leaving, 0), *stores, *keys(carried, 1)], [*last.values, *last.carry], strict=True))
        return None


def rerun(graph: Graph, expand: Expand) -> Program:
    """Return a graph as a program again."""
    stage = Stage({Step(x, False) for x in graph.nodes}, dict.fromkeys(graph.inputs))
    stage.stores = {x: "whole" for x in graph.outputs if x.constant is None}

    def outputs(inputs: Sequence[PyTree]) -> list[PyTree]:
        results = dict(zip(stage.stores, Emitter(stage, {}, expand, None).results(inputs), strict=True))
        return [results.get(x, x.constant) for x in graph.outputs]

    return trace(outputs, [as_shape(x.type) for x in graph.inputs]).program
