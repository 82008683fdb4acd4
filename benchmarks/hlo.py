"""Counting what is in a compiled program."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(,.*)?$")


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    elements: int
    operand_elements: int
    attributes: str


class Program:
    def __init__(self, compiled: Any) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        sizes: dict[str, int] = {}
        current: list[Instruction] = []
        for line in compiled.as_text().splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = self.computations["ENTRY" if header[1] else header[2]] = []
            elif match := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = match.groups("")
                shapes = re.findall(r"\[([\d,]*)\]", result)
                sizes[name] = sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)
                read = sum(sizes.get(operand, 0) for operand in set(re.findall(r"%([\w.-]+)", operands)))
                current.append(Instruction(opcode, sizes[name], read, attributes))

    def everywhere(self, *opcodes: str) -> list[Instruction]:
        return [x for computation in self.computations.values() for x in computation if x.opcode in opcodes]

    def on_every_call(self, *opcodes: str) -> list[Instruction]:
        """Leave out the bodies of loops and branches."""
        return [x for x in self.computations["ENTRY"] if x.opcode in opcodes]

    def executed(self, opcode: str, gates_open: bool, computation: str = "ENTRY") -> Iterator[Instruction]:
        """Yield an instruction once for each time that one call runs it. A loop of no known length is a gate."""
        for x in self.computations[computation]:
            if x.opcode == opcode:
                yield x
            elif x.opcode == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', x.attributes)
                body = re.findall(r"body=%([\w.-]+)", x.attributes)[0]
                for _ in range(int(known[1]) if known else gates_open):
                    yield from self.executed(opcode, gates_open, body)
