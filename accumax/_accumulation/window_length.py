"""How many batches make a window."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._base.checks import check_count, is_traced, known, static_count

EveryK = ArrayLike | Callable[[Array], ArrayLike]


def check_every_k(name: str, every_k: EveryK) -> None:
    """Refuse a bad length; of a schedule, the first. Later ones are traced, and no error can depend on them."""
    with jax.ensure_compile_time_eval():
        check_count(name, every_k(jnp.zeros((), jnp.int32)) if callable(every_k) else every_k)


def window_is_full(name: str, every_k: EveryK, batches: Array, updates: Array) -> Array:
    """Return whether `batches` reaches or passes the length of the window that follows `updates` updates."""
    k = every_k(updates) if callable(every_k) else every_k
    check_count(name, k)
    # As a float, a k that is meant to be endless cannot wrap round: the conversion back saturates.
    length = jnp.asarray(k if is_traced(k) else known(k))
    if length.dtype != batches.dtype:
        length = jnp.ceil(jnp.real(length).astype(float))
    return batches >= length.astype(batches.dtype)


def fixed_length(every_k: EveryK | None) -> float | None:
    """Return the length of every window, or None if it is scheduled, traced or left to a flush."""
    return None if every_k is None or callable(every_k) else known(every_k)


def accumulation_steps(simulated_batch_size: int, batch_size: int, num_replicas: int = 1) -> int:
    """Return how many batches make up one simulated batch.

    Args:
        simulated_batch_size: Examples in one update, over all replicas.
        batch_size: Examples that one replica sees in one call.
        num_replicas: Devices that each see a batch of their own.

    Returns:
        The `every_k` to give `accumulate`.

    Raises:
        ValueError: If the sizes do not divide.

    Examples:
        >>> accumulation_steps(1024, batch_size=32, num_replicas=4)
        8
    """
    per_call = static_count("batch_size", batch_size) * static_count("num_replicas", num_replicas)
    steps, left = divmod(static_count("simulated_batch_size", simulated_batch_size), per_call)
    if left:
        nearest = " or ".join(str(k * per_call) for k in (steps, steps + 1) if k)
        raise ValueError(
            f"simulated_batch_size={simulated_batch_size} is not a multiple of batch_size={batch_size} x "
            f"num_replicas={num_replicas}. Use {nearest}."
        )
    return steps
