"""Following facts through a program without running it: what each result depends on, and what it passes through."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from accumax._jaxpr.calls import Scan, bodies, called_body, name_of, refs_of, within
from accumax._jaxpr.interpreter import Atom, Program

Facts: TypeAlias = frozenset[Hashable]
NOTHING: Facts = frozenset()

Transfer: TypeAlias = Callable[[JaxprEqn, Facts], Facts]
"""From an equation, and the facts of all its operands together, to the facts of its results."""


class Flow:
    """The facts of every variable of a program, given those of its inputs.

    Calls, scans and branches are followed exactly. Of any other equation that holds a program, each result is taken to
    depend on every operand, by way of every equation inside.
    """

    def __init__(self, program: Program, inputs: Sequence[Facts], transfer: Transfer = lambda _, facts: facts) -> None:
        self._transfer = transfer
        self._anywhere: dict[Var, Facts] = collections.defaultdict(frozenset)
        self.outputs = self._follow(program, inputs)

    def of(self, atom: Atom) -> Facts:
        """Return the facts of a variable at any depth, from all calls of the program that it is in."""
        return NOTHING if isinstance(atom, Literal) else self._anywhere[atom]

    def _follow(self, program: Program, inputs: Sequence[Facts]) -> list[Facts]:
        known = dict(zip(program.inputs, inputs, strict=True))

        def read(atom: Atom) -> Facts:
            return NOTHING if isinstance(atom, Literal) else known.get(atom, NOTHING)

        for eqn in program.eqns:
            operands = [read(x) for x in eqn.invars]
            if refs := refs_of(eqn):
                known |= dict.fromkeys([*refs, *eqn.outvars], self._at_worst(eqn, operands))
            else:
                known.update(zip(eqn.outvars, self._results(eqn, operands), strict=True))
        for var, facts in known.items():
            self._anywhere[var] |= facts
        return [read(x) for x in program.outputs]

    def _results(self, eqn: JaxprEqn, operands: list[Facts]) -> list[Facts]:
        if body := bodies(eqn)[0] if name_of(eqn) == "shard_map" else called_body(eqn):
            return self._follow(body, operands)
        if name_of(eqn) == "cond":
            branches = [self._follow(body, operands[1:]) for body in bodies(eqn)]
            return [operands[0].union(*facts) for facts in zip(*branches, strict=True)]
        if scan := Scan.of(eqn):
            return self._through_scan(scan, operands)
        return [self._at_worst(eqn, operands)] * len(eqn.outvars)

    def _through_scan(self, scan: Scan, operands: list[Facts]) -> list[Facts]:
        while True:
            results = self._follow(scan.body, operands)
            carry = [operands[i] | facts for i, facts in zip(scan.carried, results, strict=False)]
            if carry == [operands[i] for i in scan.carried]:
                return carry + results[len(carry) :]
            operands[scan.carried.start : scan.carried.stop] = carry

    def _at_worst(self, eqn: JaxprEqn, operands: Sequence[Facts]) -> Facts:
        given = NOTHING.union(*operands)
        return NOTHING.union(*(self._transfer(inner, given) for inner in within(eqn)))


def facts_of_leaves(tree: object, *facts: Hashable) -> list[Facts]:
    """Return the same facts for each leaf of an argument."""
    return [frozenset(facts)] * len(jax.tree.leaves(tree))
