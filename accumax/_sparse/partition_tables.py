"""`partition_tables`: one optimizer for the tables, another for the rest."""

import jax
import optax

from accumax._sparse.gradients import Gradients
from accumax._sparse.row_sparse import RowSparse
from accumax._sparse.sparse_rows import sparse_rows
from accumax._util.checks import checked_transform
from accumax._util.per_tensor import Mask, find_tables
from accumax._util.sharding import initializer
from accumax._util.trees import Argument, PyTree, flatten_named, is_absent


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
