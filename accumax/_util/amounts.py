"""Amounts of memory, as people write them."""

import math
import re

_UNITS = {"": 1} | {
    prefix + mark: base**power for power, prefix in enumerate("kmgt", 1) for mark, base in (("", 1000), ("i", 1024))
}


def parse_bytes(name: str, amount: float | str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt]i?)?b)?\s*", str(amount).lower())
    if not match or not 1 <= (count := float(match[1]) * _UNITS[match[2] or ""]) < 2**63:
        raise ValueError(
            f"{name}={amount!r} is not an amount of memory of 1 to 2**63 bytes. Pass bytes, or a string "
            'such as "40GiB".'
        )
    return int(count)


def format_bytes(count: float) -> str:
    if math.isinf(count):
        return "more than the compiler could place"
    power = min(int(math.log2(max(count, 1)) // 10), 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def optional_bytes(name: str, amount: float | str | None) -> int | None:
    return None if amount is None else parse_bytes(name, amount)
