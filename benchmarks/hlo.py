"""Counting what is in a compiled program."""

import dataclasses
import math
import re
from collections.abc import Iterator

from jax.stages import Compiled

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(,.*)?$")
COLLECTIVES = "all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute"


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    elements: int
    operand_elements: int
    attributes: str
    first_operand: tuple[int, ...]  # Its shape.
    operands: int


class Program:
    def __init__(self, compiled: Compiled) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        shapes: dict[str, list[tuple[int, ...]]] = {}
        current: list[Instruction] = []
        for line in compiled.as_text().splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = self.computations["ENTRY" if header[1] else header[2]] = []
            elif match := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = match.groups("")
                shapes[name] = [tuple(map(int, re.findall(r"\d+", x))) for x in re.findall(r"\[([\d,]*)\]", result)]
                read = [
                    x for operand in dict.fromkeys(re.findall(r"%([\w.-]+)", operands)) for x in shapes.get(operand, [])
                ]
                sizes = (sum(map(math.prod, x)) for x in (shapes[name], read))
                first, count = read[0] if read else (), operands.count("%")
                current.append(Instruction(opcode.removesuffix("-start"), *sizes, attributes, first, count))

    def everywhere(self, *opcodes: str) -> list[Instruction]:
        return [x for computation in self.computations.values() for x in computation if x.opcode in opcodes]

    def on_every_call(self, *opcodes: str) -> list[Instruction]:
        """Leave out the bodies of loops and branches."""
        return [x for x in self.computations["ENTRY"] if x.opcode in opcodes]

    def executed(
        self, opcode: str, gates_open: bool, computation: str = "ENTRY", in_loop: bool = False
    ) -> Iterator[Instruction]:
        """Yield an instruction once for each time that one call runs it.

        A loop of no known length is a gate. One inside a counted loop is taken.
        """
        for x in self.computations[computation]:
            if x.opcode == opcode:
                yield x
            elif x.opcode == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', x.attributes)
                body = re.findall(r"body=%([\w.-]+)", x.attributes)[0]
                for _ in range(int(known[1]) if known else gates_open or in_loop):
                    yield from self.executed(opcode, gates_open, body, in_loop or bool(known))
            elif called := re.search(r"(?:calls|to_apply)=%([\w.-]+)", x.attributes):
                yield from self.executed(opcode, gates_open, called[1], in_loop)

    def launches(self) -> int:
        """Return the kernels that one call runs."""
        return sum(len(list(self.executed(opcode, True))) for opcode in ("fusion", "custom-call", "sort", "copy"))

    def operations(self) -> int:
        """Return the multiplications and additions of one device's matrix products, on a CPU."""

        def of_dot(x: Instruction) -> int:
            contracted = re.findall(r"\d+", re.findall(r"lhs_contracting_dims=\{(.*?)\}", x.attributes)[0])
            return 2 * x.elements * math.prod(x.first_operand[int(axis)] for axis in contracted)

        return sum(map(of_dot, self.executed("dot", True)))
