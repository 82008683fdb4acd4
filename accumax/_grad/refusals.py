"""Refusing a loss whose parts would not add up to the large batch.

A window, an `axis_name` and `select=` join results that were computed apart, which no splitter can make exact. So does
`exact=False`, but there the user has asked for it.
"""

import jax.numpy as jnp

from accumax._grad.call import GradCall
from accumax._grad.plan import CallPlan
from accumax._grad.study import Study
from accumax._sparse.gradients import refuse_overwritten
from accumax._split.forms import Form
from accumax._split.graph import at_line
from accumax._util.dtypes import is_inexact
from accumax._util.sharding import Axes, varying_axes
from accumax._util.trees import PyTree, describe, flatten_named

_OWN_BATCH = "To make each call a batch of its own, pass coupled=True or exact=False."


def check_loss(call: GradCall, study: Study) -> None:
    options, joined_by, losses = call.options, call.joined_by, study.types.losses
    if not losses.ndim and options.mean_over is None and (joined_by or not options.exact):
        raise ValueError(
            f"loss_fn returns a scalar, and {joined_by or 'exact=False'} must know what each one weighs. Say what it "
            'is a mean of: mean_over="examples", or a function that counts the tokens of a batch. Or return a loss '
            "for each example."
        )
    if options.coupled and options.axes and not study.has_collectives:
        raise ValueError(
            "With coupled=True and axis_name, each example would see only those of its own device. Leave "
            "axis_name out, or gather the others in loss_fn with jax.lax.all_gather."
        )
    if not (joined_by and (form := study.form)):
        return
    if options.mean_over == "examples" and form.kind == "total" and form.degree == 1 and study.knows_degrees:
        raise ValueError(
            f'mean_over="examples", but loss_fn returns a sum over them, of which {joined_by} would take a mean. '
            "Divide it by the number of examples, and multiply the learning rate if you want the sum's scale."
        )
    if options.coupled or not options.exact or study.has_statistics:  # Each call is a batch of its own.
        return
    if form.kind in ("met", "max", "min") or (losses.ndim and not form.is_separate):
        raise ValueError(
            f"The examples of the loss meet{at_line(form.meeting)}, other than in one mean, so with {joined_by} it "
            "would not be the loss of the large batch. For that, leave it out, and give batch_grad the whole batch "
            f"and a microbatch_size. {_OWN_BATCH}"
        )
    if losses.ndim and form.kind == "own" and not form.is_per_example:
        raise ValueError(
            f"The leading axis of the losses, of shape {losses.shape}, is not the examples, which {joined_by} takes "
            "it for. Put the examples first."
        )
    if not losses.ndim:
        _check_mean(call, study, form)


def _check_mean(call: GradCall, study: Study, form: Form) -> None:
    """Refuse a scalar that is not the mean which `mean_over` says it is."""
    mean_over, joined_by = call.options.mean_over, call.joined_by
    count = Form(degree=1)
    if callable(mean_over):
        counted = Study(lambda batch, *_: jnp.asarray(mean_over(batch)), study.batch, (), ())
        count = counted.form or Form("total")
        is_mean = count.divisor is not None or (count.degree == 0 and counted.knows_degrees)
        if is_mean or count.kind not in ("fixed", "total"):
            raise ValueError(
                f"What mean_over returns does not add up over the parts of a batch, as {joined_by} needs it to. It "
                "must count what the loss is a mean of, such as the real tokens."
            )
    if form.divisor is not None and count.kind == "fixed":
        raise ValueError(
            f"loss_fn divides by a count of its data, such as the real tokens, but mean_over counts examples, so "
            f"{joined_by} would take a mean of means. Count the same, as in "
            'mean_over=lambda batch: batch["mask"].sum().'
        )
    is_no_mean = form.degree != 0 and study.knows_degrees
    if form.divisor is None and form.kind == "total" and (is_no_mean or count.kind == "total"):
        raise ValueError(
            f"loss_fn is not a mean of what mean_over counts, so {joined_by} would weigh it wrongly. Divide the sum of "
            f'the losses by just that count; for a plain mean, say mean_over="examples". {_OWN_BATCH}'
        )


def check_plan(plan: CallPlan) -> None:
    """Refuse a loss that these calls would give a wrong gradient, state or metric."""
    loss, study, in_a_loop = plan.loss, plan.study, plan.calls.number > 1
    check_repeatable(study, loss.params, plan.axes, in_a_loop=in_a_loop, on_all_devices=loss.call.shares_out_batch)
    for path, param in loss.trained.items():
        if axes := varying_axes(study.types.losses) - varying_axes(param):
            raise ValueError(
                f"The losses vary along {sorted(map(str, axes))} and {describe(path)} does not, so JAX would add "
                "up the devices' mean gradients. Give batch_grad that axis_name; or, for each device's own "
                "gradient, pass jax.lax.pcast(params, axis_name, to='varying')."
            )
    if in_a_loop or plan.split_size:
        plan.aux.warn_of_large_leaves(study.types.aux, study.batch)
    if plan.reruns_for_metrics and (study.has_statistics or (plan.axes and study.has_collectives)):
        raise ValueError(
            "With weights= or select=, other examples stand in for those of no weight, and would count twice in "
            "the metrics of aux. Batch statistics rule out running the examples one by one to mend that. Return "
            "those metrics for each example, or use a scalar loss that masks its own padding."
        )


def check_repeatable(study: Study, params: PyTree, axes: Axes, *, in_a_loop: bool, on_all_devices: bool) -> None:
    """Refuse what goes wrong when a function that was written for one call gets several, with the same arguments."""
    if not (in_a_loop or axes):
        return
    refuse_overwritten("a sum over microbatches or devices", params, "Leave axis_name and exact=False out.")
    if (in_a_loop or on_all_devices) and (draw := study.repeated_draw(devices_only=not in_a_loop)):
        raise ValueError(
            f"The key of the random draw{at_line(draw)} is the same for every {'microbatch' if in_a_loop else 'device'}"
            ", so they would share one dropout mask. Pass it as key=, and let your function take key=."
        )
    if axes and not study.has_collectives:
        types = flatten_named(study.types[-1])[0]
        for path, form in study.results(lambda x: x[-1]).items():
            if form.kind != "fixed" and not is_inexact(types[path]):
                raise ValueError(
                    f"{describe(path, 'state')} is an integer that depends on the examples, so with axis_name it would "
                    "differ from device to device. Return it in the aux as a metric, or leave axis_name out."
                )
