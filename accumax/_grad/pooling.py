"""From the totals of each device to what `GradInfo` says of the whole batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accumax._grad.choosing import Choice
from accumax._grad.model_state import shared_state
from accumax._grad.plan import Plan
from accumax._grad.summing import PerExample, Totals
from accumax._mining.selectors import Selection
from accumax._sparse.row_sparse import sum_over_devices
from accumax._util.averages import average
from accumax._util.mesh_axes import gather_all
from accumax._util.trees import PyTree


class Summary(NamedTuple):
    """What all devices agree on."""

    loss: Array
    weight: Array
    aux: PyTree  # The metrics, with None for each per-example leaf.
    selection: Selection | None
    state: PyTree


def pool(plan: Plan, choice: Choice, totals: Totals) -> tuple[Summary, PerExample]:
    """Return the summary, and the per-example results: of this device's examples, or of all the chosen."""
    axes, state, per_example = plan.axes, totals.state, choice.in_order(totals.per_example)
    own = totals.per_microbatch._replace(metrics=plan.aux.counted_once(totals.per_microbatch.metrics))
    # Gathering these few numbers leaves a call that closes no window with no all-reduce.
    parts = jax.tree.map(lambda x: gather_all(x, axes), own)
    loss = jnp.where(choice.has_diverged, jnp.nan, average(parts.loss.sum(), plan.weight / plan.unit))
    metrics = plan.aux.reduce(parts.metrics, parts.weight, only_weighted=plan.examples.has_stand_ins)
    if axes:
        state = shared_state(state, plan.loss.call.state, own.weight.sum(), plan.weight, axes)
        if choice.selection is not None:  # A chosen example is zeros on every device but its own.
            per_example = sum_over_devices(per_example, axes)
    aux = plan.aux.join(dict.fromkeys(per_example.aux) | metrics)
    return Summary(loss, plan.weight, aux, choice.selection, state), per_example
