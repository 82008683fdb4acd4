"""Running a plan: each stage's nodes in order, and each pass as one scan over the microbatches."""

import collections
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.typing import DTypeLike

from accumax._jaxpr.calls import Trip
from accumax._jaxpr.interpreter import Program, as_shape, bind, run, shape_of, trace
from accumax._jaxpr.sinks import add_outputs
from accumax._split.graph import LINKS, Graph, Node, Scope, Value, is_zero
from accumax._split.kinds import WHOLE, Kind, Way
from accumax._split.microbatches import Cut, Microbatch, Microbatches, Outputs
from accumax._split.parts import bind_part
from accumax._split.plan import Plan, Stage, Step
from accumax._split.scopes import Crossing, Expand, run_scope
from accumax._util.dtypes import is_inexact, is_narrow, wide
from accumax._util.rounding import seed_of
from accumax._util.sharding import match_type, mesh_of, on_current_mesh, on_own_mesh, zeros_of
from accumax._util.sums import Sum, zeros_for_sum
from accumax._util.trees import PyTree
from accumax._util.xla import behind_barrier, own_zeros, tied_to

Values: TypeAlias = collections.ChainMap[tuple[Value, Kind], PyTree]
"""What has been computed. Outside its scope, a value has a leading axis for each loop or `shard_map` that it is in."""


class Runner(NamedTuple):
    """How plans are run."""

    expand: Expand  # Runs a split that is nested in the program.
    refine: Callable[[Program], Program] | None = None  # Is applied to the body of each stage.
    # An outer pass will move its own sums into the loops of this one, which must then be plain for it to read.
    is_inner: bool = False

    def run(
        self, plan: Plan, args: Sequence[PyTree], microbatches: Microbatches, sums: Mapping[int, Sum]
    ) -> list[PyTree]:
        """Return the outputs of a program. One that has a sum at its position is added to it, and that returned."""
        graph = plan.graph
        stored = dict(zip(graph.inputs, args, strict=True))
        unread = {graph.outputs[i]: x for i, x in sums.items() if graph.outputs[i].outputs == 1}
        added: set[Value] = set()
        for time, stage in enumerate(plan.stages):
            if time % 2:
                given = {
                    x: unread[x] for x, kind in stage.stores.items() if kind == "sum" and x in unread and not x.readers
                }
                stored |= self._pass(stage, plan.ways, stored, microbatches, given)
                added |= set(given)
            else:
                stored |= self._whole(stage, stored)
        outputs = [stored.get(x, x.constant) for x in graph.outputs]
        return [sums[i].plus(x) if i in sums and graph.outputs[i] not in added else x for i, x in enumerate(outputs)]

    def _whole(self, stage: Stage, stored: Mapping[Value, PyTree]) -> dict[Value, PyTree]:
        read = [stored[x] for x in stage.reads]

        def results(read: Sequence[PyTree]) -> list[PyTree]:
            return Emitter(stage, {}, self.expand, None).results(read)

        if self.refine:
            return dict(zip(stage.stores, run(self.refine(trace(results, read).program), read), strict=True))
        return dict(zip(stage.stores, results(read), strict=True))

    def _pass(
        self,
        stage: Stage,
        ways: Mapping[Node, Way],
        stored: Mapping[Value, PyTree],
        microbatches: Microbatches,
        given: Mapping[Value, Sum],
    ) -> dict[Value, PyTree]:
        if not stage.stores:
            return {}
        read, values = [stored[x] for x in stage.reads], list(stage.stores)
        kinds: list[Kind] = [_outside(x, kind) for x, kind in stage.stores.items()]
        # The sums of a weight's gradient would be pointless if a copy of the weight were kept for the whole pass.
        explicit = set(jax.sharding.get_abstract_mesh().explicit_axes)
        weights = [
            i
            for i, x in enumerate(stage.reads)
            if x in stage.recomputed_from and explicit <= set(mesh_of(read[i]).explicit_axes)
        ]

        def of_size(size: int) -> Program:
            def results(number: Array, start: Array, read: Sequence[PyTree]) -> list[PyTree]:
                found = Emitter(stage, ways, self.expand, Microbatch(number, start, size, microbatches.runs)).results(
                    read
                )
                return [
                    x if isinstance(kind, Cut) else on_current_mesh(x) for x, kind in zip(found, kinds, strict=True)
                ]

            program = trace(results, *jnp.arange(2, dtype=jnp.int32), read).program
            return self.refine(program) if self.refine else program

        programs = {size: of_size(size) for size in microbatches.sizes()}
        types = [shape_of(x) for x in programs[microbatches.first.size].outputs]
        starts: list[Array] = []
        for x, kind, like in zip(values, kinds, types, strict=True):
            with on_own_mesh(like):
                starts.append(given[x].total if x in given else self._start(x, kind, like))
        summed = [i for i, kind in enumerate(kinds) if kind == "sum"]

        def body(totals: list[Array], microbatch: Microbatch) -> tuple[list[Array], Outputs]:
            sums = {i: given.get(values[i], Sum(totals[i]))._replace(total=totals[i]) for i in summed}
            sums = {
                i: x._replace(seed=seed_of(x.seed, microbatch.number)) if is_narrow(x.total) else x
                for i, x in sums.items()
            }
            tied = tied_to({i: read[i] for i in weights}, microbatch.number)
            args = [*map(jnp.int32, microbatch[:2]), *(tied.get(i, x) for i, x in enumerate(read))]
            if self.is_inner:
                outputs = run(programs[microbatch.size], args)
                outputs = [sums[i].plus(x) if i in sums else x for i, x in enumerate(outputs)]
            else:
                outputs = add_outputs(programs[microbatch.size], args, sums)
            return [_joined(*x, microbatch) for x in zip(totals, outputs, kinds, strict=True)], Outputs()

        totals = microbatches.scan(body, starts)[0]
        return {
            x: total if x in given else _finished(total, kind, like, x)
            for x, total, kind, like in zip(values, totals, kinds, types, strict=True)
        }

    def _start(self, value: Value, kind: Kind, like: jax.ShapeDtypeStruct) -> Array:
        if isinstance(kind, Cut):
            length = value.shape[kind.axis - len(like.shape) + len(value.shape)]
            return kind.as_factors(
                zeros_of(like.update(shape=(*like.shape[: kind.axis], length, *like.shape[kind.axis + 1 :])))
            )
        if kind != "sum":
            return match_type(jnp.full(like.shape, _extreme(like.dtype, lowest=kind == "max"), like.dtype), like)
        if like.sharding and like.sharding.spec.unreduced:  # Each device adds up its own terms.
            return jnp.zeros(like.shape, wide(like.dtype), out_sharding=like.sharding)
        zeros = zeros_for_sum(like)
        return zeros if self.is_inner or not is_inexact(like) else own_zeros(zeros, jnp.zeros((), jnp.float32))


def _outside(value: Value, kind: Kind) -> Kind:
    axes = sum(x.kind in ("scan", "shard_map") for x in value.scope.path)
    return kind._replace(axis=kind.axis + axes) if isinstance(kind, Cut) else kind


def _extreme(dtype: DTypeLike, lowest: bool) -> float:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max
    if dtype == jnp.bool_:
        return not lowest
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))  # Some floats of 8 bits have none.
    return (math.inf if has_infinity else float(jnp.finfo(dtype).max)) * (-1 if lowest else 1)


def _joined(total: Array, output: Array, kind: Kind, microbatch: Microbatch) -> Array:
    if isinstance(kind, Cut):
        with on_own_mesh(output):
            return microbatch.here().put(total, output, kind)
    return output if kind == "sum" else (lax.max if kind == "max" else lax.min)(total, output)


def _finished(total: Array, kind: Kind, like: jax.ShapeDtypeStruct, value: Value) -> Array:
    if isinstance(kind, Cut):
        with on_own_mesh(like):
            return kind.as_axis(total)
    total = total.astype(like.dtype)
    with contextlib.nullcontext() if value.scope.path else on_own_mesh(as_shape(value.type)):
        return on_current_mesh(total)


class Emitter:
    """Runs the steps of one stage, whole or on one microbatch."""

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
