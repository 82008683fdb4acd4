"""`convert_state`: an optimizer's state in the form of another."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._optim.quantized import Quantized, dequantize, quantize, quantized_zeros
from accumax._tools.convert_window import Leaves, convert_window
from accumax._util.checks import check_number
from accumax._util.dtypes import is_typed_key
from accumax._util.trees import Path, PyTree, describe, describe_all, prefixes
from accumax._window.state import AccumulateState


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
        convert_window(found, wanted, path, call_weight, summed)
    rewrap(found, wanted)
    _convert_moments(found, wanted)
    add_and_drop(found, wanted)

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
