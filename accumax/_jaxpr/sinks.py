"""Adding the outputs of a program into sums, without ever storing them whole.

The program is the backward pass that `jax.vjp` made, so all differentiation is JAX's own. For most gradients XLA fuses
`sum + gradient` into the kernel that computes it. Two things defeat that: a scan stacks, or adds up, the gradients of
its trips before anything else can read them, and the gradient of a lookup is scattered into a table of zeros.

So each output gets a *sink*, which says where it is to be added, and the sink is moved up the program by identities of
addition:

    a + b                           add a, and add b
    a cast, a sharding constraint   add the operand
    the results of a call           add them inside it
    what a scan stacks              carry the sum, and add trip i into its slice i
    what a scan adds up             add where it starts, then carry the sum and add the term of each trip
    rows scattered into x           add x, and scatter the rows into the sum

Where none applies, the value is added as it is. A form that is not understood therefore costs memory, and never a wrong
number. Every equation still runs, and JAX drops those whose results nobody reads any longer.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from accumax._jaxpr.calls import Call, Scan, Trip, refs_of
from accumax._jaxpr.interpreter import Atom, Program, bind, run, type_of
from accumax._jaxpr.scatters import scattered_rows, scatters_rows
from accumax._sparse.gradients import Gradient
from accumax._util.trees import PyTree

Key = TypeVar("Key", bound=Hashable)
Index: TypeAlias = tuple[Array, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Sink:
    """Where a value is added: to `sums[key][index]`."""

    key: PyTree
    index: Index = ()


Sinks: TypeAlias = Mapping[int, Sequence[Sink]]
"""For some outputs or inputs of a program, by their position, all the places where each is added."""


def add_outputs(
    program: Program,
    args: Sequence[Array],
    keys: Mapping[int, Key],
    sums: Mapping[Key, Array],
    add: Callable[[Key, Array, Gradient, Index], Array],
) -> tuple[list[Array], dict[Key, Array]]:
    """Run a program, and add the output at each position in `keys` to the sum of that key.

    `add(key, part, term, index)` returns `part`, which is the sum at `index`, with a term added. It must be linear in
    the term, up to rounding.

    Returns:
        The outputs and the new sums.
    """
    return _Adder(add, sums).run(program, args, {i: [Sink(key)] for i, key in keys.items()})


class _Adder(Generic[Key]):
    """The rule that adds, and the sums so far."""

    def __init__(self, add: Callable[[Key, Array, Gradient, Index], Array], sums: Mapping[Key, Array]) -> None:
        self._add, self._sums = add, dict(sums)
        self._sinks: dict[Var, list[Sink]] = collections.defaultdict(list)

    def run(
        self, program: Program, args: Sequence[Array], sinks: Sinks, already_added: Sinks | None = None
    ) -> tuple[list[Array], dict[Key, Array]]:
        """`already_added` says which inputs of the program the sums hold, as they hold the carry of a scan."""
        held = {program.inputs[i]: places for i, places in (already_added or {}).items()}
        self._forms = _Forms(program, list(held))
        for position, places in sinks.items():
            self._sink(program.outputs[position], places)
        for eqn in reversed(program.eqns):
            for var in eqn.outvars:
                for term in self._forms.terms.get(var, ()):
                    self._sink(term, self._sinks[var])
        for var, places in held.items():
            for sink in places:
                self._sinks[var].remove(sink)
        for var, value in [*program.constants.items(), *zip(program.inputs, args, strict=True)]:
            self._add_to(self._sinks[var], value)
        return run(program, args, self._rule), self._sums

    def _sink(self, atom: Atom, sinks: Sequence[Sink]) -> None:
        if self._forms.is_zero(atom):
            return
        if isinstance(atom, Literal):
            self._add_to(sinks, atom.val)
        else:
            self._sinks[atom].extend(sinks)

    def _rule(self, eqn: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
        sinks = {i: self._sinks[var] for i, var in enumerate(eqn.outvars) if self._sinks[var]}
        inside = {i: places for i, places in sinks.items() if eqn.outvars[i] in self._forms.added_inside}
        if inside and (call := Call.of(eqn)):
            results = self._through_call(call, operands, inside)
        elif inside and (scan := Scan.of(eqn)):
            results = self._through_scan(scan, operands, inside)
        else:
            results = bind(eqn, operands)
            if inside:
                self._add_to(inside[0], scattered_rows(eqn, *operands[1:]))
        for i, places in sinks.items():
            if eqn.outvars[i] not in self._forms.terms:
                self._add_to(places, results[i])
        return results

    def _through_call(self, call: Call, operands: Sequence[Array], sinks: Sinks) -> Sequence[Array]:
        results, self._sums = call.run(lambda x: _Adder(self._add, self._sums).run(call.body, x, sinks), operands)
        return results

    def _through_scan(self, scan: Scan, operands: Sequence[Array], sinks: Sinks) -> Sequence[Array]:
        def body(trip: Trip) -> Trip:
            sliced = {
                i: places if i < len(scan.carried) else [Sink(x.key, (*x.index, trip.each)) for x in places]
                for i, places in sinks.items()
            }
            carried = {scan.carried[i]: places for i, places in sinks.items() if i < len(scan.carried)}
            return Trip(*_Adder(self._add, trip.carry).run(scan.body, trip.values, sliced, carried))

        sums = {x.key: self._sums[x.key] for places in sinks.values() for x in places}
        last = scan.run(body, Trip(operands, sums, jnp.arange(scan.options["length"], dtype=jnp.int32)))
        self._sums |= last.carry
        return last.values

    def _add_to(self, sinks: Sequence[Sink], term: Gradient) -> None:
        for sink in sinks:
            self._sums[sink.key] = self._added(self._sums[sink.key], sink.index, sink, term)

    def _added(self, total: Array, index: Index, sink: Sink, term: Gradient) -> Array:
        if not index:
            return self._add(sink.key, total, term, sink.index)
        part = lax.dynamic_index_in_dim(total, index[0], keepdims=False, allow_negative_indices=False)
        part = self._added(part, index[1:], sink, term)
        return lax.dynamic_update_index_in_dim(total, part, index[0], 0, allow_negative_indices=False)


class _Forms:
    """Which variables of a program a sink is moved past. That is worth it only on the way to a scan or a scatter."""

    def __init__(self, program: Program, held: Sequence[Var] = ()) -> None:
        self.terms: dict[Var, Sequence[Atom]] = {}  # For each such variable, the operands to add in its place.
        self.added_inside: set[Var] = set()  # Those of them whose own equation adds something more.
        self._held, self._zeros = set(held), set[Var]()
        for eqn in program.eqns:
            if eqn.primitive.name in _KEEP_ZEROS and self.is_zero(eqn.invars[0]):
                self._zeros.add(eqn.outvars[0])
            elif _is_sum_of_operands(eqn):
                self._split(eqn.outvars[0], eqn.invars)
            elif scatters_rows(eqn):
                self._enter(eqn.outvars[0], eqn.invars[:1])
            elif (call := Call.of(eqn)) and not call.places_arrays and not refs_of(eqn):
                self._study_call(eqn, call.body)
            elif (scan := Scan.of(eqn)) and scan.options["length"] and not refs_of(eqn):
                self._study_scan(eqn, scan)

    def is_zero(self, atom: Atom) -> bool:
        return not jnp.shape(atom.val) and atom.val == 0 if isinstance(atom, Literal) else atom in self._zeros

    def leads_on(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and (atom in self.terms or atom in self._held)

    def _split(self, var: Var, terms: Sequence[Atom]) -> None:
        if any(map(self.leads_on, terms)):
            self.terms[var] = terms

    def _enter(self, var: Var, terms: Sequence[Atom] = ()) -> None:
        self.terms[var] = terms
        self.added_inside.add(var)

    def _study_call(self, eqn: JaxprEqn, body: Program) -> None:
        inside, operands = _Forms(body), dict(zip(body.inputs, eqn.invars, strict=True))
        for var, output, terms in zip(eqn.outvars, body.outputs, _summands(body), strict=True):
            if inside.leads_on(output):
                self._enter(var)
            elif all(isinstance(x, Var) and x in operands for x in terms):  # It only casts, or hands on.
                self._split(var, [operands[x] for x in terms if isinstance(x, Var)])

    def _study_scan(self, eqn: JaxprEqn, scan: Scan) -> None:
        for var, start, terms in zip(eqn.outvars, scan.carried, _summands(scan.body), strict=False):
            if any(x is scan.body.inputs[start] for x in terms):
                self._enter(var, [eqn.invars[start]])
        for var in eqn.outvars[len(scan.carried) :]:
            self._enter(var)


_KEEP_ZEROS = ("broadcast_in_dim", "convert_element_type", "pvary", "reshard")


def _is_sum_of_operands(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return eqn.primitive.name in ("add_any", "copy", "sharding_constraint")
    old, new = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    # A cast to 8 bits, or from a complex number, is more than rounding.
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1 for x in (old, new))
    return are_floats and old.sharding == new.sharding


def _summands(program: Program) -> list[list[Atom]]:
    """Return, for each output, the values that it is the sum of."""
    sums: dict[Var, list[Atom]] = {}

    def expand(atom: Atom) -> list[Atom]:
        return sums.get(atom, [atom]) if isinstance(atom, Var) else [atom]

    for eqn in filter(_is_sum_of_operands, program.eqns):
        sums[eqn.outvars[0]] = [term for x in eqn.invars for term in expand(x)]
    return [expand(x) for x in program.outputs]
