"""`accumulate`: one update for every window of batches."""

from collections.abc import Mapping
from typing import Literal

import optax
from jax.typing import DTypeLike

from accumax._sparse.row_buffers import Capacity
from accumax._util.checks import check_choice, checked_transform, static_count
from accumax._util.dtypes import check_sum_dtype
from accumax._util.replicas import Replicas
from accumax._util.sharding import AxisName, as_axes, initializer
from accumax._util.sums import Reduction
from accumax._util.trees import PyTree
from accumax._window.inner import Gate
from accumax._window.state import check_metrics
from accumax._window.sums import Storage
from accumax._window.window import Accumulation, EveryK, check_every_k, fixed_length


def accumulate(
    inner: optax.GradientTransformation,
    every_k: EveryK | None,
    *,
    reduction: Literal["mean", "sum"] = "mean",
    accumulator_dtype: DTypeLike | None = None,
    skip_nonfinite: bool = False,
    gate: Gate = "auto",
    max_rows: Mapping[str, int] | None = None,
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
            and drops the result; with `axis_name`, only the all-reduce stays behind one. Both give the same numbers and
            state. `"auto"`, the default, chooses `"loop"`.
        max_rows: A dict `{pattern: ids}` of the tables whose `RowSparse` gradients are kept as rows. A pattern is a
            regular expression to search for in each `/`-joined path, and the first that matches a table gives the ids
            that a window holds of it (on each device), duplicates included. Other `RowSparse` gradients are added into
            a dense sum.
        axis_name: Keep a sum on each device and reduce over this mesh axis once a window. Use it through `make_step`
            with a `batch_grad` of the same `axis_name`, or inside `shard_map`.
        metrics: Scalars for `last_window` to report, each with how the calls of a window combine: `"mean"` (by
            their weights), `"sum"`, `"max"` or `"min"`.
        grads_like: `jax.eval_shape(grad_fn, params, batch)[0]`, in place of `max_rows`. Each `RowSparse`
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
    inner = checked_transform("inner", inner)
    if every_k is not None:
        check_every_k("every_k", every_k)
    check_choice("reduction", reduction, ("mean", "sum"))
    check_choice("gate", gate, ("auto", "loop", "select"))
    check_sum_dtype(accumulator_dtype)
    check_metrics({} if metrics is None else metrics)
    capacity = Capacity(max_rows, grads_like, fixed_length(every_k))
    storage = Storage(Replicas(as_axes(axis_name)), accumulator_dtype, capacity)
    accumulation = Accumulation(inner, every_k, storage, reduction, skip_nonfinite, gate, dict(metrics or {}))
    return optax.GradientTransformationExtraArgs(initializer(accumulation.init), accumulation)


def accumulation_steps(simulated_batch_size: int, batch_size: int, num_replicas: int = 1) -> int:
    """Return how many batches make up one simulated batch.

    Args:
        simulated_batch_size: Examples in one update, over all replicas.
        batch_size: Examples that one replica sees in one call.
        num_replicas: Devices that each see a batch of their own.

    Returns:
        The `every_k` to give `accumulate`.

    Raises:
        ValueError: If the sizes do not divide.

    Examples:
        >>> accumulation_steps(1024, batch_size=32, num_replicas=4)
        8
    """
    per_call = static_count("batch_size", batch_size) * static_count("num_replicas", num_replicas)
    steps, left = divmod(static_count("simulated_batch_size", simulated_batch_size), per_call)
    if left:
        nearest = " or ".join(str(k * per_call) for k in (steps, steps + 1) if k)
        raise ValueError(
            f"simulated_batch_size={simulated_batch_size} is not a multiple of batch_size={batch_size} x "
            f"num_replicas={num_replicas}. Use {nearest}."
        )
    return steps
