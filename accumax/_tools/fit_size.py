"""`fit_size`: the largest size that fits a memory budget, found by compiling."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

from accumax._fit.memory import Memory, as_they_will_stay, measure
from accumax._fit.report import Fit, report
from accumax._fit.settings import divisors
from accumax._util.checks import check_function, format_bytes, parse_bytes, static_count
from accumax._util.trees import Argument

_MAX_COMPILES = 6
_MAX_BATCH = 2**31  # Its divisors are found by trial.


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
    constants, results that reuse no donated argument, and scratch. Whatever else you keep on the device is not in it.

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
        jitted = build(candidates[index])
        memory[candidates[index]] = measure(jitted, *as_they_will_stay(jitted, args, kwargs))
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
    text = _report(memory, size, args, kwargs)
    if batch_size is not None and size < batch_size and (each := _bytes_an_example(memory, size)):
        room = min(size + int((budget - memory[size].peak) / each), candidates[high] - 1)
        if room >= 2 * size:
            text += f"\nThere is room for about {room}, which does not divide {batch_size}. To try it, pass sizes=."
    return Fit(size, int(memory[size].peak), budget, dict(peaks().items()), text, host_bytes=memory[size].host)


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
    found, parts = memory[size], []
    if math.isfinite(found.peak) and (each := _bytes_an_example(memory, size)) is not None:
        parts = [f"in all: {format_bytes(found.peak - each * size)} fixed, and {format_bytes(each)} for each example"]
    tried = ", ".join(f"{size}: {format_bytes(memory[size].peak)}" for size in sorted(memory))
    return report(found, args, kwargs, f"Compiled sizes {tried}.", parts)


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
        return divisors(batch_size)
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
