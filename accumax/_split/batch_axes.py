"""Which arrays of a batch have an axis of examples: those that are as long along it as the largest array."""

import math
from collections.abc import Iterable
from typing import Protocol, TypeVar


class HasShape(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Leaf = TypeVar("Leaf", bound=HasShape)


def largest_of(leaves: Iterable[Leaf]) -> Leaf:
    return max(leaves, key=lambda x: (math.prod(x.shape), len(x.shape)))


def length_along(leaf: HasShape, axis: int) -> int | None:
    return leaf.shape[axis] if -len(leaf.shape) <= axis < len(leaf.shape) else None


def axis_of_examples(leaf: HasShape, axis: int, examples: int) -> int | None:
    """Return `axis`, counted from the front, if the leaf has that many entries along it."""
    return axis % len(leaf.shape) if length_along(leaf, axis) == examples else None
