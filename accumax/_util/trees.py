"""Trees with readable paths, the leaves of a model that are not parameters, and the boxes of Flax."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.tree_util import GetAttrKey, keystr

PyTree: TypeAlias = Any
"""Any tree, or any node or leaf of one. Python's types cannot say more."""

Argument: TypeAlias = Any
"""A value of the user's that accumax hands on to the user's own function or transformation."""

TreeDef: TypeAlias = Any  # jaxlib ships no type for it.
Path: TypeAlias = tuple[str, ...]


class _Namesake(str):
    """The name of a key that prints like the string key beside it, as 1 does beside "1". The two are not equal."""

    def __eq__(self, other: object) -> bool:
        return type(other) is _Namesake and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return str(self)

    __hash__ = str.__hash__


def is_absent(node: object) -> bool:
    """Recognise None, `optax.MaskedNode` and other empty containers."""
    return node is None or (isinstance(node, tuple | list | dict) and not node)


def flatten_named(tree: PyTree, *leaf_types: type) -> tuple[dict[Path, PyTree], TreeDef]:
    """Return the leaves of a tree by their paths, and its structure. Absent nodes and `leaf_types` count as leaves.

    A box whose only child is `.value` adds nothing to a path, since `nnx.Optimizer` shows its variables to `init`
    in their boxes and to `update` without them.
    """
    pairs, treedef = jax.tree.flatten_with_path(tree, lambda x: is_absent(x) or isinstance(x, leaf_types))
    names = {keys[: i + 1]: keystr((key,), simple=True) for keys, _ in pairs for i, key in enumerate(keys)}
    children = Counter(node[:-1] for node in names)
    alike = Counter((node[:-1], name) for node, name in names.items())

    def named(node: tuple[object, ...]) -> Path:
        if node[-1] == GetAttrKey("value") and children[node[:-1]] == 1:
            return ()
        name = names[node]
        return (_Namesake(name) if alike[node[:-1], name] > 1 and getattr(node[-1], "key", name) != name else name,)

    leaves = {sum((named(keys[: i + 1]) for i in range(len(keys))), ()): leaf for keys, leaf in pairs}
    if len(leaves) < len(pairs):
        raise ValueError(f"Some keys of {treedef} print alike, so their leaves cannot be told apart. Rename them.")
    return leaves, treedef


def with_leaves(tree: PyTree, leaves: Mapping[Path, PyTree]) -> PyTree:
    """Return a tree with other values at some paths."""
    old, treedef = flatten_named(tree)
    return treedef.unflatten((old | dict(leaves)).values())


def describe(path: Path, root: str = "params") -> str:
    return root + "".join(f"[{name!r}]" for name in path)


def describe_all(paths: Sequence[Path], root: str = "params") -> str:
    shown = ", ".join(describe(path, root) for path in paths[:6])
    return (shown or "no entries") + (f" and {len(paths) - 6} more" if len(paths) > 6 else "")


def prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def find_nodes(tree: PyTree, matches: Callable[[PyTree], bool]) -> list[PyTree]:
    """Return the outermost nodes that match."""
    return [node for node in jax.tree.leaves(tree, matches) if matches(node)]


def nodes_of(tree: PyTree, *types: type) -> list[PyTree]:
    """Return the outermost nodes that have one of these types."""
    return find_nodes(tree, lambda node: isinstance(node, types))


def is_instance_of(node: object, package: str, *names: str) -> bool:
    """Like `isinstance`, for classes of a package that accumax does not import."""
    return any(cls.__name__ in names and cls.__module__.startswith(package) for cls in type(node).__mro__)


def _is_module(node: object) -> bool:
    return is_instance_of(node, "equinox", "Module")


def is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def is_parameter(tree: PyTree) -> list[bool]:
    """Return which leaves are arrays. A Python number counts as one, except inside an Equinox module."""
    return [
        is_array(leaf) or (leaf is node and isinstance(leaf, int | float | complex))
        for node in jax.tree.leaves(tree, _is_module)
        for leaf in jax.tree.leaves(node)
    ]


def arrays_of(tree: PyTree) -> PyTree:
    """Return the tree with None in place of each leaf that is not a parameter."""
    keep = is_parameter(tree)
    if all(keep):
        return tree
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten([x if kept else None for x, kept in zip(leaves, keep, strict=True)])


def with_static(arrays: PyTree, original: PyTree) -> PyTree:
    """Undo `arrays_of`: put the other leaves of `original` back."""
    keep = is_parameter(original)
    if all(keep):
        return arrays
    leaves, treedef = jax.tree.flatten(original)
    new = iter(jax.tree.leaves(arrays))
    return treedef.unflatten([next(new) if kept else x for x, kept in zip(leaves, keep, strict=True)])


def sharded_by_rows(tree: PyTree) -> PyTree:
    """Cut the names in each box to the first, for arrays that have one entry for each row of their parameter."""

    def cut(box: PyTree) -> PyTree:
        if is_instance_of(box, "flax", "Partitioned"):
            return box.replace(names=box.names[:1])
        if is_instance_of(box, "flax", "Variable"):
            for name in {"out_sharding", "sharding_names"} & set(box.get_metadata()):
                box.set_metadata(name, (names := box.get_metadata(name)) and names[:1])
        return box

    return jax.tree.map(cut, tree, is_leaf=lambda node: is_instance_of(node, "flax", "Partitioned", "Variable"))


def boxed_like(tree: PyTree, like: PyTree) -> PyTree:
    """Put the leaves of `tree` into the boxes of `like`, if the two differ in nothing else."""
    leaves, (others, treedef) = flatten_named(tree)[0], flatten_named(like)
    return treedef.unflatten(leaves.values()) if list(leaves) == list(others) else tree
