"""The plan: how the loss is called on one device's examples."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.call import Options
from accumax._grad.counting import Counter
from accumax._grad.examples import Examples, with_stand_ins, without_nan_padding
from accumax._grad.loss import Loss
from accumax._grad.refusals import check_devices_are_named, check_metrics_can_be_rerun, check_repeatable
from accumax._grad.study import Study
from accumax._jaxpr.interpreter import READS_VALUES
from accumax._split.long_sums import scan_sums
from accumax._split.primitive import Split, UsesRefs, split_call
from accumax._split.slicing import Microbatch, Microbatches, Outputs
from accumax._util.checks import is_traced
from accumax._util.leading_axis import leading_size
from accumax._util.sharding import Axes, gather_all, vary, varying_axes
from accumax._util.sums import Sum
from accumax._util.trees import PyTree

Carry = TypeVar("Carry")


def calls_for(examples: Examples, size: int | None, exact: bool) -> Microbatches:
    """An exact gradient is one call of the loss, which is split. With `exact=False`, each microbatch is a call."""
    if leading_size(examples.batch) is None:
        return Microbatches(1, 1, 1)
    return Microbatches.of(examples.batch, examples.size, None if exact else size)


@dataclasses.dataclass(frozen=True, eq=False)
class CallPlan:
    """Some examples, and how the loss is called on them."""

    loss: Loss
    study: Study
    examples: Examples
    size: int | None  # The most examples at a time.
    sees_padding: bool  # The examples see each other, so the loss gets those of no weight too.
    counter: Counter
    streams: PyTree  # The key and the state.

    @property
    def options(self) -> Options:
        return self.loss.call.options

    @property
    def axes(self) -> Axes:
        return self.options.axes

    @property
    def calls(self) -> Microbatches:
        return calls_for(self.examples, self.size, self.options.exact)

    @property
    def split_size(self) -> int | None:
        """Of the microbatches that one call is split into, if it is."""
        return self.size if self.options.exact and self.size and self.size < self.examples.size else None

    @property
    def has_stand_ins(self) -> bool:
        return self.examples.weights is not None and not self.sees_padding and self.examples.size > 0

    @property
    def _has_stand_ins_in_turn(self) -> bool:
        """Calls whose statistics are their own need stand-ins that are spread over all their examples."""
        options = self.options
        return self.has_stand_ins and (not options.exact or (options.has_state and options.select is not None))

    def check(self) -> None:
        """Refuse a loss that these calls would give a wrong gradient, state or metric."""
        loss, study, in_a_loop = self.loss, self.study, self.calls.number > 1
        check_repeatable(study, loss.params, self.axes, in_a_loop=in_a_loop, on_all_devices=loss.call.shares_out_batch)
        check_devices_are_named(study, loss.trained)
        if in_a_loop or self.split_size:
            self.aux.warn_of_large_leaves(study.types.aux, study.batch)
        if self.reruns_for_metrics:
            check_metrics_can_be_rerun(study)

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

        def of_call(carry: Carry, call: Microbatch) -> tuple[Carry, Outputs]:
            batch, weights = whole.batch, whole.weights
            if self.calls.number > 1:
                batch, weights = call.of((batch, weights))
            if self._has_stand_ins_in_turn and weights is not None:
                batch = with_stand_ins(batch, weights, spare, call.runs)
            part = Examples(batch, call.size, weights, spare=spare)
            return body(carry, part, key if self.options.exact else call.own(key), call.number)

        return scan_sums(self.calls, of_call, carry, is_sum)

    def run(self, fn: Callable[[PyTree, Array | None], PyTree], part: Examples, sums: Sequence[Sum] = ()) -> PyTree:
        """Return `fn(batch, weights)` for one call, split. With `sums`, its first result is a list to add to them."""

        def of_shown(given: tuple[PyTree, Array | None]) -> PyTree:
            batch, weights = given
            if weights is not None and self.sees_padding and part.size:
                batch = without_nan_padding(batch, weights)
            elif weights is not None and self.has_stand_ins and not self._has_stand_ins_in_turn:
                batch = with_stand_ins(batch, weights, part.spare, None)
            return fn(batch, weights)

        given, size, limit = (part.batch, part.weights), self.split_size, self.options.max_array_bytes
        if sums or size or limit:
            with contextlib.suppress(*READS_VALUES, UsesRefs):  # Such a loss is called whole.
                axes = (0 if size else None,) * len(jax.tree.leaves(given))
                return split_call(of_shown, given, Split(axes, size, limit), sums)
        result = of_shown(given)
        return ([x.plus(term) for x, term in zip(sums, result[0], strict=True)], *result[1:]) if sums else result

    @property
    def is_lone_scalar(self) -> bool:
        """Whether the loss is one scalar for the whole batch. Its gradient then owes nothing to its count."""
        return not (self.study.types.losses.ndim or self.axes) and self.calls.number == 1

    @functools.cached_property
    def aux(self) -> AuxLayout:
        call = self.loss.call
        reasons = {"axis_name": call.shares_out_batch or self.axes, "exact=False": self.calls.number > 1}
        reasons["select=" if call.options.select else "weights="] = self.examples.weights is not None
        return AuxLayout.of(call, self.study, next((name for name, given in reasons.items() if given), ""))

    @property
    def reruns_for_metrics(self) -> bool:
        """Whether a stand-in would count twice in a metric, unless the examples ran again one by one."""
        return self.has_stand_ins and self.aux.counts_examples

    @functools.cached_property
    def weight(self) -> Array:
        """Of the whole batch, on all devices. It is NaN if a weight or a count makes no sense."""
        weight = self._own_weight
        if self.counter.is_of_data:
            weight = self._checked(weight)
        elif self.examples.weights is None:
            return weight * (lax.axis_size(self.axes) if self.axes else 1)
        return gather_all(jnp.where(self.examples.has_bad_weight, jnp.nan, weight)[None], self.axes).sum()

    @property
    def denominator(self) -> Array:
        """What the weighted sum of the losses is divided by, to give their mean."""
        return jnp.where(self.weight == 0, self.floor or 1, self.weight)

    @property
    def floor(self) -> float:
        """What a device's loss is multiplied by if its count is 0, as for images with no box but a background loss."""
        return self.counter.floor if self.axes else 0

    @functools.cached_property
    def _own_weight(self) -> Array:
        return self._weigh(self.examples)

    def weight_of(self, part: Examples) -> Array:
        """Return the total weight of the losses of one call."""
        return self._own_weight if self.calls.number == 1 else self._weigh(part)

    def _count(self, part: Examples) -> Array:
        def count(batch: PyTree, _: Array | None = None) -> Array:
            return self.counter.count(batch, self.streams)

        return self.run(count, part) if self.counter.needs_the_model else count(part.batch)

    def _weigh(self, part: Examples) -> Array:
        losses, weights = self.study.types.losses, part.weights
        if not losses.ndim:
            total = self._count(part)
        elif weights is None:
            total = jnp.asarray(float(part.size * math.prod(losses.shape[1:])), losses.dtype)
        else:
            total = weights.sum().astype(losses.dtype) * float(math.prod(losses.shape[weights.ndim :]))
        return vary(total.astype(losses.dtype), varying_axes(losses))

    def _checked(self, whole: Array) -> Array:
        """Return the count of a batch, or NaN if it is negative or is not the sum of the calls' counts."""

        def count(_: None, part: Examples, *__: PyTree) -> tuple[None, Outputs]:
            return None, Outputs(per_microbatch=self._count(part)[None])

        parts = whole[None] if self.calls.number == 1 else self.scan(count, None, None)[1].per_microbatch
        adds_up = jnp.all(jnp.isfinite(parts) & (parts >= 0)) & jnp.isclose(parts.sum(), whole, rtol=1e-2, atol=0)
        if not (self.counter.is_read or is_traced(adds_up) or adds_up):
            raise ValueError(
                f"mean_over gave {whole} for the batch and {parts.tolist()} for its microbatches. It must count what "
                "the loss is a mean of, such as the real tokens, so that the parts add up to the whole."
            )
        return jnp.where(adds_up, parts.sum().astype(whole.dtype), jnp.nan)
