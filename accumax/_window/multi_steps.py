"""`MultiSteps`: Optax's class and state, behind the gate."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from accumax._sparse.gradients import Gradients, Leaf, refuse_overwritten
from accumax._util.averages import add_weighted
from accumax._util.checks import check_scalar, checked_transform, warn
from accumax._util.dtypes import check_storage_dtype, dtype_of, is_inexact, storage_dtype, wide
from accumax._util.protocol import refuse_outermost_inside
from accumax._util.sharding import initializer, match_type
from accumax._util.trees import Argument, PyTree, is_absent
from accumax._util.xla import zero_if
from accumax._window.gate import Updates, gated
from accumax._window.inner import Extras, Updating, Use, Windowed
from accumax._window.state import has_updated
from accumax._window.sums import warn_of_missing_gradients, warn_of_overflow
from accumax._window.window import EveryK, check_every_k, fixed_length, window_is_full


@jax.tree_util.register_static
class MultiSteps(optax.GradientTransformationExtraArgs):
    """`optax.MultiSteps`, but `opt` runs once a window instead of on every call.

    The arguments, methods, update dtypes and state (`optax.MultiStepsState`, a running mean) are Optax's, so a
    checkpoint moves both ways. `update(..., flush=True)` closes the window early, which Optax's cannot. For weights,
    sparse rows or several devices, use `accumulate`.

    Args:
        opt: The transformation to run.
        every_k_schedule: Calls in a window: an int, an array, or a schedule of the update count.
        use_grad_mean: If false, `opt` gets the sum.
        should_skip_update_fn: As in Optax: a call that it rejects is as if never made.
        accumulator_dtype: The dtype of the running mean.

    Examples:
        >>> tx = MultiSteps(optax.sgd(1.0), every_k_schedule=2)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> updates, state = tx.update(3.0, state)
        >>> float(updates), bool(tx.has_updated(state))
        (-2.0, True)
    """

    _mean: "_RunningMean"

    def __new__(
        cls,
        opt: optax.GradientTransformation,
        every_k_schedule: EveryK,
        use_grad_mean: bool = True,
        should_skip_update_fn: optax.ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: DTypeLike = jnp.float32,
    ) -> Self:
        opt = checked_transform("opt", opt)
        check_every_k("every_k_schedule", every_k_schedule)
        check_storage_dtype("accumulator_dtype", accumulator_dtype)
        warn_of_overflow(None if use_grad_mean else accumulator_dtype)
        _warn_of_rounding(accumulator_dtype, fixed_length(every_k_schedule))
        mean = _RunningMean(opt, every_k_schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype)
        self = super().__new__(cls, initializer(mean.init), mean.update)
        self._mean = mean
        return self

    def __getnewargs__(self) -> tuple[Argument, ...]:
        return tuple(vars(self._mean).values())

    @property
    def inner_opt(self) -> optax.GradientTransformationExtraArgs:
        """The wrapped transformation."""
        return self._mean.opt

    def has_updated(self, state: optax.OptState) -> Array:
        """Return whether the last call that counted closed a window."""
        return has_updated(state)

    def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
        """Return `init` and `update` as a plain transformation."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _RunningMean(Windowed):
    opt: optax.GradientTransformationExtraArgs
    every_k: EveryK
    use_grad_mean: bool
    should_skip: optax.ShouldSkipUpdateFunction | None
    dtype: DTypeLike

    def _decide_skip(self, grads: PyTree, gradient_step: Array, params: PyTree) -> tuple[Array, PyTree]:
        skips, skip_state = (False, ()) if self.should_skip is None else self.should_skip(grads, gradient_step, params)
        if dtype_of(skips) != jnp.bool_ or jnp.shape(skips) != ():
            raise ValueError(f"should_skip_update_fn returned {jax.typeof(skips)}. It must return a boolean scalar.")
        return jnp.asarray(skips), skip_state

    def init(self, params: PyTree) -> optax.MultiStepsState:
        refuse_overwritten(
            "MultiSteps", params, "Keep that collection out of the optimizer, as Flax's TrainState does."
        )
        inner_state = self.opt.init(params)
        refuse_outermost_inside("MultiSteps", inner_state)
        mini_step, gradient_step = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        acc_grads = jax.tree.map(lambda x: jnp.zeros_like(x, storage_dtype(self.dtype, x)), params)
        _, skip_state = self._decide_skip(self.should_skip and optax.tree.zeros_like(params), gradient_step, params)
        return optax.MultiStepsState(mini_step, gradient_step, inner_state, acc_grads, skip_state)

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Argument
    ) -> tuple[PyTree, optax.OptState]:
        grads = Gradients(updates, params)
        results, (state,) = self.call(grads, Updating(state), Extras(extra))
        return grads.tree(results), state

    def call(self, grads: Gradients, use: Use, extras: Extras) -> tuple[Updates, Use]:
        state: PyTree = use.state
        grads.refuse_rows("MultiSteps", "Use accumulate.")
        given = {leaf.path: leaf.grad for leaf in grads}
        skips, skip_state = self._decide_skip(grads.tree(given), state.gradient_step, grads.params)
        batches = optax.safe_increment(state.mini_step)
        closes = ~skips & window_is_full("every_k_schedule", self.every_k, batches, state.gradient_step)
        check_scalar("flush", flush := extras.given.get("flush", False))
        closes |= jnp.asarray(flush, bool) & (~skips | (state.mini_step > 0))
        stored = grads.align(state.acc_grads, "the state")
        summed = [path for path, grad in given.items() if is_absent(grad) and not is_absent(stored[path])]
        warn_of_missing_gradients(grads, summed, fixed_length(self.every_k))

        def add(leaf: Leaf, old: Array) -> Array | None:
            if not is_inexact(leaf.grad if leaf.param is None else leaf.param):
                return None
            leaf.check_shapes(old)
            if not self.use_grad_mean:
                return add_weighted(jnp.asarray(old), leaf.grad, ~skips)
            common = wide(old.dtype, dtype_of(leaf.grad))
            share = jnp.where(skips, 0, 1 / batches.astype(common))
            return add_weighted(jnp.asarray(old), jnp.asarray(leaf.grad, common) - old.astype(common), share)

        def run(means: Updates, inner: Use) -> tuple[Updates, Use, Updates]:
            # Optax gives `opt` the dtypes of the gradients.
            dtypes = {path: dtype_of(given[path]) for path in means if is_inexact(given[path])}
            window = means | {path: jnp.asarray(means[path], dtype) for path, dtype in dtypes.items()}
            updates, inner = inner.run_inner(self.opt, grads, window, extras)
            return updates, inner, means

        inner = use._replace(state=state.inner_opt_state)
        updates, inner, means = gated(closes, run, grads.map(add, state.acc_grads), inner, "auto")
        means = {path: jax.tree.map(lambda x: zero_if(closes, x), x) for path, x in (stored | means).items()}
        return updates, inner._replace(
            state=optax.MultiStepsState(
                mini_step=jnp.where(closes, 0, jnp.where(skips, state.mini_step, batches)),
                gradient_step=jnp.where(closes, optax.safe_increment(state.gradient_step), state.gradient_step),
                inner_opt_state=inner.state,
                acc_grads=jax.tree.map(match_type, grads.tree(means), state.acc_grads),
                skip_state=jax.tree.map(match_type, skip_state, state.skip_state),
            ),
        )


def _warn_of_rounding(dtype: DTypeLike | None, every_k: float | None) -> None:
    """Warn of a half-precision mean that, rounded to nearest as Optax's is, will lose whole gradients."""
    if dtype is None or jnp.dtype(dtype).itemsize >= 4:
        return
    # A sum of k terms rounds the last of them by up to k·eps/2 of itself: a sixteenth at this length.
    longest = int(1 / (8 * float(jnp.finfo(dtype).eps)))
    if every_k is None or every_k > longest:
        warn(
            f"accumulator_dtype={jnp.dtype(dtype)} rounds away much of each gradient in a window of more than "
            f"{longest} calls. Use accumulate, which rounds stochastically, or leave accumulator_dtype out."
        )
