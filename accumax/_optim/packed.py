"""`Packed`: many tensors in few buffers."""

from collections.abc import Hashable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import DictKey

from accumax._sparse.row_sparse import is_sparse
from accumax._util.checks import optional_count
from accumax._util.leading_axis import whole_rows
from accumax._util.packed_layout import BLOCK, Layout, Tensor, plan_layout
from accumax._util.per_tensor import Buffers
from accumax._util.sharding import on_mesh_of
from accumax._util.trees import PyTree, arrays_of, find_nodes, flatten_named, with_leaves
from accumax._util.xla import behind_barrier

_FAN_OUT = 32


@jax.tree_util.register_pytree_with_keys_class
class Packed(Buffers):
    """A pytree whose leaves are a few buffers that hold many tensors. Make one with `pack`."""

    def unpack(self) -> PyTree:
        """Return the original tree. Call this inside the loss, and the gradient arrives packed."""
        tensors = self._layout.tensors
        leaves: dict[int, Array] = {}
        for buffer, boxed in zip(self._layout.buffers, self._buffers, strict=True):
            (data,) = jax.tree.leaves(boxed)  # In an NNX module, each buffer is an `nnx.Param`.
            parts = _split(jnp.ravel(data), [tensors[i] for i in buffer.members]) if buffer.shared else [data]
            leaves.update(zip(buffer.members, parts, strict=True))
        # Empty tensors are in no buffer.
        tree = self._layout.treedef.unflatten(
            [leaves[i] if i in leaves else jnp.zeros(t.shape, t.dtype) for i, t in enumerate(tensors)]
        )
        return with_leaves(tree, dict(self._layout.static)) if self._layout.static else tree

    def __contains__(self, key: object) -> bool:
        # Flax's TrainState asks whether a name is `in` the parameters.
        return any(buffer.key == key for buffer in self._layout.buffers)

    def __repr__(self) -> str:
        def show(data: PyTree) -> str:
            return f"{data.dtype}{list(data.shape)}" if hasattr(data, "shape") else repr(data)

        pairs = zip(self._layout.buffers, self._buffers, strict=True)
        buffers = "".join(f"{show(data)} holds {len(buffer.members)}, " for buffer, data in pairs)
        return f"Packed({len(self._layout.tensors)} tensors: {buffers}layout {self._layout.digest})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], Layout]:
        keys = [DictKey(buffer.key) for buffer in self._layout.buffers]
        return list(zip(keys, self._buffers, strict=True)), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, buffers: Sequence[PyTree]) -> Self:
        return cls(layout, buffers)


def pack(params: PyTree, *, max_size: int | None = None) -> Packed:
    """Lay many tensors out in a few buffers, so that an optimizer runs one kernel a buffer instead of one a tensor.

    Keep the parameters packed, and call `.unpack()` inside the loss. Tensors are grouped by dtype and by `ndim > 1`,
    and a buffer has `ndim > 1` if its tensors do. The buffers' keys carry a digest of the paths, shapes and dtypes,
    so a checkpoint of another layout is refused.

    Args:
        params: Any pytree. Leaves that are not arrays come back from `unpack` as they are.
        max_size: A tensor with more elements keeps a buffer, and so a sharding, of its own. None packs them all.

    Returns:
        A `Packed`, which is a pytree of the buffers.

    Examples:
        >>> packed = pack({"w": jnp.ones((3, 4)), "v": jnp.ones((4, 2)), "b": jnp.zeros(2)})
        >>> [buffer.shape for buffer in jax.tree.leaves(packed)]
        [(128,), (2, 128)]
        >>> packed.unpack()["w"].shape
        (3, 4)
    """
    if find_nodes(params, is_sparse):
        raise TypeError("params holds a RowSparse, but a buffer has no rows. Keep tables beside the packed tree.")
    original, params = flatten_named(params)[0], jax.tree.map(jnp.asarray, arrays_of(params))
    static = tuple((path, original[path]) for path, x in flatten_named(params)[0].items() if x is None)
    layout = plan_layout(params, optional_count("max_size", max_size), tuple(x for x in static if x[1] is not None))
    leaves = jax.tree.leaves(params)
    buffers = [_join([leaves[i] for i in b.members]) if b.shared else leaves[b.members[0]] for b in layout.buffers]
    return on_mesh_of(params, Packed(layout, buffers))


def _join(tensors: Sequence[Array]) -> Array:
    flat = jnp.concatenate([jnp.pad(whole_rows(x, x.ndim).ravel(), (0, -x.size % BLOCK)) for x in tensors])
    return flat.reshape(-1, BLOCK) if tensors[0].ndim > 1 else flat


def _split(flat: Array, tensors: Sequence[Tensor]) -> list[Array]:
    """Cut a buffer into its tensors, by splitting it into a few parts and each of those again.

    The gradient of a split is a concatenation, and XLA takes far longer to compile one of thousands of operands than
    many small ones. The barrier keeps it from merging those back into one.
    """
    if len(tensors) == 1:
        return [flat[: tensors[0].size].reshape(tensors[0].shape)]
    step = 1
    while step * _FAN_OUT < len(tensors):
        step *= _FAN_OUT
    groups = [tensors[i : i + step] for i in range(0, len(tensors), step)]
    parts = lax.split(flat, [BLOCK * sum(t.blocks for t in group) for group in groups])
    if step > 1:
        parts = behind_barrier(parts)
    return [x for part, group in zip(parts, groups, strict=True) for x in _split(part, group)]
