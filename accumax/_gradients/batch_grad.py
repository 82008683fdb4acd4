"""`batch_grad`: the gradient of a batch's weighted mean loss, in pieces, of all examples or of the chosen."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from accumax._base.average import average
from accumax._base.checks import check_function, optional_count
from accumax._base.dtypes import is_inexact
from accumax._base.mesh import Axes, as_axes, gather_all, typed_spec, vary, whole_rows, with_spec
from accumax._base.trees import PyTree
from accumax._containers.per_tensor import Mask, find_tables
from accumax._containers.row_sparse import is_sparse, map_values
from accumax._gradients.devices import needs_shard_map, on_each_device, own_choices, pool_totals
from accumax._gradients.examples import Examples, has_weight
from accumax._gradients.passes import Loss, differentiate, score
from accumax._selection.selectors import Selection, Selector, check_selector, run_selector


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradInfo:
    """What `batch_grad` found beside the gradient."""

    loss: Array
    """The weighted mean loss of the differentiated examples."""
    weight: Array
    """Their total weight, over every entry of the losses: ready for `accumulate`'s `weight=`."""
    losses: Array
    """The losses of each differentiated example, in the order of `selection.indices` if there is a selection.
    Zeros for an example that has no weight or is not valid."""
    aux: PyTree
    """With `has_aux`, the aux of those same examples; else None."""
    selection: Selection | None
    """With `select`, the choice."""
    state: PyTree
    """With `has_state`, the model state after the last piece; else None."""


class GradFn(Protocol):
    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        *args: Any,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        key: Array | None = None,
        select_key: Array | None = None,
        state: PyTree = None,
    ) -> tuple[PyTree, GradInfo]: ...


def batch_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatch_size: int | None = None,
    select: Selector | None = None,
    scoring_size: int | None = None,
    sparse: str | Mask | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    axis_name: str | tuple[str, ...] | None = None,
) -> GradFn:
    """Return a function for the gradient of a batch's weighted mean loss, whose memory follows the size of a piece.

    It is called as `grads, info = grad_fn(params, batch, *args, ...)`. The gradients are float32 or wider, and `info`
    is a `GradInfo`. It takes these keyword arguments:

    - `weights`: one for each example, or for each token; they cover the leading axes of the losses. An example whose
      weights are all 0 may hold NaN. A negative or non-finite weight makes the loss and the gradient NaN.
    - `scores`: one for each example, for `select` to choose by in place of a scoring pass.
    - `key`: if given, every call of `loss_fn` gets a `key=` of its own.
    - `select_key`: goes to the selector.
    - `state`: the model state, with `has_state`.

    Args:
        loss_fn: `loss_fn(params, batch, *args)`, which returns per-example losses of shape `(n, ...)`.
        microbatch_size: Examples to differentiate at a time; by default all. This divides the batch. A remainder runs
            as a smaller last piece.
        select: Score every example by its weighted mean loss, choose over the whole batch, and differentiate only the
            chosen. If no score is finite, the loss is NaN.
        scoring_size: Examples to score at a time; by default `microbatch_size`.
        sparse: Tables whose gradient is to be a `RowSparse`: a regular expression to search for in each `/`-joined
            path, or a mask. The model may only look up whole rows in them.
        has_aux: `loss_fn` returns `(losses, aux)`, and aux has per-example leaves.
        has_state: `loss_fn` takes `state=` and returns the new state last. It is carried from piece to piece, so
            batch statistics are those of a piece. Changes made while scoring are dropped.
        axis_name: The mesh axis that the batch is sharded along, inside `shard_map` or under `jax.set_mesh`. The mean
            and the choice are over all devices, with one all-reduce. The two sizes count one device's examples.

    Examples:
        >>> grad_fn = batch_grad(lambda w, x: w * x, select=accumax.hardest(2), microbatch_size=2)
        >>> grads, info = grad_fn(1.0, jnp.array([9.0, 8.0, 1.0, 2.0]))
        >>> float(grads), info.selection.indices.tolist()
        (8.5, [0, 1])
    """
    check_function("loss_fn", loss_fn, "loss_fn(params, batch, *args)")
    microbatch_size = optional_count("microbatch_size", microbatch_size)
    if select is not None:
        check_selector(select)
    elif scoring_size is not None:
        raise ValueError(f"scoring_size={scoring_size} does nothing without select=. Pass a selector, or leave it out.")
    scoring_size = optional_count("scoring_size", scoring_size) or microbatch_size
    axes = as_axes(axis_name)

    def on_device(own: Any, shared: Any) -> tuple[PyTree, GradInfo]:
        (batch, weights, scores), (params, args, key, select_key, state) = own, shared
        loss, examples = Loss(loss_fn, args, has_aux, has_state), Examples.of(batch, weights)
        tables = find_tables(sparse, params)
        # Unmarked, the parameters' gradient would be summed over devices after every piece.
        params = jax.tree.map(lambda x: vary(jnp.asarray(x), axes if is_inexact(x) else ()), params)
        scoring_key, key = _pass_keys(key, axes)
        bad_weight, selection, diverged = examples.has_bad_weight(), None, False

        if select is not None:
            if scores is None:
                scores = score(loss, params, examples, scoring_size, scoring_key, state)
            examples, selection, diverged = _choose(select, examples, jnp.asarray(scores), select_key, axes)

        totals = differentiate(loss, params, tables, examples, microbatch_size, key, state)
        totals = totals._replace(weight=jnp.where(bad_weight, jnp.nan, totals.weight))
        if axes:
            totals = pool_totals(totals, state, axes, chosen=select is not None)
        mean_loss = jnp.where(diverged, jnp.nan, average(totals.loss, totals.weight))
        grads = map_values(lambda x: average(x, totals.weight), totals.grads)
        return grads, GradInfo(mean_loss, totals.weight, *totals.per_example, selection, totals.state)

    def grad_fn(
        params: PyTree,
        batch: PyTree,
        *args: Any,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        key: Array | None = None,
        select_key: Array | None = None,
        state: PyTree = None,
    ) -> tuple[PyTree, GradInfo]:
        size = Examples.of(batch, weights).size
        if scores is not None and select is None:
            raise ValueError("scores= does nothing without a selector. Give batch_grad select=, or leave scores out.")
        if scores is not None and jnp.asarray(scores).shape != (size,):
            raise ValueError(f"scores has shape {jnp.asarray(scores).shape} for {size} examples. Pass shape ({size},).")
        if state is not None and not has_state:
            raise ValueError("state= would not reach loss_fn. Give batch_grad has_state=True, or leave state out.")

        own, shared = (batch, weights, scores), (params, args, key, select_key, state)
        if needs_shard_map(axes):
            each: Any = P(axes) if select is None else P()
            whole: Any = P()
            out_specs = whole, GradInfo(whole, whole, each, each, whole, whole)
            grads, info = on_each_device(on_device, axes, size, own, shared, out_specs)
        else:
            grads, info = on_device(own, shared)
        return jax.tree.map(_like_param, params, grads), info

    return grad_fn


def _pass_keys(key: Array | None, axes: Axes) -> tuple[Array | None, Array | None]:
    """Return this device's keys for scoring and for differentiating."""
    if key is None:
        return None, None
    first, second = jax.random.split(jax.random.fold_in(key, lax.axis_index(axes)) if axes else key)
    return first, second


def _choose(
    select: Selector, examples: Examples, scores: Array, key: Array | None, axes: Axes
) -> tuple[Examples, Selection, Array]:
    """Return this device's chosen examples, the choice over all devices, and whether no score was finite."""
    scores, valid = whole_rows(scores), None if examples.weights is None else has_weight(examples.weights)
    if axes:
        scores, valid = jax.tree.map(lambda x: gather_all(x, axes), (scores, valid))
    selection = run_selector(select, scores, valid, key)
    rows = selection.indices, selection.valid
    candidates = jnp.ones(scores.shape, bool) if valid is None else valid
    diverged = candidates.any() & ~jnp.any(candidates & jnp.isfinite(scores))
    return examples.choose(*(own_choices(*rows, examples.size, axes) if axes else rows)), selection, diverged


def _like_param(param: Any, grad: Any) -> Any:
    """Shard a gradient like its parameter. An integer leaf gets zeros of its own dtype, which Optax can add."""
    if grad is None:
        return jnp.zeros_like(param)
    return grad if is_sparse(grad) else with_spec(grad, typed_spec(param))
