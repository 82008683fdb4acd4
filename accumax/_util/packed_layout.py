"""Where each tensor lies in the buffers of a `Packed`.

Everything here is a stored format: the grouping, the order, the padding and the digest. Checkpoints depend on it.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accumax._util.trees import Path, PyTree, TreeDef, flatten_named, is_absent

BLOCK = 128
"""Each tensor is padded to whole blocks, so a per-tensor setting takes one number a block, not one an element."""


Static = tuple[tuple[Path, object], ...]
"""The leaves of the original tree that are not arrays. They stay in the layout, and None stands in their place."""


class Tensor(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)


class Buffer(NamedTuple):
    key: str
    members: tuple[int, ...]  # Indices into `Layout.tensors`, in the order they lie in the buffer.
    shared: bool  # If not, the buffer is its one member, unchanged.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static half of a `Packed`. `jit` compares it on every call, so the digest stands in for the long fields."""

    digest: str
    treedef: TreeDef = dataclasses.field(hash=False, repr=False)
    tensors: Sequence[Tensor] = dataclasses.field(compare=False, repr=False)
    buffers: Sequence[Buffer] = dataclasses.field(compare=False, repr=False)
    static: Static = dataclasses.field(default=(), hash=False, repr=False)

    def abstract_tree(self) -> PyTree:
        """Return the original tree, with a `jax.ShapeDtypeStruct` for each tensor."""
        return self.treedef.unflatten([jax.ShapeDtypeStruct(t.shape, t.dtype) for t in self.tensors])


def plan_layout(tree: PyTree, max_size: int | None, static: Static) -> Layout:
    tensors = [Tensor(path, x.shape, x.dtype) for path, x in flatten_named(tree)[0].items() if not is_absent(x)]

    groups: dict[str, list[int]] = {}
    # Tensors of one shape lie together: XLA then compiles the same few slices again and again, which is quick.
    for index, tensor in sorted(enumerate(tensors), key=lambda pair: (pair[1].size, pair[1].shape)):
        if jnp.issubdtype(tensor.dtype, jax.dtypes.extended) or (max_size is not None and tensor.size > max_size):
            groups[f"tensor{index}"] = [index]
        elif tensor.size:
            groups.setdefault(f"{tensor.dtype}_{'2d' if len(tensor.shape) > 1 else '1d'}", []).append(index)

    ordered = sorted(groups.items())
    description = [BLOCK, [(t.path, t.shape, str(t.dtype)) for t in tensors], ordered]
    digest = hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]
    buffers = [Buffer(f"{name}_{digest}", tuple(members), not name.startswith("tensor")) for name, members in ordered]
    return Layout(digest, jax.tree.structure(tree), tensors, buffers, static)
