"""Cutting a batch into microbatches, and running a function over them.

On one device a microbatch is consecutive examples. On a mesh those would all be one device's, and every device would
compute them. So the batch is seen as equal *runs*, one for each device's part, and a microbatch takes the same
stretch of every run.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._util.leading_axis import explicit_row_devices, join_runs, row_devices, split_runs, take_rows, whole_rows
from accumax._util.sharding import (
    as_axes,
    device_count,
    explicit_sharding,
    mesh_of,
    on_current_mesh,
    typed_spec,
    with_spec,
)
from accumax._util.trees import PyTree
from accumax._util.xla import kept_as_loop

Carry = TypeVar("Carry")


class Cut(NamedTuple):
    """Where an array has its examples: along an axis that is `outer` x the examples of a run x `inner` long.

    `x.reshape(-1, width)` merges the tokens into that axis as `inner`. The runs, and the halves of
    `concatenate([chosen, rejected])`, are its `outer`.
    """

    axis: int
    outer: int = 1
    inner: int = 1

    def as_factors(self, x: Array) -> Array:
        """Reshape the axis to those three. The outermost is sharded as the axis was."""
        before, after, spec = x.shape[: self.axis], x.shape[self.axis + 1 :], typed_spec(x)
        sharding = explicit_sharding(x, (*spec[: self.axis + 1], None, None, *spec[self.axis + 1 :]))
        length = x.shape[self.axis] // (self.outer * self.inner)
        return lax.reshape(x, (*before, self.outer, length, self.inner, *after), out_sharding=sharding)

    def as_axis(self, x: Array) -> Array:
        """Undo `as_factors`."""
        end, spec = self.axis + 3, typed_spec(x)
        shape = (*x.shape[: self.axis], math.prod(x.shape[self.axis : end]), *x.shape[end:])
        return lax.reshape(x, shape, out_sharding=explicit_sharding(x, (*spec[: self.axis + 1], *spec[end:])))


class Microbatch(NamedTuple):
    number: Array | int
    start: Array | int  # Within each run.
    size: int
    runs: int

    def of(self, batch: PyTree) -> PyTree:
        """Slice this microbatch out of the batch."""

        def cut(x: Array) -> Array:
            if len(x) == self.size:
                return x
            if self.runs % explicit_row_devices(x):  # The runs would straddle devices.
                return take_rows(x, self.of(jnp.arange(len(x), dtype=jnp.int32)), spread=True)
            return self.part(x, Cut(0, self.runs))

        return jax.tree.map(cut, batch)

    def here(self) -> "Microbatch":
        """Return it for use in the current region, where JAX may treat explicit axes as automatic."""
        if mesh_of(self.start).manual_axes != jax.sharding.get_abstract_mesh().manual_axes:
            return self
        return self._replace(number=on_current_mesh(self.number), start=on_current_mesh(self.start))

    def part(self, x: Array, cut: Cut) -> Array:
        factors, length = cut.as_factors(x), self.size // self.runs
        return cut.as_axis(
            lax.dynamic_slice_in_dim(factors, self.start, length, cut.axis + 1, allow_negative_indices=False)
        )

    def put(self, factors: Array, part: Array, cut: Cut) -> Array:
        """Write its part into a whole array, whose axis is in three factors."""
        return lax.dynamic_update_slice_in_dim(
            factors, cut.as_factors(part), self.start, cut.axis + 1, allow_negative_indices=False
        )

    def shape_of(self, whole: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return (*whole[: cut.axis], cut.outer * (self.size // self.runs) * cut.inner, *whole[cut.axis + 1 :])

    def places(self, length: int, cut: Cut) -> Array:
        """Return the indices of its part of an axis."""
        own = self.start * cut.inner + jnp.arange(self.size // self.runs * cut.inner, dtype=jnp.int32)
        return (jnp.arange(cut.outer, dtype=jnp.int32)[:, None] * (length // cut.outer) + own).ravel()


def spread_along(vector: Array, axis: int, shape: tuple[int, ...], like: PyTree) -> Array:
    """Broadcast a vector along the other axes of a part, which is sharded as the whole is."""
    vector = with_spec(vector, typed_spec(like)[axis : axis + 1], like)
    return with_spec(lax.broadcast_in_dim(vector, shape, (axis,)), typed_spec(like), like)


class Outputs(NamedTuple):
    """What a microbatch gives, to be joined along the leading axis."""

    per_example: PyTree = None  # In the order of the batch.
    per_microbatch: PyTree = None  # In the order of the microbatches.


class Microbatches(NamedTuple):
    """The fewest microbatches that are small enough, as equal in size as they can be. The larger come first."""

    examples: int
    number: int
    runs: int

    @classmethod
    def of(cls, batch: PyTree, examples: int, size: int | None) -> "Microbatches":
        """Plan for `examples` examples, which are those of `batch` or are chosen from it."""
        return cls.in_runs(examples, size or examples, max(map(row_devices, jax.tree.leaves(batch))))

    @classmethod
    def along(cls, arrays: Sequence[tuple[Array, int]], size: int | None, devices: int = 1) -> "Microbatches":
        """Plan for arrays with these axes of examples. Each device along explicit axes gets at least one of them."""
        if not arrays or size is None:
            return cls(0, 1, 1)
        explicit = math.lcm(*(device_count(mesh_of(x), as_axes(typed_spec(x)[axis])) for x, axis in arrays))
        automatic = max(device_count(mesh_of(x), mesh_of(x).auto_axes) for x, _ in arrays)
        (first, axis), size = arrays[0], max(size - size % explicit, explicit)
        return cls.in_runs(first.shape[axis], size, math.lcm(explicit * automatic, devices))

    @classmethod
    def in_runs(cls, examples: int, size: int, devices: int) -> "Microbatches":
        if not examples:
            return cls(0, 1, 1)
        size, runs = min(size, examples), math.gcd(devices, examples)
        if size < runs:
            runs = math.gcd(runs, size)
        size -= size % runs  # A microbatch takes as many examples from one run as from another.
        return cls(examples, math.ceil(examples / size), runs)

    def in_blocks_of(self, block: int) -> "Microbatches":
        """Count blocks of this many consecutive examples as one. A microbatch has at least one from each run."""
        return self.in_runs(self.examples // block, max(self.first.size // block, self.runs), self.runs)

    @property
    def first(self) -> Microbatch:
        from_each_run = math.ceil(self.examples // self.runs / self.number)
        return Microbatch(0, 0, from_each_run * self.runs, self.runs)

    def sizes(self) -> dict[int, int]:
        """Return how many microbatches there are of each size."""
        length, longer = divmod(self.examples // self.runs, self.number)
        counts = {(length + 1) * self.runs: longer, length * self.runs: self.number - longer}
        return {size: count for size, count in counts.items() if count}

    def scan(self, body: Callable[[Carry, Microbatch], tuple[Carry, Outputs]], carry: Carry) -> tuple[Carry, Outputs]:
        """Like `lax.scan` over the microbatches, but the outputs are joined."""
        if self.number == 1:
            return body(carry, self.first)
        parts, number, start = [], 0, 0
        for size, count in self.sizes().items():
            carry, outputs = self._scan_alike(body, carry, Microbatch(number, start, size, self.runs), count)
            parts.append(outputs)
            number, start = number + count, start + count * size // self.runs
        per_example, per_microbatch = zip(*parts, strict=True)
        return carry, Outputs(
            jax.tree.map(lambda *x: join_runs(jnp.concatenate(x, axis=1)), *per_example),
            jax.tree.map(lambda *x: jnp.concatenate(x), *per_microbatch),
        )

    def _scan_alike(
        self, body: Callable[[Carry, Microbatch], tuple[Carry, Outputs]], carry: Carry, first: Microbatch, count: int
    ) -> tuple[Carry, Outputs]:
        """Run `count` microbatches of one size. Per-example outputs come back as runs."""

        def step(carry: Carry, i: Array) -> tuple[Carry, Outputs]:
            microbatch = first._replace(number=first.number + i, start=first.start + i * (first.size // first.runs))
            carry, (per_example, per_microbatch) = body(carry, microbatch)
            runs = jax.tree.map(lambda x: split_runs(jnp.asarray(x), self.runs), per_example)
            return carry, Outputs(runs, jax.tree.map(whole_rows, per_microbatch))

        with kept_as_loop(count):
            carry, (per_example, per_microbatch) = lax.scan(step, carry, jnp.arange(count, dtype=jnp.int32))
        return carry, Outputs(
            jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 1, 3), per_example),
            jax.tree.map(lambda x: lax.collapse(x, 0, 2), per_microbatch),
        )
