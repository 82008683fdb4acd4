"""What `sparse_rows` must find out about its inner optimizer: which state is per row, and that no size matters."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal
from jax.tree_util import keystr

from accumax._base.dtypes import dtype_of
from accumax._base.trees import Path, PyTree, describe, describe_all, flatten_named, is_absent
from accumax._containers.gradients import Gradients
from accumax._containers.row_sparse import RowSparse, is_sparse
from accumax._jaxprs.nested import equations
from accumax._jaxprs.tracing import trace

_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "max", "min", "select_n", "convert_element_type")


class _Owner:
    """A leaf that names the table of a leaf of the state."""

    def __init__(self, table: Path | None) -> None:
        self.table = table


def row_owners(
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
                return jax.ShapeDtypeStruct((grad.num_rows + more, *grad.shape[1:]), dtype_of(like))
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


def check_size_is_unread(update_with: Callable[[Mapping[Path, int]], PyTree], tables: Mapping[Path, RowSparse]) -> None:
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
