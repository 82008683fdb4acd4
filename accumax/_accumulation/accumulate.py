"""`accumulate`: one update for every window of batches."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._accumulation.gate import Gate, clear, gated_update
from accumax._accumulation.held_rows import release_rows
from accumax._accumulation.slots import Slots
from accumax._accumulation.state import AccumulateState
from accumax._accumulation.sums import Sums, add_gradients, empty_sums, store_sums
from accumax._accumulation.tally import Tally, count_batch, empty_tally
from accumax._accumulation.window_length import EveryK, check_every_k, window_is_full
from accumax._base import checks
from accumax._base.average import average
from accumax._base.dtypes import check_storage_dtype, scalar_dtype
from accumax._base.mesh import as_axes, cast_like, on_mesh_of
from accumax._base.order import is_window_state, refuse_masking_inside
from accumax._base.trees import PyTree, find_nodes
from accumax._containers.gradients import Gradients
from accumax._containers.per_tensor import Mask
from accumax._containers.row_sparse import (
    assume_merged,
    concatenate_rows,
    is_sparse,
    map_values,
    merged,
    sum_over_devices,
)


def accumulate(
    inner: optax.GradientTransformation,
    every_k: EveryK,
    *,
    reduction: Literal["mean", "sum"] = "mean",
    accumulator_dtype: DTypeLike | None = None,
    skip_nonfinite: bool = False,
    gate: Gate = "auto",
    sparse: str | Mask | None = None,
    max_rows: int | None = None,
    axis_name: str | tuple[str, ...] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Run `inner` once for every `every_k` calls, on Σ weight·grad / Σ weight. Other calls return zeros.

    This multiplies the batch by `every_k`. Put clipping, decay and EMA inside, so that they act once a window.

    `update` takes these keyword arguments, and passes any others to `inner` as given on the closing call:

    - `weight=1`: the size of this batch, in examples or tokens. `inner` gets the window's total.
    - `flush=False`: close the window now. May be traced.
    - `rescale_grad=1`: multiplies this call's gradient, to undo a loss scale. 0 or non-finite skips the batch.
    - `value`: this batch's loss. `inner` and `last_window` get the window's weighted mean.

    Args:
        inner: The transformation to run.
        every_k: Calls in a window: an int, an array, or a schedule of the update count.
        reduction: `"sum"` leaves out the division.
        accumulator_dtype: The dtype that the sum is kept in. By default float32, or the parameter's if wider.
        skip_nonfinite: Give weight 0 to a batch whose gradient holds NaN or infinity.
        gate: `"loop"` (which `"auto"` is) runs `inner` only when a window closes. `"select"` has no branch: it runs
            `inner` on every call and drops the result. Both give the same numbers and state.
        sparse: Tables whose `RowSparse` gradients are held as rows: a regular expression to search for in each
            `/`-joined path, or a mask. Other `RowSparse` gradients are added into a dense sum.
        max_rows: With `sparse`, the ids that a window holds for each table (on each device), duplicates included.
        axis_name: Inside `shard_map`, keep a sum on each device and reduce over this axis once a window.

    Examples:
        >>> tx = accumulate(optax.sgd(1.0), every_k=2)
        >>> state = tx.init(0.0)
        >>> _, state = tx.update(4.0, state, weight=1)
        >>> updates, state = tx.update(0.0, state, weight=3)
        >>> float(updates)
        -1.0
    """
    inner = checks.checked_transform("inner", inner)
    check_every_k("every_k", every_k)
    checks.check_choice("reduction", reduction, ("mean", "sum"))
    checks.check_choice("gate", gate, ("auto", "loop", "select"))
    check_storage_dtype("accumulator_dtype", accumulator_dtype)
    if (sparse is None) != (max_rows is None):
        raise ValueError(
            f"sparse={sparse!r} and max_rows={max_rows} go together. Give both, with max_rows the ids of a whole "
            "window, or neither."
        )
    if max_rows is not None:
        checks.check_count("max_rows", max_rows)
    slots = Slots(as_axes(axis_name))
    fixed_k = None if callable(every_k) else checks.known(every_k)

    def init(params: PyTree) -> AccumulateState:
        inner_state = inner.init(params)
        refuse_masking_inside("accumulate", inner_state)
        mesh, dtype = slots.mesh_for(params), scalar_dtype(jax.tree.leaves(params))
        grad_sum, rows = empty_sums(params, slots, mesh, accumulator_dtype, sparse, max_rows)
        state = AccumulateState(
            mini_step=jnp.zeros((), jnp.int32),
            gradient_step=jnp.zeros((), jnp.int32),
            updated=jnp.zeros((), bool),
            grad_sum=grad_sum,
            rows=rows,
            tally=Tally(*(slots.full(mesh, (), (), 0, x.dtype) for x in empty_tally(dtype))),
            last_tally=empty_tally(dtype),
            inner_state=inner_state,
        )
        return on_mesh_of(params, state)

    def reduce(total: Array, weight: ArrayLike) -> Array:
        return average(total, weight) if reduction == "mean" else total

    def reduce_dense(sums: Sums, weight: ArrayLike) -> Sums:
        return [reduce(x, weight) if isinstance(x, jax.Array) else x for x in sums]

    def pool_devices(held: tuple[Sums, Tally], _: Any) -> tuple[tuple[Sums, Tally], Any]:
        sums, tally = held
        sums = [[concatenate_rows(x)] if isinstance(x, list) else x for x in sums]
        # XLA joins only sums of one dtype into one all-reduce.
        sums, total = sum_over_devices((sums, optax.tree.cast(tally, tally.weight_sum.dtype)), slots.axes)
        return (reduce_dense(sums, total.weight_sum), optax.tree.cast_like(total, tally)), ()

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        weight: ArrayLike = 1,
        flush: ArrayLike = False,
        rescale_grad: ArrayLike = 1,
        **extra: Any,
    ) -> tuple[PyTree, AccumulateState]:
        grads = Gradients(updates, params)
        slots.check_call(grads, flush)
        finite = grads.all_finite() if skip_nonfinite else True
        tally = jax.tree.map(slots.read, state.tally)
        tally, scale = count_batch(tally, weight, rescale_grad, finite, extra.get("value"))
        sums, rows, overflows = add_gradients(state, grads, scale, slots, fixed_k)
        mini_step = optax.safe_increment(state.mini_step)
        is_full = window_is_full("every_k", every_k, mini_step, state.gradient_step)
        closes = is_full | overflows | jnp.asarray(flush, bool)

        if slots.axes:
            (window, total), _, _ = gated_update(closes, pool_devices, (sums, tally), (), "loop")
        else:
            # Dividing here, by 1 on most calls, is free: it fuses with the addition. In the gate it costs a pass.
            window, total = reduce_dense(sums, jnp.where(closes, tally.weight_sum, 1)), tally
        runs = closes & (total.weight_sum > 0)
        # Optax's line searches refuse any argument that their `value_fn` does not take.
        if "value_fn" not in extra or find_nodes(state.inner_state, is_window_state):
            extra |= {"weight": total.weight_sum, "flush": flush}
        if extra.get("value") is not None:
            extra["value"] = average(total.value_sum, total.value_weight)

        def run_inner(window: Sums, inner_state: optax.OptState) -> tuple[list[Any], optax.OptState]:
            window = [
                map_values(lambda x: reduce(x, total.weight_sum), concatenate_rows(x)) if isinstance(x, list) else x
                for x in window
            ]
            updates, inner_state = inner.update(grads.rebuild(window), inner_state, params, **extra)
            # Merging inside the gate spares `optax.apply_updates` that work on every call.
            results = grads.results_for(window, updates)
            return [merged(x) if is_sparse(x) else x for x in results], inner_state

        results, inner_state, window = gated_update(runs, run_inner, window, state.inner_state, gate)
        return grads.rebuild([assume_merged(x) if is_sparse(x) else x for x in results]), AccumulateState(
            mini_step=jnp.where(closes, 0, mini_step),
            gradient_step=jnp.where(runs, optax.safe_increment(state.gradient_step), state.gradient_step),
            updated=runs,
            grad_sum=store_sums(state, grads, sums if slots.axes else window, slots),
            rows=release_rows(rows, closes),
            tally=jax.tree.map(slots.write, clear(tally, closes), state.tally),
            last_tally=jax.tree.map(
                lambda new, old: cast_like(jnp.where(closes, new, old), old), total, state.last_tally
            ),
            inner_state=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)
