"""What AdamW and Adagrad share: trees, dtypes, rescaling and clipping, the skipped step, per-tensor settings."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from accumax._optim.half_precision import rounded_update
from accumax._optim.quantized import Quantized, dequantize, quantize
from accumax._sparse.gradients import Gradients, Leaf
from accumax._util.checks import check_number, check_scalar, is_traced, known, refuse_near_misses, require_params
from accumax._util.dtypes import (
    Scalar,
    dtype_of,
    is_inexact,
    is_narrow,
    is_usable_factor,
    promote,
    scalar_as,
    storage_dtype,
    wide,
)
from accumax._util.packed_layout import BLOCK
from accumax._util.per_tensor import Holder, Mask, Tensors
from accumax._util.rounding import add_stochastically, noise_for
from accumax._util.sharding import match_type, typed_spec, with_spec
from accumax._util.trees import Path, PyTree, describe, flatten_named, is_absent

ScalarOrScheduleTree = optax.ScalarOrSchedule | PyTree


class Setting:
    """One setting, such as the learning rate. Where `mask` is false it is 0."""

    def __init__(self, name: str, option: ScalarOrScheduleTree, mask: Mask | None = None) -> None:
        if option is None:
            raise TypeError(f"{name}=None has no value. Pass a number, a schedule, or a tree of those.")
        self._name, self._option, self._mask = name, option, mask
        entries = flatten_named(option, Partial)[0]
        self.is_scheduled = any(map(callable, entries.values()))
        for path, value in entries.items():
            if not (callable(value) or is_absent(value)):
                check_number(describe(path, name), value, math.isfinite, "Use a finite number.")

    def check(self, params: PyTree) -> None:
        """Refuse a tree that does not match `params`."""
        if jax.tree.leaves(params):  # `optax.tree_map_params` calls init on a tree with none.
            self._spread(Tensors(params))

    def _spread(self, tensors: Tensors) -> dict[Path, list[optax.ScalarOrSchedule]]:
        """Return, for each leaf, the number or schedule of each tensor that it holds."""
        spread = tensors.spread(self._name, self._option)
        if self._mask is None:
            return spread
        marks = tensors.spread_mask("mask", self._mask)
        return {
            path: [value if keep else 0.0 for value, keep in zip(values, marks[path], strict=True)]
            for path, values in spread.items()
        }

    def at(self, count: Array | None, tensors: Tensors) -> dict[Path, Scalar]:
        """Return a scalar for each leaf; for a packed buffer whose tensors differ, an array of the buffer's shape."""
        values: dict[int, Scalar] = {}

        def evaluate(entry: PyTree) -> Scalar:
            if id(entry) not in values:  # A schedule that many tensors share is traced once.
                value: PyTree = entry(count) if callable(entry) else entry
                values[id(entry)] = value if (number := known(value)) is None else number
            return values[id(entry)]

        spread = self._spread(tensors)
        return {x.path: _for_leaf(list(map(evaluate, spread[x.path])), x) for x in tensors.holders if x.tensors}


def _for_leaf(values: Sequence[Scalar], holder: Holder) -> Scalar:
    if holder.blocks is None or len({id(x) if is_traced(x) else float(x) for x in values}) == 1:
        return values[0]
    blocks, dtype = holder.blocks, jax.dtypes.canonicalize_dtype(float)
    per_block = np.repeat(np.array([0.0 if is_traced(x) else x for x in values], dtype), blocks)
    if traced := {id(x): x for x in values if is_traced(x)}:
        order = {key: i for i, key in enumerate(traced)}
        index = np.repeat(np.array([order.get(id(x), -1) for x in values], np.int32), blocks)
        table = jnp.stack([jnp.real(x).astype(dtype) for x in traced.values()])
        per_block = jnp.where(index < 0, per_block, table.at[np.maximum(index, 0)].get(mode="promise_in_bounds"))
    # XLA fuses this broadcast into the kernel that uses it, so only `per_block` is ever stored.
    return jnp.broadcast_to(per_block[:, None], (sum(blocks), BLOCK)).reshape(jnp.shape(holder.leaf))


class Formula(NamedTuple):
    """The maths of an optimizer, for one tensor, one packed buffer or the gathered rows of one table."""

    advance: Callable[..., tuple[Array, ...]]  # (grad, *moments) -> moments. The last is the slow one.
    direction: Callable[..., Array]  # (grad, param, *new_moments, **settings) -> update
    rowwise: bool = False


def check_scaling(clip_gradient: ArrayLike | None, rescale_grad: ArrayLike) -> None:
    if clip_gradient is not None:
        check_number("clip_gradient", clip_gradient, lambda x: x > 0, "Use a positive bound, or None for no clipping.")
    remedy = "It would skip every step. Use a finite number other than 0."
    check_number("rescale_grad", rescale_grad, lambda x: x != 0 and math.isfinite(x), remedy)


def schedule_count(state: optax.OptState) -> Array | None:
    """Return the step count in the state that Optax keeps for a setting: it has one if the setting is a schedule."""
    return next(iter(jax.tree.leaves(state)), None)


def schedule_state(scheduled: bool) -> optax.OptState:
    return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)) if scheduled else optax.EmptyState()


class OptimizerCall:
    """One call of an optimizer. A factor of 0 or a non-finite one skips it whole."""

    def __init__(
        self,
        who: str,
        grads: PyTree,
        params: PyTree,
        factor: ArrayLike,
        clip: ArrayLike | None,
        unread: Collection[str],
    ) -> None:
        self.grads = Gradients(grads, params)
        self.grads.refuse_rows(who, f"Write sparse_rows({who}(...)).")
        self.tensors = Tensors(grads)
        refuse_near_misses(who, [*unread, *["rescale_grad"] * (known(factor) != 1)], ["rescale_grad"])
        if params is None and any(is_narrow(leaf.grad) for leaf in self.grads if leaf.is_trained):
            require_params(f"To round the update of a half-precision parameter, {who}", params)
        check_scalar("rescale_grad", factor)
        self._factor, self._clip = factor, clip
        value = known(factor)
        always = value is not None and value != 0 and math.isfinite(value)
        self._taken = None if always else is_usable_factor(jnp.asarray(factor))

    def _unless_skipped(self, new: PyTree, old: PyTree) -> PyTree:
        taken = self._taken
        return new if taken is None else jax.tree.map(lambda x, y: jnp.where(taken, x, y), new, old)

    def count(self, counters: PyTree) -> PyTree:
        """Advance every step count in `counters`."""
        return self._unless_skipped(jax.tree.map(optax.safe_increment, counters), counters)

    def apply(
        self,
        rule: Formula,
        moments: Sequence[PyTree],
        settings: Mapping[str, Mapping[Path, Scalar]],
        seed: ArrayLike = 0,
    ) -> tuple[PyTree, list[PyTree]]:
        """Return the updates and the new moments. `seed`, for stochastic rounding, must differ from step to step."""

        def apply_to(leaf: Leaf, *stored: Moment) -> tuple[Array, list[Moment]] | None:
            old = [load(x) for x in stored]
            if not is_inexact(old[-1]):  # An integer parameter, which only the state shows.
                return None
            leaf.check_shapes()
            covered = jax.ShapeDtypeStruct(leaf.shape[:1] if rule.rowwise else leaf.shape, bool)
            Leaf(leaf.path, covered, None).check_shapes(*old)
            update, new = self._compute(rule, leaf, old, {name: x[leaf.path] for name, x in settings.items()}, seed)
            new = [
                store(x, like, seed, (*leaf.path, str(i)), is_slow=i == len(stored) - 1)
                for i, (x, like) in enumerate(zip(new, stored, strict=True))
            ]
            # Encoding is not exact, so a skipped step keeps what was stored.
            return update, [
                x if isinstance(x, Array) else self._unless_skipped(x, y) for x, y in zip(new, stored, strict=True)
            ]

        results = self.grads.map(apply_to, *moments)
        return self.grads.tree({path: update for path, (update, _) in results.items()}), [
            self.grads.replace(moment, {path: new[i] for path, (_, new) in results.items()})
            for i, moment in enumerate(moments)
        ]

    def _compute(
        self, rule: Formula, leaf: Leaf, old: Sequence[Array], settings: Mapping[str, Scalar], seed: ArrayLike
    ) -> tuple[Array, list[Array]]:
        given = [dtype_of(x) for x in (leaf.grad, leaf.param) if x is not None and is_inexact(x)] or [old[-1].dtype]
        dtype = wide(*given, old[-1].dtype)
        grad, before = self._scale(jnp.asarray(leaf.grad).astype(dtype)), [x.astype(dtype) for x in old]
        param = None if leaf.param is None else jnp.asarray(leaf.param).astype(dtype)
        # The direction reads the moments that will be stored, after a skipped step has been undone. Nothing then reads
        # the old ones later, so XLA can overwrite them in place.
        after = self._unless_skipped(list(rule.advance(grad, *before)), before)
        settings = {name: scalar_as(value, dtype) for name, value in settings.items()}
        update = self._unless_skipped(rule.direction(grad, param, *after, **settings), 0)
        # Moments that are sharded more finely than their parameter must not pass that on to it.
        update = with_spec(update, typed_spec(grad if param is None else param))
        if leaf.param is not None and is_narrow(leaf.param) and not jnp.iscomplexobj(update):
            # Adagrad counts no steps. Its update shrinks from each to the next, so the bits of that are hashed too.
            noise = noise_for(update.astype(jnp.float32), seed, leaf.path, of_value=True)
            update = rounded_update(update, leaf.param, noise)
        return update.astype(promote(*given)), after

    def _scale(self, grad: Array) -> Array:
        if known(self._factor) != 1:
            grad = grad * self._unless_skipped(scalar_as(self._factor, grad.dtype), 0)
        if self._clip is None:
            return grad
        bound = scalar_as(self._clip, grad.real.dtype)
        real = jnp.clip(grad.real, -bound, bound)
        return lax.complex(real, jnp.clip(grad.imag, -bound, bound)) if jnp.iscomplexobj(grad) else real


Moment: TypeAlias = Array | Quantized


def moment_dtype(param: Array, requested: DTypeLike | None = None) -> DTypeLike:
    """Return float32 or wider for a trained leaf. An integer leaf gets the unused moments that Optax gives it."""
    return storage_dtype(requested, param) if is_inexact(param) or requested is not None else dtype_of(param)


def _quantized(stored: Moment) -> Quantized | None:
    """Recognise 8-bit state by its leaves: `nnx.Optimizer` hands it over as a mapping."""
    leaves = jax.tree.leaves(stored)
    return Quantized(*leaves) if len(leaves) == len(Quantized._fields) else None


def load(stored: Moment) -> Array:
    return dequantize(codes) if (codes := _quantized(stored)) else jnp.asarray(stored)


def store(x: Array, like: PyTree, seed: ArrayLike, path: Path, *, is_slow: bool) -> Moment:
    """Return `x` in the form of `like`.

    An average that `is_slow` changes by less than the spacing of a narrow dtype, so it is rounded stochastically.
    """
    if codes := _quantized(like):
        return jax.tree.structure(like).unflatten(quantize(x, codes, noise_for(x, seed, path)))
    if is_slow and is_narrow(like):
        x = add_stochastically(x.astype(jnp.float32), 0.0, like.dtype, noise_for(x, seed, path))
    return match_type(x, like)
