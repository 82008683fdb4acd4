"""`batch_grad`: the gradient of a batch's weighted mean loss, in microbatches, of all examples or of the chosen."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._grad.aux_metrics import named_reductions
from accumax._grad.call import GradCall, GradFn, GradInfo, MeanOver, Options
from accumax._grad.calling import calling_for
from accumax._grad.destination import Destination
from accumax._grad.gradient import gradient
from accumax._mining.selectors import Selector, check_selector
from accumax._split.microbatch import checked_remat
from accumax._util.checks import check_choice, check_function, optional_bytes, optional_count
from accumax._util.dtypes import check_sum_dtype
from accumax._util.per_tensor import Mask
from accumax._util.sharding import AxisName, as_axes
from accumax._util.trees import Argument, PyTree

Result = TypeVar("Result")


def batch_grad(
    loss_fn: Callable[..., PyTree],
    *,
    microbatch_size: int | None = None,
    select: Selector | None = None,
    scoring_size: int | None = None,
    sparse: str | Mask | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    axis_name: AxisName | None = None,
    mean_over: MeanOver | None = None,
    aux_reduction: PyTree = None,
    coupled: bool = False,
    remat: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    exact: bool = True,
    max_array_bytes: float | str | None = None,
) -> GradFn:
    """Return a function for the gradient of a batch's loss, whose memory follows the size of a microbatch.

    The loss is called on the whole batch, and its gradient is split as `microbatch` splits any function. So the
    gradient, the loss, the aux and the model state are the whole batch's, whatever the loss does.

    It is called as `grads, info = grad_fn(params, batch, *args, ...)`, under `jax.jit`, and takes these keywords:

    - `weights`: one for each example, or for each token; they cover the leading axes of the losses. An example whose
      weights are all 0 may hold NaN. A negative or non-finite weight makes the loss and the gradient NaN.
    - `scores`: one for each example, for `select` to choose by in place of a scoring pass.
    - `key`: a key or a tree of keys, which `loss_fn` gets as `key=`. Each device along `axis_name` gets its own.
    - `select_key`: goes to the selector.
    - `state`: the model state, with `has_state`.

    A window, `axis_name` and `select` join results that were computed apart. They take a loss that is one mean, and
    weigh each part by the count that it divides by, which is `info.weight`. They refuse any other.

    Args:
        loss_fn: `loss_fn(params, batch, *args)`. It returns a scalar, or per-example losses of shape `(n, ...)`, whose
            weighted mean is then the loss.
        microbatch_size: The most examples to differentiate at a time; by default all. If it does not divide the
            batch, the microbatches are as equal as they can be: 9 examples with a size of 4 are three of 3.
        select: Score every example by its own mean loss, choose over the whole batch, and differentiate only the
            chosen. If no score is finite, the loss is NaN.
        scoring_size: The most examples to score at a time; by default `microbatch_size`.
        sparse: Tables whose gradient is to be a `RowSparse`: a regular expression to search for in each `/`-joined
            path, or a mask. The model may only look up whole rows in them.
        has_aux: `loss_fn` returns `(losses, aux)`. Scalar leaves of aux are metrics.
        has_state: `loss_fn` takes `state=` and returns the new state last. Changes made while scoring are dropped.
        axis_name: The mesh axis that the batch is sharded along, inside `shard_map` or under `jax.set_mesh`. The mean
            and the choice are over all devices, with one all-reduce. The two sizes count one device's examples.
        mean_over: What a scalar loss is the mean of, where that is not read from the loss: with `coupled=True`,
            `exact=False`, or a batch with no common axis. `"examples"`, or a function of a batch that counts, such as
            its real tokens.
        aux_reduction: How metrics combine over devices, weights and the microbatches of `exact=False`: `"mean"`
            (weighted), `"sum"`, `"max"` or `"min"`. One of those, a prefix tree of aux, or a dict of some of its names.
            A leaf that it names is a metric whatever its shape. A plain mean, sum or extreme needs no name.
        coupled: The examples see each other, as in-batch negatives do, and each call is a batch of its own. A window
            then takes the mean of the calls, and `select` only masks the losses of the whole batch.
        remat: Recompute activations in the backward pass instead of keeping them, as `jax.checkpoint` around each layer
            would. The layers may be scanned or unrolled, and checkpoints of your own stay as they are. It costs about
            one more forward pass, and changes no dropout mask or state.
        accumulator_dtype: The dtype that the dense gradients are summed and returned in; by default float32, or the
            parameter's if wider. A bfloat16 sum is rounded stochastically, so that it does not stall. Under
            `make_step`, a window's own dtype takes its place.
        exact: With False, each microbatch is a batch of its own, as many layers of BatchNorm need. It gets its own
            `key=` and the state of the one before, a scalar loss needs `mean_over`, and a metric is a mean unless
            `aux_reduction` says otherwise.
        max_array_bytes: As for `microbatch`: a larger array, such as attention scores or logits, is made in tiles.

    Returns:
        A function that returns the gradients and a `GradInfo`. Leaves of `params` that are not arrays get None.

    Examples:
        >>> grad_fn = batch_grad(lambda w, x: w * x, select=accumax.hardest(2), microbatch_size=2)
        >>> grads, info = grad_fn(1.0, jnp.array([9.0, 8.0, 1.0, 2.0]))
        >>> float(grads), info.selection.indices.tolist()
        (8.5, [0, 1])
    """
    check_function("loss_fn", loss_fn, "loss_fn(params, batch, *args)")
    microbatch_size = optional_count("microbatch_size", microbatch_size)
    check_sum_dtype(accumulator_dtype)
    check_choice("exact", exact, (True, False))
    if select is not None:
        check_selector(select)
    elif scoring_size is not None:
        raise ValueError(f"scoring_size={scoring_size} does nothing without select=. Pass a selector, or leave it out.")
    scoring_size = optional_count("scoring_size", scoring_size) or microbatch_size
    if not (mean_over is None or callable(mean_over) or (isinstance(mean_over, str) and mean_over == "examples")):
        raise ValueError(
            f"mean_over={mean_over!r} is unknown. Use 'examples', or a function that counts a batch's tokens."
        )
    if aux_reduction is not None and not has_aux:
        raise ValueError(
            f"aux_reduction={aux_reduction!r} does nothing without has_aux=True. Set it, or leave this out."
        )
    if coupled and not exact and scoring_size is not None:
        raise ValueError(
            f"With coupled=True and exact=False, {'microbatch_size' if microbatch_size else 'scoring_size'}="
            f"{microbatch_size or scoring_size} would hide the other examples from each one. Leave exact=False out."
        )
    return BatchGrad(
        Options(
            loss_fn=loss_fn,
            microbatch_size=microbatch_size,
            select=select,
            scoring_size=scoring_size,
            sparse=sparse,
            has_aux=has_aux,
            has_state=has_state,
            axes=as_axes(axis_name),
            mean_over=mean_over,
            aux_reduction=named_reductions(aux_reduction),
            coupled=coupled,
            calling=calling_for(exact),
            max_array_bytes=optional_bytes("max_array_bytes", max_array_bytes),
            remat=checked_remat(remat),
            accumulator_dtype=accumulator_dtype,
        )
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradientFunction:
    """A gradient function whose calls `make_step` and `check_exact` can look into."""

    options: Options

    def __post_init__(self) -> None:
        object.__setattr__(self, "__name__", "grad_fn")  # For `jax.jit` and `functools.wraps`, as a function has.

    def with_call(
        self,
        use: Callable[[GradCall], Result],
        params: PyTree,
        batch: PyTree,
        args: Sequence[Argument],
        keywords: Mapping[str, Argument],
    ) -> Result:
        """Return `use(call)`, where `call` has a pure loss and a tree of parameters. Nothing is changed in place."""
        return use(GradCall.of(self.options, params, batch, args, keywords))


class BatchGrad(GradientFunction):
    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        *args: Argument,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        key: PyTree = None,
        select_key: Array | None = None,
        state: PyTree = None,
        **unknown: Argument,
    ) -> tuple[PyTree, GradInfo]:
        keywords = {"weights": weights, "scores": scores, "key": key, "select_key": select_key, "state": state}
        call = GradCall.of(self.options, params, batch, args, keywords | unknown)
        return gradient(call, Destination(self.options.accumulator_dtype))
