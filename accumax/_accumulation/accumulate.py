"""`accumulate`: one update for every window of batches."""

from collections.abc import Mapping
from typing import Literal

import optax
from jax.typing import DTypeLike

from accumax._accumulation.accumulation import Accumulation
from accumax._accumulation.accumulators import warn_of_overflow
from accumax._accumulation.capacity import Capacity, MaxRows
from accumax._accumulation.gate import Gate
from accumax._accumulation.replicas import Replicas
from accumax._accumulation.storage import Storage
from accumax._accumulation.tally import check_metrics
from accumax._accumulation.window_length import EveryK, check_every_k, fixed_length
from accumax._base import checks
from accumax._base.axes import AxisName, as_axes
from accumax._base.dtypes import check_storage_dtype
from accumax._base.metrics import Reduction
from accumax._base.sharding import initializer
from accumax._base.trees import PyTree
from accumax._containers.per_tensor import Mask


def accumulate(
    inner: optax.GradientTransformation,
    every_k: EveryK | None,
    *,
    reduction: Literal["mean", "sum"] = "mean",
    accumulator_dtype: DTypeLike | None = None,
    skip_nonfinite: bool = False,
    gate: Gate = "auto",
    sparse: str | Mask | None = None,
    max_rows: MaxRows | None = None,
    axis_name: AxisName | None = None,
    metrics: Mapping[str, Reduction] | None = None,
    grads_like: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Run `inner` once for every `every_k` calls, on Σ weight·grad / Σ weight. Other calls return zeros.

    This multiplies the batch by `every_k`. Put clipping, decay and EMA inside, so that they act once a window.

    `update` takes these keyword arguments, and passes any others to `inner` as given on the closing call:

    - `weight=1`: the size of this batch, in examples or tokens. `inner` gets the window's total.
    - `flush=False`: close the window now. May be traced.
    - `rescale_grad=1`: multiplies this call's gradient, to undo a loss scale. 0 or non-finite skips the batch.
    - `value`: this batch's loss. `inner` and `last_window` get the window's weighted mean. Under `"sum"`, `inner`
      gets the weighted sum, which goes with its gradient.
    - `metrics`: with the option of that name, a dict that has a scalar for each of its names.

    Args:
        inner: The transformation to run.
        every_k: Calls in a window: an int, an array, or a schedule of the update count. With None, only a flush closes
            it, or a buffer of rows that is full.
        reduction: `"sum"` leaves out the division.
        accumulator_dtype: The dtype that the sum is kept in. By default float32, or the parameter's if wider. A
            bfloat16 sum is rounded stochastically, so that a long window does not stall.
        skip_nonfinite: Give weight 0 to a batch whose gradient holds NaN or infinity.
        gate: `"loop"` runs `inner` only when a window closes. `"select"` has no branch: it runs `inner` on every call
            and drops the result. Both give the same numbers and state. `"auto"`, the default, chooses `"loop"`.
        sparse: Tables whose `RowSparse` gradients are kept as rows: a regular expression to search for in each
            `/`-joined path, or a mask. Other `RowSparse` gradients are added into a dense sum.
        max_rows: With `sparse`, the ids that a window holds for each table (on each device), duplicates included.
            A dict `{pattern: rows}` gives each table the size of the first pattern that matches it, and needs no
            `sparse`.
        axis_name: Keep a sum on each device and reduce over this mesh axis once a window. Use it through `make_step`
            with a `batch_grad` of the same `axis_name`, or inside `shard_map`.
        metrics: Scalars for `last_window` to report, each with how the calls of a window combine: `"mean"` (by
            their weights), `"sum"`, `"max"` or `"min"`.
        grads_like: `jax.eval_shape(grad_fn, params, batch)[0]`, in place of `sparse` and `max_rows`. Each `RowSparse`
            in it gets room for `every_k` such gradients, so `every_k` must be fixed. With `axis_name`, it is the
            gradient of all devices together.

    Returns:
        A transformation. `make_step` and `apply_gradients` run it without ever storing an update.

    Examples:
        >>> tx = accumulate(optax.sgd(1.0), every_k=2)
        >>> state = tx.init(0.0)
        >>> _, state = tx.update(4.0, state, weight=1)
        >>> updates, state = tx.update(0.0, state, weight=3)
        >>> float(updates)
        -1.0
    """
    inner = checks.checked_transform("inner", inner)
    if every_k is not None:
        check_every_k("every_k", every_k)
    checks.check_choice("reduction", reduction, ("mean", "sum"))
    checks.check_choice("gate", gate, ("auto", "loop", "select"))
    check_storage_dtype("accumulator_dtype", accumulator_dtype)
    warn_of_overflow(accumulator_dtype)
    check_metrics({} if metrics is None else metrics)
    capacity = Capacity(sparse, max_rows, grads_like, fixed_length(every_k))
    storage = Storage(Replicas(as_axes(axis_name)), accumulator_dtype, capacity)
    accumulation = Accumulation(inner, every_k, storage, reduction, skip_nonfinite, gate, dict(metrics or {}))
    return optax.GradientTransformationExtraArgs(initializer(accumulation.init), accumulation.update)
