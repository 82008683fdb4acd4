"""Cutting a batch into microbatches, and running a function over them.

On one device a microbatch is consecutive examples. On a mesh those would all be one device's, and every device would
compute them. So the batch is seen as equal *runs*, one for each device's part, and a microbatch takes the same
stretch of every run.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._sparse.gradients import refuse_overwritten
from accumax._util.checks import warn
from accumax._util.dtypes import is_key
from accumax._util.leading_axis import explicit_row_devices, join_runs, row_devices, split_runs, take_rows, whole_rows
from accumax._util.mesh_axes import Axes
from accumax._util.trees import Path, PyTree, flatten_named
from accumax._util.xla import kept_as_loop

Carry = TypeVar("Carry")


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
            runs = split_runs(x, self.runs)
            length = self.size // self.runs
            return join_runs(lax.dynamic_slice_in_dim(runs, self.start, length, 1, allow_negative_indices=False))

        return jax.tree.map(cut, batch)

    def own(self, key: PyTree) -> PyTree:
        """Return this microbatch's own key, or tree of keys."""
        return jax.tree.map(lambda x: jax.random.fold_in(x, self.number), key)


def key_argument(key: PyTree) -> dict[str, PyTree]:
    return {} if key is None else {"key": key}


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
        size = examples if size is None else min(size, examples)
        runs = math.gcd(max(map(row_devices, jax.tree.leaves(batch))), examples) if examples else 1
        if size < runs:
            runs = math.gcd(runs, size)
        return cls(examples, -(-examples // (size - size % runs)) if examples else 1, runs)

    @property
    def first(self) -> Microbatch:
        return Microbatch(0, 0, -(-self.examples // self.runs // self.number) * self.runs, self.runs)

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


def check_per_example(name: str, tree: PyTree, size: int, remedy: str) -> None:
    for path, x in jax.tree.leaves_with_path(tree):
        if jnp.shape(x)[:1] != (size,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(x)} for {size} examples, but must be "
                f"per-example, of shape ({size}, ...). {remedy}"
            )


def leaves_that_grow(fn: Callable[[PyTree], PyTree], batch: PyTree, result: PyTree) -> set[Path] | None:
    """Return the leaves of `result`, which is `fn(batch)`, that have another shape for twice as many examples.

    Return None if `fn` does not take that many, as one that has the size of its batch built in does not.
    """
    try:
        larger = jax.eval_shape(lambda: fn(jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)))
    except Exception:  # The user's own assertion is as likely as an error of JAX's.
        return None
    old, new = (flatten_named(jax.tree.map(lambda x: str(jnp.shape(x)), tree))[0] for tree in (result, larger))
    return {path for path in old if old[path] != new.get(path)}


def check_repeatable(microbatches: Microbatches, axes: Axes, params: PyTree, args: PyTree) -> None:
    """Catch what goes wrong when a function that was written for one call gets several."""
    if microbatches.number > 1 or axes:
        refuse_overwritten("a sum over microbatches or devices", params, "Use one microbatch, and no axis_name.")
        if any(map(is_key, jax.tree.leaves(args))):
            warn(
                "A random key among the arguments after the batch is the same for every microbatch and device, so they "
                "would share one dropout mask. Pass it as key=, and let your function take key=."
            )
