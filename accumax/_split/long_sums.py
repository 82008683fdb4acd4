"""Sums over so many microbatches that plain addition would drift."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from accumax._jaxpr.run_if import run_if
from accumax._split.slicing import Microbatch, Microbatches, Outputs
from accumax._util.dtypes import is_inexact, is_narrow
from accumax._util.sums import MAX_TERMS
from accumax._util.trees import PyTree

Carry = TypeVar("Carry")

_STRETCH = 64  # Microbatches, after which a long sum is moved to safety.


def additions_in_a_row(microbatches: Microbatches) -> int:
    """Return how many microbatches `scan_sums` lets add to the same array."""
    return microbatches.number if microbatches.number <= MAX_TERMS else _STRETCH


def scan_sums(
    microbatches: Microbatches,
    body: Callable[[Carry, Microbatch], tuple[Carry, Outputs]],
    start: Carry,
    is_sum: PyTree,
) -> tuple[Carry, Outputs]:
    """Return `microbatches.scan(body, start)`. `is_sum` is a prefix tree, of the leaves that the body only adds to.

    With very many microbatches, each such sum takes a second array. The body adds to the *recent* one, which is moved
    into the *settled* one after every stretch. What that addition rounds away stays recent, as in Kahan's summation.
    """
    if microbatches.number <= MAX_TERMS:
        return microbatches.scan(body, start)
    leaves, treedef = jax.tree.flatten(start)
    flags = treedef.flatten_up_to(jax.tree.broadcast(is_sum, start))
    # A sum of half precision is rounded stochastically, and so does not drift.
    settled = {i: x for i, x in enumerate(leaves) if flags[i] and is_inexact(x) and not is_narrow(x)}

    def replaced(tree: Carry, sums: dict[int, Array]) -> Carry:
        return treedef.unflatten([sums.get(i, x) for i, x in enumerate(jax.tree.leaves(tree))])

    def settle(carry: tuple[Carry, dict[int, Array]]) -> tuple[Carry, dict[int, Array]]:
        recent, old = jax.tree.leaves(carry[0]), carry[1]
        new = {i: x + recent[i] for i, x in old.items()}
        lost = {i: jnp.where(jnp.isfinite(x), recent[i] - (x - old[i]), 0) for i, x in new.items()}
        return replaced(carry[0], lost), new

    def step(carry: tuple[Carry, dict[int, Array]], microbatch: Microbatch) -> tuple[PyTree, Outputs]:
        recent, outputs = body(carry[0], microbatch)
        return run_if(jnp.asarray(microbatch.number) % _STRETCH == 0, settle, (recent, carry[1])), outputs

    carry, outputs = microbatches.scan(step, (replaced(start, jax.tree.map(jnp.zeros_like, settled)), settled))
    recent, settled = settle(carry)
    return replaced(recent, settled), outputs
