"""`HardPool`: the choice over many batches, in the memory of k examples."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._mining.selectors import Selector, TopK, best_of, fixed_top_k
from accumax._util.leading_axis import batch_size, take_rows
from accumax._util.trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HardPool:
    """The examples that a selector would choose from all the batches added so far. A pytree; make one with `create`.

    Train on it with `grad_fn(params, pool.batch, weights=pool.valid)`, then create the next.

    Examples:
        >>> pool = HardPool.create(accumax.hardest(2), jnp.zeros(3, int))
        >>> pool = pool.add(jnp.array([10, 11, 12]), jnp.array([1.0, 7.0, 2.0]))
        >>> pool = pool.add(jnp.array([20, 21]), jnp.array([9.0, 3.0]))
        >>> pool.batch.tolist()
        [20, 11]
    """

    batch: PyTree
    """The k examples. Where `valid` is false they are zeros."""
    losses: Array
    """Their losses, as given to `add`."""
    _priorities: Array  # For `random_hard`, keeping each example's draw makes the choice uniform over all batches.
    _select: TopK = dataclasses.field(metadata={"static": True})

    @property
    def valid(self) -> Array:
        """Which of the k places are filled."""
        return jnp.asarray(self._priorities) > -jnp.inf

    @classmethod
    def create(cls, select: Selector, example_batch: PyTree) -> "HardPool":
        """Return an empty pool.

        Args:
            select: `hardest(...)` or `random_hard(...)`.
            example_batch: A batch of any size. Only its structure, shapes and dtypes are used.
        """
        select, k = fixed_top_k(select, "HardPool")
        batch_size(example_batch, "example_batch")
        batch = jax.tree.map(lambda x: jnp.zeros((k, *x.shape[1:]), jax.typeof(x).dtype), example_batch)
        return cls(batch, jnp.zeros(k, float), jnp.full(k, -jnp.inf, float), select)

    def add(
        self, batch: PyTree, losses: ArrayLike, *, valid: ArrayLike | None = None, key: Array | None = None
    ) -> "HardPool":
        """Return the pool after one more batch. Ties go to the earlier example.

        Args:
            batch: Any number of examples.
            losses: One for each example.
            valid: Which examples may be chosen; by default all.
            key: For `random_hard`: a new one on every call.
        """
        k, n = len(self._priorities), batch_size(batch)
        priorities, _ = self._select.priorities(losses, valid, key)
        if priorities.size != n:
            raise ValueError(
                f"losses has {priorities.size} entries and batch has {n} examples. Pass one loss for each."
            )
        stored = jax.tree.map(lambda x: f"{jax.typeof(x).dtype}{list(x.shape)}", self.batch)
        needed = jax.tree.map(lambda x: f"{jax.typeof(x).dtype}{[k, *x.shape[1:]]}", batch)
        if jax.tree.flatten(stored) != jax.tree.flatten(needed):
            raise ValueError(
                f"The pool holds {stored}, but batch needs {needed}. Create the pool from a batch like it."
            )
        if not n:
            return self

        new = batch, jnp.asarray(losses, self.losses.dtype)
        top, (batch, losses) = best_of(
            (self._priorities, (self.batch, self.losses)),
            priorities,
            lambda places: jax.tree.map(lambda x: take_rows(x, places), new),
        )
        return HardPool(batch, jnp.asarray(losses), top, self._select)
