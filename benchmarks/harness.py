"""Timing contenders side by side, and the tables that come of it."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
import optax
from jax.stages import Compiled

import accumax

Tree: TypeAlias = Any
"""Any pytree."""
Row: TypeAlias = dict[str, str | float | None]
Step: TypeAlias = Callable[[Tree, Tree], Tree]
"""From the parameters and the state, and a gradient, to the next two."""
Size = TypeVar("Size")

TINY = "ACCUMAX_TINY_BENCHMARKS"


def sized(full: Size, tiny: Size) -> Size:
    """Return the size of a job: with `--tiny`, one that only shows that the benchmark still runs."""
    return tiny if os.environ.get(TINY) else full


@dataclasses.dataclass
class Table:
    title: str
    rows: list[Row]

    def markdown(self) -> str:
        def show(value: str | float | None) -> str:
            if isinstance(value, float):
                return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else f"{value:.3f}"
            return "" if value is None else f"{value:,}" if isinstance(value, int) else value

        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        lines = [columns, ["---"] * len(columns), *([show(row.get(name)) for name in columns] for row in self.rows)]
        return f"**{self.title}**\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


class Contender:
    """Something to time. `call` does one unit of work and waits for it; `result` is what peers must agree on."""

    def __init__(self, call: Callable[[], object], result: Callable[[], Tree] | None = None) -> None:
        self.call, self.result = call, result
        self.facts: Row = {}


class Jitted(Contender):
    """`carry = step(carry, *args)`, compiled ahead of time with `carry` donated, as it is for every JAX peer."""

    def __init__(
        self,
        step: Callable[..., Tree],
        carry: Tree,
        *args: Tree,
        result: Callable[[Tree], Tree] | None = lambda carry: carry[0],
        steps: int = 1,
    ) -> None:
        start = time.perf_counter()
        compiled = jax.jit(step, donate_argnums=0).lower(carry, *args).compile()
        seconds = time.perf_counter() - start
        self.carry, self.compiled = carry, compiled

        def call() -> None:
            for _ in range(steps):
                self.carry = compiled(self.carry, *args)
            jax.block_until_ready(self.carry)

        super().__init__(call, result and (lambda: result(self.carry)))
        self.facts = {"compile s": seconds, "scratch MB": scratch_mb(compiled)}


def scratch_mb(compiled: Compiled) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def peak_bytes(compiled: Compiled) -> int:
    """Return what one device holds: the arguments, the results that reuse none of them, and scratch."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def update_step(tx: optax.GradientTransformation) -> Step:
    def step(carry: Tree, grads: Tree) -> Tree:
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def applying_step(tx: optax.GradientTransformation) -> Step:
    return lambda carry, grads: accumax.apply_gradients(tx, grads, carry[1], carry[0])


def optimizer(
    tx: optax.GradientTransformation,
    params: Tree,
    grads: Tree,
    way: Callable[[optax.GradientTransformation], Step] = update_step,
    **options: Tree,
) -> Jitted:
    """An optimizer step on its own copy of `params`. If `grads` is a function, the step calls it on the parameters."""
    params = jax.tree.map(jax.numpy.array, params)
    step, carry = way(tx), (params, tx.init(params))
    if callable(grads):
        return Jitted(lambda carry: step(carry, grads(carry[0])), carry, **options)
    return Jitted(step, carry, jax.device_put(grads), **options)


def check_agreement(contenders: Mapping[str, Contender]) -> None:
    """Run each twice, and stop unless all that have a result have the same one."""
    results = {}
    for name, contender in contenders.items():
        contender.call()
        contender.call()
        if contender.result:
            results[name] = [np.array(x) for x in jax.tree.leaves(contender.result())]
    for name in list(results)[1:]:
        for a, b in zip(results[name], next(iter(results.values())), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5, equal_nan=False, err_msg=f"{name} disagrees")


def race(title: str, contenders: Mapping[str, Contender], rounds: int = 15, calls: int = 1) -> Table:
    """Time the contenders in turn, `rounds` times over. A ratio is to the first; the spread is the middle half."""
    check_agreement(contenders)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(sized(rounds, 1)):
        for name, contender in contenders.items():
            time.sleep(sized(0.05, 0))  # torch's threads spin on after a call, and would slow whoever is next.
            if (
                calls > 1
            ):  # A short call would otherwise pay for the last contender's cache, and for waking its threads.
                contender.call()
            for _ in range(calls):
                start = time.perf_counter()
                contender.call()
                times[name].append(1e3 * (time.perf_counter() - start))
    rows = []
    for name, contender in contenders.items():
        low, median, high = np.percentile(times[name], [25, 50, 75]).tolist()
        ratio = median / rows[0]["median ms"] if rows else 1.0
        rows.append({"": name, "median ms": median, "spread ms": high - low, "ratio": ratio, **contender.facts})
    return Table(title, rows)


def random_arrays(shapes: Sequence[Sequence[int]], seed: int, scale: float = 0.1) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [scale * rng.standard_normal(shape, np.float32) for shape in shapes]
