"""Fitting one call: compiling a traced function under the settings that the search proposes."""

import collections
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping

import jax
from jax.sharding import Sharding

from accumax._fit.arguments import Call, StaticPlaces, as_sharding, has_devices, hides_any, type_of_leaf
from accumax._fit.available import available_bytes
from accumax._fit.footprint import least_scratch
from accumax._fit.memory import Memory, bytes_of, measure
from accumax._fit.report import Fit, about_the_split, report
from accumax._fit.search import Search
from accumax._fit.settings import PLAIN, Input, Options, Setting
from accumax._jaxpr.interpreter import Program, run, type_of
from accumax._split.building import graph_of
from accumax._split.expansion import multiplications
from accumax._split.rewrite import uses_refs
from accumax._util.checks import format_bytes
from accumax._util.sharding import default_device, is_on_host
from accumax._util.trees import Argument, PyTree

# By default a CPU schedules all recomputation first, which would undo remat in unrolled code.
FOR_REMAT_ON_A_CPU = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class Fitting:
    """The plan for the calls of one signature. It keeps no array of theirs.

    Args:
        plain: The function under `jax.jit`, whose cache has the one trace of the user's code.
        options: Those that it was jitted with.
        call: The first such call.
        is_inside: Whether it is under another transformation.
    """

    def __init__(self, plain: PyTree, options: Mapping[str, Argument], call: Call, is_inside: bool) -> None:
        self._is_inside = is_inside
        self._plain, self.jit_options, self._name = plain, options, getattr(plain, "__name__", "step")
        self._traced = plain.trace(*call.args, **call.kwargs)
        self._program = Program.of(self._traced.jaxpr)
        self.has_static_results = hides_any(self._traced.out_info)
        self._shardings = call.shardings(options.get("in_shardings"))
        places = [place for place, x in call.dynamic.items() for _ in jax.tree.leaves(x)]
        shapes = [type_of_leaf(x).shape for x in call.leaves]
        self._inputs = [
            Input(place, shape, sharding.shard_shape(shape) if sharding else shape)
            for place, shape, sharding in zip(places, shapes, self._shardings, strict=True)
        ]
        self.options = Options(self._program, self._inputs)
        self.setting, self.jitted = PLAIN, plain
        self._budget, self._measured = 0, dict[Setting, Memory]()

    def choose(self, call: Call, memory: int | None) -> None:
        """Find the setting, and compile it. Raise if none fits."""
        if self._is_inside:
            self._choose_by_estimates(call, memory)
            return
        self._budget = memory or available_bytes(self._devices(), self._held(call))
        jitted = functools.cache(self._under)
        search = self._search(call, lambda x: measure(jitted(x), call.args, call.kwargs))
        self._measured = search.measured
        if uses_refs(self._program):  # It cannot be rewritten.
            setting = PLAIN if search.fits(PLAIN) else None
        elif self._may_fit_as_it_is(call) and search.fits(PLAIN):
            setting = PLAIN
        else:
            setting = search.best_of(self.options.estimates(), self._last_resorts())
        if setting is None:
            least = min(self._measured, key=lambda x: self._measured[x].peak)
            raise ValueError(
                f"{self._name} does not fit in memory={format_bytes(self._budget)} a device. The least that it needs "
                f"is {format_bytes(self._measured[least].peak)}, as {self._line(least)}.\n{self._report(least, call)}"
            )
        self.setting, self.jitted = setting, jitted(setting)
        logging.getLogger("accumax").info(self._headline())

    def _choose_by_estimates(self, call: Call, memory: int | None) -> None:
        """The function becomes a part of another, which is compiled later. So the estimates alone decide."""
        self._budget = memory or available_bytes([default_device()], 0)
        if not uses_refs(self._program):
            search = self._search(call, lambda _: Memory(math.inf, {}, 0, 0))
            is_small = self._fixed(call) + sum(x.nbytes for x in self.options.graph.values) <= self._budget
            self.setting = PLAIN if is_small else search.expected_best(self.options.estimates())
        self.jitted = self._under(self.setting)

    def _search(self, call: Call, measure: Callable[[Setting], Memory]) -> Search:
        """XLA fuses less for a CPU than the estimates assume, and computes half precision in float32 there."""
        return Search(self._budget, self._fixed(call), 2 if self._devices()[0].platform == "cpu" else 1, measure)

    def _under(self, setting: Setting) -> PyTree:
        """Return the function under `jax.jit` and a setting."""
        if setting == PLAIN:
            return self._plain
        options = dict(self.jit_options)
        if setting.remat and not self._is_inside and self._devices()[0].platform == "cpu":
            options["compiler_options"] = FOR_REMAT_ON_A_CPU | (options.get("compiler_options") or {})
        return with_setting(self._plain, setting, options)

    def _devices(self) -> list[PyTree]:
        outputs = map(as_sharding, jax.tree.leaves(self.jit_options.get("out_shardings")))
        named: list[Sharding] = [x for x in (*self._shardings, *outputs) if x and has_devices(x)]
        devices = {device for sharding in set(named) for device in sharding.device_set}
        if not (devices or self._is_inside or jax.sharding.get_abstract_mesh().empty):
            return list(jax.sharding.get_mesh().devices.flat)
        return list(devices) or [self.jit_options.get("device") or default_device()]

    def _held(self, call: Call) -> int:
        return bytes_of([x for x in call.leaves if isinstance(x, jax.Array) and not is_on_host(x)])

    def _fixed(self, call: Call, unused_too: bool = True) -> float:
        """Return the expected bytes of the arguments, and of the results that have no donated one to reuse."""
        read = {x for eqn in self._program.eqns for x in eqn.invars if not hasattr(x, "val")}
        shares, total = dict[tuple[int, ...], float](), 0.0
        donated = collections.Counter[tuple[PyTree, ...]]()
        infos = jax.tree.leaves(self._traced.args_info)
        for var, info, x, leaf in zip(self._program.inputs, infos, self._inputs, call.leaves, strict=True):
            shares[x.shape] = x.share
            if not is_on_host(leaf) and (unused_too or var in read):
                total += math.prod(x.shard_shape) * info.dtype.itemsize
            donated[x.shape, info.dtype] += info.donated
        results = [x for x in map(type_of, self._program.outputs) if not is_on_host(x)]
        new = collections.Counter((x.shape, x.dtype) for x in results) - donated
        return total + sum(math.prod(shape) * shares.get(shape, 1) * x.itemsize for shape, x in new.elements())

    def _may_fit_as_it_is(self, call: Call) -> bool:
        """The plain program is compiled unless it is sure not to fit, since it alone is the same bit for bit."""
        scratch = least_scratch(graph_of(self._program, opens_splits=False))
        return (self._fixed(call, unused_too=False) + scratch) / len(self._devices()) <= self._budget

    def _last_resorts(self) -> Iterator[Setting]:
        """Yield a coarse grid of the settings that usually need least."""
        batch = self.options.batch
        largest = max((x.nbytes for x in self.options.graph.values), default=1)
        sizes = [*(x for x in batch.sizes[:2] if self.options.choice(batch, x).plan), None] if batch else [None]
        for size, remat, parts in itertools.product(sizes, (True, False), (16, 4, 64, 1)):
            share = size / batch.examples if size and batch else 1
            limit = 2 ** max(int(math.log2(max(largest * share / parts, 1))), 4)
            yield Setting(batch if size else None, size, limit if parts > 1 else None, remat)

    def _line(self, setting: Setting) -> str:
        return "it is" if setting == PLAIN else f"accumax.microbatch({self._name}, {setting})"

    def _headline(self) -> str:
        peak, budget = format_bytes(self._measured[self.setting].peak), format_bytes(self._budget)
        return f"{self._name} fits in {peak} of {budget} a device, as {self._line(self.setting)}."

    def _report(self, setting: Setting, call: Call) -> str:
        tried = "; ".join(f"{x}: {format_bytes(memory.peak)}" for x, memory in self._measured.items())
        batch = setting.batch
        if not batch and setting != PLAIN and self.options.batch and self.options.batch.axis == 0:
            batch = self.options.batch  # A later axis that cannot be cut is more likely that of the tokens.
        choice = self.options.choice(batch, setting.size or batch.sizes[0]) if batch else None
        memory = self._measured[setting]
        lines = about_the_split(choice, is_used=bool(setting.size), large=memory.peak / 100) if choice else []
        return "\n".join([*lines, report(memory, call.args, call.kwargs, f"Compiled {tried}.", chooses=True)])

    def fit(self, call: Call) -> Fit:
        _, size, limit, remat = self.setting
        times, memory = 1.0, self._measured[self.setting]
        if self.setting != PLAIN:
            chosen = Program.of(self.jitted.trace(*call.args, **call.kwargs).jaxpr)
            times = max(multiplications(chosen), 1) / max(multiplications(self._program), 1)
        work = (
            [f"It takes {times:.2f} times the multiplications of the plain program."] if self.setting != PLAIN else []
        )
        return Fit(
            size,
            int(memory.peak),
            self._budget,
            {str(setting): x.peak for setting, x in self._measured.items()},
            "\n".join([*work, self._report(self.setting, call)]),
            max_array_bytes=limit,
            remat=remat,
            multiplications=times,
            host_bytes=memory.host,
            _headline=self._headline(),
        )


def with_setting(plain: PyTree, setting: Setting, options: Mapping[str, Argument]) -> PyTree:
    """Return a jitted function that runs the trace of another as a split call."""
    static = StaticPlaces(plain, options)

    @functools.wraps(plain.__wrapped__, updated=())
    def split_fun(*args: Argument, **kwargs: Argument) -> PyTree:
        traced = plain.trace(*args, **kwargs)
        inputs = static.call(args, kwargs).leaves
        outputs = setting.split(len(inputs)).call(functools.partial(run, Program.of(traced.jaxpr)), inputs)
        return traced.out_tree.unflatten(outputs)

    return jax.jit(split_fun, **options)
