"""`sparse_rows`: run an optimizer on the rows that a gradient touches."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from accumax._base.abstract import match_type
from accumax._base.average import weighted
from accumax._base.checks import checked_transform
from accumax._base.nesting import states_with
from accumax._base.rows import put_rows
from accumax._base.sharding import initializer
from accumax._base.trees import Argument, Path, PyTree
from accumax._containers.gradients import Gradients, Leaf
from accumax._containers.row_sparse import RowSparse, distinct_rows, is_row, is_sparse, merged
from accumax._optimizers.row_checks import check_size_is_unread, row_owners
from accumax._optimizers.tiles import gather, in_tiles_on_a_cpu


def sparse_rows(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Lift an elementwise optimizer, or a clip, to `RowSparse` gradients, at the cost of the rows they touch.

    Duplicates are merged, the touched rows of the parameters and of the state are gathered, `inner` runs on those,
    and the new state is scattered back. Other rows keep their weights and state bit for bit, so they neither decay nor
    coast on momentum. A per-tensor statistic, such as LAMB's norms, sees only the touched rows. Dense leaves go
    through `inner` as they are.

    Args:
        inner: The optimizer, or the clip.

    Returns:
        A transformation, whose state is `inner`'s own.

    Raises:
        ValueError: If `inner` keeps state for a table that is not per row, accumulates over calls, or
            depends on the number of rows.

    Examples:
        >>> table = jnp.zeros((4, 1))
        >>> tx = sparse_rows(optax.sgd(1.0))
        >>> updates, _ = tx.update(accumax.RowSparse([2, 2], [[1.0], [2.0]], num_rows=4), tx.init(table), table)
        >>> optax.apply_updates(table, updates).ravel().tolist()
        [0.0, 0.0, -3.0, 0.0]
    """
    inner = checked_transform("inner", inner)

    @initializer
    def init(params: PyTree) -> optax.OptState:
        state = inner.init(params)
        if states_with(state, "mini_step", "grad_acc", "steps_since_sync"):
            raise ValueError(
                "sparse_rows(accumulate(...)) would lose gradients, because the rows differ from call to call; so "
                "would MultiSteps, apply_every, sam or lookahead. Write accumulate(sparse_rows(...), sparse=..., "
                "max_rows=...), or give that optimizer dense gradients."
            )
        return state

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Argument
    ) -> tuple[PyTree, optax.OptState]:
        grads = Gradients(updates, params)
        tables, given = grads.map(_merged_table), grads.map(lambda leaf: leaf.grad)
        stored, state_def = jax.tree.flatten(state)
        owners = row_owners(inner, state, grads, tables) if tables else [None] * len(stored)
        weights = {leaf.path: leaf.param for leaf in grads}
        places = {path: [i for i, owner in enumerate(owners) if owner == path] for path in tables}

        def run(rows: Mapping[Path, _Rows]) -> tuple[dict[Path, PyTree], list[Array]]:
            """Run `inner` with these rows in place of the tables. Return the updates and the leaves of the state."""
            row_grads = grads.tree(given | {path: x.grad for path, x in rows.items()})
            row_params = None if params is None else grads.tree(weights | {path: x.param for path, x in rows.items()})
            found = {i: leaf for path, x in rows.items() for i, leaf in zip(places[path], x.state, strict=True)}
            row_state = state_def.unflatten([found.get(i, x) for i, x in enumerate(stored)])
            changes, row_state = inner.update(row_grads, row_state, row_params, **extra)
            return grads.pick(changes, given), state_def.flatten_up_to(row_state)

        touched = {
            path: _Rows(x.values, gather(weights[path], x), [gather(stored[i], x) for i in places[path]])
            for path, x in tables.items()
        }
        if tables:
            check_size_is_unread(
                lambda sizes: run({path: touched[path].resized(n) for path, n in sizes.items()}), tables
            )
        changes, results = run(touched)
        new_state = [
            old if owner is not None else match_type(new, old)
            for owner, new, old in zip(owners, results, stored, strict=True)
        ]

        def write(path: Path, rows: RowSparse) -> RowSparse:
            def update_rows(*some: PyTree) -> tuple[PyTree, list[Array]]:
                changes, results = run(touched | {path: _Rows(*some)})
                return changes[path], [results[i] for i in places[path]]

            old = [stored[i] for i in places[path]]
            at_once = (
                weighted(changes[path], is_row(rows)),
                [put_rows(stored[i], rows.ids, results[i]) for i in places[path]],
            )
            values, new = in_tiles_on_a_cpu(update_rows, rows, weights[path], old, at_once)
            for i, x in zip(places[path], new, strict=True):
                new_state[i] = x
            return distinct_rows(rows.ids, values, rows.num_rows)

        changes |= {path: write(path, rows) for path, rows in tables.items()}
        return grads.tree(changes), state_def.unflatten(new_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _merged_table(leaf: Leaf) -> RowSparse | None:
    if not is_sparse(leaf.grad):
        return None
    leaf.check_shapes()
    return merged(leaf.grad)


class _Rows(NamedTuple):
    """What an optimizer sees of one table."""

    grad: Array
    param: Array | None
    state: list[Array]

    def resized(self, count: int) -> "_Rows":
        return jax.tree.map(lambda x: jnp.zeros_like(x, shape=(count, *x.shape[1:])), self)
