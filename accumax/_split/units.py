"""What runs as one in a scope: a node, or an inner scope with all its nodes. And copies of such units."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping

from accumax._split.graph import Node, Scope, Value, unique, units_of


@dataclasses.dataclass(eq=False)
class Unit:
    nodes: list[Node]
    scope: Scope  # That it is in.
    inner: Scope | None  # The scope that it is, if it is one.
    number: int  # The units of a scope run in this order.
    kept: set[Value] = dataclasses.field(default_factory=set)  # Results that are not to be recomputed.

    @classmethod
    def all_of(cls, nodes: Iterable[Node], scope: Scope) -> list["Unit"]:
        units = enumerate(units_of(nodes, scope).items())
        return [cls(own, scope, key if isinstance(key, Scope) else None, i) for i, (key, own) in units]

    @functools.cached_property
    def results(self) -> list[Value]:
        return [x for node in self.nodes for x in node.results if x.scope is self.scope]

    @property
    def operands(self) -> list[Value]:
        """The values that it reads from outside itself."""
        made = {x for node in self.nodes for x in node.results}
        return unique(x for node in self.nodes for x in node.inputs if x not in made)

    @property
    def is_own_link(self) -> bool:
        """Whether it is a link of the scope that it is in."""
        return self.inner is None and self.nodes[0].is_link

    def read_instead(self, new: Mapping[Value, Value]) -> None:
        for node in self.nodes:
            node.operands = [new.get(x, x) for x in node.operands]
            for scope in node.scope.path[len(self.scope.path) :]:
                scope.index = scope.index and new.get(scope.index, scope.index)

    def copy(self, into: Scope, copies: MutableMapping[Value, Value], outer: Callable[[Value], Value]) -> list[Node]:
        """Return its nodes again, in another scope. `copies` gains its values, and `outer` gives all others."""
        scopes = {self.scope: into}

        def value_for(value: Value) -> Value:
            return copies[value] if value in copies else outer(value)

        def scope_for(scope: Scope) -> Scope:
            for own in scope.path[len(self.scope.path) :]:  # A `cond` is copied before its branches, and with them.
                if own not in scopes:
                    assert own.parent
                    scopes[own] = Scope(own.name, own.eqn, scopes[own.parent], own.index and value_for(own.index))
                    scopes[own].branches += map(scope_for, own.branches)
            return scopes[scope]

        # A carry reads a value that a later node makes, so all the values are made first.
        for node in self.nodes:
            copies.update({x: Value(x.type, scope_for(x.scope)) for x in node.results})
        return [
            node.copy(list(map(value_for, node.operands)), scope_for(node.scope), [copies[x] for x in node.results])
            for node in self.nodes
        ]
