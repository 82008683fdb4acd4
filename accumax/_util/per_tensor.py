"""Masks, per-tensor settings and `sparse=`: options that refer to the original tree, even where it is packed."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeGuard

import jax
from jax.tree_util import Partial

from accumax._util.dtypes import is_inexact
from accumax._util.packed_layout import Layout
from accumax._util.trees import Path, PyTree, describe, describe_all, flatten_named, is_absent, prefixes

Mask = PyTree | Callable[[PyTree], PyTree]


class Buffers:
    """The part of a `Packed` that options need: its buffers, and where each tensor lies in them."""

    def __init__(self, layout: Layout, buffers: Sequence[PyTree]) -> None:
        self._layout = layout
        self._buffers = tuple(buffers)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Layout]:
        return self._buffers, self._layout


def is_packed(node: object) -> TypeGuard[Buffers]:
    return isinstance(node, Buffers)


class Holder(NamedTuple):
    """A leaf of the parameters, and the original tensors that it holds."""

    path: Path
    leaf: PyTree
    tensors: Sequence[Path]
    blocks: Sequence[int] | None = None  # Of each tensor, if they share a buffer.
    packed: bool = False


class Tensors:
    """The original tensors of a tree."""

    def __init__(self, params: PyTree) -> None:
        self._params = params
        self.holders: list[Holder] = []
        self._optional: list[Path] = []  # Absent nodes and empty packed tensors: an option may name them or not.
        for path, node in flatten_named(params, Buffers)[0].items():
            if is_packed(node):
                self._add_packed(path, node)
            elif is_absent(node):
                self.holders.append(Holder(path, node, []))
                self._optional.append(path)
            else:
                self.holders.append(Holder(path, node, [path]))

    def _add_packed(self, path: Path, packed: Buffers) -> None:
        buffers, layout = packed.tree_flatten()
        for buffer, data in zip(layout.buffers, buffers, strict=True):
            members = [layout.tensors[i] for i in buffer.members]
            blocks = [t.blocks for t in members] if buffer.shared else None
            self.holders.append(Holder((*path, buffer.key), data, [path + t.path for t in members], blocks, True))
        self._optional += [path + t.path for t in layout.tensors if not t.size]

    def spread(self, name: str, option: PyTree) -> dict[Path, list[PyTree]]:
        """Return, for each holder, the entry of the prefix tree `option` for each of its tensors."""
        entries = {path: value for path, value in flatten_named(option, Partial)[0].items() if not is_absent(value)}
        used: set[Path] = set()

        def find(holder: Holder, tensor: Path) -> PyTree:
            # An option made by mapping over a Packed names its buffers instead of its tensors.
            prefix = next((prefix for prefix in (*prefixes(tensor), holder.path) if prefix in entries), None)
            if prefix is None:
                raise ValueError(
                    f"{name} has no entry for {describe(tensor)}. Give one value, or a tree that is a prefix of the "
                    f"parameters; this one has {describe_all(list(entries), name)}."
                )
            used.add(prefix)
            return entries[prefix]

        spread = {holder.path: [find(holder, tensor) for tensor in holder.tensors] for holder in self.holders}
        optional = set(self._optional)
        used.update(prefix for path in optional for prefix in prefixes(path))
        unused = [path for path in entries if path and path not in used and optional.isdisjoint(prefixes(path))]
        if unused:
            raise ValueError(f"{describe_all(unused, name)} matches no parameter. Remove it, or correct its name.")
        return spread

    def spread_mask(self, name: str, mask: Mask) -> dict[Path, list[bool]]:
        """Like `spread`, for an Optax mask: a prefix tree of bools, or a function that makes one."""
        # An Equinox module full of bools is callable too.
        if callable(mask) and (isinstance(mask, Partial) or all(map(callable, jax.tree.leaves(mask)))):
            original = jax.tree.map(
                lambda x: x.tree_flatten()[1].abstract_tree() if is_packed(x) else x, self._params, is_leaf=is_packed
            )
            mask = mask(original)
        for value in jax.tree.leaves(mask):
            if isinstance(value, str) or getattr(value, "shape", ()) != ():
                raise TypeError(f"{name} holds {value!r}. Give one bool for each tensor or subtree.")
        return {path: list(map(bool, values)) for path, values in self.spread(name, mask).items()}


def marked_paths(name: str, option: str | Mask, tree: PyTree, root: str = "batch") -> list[Path]:
    """Return the leaves that a regular expression or a mask marks. To mark none is an error."""
    tensors = Tensors(tree)
    if isinstance(option, str):
        try:
            pattern = re.compile(option)
        except re.error as error:
            raise ValueError(f"{name}={option!r} is not a regular expression ({error}). Use re.escape.") from None
        marks = {x.path: [bool(pattern.search("/".join(path))) for path in x.tensors] for x in tensors.holders}
    else:
        marks = tensors.spread_mask(name, option)
    if not (marked := [x for x in tensors.holders if any(marks[x.path])]):
        paths, what = [path for x in tensors.holders for path in x.tensors], "parameter" if root == "params" else "leaf"
        raise ValueError(f"{name}={option!r} matches no {what}. Name some of {describe_all(paths, root)}.")
    for holder in marked:
        if holder.packed:
            raise ValueError(
                f"{name}={option!r} marks a tensor in the Packed at {describe(holder.path[:-1], root)}, but a buffer "
                "has no rows. Keep tables beside the packed tree."
            )
    return [x.path for x in marked]


def find_tables(sparse: str | Mask | None, params: PyTree, name: str = "sparse") -> list[Path]:
    """Return the paths of the leaves that `sparse=` marks."""
    if sparse is None:
        return []
    paths, leaves = marked_paths(name, sparse, params, "params"), flatten_named(params)[0]
    for path in paths:
        if not (is_inexact(leaves[path]) and jax.typeof(leaves[path]).ndim):
            raise ValueError(
                f"{name}={sparse!r} marks {describe(path)}, which is {jax.typeof(leaves[path])} and not a table of "
                "floating rows. Leave it out of sparse=."
            )
    return paths
