"""The hints to the compiler that are not particular to one feature.

None changes a number; each keeps XLA from a choice that costs memory or time, or from a bug of its own.
`tests/test_hints.py` has a test of the same name for each, which fails without it. Some fail only when compiled
for an H100, by `make test-h100`.
"""

import collections
import contextlib
import contextvars
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from accumax._util.dtypes import widen
from accumax._util.leading_axis import put_rows, where_rows
from accumax._util.sharding import device_count, mesh_of, on_own_mesh, typed_spec, varying_axes, with_spec

Tree = TypeVar("Tree")
Key = TypeVar("Key")


def behind_barrier(tree: Tree) -> Tree:
    """Return arrays that XLA computes once and stores, where it might repeat their computation in every reader."""
    return lax.optimization_barrier(tree)


def tied_to(weights: Mapping[Key, Array], number: ArrayLike) -> dict[Key, Array]:
    """Return the weights, so that they seem to change with the number of the microbatch.

    XLA moves whatever is the same on every trip out of a loop. For the loop over microbatches that is the cast of every
    weight to bfloat16, and under FSDP its all-gather, so that a second copy of the whole model would stay in memory.
    """
    return dict(zip(weights, behind_barriers(list(weights.values()), number), strict=True))


def behind_barriers(arrays: Sequence[Array], *anchors: ArrayLike) -> list[Array]:
    """Put arrays behind as few barriers as leave their types as they are. Each barrier also waits for the anchors.

    A barrier makes each of its operands vary along the `shard_map` axes of the others. And it cannot take an array from
    a region in which JAX treats the explicit axes as automatic, together with one from outside.
    """
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        mesh = jax.sharding.get_abstract_mesh() if mesh_of(x).empty else mesh_of(x)
        alike[frozenset(varying_axes(x)), mesh.explicit_axes].append(i)
    held = list(arrays)
    for positions in alike.values():
        with on_own_mesh(arrays[positions[0]]) if len(alike) > 1 else contextlib.nullcontext():
            found, _ = lax.optimization_barrier(([arrays[i] for i in positions], anchors))
        for i, x in zip(positions, found, strict=True):
            held[i] = x
    return held


def zero_if(flag: ArrayLike, x: Array) -> Array:
    """Return `jnp.where(flag, 0, x)`, with a zero that is computed from the flag.

    XLA merges equal constants. The zeros that the backward pass of a scan starts from must be stored, and once ours are
    merged with those, they stay in memory beside them, at four bytes a parameter. A computed zero is merged with
    nothing, and stays inside the kernel that uses it.
    """
    return jnp.where(flag, jnp.logical_not(flag).astype(x.dtype), x)


def own_zeros(zeros: Array, scalar: Array) -> Array:
    """Return zeros that XLA does not know to be zeros, computed from a scalar. If that is NaN, so are they.

    A sum starts as zeros and is then overwritten. If XLA merged those with the zeros of a later step, such as the
    optimizer's, it would keep one array of them until then, and give the sum a copy.
    """
    return zeros + (0 * lax.optimization_barrier(scalar)).astype(zeros.dtype)


def add_rows(total: Array, ids: Array, rows: Array) -> Array:
    """Return `total.at[ids].add(rows)`, for a sum that a loop carries.

    On a mesh of accelerators, XLA may move the all-reduce of that scatter out of the loop. Up to jaxlib 0.11.2 it then
    drops the earlier trips' terms on all devices but the first (openxla/xla#49143). There the rows are scattered into
    zeros and added as a dense term, behind a barrier, without which XLA would merge the two steps again.
    """

    def in_place(total: Array) -> Array:
        return put_rows(total, ids, rows, add=True)

    if not _is_partitioned(total) or jax.__version_info__ >= (0, 12):
        return in_place(total)
    return lax.platform_dependent(
        total, cpu=in_place, default=lambda x: x + behind_barrier(in_place(jnp.zeros_like(x)))
    )


def _is_partitioned(x: Array) -> bool:
    mesh = mesh_of(x)
    return device_count(mesh, (*mesh.auto_axes, *mesh.explicit_axes)) > 1


platforms: contextvars.ContextVar[Collection[str]] = contextvars.ContextVar("platforms")
"""Those that a split call is being lowered for."""


def as_factor(x: Array) -> Array:
    """Return an operand for a product that is to give float32.

    An accelerator multiplies half precision and adds in float32 by itself. XLA's CPU back end compiles such a product
    too, but for some shapes it then cannot run it.
    """
    return widen(x) if "cpu" in platforms.get([jax.default_backend()]) else x


def in_usual_layout(x: Array) -> Array:
    """Return a sum that has been reduced over devices, with its elements in the order in which it was added up.

    Under ZeRO-1 the optimizer slices it, and on a GPU XLA wants the sliced axis outermost in memory. It would transpose
    each whole sum into a second buffer before the all-reduce. With the layout fixed, it transposes only the slices.
    A sum that other axes of the mesh may shard is left alone, since XLA would gather it to fix its layout.
    """
    if x.ndim < 2 or _is_partitioned(x):
        return x
    layout = Layout(major_to_minor=tuple(range(x.ndim)))
    return lax.platform_dependent(x, cuda=lambda x: with_layout_constraint(x, layout), default=lambda x: x)


def kept_as_loop(trips: int) -> contextlib.AbstractContextManager[None]:
    """Return a context in which a loop stays one, even if it has a single trip.

    XLA inlines such a loop. Its body is then scheduled among the code around it, and the activations of a lone
    microbatch are in memory beside those of the others.
    """
    return set_xla_metadata(**({"skip-simplify-while-loops_trip-count-one": True} if trips == 1 else {}))


def read_before_written(ids: Array, found: Array) -> tuple[Array, Array]:
    """Return the ids of a lookup and the rows that it found, such that on a CPU the ids depend on the rows.

    The gradient of a loss that is linear in the rows does not depend on them. Nothing then says that the table must be
    read before it is updated, and XLA's CPU back end copies it to be safe. The update depends on the ids, and so now
    on the read.
    """

    def on_a_cpu(ids: Array, found: Array) -> tuple[Array, Array]:
        found = behind_barrier(found)
        # The test is a quotient because that back end stores one. It would repeat anything cheaper in every kernel that
        # reads the ids, and keep all the rows in memory for that.
        never = 1 / (1 + jnp.abs(widen(found[(..., *[0] * (found.ndim - ids.ndim))]))) > 1
        return jnp.where(with_spec(never, typed_spec(ids), ids), jnp.zeros_like(ids), ids), found

    return lax.platform_dependent(ids, found, cpu=on_a_cpu, default=lambda *same: same)


def sharded_like(x: Array, like: Array, always: Array) -> Array:
    """Return `x`, with its rows spread over automatic axes as those of `like` are. `always` is true for each row.

    XLA gives every device all the rows that a gather returns, and under automatic axes there is no name to spread them
    by. It does shard the two sides of a choice alike, and it cannot see that this one is already decided.
    """
    return where_rows(always, x, like)
