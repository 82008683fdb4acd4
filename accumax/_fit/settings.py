"""The settings of `microbatch` that a program could run under, and what each is expected to cost."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accumax._fit.footprint import Footprint
from accumax._jaxpr.interpreter import Program, type_of
from accumax._split.batch_axes import axis_of_examples, largest_of
from accumax._split.budget import Choice, choose_plan
from accumax._split.building import graph_of
from accumax._split.graph import Graph, Value
from accumax._split.kinds import Kinds
from accumax._split.remat import with_remat
from accumax._split.slicing import Cut, Microbatches
from accumax._split.split_call import Split
from accumax._util.checks import format_bytes

_LIMITS = 10  # So many halvings of the largest array are considered for tiles.
_MAX_PLANS = 3  # So many of the axes that cut most are planned for.


class Input(NamedTuple):
    place: int | str  # The position or the name of the argument that it is a leaf of.
    shape: tuple[int, ...]
    shard_shape: tuple[int, ...]

    @property
    def share(self) -> float:
        """The part of it that one device has."""
        return math.prod(self.shard_shape) / max(math.prod(self.shape), 1)


class Batch(NamedTuple):
    """An argument, and an axis that may be that of its examples."""

    place: int | str
    axis: int
    examples: int
    devices: int  # That share the examples.
    axes: tuple[int | None, ...]  # For each input of the program.

    def microbatches(self, size: int) -> Microbatches:
        return Microbatches.in_runs(self.examples, size, self.devices)

    @property
    def sizes(self) -> list[int]:
        """The sizes that give every device its share. One that does not divide the batch only fills a gap."""
        each = self.examples // self.devices
        sizes = set(divisors(each))
        for parts in (2**i for i in range(1, each.bit_length())):
            if not any(each / parts / 2 < x <= math.ceil(each / parts) for x in sizes):
                sizes.add(math.ceil(each / parts))
        return [x * self.devices for x in sorted(sizes - {each})]


def divisors(number: int) -> list[int]:
    small = [x for x in range(1, math.isqrt(number) + 1) if number % x == 0]
    return sorted({*small, *(number // x for x in small)})


class Setting(NamedTuple):
    batch: Batch | None = None
    size: int | None = None
    max_array_bytes: int | None = None
    remat: bool = False

    def split(self, inputs: int) -> Split:
        axes, devices = (self.batch.axes, self.batch.devices) if self.batch else ((None,) * inputs, 1)
        return Split(axes, self.size, self.max_array_bytes, self.remat, devices=devices, is_automatic=True)

    def __str__(self) -> str:
        """Return it as the keywords of `microbatch`."""
        words = []
        if self.batch:
            words.append(f"{'argnums' if isinstance(self.batch.place, int) else 'argnames'}={self.batch.place!r}")
        words.append(f"microbatch_size={self.size}")
        if self.batch and self.batch.axis:
            words.append(f"in_axes={self.batch.axis}")
        if self.max_array_bytes:
            words.append(f'max_array_bytes="{format_bytes(self.max_array_bytes).replace(" ", "")}"')
        return ", ".join([*words, *(["remat=True"] if self.remat else [])]) if self != PLAIN else "plain"


PLAIN = Setting()


class Estimate(NamedTuple):
    setting: Setting
    work: float  # Times the multiplications of the plain program.
    sums: float  # The bytes of the sums over the microbatches.
    activations: float  # The rest of the scratch.

    @property
    def rank(self) -> tuple[float, bool, float, float]:
        """The lowest is best: the fewest multiplications, and then the largest microbatches and tiles."""
        _, size, limit, remat = self.setting
        return round(self.work, 2), remat, -(size or math.inf), -(limit or math.inf)


class Options:
    """What can be done for one program."""

    def __init__(self, program: Program, inputs: Sequence[Input]) -> None:
        self._program, self._inputs = program, inputs
        self._choices: dict[tuple[Batch, int], Choice] = {}
        # Under automatic axes, a value is taken to be sharded as an argument of its shape is.
        self._shares = {x.shape: x.share for x in inputs}

    @functools.cached_property
    def graph(self) -> Graph:
        """The plain program's. It is only read: a rewrite would use it up."""
        return graph_of(self._program)

    @functools.cached_property
    def batch(self) -> Batch | None:
        """The axis that cuts the most bytes of activations, if there is any axis at all."""
        uncut = dict[Batch, float]()
        for batch in self._batches():
            footprint = self._footprint(self.graph, batch, set())
            uncut[batch] = round((footprint.scratch(0) - footprint.sums(0)) / max(footprint.scratch(), 1), 1)
            if uncut[batch] <= 0 and self._passes(batch) == 1:
                return batch
        best = sorted(uncut, key=uncut.__getitem__)[:_MAX_PLANS]
        return min(best, key=lambda x: (math.isinf(self._passes(x)), uncut[x], self._passes(x)), default=None)

    def _batches(self) -> Iterator[Batch]:
        """Yield each axis of the largest array of each argument. A batch has few leaves, so those with few go first."""
        arguments: dict[int | str, list[Input]] = {}
        for x in self._inputs:
            arguments.setdefault(x.place, []).append(x)
        results = {getattr(type_of(x), "shape", None) for x in self._program.outputs}

        def is_state(leaves: Sequence[Input]) -> bool:
            return all(x.shape in results for x in leaves)

        for place in sorted(arguments, key=lambda place: (is_state(arguments[place]), len(arguments[place]))):
            largest = largest_of(arguments[place])
            for axis, (length, own) in enumerate(zip(largest.shape, largest.shard_shape, strict=True)):
                axes = (axis_of_examples(x, axis, length) if x.place == place else None for x in self._inputs)
                if own > 1:
                    yield Batch(place, axis, length, length // own, tuple(axes))

    def choice(self, batch: Batch, size: int) -> Choice:
        if (key := (batch, size)) not in self._choices:
            axes, microbatches = {i: x for i, x in enumerate(batch.axes) if x is not None}, batch.microbatches(size)
            self._choices[key] = choose_plan(self._program, axes, microbatches, merges_terms=False)
        return self._choices[key]

    def _passes(self, batch: Batch) -> float:
        plan = self.choice(batch, batch.sizes[0]).plan
        return plan.passes if plan else math.inf

    def estimates(self) -> list[Estimate]:
        """Return those of all the settings worth a thought, the best first."""
        batch, found = self.batch, list[Estimate]()
        choice = self.choice(batch, batch.sizes[0]) if batch else None
        plan = choice.plan if choice else None
        sizes = [None, *batch.sizes] if batch and plan else [None]
        # These values are told apart by their types, since each graph of the program has values of its own.
        kept_whole = {x.type for x in choice.kept_whole} if choice else set()
        plain = graph_of(self._program)
        footprints = {False: self._footprint(plain, batch, kept_whole)}
        footprints[True] = self._footprint(with_remat(plain), batch, kept_whole)
        work = max(footprints[False].work, 1)
        for remat, footprint in footprints.items():
            for size in sizes:
                share = size / batch.examples if size and batch else 1
                of_passes = max(plan.multiplications - work, 0) if size and plan else 0
                for limit in _limits(footprint.largest_tiled(share)):
                    repeated = footprints[False].repeated_work(share, limit)
                    times = (max(footprint.work, 1) + of_passes + repeated) / work
                    sums, scratch = footprint.sums(share), footprint.scratch(share, limit)
                    setting = Setting(batch if size else None, size, limit, remat)
                    found.append(Estimate(setting, times, min(sums, scratch), max(scratch - sums, 1)))
        return sorted(found, key=lambda x: x.rank)

    def _footprint(self, graph: Graph, batch: Batch | None, kept_whole: set[object]) -> Footprint:
        if batch is None:
            return Footprint(graph, self._share)
        seeds = {
            x: Cut(batch.axis, batch.devices)
            for x, axis in zip(graph.inputs, batch.axes, strict=True)
            if axis is not None
        }
        kinds = Kinds(graph, seeds)
        cut = {x for x in kinds.cuts if x.type not in kept_whole}
        sums = {x for x in graph.values if _is_finished_sum(x, kinds)}
        return Footprint(graph, lambda x: 1 / batch.devices if x in kinds.cuts else self._share(x), cut, sums)

    def _share(self, value: Value) -> float:
        return self._shares.get(value.shape, 1)


def _is_finished_sum(value: Value, kinds: Kinds) -> bool:
    """Recognise a sum that a pass carries, as opposed to a term that it hands on to another."""
    if kinds.made_as(value) != "sum" or value.scope.path:
        return False
    return not any(kinds.made_as(x) == "sum" for reader in value.readers for x in reader.results)


def _limits(largest: float) -> list[int | None]:
    """Return no limit, and some powers of two below the bytes of the largest array that tiles could cut."""
    highest = math.ceil(math.log2(max(largest, 1))) - 1
    return [None, *(2**power for power in range(highest, max(highest - _LIMITS, 3), -1))]
