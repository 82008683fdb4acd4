"""The interface of an accumulator, which keeps one parameter's part of an open window, and the dense one."""

import dataclasses
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from accumax._accumulation.replicas import Replicas
from accumax._base.abstract import match_type
from accumax._base.average import average, weighted
from accumax._base.checks import warn
from accumax._base.dtypes import is_narrow
from accumax._base.trees import Path, PyTree, describe_all
from accumax._base.xla import zero_if
from accumax._containers.gradients import Gradient, Gradients, Leaf
from accumax._containers.sums import add_gradient


class Accumulator(Protocol):
    """A weighted sum of gradients. It is a pytree, so that it can pass through the gate."""

    def add(self, leaf: Leaf, scale: Array, seed: Array) -> Self:
        """Return the sum with scale·grad added. `seed` is for rounding one of half precision."""
        ...

    def overflows(self) -> Array | bool:
        """Return whether the last gradient did not fit, so that the window must close now."""
        ...

    def divided(self, divisor: Array) -> Self:
        """Return the sum over `divisor`. On a call that closes no window that is 1, and must cost next to nothing."""
        ...

    def gradient(self) -> Gradient:
        """Return the sum as a gradient."""
        ...

    def closed(self, pooled: Gradient | None = None) -> Self:
        """Return what is left when the window has closed. With `axis_name`, `pooled` is the sum of all devices."""
        ...

    def stored(self, closes: Array) -> PyTree:
        """Return what the next state keeps of it."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseSum:
    """A sum of the shape of its parameter."""

    total: Array
    # Whether `total` is left over from the last window. When a window closes, XLA may write the update into the sum's
    # buffer, and zeros could go there only after the update has been read. So the first addition of the next clears it.
    is_stale: Array
    replicas: Replicas = dataclasses.field(metadata={"static": True})
    divisor: Array | None = None  # Of a half-precision sum, whose mean would not fit in its buffer.

    def add(self, leaf: Leaf, scale: Array, seed: Array) -> Self:
        def add_to(total: Array, grad: PyTree) -> Array:
            leaf._replace(grad=grad).check_shapes(total)
            return add_gradient(zero_if(self.is_stale, total), grad, scale, seed, leaf.path)

        return self.holding(self.replicas.each(add_to, self.total, leaf.grad))

    def holding(self, total: Array) -> Self:
        return dataclasses.replace(self, total=total, is_stale=jnp.asarray(False))

    def overflows(self) -> bool:
        return False

    def divided(self, divisor: Array) -> Self:
        if is_narrow(self.total):
            return dataclasses.replace(self, divisor=divisor)
        return self.holding(average(self.total, divisor))

    def gradient(self) -> Array:
        if self.divisor is None:
            return self.total
        # On a CPU, XLA would store a float32 quotient for each element. It fuses a product into the optimizer.
        return weighted(self.total, average(jnp.ones(()), self.divisor))

    def closed(self, pooled: Gradient | None = None) -> Self:
        if not isinstance(pooled, Array):
            return self
        # A closed window's sum is never read. Were it handed on unchanged, XLA would keep it, and would give the
        # all-reduce a second buffer. With the pooled sum in its place, the all-reduce overwrites it.
        return dataclasses.replace(self, total=match_type(jnp.broadcast_to(pooled, self.total.shape), self.total))

    def stored(self, closes: Array) -> Array:
        return jax.tree.map(lambda x: zero_if(self.is_stale, x), self.total)


def warn_of_overflow(dtype: DTypeLike | None) -> None:
    if dtype is not None and (largest := float(jnp.finfo(dtype).max)) < 1e30:
        warn(
            f"accumulator_dtype={jnp.dtype(dtype)} overflows once the weighted sum of a window passes {largest:,.0f}. "
            "Leave accumulator_dtype out, or use bfloat16."
        )


def warn_of_missing_gradients(grads: Gradients, summed: list[Path], every_k: float | None) -> None:
    """Warn of a leaf that has a sum but no gradient. Should this call close the window, that sum is not applied."""
    if every_k != 1 and (missing := [leaf.path for leaf in grads if leaf.path in summed and not leaf.is_trained]):
        warn(
            f"{describe_all(missing, 'grads')} has no gradient on this call, so what other calls of the window gave "
            "it is lost if this one closes it. Pass zeros, or freeze it with optax.selective_transform or optax.masked."
        )
