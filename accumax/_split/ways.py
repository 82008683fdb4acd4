"""The ways in which one node can run on a microbatch, from the groups of axes that the table gives it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeGuard, cast

from accumax._jaxpr.axes import Combination, Factor, Group, Place, in_blocks
from accumax._jaxpr.calls import Scan
from accumax._jaxpr.interpreter import as_shape
from accumax._jaxpr.primitives import groups
from accumax._split.graph import LINKS, Node, Value
from accumax._split.kernels import kernel_groups
from accumax._split.known import counts_along
from accumax._split.sinks import carries_only_sums
from accumax._split.slicing import Cut
from accumax._util.dtypes import casts_only_round
from accumax._util.sharding import as_axes, device_count, typed_spec

Kind: TypeAlias = Literal["whole"] | Cut | Combination
"""What a microbatch has of a value: all of it, its own part, or one term of a sum, a maximum or a minimum."""

WHOLE: Kind = "whole"


class Way(NamedTuple):
    """How a node runs on one microbatch."""

    operands: Sequence[Kind]
    results: Sequence[Kind]
    column: int | None = None  # Of the indices of a gather or a scatter: the one that counts the examples.


def way_through(node: Node, slot: int, cut: Cut) -> Way | None:
    """Return the way in which a node runs if this one of its operands, or of the results after them, is cut so."""
    for group in _groups_of(node):
        own = group.places[slot]
        if not _spans(own, cut) or cut.inner % own.after:
            continue
        if group.column is not None and not counts_along(node.operands[1], cast(int, group.operands[1]), group.column):
            continue
        # This is where the examples are within the group's own index, and so within each array that has it.
        outer, inner = cut.outer // own.before, cut.inner // own.after
        kinds: list[Kind] = []
        for place in group.places:
            is_cut = isinstance(place, Factor)
            kinds.append(Cut(int(place.axis), outer * place.before, inner * place.after) if is_cut else place or WHOLE)
        if all(map(keeps_shards, [*node.operands, *node.results], kinds)):
            return Way(kinds[: len(node.operands)], kinds[len(node.operands) :], group.column)
    return None


def _spans(place: Place, cut: Cut) -> TypeGuard[Factor]:
    """Return whether a place is on the axis of the examples, and takes in every one of them."""
    return isinstance(place, Factor) and place.axis == cut.axis and place.before > 0 and cut.outer % place.before == 0


def examples_in_a_block(node: Node, slot: int, cut: Cut) -> int:
    """Return how many consecutive examples a node that has no way must get together to have one, or else 1.

    That is so for a kernel that works on blocks of 128 rows, or for `x.reshape(-1, 8, width)`.
    """
    for group in _groups_of(node):
        own = group.places[slot]
        if _spans(own, cut):
            return own.after // math.gcd(own.after, cut.inner)
    return 1


def keeps_shards(value: Value, kind: Kind) -> bool:
    """Under explicit axes, a part must take as much from one device as from another."""
    if not isinstance(kind, Cut):
        return True
    if value.type.sharding.mesh.empty:
        return kind.outer > 0
    spec = typed_spec(as_shape(value.type))
    return kind.outer > 0 and kind.outer % device_count(value.type.sharding.mesh, as_axes(spec[kind.axis])) == 0


def _groups_of(node: Node) -> Iterable[Group]:
    if node.has_effect or node.function:
        return ()
    if node.name in LINKS:
        return _link_groups(node)
    if scan := Scan.of(node.eqn):
        return _map_groups(node, scan)
    return kernel_groups(node.eqn) if node.name == "pallas_call" else groups(node.eqn)


def _link_groups(node: Node) -> Iterator[Group]:
    operands, results = ([x.shape for x in side] for side in (node.operands, node.results))
    # Only a scan's links change the rank, by the leading axis of its trips.
    for axis in range(rank := min(len(operands[0]), len(results[0]))):
        if node.scope.name == "shard_map":
            yield in_blocks(operands, results, axis)
        elif node.scope.name == "while":  # Under `vmap`, its test has the leading axes of what it carries.
            yield Group([axis, axis, axis if axis < len(operands[2]) else None], [axis, axis])
        else:
            yield Group([axis + len(x) - rank for x in operands], [axis + len(x) - rank for x in results])


def _map_groups(node: Node, scan: Scan) -> Iterator[Group]:
    """A scan that carries nothing but sums, such as `lax.map` and its gradient, can run on a part of its trips."""
    if carries_only_sums(scan):
        places: dict[int, Place] = {**dict.fromkeys(scan.scanned, 0), **dict.fromkeys(scan.carried, "sum")}
        results: list[Place] = ["sum" if i < len(scan.carried) else 0 for i in range(len(node.results))]
        yield Group([places.get(i) for i in range(len(node.operands))], results)


def passes_terms_on(node: Node, operand: int, is_eager: bool) -> Sequence[int]:
    """Return the operands, this one among them, whose terms a node turns into a term of its results.

    Return none to complete the sum first. Unless it is eager, a term passes only nodes that cost next to nothing.
    """
    positions, types = range(len(node.operands)), [x.type for x in (*node.operands, *node.results)]
    if node.name == "carry":
        is_tested_apart = any(x.shape for x in node.operands[2:])  # As in a while loop under `vmap`.
        return (0, 1) if operand < 2 and not is_tested_apart else ()
    if node.name in LINKS:
        return positions if node.name == "leave" else ()
    linear = next((positions[x] for x in node.traits.linear if operand in positions[x]), ())
    if node.role == "addition":
        return linear
    if not casts_only_round(x.dtype for x in [*(types[i] for i in linear), types[-1]]):
        return ()
    if node.name == "reduce_scatter":  # It leaves each device a smaller sum to keep.
        return linear
    if node.role in ("product", "transfer") or node.name == "gather":  # A gather may fill in what is out of range.
        return ()
    is_narrowing = types[-1].dtype.itemsize < types[0].dtype.itemsize
    is_free = node.role == "view" and node.name != "broadcast_in_dim" and not is_narrowing
    return linear if is_eager or is_free else ()
