"""How a program changes with the length of its batch.

A mean differs from a sum only in a constant, and nothing in a traced program says that the constant was `len(x)`. So
the function is traced again for a batch that is twice as long, and each value is compared with its *twin* there.
"""

import math
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Literal

from accumax._jaxpr.calls import within
from accumax._split.graph import LINKS, Graph, Node, Value
from accumax._split.known import elements, number
from accumax._split.parts import resized
from accumax._split.slicing import Cut
from accumax._util.checks import is_traced


class Growth:
    """The twins of a graph's values. If the function cannot be traced for another length, none has one."""

    def __init__(self, graph: Graph, doubled: Graph | None) -> None:
        self.is_known = doubled is not None
        self.divergence: Node | None = None  # The first node from which the two programs do different things.
        self._nodes: dict[Node, Node] = {}
        self._twins: dict[Value, Value] = {}
        if doubled is not None:
            self._pair(graph, doubled)

    def _pair(self, graph: Graph, doubled: Graph) -> None:
        own, other = graph.nodes, doubled.nodes
        if _outline(own) != _outline(other):
            # JAX leaves out a reshape that does nothing, and orders the products of an einsum by their sizes.
            own, other = ([x for x in nodes if x.role not in ("view", "product")] for nodes in (own, other))
        if _outline(own) != _outline(other):
            pairs = zip(own, other, strict=False)
            self.divergence = next((x for x, y in pairs if _outline([x]) != _outline([y])), (own or other)[-1])
            return
        self._nodes = dict(zip(own, other, strict=True))
        self._twins = dict(zip([*graph.inputs, *graph.outputs], [*doubled.inputs, *doubled.outputs], strict=True))
        for node, twin in self._nodes.items():
            self._twins.update(zip([*node.operands, *node.results], [*twin.operands, *twin.results], strict=True))

    def grown_axes(self, value: Value) -> list[int]:
        twin = self._twins.get(value, value)
        return [axis for axis, (x, y) in enumerate(zip(value.shape, twin.shape, strict=False)) if x != y]

    def degree(self, value: Value) -> int | None:
        """Return the power of the length that a known number grows with, or None if it is unknown or no power."""
        own, doubled = number(value), number(self._twins.get(value, value))
        if own is None or doubled is None:
            return None
        if own == doubled:
            return 0
        power = math.log2(doubled / own) if 0 < own * doubled < math.inf else 0.5
        return round(power) if abs(power - round(power)) < 1e-5 else None

    def is_same_constant(self, value: Value, cut: Cut | None) -> bool:
        """Return whether a constant is the same in a batch of any length. If it has the examples, its first counts."""
        twin = self._twins.get(value, value)
        if twin.constant is value.constant or twin.constant is None or is_traced(value.constant):
            return True
        if np.isnan(elements(value)).all():  # It is of a dtype that NumPy lacks, such as a key's.
            return True
        own, doubled = (_by_example(x, cut)[:, :1] if cut else elements(x) for x in (value, twin))
        return np.array_equal(own, doubled, equal_nan=True)

    def has_same_settings(self, node: Node) -> bool:
        """Return whether a node does the same to each example, and not, say, `x ** len(x)` or `x[:, len(x)]`."""
        if (twin := self._nodes.get(node)) is None:
            return True
        if node.name in LINKS:
            return node.scope.trips == twin.scope.trips
        if not node.is_in_table:
            return _literals(node) == _literals(twin)
        operands, results = ([x.shape for x in side] for side in (node.operands, node.results))
        settings = resized(twin.eqn, operands, results).params
        numbers = {name: x for name, x in node.eqn.params.items() if _is_numbers(x)}
        return all(settings[name] == x or (isinstance(x, float) and math.isnan(x)) for name, x in numbers.items())


def is_alike_for_all_examples(constant: Value, cut: Cut) -> bool:
    each = _by_example(constant, cut)
    return bool((each == each[:, :1]).all())


def _by_example(constant: Value, cut: Cut) -> np.ndarray:
    """Return the elements of a constant, with the examples along the second axis."""
    before, after = constant.shape[: cut.axis], constant.shape[cut.axis + 1 :]
    return elements(constant).reshape(math.prod(before) * cut.outer, -1, cut.inner * math.prod(after))


def _outline(nodes: Sequence[Node]) -> list[tuple[str, int, int]]:
    return [(x.name, len(x.operands), len(x.results)) for x in nodes]


def _literals(node: Node) -> list[str]:
    """Return the floating numbers inside a node that holds a program, such as a `lax.map` over the examples."""
    inside = [x for eqn in within(node.eqn) if eqn is not node.eqn for x in eqn.invars]
    return [str(x.val) for x in inside if isinstance(x, Literal)]


def _is_numbers(setting: object) -> bool:
    return (
        all(map(_is_numbers, setting)) if isinstance(setting, tuple) else isinstance(setting, int | float | np.number)
    )
