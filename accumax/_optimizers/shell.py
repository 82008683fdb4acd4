"""What AdamW and Adagrad share: trees, dtypes, rescaling and clipping, the skipped step, per-tensor settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from accumax._base.checks import check_number, check_scalar, known
from accumax._base.dtypes import dtype_of, is_inexact, is_usable_factor, promote, scalar_as, storage_dtype, wide
from accumax._base.mesh import cast_like
from accumax._base.trees import PyTree
from accumax._containers.gradients import Gradients, check_shapes, is_trained, no_update

Advance = Callable[..., tuple[Array, ...]]
"""`(grad, *moments) -> moments`, for one tensor, one packed buffer or the gathered rows of one table."""

Direction = Callable[..., Array]
"""`(grad, param, *new_moments, **settings) -> update`, likewise."""


def check_scaling(clip_gradient: ArrayLike | None, rescale_grad: ArrayLike) -> None:
    if clip_gradient is not None:
        check_number("clip_gradient", clip_gradient, lambda x: x > 0, "Use a positive bound, or None for no clipping.")
    remedy = "It would skip every step. Use a finite number other than 0."
    check_number("rescale_grad", rescale_grad, lambda x: x != 0 and math.isfinite(x), remedy)


def moment_dtype(param: Any, requested: DTypeLike | None = None) -> DTypeLike:
    """Return float32 or wider for a trained leaf. An integer leaf gets the unused moments that Optax gives it."""
    return storage_dtype(requested, param) if is_inexact(param) or requested is not None else dtype_of(param)


def schedule_count(state: Any) -> Array | None:
    """Return the step count in the state that Optax keeps for a setting: it has one if the setting is a schedule."""
    return next(iter(jax.tree.leaves(state)), None)


def schedule_state(scheduled: bool) -> optax.OptState:
    return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)) if scheduled else optax.EmptyState()


class Step:
    """One call of an optimizer. A factor of 0 or a non-finite one skips it whole."""

    def __init__(self, who: str, grads: PyTree, params: PyTree, factor: ArrayLike, clip: ArrayLike | None) -> None:
        self._grads = Gradients(grads, params)
        self._grads.refuse_rows(who, f"Write sparse_rows({who}(...)).")
        check_scalar("rescale_grad", factor)
        self._factor, self._clip = factor, clip
        value = known(factor)
        always = value is not None and value != 0 and math.isfinite(value)
        self._taken = None if always else is_usable_factor(jnp.asarray(factor))

    def _unless_skipped(self, new: Array, old: ArrayLike) -> Array:
        return new if self._taken is None else jnp.where(self._taken, new, old)

    def count(self, counters: PyTree) -> PyTree:
        """Advance every step count in `counters`."""
        return jax.tree.map(lambda n: self._unless_skipped(optax.safe_increment(n), n), counters)

    def apply(
        self,
        advance: Advance,
        direction: Direction,
        moments: Sequence[PyTree],
        settings: Mapping[str, Sequence[Any]],
        rowwise: bool = False,
    ) -> tuple[PyTree, list[PyTree]]:
        """Return the updates and the new moments. `settings` has a value for each leaf."""
        updates = []
        held = [self._grads.align(moment, "the state") for moment in moments]
        for i, (path, grad, param) in enumerate(self._grads):
            old = [moment[i] for moment in held]
            if not (is_trained(grad, param) and is_inexact(old[-1])):
                updates.append(no_update(grad, param))
                continue
            check_shapes(path, grad, param)
            check_shapes(path, jax.ShapeDtypeStruct(jnp.shape(grad)[:1], bool) if rowwise else grad, *old)
            own = {name: values[i] for name, values in settings.items()}
            update, new = self._apply_leaf(advance, direction, grad, param, old, own)
            updates.append(update)
            for moment, x in zip(held, new, strict=True):
                moment[i] = x
        return self._grads.unflatten(updates), [self._grads.unflatten(moment) for moment in held]

    def _apply_leaf(
        self, advance: Advance, direction: Direction, grad: Any, param: Any, old: list[Any], settings: dict[str, Any]
    ) -> tuple[Array, list[Array]]:
        given = [dtype_of(x) for x in (grad, param) if x is not None and is_inexact(x)] or [dtype_of(old[-1])]
        dtype = wide(*given, dtype_of(old[-1]))

        def load(x: Any) -> Array:
            return jnp.asarray(x).astype(dtype)

        g, before = self._scale(load(grad)), [load(x) for x in old]
        # The direction reads the moments as they are stored, so XLA can overwrite the old ones in place.
        after = [self._unless_skipped(*pair) for pair in zip(advance(g, *before), before, strict=True)]
        settings = {name: scalar_as(value, dtype) for name, value in settings.items()}
        update = self._unless_skipped(direction(g, None if param is None else load(param), *after, **settings), 0)
        stored = [cast_like(new, x) for new, x in zip(after, old, strict=True)]
        return update.astype(promote(*given)), stored

    def _scale(self, grad: Array) -> Array:
        if known(self._factor) != 1:
            grad = grad * self._unless_skipped(scalar_as(self._factor, grad.dtype), 0)
        if self._clip is None:
            return grad
        bound = scalar_as(self._clip, grad.real.dtype)
        real = jnp.clip(grad.real, -bound, bound)
        return lax.complex(real, jnp.clip(grad.imag, -bound, bound)) if jnp.iscomplexobj(grad) else real
