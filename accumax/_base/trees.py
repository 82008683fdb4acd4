"""Flattening trees with readable paths."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import GetAttrKey, keystr

PyTree = Any
TreeDef = Any  # jaxlib ships no type for it.
Path = tuple[str, ...]


def is_absent(node: Any) -> bool:
    """Recognise None, `optax.MaskedNode` and other empty containers."""
    return node is None or (isinstance(node, tuple | list | dict) and not node)


def flatten_named(tree: PyTree, *leaf_types: type) -> tuple[list[Path], list[Any], TreeDef]:
    """Return the paths, leaves and structure of a tree. Absent nodes and `leaf_types` count as leaves.

    A box whose only child is `.value` adds nothing to a path, since `nnx.Optimizer` shows its variables to `init`
    in their boxes and to `update` without them.
    """
    pairs, treedef = jax.tree.flatten_with_path(tree, lambda x: is_absent(x) or isinstance(x, leaf_types))
    nodes = {keys[: i + 1] for keys, _ in pairs for i in range(len(keys))}
    children = Counter(node[:-1] for node in nodes)
    box = GetAttrKey("value")
    paths = [
        tuple(keystr((key,), simple=True) for i, key in enumerate(keys) if key != box or children[keys[:i]] > 1)
        for keys, _ in pairs
    ]
    return paths, [leaf for _, leaf in pairs], treedef


def describe(path: Path, root: str = "params") -> str:
    return root + "".join(f"[{name!r}]" for name in path)


def find_nodes(tree: PyTree, matches: Callable[[Any], bool]) -> list[Any]:
    """Return the outermost nodes that match."""
    return [node for node in jax.tree.leaves(tree, matches) if matches(node)]
