"""Running a plan: each pass is one scan over the microbatches, which carries what the pass stores."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from accumax._jaxpr.interpreter import Program, as_shape, shape_of, trace
from accumax._split.emitter import Emitter
from accumax._split.graph import Value
from accumax._split.long_sums import additions_in_a_row, scan_sums
from accumax._split.plan import Plan, Stage, is_pass
from accumax._split.sinks import NO_SUMS, Sums
from accumax._split.slicing import Cut, Microbatch, Microbatches, Outputs
from accumax._split.ways import Kind
from accumax._util.dtypes import is_inexact, wide
from accumax._util.rounding import seed_of
from accumax._util.sharding import in_memory_of, match_type, mesh_of, on_current_mesh, on_own_mesh, zeros_of
from accumax._util.sums import Sum, zeros_for_sum
from accumax._util.trees import PyTree
from accumax._util.xla import own_zeros, tied_to


class Finish(Protocol):
    """Runs the program of one stage, after the rewrites that are left for it."""

    @property
    def does_nothing_inside(self) -> bool: ...

    def __call__(self, program: Program, args: Sequence[PyTree], sums: Sums = NO_SUMS) -> list[PyTree]: ...


class Passes(NamedTuple):
    """A plan as a function, from the inputs of its graph to the outputs."""

    plan: Plan
    microbatches: Microbatches
    finish: Finish

    def __call__(self, args: Sequence[PyTree], sums: Sums = NO_SUMS) -> list[PyTree]:
        """An output that has a sum at its position is added to it, and that total returned."""
        graph, given = self.plan.graph, self._given(sums)
        stored = dict(zip(graph.inputs, args, strict=True))
        for number, stage in enumerate(self.plan.stages):
            read = [stored[x] for x in stage.reads]
            found = self._pass(stage, read, given, sums.repeats) if is_pass(number) else self._whole(stage, read)
            stored.update(zip(stage.stores, found, strict=True))
        others = Sums({i: x for i, x in sums.of.items() if graph.outputs[i] not in given})
        return others.added([stored.get(x, x.constant) for x in graph.outputs])

    def _given(self, sums: Sums) -> dict[Value, Sum]:
        """Return the sums that a pass adds its terms straight into, since nothing else needs their own total."""
        summed = {x for stage in self.plan.stages for x, kind in stage.stores.items() if kind == "sum"}
        outputs = {self.plan.graph.outputs[i]: x for i, x in sums.of.items()}

        def suits(value: Value) -> bool:
            return sums.repeats == 1 or sums.suit(self.microbatches.number, value.size)

        return {value: x for value, x in outputs.items() if value in summed and value.is_read_once and suits(value)}

    def _whole(self, stage: Stage, read: Sequence[PyTree]) -> list[PyTree]:
        results = Emitter(stage, {}).results
        return results(read) if self.finish.does_nothing_inside else self.finish(trace(results, read).program, read)

    def _body(self, stage: Stage, read: Sequence[PyTree], size: int) -> Program:
        """Return a program from a microbatch's number and start, and what the pass reads, to what it stores."""

        def results(number: Array, start: Array, read: Sequence[PyTree]) -> list[PyTree]:
            microbatch = Microbatch(number, start, size, self.microbatches.runs)
            found = Emitter(stage, self.plan.ways, microbatch).results(read)
            pairs = zip(found, stage.stores.values(), strict=True)
            return [x if isinstance(kind, Cut) else on_current_mesh(x) for x, kind in pairs]

        mesh = jax.sharding.get_abstract_mesh()  # The loop's own counters will have it in their types.
        counter = jax.ShapeDtypeStruct((), jnp.int32, sharding=None if mesh.empty else NamedSharding(mesh, P()))
        return trace(results, counter, counter, read).program

    def _pass(self, stage: Stage, read: Sequence[PyTree], given: Mapping[Value, Sum], repeats: int) -> list[PyTree]:
        if not stage.stores:
            return []
        microbatches = self.microbatches
        bodies = {size: self._body(stage, read, size) for size in microbatches.sizes()}
        types = map(shape_of, bodies[microbatches.first.size].outputs)
        stores = [
            _Gathered.of(value, kind, like) if isinstance(kind, Cut) else _Combined(value, kind, like, given.get(value))
            for (value, kind), like in zip(stage.stores.items(), types, strict=True)
        ]
        repeats = additions_in_a_row(microbatches) * (1 if given.keys().isdisjoint(stage.stores) else repeats)
        # A barrier cannot take an array from a region in which JAX treats the explicit axes as automatic.
        explicit = set(jax.sharding.get_abstract_mesh().explicit_axes)
        recomputed_from = {i: read[i] for i, x in enumerate(stage.reads) if x in stage.recomputed_from}
        weights = {i: x for i, x in recomputed_from.items() if explicit <= set(mesh_of(x).explicit_axes)}

        def body(totals: list[Array], microbatch: Microbatch) -> tuple[list[Array], Outputs]:
            sums = {i: found for i, x in enumerate(stores) if (found := x.as_sum(totals[i], microbatch))}
            tied = tied_to(weights, microbatch.number)
            counters = jnp.int32(microbatch.number), jnp.int32(microbatch.start)
            args = [*counters, *(tied.get(i, x) for i, x in enumerate(read))]
            outputs = self.finish(bodies[microbatch.size], args, Sums(sums, repeats))
            totals = [x.joined(total, new, microbatch) for x, total, new in zip(stores, totals, outputs, strict=True)]
            return totals, Outputs()

        is_sum = [kind == "sum" for kind in stage.stores.values()]
        totals, _ = scan_sums(microbatches, body, [x.start() for x in stores], is_sum)
        finished = [x.finished(total) for x, total in zip(stores, totals, strict=True)]
        # The loop works in the device's memory, since XLA cannot be trusted with slices of an array on the host.
        return [in_memory_of(x, value.type) for x, value in zip(finished, stage.stores, strict=True)]


class _Gathered(NamedTuple):
    """A value into which each microbatch writes its part."""

    cut: Cut
    whole: jax.ShapeDtypeStruct

    @classmethod
    def of(cls, value: Value, cut: Cut, part: jax.ShapeDtypeStruct) -> "_Gathered":
        stacked = part.shape[: len(part.shape) - len(value.shape)]  # The axes of the scopes that it has left.
        return cls(cut._replace(axis=cut.axis + len(stacked)), part.update(shape=(*stacked, *value.shape)))

    def start(self) -> Array:
        with on_own_mesh(self.whole):
            return self.cut.as_factors(zeros_of(self.whole))

    def as_sum(self, total: Array, microbatch: Microbatch) -> None:
        return None

    def joined(self, total: Array, output: Array, microbatch: Microbatch) -> Array:
        with on_own_mesh(self.whole):
            return microbatch.here().put(total, in_memory_of(output), self.cut)

    def finished(self, total: Array) -> Array:
        with on_own_mesh(self.whole):
            return self.cut.as_axis(total)


class _Combined(NamedTuple):
    """A sum, a maximum or a minimum of the microbatches' terms."""

    value: Value
    kind: Kind
    term: jax.ShapeDtypeStruct
    given: Sum | None  # The caller's sum, which it is added to.

    def start(self) -> Array:
        with on_own_mesh(self.term):
            return self.given.total if self.given else self._neutral(self.term)

    def _neutral(self, term: jax.ShapeDtypeStruct) -> Array:
        if self.kind != "sum":
            return match_type(jnp.full(term.shape, _extreme(term.dtype, lowest=self.kind == "max"), term.dtype), term)
        if term.sharding and term.sharding.spec.unreduced:  # Each device adds up its own terms.
            return jnp.zeros(term.shape, wide(term.dtype), out_sharding=term.sharding)
        zeros = zeros_for_sum(term)
        return own_zeros(zeros, jnp.zeros((), jnp.float32)) if is_inexact(term) else zeros

    def as_sum(self, total: Array, microbatch: Microbatch) -> Sum | None:
        if self.given:
            return self.given._replace(total=total, seed=seed_of(self.given.seed, microbatch.number))
        return Sum(total) if self.kind == "sum" else None

    def joined(self, total: Array, output: Array, microbatch: Microbatch) -> Array:
        """The output for a sum is its new total already."""
        return output if self.kind == "sum" else (lax.max if self.kind == "max" else lax.min)(total, output)

    def finished(self, total: Array) -> Array:
        total = total if self.given else total.astype(self.value.type.dtype)
        with contextlib.nullcontext() if self.value.scope.path else on_own_mesh(as_shape(self.value.type)):
            return on_current_mesh(total)


def _extreme(dtype: DTypeLike, lowest: bool) -> float:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max
    if dtype == jnp.bool_:
        return not lowest
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))  # Some floats of 8 bits have none.
    return (math.inf if has_infinity else float(jnp.finfo(dtype).max)) * (-1 if lowest else 1)
