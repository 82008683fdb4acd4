"""Running a plan: each pass is one scan over the microbatches, which carries what the pass stores."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from accumax._jaxpr.interpreter import Program, as_shape, run, shape_of, trace
from accumax._jaxpr.sinks import add_outputs
from accumax._split.emitter import Emitter, Expand
from accumax._split.graph import Node, Value
from accumax._split.kinds import Kind, Way
from accumax._split.long_sums import additions_in_a_row, scan_sums
from accumax._split.plan import Plan, Stage
from accumax._split.slicing import Cut, Microbatch, Microbatches, Outputs
from accumax._util.dtypes import is_inexact, wide
from accumax._util.rounding import seed_of
from accumax._util.sharding import in_memory_of, match_type, mesh_of, on_current_mesh, on_own_mesh, zeros_of
from accumax._util.sums import Sum, zeros_for_sum
from accumax._util.trees import PyTree
from accumax._util.xla import own_zeros, tied_to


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
        outputs, stored = plan.graph.outputs, dict(zip(plan.graph.inputs, args, strict=True))
        # A pass adds its terms straight into such a sum, if nothing else needs their own total.
        summed = {x for stage in plan.stages for x, kind in stage.stores.items() if kind == "sum"}
        given = {x: sums[i] for i in sums if (x := outputs[i]) in summed and x.outputs == 1 and not x.readers}
        for time, stage in enumerate(plan.stages):
            read = [stored[x] for x in stage.reads]
            found = self._pass(stage, plan.ways, read, microbatches, given) if time % 2 else self._whole(stage, read)
            stored.update(zip(stage.stores, found, strict=True))
        results = [stored.get(x, x.constant) for x in outputs]
        return [sums[i].plus(x) if i in sums and outputs[i] not in given else x for i, x in enumerate(results)]

    def _whole(self, stage: Stage, read: Sequence[PyTree]) -> list[PyTree]:
        results = Emitter(stage, {}, self.expand, None).results
        return run(self.refine(trace(results, read).program), read) if self.refine else results(read)

    def _body(self, stage: Stage, ways: Mapping[Node, Way], read: Sequence[PyTree], size: int, runs: int) -> Program:
        """Return a program from a microbatch's number and start, and what the pass reads, to what it stores."""

        def results(number: Array, start: Array, read: Sequence[PyTree]) -> list[PyTree]:
            found = Emitter(stage, ways, self.expand, Microbatch(number, start, size, runs)).results(read)
            pairs = zip(found, stage.stores.values(), strict=True)
            return [x if isinstance(kind, Cut) else on_current_mesh(x) for x, kind in pairs]

        program = trace(results, *jnp.arange(2, dtype=jnp.int32), read).program
        return self.refine(program) if self.refine else program

    def _pass(
        self,
        stage: Stage,
        ways: Mapping[Node, Way],
        read: Sequence[PyTree],
        microbatches: Microbatches,
        given: Mapping[Value, Sum],
    ) -> list[PyTree]:
        if not stage.stores:
            return []
        bodies = {size: self._body(stage, ways, read, size, microbatches.runs) for size in microbatches.sizes()}
        types = map(shape_of, bodies[microbatches.first.size].outputs)
        stores = [
            _Gathered.of(x, kind, like)
            if isinstance(kind, Cut)
            else _Combined(x, kind, like, given.get(x), self.is_inner)
            for (x, kind), like in zip(stage.stores.items(), types, strict=True)
        ]
        explicit = set(jax.sharding.get_abstract_mesh().explicit_axes)
        weights = {
            i: read[i]
            for i, x in enumerate(stage.reads)
            if x in stage.recomputed_from and explicit <= set(mesh_of(read[i]).explicit_axes)
        }

        repeats = additions_in_a_row(microbatches)

        def body(totals: list[Array], microbatch: Microbatch) -> tuple[list[Array], Outputs]:
            sums = {i: found for i, x in enumerate(stores) if (found := x.as_sum(totals[i], microbatch))}
            tied = tied_to(weights, microbatch.number)
            args = [*map(jnp.int32, microbatch[:2]), *(tied.get(i, x) for i, x in enumerate(read))]
            program = bodies[microbatch.size]
            outputs = run_and_add(program, args, sums) if self.is_inner else add_outputs(program, args, sums, repeats)
            totals = [x.joined(total, new, microbatch) for x, total, new in zip(stores, totals, outputs, strict=True)]
            return totals, Outputs()

        is_sum = [kind == "sum" for kind in stage.stores.values()]
        totals, _ = scan_sums(microbatches, body, [x.start() for x in stores], is_sum)
        # The loop works in the device's memory, since XLA cannot be trusted with slices of an array on the host.
        finished = [x.finished(total) for x, total in zip(stores, totals, strict=True)]
        return [in_memory_of(x, value.type) for x, value in zip(finished, stage.stores, strict=True)]


def run_and_add(program: Program, args: Sequence[PyTree], sums: Mapping[int, Sum]) -> list[PyTree]:
    """Return what `add_outputs` does, but with each addition left where it is."""
    return [sums[i].plus(x) if i in sums else x for i, x in enumerate(run(program, args))]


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
    is_inner: bool

    def start(self) -> Array:
        # With the mesh of its terms in its type, an outer sink sees that it is a plain sum of them.
        with on_own_mesh(self.term):
            return self.given.total if self.given else self._neutral(self.term)

    def _neutral(self, term: jax.ShapeDtypeStruct) -> Array:
        if self.kind != "sum":
            return match_type(jnp.full(term.shape, _extreme(term.dtype, lowest=self.kind == "max"), term.dtype), term)
        if term.sharding and term.sharding.spec.unreduced:  # Each device adds up its own terms.
            return jnp.zeros(term.shape, wide(term.dtype), out_sharding=term.sharding)
        zeros = zeros_for_sum(term)
        return zeros if self.is_inner or not is_inexact(term) else own_zeros(zeros, jnp.zeros((), jnp.float32))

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
