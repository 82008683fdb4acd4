"""The arrays that a compiled function stores between its kernels, read from XLA's text of it.

A jaxpr would also list the arrays that XLA fuses away, and would not know a device's share of each.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from accumax._base.checks import is_users_file

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([\w-]+)\(")
# These hand on arrays that others have made.
_PASSING = ("parameter", "get-tuple-element", "tuple", "bitcast", "while", "call", "conditional", "opt-barrier")


class Intermediate(NamedTuple):
    dtype: str  # As XLA writes it, such as "bf16".
    shape: tuple[int, ...]
    line: str  # Of the user's code, or "" if it is not known.
    scopes: str  # The transformations and named scopes around it.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(re.findall(r"\d+", self.dtype + " 8")[0]) // 8


def intermediates(text: str) -> list[Intermediate]:
    """Return one array of each shape, the largest first. Those that are shaped like an argument are left out."""
    lines, fused = _user_lines(text), set(re.findall(r" fusion\(.*?calls=%([\w.-]+)", text))
    arguments = {shape for _, shape in _arrays("".join(re.findall(r"^ENTRY .*? ->", text, re.MULTILINE)))}
    found: list[Intermediate] = []
    for computation in text.split("\n}\n"):
        if set(re.findall(r"^%([\w.-]+) \(", computation, re.MULTILINE)) & fused:
            continue
        for line in computation.splitlines():
            if (match := _INSTRUCTION.match(line)) and match[2] not in _PASSING:
                frame, scopes = "".join(re.findall(r"stack_frame_id=(\d+)", line)), re.findall(r'op_name="(.*?)"', line)
                results = list(_arrays(match[1]))[: 1 if match[2] == "custom-call" else None]  # The rest is workspace.
                found += [Intermediate(*x, lines.get(frame, ""), "".join(scopes)) for x in results]
    # Of arrays with the same sizes in any order, the one to name is the first that the forward pass makes.
    distinct: dict[tuple[int, ...], Intermediate] = {}
    for x in sorted(found, key=lambda x: (-x.nbytes, not x.line, "transpose(" in x.scopes)):
        if x.shape not in arguments:
            distinct.setdefault(tuple(sorted(size for size in x.shape if size > 1)), x)
    return list(distinct.values())


def _arrays(types: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    return ((dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in _ARRAY.findall(types))


def _user_lines(text: str) -> dict[str, str]:
    """Return, for each stack frame, the innermost line of it or of its callers that is in no installed package."""
    files = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("\nFunctionNames")[0], re.MULTILINE))
    places = {
        id_: (files[file], line) for id_, file, line in re.findall(r"(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text)
    }
    frames = re.findall(r"(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text)
    lines: dict[str, str] = {}
    for frame, place, parent in frames:
        file, line = places[place]
        # The first frame has no caller, so what is printed for it says how the callers' numbers are shifted.
        caller = lines.get(str(int(parent) - int(frames[0][2])), "")
        lines[frame] = f"{file}:{line}" if is_users_file(file) else caller
    return lines
