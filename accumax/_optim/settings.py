"""Settings that are a number, a schedule, or a prefix tree of those."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from accumax._util.checks import check_number, is_traced, known
from accumax._util.dtypes import Scalar
from accumax._util.packed_layout import BLOCK
from accumax._util.per_tensor import Holder, Mask, Tensors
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
