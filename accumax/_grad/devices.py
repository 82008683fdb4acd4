"""Running a function on each device along `axis_name`, each with keys and a model state of its own."""

import re
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from accumax._jaxpr.calls import equations
from accumax._jaxpr.interpreter import Program
from accumax._util.dtypes import is_inexact, is_key, is_typed_key, widen
from accumax._util.sharding import (
    Axes,
    are_unbound,
    as_axes,
    describe_axes,
    device_count,
    gather_all,
    keep_axes,
    match_type,
    typed_spec,
    vary,
    varying_axes,
    with_spec,
)
from accumax._util.sums import average, weighted
from accumax._util.trees import PyTree

Own = TypeVar("Own")
Shared = TypeVar("Shared")
Found = TypeVar("Found")


def needs_shard_map(axes: Axes) -> bool:
    """Tell axes of the current mesh from axes that a `shard_map` or `pmap` has bound already."""
    if are_unbound(axes):
        return True
    try:
        for axis in axes:
            lax.axis_size(axis)
    except NameError:
        raise ValueError(
            f"{describe_axes(axes)} is not among the mesh axes {jax.sharding.get_abstract_mesh().axis_names}. Call "
            "this under jax.set_mesh, or inside jax.shard_map."
        ) from None
    return False


def on_each_device(
    fn: Callable[[Own, Shared], Found], axes: Axes, size: int, own: Own, shared: Shared, stays_on_device: PyTree
) -> Found:
    """Return `fn(own, shared)`, run on each device along `axes`. The mesh's other axes stay as they are.

    What is each device's `own` is cut along its leading axis. `stays_on_device` is a prefix tree of the result, which
    says what is joined along that axis; all devices must agree on the rest. Where the axes are bound already, or there
    are none, `fn` is just called.
    """
    if not needs_shard_map(axes):
        return fn(own, shared)
    mesh = jax.sharding.get_abstract_mesh()
    if size % (devices := device_count(mesh, axes)):
        raise ValueError(
            f"batch has {size} examples, which the {devices} devices along {describe_axes(axes)} cannot share evenly. "
            f"Pad it to {size + -size % devices} and give the padding weight 0."
        )
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)

    def arrange(x: PyTree, leading: Axes) -> Array:
        x = jnp.asarray(x)
        spec = keep_axes(typed_spec(x), set(mesh.axis_names) - set(axes))
        return with_spec(x, ((*leading, *as_axes(spec[0])), *spec[1:]) if leading else spec)

    # Python values among the shared arguments stay what they are: the loss may branch on them.
    leaves, treedef = jax.tree.flatten(shared)
    arrays = {i: arrange(x, ()) for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def local(own: Own, arrays: dict[int, Array]) -> Found:
        return fn(own, treedef.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)]))

    # With `check_vma`, a scan or a cond that starts from a constant, as `optax.ctc_loss` does, would be refused.
    out_specs = jax.tree.map(lambda stays: P(axes) if stays else P(), stays_on_device)
    mapped = jax.shard_map(local, in_specs=(P(axes), P()), out_specs=out_specs, axis_names=set(axes), check_vma=False)
    jitted, own = jax.jit(mapped), jax.tree.map(lambda x: arrange(x, explicit), own)
    try:
        program = Program.of(jitted.trace(own, arrays).jaxpr)
    except (ValueError, NotImplementedError) as error:
        if not re.search(r"[Mm]anual|shard_map", str(error)) or "axis_name" in str(error):
            raise
        raise _names_the_axis(axes) from error
    # JAX would notice a constraint on a concrete mesh only when it lowers the user's whole step.
    constraints = (eqn.params["sharding"] for eqn in equations(program) if eqn.primitive.name == "sharding_constraint")
    if any(any(keep_axes(tuple(x.spec), axes)) for x in constraints if isinstance(x, NamedSharding)):
        raise _names_the_axis(axes)
    return jitted(own, arrays)


def _names_the_axis(axes: Axes) -> ValueError:
    return ValueError(
        f"With {describe_axes(axes)} the model runs on each device apart, so it cannot name that axis in a sharding "
        "constraint, an out_sharding= or a shard_map, nor close over an array that is sharded along it. Leave "
        "axis_name out: each device then still computes only its own share."
    )


def device_keys(key: PyTree, axes: Axes) -> PyTree:
    """Return this device's own keys."""
    return jax.tree.map(lambda x: jax.random.fold_in(x, lax.axis_index(axes)), key) if axes else key


_FAR = 2**31


def next_state(new: PyTree, old: PyTree, counts: Array | bool = True) -> PyTree:
    """A microbatch that is all padding leaves statistics alone. Counters and keys move on regardless."""

    def choose(old: Array | None, new: PyTree) -> PyTree:
        if old is None:  # A loss that is called only once may fill such a place.
            return new
        new = match_type(new, old)
        return jnp.where(counts, new, old) if is_inexact(old) else new

    return jax.tree.map(choose, old, new, is_leaf=lambda x: x is None)


def next_streams(new: PyTree, old: PyTree) -> PyTree:
    """Move the counters and keys on, so that no two microbatches share a dropout mask, and nothing else."""
    return next_state(new, old, False)


def own_state(state: PyTree, axes: Axes, batch: PyTree) -> PyTree:
    """Give each device random streams of its own, and mark what may differ between devices."""

    def own(x: Array) -> Array:
        if axes and is_key(x):
            index = lax.axis_index(axes)
            # `fold_in(key, i)` is `split(key)[i]`, which the first device may well draw itself. Nobody splits this far.
            fold = jax.random.fold_in
            for _ in range(jnp.ndim(x) if is_typed_key(x) else 0):
                fold = jax.vmap(fold, (0, None))
            return jnp.where(index == 0, x, fold(x, index.astype(jnp.uint32) + jnp.uint32(_FAR)))
        return vary(x, varying_axes(batch)) if is_inexact(x) else x

    return jax.tree.map(own, state)


def shared_state(new: PyTree, old: PyTree, own_weight: Array, weight: Array, axes: Axes) -> PyTree:
    """Return one state for all devices: statistics move by the weighted mean change, and streams follow the first."""

    def share(x: Array, before: Array) -> Array:
        if is_inexact(before):
            change = lax.psum(weighted(widen(x) - widen(before), own_weight), axes)
            return (widen(before) + average(change, weight)).astype(x.dtype)
        if is_typed_key(x):
            first = gather_all(jax.random.key_data(x)[None], axes)[0]
            return jax.random.wrap_key_data(first, impl=jax.random.key_impl(x))
        return gather_all(x[None], axes)[0] if is_key(x) else x

    leaves, treedef = jax.tree.flatten(new)
    return treedef.unflatten(map(share, leaves, jax.tree.leaves(old)))
