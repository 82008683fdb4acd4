"""`convert_state`: an optimizer's state in the form of another."""

import math
from collections import defaultdict
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._optim.quantized import Quantized, dequantize, quantize, quantized_zeros
from accumax._sparse.row_buffers import table_key
from accumax._util.checks import check_number
from accumax._util.dtypes import is_narrow, is_typed_key
from accumax._util.sums import NEUTRAL
from accumax._util.trees import Path, PyTree, describe, describe_all, prefixes
from accumax._window.state import AccumulateState, parse_key

Leaves: TypeAlias = dict[Path, PyTree]
_HostRows: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Distinct ids, and the sum of the rows of each."""


def convert_state(
    opt_state: PyTree, like: optax.OptState, *, call_weight: float | None = None, summed: bool = False
) -> optax.OptState:
    """Return `opt_state` with the structure, dtypes and sharding of `like`, so that a run goes on under other options.

    It converts between numbers of devices, between values of `max_rows`, between buffers of rows and dense sums,
    between float and 8-bit moments, and from `optax.MultiSteps` to `accumulate`. An open window stays open, with all
    its gradients. It adds or removes `accumulate`, `master_weights` and `stochastic_rounding` around an optimizer, and
    changes a constant setting into a schedule or back; the moments and the count carry over.

    The work goes through the host, so call it outside `jit`. Each device gets only its own shard.

    Args:
        opt_state: A state, or the nested dicts and lists that Orbax and `flax.serialization.msgpack_restore` return
            for one when they have no target.
        like: A fresh `tx.init(params)` of the transformation that is to go on. It is not changed.
        call_weight: What each call in the open window of a `MultiSteps` weighed, since that state stores no weights.
            With `make_step`, it is the `info.weight` of a batch; in a loop that passes no `weight=`, it is 1.
        summed: That `MultiSteps` had `use_grad_mean=False`.

    Returns:
        The converted state.

    Raises:
        ValueError: If a leaf does not match, or a gradient would be lost. The message names the leaf.

    Examples:
        >>> old, new = optax.MultiSteps(optax.sgd(1.0), 2), accumax.accumulate(optax.sgd(1.0), 2)
        >>> _, state = old.update(jnp.array(1.0), old.init(jnp.zeros(())))
        >>> state = convert_state(state, new.init(jnp.zeros(())), call_weight=32)
        >>> float(new.update(3.0, state, weight=32)[0])
        -2.0
    """
    if call_weight is not None:
        check_number("call_weight", call_weight, lambda x: 0 < x < np.inf, "Use a finite weight above 0.")
    found, wanted = _leaves(opt_state), _leaves(like)
    # An outer window goes first, since it renames what is inside it.
    for path in sorted((path[:-2] for path in wanted if path[-2:] == ("last_tally", "weight_sum")), key=len):
        _convert_window(found, wanted, path, call_weight, summed)
    _rewrap(found, wanted)
    _convert_moments(found, wanted)
    _add_and_drop(found, wanted)

    if found.keys() != wanted.keys():
        missing, extra = [path for path in wanted if path not in found], [path for path in found if path not in wanted]
        raise ValueError(
            f"opt_state does not match like. Only like has {describe_all(missing, 'like')}, and only opt_state has "
            f"{describe_all(extra, 'opt_state')}. Make like from the same parameters and the same chain of "
            "transformations."
        )
    return jax.tree.structure(like).unflatten([_as_leaf(path, found[path], x) for path, x in wanted.items()])


def _leaves(node: PyTree, path: Path = ()) -> Leaves:
    """Return the arrays of a tree in their order, by paths that are the same for a state and for its raw dicts."""
    if jax.tree_util.all_leaves([node]):
        return {path: node}
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    children = {jax.tree_util.keystr(keys, simple=True): child for keys, child in pairs}
    if list(children) == ["value"]:  # A box of Flax's, which some checkpoints have and others do not.
        return _leaves(children["value"], path)
    return {key: x for name, child in children.items() for key, x in _leaves(child, (*path, name)).items()}


def _convert_moments(found: Leaves, wanted: Leaves) -> None:
    for path in {path[:-1] for path in (*found, *wanted) if path[-1:] == ("codes",)}:
        fields = [(*path, name) for name in Quantized._fields]
        if path in wanted and all(field in found for field in fields):
            like, stored = wanted[path], Quantized._make(np.asarray(found.pop(field)) for field in fields)
            _check_shape(path, stored.codes, like)
            form = jax.tree.map(_sharding, quantized_zeros(like, stored.codes.dtype))
            found[path] = jax.jit(dequantize, out_shardings=_sharding(like))(jax.device_put(stored, form))
        elif path in found and all(field in wanted for field in fields):
            like = Quantized(*(wanted[field] for field in fields))
            _check_shape(path, found[path], like.codes)
            encode = jax.jit(quantize, out_shardings=jax.tree.map(_sharding, like))
            moment = jax.device_put(np.asarray(found.pop(path)), _sharding(like.codes))
            found.update(zip(fields, encode(moment, like, 0.5), strict=True))


def _sharding(x: PyTree) -> jax.sharding.Sharding | None:
    return getattr(x, "sharding", None)


def _check_shape(path: Path, x: PyTree, like: PyTree) -> None:
    if np.shape(x) != np.shape(like):
        raise ValueError(
            f"{describe(path, 'opt_state')} has shape {np.shape(x)}, but like needs {np.shape(like)}. Make like from "
            "the parameters that the state belongs to."
        )


def _as_leaf(path: Path, x: PyTree, like: PyTree) -> PyTree:
    if not hasattr(like, "dtype"):
        return x
    if is_typed_key(like) and not is_typed_key(x):
        x = jax.random.wrap_key_data(x, impl=jax.random.key_impl(like))
    _check_shape(path, x, like)
    if getattr(x, "dtype", None) != like.dtype:
        x = np.asarray(x)
        kinds = (jnp.complexfloating, jnp.floating)
        # The moments of an integer parameter are zeros of whichever dtype.
        if x.any() and any(jnp.issubdtype(x.dtype, kind) != jnp.issubdtype(like.dtype, kind) for kind in kinds):
            raise ValueError(
                f"{describe(path, 'opt_state')} has dtype {x.dtype}, but like needs {like.dtype}. Make like from the "
                "parameters that the state belongs to."
            )
        x = x.astype(like.dtype)
    if not getattr(like, "committed", True):  # Committing it would make the first step compile twice.
        return jnp.copy(x) if is_typed_key(x) else jnp.asarray(np.asarray(x))
    return jax.device_put(x, _sharding(like), may_alias=False)


_INNER = ("inner_state", "inner_opt_state")
_WINDOW = {*AccumulateState._fields, "acc_grads", "skip_state"} - set(_INNER)
_WRAPPER = {*_WINDOW, "master", "rounding_seed"}


def _rewrap(found: Leaves, wanted: Leaves) -> None:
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


def _add_and_drop(found: Leaves, wanted: Leaves) -> None:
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


def _convert_window(found: Leaves, wanted: Leaves, root: Path, call_weight: float | None, summed: bool) -> None:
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
