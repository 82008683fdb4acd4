"""`MultiSteps`: Optax's class, whose state is a view of a window."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from accumax._sparse.gradients import Gradients, Leaf
from accumax._sparse.row_buffers import Capacity
from accumax._util.checks import check_scalar, checked_transform
from accumax._util.dtypes import (
    check_storage_dtype,
    check_sum_dtype,
    dtype_of,
    is_inexact,
    is_usable_factor,
    scalar_as,
    scalar_dtype,
    storage_dtype,
    wide,
)
from accumax._util.replicas import Replicas
from accumax._util.sharding import initializer, match_type
from accumax._util.trees import Argument, PyTree, is_absent
from accumax._util.xla import zero_if
from accumax._window.inner import Extras, Updates, Use
from accumax._window.state import AccumulateState, AnyTally, empty_tally, has_updated
from accumax._window.sums import Storage
from accumax._window.window import Accumulation, EveryK, OpenWindow, check_every_k, fixed_length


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
        accumulator_dtype: The dtype of the running mean. One of half precision is rounded stochastically.

    Examples:
        >>> tx = MultiSteps(optax.sgd(1.0), every_k_schedule=2)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> updates, state = tx.update(3.0, state)
        >>> float(updates), bool(tx.has_updated(state))
        (-2.0, True)
    """

    _window: "_RunningMean"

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
        check_sum_dtype(None if use_grad_mean else accumulator_dtype)  # A mean is no larger than its terms.
        storage = Storage(Replicas(()), accumulator_dtype, Capacity(every_k=fixed_length(every_k_schedule)))
        window = _RunningMean(
            opt, every_k_schedule, storage, "sum", use_grad_mean=use_grad_mean, should_skip=should_skip_update_fn
        )
        self = super().__new__(cls, initializer(window.init), window)
        self._window = window
        return self

    def __getnewargs__(self) -> tuple[Argument, ...]:
        window = self._window
        return window.inner, window.every_k, window.use_grad_mean, window.should_skip, window.storage.dtype

    @property
    def inner_opt(self) -> optax.GradientTransformationExtraArgs:
        """The wrapped transformation."""
        return self._window.inner

    def has_updated(self, state: optax.OptState) -> Array:
        """Return whether the last call that counted closed a window."""
        return has_updated(state)

    def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
        """Return `init` and `update` as a plain transformation."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _RunningMean(Accumulation):
    """A window whose sum is the mean so far: the n-th call adds an n-th of its gradient's difference from that."""

    use_grad_mean: bool
    should_skip: optax.ShouldSkipUpdateFunction | None

    def init(self, params: PyTree) -> optax.OptState:
        inner_state = self._init_inner("MultiSteps", params)
        mini_step, gradient_step = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        acc_grads = jax.tree.map(lambda x: jnp.zeros_like(x, storage_dtype(self.storage.dtype, x)), params)
        _, skip_state = self._decide_skip(self.should_skip and optax.tree.zeros_like(params), gradient_step, params)
        return optax.MultiStepsState(mini_step, gradient_step, inner_state, acc_grads, skip_state)

    def _decide_skip(self, grads: PyTree, gradient_step: Array, params: PyTree) -> tuple[Array, PyTree]:
        skips, skip_state = (False, ()) if self.should_skip is None else self.should_skip(grads, gradient_step, params)
        if dtype_of(skips) != jnp.bool_ or jnp.shape(skips) != ():
            raise ValueError(f"should_skip_update_fn returned {jax.typeof(skips)}. It must return a boolean scalar.")
        return jnp.asarray(skips), skip_state

    def call(self, grads: Gradients, use: Use, extras: Extras) -> tuple[Updates, Use]:
        state: PyTree = use.state
        grads.refuse_rows("MultiSteps", "Use accumulate.")
        given, stored = {leaf.path: leaf.grad for leaf in grads}, grads.align(state.acc_grads, "the state")
        skips, skip_state = self._decide_skip(grads.tree(given), state.gradient_step, grads.params)
        check_scalar("rescale_grad", factor := extras.given.get("rescale_grad", 1))
        skips |= ~is_usable_factor(jnp.asarray(factor))

        def term(leaf: Leaf, old: Array) -> Array | None:
            if not is_inexact(leaf.grad if leaf.param is None else leaf.param):
                return None
            leaf.check_shapes(old)
            grad = jnp.asarray(leaf.grad, wide(old.dtype, dtype_of(leaf.grad)))
            grad = grad * scalar_as(factor, grad.dtype)
            return grad - old.astype(grad.dtype) if self.use_grad_mean else grad

        terms = grads.map(term, state.acc_grads)
        # Optax keeps zeros for an integer leaf too. To a window, a skipped call is one of weight 0 that is not counted.
        sums = {
            path: x if path in terms or is_absent(given[path]) else optax.MaskedNode() for path, x in stored.items()
        }
        tally = empty_tally(scalar_dtype(terms.values()), {})
        tally = tally._replace(weight_sum=tally.weight_sum + jnp.asarray(state.mini_step, tally.weight_sum.dtype))
        view = AccumulateState(
            state.mini_step, state.gradient_step, skips, grads.tree(sums), {}, tally, tally, state.inner_opt_state
        )
        share = 1 / (tally.weight_sum + 1) if self.use_grad_mean else 1
        own = {"weight": ~skips, "rescale_grad": share, "flush": extras.given.get("flush", False)}
        window = self.add(Gradients(grads.tree(given | terms), grads.params), view, Extras(own))
        view = view._replace(mini_step=state.mini_step - skips.astype(jnp.int32))
        updates, use = self.close(window._replace(grads=grads, extras=extras), use._replace(state=view))

        view, sums = use.state, grads.align(use.state.grad_sum, "the state")
        means = stored | {path: zero_if(view.mini_step == 0, sums[path]) for path in terms}
        skip_state = jax.tree.map(match_type, skip_state, state.skip_state)
        calls, steps = jax.tree.map(match_type, view[:2], state[:2])
        return updates, use._replace(
            state=optax.MultiStepsState(calls, steps, view.inner_state, grads.tree(means), skip_state)
        )

    def _run_inner(self, window: OpenWindow, means: Updates, total: AnyTally, inner: Use) -> tuple[Updates, Use]:
        """Optax gives `opt` the dtypes of the gradients, and the keywords of the closing call."""
        dtypes = {x.path: dtype_of(x.grad) for x in window.grads if x.path in means and is_inexact(x.grad)}
        means = means | {path: jnp.asarray(means[path], dtype) for path, dtype in dtypes.items()}
        extras = window.extras.offering(rescale_grad=1) if "rescale_grad" in window.extras.given else window.extras
        return inner.run_inner(self.inner, window.grads, means, extras)
