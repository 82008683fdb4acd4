"""The part of `convert_state` that carries an open window over."""

import math
from typing import TypeAlias

import numpy as np

from accumax._sparse.row_buffers import table_key
from accumax._util.averages import NEUTRAL
from accumax._util.dtypes import is_narrow
from accumax._util.trees import Path, PyTree, describe
from accumax._window.state import parse_key

Leaves: TypeAlias = dict[Path, PyTree]
_HostRows: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Distinct ids, and the sum of the rows of each."""


def convert_window(found: Leaves, wanted: Leaves, root: Path, call_weight: float | None, summed: bool) -> None:
    """Rewrite the leaves `found` of the window at `root`, so that they have the paths and shapes of the `wanted`."""
    old, new = _under(found, root), _under(wanted, root)
    if ("mini_step",) not in old:
        return
    for path in old:
        del found[root + path]
    if ("tally", "weight_sum") not in old:
        if call_weight is None and (calls := int(np.asarray(old["mini_step",]))):
            raise ValueError(
                f"{describe(root, 'opt_state')} holds {calls} calls of an open window, and MultiSteps does not store "
                "what they weighed. Pass call_weight=: the weight= that a call will get, or 1 if it will get none. If "
                "that MultiSteps had use_grad_mean=False, pass summed=True as well."
            )
        old = _from_multi_steps(old, new, float(call_weight or 1), summed)
    is_open = bool(np.asarray(old["mini_step",]) > 0)
    before, after = (np.shape(x["tally", "weight_sum"]) for x in (old, new))  # () or (devices,)

    for path in new:
        if path[1:2] == ("metrics",) and path[0] in ("tally", "last_tally") and path not in old:
            # Nobody knows what the calls so far gave for a new metric.
            start = np.nan if is_open else NEUTRAL[parse_key(path[2])[1]]
            old[path] = np.full(before, start) if path[0] == "tally" else np.zeros(())
    tables: Leaves = {}
    for key in {path[1] for path in (*old, *new) if path[0] == "rows"}:
        shapes = [{path: np.shape(x) for path, x in _under(state, ("rows", key)).items()} for state in (old, new)]
        if shapes[0] != shapes[1] and (rows := _take_rows(old, key, before)) is not None:
            rows = rows if is_open else (rows[0][:0], rows[1][:0])  # The sum of a closed window means nothing.
            tables |= _place_rows(rows, new, key, after, describe((*root, "rows", key), "opt_state"))
    if before != after:
        for path in [path for path in old if path[0] in ("grad_sum", "tally")]:
            how = parse_key(path[2])[1] if path[:2] == ("tally", "metrics") else "sum"
            total = {"max": np.max, "min": np.min}.get(how, np.sum)(_wide(old[path]), axis=(0,) * len(before))
            old[path] = _on_first_device(total, after, NEUTRAL[how])
    found.update({root + path: x for path, x in (old | tables).items()})


def _under(leaves: Leaves, root: Path) -> Leaves:
    return {path[len(root) :]: x for path, x in leaves.items() if path[: len(root)] == root}


def _wide(x: PyTree) -> np.ndarray:
    x = np.asarray(x)
    return x.astype(np.float32) if is_narrow(x) else x


def _on_first_device(total: np.ndarray, devices: tuple[int, ...], elsewhere: float = 0) -> np.ndarray:
    result = np.full(devices + np.shape(total), elsewhere, total.dtype)
    result[(0,) * len(devices)] = total
    return result


def _from_multi_steps(old: Leaves, new: Leaves, call_weight: float, summed: bool) -> Leaves:
    calls, updates = (int(np.asarray(old[name,])) for name in ("mini_step", "gradient_step"))
    result: Leaves = {("mini_step",): calls, ("gradient_step",): updates, ("updated",): calls == 0 and updates > 0}
    result |= {path: np.zeros((), x.dtype) for path, x in new.items() if "tally" in path[0] and len(path) == 2}
    result["tally", "weight_sum"] = np.float64(calls * call_weight)
    result |= {("inner_state", *path): x for path, x in _under(old, ("inner_opt_state",)).items()}
    for path, x in _under(old, ("acc_grads",)).items():
        # `MultiSteps` keeps zeros for an integer leaf, and `accumulate` nothing.
        if ("grad_sum", *path) in new or ("rows", table_key(path), "row_ids") in new or np.any(x):
            result["grad_sum", *path] = _wide(x) * (call_weight * (1 if summed else calls))
    return result


def _take_rows(old: Leaves, key: str, devices: tuple[int, ...]) -> _HostRows | None:
    """Remove what a state has of one table, in a buffer of either kind or in a dense sum, and return its rows."""
    if buffer := {path: old.pop(("rows", key, *path)) for path in _under(old, ("rows", key))}:
        ids, values = np.asarray(buffer["row_ids",]).ravel(), _wide(buffer["row_values",])
        return _merge(ids, values.reshape(ids.size, *values.shape[len(devices) + 1 :]))
    if (path := _dense_sum(old, key)) is None:
        return None
    total = _wide(old.pop(path)).sum(axis=(0,) * len(devices))
    ids = np.flatnonzero(total.reshape(len(total), -1).any(axis=1))
    return ids, total[ids]


def _place_rows(rows: _HostRows, new: Leaves, key: str, devices: tuple[int, ...], name: str) -> Leaves:
    """Return the leaves that hold these rows, in the form that the new state has for their table."""
    path = _dense_sum(new, key) or ("rows", key, "row_values")
    if path not in new:
        raise ValueError(f"like has no place for {name}. Make it from the parameters that the state belongs to.")
    (ids, values), shape, count = rows, new[path].shape[len(devices) :], math.prod(devices)
    if values.shape[1:] != shape[1:]:
        raise ValueError(
            f"{name} has rows of shape {values.shape[1:]}, but like needs {shape[1:]}. Use the same model."
        )
    result: Leaves = {}
    if ("rows", key, "used") in new:
        used = result["rows", key, "used"] = -(-len(ids) // count)
        if used > shape[0]:
            raise ValueError(
                f"{name} holds {used} rows a device, but like has room for {shape[0]}. Use max_rows={used} or more."
            )
        places = np.arange(len(ids)) % count, np.arange(len(ids)) // count
    else:  # There is a place for each row of the table. Ids past its end are padding.
        ids, values = ids[ids < shape[0]], values[ids < shape[0]]
        places = np.zeros_like(ids), ids
    all_ids, all_values = np.full((count, shape[0]), -1), np.zeros((count, *shape), values.dtype)
    all_ids[places], all_values[places] = ids, values
    if path[0] == "rows":
        result["rows", key, "row_ids"] = all_ids.reshape(*devices, shape[0])
    return result | {path: all_values.reshape(devices + shape)}


def _dense_sum(leaves: Leaves, key: str) -> Path | None:
    return next((path for path in leaves if path[0] == "grad_sum" and table_key(path[1:]) == key), None)


def _merge(ids: np.ndarray, values: np.ndarray) -> _HostRows:
    distinct, places = np.unique(ids[ids >= 0], return_inverse=True)
    sums = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
    np.add.at(sums, places, values[ids >= 0])
    return distinct, sums
