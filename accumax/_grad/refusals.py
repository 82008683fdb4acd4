"""Refusing a loss whose parts would not add up to the large batch.

A window, an `axis_name` and `select=` join results that were computed apart, which no splitter can make exact. So does
`exact=False`, but there the user has asked for it.
"""

from accumax._forms.algebra import FIXED, OWN, Flaw
from accumax._grad.aux_metrics import AuxLayout
from accumax._grad.call import GradCall
from accumax._grad.calls import Calls
from accumax._grad.counting import Counter
from accumax._grad.study import Output, Study
from accumax._sparse.gradients import refuse_overwritten
from accumax._split.graph import at_line
from accumax._util.dtypes import is_inexact
from accumax._util.sharding import varying_axes
from accumax._util.trees import PyTree, describe, flatten_named

_ONE_CALL = "Give batch_grad the whole batch in one call, with a microbatch_size."
_FLAWS = {
    "meet": ("The examples of the loss meet{line}, other than in one mean", _ONE_CALL),
    "sum": (
        "loss_fn returns a sum over the examples, and not their mean",
        "Divide it by their number, and multiply the learning rate if you want the sum's scale.",
    ),
    "place": (
        "A term of the loss depends on its example's place in the batch{line}",
        "Put whatever differs from example to example into the batch.",
    ),
    "length": (
        "A term of the loss depends on the length of the batch{line}",
        "Use that length only to divide the sum of the terms, once.",
    ),
    "guard": (
        "The loss may change a count that is not 0{line}",
        "Guard a count n by jnp.where(n > 0, n, 1). jnp.maximum(n, 1) will do if the mask is of booleans or integers.",
    ),
    "trained count": (
        "The loss divides by a sum that the parameters move{line}",
        f"If that is meant as a count, put it under jax.lax.stop_gradient. Otherwise: {_ONE_CALL}",
    ),
    "counts": (
        "The loss has means over different counts{line}",
        f"Divide all its sums by the same count. Or: {_ONE_CALL}",
    ),
    "no mean": (
        "The loss is not a sum over the examples, divided once by its count{line}, plus what depends on no example",
        f"Write it in that form. Or: {_ONE_CALL}",
    ),
}


def check_loss(call: GradCall, study: Study, counter: Counter) -> None:
    options, joined_by, is_scalar = call.options, call.joined_by, not study.types.losses.ndim
    if options.coupled and options.axes and not study.has_collectives:
        raise ValueError(
            "With coupled=True and axis_name, each example would see only those of its own device. Leave "
            "axis_name out, or gather the others in loss_fn with jax.lax.all_gather."
        )
    if joined_by and options.reads_loss and study.loss:
        _check_form(study.loss, is_scalar, joined_by)
    if counter.without_floor and joined_by and not options.select:
        raise ValueError(
            f"The terms of {counter.without_floor} are not masked by what it counts, so with {joined_by}, a call that "
            "counts nothing would lose them. Multiply them by the mask that is counted. Or divide their sum once, in "
            f"float32 and outside any cond, by n + 1e-6, and add any weight decay after that. Or: {_ONE_CALL}"
        )
    if is_scalar and options.select and not counter.is_read:
        raise ValueError(
            "select= needs a loss for each example, but loss_fn returns a scalar, which with coupled=True or "
            "exact=False is not taken apart. Return per-example losses."
        )
    if is_scalar and (joined_by or not options.calling.is_exact) and not counter.is_read and options.mean_over is None:
        raise ValueError(
            f"loss_fn returns a scalar, and {joined_by or 'exact=False'} must know what each one weighs. That is not "
            "read from the loss with coupled=True or exact=False, or for a batch with no common axis. Say what it is a "
            'mean of: mean_over="examples", or a function that counts the tokens of a batch.'
        )
    if call.window == "unweighted" and is_scalar and counter.is_of_data:
        refuse_unweighted_window("the loss divides by a count of its data, which may differ")


def _check_form(loss: Output, is_scalar: bool, joined_by: str) -> None:
    flaw = loss.mean if is_scalar else loss.form.flaw
    is_each_ones_own = loss.form.terms <= {FIXED, OWN} and not loss.form.counts
    if not (is_scalar or flaw or is_each_ones_own):
        flaw = Flaw("length" if loss.form.is_separate else "meet")
    if isinstance(flaw, Flaw):
        cause, remedy = _FLAWS[flaw.reason]
        raise ValueError(
            f"{cause.format(line=at_line(flaw.node))}, so with {joined_by} it would not be the loss of the large "
            f"batch. {remedy} To make each call a batch of its own, pass coupled=True or exact=False."
        )
    if not (is_scalar or loss.has_examples_first or loss.form.is_fixed):
        raise ValueError(
            f"The leading axis of the losses is not the examples, which {joined_by} takes it for. "
            "Put the examples first."
        )


def refuse_unweighted_window(why: str) -> None:
    raise ValueError(
        f"MultiSteps weighs all the calls of a window alike, but {why}, so it would take a mean of means. Use "
        "accumax.accumulate; accumax.convert_state carries a checkpoint over."
    )


def check_each_alone(study: Study, counter: Counter) -> None:
    """Refuse a scalar loss that would be another if it were called for each example alone."""
    if study.has_statistics or not counter.is_read:
        raise ValueError(
            "select= calls a scalar loss for each example alone, but this one keeps statistics of the batch, or does "
            "not take a batch of one. Return per-example losses."
        )
    if study.program and study.loss and study.program.has_unmasked_terms(study.loss.value):
        raise ValueError(
            "select= weighs each example of a scalar loss by its count, but the terms are not masked by what is "
            "counted. So an example that counts nothing, such as an image with no box, would never be trained on. "
            "Multiply the terms by the mask that is counted, or return per-example losses."
        )
    if study.program and (draw := study.program.repeated_draw(devices_only=False)):
        raise ValueError(
            f"select= calls a scalar loss for each example alone, so all would share the random draw{at_line(draw)}. "
            "Pass its key as key=, and let your function take key=."
        )


def check_calls(calls: Calls, study: Study, aux: AuxLayout) -> None:
    """Refuse a loss that these calls would give a wrong gradient, state or metric."""
    loss = calls.loss
    check_repeatable(study, loss.params, in_a_loop=calls.are_several, on_all_devices=loss.call.shares_out_batch)
    if calls.are_several or calls.split_size:
        aux.warn_of_large_leaves(study.types.aux, study.batch)
    for path, param in loss.trained.items():
        if axes := varying_axes(study.types.losses) - varying_axes(param):
            raise ValueError(
                f"The losses vary along {sorted(map(str, axes))} and {describe(path)} does not, so JAX would add "
                "up the devices' mean gradients. Give batch_grad that axis_name; or, for each device's own "
                "gradient, pass jax.lax.pcast(params, axis_name, to='varying')."
            )
    reruns_for_metrics = calls.has_stand_ins and aux.counts_examples
    if reruns_for_metrics and (study.has_statistics or (study.axes and study.has_collectives)):
        raise ValueError(
            "With weights= or select=, other examples stand in for those of no weight, and would count twice in "
            "the metrics of aux. Batch statistics rule out running the examples one by one to mend that. Return "
            "those metrics for each example, or use a scalar loss that masks its own padding."
        )


def check_repeatable(study: Study, params: PyTree, *, in_a_loop: bool, on_all_devices: bool) -> None:
    """Refuse what goes wrong when a function that was written for one call gets several, with the same arguments."""
    if not (in_a_loop or study.axes):
        return
    refuse_overwritten("a sum over microbatches or devices", params, "Leave axis_name and exact=False out.")
    program = study.program if in_a_loop or on_all_devices else None
    if program and (draw := program.repeated_draw(devices_only=not in_a_loop)):
        raise ValueError(
            f"The key of the random draw{at_line(draw)} is the same for every {'microbatch' if in_a_loop else 'device'}"
            ", so they would share one dropout mask. Pass it as key=, and let your function take key=."
        )
    if study.axes and not study.has_collectives:
        types = flatten_named(study.types[-1])[0]
        for path, output in study.outputs(lambda x: x[-1]).items():
            if not output.form.is_fixed and not is_inexact(types[path]):
                raise ValueError(
                    f"{describe(path, 'state')} is an integer that depends on the examples, so with axis_name it would "
                    "differ from device to device. Return it in the aux as a metric, or leave axis_name out."
                )
