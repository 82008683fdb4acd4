"""Finding equal ids.

Each function takes n ids and returns `(distinct, places)`, both of length n: `distinct` holds each id once and then
`spare`, and `distinct[places] == ids`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax


def group_by_sorting(ids: Array, spare: int) -> tuple[Array, Array]:
    """`distinct` is in order, given that no id is above `spare`."""
    ordered, order = lax.sort_key_val(ids, jnp.arange(ids.size, dtype=jnp.int32), is_stable=False)
    ranks = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0, dtype=jnp.int32)
    distinct = jnp.full_like(ordered, spare).at[ranks].set(ordered, indices_are_sorted=True)
    return distinct, jnp.zeros_like(ranks).at[order].set(ranks, unique_indices=True)


def group_by_hashing(ids: Array, spare: int) -> tuple[Array, Array]:
    """`distinct` has the ids in the order of their first occurrence.

    In each round the first entry in a bucket settles all that equal it, and the others try again with another hash.
    A round always settles some; with four buckets an entry, three or four rounds settle all.
    """
    bits = min((4 * ids.size - 1).bit_length(), 30)
    positions = jnp.arange(ids.size, dtype=jnp.int32)

    def settle(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        hashes, places = carry
        # One step of a bijective mixer: equal ids keep equal hashes, and unequal ones never meet for good.
        hashes = (hashes ^ (hashes >> 15)) * jnp.uint32(0x9E3779B1) + 1
        buckets = (hashes >> (32 - bits)).astype(jnp.int32)
        claims = jnp.where(places < 0, positions, ids.size - 1)
        first = jnp.full(2**bits, ids.size - 1, jnp.int32).at[buckets].min(claims)[buckets]
        return hashes, jnp.where((places < 0) & (ids[first] == ids), first, places)

    _, places = lax.while_loop(
        lambda carry: (carry[1] < 0).any(), settle, (ids.astype(jnp.uint32), jnp.full_like(ids, -1))
    )
    ranks = (jnp.cumsum(places == positions, dtype=jnp.int32) - 1)[places]
    return jnp.full_like(ids, spare).at[ranks].set(ids), ranks


@functools.partial(jax.jit, static_argnums=1)  # Or each call outside `jit` would compile its loop anew.
def group_quickly(ids: Array, spare: int) -> tuple[Array, Array]:
    """Hash on a CPU. An accelerator sorts well, and would wait for the host in every round."""
    return lax.platform_dependent(
        ids, cpu=lambda ids: group_by_hashing(ids, spare), default=lambda ids: group_by_sorting(ids, spare)
    )
