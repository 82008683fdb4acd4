"""Adding the outputs of a program into sums, without ever storing them whole.

The program is a backward pass that JAX made. For most gradients XLA fuses `sum + gradient` into the kernel that
computes it. Two things defeat that: a scan stacks, or adds up, the gradients of its trips before anything else can read
them, and the gradient of a lookup is scattered into a table of zeros.

So each output gets a *sink*, which says where it is to be added, and the sink is moved up the program by identities of
addition:

    a + b                           add a, and add b
    a cast, a sharding constraint   add the operand
    the results of a call           add them inside it
    what a scan stacks              carry the sum, and add trip i into its slice i
    what a scan adds up             add where it starts, then carry the sum and add the term of each trip
    rows scattered into x           add x, and scatter the rows into the sum

A sink moves only past a value that has one reader. In `c + f(c)`, the program rounds `c` once for both readers. Were
`c` added by its terms, `f(c)` would cancel the rounded `c` and not those, and the rounding would be left as the result.

Where no identity applies, the value is added as it is, so a form that is not understood costs only memory. Every
equation still runs, and JAX drops those whose results nobody reads any longer.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from accumax._jaxpr.calls import Call, Scan, Trip, refs_of
from accumax._jaxpr.interpreter import Atom, Program, bind, run, shape_of, type_of
from accumax._jaxpr.primitives import traits_of
from accumax._jaxpr.scatters import scattered_rows, scatters_rows
from accumax._util.dtypes import casts_only_round, is_narrow
from accumax._util.rounding import seed_of
from accumax._util.sharding import device_count
from accumax._util.sums import MAX_TERMS, Sum, Term, zeros_for_sum

MAX_TRIPS, MIN_BYTES = 256, 2**20
"""Each trip of a scan rounds the sum that it adds into, and thousands of like terms all round the same way. So a scan
adds up its trips in a float32 array of its own, unless they are few and that array would be large."""


@dataclasses.dataclass(frozen=True, eq=False)
class Sink:
    """Where a value is added: to the sum of a key, at an index."""

    key: int
    index: tuple[Array, ...] = ()
    trip: tuple[Array, ...] = ()  # Of each scan that it is inside.
    terms: int = 1  # How many those scans add to one element.
    repeats: int = 1


def add_outputs(program: Program, args: Sequence[Array], sums: Mapping[int, Sum], repeats: int = 1) -> list[Array]:
    """Return the outputs of a program. One that has a sum at its position is added to it, and that total returned.

    `repeats` says how often the program will be run into the same sums.
    """
    outputs, totals = _Adder(_Forms(program), sums).run(args, {i: Sink(i, repeats=repeats) for i in sums})
    return [totals.get(i, x) for i, x in enumerate(outputs)]


def summed_carries(scan: Scan) -> list[int]:
    """Return which results of a scan are only sums: each trip adds a term to them, and reads them in no other way."""
    return _Forms(scan.body, [scan.body.inputs[i] for i in scan.carried]).summed(scan)


class _Forms:
    """Which variables of a program a sink is moved past. That is worth it only on the way to a scan or a scatter."""

    def __init__(self, program: Program, leading_on: Collection[Var] = ()) -> None:
        self.program = program
        self.terms: dict[Var, Sequence[Atom]] = {}  # For each such variable, the operands to add in its place.
        self.added_inside: set[Var] = set()  # Those of them whose own equation adds something more.
        self.bodies: dict[Var, _Forms] = {}  # Of the calls and scans, by their first result.
        read = [*(x for eqn in program.eqns for x in eqn.invars), *program.outputs]
        self._readers = collections.Counter(x for x in read if isinstance(x, Var))
        # Inputs that a sink can leave the program by: the carry of a scan, and operands of a call that lead on.
        self.added_outside = {x for x in leading_on if self._readers[x] == 1}
        self._zeros: set[Var] = set()
        self._scattered: set[Var] = set()
        for eqn in program.eqns:
            if traits_of(eqn).role == "view" and self.is_zero(eqn.invars[0]):
                self._zeros.add(eqn.outvars[0])
            elif _is_sum_of_operands(eqn):
                if any(map(self._leads_on, eqn.invars)) and not self._is_reduced_together(eqn):
                    self._move_past(eqn.outvars[0], eqn.invars)
            elif scatters_rows(eqn):
                self._move_past(eqn.outvars[0], eqn.invars[:1], inside=True)
                self._scattered.add(eqn.outvars[0])
            elif refs_of(eqn) or not eqn.outvars:
                continue
            elif (call := Call.of(eqn)) and not (call.places_arrays or call.split):
                self._study_call(eqn, call.body)
            elif (scan := Scan.of(eqn)) and scan.options["length"]:
                self._study_scan(eqn, scan)

    def is_zero(self, atom: Atom) -> bool:
        return not jnp.shape(atom.val) and atom.val == 0 if isinstance(atom, Literal) else atom in self._zeros

    def summands(self, atom: Atom) -> list[Atom]:
        """Return the values at which the sink of a value comes to rest, and those that it passes on its way."""
        found = [atom]
        for x in found:
            found.extend(self.terms.get(x, ()) if isinstance(x, Var) else ())
        return found

    def summed(self, scan: Scan) -> list[int]:
        """Return which carried values of the scan, whose body this is, come out as they went in plus a term."""
        pairs = enumerate(zip([scan.body.inputs[i] for i in scan.carried], scan.body.outputs, strict=False))
        return [n for n, (start, end) in pairs if self._leads_on(start) and any(x is start for x in self.summands(end))]

    def _leads_on(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and (atom in self.terms or atom in self.added_outside)

    def _is_reduced_together(self, eqn: JaxprEqn) -> bool:
        """Recognise the two gradients of a tied table on a mesh. Added apart, each would take a collective."""
        is_looked_up = [isinstance(x, Var) and x in self._scattered for x in eqn.invars]
        is_tied = any(is_looked_up) and not any(
            self._leads_on(x) for x, found in zip(eqn.invars, is_looked_up, strict=True) if not found
        )
        mesh = type_of(eqn.outvars[0]).sharding.mesh
        return is_tied and not all(is_looked_up) and device_count(mesh, mesh.auto_axes) > 1

    def _move_past(self, var: Var, terms: Sequence[Atom] = (), *, inside: bool = False) -> None:
        if self._readers[var] == 1:
            self.terms[var] = terms
            if inside:
                self.added_inside.add(var)

    def _study_call(self, eqn: JaxprEqn, body: Program) -> None:
        leading = {var: x for var, x in zip(body.inputs, eqn.invars, strict=True) if self._leads_on(x)}
        inside = self.bodies[eqn.outvars[0]] = _Forms(body, leading)
        for var, output in zip(eqn.outvars, body.outputs, strict=True):
            if inside._leads_on(output):
                handed_on = [x for x in inside.summands(output) if isinstance(x, Var) and x in inside.added_outside]
                self._move_past(var, [leading[x] for x in handed_on], inside=True)

    def _study_scan(self, eqn: JaxprEqn, scan: Scan) -> None:
        inside = self.bodies[eqn.outvars[0]] = _Forms(scan.body, [scan.body.inputs[i] for i in scan.carried])
        for n in inside.summed(scan):
            self._move_past(eqn.outvars[n], [eqn.invars[scan.carried[n]]], inside=True)
        for var in eqn.outvars[len(scan.carried) :]:
            self._move_past(var, inside=True)


def _is_sum_of_operands(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("add", "add_any", "convert_element_type", "copy", "sharding_constraint"):
        return False
    types = [type_of(x) for x in (*eqn.invars, *eqn.outvars)]
    are_alike = all((x.shape, x.sharding) == (types[0].shape, types[0].sharding) for x in types)
    return are_alike and (casts_only_round(x.dtype for x in types) or eqn.primitive.name != "convert_element_type")


class _Adder:
    """The rule that adds, and the sums so far."""

    def __init__(self, forms: _Forms, sums: Mapping[int, Sum]) -> None:
        self._forms, self._sums = forms, dict(sums)
        self._sinks: dict[Var, list[Sink]] = collections.defaultdict(list)

    def run(
        self, args: Sequence[Array], sinks: Mapping[int, Sink], added_outside: Collection[Var] = ()
    ) -> tuple[list[Array], dict[int, Array]]:
        """`sinks` go by the outputs' positions. A sink that reaches an input of `added_outside` adds nothing."""
        program = self._forms.program
        for position, sink in sinks.items():
            for atom in self._forms.summands(program.outputs[position]):
                if self._forms.is_zero(atom):
                    continue
                if isinstance(atom, Literal):
                    self._add(sink, atom.val)
                else:
                    self._sinks[atom].append(sink)
        for var, value in [*program.constants.items(), *zip(program.inputs, args, strict=True)]:
            for sink in () if var in added_outside else self._sinks[var]:
                self._add(sink, value)
        return run(program, args, self._rule), {key: x.total for key, x in self._sums.items()}

    def _rule(self, eqn: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
        inside = {
            i: sink for i, x in enumerate(eqn.outvars) if x in self._forms.added_inside for sink in self._sinks[x]
        }
        if inside and (call := Call.of(eqn)):
            adder = _Adder(forms := self._forms.bodies[eqn.outvars[0]], self._sums)
            results, totals = call.run(lambda x: adder.run(x, inside, forms.added_outside), operands)
            self._sums |= self._with_totals(totals)
        elif inside and (scan := Scan.of(eqn)):
            results = self._through_scan(eqn, scan, operands, inside)
        else:
            results = bind(eqn, operands)
            if inside:
                self._add(inside[0], scattered_rows(eqn, *operands[1:]))
        for var, result in zip(eqn.outvars, results, strict=True):
            for sink in () if var in self._forms.terms else self._sinks[var]:
                self._add(sink, result)
        return results

    def _through_scan(
        self, eqn: JaxprEqn, scan: Scan, operands: Sequence[Array], sinks: Mapping[int, Sink]
    ) -> Sequence[Array]:
        length, summed = scan.options["length"], [i for i in sinks if i < len(scan.carried)]
        apart: dict[int, Sink] = {}
        for i in summed:
            shape = shape_of(eqn.outvars[i])
            terms = sinks[i].terms * length
            if terms > MAX_TRIPS or terms * sinks[i].repeats > MAX_TERMS or 4 * shape.size < MIN_BYTES:
                apart[i] = Sink(min(0, *self._sums) - 1)
                self._sums[apart[i].key] = Sum(zeros_for_sum(shape))
        entering = dict(sinks) | apart

        def inside(i: int, sink: Sink, trip: Array) -> Sink:
            if i in summed:
                return Sink(sink.key, sink.index, (*sink.trip, trip), sink.terms * length, sink.repeats)
            return Sink(sink.key, (*sink.index, trip), (*sink.trip, trip), sink.terms, sink.repeats)

        def body(trip: Trip) -> Trip:
            adder = _Adder(self._forms.bodies[eqn.outvars[0]], self._with_totals(trip.carry))
            sinks = {i: inside(i, sink, trip.each) for i, sink in entering.items()}
            return Trip(*adder.run(trip.values, sinks, [scan.body.inputs[scan.carried[i]] for i in summed]))

        totals = {sink.key: self._sums[sink.key].total for sink in entering.values()}
        last = scan.run(body, Trip(operands, totals, jnp.arange(length, dtype=jnp.int32)))
        self._sums |= self._with_totals(last.carry)
        for i, own in apart.items():
            self._add(sinks[i], self._sums.pop(own.key).total)
        return last.values

    def _with_totals(self, totals: Mapping[int, Array]) -> dict[int, Sum]:
        return {key: self._sums[key]._replace(total=total) for key, total in totals.items()}

    def _add(self, sink: Sink, term: Term) -> None:
        old = self._sums[sink.key]

        def added(total: Array, index: Sequence[Array]) -> Array:
            if not index:
                seed = seed_of(old.seed, *sink.trip) if is_narrow(total) else 0
                return old._replace(total=total, seed=seed).plus(term)
            part = lax.dynamic_index_in_dim(total, index[0], keepdims=False, allow_negative_indices=False)
            part = added(part, index[1:])
            return lax.dynamic_update_index_in_dim(total, part, index[0], 0, allow_negative_indices=False)

        self._sums[sink.key] = old._replace(total=added(old.total, sink.index))
