"""What a scalar loss is the mean of, and so what its call weighs: read from the loss, or else declared."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._forms.floors import Floors, Guards
from accumax._forms.means import Mean, before_pooling, summand_of, times_counted
from accumax._forms.program import needs_the_model, same_value_in, scalar_of
from accumax._grad.aux_metrics import reduction_at
from accumax._grad.call import MeanOver, Options
from accumax._grad.study import Study
from accumax._split.building import graph_of
from accumax._split.graph import Value
from accumax._util.checks import check_scalar
from accumax._util.dtypes import widen
from accumax._util.leading_axis import leading_size
from accumax._util.trees import Path, PyTree, describe


@dataclasses.dataclass(frozen=True)
class Counter:
    count: Callable[[PyTree, PyTree], Array]  # From a batch, and its keys and state.
    is_read: bool
    is_of_data: bool  # Two batches of one shape may have different counts.
    needs_the_model: bool = False
    # For a batch that is split: its count if each element of the mask counted as much as the heaviest, if known.
    when_full: Callable[[PyTree, PyTree], Array] | None = None
    floor: float = 0  # What the loss divides by where the count is 0, if it may have a gradient there too.
    sharers: int = 1  # So many devices return the same loss, and share its count.
    metric_floors: Mapping[Path, float] = dataclasses.field(default_factory=dict)  # Of means that devices join.
    guards: Guards = dataclasses.field(default_factory=dict)  # Those that the loss needs, to have these floors.
    without_floor: str = ""  # The name of a result whose terms are lost where the count is 0.


def counter_for(options: Options, study: Study) -> Counter:
    loss = study.loss if options.reads_loss and not study.types.losses.ndim else None
    found = _read(loss.mean, study, options) if loss and isinstance(loss.mean, Mean) else None
    return found or _declared(options.mean_over)


def _declared(mean_over: MeanOver | None) -> Counter:
    def count(batch: PyTree, _: PyTree) -> Array:
        size = leading_size(batch)
        found = mean_over(batch) if callable(mean_over) else 1 if size is None else size
        check_scalar("The result of mean_over", found)
        return widen(found)

    return Counter(count, is_read=False, is_of_data=callable(mean_over))


def _read(mean: Mean, study: Study, options: Options) -> Counter | None:
    """Return what computes the count of a mean, or None if it cannot be found for this batch."""
    assert study.program
    assert study.traced
    size, count = leading_size(study.batch) or 1, mean.count
    if count is None:
        # Any multiple of the examples weighs calls alike. `mean_over="examples"` asks for the examples themselves.
        each = mean.length / max(size, 2) if mean.length and options.mean_over != "examples" else 1
        return Counter(lambda *_: widen(each * size), is_read=True, is_of_data=False)

    read = study.program  # One example has been read as two.
    graph = read.graph if size > 1 else graph_of(study.traced.program)

    def own(value: Value) -> Value | None:
        return value if size > 1 else same_value_in(read.graph, value, graph)

    if (value := own(count.value)) is None:
        return None

    # Where the loss has added up the counts of all devices, each device has an equal share of that.
    pooled = tuple(axis for axis in study.axes if axis not in count.varies)
    sharers = lax.axis_size(pooled) if pooled else 1
    takes_a_pass = needs_the_model(value)

    def largest_in(array: Value, batch: PyTree, streams: PyTree) -> Array:
        return scalar_of(graph, array, jax.tree.leaves((batch, study.trained, streams)))

    def of_batch(batch: PyTree, streams: PyTree) -> Array:
        return jnp.asarray(widen(largest_in(value, batch, streams)) / size**count.degree / sharers)

    def when_full(batch: PyTree, streams: PyTree) -> Array:
        # Where to find out would take a collective or a forward pass, the mask is taken to be boolean.
        heaviest = 1 if pooled or takes_a_pass else largest_in(summand_of(count), batch, streams)
        return widen(heaviest) * times_counted(before_pooling(count.value)) / size**count.degree

    floors = Floors(read, count, study.traced.program, own)
    of_loss = floors.add(read.graph.outputs[0])
    of_metrics = {path: floors.add(x) for path, x in _joined_means(mean, study, options).items()}
    lost = [describe(path, "aux") for path, x in of_metrics.items() if x is None]
    return Counter(
        of_batch,
        is_read=True,
        is_of_data=True,
        needs_the_model=takes_a_pass,
        when_full=when_full,
        floor=(of_loss or 0) / size**count.degree,
        sharers=sharers,
        metric_floors={path: x / size**count.degree for path, x in of_metrics.items() if x},
        guards=floors.guards,
        without_floor="the loss" if of_loss is None else next(iter(lost), ""),
    )


def _joined_means(loss: Mean, study: Study, options: Options) -> dict[Path, Value]:
    """Return the metrics that devices will join as means over the loss's count."""
    metrics = study.outputs(lambda x: x.aux) if options.axes else {}
    unnamed = {path: x for path, x in metrics.items() if not reduction_at(options.aux_reduction, path)}
    return {path: x.value for path, x in unnamed.items() if isinstance(x.mean, Mean) and x.mean.has_count_of(loss)}
