"""Moving a slice of a large array up to its small operands, and the pad that is its gradient down past the products.

Tiles cut an axis alike in all the arrays that have it, so they cannot go through `logits[:, :-1]`. After this rewrite
the logits are computed from `hidden[:, :-1]`, and it is the gradient of `hidden` that is padded.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from accumax._jaxpr.interpreter import as_shape
from accumax._split.graph import Graph, Node, Value, given_values
from accumax._split.known import is_zero
from accumax._split.parts import bind_part
from accumax._split.slicing import Cut, Microbatch
from accumax._split.ways import WHOLE, Way, way_through

_MAX_PRODUCTS = 4  # That a slice is moved past.
_MAX_OVERLAP = 2.5  # All the slices of one array together may compute it so many times over.


class _Window(NamedTuple):
    """A stretch of an axis, or of the middle factor of one."""

    start: int
    length: int

    @property
    def as_microbatch(self) -> Microbatch:
        return Microbatch(0, self.start, self.length, 1)


class _Piece(NamedTuple):
    """A term of a value, which is zero outside a window. One with no window has the value's own shape."""

    value: Value
    cut: Cut | None = None
    window: _Window | None = None


def with_slices_moved(graph: Graph, limit: int) -> Graph | None:
    """Return a graph whose new nodes are functions, or None if there is no slice to move."""
    slices = [
        x for x in graph.nodes if x.name == "slice" and x.operands[0].nbytes > limit and _sliced_axis(x) is not None
    ]
    return _Mover(graph, limit, slices).rewritten() if slices else None


def _sliced_axis(node: Node) -> int | None:
    """Return the first axis of which a slice takes one stretch, and not all."""
    strides = node.eqn.params["strides"] or [1] * len(node.results[0].shape)
    lengths = zip(node.operands[0].shape, node.results[0].shape, strides, strict=True)
    return next((axis for axis, (old, new, stride) in enumerate(lengths) if 0 < new < old and stride == 1), None)


class _Mover:
    def __init__(self, graph: Graph, limit: int, slices: Sequence[Node]) -> None:
        self._graph, self._limit, self._given = graph, limit, given_values(graph)
        self._nodes: list[Node] = []
        self._parts: dict[tuple[Value, Cut, _Window], Value] = {}
        self._pieces: dict[Value, list[_Piece]] = {}
        self._least = max(x.operands[0].size for x in slices) / 4  # A value is large from so many elements.
        # These are the large values, and what follows from them with no product between, as the sums of a softmax do.
        self._near: set[Value] = set()
        for node in graph.nodes:
            follows = node.role != "product" and not self._near.isdisjoint(node.operands)
            self._near.update(x for x in node.results if node.is_in_table and (follows or self._is_large(x)))
        self._moved = self._worth_moving([x for x in slices if self._is_large(x.operands[0])])

    def _is_large(self, value: Value) -> bool:
        return value.size > self._least and value not in self._given

    def _worth_moving(self, slices: Sequence[Node]) -> dict[Node, tuple[Cut, _Window]]:
        """Choose the slices that lead up to a few products of small operands, which other slices seldom repeat."""
        found: dict[Node, tuple[Cut, _Window, set[Node]]] = {}
        shares: dict[Node, dict[_Window, float]] = collections.defaultdict(dict)
        for node in slices:
            axis = _sliced_axis(node) or 0
            window = _Window(node.eqn.params["start_indices"][axis], node.results[0].shape[axis])
            if (products := self._products_above(node.operands[0], Cut(axis))) is not None:
                found[node] = Cut(axis), window, products
                for product in products:
                    shares[product][window] = window.length / node.operands[0].shape[axis]
        repeated = {product for product, each in shares.items() if sum(each.values()) > _MAX_OVERLAP}
        return {node: (cut, window) for node, (cut, window, products) in found.items() if repeated.isdisjoint(products)}

    def _products_above(self, value: Value, cut: Cut) -> set[Node] | None:
        """Return the products that a slice would be moved past, or None if it ends at a large array or a weight."""
        products, seen, pending = set[Node](), {value}, [(value, cut)]
        while pending:
            value, cut = pending.pop()
            if not (value.node and (way := self._way_to(value, cut))):
                if value.size > self._least:
                    return None
                continue
            operands = [(x, kind) for x, kind in zip(value.node.operands, way.operands, strict=True) if kind != WHOLE]
            if value.node.role == "product":
                products.add(value.node)
                largest = max(value.node.operands, key=lambda x: x.size)
                # A slice of the vocabulary would copy the table, and tiles along the tokens go through it anyway.
                if largest in self._given and largest.nbytes > self._limit and largest in dict(operands):
                    return None
            pending += [(x, kind) for x, kind in operands if x not in seen and isinstance(kind, Cut)]
            seen.update(x for x, _ in operands)
        return products if len(products) <= _MAX_PRODUCTS else None

    def _way_to(self, value: Value, cut: Cut) -> Way | None:
        """Return how to compute just a part of a value, if that is better than to slice the whole."""
        node = value.node
        if node is None or value not in self._near:
            return None
        return way_through(node, len(node.operands) + node.results.index(value), cut)

    def rewritten(self) -> Graph | None:
        if not self._moved:
            return None
        for node in self._graph.nodes:
            if node in self._moved:
                self._move_up(node)
            elif pieces := self._pieces_of(node):
                self._move_down(node, pieces)
            else:
                self._nodes.append(node)
        return self._graph.with_nodes(self._nodes)

    def _move_up(self, node: Node) -> None:
        (cut, window), settings = self._moved[node], node.eqn.params
        part = self._part(node.operands[0], cut, window, node)
        starts, limits = list(settings["start_indices"]), list(settings["limit_indices"])
        starts[cut.axis], limits[cut.axis] = 0, window.length

        def other_axes(operands: Sequence[Array]) -> list[Array]:
            is_all = operands[0].shape == node.results[0].shape
            return list(operands) if is_all else [lax.slice(operands[0], starts, limits, settings["strides"])]

        self._nodes.append(Node.calling(other_axes, [part], node.results, node.scope, node))

    def _part(self, value: Value, cut: Cut, window: _Window, reader: Node) -> Value:
        """Return a window of a value, computed from windows of its operands as far up as it is large."""
        if (value, cut, window) in self._parts:
            return self._parts[value, cut, window]
        if value.node and value.scope is reader.scope and (way := self._way_to(value, cut)):
            part = self._on_window(value.node, way, window, {})[value.node.results.index(value)]
        else:
            part = Value(_type_of_part(value, cut, window), reader.scope)
            sliced = functools.partial(window.as_microbatch.part, cut=cut)
            self._nodes.append(
                Node.calling(lambda x: [sliced(jnp.asarray(x[0]))], [value], [part], reader.scope, reader)
            )
        if value.scope is reader.scope:
            self._parts[value, cut, window] = part
        return part

    def _on_window(self, node: Node, way: Way, window: _Window, given: dict[int, Value]) -> list[Value]:
        """Run a node on a window, and return its results. Some operands are `given` as that window already."""
        operands = [
            given.get(i) or (self._part(x, kind, window, node) if isinstance(kind, Cut) else x)
            for i, (x, kind) in enumerate(zip(node.operands, way.operands, strict=True))
        ]
        way = way._replace(results=[x if isinstance(x, Cut) else WHOLE for x in way.results])  # A sum keeps its dtype.
        types = [_type_of_part(x, kind, window) for x, kind in zip(node.results, way.results, strict=True)]
        results = [Value(x, node.scope) for x in types]
        run = functools.partial(bind_part, node, way, microbatch=window.as_microbatch)
        self._nodes.append(Node.calling(run, operands, results, node.scope, node))
        return results

    def _pieces_of(self, node: Node) -> list[_Piece]:
        """Return the result of a node as a sum of pieces, if it is the gradient of a slice or is linear in one."""
        if node.name == "pad":
            return self._pieces_of_pad(node)
        padded = [i for i, x in enumerate(node.operands) if x in self._pieces and x.scope is node.scope]
        if not padded or len(node.results) > 1:
            return []
        if node.role == "addition" and all(x.shape == node.results[0].shape for x in node.operands):
            return [piece for x in node.operands for piece in self._pieces.get(x, [_Piece(x)])]
        slot, positions = padded[0], range(len(node.operands))
        linear = next((positions[x] for x in node.traits.linear if slot in positions[x]), ())
        is_only_term = all(i == slot or is_zero(node.operands[i]) for i in linear)
        if not linear or len(padded) > 1 or not is_only_term or node.role == "transfer" or node.name == "gather":
            return []
        pieces = self._pieces[node.operands[slot]]
        ways = [x.cut and way_through(node, slot, x.cut) for x in pieces]
        if not all(way and "sum" not in way.operands for x, way in zip(pieces, ways, strict=True) if x.cut):
            return []
        return [self._through(node, slot, piece, way) for piece, way in zip(pieces, ways, strict=True)]

    def _pieces_of_pad(self, node: Node) -> list[_Piece]:
        """A pad is moved only if it undoes a slice that is. One of the forward pass may be added to a shifted copy."""
        edges, (operand, fill) = node.eqn.params["padding_config"], node.operands
        for moved, (cut, window) in self._moved.items():
            is_inverse = (operand.shape, node.results[0].shape) == (moved.results[0].shape, moved.operands[0].shape)
            if is_inverse and is_zero(fill) and tuple(edges[cut.axis][::2]) == (window.start, 0):
                others = [(0, 0, 0) if axis == cut.axis else x for axis, x in enumerate(edges)]

                def other_axes(
                    operands: Sequence[Array], others: Sequence[tuple[int, int, int]] = others
                ) -> list[Array]:
                    return [lax.pad(operands[0], operands[1], others) if any(map(any, others)) else operands[0]]

                part = Value(_type_of_part(node.results[0], cut, window), node.scope)
                self._nodes.append(Node.calling(other_axes, node.operands, [part], node.scope, node))
                return [_Piece(part, cut, window)]
        return []

    def _through(self, node: Node, slot: int, piece: _Piece, way: Way | None) -> _Piece:
        if not (way and piece.window):
            self._nodes.append(node.copy([piece.value if i == slot else x for i, x in enumerate(node.operands)]))
            return _Piece(self._nodes[-1].results[0])
        (result,) = self._on_window(node, way, piece.window, {slot: piece.value})
        return _Piece(result, kind, piece.window) if isinstance(kind := way.results[0], Cut) else _Piece(result)

    def _move_down(self, node: Node, pieces: Sequence[_Piece]) -> None:
        """Put the sum of a node's pieces in its place. That is dropped again if all its readers take the pieces."""
        (result,) = node.results

        def joined(operands: Sequence[Array]) -> list[Array]:
            terms = [_padded(x, piece, result.shape) for x, piece in zip(operands, pieces, strict=True)]
            return [functools.reduce(lax.add, terms)]

        self._nodes.append(Node.calling(joined, [x.value for x in pieces], [result], node.scope, node))
        if any(x.window for x in pieces) and (node.role != "product" or self._is_large(result)):
            self._pieces[result] = list(pieces)


def _type_of_part(value: Value, kind: object, window: _Window) -> object:
    shape = window.as_microbatch.shape_of(value.shape, kind) if isinstance(kind, Cut) else value.shape
    return as_shape(value.type).update(shape=shape)


def _padded(x: Array, piece: _Piece, shape: tuple[int, ...]) -> Array:
    if not (piece.cut and piece.window):
        return x
    cut, (start, length), factors = piece.cut, piece.window, piece.cut.as_factors(x)
    after = shape[cut.axis] // (cut.outer * cut.inner) - start - length
    edges = [(start, after, 0) if axis == cut.axis + 1 else (0, 0, 0) for axis in range(factors.ndim)]
    return cut.as_axis(lax.pad(factors, jnp.zeros_like(factors, shape=()), edges))
