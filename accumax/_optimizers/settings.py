"""Settings that are a number, a schedule, or a prefix tree of those."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from accumax._base.checks import check_number, is_traced, known
from accumax._base.trees import PyTree, describe, flatten_named, is_absent
from accumax._containers.layout import BLOCK
from accumax._containers.per_tensor import Holder, Mask, Tensors

ScalarOrScheduleTree = optax.ScalarOrSchedule | PyTree


class Setting:
    """One setting, such as the learning rate. Where `mask` is false it is 0."""

    def __init__(self, name: str, option: ScalarOrScheduleTree, mask: Mask | None = None) -> None:
        if option is None:
            raise TypeError(f"{name}=None has no value. Pass a number, a schedule, or a tree of those.")
        self._name, self._option, self._mask = name, option, mask
        paths, values, _ = flatten_named(option, Partial)
        self.is_scheduled = any(map(callable, values))
        for path, value in zip(paths, values, strict=True):
            if not (callable(value) or is_absent(value)):
                check_number(describe(path, name), value, math.isfinite, "Use a finite number.")

    def check(self, params: PyTree) -> None:
        """Refuse a tree that does not match `params`."""
        if jax.tree.leaves(params):  # `optax.tree_map_params` calls init on a tree with none.
            self._spread(Tensors(params))

    def _spread(self, tensors: Tensors) -> list[list[Any]]:
        """Return, for each leaf, the number or schedule of each tensor that it holds."""
        spread = tensors.spread(self._name, self._option)
        if self._mask is None:
            return spread
        pairs = zip(spread, tensors.spread_mask("mask", self._mask), strict=True)
        return [[value if keep else 0.0 for value, keep in zip(*pair, strict=True)] for pair in pairs]

    def at(self, count: Any, tensors: Tensors) -> list[Any]:
        """Return a scalar for each leaf; for a packed buffer whose tensors differ, an array of the buffer's shape."""
        values: dict[int, Any] = {}

        def evaluate(entry: Any) -> Any:
            if id(entry) not in values:  # A schedule that many tensors share is traced once.
                value = entry(count) if callable(entry) else entry
                values[id(entry)] = value if is_traced(value) else known(value)
            return values[id(entry)]

        pairs = zip(self._spread(tensors), tensors.holders, strict=True)
        return [_for_leaf([evaluate(entry) for entry in entries], holder) for entries, holder in pairs]


def _for_leaf(values: Sequence[Any], holder: Holder) -> Any:
    if is_absent(holder.leaf):
        return None
    if holder.blocks is None or len({id(x) if is_traced(x) else x for x in values}) == 1:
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
