"""The plan: how the loss is called on one device's examples."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.call import Options
from accumax._grad.examples import Examples, with_stand_ins, without_nan_padding
from accumax._grad.loss import Loss
from accumax._grad.refusals import check_repeatable, has_statistics
from accumax._grad.study import Study
from accumax._split.microbatches import Microbatch, Microbatches, Outputs
from accumax._split.primitive import Split, Staged, uses_refs
from accumax._util.checks import is_traced
from accumax._util.leading_axis import leading_size
from accumax._util.mesh_axes import Axes, gather_all, vary, varying_axes
from accumax._util.sums import Sum
from accumax._util.trees import Path, PyTree, describe

Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True, eq=False)
class Calls:
    """An exact gradient is one call of the loss, which is split. With `exact=False`, each microbatch is a call."""

    examples: Examples
    microbatches: Microbatches  # One for each call.
    size: int | None  # Of the microbatches that one call is split into.
    sees_padding: bool  # The examples see each other, so the loss gets those of no weight too.
    options: Options

    @classmethod
    def of(cls, examples: Examples, size: int | None, options: Options, sees_padding: bool) -> "Calls":
        if leading_size(examples.batch) is None:
            return cls(examples, Microbatches(1, 1, 1), None, sees_padding, options)
        microbatches = Microbatches.of(examples.batch, examples.size, None if options.exact else size)
        is_split = options.exact and size is not None and size < examples.size
        return cls(examples, microbatches, size if is_split else None, sees_padding, options)

    @property
    def has_stand_ins(self) -> bool:
        return self.examples.weights is not None and not self.sees_padding and self.examples.size > 0

    def scan(
        self, body: Callable[[Carry, "Part"], tuple[Carry, Outputs]], carry: Carry, key: PyTree
    ) -> tuple[Carry, Outputs]:
        """Run `body` for each call, and join its outputs."""
        examples, options = self.examples, self.options
        spare = examples.spare if self.has_stand_ins else None
        # Calls whose statistics are their own need stand-ins that are spread over all their examples.
        in_turn = self.has_stand_ins and (not options.exact or (options.has_state and options.select is not None))

        def shown(batch: PyTree, weights: Array | None) -> PyTree:
            if weights is None or in_turn or not examples.size:
                return batch
            return (
                without_nan_padding(batch, weights)
                if self.sees_padding
                else with_stand_ins(batch, weights, spare, None)
            )

        def of_microbatch(carry: Carry, microbatch: Microbatch) -> tuple[Carry, Outputs]:
            batch, weights = examples.batch, examples.weights
            if self.microbatches.number > 1:
                batch, weights = microbatch.of((batch, weights))
            if in_turn and weights is not None:
                batch = with_stand_ins(batch, weights, spare, microbatch.runs)
            own_key = key if options.exact else microbatch.own(key)
            split = Split((), self.size, options.max_array_bytes)
            return body(carry, Part(batch, weights, own_key, microbatch, shown, split))

        return self.microbatches.scan(of_microbatch, carry)


class Part(NamedTuple):
    """The examples of one call."""

    batch: PyTree
    weights: Array | None
    key: PyTree
    microbatch: Microbatch
    shown: Callable[[PyTree, Array | None], PyTree]  # From those two to the batch that the loss sees.
    split: Split

    def run(self, fn: Callable[[PyTree, Array | None], PyTree], sums: Mapping[Path, Sum] | None = None) -> PyTree:
        """Return `fn(batch, weights)`, split. If there are `sums`, its first result is a dict that is added to them."""

        def of_shown(given: PyTree) -> PyTree:
            return fn(self.shown(*given), given[1])

        given, sums = (self.batch, self.weights), sums or {}
        if sums or self.split.size or self.split.max_array_bytes:
            # A loss that reads values, as one may outside `jit`, or that writes to a ref, is called whole.
            with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                if not uses_refs((staged := Staged.of(of_shown, given)).program):
                    split = dataclasses.replace(self.split, axes=(0 if self.split.size else None,) * len(staged.batch))
                    positions = staged.as_results(itertools.count())
                    return staged.run(split, {positions[0][path]: x for path, x in sums.items()})
        result = of_shown(given)
        return (
            (result[0] | {path: x.plus(result[0][path]) for path, x in sums.items()}, *result[1:]) if sums else result
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    loss: Loss
    calls: Calls
    study: Study

    @property
    def axes(self) -> Axes:
        return self.loss.call.options.axes

    @property
    def is_lone_scalar(self) -> bool:
        """Whether the loss is one scalar for the whole batch. Its gradient then owes nothing to `mean_over`."""
        return not (self.study.types.losses.ndim or self.axes) and self.calls.microbatches.number == 1

    @functools.cached_property
    def aux(self) -> AuxLayout:
        call, calls = self.loss.call, self.calls
        reasons = {"axis_name": call.shares_out_batch or self.axes, "exact=False": calls.microbatches.number > 1}
        reasons["select=" if call.options.select else "weights="] = calls.examples.weights is not None
        return AuxLayout.of(call, self.study, next((name for name, given in reasons.items() if given), ""))

    @functools.cached_property
    def weight(self) -> Array:
        """Of the whole batch, on all devices. NaN if a weight or a count makes no sense."""
        examples = self.calls.examples
        weight = self.weight_of(examples.batch, examples.weights, examples.size)
        if callable(self.loss.call.options.mean_over):
            weight = self._checked(weight)
        elif examples.weights is None:
            return weight * (lax.axis_size(self.axes) if self.axes else 1)
        return gather_all(jnp.where(examples.has_bad_weight, jnp.nan, weight)[None], self.axes).sum()

    @property
    def denominator(self) -> Array:
        """What the weighted sum of the losses is divided by, to give their mean."""
        return jnp.where(self.weight == 0, 1, self.weight)

    def weight_of(self, batch: PyTree, weights: Array | None, size: int) -> Array:
        """Return the total weight of the losses of some examples."""
        losses = self.study.types.losses
        if not losses.ndim:
            return vary(self.loss.count(batch).astype(losses.dtype), varying_axes(losses))
        total = jnp.asarray(float(size), losses.dtype) if weights is None else weights.sum().astype(losses.dtype)
        return vary(
            total * float(math.prod(losses.shape[1 if weights is None else weights.ndim :])), varying_axes(losses)
        )

    def _checked(self, whole: Array) -> Array:
        """Return what `mean_over` counts in a batch, or NaN if that is not the sum of what it counts in the calls."""

        def count(_: None, part: Part) -> tuple[None, Outputs]:
            return None, Outputs(per_microbatch=self.loss.count(part.batch)[None])

        parts = self.calls.scan(count, None, None)[1].per_microbatch
        adds_up = jnp.all(jnp.isfinite(parts) & (parts >= 0)) & jnp.isclose(parts.sum(), whole, rtol=1e-2, atol=0)
        if not is_traced(adds_up) and not adds_up:
            raise ValueError(
                f"mean_over gave {whole} for the batch and {parts.tolist()} for its microbatches. It must count what "
                "the loss is a mean of, such as the real tokens, so that the parts add up to the whole."
            )
        return jnp.where(adds_up, parts.sum().astype(whole.dtype), jnp.nan)


def make_plan(loss: Loss, calls: Calls, study: Study) -> Plan:
    """Return the plan, or refuse a loss that these options would give a wrong gradient, state or metric."""
    plan, in_a_loop = Plan(loss, calls, study), calls.microbatches.number > 1
    check_repeatable(study, loss.params, plan.axes, in_a_loop=in_a_loop, on_all_devices=loss.call.shares_out_batch)
    for path, param in loss.trained.items():
        if axes := varying_axes(study.types.losses) - varying_axes(param):
            raise ValueError(
                f"The losses vary along {sorted(map(str, axes))} and {describe(path)} does not, so JAX would add "
                "up the devices' mean gradients. Give batch_grad that axis_name; or, for each device's own "
                "gradient, pass jax.lax.pcast(params, axis_name, to='varying')."
            )
    if in_a_loop or calls.size:
        plan.aux.warn_of_large_leaves(study.types.aux, study.batch)
    if (
        calls.has_stand_ins
        and plan.aux.counts_examples
        and (has_statistics(study) or (plan.axes and study.has_collectives))
    ):
        raise ValueError(
            "With weights= or select=, other examples stand in for those of no weight, and would count twice in "
            "the metrics of aux. Batch statistics rule out running the examples one by one to mend that. Return "
            "those metrics for each example, or use a scalar loss that masks its own padding."
        )
    _ = plan.weight, plan.aux  # Both are needed inside loops, and must not be traced there first.
    return plan
