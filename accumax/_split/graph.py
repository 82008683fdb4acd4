"""A program as one flat graph, in which a value can be followed into and out of every loop and branch.

Calls and custom rules are inlined. The body of a loop, a branch or a `shard_map` becomes a *scope* of the same graph,
joined to the outside by *links*. A value inside a scope stands for its values on all trips, or on all devices.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal as OneOf
from typing import NamedTuple, Self, TypeAlias

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from accumax._jaxpr.calls import (
    CUSTOM_DERIVATIVES,
    Call,
    Scan,
    bodies,
    has_effect,
    is_librarys,
    name_of,
    refs_of,
    within,
)
from accumax._jaxpr.definitions import definition_of
from accumax._jaxpr.interpreter import Atom, Program, type_of, users_line
from accumax._jaxpr.primitives import PRIMITIVES, UNKNOWN, Role, Traits
from accumax._util.trees import PyTree

Construct: TypeAlias = OneOf["top", "scan", "while", "cond", "branch", "shard_map", "barrier", "split"]
LINKS = ("enter", "leave", "carry")
"""The nodes that join a scope to the outside. A carry reads its start and its next value, and in a while loop the test
too; it gives the value inside the body and the last one. What leaves a `cond` has an operand for each branch."""


@dataclasses.dataclass(eq=False, repr=False)
class Scope:
    name: Construct = "top"
    eqn: PyTree = None
    parent: "Scope | None" = None
    index: "Value | None" = None  # Of a `cond`: which branch runs.
    branches: list["Scope"] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.path: tuple[Scope, ...] = (*self.parent.path, self) if self.parent else ()  # From the outermost.
        self.trips: int = math.prod(x.options["length"] for x in (Scan.of(s.eqn) for s in self.path) if x)
        self.controls: list[Value] = [x.index for x in self.path if x.index]
        self.is_control_flow: bool = any(x.name in ("scan", "while", "cond") for x in self.path)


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
    has_own_derivative: bool = False  # It is part of a function with a `custom_jvp` or a `custom_vjp`.
    tie: "Node | None" = None  # The comparison that it is, or is a private copy for. See `ties.py`.

    def __post_init__(self) -> None:
        self.traits: Traits = PRIMITIVES.get(self.name, UNKNOWN)
        self.role: Role = self.traits.role
        self.is_in_table: bool = self.name in PRIMITIVES
        self.has_effect: bool = self.name not in LINKS and not self.is_in_table and has_effect(self.eqn)

    def with_new_results(self) -> Self:
        """Give a copy of a node results of its own."""
        self.results = [Value(x.type, x.scope) for x in self.results]
        for x in self.results:
            x.node = self
        return self

    @property
    def is_private(self) -> bool:
        """Whether it is a copy for a tie, whose results no pass may store for a later one."""
        return self.tie is not None and self.tie is not self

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
    has_own_derivative: bool = False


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
            here = at._replace(name_stack=at.name_stack + eqn.source_info.name_stack)
            values.update(zip(eqn.outvars, self._equation(eqn, [read(x) for x in eqn.invars], here), strict=True))
        return [read(x) for x in program.outputs]

    def _equation(self, eqn: JaxprEqn, operands: list[Value], at: _Place) -> list[Value]:
        name, call = name_of(eqn), Call.of(eqn)
        if name == "optimization_barrier":
            return self._barrier(eqn, operands, [True] * len(operands), at)
        if _is_rejection_sampler(eqn):
            return self._primitive(eqn, operands, at, "random_poisson")
        if name != "accumax_split" and (body := definition_of(eqn)):
            if call:
                operands = self._barrier(eqn, operands, call.held(len(operands)), at)
            origin = at.origin or (eqn if is_librarys(eqn) or not bodies(eqn) else None)
            has_own_derivative = at.has_own_derivative or name in CUSTOM_DERIVATIVES
            return self._inline(body, operands, at._replace(origin=origin, has_own_derivative=has_own_derivative))
        if name not in PRIMITIVES and eqn not in self._closed and bodies(eqn) and _can_open(eqn):
            if (scan := Scan.of(eqn)) and scan.options["length"]:
                return self._scan(eqn, scan, operands, at)
            if name == "while":
                return self._while(eqn, operands, at)
            if name == "cond":
                return self._cond(eqn, operands, at)
            if name == "shard_map" or call:
                return self._region(eqn, "split" if call else "shard_map", operands, at)
        return self._primitive(eqn, operands, at)

    def _primitive(self, eqn: JaxprEqn, operands: list[Value], at: _Place, name: str = "") -> list[Value]:
        results = [Value(type_of(x), at.scope) for x in eqn.outvars]
        return self._add(name or name_of(eqn), eqn, operands, results, at).results

    def _add(
        self, name: str, eqn: JaxprEqn, operands: list[Value], results: list[Value], at: _Place, position: int = 0
    ) -> Node:
        node = Node(name, eqn, operands, results, at.scope, len(self.nodes), at.origin or eqn, at.name_stack, position)
        node.has_own_derivative = at.has_own_derivative
        self.nodes.append(node)
        for x in results:
            x.node = node
        return node

    def _open(self, name: Construct, eqn: JaxprEqn, at: _Place, index: Value | None = None) -> _Place:
        return at._replace(scope=Scope(name, eqn, at.scope, index))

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

    def _region(self, eqn: JaxprEqn, name: Construct, operands: list[Value], at: _Place) -> list[Value]:
        inside, (body,) = self._open(name, eqn, at), bodies(eqn)
        entered = [self._enter(i, x, body.inputs[i], inside) for i, x in enumerate(operands)]
        return [self._leave(i, [x], inside) for i, x in enumerate(self._inline(body, entered, inside))]


_WHILE = ("cond_jaxpr", "body_jaxpr")


def _can_open(eqn: JaxprEqn) -> bool:
    """A body is run in pieces. An effect can be one of them, unless it returns something or the trips are unknown."""
    if not has_effect(eqn) and not any(name_of(x) == "new_ref" for x in within(eqn)):
        return True
    inner = [x for x in within(eqn) if has_effect(x) or refs_of(x)]
    return not any(name_of(x) == "while" or refs_of(x) or (x.outvars and not bodies(x)) for x in inner)


def _is_rejection_sampler(eqn: JaxprEqn) -> bool:
    """Recognise `jax.random.poisson` for a single key, where it is a loop that runs until every element is drawn."""
    is_poisson = is_librarys(eqn) and eqn.params["name"] == "_poisson" and not type_of(eqn.invars[0]).shape
    return is_poisson and any(name_of(x) == "while" for x in within(eqn))


def downstream(sources: Collection[Value]) -> set[Value]:
    """Return these values, and all that are computed from them."""
    found, pending = set(sources), list(sources)
    while pending:
        new = [x for reader in pending.pop().readers for x in reader.results if x not in found]
        found.update(new)
        pending += new
    return found


def upstream(targets: Collection[Value], stop: Collection[Value] = ()) -> set[Value]:
    """Return these values, and all that they are computed from. The search does not go past those in `stop`."""
    found, pending = set(targets), list(targets)
    while pending:
        if (value := pending.pop()) not in stop and value.node:
            new = {*value.node.operands, *value.node.controls} - found
            found |= new
            pending += new
    return found


def at_line(node: Node | None) -> str:
    return f" at {node.line}" if node and node.line else ""
