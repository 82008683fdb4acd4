"""`sparse_rows` and `partition_tables`: an optimizer on just the rows that a step touched."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.core import Literal
from jax.tree_util import keystr

from accumax._jaxpr.calls import equations
from accumax._jaxpr.interpreter import trace
from accumax._sparse.cpu_tiles import gather, update_in_tiles_on_a_cpu
from accumax._sparse.gradients import Gradients, Leaf
from accumax._sparse.row_sparse import RowSparse, distinct_rows, is_row, is_sparse, merged
from accumax._util.checks import checked_transform
from accumax._util.dtypes import dtype_of
from accumax._util.leading_axis import put_rows, whole_rows
from accumax._util.per_tensor import Mask, find_tables
from accumax._util.protocol import is_for_rows, states_that
from accumax._util.sharding import initializer, match_type
from accumax._util.sums import Rows, weighted
from accumax._util.trees import Argument, Path, PyTree, describe, describe_all, flatten_named, is_absent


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
        token = is_for_rows.set(True)
        try:
            state = inner.init(params)
        finally:
            is_for_rows.reset(token)
        if states_that(state, lambda x: x.holds_gradients):
            raise ValueError(
                "sparse_rows(accumulate(...)) would lose gradients, because the rows differ from call to call; so "
                "would MultiSteps, apply_every, sam or lookahead. Write accumulate(sparse_rows(...), grads_like="
                "...), or give that optimizer dense gradients."
            )
        return state

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, *, made_dense: Collection[Path] = (), **extra: Argument
    ) -> tuple[PyTree, optax.OptState]:
        grads = Gradients(updates, params)
        tables, given = grads.map(lambda leaf: _merged_table(leaf, made_dense)), grads.map(lambda leaf: leaf.grad)
        stored, state_def = jax.tree.flatten(state)
        owners = _row_owners(inner, state, grads, tables) if tables else [None] * len(stored)
        weights = {leaf.path: leaf.param for leaf in grads}
        places = {path: [i for i, owner in enumerate(owners) if owner == path] for path in tables}

        def run(rows: Mapping[Path, _Touched]) -> tuple[dict[Path, PyTree], list[Array]]:
            """Run `inner` with these rows in place of the tables. Return the updates and the leaves of the state."""
            row_grads = grads.tree(given | {path: x.grad for path, x in rows.items()})
            row_params = None if params is None else grads.tree(weights | {path: x.param for path, x in rows.items()})
            found = {i: leaf for path, x in rows.items() for i, leaf in zip(places[path], x.state, strict=True)}
            row_state = state_def.unflatten([found.get(i, x) for i, x in enumerate(stored)])
            changes, row_state = inner.update(row_grads, row_state, row_params, **extra)
            return grads.pick(changes, given), state_def.flatten_up_to(row_state)

        touched = {
            path: _Touched(x.values, gather(weights[path], x.ids), [gather(stored[i], x.ids) for i in places[path]])
            for path, x in tables.items()
        }
        if tables:
            _check_size_is_unread(
                lambda sizes: run({path: touched[path].resized(n) for path, n in sizes.items()}), tables
            )
        changes, results = run(touched)
        new_state = [
            old if owner is not None else match_type(new, old)
            for owner, new, old in zip(owners, results, stored, strict=True)
        ]

        def write(path: Path, rows: RowSparse) -> RowSparse:
            def update_rows(*some: PyTree) -> tuple[PyTree, list[Array]]:
                changes, results = run(touched | {path: _Touched(*some)})
                return changes[path], [results[i] for i in places[path]]

            old = [stored[i] for i in places[path]]
            at_once = (
                weighted(changes[path], is_row(rows)),
                [put_rows(stored[i], rows.ids, results[i]) for i in places[path]],
            )
            grad = Rows(rows.ids, rows.values)
            values, new = update_in_tiles_on_a_cpu(update_rows, grad, rows.num_rows, weights[path], old, at_once)
            for i, x in zip(places[path], new, strict=True):
                new_state[i] = x
            return distinct_rows(rows.ids, values, rows.num_rows)

        changes |= {path: write(path, rows) for path, rows in tables.items()}
        changes |= {path: changes[path].to_dense() for path in tables if not is_sparse(given[path])}
        return grads.tree(changes), state_def.unflatten(new_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _merged_table(leaf: Leaf, made_dense: Collection[Path]) -> RowSparse | None:
    """A window with no buffer for a table's rows has `made_dense` its gradient. Its touched rows are those not 0."""
    if not is_sparse(leaf.grad) and leaf.path not in made_dense:
        return None
    leaf.check_shapes()
    if is_sparse(leaf.grad):
        return merged(leaf.grad)
    grad = jnp.asarray(leaf.grad)
    touched = whole_rows(jnp.any(grad != 0, axis=range(1, grad.ndim)))
    return distinct_rows(jnp.where(touched, jnp.arange(len(touched)), -1), grad, len(touched))


class _Touched(NamedTuple):
    """What an optimizer sees of one table."""

    grad: Array
    param: Array | None
    state: list[Array]

    def resized(self, count: int) -> "_Touched":
        return jax.tree.map(lambda x: jnp.zeros_like(x, shape=(count, *x.shape[1:])), self)


_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "max", "min", "select_n", "convert_element_type")


class _Owner:
    """A leaf that names the table of a leaf of the state."""

    def __init__(self, table: Path | None) -> None:
        self.table = table


def _row_owners(
    inner: optax.GradientTransformation, state: optax.OptState, grads: Gradients, tables: Mapping[Path, RowSparse]
) -> list[Path | None]:
    """Return, for each leaf of the state, the table whose rows it holds, if any."""

    def mark(tree: PyTree) -> PyTree:
        leaves, treedef = flatten_named(tree)
        owners = [next((table for table in tables if path[: len(table)] == table), None) for path in leaves]
        return treedef.unflatten(
            [x if is_absent(x) else _Owner(table) for x, table in zip(leaves.values(), owners, strict=True)]
        )

    try:
        marked = optax.tree_map_params(inner, mark, state, is_leaf=lambda _: True)
    except ValueError:  # `optax.flatten` cannot be asked. The check below names whatever state that hides.
        marked = state
    owners = [x.table if isinstance(x, _Owner) else None for x in jax.tree.leaves(marked)]

    # State is per row if it grows by exactly one row when its table does.
    def state_with(more: int) -> list[jax.ShapeDtypeStruct]:
        def probe(path: Path, grad: PyTree, param: PyTree) -> PyTree:
            like = (grad.values if is_sparse(grad) else grad) if param is None else param
            if path in tables:
                return jax.ShapeDtypeStruct((tables[path].num_rows + more, *grad.shape[1:]), dtype_of(like))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), dtype_of(x)), like)

        return jax.tree.leaves(jax.eval_shape(inner.init, grads.tree({leaf.path: probe(*leaf) for leaf in grads})))

    more, grown = 1, state_with(1)
    if len(grown) != len(owners):  # That row took a table past the size from which its moments have 8 bits.
        more, grown = -1, state_with(-1)
    for (keys, x), table, probed in zip(jax.tree.leaves_with_path(state), owners, grown, strict=True):
        shape = jnp.shape(x)
        if probed.shape != (shape if table is None else (tables[table].num_rows + more, *shape[1:])) or (
            table is not None and shape[:1] != (tables[table].num_rows,)
        ):
            raise ValueError(
                f"state{keystr(keys)}, of shape {shape}, is not per row of "
                f"{' or '.join(map(describe, tables if table is None else [table]))}, so sparse_rows cannot update a "
                "part of it. Use an elementwise optimizer for the table, with state made by init(params)."
            )
    return owners


def _check_size_is_unread(
    update_with: Callable[[Mapping[Path, int]], PyTree], tables: Mapping[Path, RowSparse]
) -> None:
    """Refuse an optimizer that reads how many rows it got, as a mean over them or a mask on shapes does.

    It gets a row for each id, padding included, and not the table. `update_with` runs it on any numbers of rows. Its
    arithmetic and the constants in it must be the same for those of the gradient and those of the table.
    """

    def arithmetic(sizes: Mapping[Path, int]) -> list[tuple[str, list[bytes]]]:
        return [
            (eqn.primitive.name, constants)
            for eqn in equations(trace(lambda: update_with(sizes)).program)
            if eqn.primitive.name in _ARITHMETIC
            if (constants := [np.asarray(x.val).tobytes() for x in eqn.invars if isinstance(x, Literal)])
            or eqn.primitive.name != "convert_element_type"
        ]

    given = {path: max(rows.ids.size, 2) for path, rows in tables.items()}
    whole = {path: max(rows.num_rows, 2) for path, rows in tables.items()}
    if arithmetic(given) != arithmetic(whole if whole != given else {path: n + 1 for path, n in given.items()}):
        raise ValueError(
            f"The optimizer inside sparse_rows depends on the number of rows of {describe_all(list(tables))}, through "
            "a mean over a whole tensor or a mask that reads shapes, but it gets only the touched rows and padding. "
            "Use a sum, such as a norm, and a mask that reads paths or ndim; or give it dense gradients."
        )


def partition_tables(
    sparse: str | Mask, *, tables: optax.GradientTransformation, dense: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Run `sparse_rows(tables)` on the parameters that `sparse` matches, and `dense` on the others.

    Args:
        sparse: As for `batch_grad`: a regular expression to search for in each `/`-joined path, or a mask.
        tables: An elementwise optimizer, such as `adagrad(0.1, rowwise=True)`.
        dense: Any optimizer.

    Returns:
        A transformation with the state of an `optax.partition` whose labels are `"tables"` and `"dense"`.

    Examples:
        >>> params = {"embedding": jnp.zeros(3), "bias": jnp.zeros(())}
        >>> tx = partition_tables("embedding", tables=optax.sgd(1.0), dense=optax.sgd(0.5))
        >>> grads = {"embedding": accumax.RowSparse([1], [2.0], num_rows=3), "bias": 2.0}
        >>> params, _ = accumax.apply_gradients(tx, grads, tx.init(params), params)
        >>> params["embedding"].tolist(), float(params["bias"])
        ([0.0, -2.0, 0.0], -1.0)
    """
    if sparse is None:
        raise ValueError("sparse=None marks no table. Pass the pattern that batch_grad has, such as 'embedding'.")
    tables, dense = sparse_rows(checked_transform("tables", tables)), checked_transform("dense", dense)

    def labels(tree: PyTree) -> PyTree:
        if not jax.tree.leaves(tree):  # `optax.tree_map_params` calls init on a tree with no leaves.
            return tree
        (leaves, treedef), marked = flatten_named(tree, RowSparse), find_tables(sparse, Gradients(tree).shapes())
        return treedef.unflatten(
            [x if is_absent(x) else "tables" if path in marked else "dense" for path, x in leaves.items()]
        )

    partition = optax.partition({"tables": tables, "dense": dense}, labels)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Argument
    ) -> tuple[PyTree, optax.OptState]:
        return partition.update(updates, state, Gradients(updates, params).params, **extra)

    return optax.GradientTransformationExtraArgs(initializer(partition.init), update)
