"""Equations that hold programs of their own: how to find those, and how to run a call or a scan with another body."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var
from jax.ref import AbstractRef

from accumax._jaxpr.interpreter import Program, Rule, bind, run, type_of
from accumax._util.checks import is_users_file
from accumax._util.trees import PyTree
from accumax._util.xla import behind_barrier

Result = TypeVar("Result")

_CALLS = ("jit", "remat2", "RematTraced", "call", "closed_call", "composite", "eval_jaxpr")
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "CustomJVPTraced", "CustomVJPTraced")
_CALLS += (*CUSTOM_DERIVATIVES, "custom_vmap_call", "linear_call", "remat_opt")


Rebind: TypeAlias = Callable[[Callable[[Sequence[PyTree]], PyTree], Sequence[PyTree]], PyTree]
"""From a function and its operands to its results, by way of a call with some settings."""


class CallPrimitive(Primitive):
    """A kind of call that JAX does not define. It runs its one program on its operands."""

    multiple_results = True

    def rebinder(self, eqn: JaxprEqn) -> Rebind | None:
        """Return what makes a call like this one of any function, or None if this one does more than call."""
        raise NotImplementedError

    def as_plain_call(self, eqn: JaxprEqn) -> Program:
        """Return a program that does what an equation with no rebinder does, by a call that has one."""
        raise NotImplementedError


def name_of(eqn: JaxprEqn) -> str:
    """Return the name of the primitive. Under flags such as `jax_remat3`, an object's class stands for it."""
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def _settings(eqn: JaxprEqn) -> Mapping[str, PyTree]:
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def bodies(eqn: JaxprEqn) -> list[Program]:
    """Return the programs that an equation holds."""
    found = [x for setting in _settings(eqn).values() for x in (setting if type(setting) is tuple else [setting])]
    found = [x.jaxpr if isinstance(x, jax.stages.Traced) else x for x in found]
    return [Program.of(x) for x in found if isinstance(x, Jaxpr | ClosedJaxpr)]


def called_body(eqn: JaxprEqn) -> Program | None:
    """Return the program that a call of any kind runs on its operands. That leaves out a custom derivative."""
    found = bodies(eqn) if name_of(eqn) in _CALLS or isinstance(eqn.primitive, CallPrimitive) else []
    return found[0] if found and len(found[0].inputs) == len(eqn.invars) else None


def is_opaque(eqn: JaxprEqn) -> bool:
    """Recognise a primitive that will turn into other equations later, but does not show which."""
    return "_prim" in eqn.params and not bodies(eqn)


def refs_of(eqn: JaxprEqn) -> list[Var]:
    """Return the operands that an equation may write to."""
    return [x for x in eqn.invars if isinstance(x, Var) and isinstance(x.aval, AbstractRef)]


def has_effect(eqn: JaxprEqn) -> bool:
    """Recognise what must run just once: a callback, a write, or `rng_uniform`, which would draw other numbers."""
    is_more_than_collective = any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
    return is_more_than_collective or any(name_of(x) == "rng_uniform" for x in within(eqn))


def is_librarys(eqn: JaxprEqn) -> bool:
    """Recognise the call of a function such as `jnp.take`. JAX keeps its jaxpr, with the line that first called it."""
    return eqn.primitive.name == "jit" and not is_users_file(bodies(eqn)[0].source_file)


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield an equation, and those inside its loops, branches and calls."""
    yield eqn
    for body in bodies(eqn):
        yield from equations(body)


def equations(program: Program) -> Iterator[JaxprEqn]:
    """Yield every equation of a program, at any depth."""
    return (inner for eqn in program.eqns for inner in within(eqn))


class Call(NamedTuple):
    """A `jax.jit`, a `jax.checkpoint` or a `CallPrimitive`, whose operands and results are those of its body."""

    body: Program
    settings: Mapping[str, PyTree]
    rebind: Rebind | None = None

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Call | None":
        if isinstance(eqn.primitive, CallPrimitive):
            rebind = eqn.primitive.rebinder(eqn)
            return cls(bodies(eqn)[0], {}, rebind) if rebind else None
        return cls(bodies(eqn)[0], _settings(eqn)) if name_of(eqn) in ("jit", "remat2", "RematTraced") else None

    @property
    def is_checkpoint(self) -> bool:
        return "policy" in self.settings

    def held(self, count: int) -> Sequence[bool]:
        """Return which operands are behind a barrier. In a backward pass, that is all that is left of a checkpoint."""
        flags = self.settings.get("prevent_cse", True) if self.settings.get("differentiated") else False
        return flags if isinstance(flags, tuple) else [flags] * count

    @property
    def places_arrays(self) -> bool:
        """Whether it is a `jit` with `in_shardings` or `out_shardings`, which `run` would leave out."""
        shardings = (*self.settings.get("in_shardings", ()), *self.settings.get("out_shardings", ()))
        return any(isinstance(x, jax.sharding.Sharding) for x in shardings)

    @property
    def is_plain(self) -> bool:
        """Whether nothing is lost if it is inlined."""
        return not (self.is_checkpoint or self.rebind or self.places_arrays)

    def run(self, body: Callable[[Sequence[PyTree]], Result], operands: Sequence[PyTree]) -> Result:
        """Call `body` in place of its own. A `jit` is inlined, and the others stay what they are."""
        if self.rebind:
            return self.rebind(body, operands)
        if not self.is_checkpoint:
            return body(operands)
        if not self.settings.get("differentiated"):
            prevent_cse = any(jax.tree.leaves(self.settings.get("prevent_cse", True)))
            return jax.checkpoint(body, prevent_cse=prevent_cse, policy=self.settings["policy"])(operands)
        flags = self.held(len(operands))
        held = behind_barrier({i: x for i, x in enumerate(operands) if flags[i]})
        return body([held.get(i, x) for i, x in enumerate(operands)])


class Trip(NamedTuple):
    """One trip of a scan, on its way into the body or out of it."""

    values: Sequence[PyTree]  # The body's own inputs, or its outputs.
    carry: PyTree = None  # What a rule carries beside those.
    each: PyTree = None  # What it scans over, or stacks, beside those.


class Scan(NamedTuple):
    """A `lax.scan`. Its first results are its carry, and the others are stacked."""

    body: Program
    carried: range  # Which operands start the carry.
    scanned: Sequence[int]  # Which are scanned over. The rest are the same on every trip.
    options: Mapping[str, PyTree]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Scan | None":
        if name_of(eqn) not in ("scan", "Scan3"):
            return None
        (body,), options = bodies(eqn), {name: _settings(eqn)[name] for name in ("length", "reverse", "unroll")}

        # JAX versions keep these counts under different names. In all, only what is scanned over or stacked has an axis
        # that the body lacks, and the carry comes just before what is scanned over.
        def with_an_axis_more(outer: Sequence[PyTree], inner: Sequence[PyTree]) -> list[int]:
            return [i for i, (x, y) in enumerate(zip(outer, inner, strict=True)) if type_of(x).ndim > type_of(y).ndim]

        scanned, stacked = with_an_axis_more(eqn.invars, body.inputs), with_an_axis_more(eqn.outvars, body.outputs)
        end = len(eqn.invars) - len(scanned)
        return cls(body, range(end - (len(eqn.outvars) - len(stacked)), end), scanned, options)

    def run(self, body: Callable[[Trip], Trip], given: Trip) -> Trip:
        """Scan with `body` in place of its own."""

        def step(carry: PyTree, sliced: PyTree) -> tuple[PyTree, PyTree]:
            changing = dict(zip([*self.carried, *self.scanned], [*carry[0], *sliced[0]], strict=True))
            result = body(Trip([changing.get(i, x) for i, x in enumerate(given.values)], carry[1], sliced[1]))
            count = len(self.carried)
            return (list(result.values[:count]), result.carry), (list(result.values[count:]), result.each)

        start, xs = ([given.values[i] for i in which] for which in (self.carried, self.scanned))
        with _differentiable_scans():
            (last, carry), (stacked, each) = lax.scan(step, (start, given.carry), (xs, given.each), **self.options)
        return Trip([*last, *stacked], carry, each)


def bind_through(rule: Rule, eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
    """Run a call or a scan with `rule` for the equations of its body, and any other equation as it is."""
    if call := Call.of(eqn):
        return call.run(lambda x: run(call.body, x, rule), operands)
    if scan := Scan.of(eqn):
        return scan.run(lambda trip: Trip(run(scan.body, trip.values, rule)), Trip(operands)).values
    return bind(eqn, operands)


def _differentiable_scans() -> contextlib.AbstractContextManager[object]:
    """The scan of the flag `jax_scan3` has no reverse mode yet, so one that is rebuilt is of the old kind."""
    # JAX has no public context for this flag, and to update it would change it for every thread.
    flag: PyTree = jax.config._value_holders.get("jax_scan3")
    return cast(PyTree, flag)(False) if flag is not None and flag.value else contextlib.nullcontext()
