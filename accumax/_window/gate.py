"""The gate: what lets the inner optimizer run only on the call that closes a window, without copying anything."""

from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

import jax
from jax import Array

from accumax._jaxpr.interpreter import trace
from accumax._jaxpr.run_if import run_if
from accumax._sparse.gradients import Gradient
from accumax._sparse.row_sparse import distinct_rows, is_sparse
from accumax._util.sharding import same_type, zeros_of
from accumax._util.trees import Path
from accumax._util.xla import zero_if

Gate: TypeAlias = Literal["auto", "loop", "select"]
Updates: TypeAlias = dict[Path, Gradient]
Sums = TypeVar("Sums")
Carry = TypeVar("Carry")


def gated(
    run: Array,
    fn: Callable[[dict[Path, Sums], Carry], tuple[Updates, Carry, dict[Path, Sums]]],
    sums: dict[Path, Sums],
    carry: Carry,
    gate: Gate,
) -> tuple[Updates, Carry, dict[Path, Sums]]:
    """Return `fn(sums, carry)`, which gives the updates, the next carry and the next sums, if `run`.

    Otherwise return zeros, `carry` and `sums`. An update leaves the gate in the buffer of its own sum, which is the
    sum's first leaf, if their types agree. That sum then means nothing.
    """
    traced = trace(fn, sums, carry)
    types, fn = traced.types[0], traced.closure_converted()
    reused = [path for path, x in types.items() if not is_sparse(x) and same_type(jax.tree.leaves(sums[path])[0], x)]

    def body(old: tuple[Updates, Carry, dict[Path, Sums]]) -> tuple[Updates, Carry, dict[Path, Sums]]:
        updates, carry, sums = fn(old[2], old[1])
        for path in reused:
            leaves, treedef = jax.tree.flatten(sums[path])
            sums[path] = treedef.unflatten([updates.pop(path), *leaves[1:]])
        return updates, carry, sums

    zeros = {path: jax.tree.map(zeros_of, x) for path, x in types.items() if path not in reused}
    updates, carry, sums = run_if(run, body, (zeros, carry, sums), select=gate == "select")
    updates = {path: distinct_rows(x.ids, x.values, x.num_rows) if is_sparse(x) else x for path, x in updates.items()}
    return updates | {path: zero_if(~run, jax.tree.leaves(sums[path])[0]) for path in reused}, carry, sums
