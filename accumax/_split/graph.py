"""A program as one flat graph, in which a value can be followed into and out of every loop and branch.

Calls and custom rules are inlined. The body of a loop, a branch or a `shard_map` becomes a *scope* of the same graph,
joined to the outside by *links*. A value inside a scope stands for its values on all trips, or on all devices.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal as OneOf
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from accumax._jaxpr.calls import (
    KEEP_ZEROS,
    Call,
    Scan,
    bodies,
    called_body,
    has_effect,
    is_librarys,
    kind,
    refs_of,
    within,
)
from accumax._jaxpr.interpreter import Atom, Program, run, shape_of, trace, type_of, users_line
from accumax._split.axes import RULES
from accumax._split.extremes import without_extreme
from accumax._util.checks import is_traced
from accumax._util.trees import PyTree

ScopeKind: TypeAlias = OneOf["top", "scan", "while", "cond", "branch", "shard_map", "barrier", "split"]
LINKS = ("enter", "leave", "carry")
"""The nodes that join a scope to the outside. A carry reads its start and its next value, and in a while loop the test
too; it gives the value inside the body and the last one. What leaves a `cond` has an operand for each branch."""


@dataclasses.dataclass(eq=False, repr=False)
class Scope:
    kind: ScopeKind = "top"
    eqn: PyTree = None
    parent: "Scope | None" = None
    index: "Value | None" = None  # Of a `cond`: which branch runs.
    branches: list["Scope"] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.path: tuple[Scope, ...] = (*self.parent.path, self) if self.parent else ()  # From the outermost.
        self.trips: int = math.prod(x.options["length"] for x in (Scan.of(s.eqn) for s in self.path) if x)
        self.controls: list[Value] = [x.index for x in self.path if x.index]
        self.is_control_flow: bool = any(x.kind in ("scan", "while", "cond") for x in self.path)


class Value:
    __slots__ = ("constant", "nbytes", "node", "outputs", "readers", "scope", "shape", "size", "type")

    def __init__(self, aval: PyTree, scope: Scope, constant: PyTree = None) -> None:
        self.type, self.scope, self.constant = aval, scope, constant
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.size: int = math.prod(self.shape)
        self.nbytes: int = self.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
        self.node: Node | None = None
        self.readers: list[Node] = []  # Once for each operand.
        self.outputs = 0  # How often the program returns it.


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    name: str  # Of a primitive, or of a link.
    eqn: JaxprEqn  # For a link, that of its scope.
    operands: list[Value]
    results: list[Value]
    scope: Scope
    number: int  # Nodes run in this order.
    origin: JaxprEqn  # The equation that has the user's line: its own, or the call of the library function it is in.
    name_stack: source_info_util.NameStack
    position: int = 0  # Of a link: among the operands, or the results, of its equation.
    function: Callable[[Sequence[PyTree]], Sequence[PyTree]] | None = None  # Runs in place of the equation.

    def __post_init__(self) -> None:
        self.has_effect: bool = self.name not in LINKS and self.name not in RULES and has_effect(self.eqn)

    @property
    def line(self) -> str:
        return users_line(self.origin)

    @property
    def controls(self) -> list[Value]:
        """The values that decide whether it runs."""
        return self.scope.controls


class _Place(NamedTuple):
    scope: Scope
    origin: JaxprEqn | None = None
    name_stack: source_info_util.NameStack = source_info_util.NameStack()


class Graph:
    """The live part of a program. The equations in `closed` stay single nodes, whatever they hold."""

    def __init__(self, program: Program, closed: Collection[JaxprEqn] = ()) -> None:
        self._closed, self.top = closed, Scope()
        self.nodes: list[Node] = []
        self.inputs = [Value(type_of(x), self.top) for x in program.inputs]
        self.outputs = self._inline(program, self.inputs, _Place(self.top))
        self.prune()

    def prune(self) -> None:
        """Drop the nodes that nothing needs, and record the order of the others and who reads each value."""
        live, pending = set[Node | None]([None]), [*(x.node for x in self.outputs), *self.effects]
        while pending:
            if (node := pending.pop()) not in live and node:
                live.add(node)
                pending += [x.node for x in (*node.operands, *node.controls)]
        self.nodes = [x for x in self.nodes if x in live]
        for x in (*self.inputs, *self.values, *self.outputs):
            x.readers, x.outputs = [], 0
        for number, node in enumerate(self.nodes):
            node.number = number
            for x in node.operands:
                x.readers.append(node)
        for x in self.outputs:
            x.outputs += 1

    @property
    def effects(self) -> list[Node]:
        return [x for x in self.nodes if x.has_effect]

    @property
    def values(self) -> Iterator[Value]:
        return (x for node in self.nodes for x in node.results)

    def _inline(self, program: Program, operands: Sequence[Value], at: _Place) -> list[Value]:
        values = {var: Value(type_of(var), self.top, x) for var, x in program.constants.items()}
        values |= dict(zip(program.inputs, operands, strict=True))

        def read(atom: Atom) -> Value:
            return Value(atom.aval, self.top, atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in program.eqns:
            here = _Place(at.scope, at.origin, at.name_stack + eqn.source_info.name_stack)
            values.update(zip(eqn.outvars, self._equation(eqn, [read(x) for x in eqn.invars], here), strict=True))
        return [read(x) for x in program.outputs]

    def _equation(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        eqn, operands = without_extreme(eqn, operands)
        if (name := kind(eqn)) in RULES:
            return self._primitive(eqn, operands, at)
        if name == "optimization_barrier":
            return self._barrier(eqn, operands, [True] * len(operands), at)
        if (call := Call.of(eqn)) and call.split is None:
            operands = self._barrier(eqn, operands, call.held(len(operands)), at)
            origin = at.origin or (eqn if is_librarys(eqn) else None)
            return self._inline(_placed(eqn, call), operands, at._replace(origin=origin))
        # The program has been differentiated already, so a custom rule is only a call of its function.
        if name != "accumax_split" and (body := called_body(eqn)):
            return self._inline(body, operands, at)
        if name == "custom_linear_solve":  # Its operands are the constants of four programs, and the right-hand side.
            matvec, vecmat, solve, transposed = eqn.params["const_lengths"]
            own = [*operands[matvec + vecmat :][:solve], *operands[matvec + vecmat + solve + transposed :]]
            return self._inline(Program.of(eqn.params["jaxprs"].solve), own, at)
        if eqn not in self._closed and bodies(eqn) and _can_open(eqn):
            if (scan := Scan.of(eqn)) and scan.options["length"]:
                return self._scan(eqn, scan, operands, at)
            if name == "while":
                return self._while(eqn, operands, at)
            if name == "cond":
                return self._cond(eqn, operands, at)
            if name == "shard_map" or call:
                return self._region(eqn, "split" if call else "shard_map", operands, at)
        return self._primitive(eqn, operands, at)

    def _primitive(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        return self._add(kind(eqn), eqn, operands, [Value(type_of(x), at.scope) for x in eqn.outvars], at).results

    def _add(
        self, name: str, eqn: JaxprEqn, operands: list[Value], results: list[Value], at: _Place, position: int = 0
    ) -> Node:
        node = Node(name, eqn, operands, results, at.scope, len(self.nodes), at.origin or eqn, at.name_stack, position)
        self.nodes.append(node)
        for x in results:
            x.node = node
        return node

    def _open(self, scope_kind: ScopeKind, eqn: JaxprEqn, at: _Place, index: Value | None = None) -> _Place:
        return at._replace(scope=Scope(scope_kind, eqn, at.scope, index))

    def _enter(self, position: int, operand: Value, var: Var, inside: _Place) -> Value:
        result = Value(type_of(var), inside.scope)
        return self._add("enter", inside.scope.eqn, [operand], [result], inside, position).results[0]

    def _leave(self, position: int, operands: Sequence[Value], inside: _Place) -> Value:
        scope = inside.scope
        result = Value(type_of(scope.eqn.outvars[position]), scope.parent or scope)
        return self._add("leave", scope.eqn, list(operands), [result], inside, position).results[0]

    def _carry(self, position: int, start: Value, var: Var, inside: _Place) -> Node:
        scope = inside.scope
        results = [Value(type_of(var), scope), Value(type_of(scope.eqn.outvars[position]), scope.parent or scope)]
        return self._add("carry", scope.eqn, [start], results, inside, position)

    def _barrier(self, eqn: JaxprEqn, operands: list[Value], held: Sequence[bool], at: _Place) -> list[Value]:
        """Each operand gets a link of its own, so that a pass holds back only those that it needs."""
        inside = self._open("barrier", eqn, at)
        return [
            self._add("enter", eqn, [x], [Value(x.type, at.scope)], inside).results[0] if is_held else x
            for x, is_held in zip(operands, held, strict=True)
        ]

    def _scan(self, eqn: JaxprEqn, scan: Scan, operands: list[Value], at: _Place) -> list[Value]:
        inside, variables = self._open("scan", eqn, at), scan.body.inputs
        carries = [self._carry(n, operands[i], variables[i], inside) for n, i in enumerate(scan.carried)]
        changing = {i: x.results[0] for i, x in zip(scan.carried, carries, strict=True)}
        changing |= {i: self._enter(i, operands[i], variables[i], inside) for i in scan.scanned}
        outputs = self._inline(scan.body, [changing.get(i, x) for i, x in enumerate(operands)], inside)
        for carry, following in zip(carries, outputs, strict=False):
            carry.operands.append(following)
        stacked = [self._leave(i, [outputs[i]], inside) for i in range(len(carries), len(outputs))]
        return [*(x.results[1] for x in carries), *stacked]

    def _while(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        inside, test, body = self._open("while", eqn, at), *(Program.of(eqn.params[x]) for x in _WHILE)
        first, start = eqn.params["cond_nconsts"], len(operands) - len(eqn.outvars)
        variables = body.inputs[start - first :]
        carries = [self._carry(n, x, variables[n], inside) for n, x in enumerate(operands[start:])]
        current = [x.results[0] for x in carries]
        goes_on = self._inline(test, [*operands[:first], *current], inside)
        outputs = self._inline(body, [*operands[first:start], *current], inside)
        for carry, following in zip(carries, outputs, strict=True):
            carry.operands += [following, *goes_on]
        return [x.results[1] for x in carries]

    def _cond(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        inside = self._open("cond", eqn, at, operands[0])
        branches = [self._open("branch", eqn, inside) for _ in bodies(eqn)]
        inside.scope.branches += [x.scope for x in branches]
        outputs = [self._inline(body, operands[1:], x) for body, x in zip(bodies(eqn), branches, strict=True)]
        return [self._leave(i, each, inside) for i, each in enumerate(zip(*outputs, strict=True))]

    def _region(self, eqn: JaxprEqn, scope_kind: ScopeKind, operands: list[Value], at: _Place) -> list[Value]:
        inside, (body,) = self._open(scope_kind, eqn, at), bodies(eqn)
        entered = [self._enter(i, x, body.inputs[i], inside) for i, x in enumerate(operands)]
        return [self._leave(i, [x], inside) for i, x in enumerate(self._inline(body, entered, inside))]


_WHILE = ("cond_jaxpr", "body_jaxpr")


def _can_open(eqn: JaxprEqn) -> bool:
    """A body is run in pieces. An effect can be one of them, unless it returns something or the trips are unknown."""
    if not has_effect(eqn) and not any(kind(x) == "new_ref" for x in within(eqn)):
        return True
    inner = [x for x in within(eqn) if has_effect(x) or refs_of(x)]
    return not any(kind(x) == "while" or refs_of(x) or (x.outvars and not bodies(x)) for x in inner)


def _placed(eqn: JaxprEqn, call: Call) -> Program:
    """Return the body of a call, with the `in_shardings` and `out_shardings` of a `jit` as constraints."""
    if not call.places_arrays:
        return call.body

    def constrained(arrays: Sequence[PyTree], name: str) -> list[PyTree]:
        pairs = zip(arrays, call.settings[name], strict=True)
        return [_place(x, to) if isinstance(to, jax.sharding.NamedSharding) else x for x, to in pairs]

    def body(*args: PyTree) -> list[PyTree]:
        return constrained(run(call.body, constrained(args, "in_shardings")), "out_shardings")

    return trace(body, *map(shape_of, eqn.invars)).program


def _place(x: jax.Array, sharding: jax.sharding.NamedSharding) -> jax.Array:
    return (jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint)(x, sharding)


def at_line(node: Node | None) -> str:
    return f" at {node.line}" if node and node.line else ""


def is_zero(value: Value) -> bool:
    while value.node and value.node.name in KEEP_ZEROS:
        value = value.node.operands[0]
    is_literal = value.constant is not None and not value.shape and not isinstance(value.constant, jax.Array)
    return is_literal and not value.constant


def counts_along(indices: Value, axis: int, column: int) -> bool:
    """Return whether a column of some indices holds each one's own place along `axis`, as in `x[arange(n), labels]`."""
    known = np.moveaxis(_known(indices, depth=10)[..., column], axis, -1)
    return bool((known == np.arange(indices.shape[axis])).all())


def _known(value: Value, depth: int) -> np.ndarray:
    """Evaluate the arithmetic that JAX does on indices. An element that is not known before the program runs is NaN."""
    node, unknown = value.node, np.broadcast_to(np.nan, value.shape)
    if not depth or value.type.dtype not in (np.bool_, np.int32, np.int64, np.uint32, np.uint64):
        return unknown
    if node is None:
        return unknown if value.constant is None or is_traced(value.constant) else np.asarray(value.constant, float)
    settings, operands = node.eqn.params, (_known(x, depth - 1) for x in node.operands)
    match node.name:
        case "iota":
            return np.broadcast_to(np.indices(value.shape, float, sparse=True)[settings["dimension"]], value.shape)
        case "broadcast_in_dim":
            new = [axis for axis in range(len(value.shape)) if axis not in settings["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(next(operands), new), value.shape)
        case "concatenate":
            return np.concatenate(list(operands), settings["dimension"])
        case "reshape" if not settings["dimensions"]:
            return next(operands).reshape(value.shape)
        case "lt":
            return np.heaviside(np.negative(next(operands)) + next(operands), 0)
        case "select_n" if len(node.operands) == 3:  # This is how JAX wraps a negative index.
            which = next(operands)
            return np.where(np.isnan(which), np.nan, np.where(which == 0, next(operands), next(operands)))
        case "pvary" | "convert_element_type" if value.type.dtype != bool:
            return next(operands)
        case "enter" | "leave" if node.scope.kind in ("barrier", "scan", "split"):
            given = next(operands)
            if given.ndim > len(value.shape):  # It must be the same on every trip.
                given = np.where((given == given[0]).all(axis=0), given[0], np.nan)
            return np.broadcast_to(given, value.shape)
    return unknown
