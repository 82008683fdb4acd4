"""What a batch weighs, and each call's share of that."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from accumax._grad.calls import Calls
from accumax._grad.counting import Counter
from accumax._grad.examples import Examples
from accumax._split.slicing import Outputs
from accumax._util.checks import is_traced
from accumax._util.sharding import gather_all, vary, varying_axes
from accumax._util.sums import weighted
from accumax._util.trees import PyTree


class Weights(NamedTuple):
    """The weights of some calls."""

    total: Array  # Of the whole batch, on all devices. It is NaN if a weight or a count makes no sense.
    of_calls: Array  # Of each of this device's calls. All are NaN if the total is, and so count for nothing.
    # The loss is one scalar for the whole batch, so its gradient owes nothing to its count.
    is_lone_scalar: bool
    counter: Counter

    def share_of(self, weight: Array) -> Array:
        """Return what a call's loss is multiplied by, to give the sum of its terms."""
        floor = self.counter.floor
        return jnp.where(weight == 0, floor / self.counter.sharers, weight) if floor else weight

    def uncounted(self, means: Array, of_calls: Array, floor: float) -> Array:
        """Return what the calls that count nothing add to a metric, from each call's value and weight."""
        shares = jnp.where(of_calls == 0, floor / self.counter.sharers, 0)
        return weighted(means, shares).sum() / jnp.where(self.total == 0, floor, self.total)

    @property
    def in_a_window(self) -> Array:
        """What the mean of the whole batch is multiplied by. A batch that is refused adds nothing."""
        return jnp.where(self.total > 0, self.total, jnp.where(self.total == 0, self.counter.floor, 0))

    @property
    def denominator(self) -> Array:
        """What the weighted sum of the losses is divided by, to give their mean."""
        return jnp.where(self.total == 0, self.counter.floor or 1, self.total)

    def counts(self, weight: Array, losses: Array) -> Array:
        """Return whether a call counts. One that is all padding may have a loss and a gradient of 0/0."""
        return (self.total != 0) | ~jnp.isnan(losses) if self.is_lone_scalar else weight > 0


def weigh(calls: Calls, losses: PyTree, counter: Counter, streams: PyTree) -> Weights:
    """`losses` is the type of one call's losses, and `streams` are the key and the state that the loss gets."""
    axes, examples = calls.options.axes, calls.examples

    def count(batch: PyTree, _: Array | None = None) -> Array:
        return counter.count(batch, streams)

    def weight_of(part: Examples) -> Array:
        if not losses.ndim:
            weight = calls.run(count, part) if counter.needs_the_model else count(part.batch)
        elif part.weights is None:
            weight = jnp.asarray(float(part.size * math.prod(losses.shape[1:])), losses.dtype)
        else:
            weight = part.weights.sum().astype(losses.dtype) * float(math.prod(losses.shape[part.weights.ndim :]))
        return vary(weight.astype(losses.dtype), varying_axes(losses))

    def of_call(_: None, part: Examples, *__: PyTree) -> tuple[None, Outputs]:
        return None, Outputs(per_microbatch=weight_of(part)[None])

    own = weight_of(examples)
    of_calls = calls.scan(of_call, None, None)[1].per_microbatch if calls.are_several else own[None]
    if counter.is_of_data:
        own = _checked(own, of_calls, counter)
    if counter.is_of_data or examples.weights is not None:
        total = gather_all(jnp.where(examples.has_bad_weight, jnp.nan, own)[None], axes).sum()
    else:
        total = own * (lax.axis_size(axes) if axes else 1)
    is_lone_scalar = not (losses.ndim or axes or calls.are_several)
    if is_lone_scalar and counter.is_of_data and calls.loss.call.window == "single":
        # The window divides by what it has multiplied by. So where the count is of no use, any other number will do.
        total, counter = jnp.where(jnp.isnan(total), 1, total), dataclasses.replace(counter, floor=1)
    of_calls = jnp.where(jnp.isnan(total), jnp.nan, of_calls)
    return Weights(total, of_calls, is_lone_scalar, counter)


def _checked(whole: Array, parts: Array, counter: Counter) -> Array:
    """Return the count of a batch, or NaN if it is negative or is not the sum of the calls' counts."""
    adds_up = jnp.all(jnp.isfinite(parts) & (parts >= 0)) & jnp.isclose(parts.sum(), whole, rtol=1e-2, atol=0)
    if not (counter.is_read or is_traced(adds_up) or adds_up):
        raise ValueError(
            f"mean_over gave {whole} for the batch and {parts.tolist()} for its microbatches. It must count what "
            "the loss is a mean of, such as the real tokens, so that the parts add up to the whole."
        )
    return jnp.where(adds_up, parts.sum().astype(whole.dtype), jnp.nan)
