"""The two ways to call a function on a batch that is too large: once and split, or for each microbatch in turn."""

from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeVar

import jax
import numpy as np

from accumax._split.long_sums import scan_sums
from accumax._split.slicing import Microbatch, Microbatches, Outputs
from accumax._util.leading_axis import leading_size
from accumax._util.trees import PyTree

Carry = TypeVar("Carry")
Body: TypeAlias = Callable[[Carry, PyTree, PyTree, Microbatch], tuple[Carry, Outputs]]
"""From what is carried, a call's examples, its key and its place in the batch, to the next carry and its outputs."""


class Calling(Protocol):
    """All that `exact` decides about the calls."""

    is_exact: bool  # The results are those of the whole batch.

    def sizes(self, size: int | None) -> tuple[int | None, int | None]:
        """Return the most examples in one call, and in one microbatch of that call. None means all."""
        ...

    def keys(self, key: PyTree) -> tuple[PyTree, PyTree]:
        """Return the keys for scoring and for the gradient."""
        ...

    def key_of(self, call: Microbatch, key: PyTree) -> PyTree: ...


class AsOneBatch:
    is_exact = True

    def sizes(self, size: int | None) -> tuple[int | None, int | None]:
        return None, size

    def keys(self, key: PyTree) -> tuple[PyTree, PyTree]:
        # The gradient gets the key as it was given. The loss may split that too, but not as far as this.
        return jax.tree.map(lambda x: jax.random.fold_in(x, np.uint32(2**31)), key), key

    def key_of(self, call: Microbatch, key: PyTree) -> PyTree:
        return key


class InTurn:
    """Each microbatch is a batch of its own, with a key of its own."""

    is_exact = False

    def sizes(self, size: int | None) -> tuple[int | None, int | None]:
        return size, None

    def keys(self, key: PyTree) -> tuple[PyTree, PyTree]:
        scoring, gradient = (jax.tree.map(lambda x, i=i: jax.random.split(x)[i], key) for i in range(2))
        return scoring, gradient

    def key_of(self, call: Microbatch, key: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jax.random.fold_in(x, call.number), key)


def calling_for(exact: bool) -> Calling:
    return AsOneBatch() if exact else InTurn()


def calls_of(calling: Calling, batch: PyTree, size: int | None) -> Microbatches:
    """Return the parts of a batch that get a call each. A batch with no common axis is one part."""
    examples = leading_size(batch)
    return Microbatches(1, 1, 1) if examples is None else Microbatches.of(batch, examples, calling.sizes(size)[0])


def for_each_call(
    calling: Calling,
    calls: Microbatches,
    body: Body[Carry],
    carry: Carry,
    batch: PyTree,
    key: PyTree,
    is_sum: PyTree = False,
) -> tuple[Carry, Outputs]:
    """Run `body` for each call, and join its outputs. `is_sum` marks the parts of the carry that it only adds to."""

    def of_call(carry: Carry, call: Microbatch) -> tuple[Carry, Outputs]:
        return body(carry, call.of(batch) if calls.number > 1 else batch, calling.key_of(call, key), call)

    return scan_sums(calls, of_call, carry, is_sum)
