"""A program as one flat graph, in which a value can be followed into and out of every loop and branch.

The body of a loop, a branch or a `shard_map` is a *scope* of the graph, joined to the outside by *links*. A value
inside a scope stands for its values on all trips, or on all devices. Everything that rewrites a program after it has
been differentiated works on this form. `building.py` makes it from a jaxpr, and `emitter.py` runs it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import NameStack

from accumax._jaxpr.calls import Scan, has_effect
from accumax._jaxpr.interpreter import described_line, users_line
from accumax._jaxpr.primitives import PRIMITIVES, UNKNOWN, Role, Traits, multiplications
from accumax._util.trees import PyTree

Item = TypeVar("Item")
Construct: TypeAlias = Literal["top", "scan", "while", "cond", "branch", "shard_map", "barrier", "split"]

LINKS = ("enter", "leave", "carry")
"""The nodes that join a scope to the outside.

enter   brings a value in. A scan takes one slice of it on each trip. What is the same on every trip needs no link.
leave   takes a value out. A scan stacks it, and for a `cond` the link has an operand for each branch.
carry   reads its start and its next value, and in a while loop the test too. It gives the value inside the body, and
        the last one.
"""


@dataclasses.dataclass(eq=False, repr=False)
class Scope:
    name: Construct = "top"
    eqn: PyTree = None
    parent: "Scope | None" = None
    index: "Value | None" = None  # Of a `cond`: which branch runs.
    branches: list["Scope"] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.path: tuple[Scope, ...] = (*self.parent.path, self) if self.parent else ()  # From the outermost.
        scan = Scan.of(self.eqn) if self.name == "scan" else None
        self.length: int = scan.options["length"] if scan else 1
        self.trips: int = math.prod(x.length for x in self.path)  # How often it runs, as far as that is known.
        self.is_control_flow: bool = any(x.name in ("scan", "while", "cond") for x in self.path)

    @property
    def controls(self) -> list["Value"]:
        """The values that decide whether it runs."""
        return [x.index for x in self.path if x.index]


class Value:
    __slots__ = ("constant", "nbytes", "node", "outputs", "readers", "scope", "shape", "size", "type")

    def __init__(self, aval: PyTree, scope: Scope, constant: PyTree = None) -> None:
        self.type, self.scope, self.constant = aval, scope, constant
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.size: int = math.prod(self.shape)
        self.nbytes: int = self.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
        self.node: Node | None = None  # None for an input or a constant.
        self.readers: list[Node] = []  # Once for each operand.
        self.outputs = 0  # How often the program returns it.

    @property
    def is_read_once(self) -> bool:
        return len(self.readers) + self.outputs == 1


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    name: str  # Of a primitive or of a link; or "function" or "loop", if it has a `function`.
    eqn: PyTree  # For a link, that of its scope. A node with a function, or a link that remat makes, may have none.
    operands: list[Value]
    results: list[Value]
    scope: Scope
    origin: JaxprEqn | None  # The equation with the user's line: its own, or the call of the library function it is in.
    name_stack: NameStack
    position: int = 0  # Of a link: among the operands, or the results, of its equation.
    function: Callable[..., Sequence[PyTree]] | None = None  # Runs in place of the equation.
    has_own_derivative: bool = False  # It is part of a function with a `custom_jvp` or a `custom_vjp`.
    tie: "Node | None" = None  # The comparison that it is, or is a private copy for. See `ties.py`.

    def __post_init__(self) -> None:
        self.number = 0  # Nodes run in this order.
        self.traits: Traits = PRIMITIVES.get(self.name, UNKNOWN)
        self.role: Role = self.traits.role
        self.is_in_table: bool = self.name in PRIMITIVES
        self.is_link: bool = self.name in LINKS
        is_equation = not (self.is_link or self.function)
        self.has_effect: bool = is_equation and not self.is_in_table and has_effect(self.eqn)
        # The multiplications of its products and convolutions, on one trip of the scans that it is in.
        may_multiply = self.role == "product" or (is_equation and not self.is_in_table)
        self.work: int = multiplications(self.eqn) if may_multiply else 0
        for x in self.results:
            x.node = self

    @classmethod
    def calling(
        cls,
        function: Callable[..., Sequence[PyTree]],
        operands: Sequence[Value],
        results: Sequence[Value],
        scope: Scope,
        like: "Node | None" = None,
        name: Literal["function", "loop"] = "function",
    ) -> "Node":
        """Return a node that runs some JAX code on a list of its operands, at the line of the node that it is `like`.

        The function of a *loop* also takes sums to add its results to, as `passes.Passes` does.
        """
        eqn, origin, name_stack = (like.eqn, like.origin, like.name_stack) if like else (None, None, NameStack())
        return cls(name, eqn, list(operands), list(results), scope, origin, name_stack, function=function)

    def copy(self, operands: Sequence[Value], scope: Scope | None = None, results: Sequence[Value] = ()) -> "Node":
        """Return the same operation on other operands, with results of its own."""
        scope = scope or self.scope
        results = list(results) or [Value(x.type, scope) for x in self.results]
        copy = dataclasses.replace(self, operands=list(operands), results=results, scope=scope, tie=None)
        copy.work = self.work
        return copy

    @property
    def is_private(self) -> bool:
        """Whether it is a copy for a tie, whose results no pass may store for a later one."""
        return self.tie is not None and self.tie is not self

    @property
    def is_view(self) -> bool:
        return self.role == "view" or self.name == "enter"

    @property
    def line(self) -> str:
        return users_line(self.origin) if self.origin else ""

    @property
    def inputs(self) -> list[Value]:
        """Its operands, and the values that decide whether it runs."""
        return [*self.operands, *self.scope.controls] if self.scope.is_control_flow else self.operands

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """What is emitted for a node keeps its line, its named scopes and the settings that it was traced under."""
        name_stack = source_info_util.current_name_stack() + self.name_stack
        traceback = self.origin.source_info.traceback if self.origin else None
        with (
            source_info_util.user_context(traceback, name_stack=name_stack),
            self.eqn.ctx.manager if self.eqn else contextlib.nullcontext(),
        ):
            yield


class Graph:
    """Nodes in an order in which they can run. Those that neither an output nor an effect needs are dropped."""

    def __init__(self, top: Scope, inputs: Sequence[Value], nodes: Iterable[Node], outputs: Sequence[Value]) -> None:
        self.top, self.inputs, self.outputs = top, list(inputs), list(outputs)
        nodes = list(nodes)
        self.effects = [x for x in nodes if x.has_effect]
        live, pending = set[Node | None]([None]), [*(x.node for x in outputs), *self.effects]
        while pending:
            if (node := pending.pop()) not in live and node:
                live.add(node)
                pending += [x.node for x in node.inputs]
        self.nodes = [x for x in nodes if x in live]
        for values in (self.inputs, self.outputs, *(x.operands for x in self.nodes), *(x.results for x in self.nodes)):
            for value in values:
                value.readers, value.outputs = [], 0
        for number, node in enumerate(self.nodes):
            node.number = number
            for value in node.operands:
                value.readers.append(node)
        for value in self.outputs:
            value.outputs += 1

    def with_nodes(self, nodes: Iterable[Node], outputs: Sequence[Value] | None = None) -> "Graph":
        """Return the graph after a rewrite. The two share their values, so this one must not be used again."""
        return Graph(self.top, self.inputs, nodes, self.outputs if outputs is None else outputs)

    @property
    def values(self) -> Iterator[Value]:
        return (x for node in self.nodes for x in node.results)


def extracted(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """Return a copy of some nodes as a graph of their own, with no scopes. Their links only hand a value on."""
    top = Scope()
    copies = {x: Value(x.type, top) for x in inputs}
    copied: list[Node] = []
    for node in nodes:
        operands = [copies.setdefault(x, Value(x.type, top, x.constant)) for x in node.operands]
        if not node.is_link:
            copied.append(node.copy(operands, top))
        copies.update(zip(node.results, operands[:1] if node.is_link else copied[-1].results, strict=True))
    return Graph(top, [copies[x] for x in inputs], copied, [copies[x] for x in outputs])


def units_of(nodes: Iterable[Node], scope: Scope) -> Mapping[Node | Scope, list[Node]]:
    """Group the nodes in a scope as they run: each of its own by itself, and those of an inner scope together."""
    units: dict[Node | Scope, list[Node]] = {}
    for node in nodes:
        inner = node.scope.path[len(scope.path) :]
        units.setdefault(inner[0] if inner else node, []).append(node)
    return units


def given_values(graph: Graph) -> set[Value]:
    """Return the inputs, and the views of them that are no larger, such as the cast of a weight."""
    given = set(graph.inputs)
    for node in graph.nodes:
        if node.is_view and node.operands[0] in given and node.results[0].size <= node.operands[0].size:
            given.update(node.results)
    return given


def unique(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))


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
            new = set(value.node.inputs) - found
            found |= new
            pending += new
    return found


def at_line(node: Node | None) -> str:
    line = described_line(node.origin) if node and node.origin else ""
    return f" at {line}" if line else ""
