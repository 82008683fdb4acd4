"""What a scalar loss is the mean of, and so what its call weighs: read from the loss, or else declared."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._forms.floors import Floor, Guards, floor_of
from accumax._forms.means import Mean
from accumax._forms.program import needs_the_model, same_value_in, scalar_of
from accumax._grad.call import MeanOver, Options
from accumax._grad.study import Study
from accumax._split.building import graph_of
from accumax._split.graph import Value
from accumax._util.checks import check_scalar
from accumax._util.dtypes import widen
from accumax._util.leading_axis import leading_size
from accumax._util.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Counter:
    count: Callable[[PyTree, PyTree], Array]  # From a batch, and its keys and state.
    is_read: bool
    is_of_data: bool  # Two batches of one shape may have different counts.
    needs_the_model: bool = False
    floor: float = 0  # What the loss divides by where the count is 0, if it may have a gradient there too.
    sharers: int = 1  # So many devices return the same loss, and share its count.
    guards: Guards = dataclasses.field(default_factory=dict)  # Those that the loss needs, to have that floor.


def counter_for(options: Options, study: Study) -> Counter:
    loss = study.loss if options.reads_loss and not study.types.losses.ndim else None
    found = _read(loss.mean, study, options.mean_over) if loss and isinstance(loss.mean, Mean) else None
    return found or _declared(options.mean_over)


def _declared(mean_over: MeanOver | None) -> Counter:
    def count(batch: PyTree, _: PyTree) -> Array:
        size = leading_size(batch)
        found = mean_over(batch) if callable(mean_over) else 1 if size is None else size
        check_scalar("The result of mean_over", found)
        return widen(found)

    return Counter(count, is_read=False, is_of_data=callable(mean_over))


def _read(mean: Mean, study: Study, mean_over: MeanOver | None) -> Counter | None:
    """Return what computes the count of a mean, or None if it cannot be found for this batch."""
    assert study.program
    assert study.traced
    size, count = leading_size(study.batch) or 1, mean.count
    if count is None:
        # Any multiple of the examples weighs calls alike. `mean_over="examples"` asks for the examples themselves.
        each = mean.length / max(size, 2) if mean.length and mean_over != "examples" else 1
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

    def of_batch(batch: PyTree, streams: PyTree) -> Array:
        found = widen(scalar_of(graph, value, jax.tree.leaves((batch, study.trained, streams))))
        return jnp.asarray(found / size**count.degree / sharers)

    floor = Floor()
    if read.has_unmasked_terms:
        floor = floor_of(read.graph.outputs[0], count, read.form_in_a_call, study.traced.program, own)
    return Counter(
        of_batch, True, True, needs_the_model(value), floor.value / size**count.degree, sharers, floor.guards
    )
