"""The default budget: the memory that the devices of a call can still give it."""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path

import jax

from accumax._util.trees import PyTree


def available_bytes(devices: Collection[PyTree], held: float) -> int:
    """Return the budget for one device. It includes the `held` bytes, which the call's arguments take there already.

    Several processes must reach the same plan, so theirs does not depend on what is in use at the moment.
    """
    local = [x for x in devices if x.process_index == jax.process_index()]
    limit, free = _of_the_machine(len(local)) if local[0].platform == "cpu" else _of_accelerators(local)
    return int(limit if jax.process_count() > 1 else min(limit, free + held))


def _of_accelerators(devices: Collection[PyTree]) -> tuple[float, float]:
    reports = [x.memory_stats() or {} for x in devices]
    if not all("bytes_limit" in x for x in reports):
        raise ValueError('memory=None means what the device can give, but it reports no limit. Pass memory="8GiB".')
    return min(x["bytes_limit"] for x in reports), min(x["bytes_limit"] - x["bytes_in_use"] for x in reports)


def _of_the_machine(devices: int) -> tuple[float, float]:
    """Return each CPU device's share of the memory, and of the part of it that is free or only caches files."""
    if not hasattr(os, "sysconf"):
        raise ValueError('memory=None means what the machine can give, which is unknown here. Pass memory="8GiB".')
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    of_container = _number_in("/sys/fs/cgroup/memory.max", r"(\d+)")
    free = 1024 * _number_in("/proc/meminfo", r"MemAvailable: *(\d+)")
    if math.isfinite(of_container):
        free = min(free, of_container - _number_in("/sys/fs/cgroup/memory.stat", r"anon (\d+)"))
    return min(total, of_container) / devices, free / devices


def _number_in(path: str, pattern: str) -> float:
    """Read a limit from one of Linux's files. Another system has none."""
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return int(match[1]) if match else math.inf
