"""The part of `convert_state` that adds or removes a wrapper around an optimizer, or a schedule inside it."""

from collections import defaultdict

import numpy as np

from accumax._accumulation.state import AccumulateState
from accumax._base.trees import Path, describe, prefixes
from accumax._step.convert_window import Leaves

_INNER = ("inner_state", "inner_opt_state")
_WINDOW = {*AccumulateState._fields, "acc_grads", "skip_state"} - set(_INNER)
_WRAPPER = {*_WINDOW, "master", "rounding_seed"}


def rewrap(found: Leaves, wanted: Leaves) -> None:
    """Move each leaf to where `wanted` has it, if the two paths differ only in the wrappers on the way."""
    nodes: dict[Path, set[Path]] = defaultdict(set)
    for node in {node for path in wanted for node in prefixes(path)[1:] if node[-1] not in _INNER}:
        nodes[_unwrapped(node)].add(node)
    for path in [path for path in found if path not in wanted]:
        for node in reversed(prefixes(path)):
            if places := nodes.get(_unwrapped(node)) if node and node[-1] not in _INNER else None:
                if len(places) == 1 and (moved := min(places) + path[len(node) :]) not in found:
                    found[moved] = found.pop(path)
                break


def add_and_drop(found: Leaves, wanted: Leaves) -> None:
    """Start the fields of a wrapper or a schedule that is new, and drop those of one that is gone."""
    counts = [x for path, x in found.items() if path[-1:] == ("count",) and (*path[:-1], "mu") in _nodes(found)]
    counts += [x for path, x in found.items() if path[-1:] in [("count",), ("gradient_step",)]]
    new, gone = _own_fields(wanted, found), _own_fields(found, wanted)
    for path in gone:
        if path[-1] == "mini_step" and np.asarray(found[path]) > 0:
            raise ValueError(
                f"like has no window, and only opt_state has the gradients of the open one at "
                f"{describe(path[:-1], 'opt_state')}. Close it first, with flush=True."
            )
        del found[path]
    for path in new:
        if path[-1] not in ("count", "gradient_step"):
            found[path] = wanted[path]
        elif counts or path[-1] == "gradient_step":  # A schedule goes on from the number of updates so far.
            found[path] = [*counts, 0][0]


def _unwrapped(path: Path) -> Path:
    return tuple(name for name in path if name not in _INNER)


def _nodes(leaves: Leaves) -> set[Path]:
    return {node for path in leaves for node in prefixes(path)}


def _own_fields(leaves: Leaves, others: Leaves) -> list[Path]:
    """Return the leaves of the wrappers and schedules that `others` lacks altogether."""
    nodes, other_nodes = _nodes(leaves), _nodes(others)

    def is_lacking(node: Path) -> bool:
        root, field = node[:-1], node[-1]
        # Beside an inner state, or before any name of a parameter, a field is not a parameter's namesake.
        is_state = any((*root, name) in nodes for name in _INNER) or all(x.isdecimal() for x in _unwrapped(root))
        if field == "count":  # A schedule's state is a count and nothing else.
            return node in leaves and not any(x[:-1] == root for x in nodes - {node, ()}) and node not in other_nodes
        return is_state and field in _WRAPPER and (*root, "mini_step" if field in _WINDOW else field) not in other_nodes

    return [path for path in leaves if any(is_lacking(node) for node in prefixes(path)[1:])]
