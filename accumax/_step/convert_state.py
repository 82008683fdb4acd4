"""`convert_state`: an optimizer's state in the form of another."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._base.checks import check_number
from accumax._base.dtypes import is_typed_key
from accumax._base.trees import Path, PyTree, describe, describe_all
from accumax._optimizers.quantized import Quantized, dequantize, quantize, quantized_zeros
from accumax._step.convert_window import Leaves, convert_window
from accumax._step.convert_wrappers import add_and_drop, rewrap


def convert_state(
    opt_state: PyTree, like: optax.OptState, *, call_weight: float = 1, summed: bool = False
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
            With `make_step`, it is the `info.weight` of a batch.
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
    check_number("call_weight", call_weight, lambda x: 0 < x < np.inf, "Use a finite weight above 0.")
    found, wanted = _leaves(opt_state), _leaves(like)
    # An outer window goes first, since it renames what is inside it.
    for path in sorted((path[:-2] for path in wanted if path[-2:] == ("last_tally", "weight_sum")), key=len):
        convert_window(found, wanted, path, float(call_weight), summed)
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
