"""The plan: all that is decided about a batch before its first microbatch is differentiated."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.each import check_repeatable
from accumax._grad.examples import Cutter, Examples
from accumax._grad.loss import Inputs, Loss
from accumax._grad.model_state import check_counters
from accumax._grad.probe import Probe
from accumax._split.microbatches import Microbatch, Microbatches, Outputs
from accumax._util.averages import power_of_two_near
from accumax._util.checks import is_traced
from accumax._util.dtypes import is_inexact
from accumax._util.mesh_axes import Axes, gather_all, vary, varying_axes
from accumax._util.trees import PyTree, describe


class Plan(NamedTuple):
    loss: Loss
    examples: Examples
    microbatches: Microbatches
    cut: Cutter
    probe: Probe
    aux: AuxLayout
    weight: Array  # Of the whole batch, on all devices. NaN if a weight or a count makes no sense.

    @property
    def axes(self) -> Axes:
        return self.loss.call.options.axes

    @property
    def denominator(self) -> Array:
        """What the weighted sum of the gradients is divided by, to give their mean."""
        return jnp.where(self.weight == 0, 1, self.weight)

    @property
    def unit(self) -> Array:
        """What the weighted losses are kept in multiples of."""
        return power_of_two_near(jnp.where(self.weight > 0, self.weight, 1))

    def divisor(self, weight: Array) -> Array:
        """Return what a microbatch of this weight divides its weighted losses by, before they are differentiated.

        That is about the weight of the batch, so that the backward pass sees the cotangent that `jax.grad` of the whole
        mean would give it. In float16 that would underflow, so there it is about the microbatch's own weight.
        """
        weight = weight if self.probe.has_float16 else self.weight
        weight = lax.stop_gradient(jnp.where(weight > 0, weight, 1))
        # A power of two scales without rounding, even in bfloat16. A rule that is not linear needs the exact number.
        return weight if self.probe.has_own_backward_rule else power_of_two_near(weight)

    def weight_of(self, batch: PyTree, weights: Array | None, size: int) -> Array:
        """Return the weight of a microbatch. In a batch that is refused it is NaN, and so counts for nothing."""
        is_mean = self.loss.call.options.mean_over is not None
        weight = self.loss.count(batch) if is_mean else _weight_of_losses(self.probe, weights, size)
        return jnp.where(jnp.isnan(self.weight), jnp.nan, weight).astype(self.weight.dtype)


def make_plan(loss: Loss, examples: Examples, key: PyTree, state: PyTree) -> Plan:
    options = loss.call.options
    microbatches = examples.microbatches(options.microbatch_size)
    check_repeatable(microbatches, options.axes, loss.params, loss.call.args)
    cut, first = examples.cutter(microbatches.runs), microbatches.first
    sample = Inputs(cut(first)[0], first.own(key), state)
    probe = Probe.of(loss, sample)

    def aux_of(batch: PyTree) -> PyTree:
        return loss({}, sample._replace(batch=batch)).aux

    # Per-example results of several calls are joined, and those of an example of no weight are zeroed.
    is_joined = microbatches.number > 1 or loss.call.shares_out_batch or examples.weights is not None
    aux = AuxLayout.of(probe.types.aux, options.aux_reduction, probe.pooled_aux(sample.batch, options.axes))
    aux.check(probe.types.aux, sample.batch, aux_of, is_joined)
    if microbatches.number > 1:
        aux.warn_of_large_leaves(probe.types.aux, sample.batch)
    plan = Plan(loss, examples, microbatches, cut, probe, aux, _whole_weight(loss, examples, microbatches, probe))
    _check(plan, sample)
    return plan


def _weight_of_losses(probe: Probe, weights: Array | None, size: int) -> Array:
    """Return the total weight of the losses of `size` examples."""
    losses = probe.types.losses
    total = jnp.asarray(float(size), losses.dtype) if weights is None else weights.sum().astype(losses.dtype)
    total *= float(math.prod(losses.shape[1 if weights is None else weights.ndim :]))
    return vary(total, varying_axes(losses))


def _whole_weight(loss: Loss, examples: Examples, microbatches: Microbatches, probe: Probe) -> Array:
    axes, weight = loss.call.options.axes, _weight_of_losses(probe, examples.weights, examples.size)
    if callable(loss.call.options.mean_over):
        weight = _counted_weight(loss, examples, microbatches).astype(weight.dtype)
    elif examples.weights is None:
        return weight * (lax.axis_size(axes) if axes else 1)
    weight = jnp.where(examples.has_bad_weight, jnp.nan, weight)
    return gather_all(weight[None], axes).sum()


def _counted_weight(loss: Loss, examples: Examples, microbatches: Microbatches) -> Array:
    """Return what `mean_over` counts in the microbatches, or NaN if that is not what it counts in the batch."""

    def count(_: None, microbatch: Microbatch) -> tuple[None, Outputs]:
        return None, Outputs(per_microbatch=loss.count(microbatch.of(examples.batch))[None])

    whole, parts = loss.count(examples.batch), microbatches.scan(count, None)[1].per_microbatch
    adds_up = jnp.all(jnp.isfinite(parts) & (parts >= 0)) & jnp.isclose(parts.sum(), whole, rtol=1e-2, atol=0)
    if not is_traced(adds_up) and not adds_up:
        raise ValueError(
            f"mean_over gave {whole} for the batch and {parts.tolist()} for its microbatches. It must count what "
            "the loss is a mean of, such as the real tokens, so that the parts add up to the whole."
        )
    return jnp.where(adds_up, parts.sum(), jnp.nan)


def _check(plan: Plan, sample: Inputs) -> None:
    """Refuse a loss that these options would give a wrong gradient, state or metric."""
    probe, examples = plan.probe, plan.examples
    for path, param in plan.loss.trained.items():
        if axes := varying_axes(probe.types.losses) - varying_axes(param):
            raise ValueError(
                f"The losses vary along {sorted(map(str, axes))} and {describe(path)} does not, so JAX would add "
                "up the devices' mean gradients. Give batch_grad that axis_name; or, for each device's own "
                "gradient, pass jax.lax.pcast(params, axis_name, to='varying')."
            )
    if examples.coupled and plan.axes and not probe.has_collectives:
        raise ValueError(
            "With coupled=True and axis_name, each example would see only those of its own device. Leave "
            "axis_name out, or gather the others in loss_fn with jax.lax.all_gather."
        )
    if plan.axes and probe.traced and not probe.has_collectives:
        check_counters(probe.traced, sample.batch)
    shares_statistics = any(map(is_inexact, jax.tree.leaves(sample.state))) or (plan.axes and probe.has_collectives)
    if examples.has_stand_ins and plan.aux.counts_examples and shares_statistics:
        raise ValueError(
            "With weights= or select=, other examples stand in for those of no weight, and would count twice in "
            "the metrics of aux. Batch statistics rule out running the examples one by one to mend that. Return "
            "those metrics for each example, or use mean_over with a loss that masks its own padding."
        )
