"""`fit_size`: the largest size that fits a memory budget, found by compiling."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._optim.half_precision import MasterWeightsState
from accumax._optim.quantized import Quantized, can_quantize, quantized_zeros
from accumax._tools.memory import Intermediate, Memory, bytes_of, measure
from accumax._util.checks import check_function, format_bytes, parse_bytes, static_count
from accumax._util.protocol import states_that
from accumax._util.trees import Argument, PyTree, nodes_of
from accumax._window.state import AccumulateState

_MAX_COMPILES = 6
_MAX_BATCH = 2**31  # Its divisors are found by trial.


@dataclasses.dataclass(frozen=True)
class Fit:
    """What `fit_size` found. `print` it to see where the memory goes, and which remedies are left."""

    size: int
    """The largest size that fits."""
    peak_bytes: int
    """The peak of the compiled function at that size, on one device."""
    budget: int
    """The bytes that it had to stay within."""
    tried: dict[int, float]
    """The peak at each size that was compiled; infinite where the compiler itself ran out of memory."""
    _report: str = dataclasses.field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        peak, budget = format_bytes(self.peak_bytes), format_bytes(self.budget)
        return f"Size {self.size} fits: {peak} of {budget} a device.\n{self._report}"


def fit_size(
    build: Callable[[int], Callable[..., object]],
    *args: Argument,
    batch_size: int | None = None,
    sizes: Iterable[int] | None = None,
    budget: float | str | None = None,
    **kwargs: Argument,
) -> Fit:
    """Return the largest microbatch, scoring or chunk size with which a jitted function fits in memory.

    The function is compiled at most six times, and never run. Its peak is XLA's own count for one device: arguments,
    results that reuse no donated argument, and scratch. Whatever else you keep on the device is not in it.

    Args:
        build: Takes a size, and returns the jitted function that uses it.
        *args: The arguments of that function, as arrays or as `jax.ShapeDtypeStruct`s, such as `jax.eval_shape` gives.
        batch_size: Choose among the divisors of this, which is at most 2**31.
        sizes: Choose among these instead. Of more than 17 candidates, six compiles find the best one where memory is
            nearly linear in the size, and otherwise a smaller one that fits.
        budget: Bytes, or a string such as `"40GiB"`. By default the device's own limit, which a CPU does not have.
        **kwargs: The keyword arguments of that function.

    Returns:
        A `Fit`.

    Raises:
        ValueError: If no size fits. The message says what takes the room, and which options would help.

    Examples:
        >>> def build(size):
        ...     return jax.jit(accumax.batch_grad(lambda w, x: jnp.tanh(jnp.outer(x, w)) @ w, microbatch_size=size))
        >>> w, x = (jax.ShapeDtypeStruct((n,), jnp.float32) for n in (1000, 4096))
        >>> fit = fit_size(build, w, x, batch_size=4096, budget="1MB")
        >>> 1 < fit.size < 4096 and fit.peak_bytes <= 1_000_000
        True
    """
    check_function("build", build, "a function from a size to a jitted function")
    candidates, budget = _candidates(batch_size, sizes), _parse_budget(budget)
    memory: dict[int, Memory] = {}

    def fits(index: int) -> bool:
        memory[candidates[index]] = measure(build(candidates[index]), args, kwargs)
        return memory[candidates[index]].peak <= budget

    def peaks() -> dict[int, float]:
        return {size: memory[size].peak for size in sorted(memory)}

    # The largest goes first: a whole batch needs no sum of microbatches, so it may fit though half of it does not.
    low, high = 0, len(candidates) - 1
    largest_fits = fits(high)
    smallest_fits = fits(low) if low < high else largest_fits
    if largest_fits:
        low = high
    elif not smallest_fits:
        best = min(memory, key=lambda size: memory[size].peak)
        raise ValueError(
            f"Nothing fits budget={format_bytes(budget)} a device: size {best} needs "
            f"{format_bytes(memory[best].peak)}.\n{_report(memory, best, args, kwargs)}"
        )
    while high - low > 1 and len(memory) < _MAX_COMPILES:
        guess = _guess(candidates, peaks(), low, high, budget)
        # Stay where the compiles that are left could still finish by bisection, if there is such a place.
        reach = 2 ** (_MAX_COMPILES - len(memory) - 1)
        if high - reach <= low + reach:
            guess = min(max(guess, high - reach), low + reach)
        low, high = (guess, high) if fits(guess) else (low, guess)
    size = candidates[low]
    report = _report(memory, size, args, kwargs)
    if batch_size is not None and size < batch_size and (each := _bytes_an_example(memory, size)):
        room = min(size + int((budget - memory[size].peak) / each), candidates[high] - 1)
        if room >= 2 * size:
            report += f"\nThere is room for about {room}, which does not divide {batch_size}. To try it, pass sizes=."
    return Fit(size, int(memory[size].peak), budget, peaks(), report)


def _guess(candidates: Sequence[int], peaks: Mapping[int, float], low: int, high: int, budget: int) -> int:
    """Return the index, between `low` and `high`, to compile next: the largest that a straight line says will fit."""
    # The peak is flat while the optimizer's phase sets it, so the line is best drawn through sizes that are too large.
    too_large = [size for size, peak in peaks.items() if size >= candidates[high] and math.isfinite(peak)]
    if len(too_large) == 1 and low > 0 and peaks[candidates[low]] < 1.01 * peaks[candidates[0]]:
        # There is only one, so find another. If no memory were fixed, this would be the largest size to fit.
        limit = too_large[0] * budget / peaks[too_large[0]]
        return next((index for index in range(low + 1, high) if candidates[index] > limit), high - 1)
    (a, b), fallback = [*too_large, candidates[low], candidates[low]][:2], (low + high) // 2
    if a == b or (slope := (peaks[b] - peaks[a]) / (b - a)) <= 0:
        return fallback
    limit = a + (budget - peaks[a]) / slope
    return max([low + 1, *(index for index in range(low + 1, high) if candidates[index] <= limit)])


def _report(memory: Mapping[int, Memory], size: int, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> str:
    found = memory[size]
    if math.isinf(found.peak):
        return "The compiler itself ran out of memory. Shard the model, or make it smaller."
    lines = [f"{name}: {format_bytes(x)}" for name, x in found.arguments.items() if x >= found.peak / 1000]
    lines += [f"results that reuse no argument: {format_bytes(found.results)}"]
    lines += [f"scratch (gradients and activations): {format_bytes(found.scratch)}"]
    if (each := _bytes_an_example(memory, size)) is not None:
        lines += [f"in all: {format_bytes(found.peak - each * size)} fixed, and {format_bytes(each)} for each example"]
    largest = [
        f"{x.dtype}{list(x.shape)}: {format_bytes(x.nbytes)}{', shaped like logits' * _may_be_logits(x, args[:1])}"
        + (f", made at {x.line}" if x.line else "")
        for x in found.largest[:3]
    ]
    tried = ", ".join(f"{size}: {format_bytes(memory[size].peak)}" for size in sorted(memory))
    return "\n".join(
        [
            *(f"  {line}" for line in lines),
            *(["The largest arrays in the scratch:", *(f"  {line}" for line in largest)] if largest else []),
            f"Compiled sizes {tried}.",
            "To need less:",
            *(f"- {remedy}" for remedy in _remedies(found, (args, kwargs))),
        ]
    )


def _bytes_an_example(memory: Mapping[int, Memory], size: int) -> float | None:
    """Return the slope of the peak at this size, from the nearest other size that was compiled."""
    others = [other for other in memory if other != size and math.isfinite(memory[other].peak)]
    if not others:
        return None
    other = min(others, key=lambda other: (other < size, abs(other - size)))
    return min(max((memory[other].peak - memory[size].peak) / (other - size), 0), memory[size].scratch / size)


def _candidates(batch_size: int | None, sizes: Iterable[int] | None) -> list[int]:
    if batch_size is not None and sizes is None:
        batch_size = static_count("batch_size", batch_size)
        if batch_size > _MAX_BATCH:
            raise ValueError(f"batch_size={batch_size} is above the limit of {_MAX_BATCH:,}. Pass a list of sizes=.")
        small = [size for size in range(1, math.isqrt(batch_size) + 1) if batch_size % size == 0]
        return sorted({*small, *(batch_size // size for size in small)})
    if sizes is not None and batch_size is None and (found := {static_count("sizes", size) for size in sizes}):
        return sorted(found)
    raise ValueError(
        f"batch_size={batch_size} and sizes={sizes} do not say what to choose from. Give batch_size, for its divisors, "
        "or a list of sizes, but not both."
    )


def _parse_budget(budget: float | str | None) -> int:
    if budget is None:
        device = jax.local_devices()[0]
        if not (limit := (device.memory_stats() or {}).get("bytes_limit")):
            raise ValueError(
                f"budget=None means the device's own limit, but {device.device_kind} reports none. Pass one, such as "
                'budget="8GiB".'
            )
        return limit
    return parse_bytes("budget", budget)


def _may_be_logits(x: Intermediate, params: PyTree) -> bool:
    """Recognise an array that has an axis as long as a vocabulary: the long side of a matrix far from square."""
    shapes = [matrix.shape for matrix in _arrays(params) if matrix.ndim == 2]
    if sorted(x.shape) in map(sorted, shapes):  # It is a parameter's transpose, or that of its gradient.
        return False
    return any(max(shape) > 4 * min(shape) and max(shape) in x.shape for shape in sorted(shapes, key=max)[-1:])


def _remedies(memory: Memory, arguments: PyTree) -> Iterator[str]:
    """Yield each remedy that is worth a twentieth of the peak."""
    uses, params = memory.uses, arguments[0][:1]
    largest = max((x.nbytes for x in memory.largest[:1] if "accumax.chunked" not in x.scopes), default=0)
    moments = [x for state in nodes_of(arguments, optax.ScaleByAdamState) for x in _arrays(state.nu, Quantized)]
    sums = [state.grad_sum for state in nodes_of(arguments, AccumulateState)]
    windows = states_that(arguments, lambda x: x.is_window)
    float32_sum = bytes_of(sums, jnp.float32)
    if not windows and uses("accumax.batch_grad") and not uses("accumax.narrow_sum"):
        float32_sum = sum(4 * bytes_of(x) / x.dtype.itemsize for x in _arrays(params))
    savings = {
        "Donate the parameters and the state, with jax.jit(step, donate_argnums=(0, 1))": memory.results,
        "Cut the batch into microbatches, with accumax.microbatch or accumax.batch_grad": 0
        if uses("accumax.")
        else memory.scratch,
        "Add the gradient straight into the window's sum, with accumax.make_step and accumax.accumulate": (
            min(bytes_of(params), memory.scratch) if windows and not uses("accumax.window_sum") else 0
        ),
        "Recompute the activations, with batch_grad(remat=True)": 0 if memory.recomputes else memory.scratch,
        # Such an array, its softmax and its gradient are in memory together.
        "Compute attention scores, logits and other large arrays in tiles, with max_array_bytes=": (
            min(3 * largest, memory.scratch) if not uses("accumax.max_array_bytes") else 0
        ),
        "On an accelerator, keep Adam's moments in 8 bits, with accumax.adamw(state_bits=8)": sum(
            2 * (bytes_of(x) - bytes_of(jax.eval_shape(lambda x: quantized_zeros(x, jnp.int8), x)) * _share(x))
            for x in moments
            if not isinstance(x, Quantized) and can_quantize(x)
        ),
        'Keep the sum of the gradients in bfloat16, with accumulator_dtype="bfloat16"': float32_sum / 2,
        "Drop the float32 copy of the parameters, with accumax.stochastic_rounding for master_weights": bytes_of(
            [x.master for x in nodes_of(arguments, MasterWeightsState)]
        ),
        "Keep the parameters in bfloat16, with accumax.stochastic_rounding around the optimizer": (
            bytes_of(params, jnp.float32) / 2 if moments else 0
        ),
        "Give 8-bit moments a last axis of 32 or more, by reshaping or packing the parameters": sum(
            2 * (bytes_of(x.scales) - bytes_of(x.codes) / 16) for x in moments if isinstance(x, Quantized)
        ),
    }
    for remedy, saving in savings.items():
        if saving >= memory.peak / 20:
            yield f"{remedy}: up to {format_bytes(saving)}."
    limits = [int(x) for x in re.findall(r"accumax\.max_array_bytes_(\d+)", memory.text)]
    for x in (x for x in memory.largest[:1] if limits and x.nbytes > 2 * max(limits)):
        yield (
            f"Write {x.dtype}{list(x.shape)}{f' at {x.line}' if x.line else ''} another way: it is above "
            "max_array_bytes, but none of its axes can be cut, or it is no larger than what it is made from."
        )
    yield "Shard the parameters and the state over more devices."


def _arrays(tree: PyTree, *leaf_types: type) -> list[PyTree]:
    return nodes_of(tree, jax.ShapeDtypeStruct, jax.Array, np.ndarray, *leaf_types)


def _share(x: PyTree) -> float:
    """Return the part of an array that one device has."""
    return bytes_of(x) / (x.size * x.dtype.itemsize)
