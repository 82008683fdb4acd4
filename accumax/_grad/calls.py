"""How the loss is called on one device's examples."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from accumax._grad.call import Options
from accumax._grad.calling import calls_of, for_each_call
from accumax._grad.examples import Examples, with_stand_ins, without_nan_padding
from accumax._grad.loss import Loss
from accumax._jaxpr.interpreter import READS_VALUES
from accumax._split.slicing import Microbatch, Microbatches, Outputs
from accumax._split.split_call import Split, UsesRefs, split_call
from accumax._util.sums import Sum
from accumax._util.trees import PyTree

Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True, eq=False)
class Calls:
    """Some examples, and the calls of the loss on them: one that is split, or with `exact=False` several."""

    loss: Loss
    examples: Examples
    size: int | None  # The most examples at a time.
    sees_padding: bool  # The examples see each other, so the loss gets those of no weight too.

    @property
    def options(self) -> Options:
        return self.loss.call.options

    @functools.cached_property
    def parts(self) -> Microbatches:
        return calls_of(self.options.calling, self.examples.batch, self.size)

    @property
    def are_several(self) -> bool:
        return self.parts.number > 1

    @property
    def split_size(self) -> int | None:
        """The size of the microbatches that one call is split into, if it is."""
        size = self.options.calling.sizes(self.size)[1]
        return size if size and size < self.examples.size else None

    @property
    def has_stand_ins(self) -> bool:
        return self.examples.weights is not None and not self.sees_padding and self.examples.size > 0

    @property
    def _spreads_stand_ins(self) -> bool:
        """A call that takes statistics of its own needs stand-ins that are spread over all its examples."""
        options = self.options
        has_own_statistics = not options.calling.is_exact or (options.has_state and options.select is not None)
        return self.has_stand_ins and has_own_statistics

    def scan(
        self,
        body: Callable[[Carry, Examples, PyTree, ArrayLike], tuple[Carry, Outputs]],
        carry: Carry,
        key: PyTree,
        is_sum: PyTree = False,
    ) -> tuple[Carry, Outputs]:
        """Run `body(carry, examples, key, number)` for each call, and join its outputs."""
        whole = self.examples
        spare = whole.first_with_weight() if self.has_stand_ins else None

        def of_call(carry: Carry, given: PyTree, key: PyTree, call: Microbatch) -> tuple[Carry, Outputs]:
            batch, weights = given
            if self._spreads_stand_ins:
                batch = with_stand_ins(batch, weights, spare, call.runs)
            return body(carry, Examples(batch, call.size, weights, spare=spare), key, call.number)

        given = whole.batch, whole.weights
        return for_each_call(self.options.calling, self.parts, of_call, carry, given, key, is_sum)

    def run(self, fn: Callable[[PyTree, Array | None], PyTree], part: Examples, sums: Sequence[Sum] = ()) -> PyTree:
        """Return `fn(batch, weights)` for one call, split. With `sums`, its first result is a list to add to them."""

        def of_shown(given: tuple[PyTree, Array | None]) -> PyTree:
            batch, weights = given
            if weights is not None and self.sees_padding and part.size:
                batch = without_nan_padding(batch, weights)
            elif weights is not None and self.has_stand_ins and not self._spreads_stand_ins:
                batch = with_stand_ins(batch, weights, part.spare, None)
            return fn(batch, weights)

        given, size, limit = (part.batch, part.weights), self.split_size, self.options.max_array_bytes
        if sums or size or limit or self.options.remat:
            with contextlib.suppress(*READS_VALUES, UsesRefs):  # Such a loss is called whole.
                axes = (0 if size else None,) * len(jax.tree.leaves(given))
                return split_call(of_shown, given, Split(axes, size, limit, self.options.remat), sums)
        result = of_shown(given)
        if not sums:
            return result
        terms, *others = result
        return [total.plus(term) for total, term in zip(sums, terms, strict=True)], *others
