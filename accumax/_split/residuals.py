"""What the scan of a forward pass stacks for the scan of its backward pass."""

import dataclasses

from jax.extend.core import unmapped_aval

from accumax._split.graph import Node, Scope, Value


def is_residual(node: Node) -> bool:
    """Recognise the link by which a scan stacks a value only for other scans beside it to take apart."""
    if node.name != "leave" or node.scope.name != "scan" or node.results[0].outputs:
        return False
    readers = node.results[0].readers
    return all(x.name == "enter" and x.scope.name == "scan" and x.scope.parent is node.scope.parent for x in readers)


def brought_into(scope: Scope, value: Value, links: list[Node]) -> Value:
    """Return a value as `scope` can read it, and append the links that this takes.

    A value of an earlier scan is stacked there, and scanned over here.
    """
    if not value.scope.path or value.scope in scope.path:
        return value
    source, earlier = value.node, value.scope
    assert source

    def link(name: str, operand: Value, result: Value, of: Scope) -> Node:
        own = {"name": name, "eqn": of.eqn, "scope": of, "function": None, "tie": None}
        links.append(dataclasses.replace(source, operands=[operand], results=[result], **own))
        return links[-1]

    if source.name == "enter" and source.scope is earlier:
        stack = source.operands[0]
    elif leave := next((x for x in value.readers if x.name == "leave" and x.scope is earlier), None):
        stack = leave.results[0]
    else:
        stack = Value(unmapped_aval(earlier.length, 0, value.type), earlier.parent or scope)
        value.readers.append(link("leave", value, stack, earlier))
    later = scope.path[len(earlier.path) - 1]
    return link("enter", stack, Value(value.type, later), later).results[0]
