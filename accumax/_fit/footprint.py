"""An estimate of the scratch memory of a graph, for any share of the examples and any limit on tiles.

It follows XLA roughly, since the compiler has the last word. It only has to put the settings in a good order.
"""

import collections
from collections.abc import Callable, Collection

import numpy as np

from accumax._jaxpr.liveness import Lifetime, live_bytes
from accumax._jaxpr.primitives import is_elementwise
from accumax._split.graph import Graph, Node, Value, given_values
from accumax._split.plan import takes_memory, work
from accumax._split.residuals import is_residual

_SURE = 0.75  # Another order of the operations may save the rest.
_LIVE_TILES = 3  # A tile of the scores, one of their softmax and one of its gradient are in memory together.


class Footprint:
    """The arrays that a graph stores, and for how long.

    Args:
        graph: The program, unsplit.
        share: Gives the part of a value that one device has.
        cut: The values of which a microbatch holds only its part.
        sums: Those that are added up over the microbatches.
    """

    def __init__(
        self, graph: Graph, share: Callable[[Value], float], cut: Collection[Value] = (), sums: Collection[Value] = ()
    ) -> None:
        last_read, tiled = _stored_until(graph, sums), _tiled_bytes(graph)
        values = list(last_read)
        self.work = work(graph.nodes)

        def column(of: Callable[[Value], float]) -> np.ndarray:
            return np.array([of(x) for x in values], float)

        self._born = column(lambda x: x.node.number if x.node else 0)
        self._dies = column(last_read.__getitem__)
        self._bytes = column(lambda x: x.nbytes * share(x))
        self._tiled_bytes = column(lambda x: tiled.get(x, 0) * share(x))
        self._work = column(lambda x: work([x.node]) if x.node else 0)
        self._is_cut = column(cut.__contains__) > 0
        self._is_sum = column(sums.__contains__) > 0
        self._sum_bytes = column(lambda x: max(x.nbytes, 4 * x.size) * share(x)) * self._is_sum

    def scratch(self, examples: float = 1, limit: float | None = None) -> float:
        """Return the peak for microbatches with this share of the examples."""
        nbytes, born = self._scaled(self._bytes, examples), self._born
        if examples < 1:  # A sum is in memory, in float32, from the first microbatch on.
            nbytes, born = np.where(self._is_sum, self._sum_bytes, nbytes), np.where(self._is_sum, 0, born)
        is_tiled = self._is_tiled(examples, limit)
        nbytes = np.where(is_tiled, _LIVE_TILES * (limit or 0), nbytes)
        dies = np.where(is_tiled, born, self._dies)
        return float(live_bytes(np.stack([born, dies, nbytes], axis=1)).max())

    def sums(self, examples: float) -> float:
        """Return the part of the peak that is known for certain."""
        return float(self._sum_bytes.sum()) if examples < 1 else 0

    def largest_tiled(self, examples: float) -> float:
        return float(self._scaled(self._tiled_bytes, examples).max(initial=0))

    def repeated_work(self, examples: float, limit: float | None) -> float:
        """Return the multiplications that the tiles add. A product that gives tiles runs about once more."""
        return float(self._work[self._is_tiled(examples, limit)].sum())

    def _is_tiled(self, examples: float, limit: float | None) -> np.ndarray:
        return self._scaled(self._tiled_bytes, examples) > (limit or np.inf)

    def _scaled(self, nbytes: np.ndarray, examples: float) -> np.ndarray:
        return np.where(self._is_cut, nbytes * examples, nbytes)


def least_scratch(graph: Graph) -> float:
    """Return bytes that a graph is all but sure to need as it is.

    XLA may fuse any cheap operation into its readers. But it repeats no product, so one array of that size must stay
    for as long as anything is read that has been computed from the product element by element.
    """
    origin: dict[Value, Node] = {}
    lifetimes: dict[Node, Lifetime] = {}
    for node in graph.nodes:
        sources = {origin[x]: x for x in node.operands if x in origin}
        for source, value in sources.items():
            lifetimes[source] = Lifetime(source.number, node.number, min(value.nbytes, source.results[0].nbytes))
        if node.role == "product" or is_residual(node):
            origin[node.results[0]] = node
        elif sources and _is_cheap(node) and node.name != "enter":
            latest = max(sources, key=lambda x: x.number)
            origin |= {x: latest for x in node.results if x.size == latest.results[0].size}
    shapes = {tuple(sorted(x.shape)) for x in graph.outputs}  # A gradient may be made in the memory of a result.
    scratch = [x for node, x in lifetimes.items() if tuple(sorted(node.results[0].shape)) not in shapes]
    return _SURE * float(live_bytes(scratch).max())


def _is_cheap(node: Node) -> bool:
    return node.is_view or node.name in ("slice", "pad", "random_bits") or is_elementwise(node.traits)


def _is_fused(value: Value) -> bool:
    """Recognise a value that XLA computes inside the kernels that read it, or that is another's memory."""
    if not (node := value.node) or not takes_memory(value):
        return True
    if node.name == "enter" or (node.name == "carry" and value.scope is node.scope):
        return True
    if node.is_view and node.name != "convert_element_type":
        return True
    can_fuse = all(_is_cheap(x) or x.name.startswith(("reduce_", "arg")) for x in value.readers)
    is_widened = node.is_view and value.nbytes >= node.operands[0].nbytes
    return _is_cheap(node) and can_fuse and (is_widened or len(set(value.readers)) == 1)


def _stored_until(graph: Graph, sums: Collection[Value]) -> dict[Value, int]:
    """Return the number of the last node that needs each stored value. The results of the graph are no scratch.

    The operands of a fused value are needed for as long as that is.
    """
    needed: dict[Value, int] = collections.defaultdict(int)
    results, stored = set(graph.outputs), dict[Value, int]()
    for node in reversed(graph.nodes):
        end = node.number
        for value in node.results:
            if _is_fused(value) and value not in sums:
                end = max(end, needed[value])
            elif value not in results:
                stored[value] = max(needed[value], node.number)
            if value in results and (node.is_view or node.name in ("leave", "carry")):
                results.update(x for x in node.operands[-1:] if x.nbytes == value.nbytes)
        for operand in node.operands:
            needed[operand] = max(needed[operand], end)
    return stored


def _tiled_bytes(graph: Graph) -> dict[Value, int]:
    """Return the values that come from far smaller ones, as scores and logits do, each with its bytes on one trip."""
    given, tiled = given_values(graph), dict[Value, int]()
    for node in graph.nodes:
        for value in (x for x in node.results if not x.outputs):
            if node.is_link:
                if node.name != "carry" and node.operands[0] in tiled:
                    tiled[value] = tiled[node.operands[0]]
                continue
            operands = node.operands
            if node.role == "product":  # Its weights stay whole in any case.
                operands = [x for x in operands if x not in given] or operands
            is_expanded = node.is_in_table and all(x in tiled or 2 * x.size <= value.size for x in operands)
            is_reduced = any(x in tiled and x.size >= 2 * value.size for x in operands)
            if is_expanded and not is_reduced and node.name != "scatter-add":
                tiled[value] = value.nbytes
    # Arrays of one size are cut together, whatever their dtypes.
    widest: dict[int, int] = collections.defaultdict(int)
    for value, nbytes in tiled.items():
        widest[value.size] = max(widest[value.size], nbytes)
    return {x: widest[x.size] for x in tiled}
