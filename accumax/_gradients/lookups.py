"""Gradients of embedding lookups as rows, from a model that knows nothing of it.

The model is traced to a jaxpr, which is then run with a zero *tap* added to the result of each lookup. The tables
themselves are constants, so nothing table-sized is made, and the gradient of a tap is that of the rows looked up.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._base.dtypes import wide
from accumax._base.mesh import on_current_mesh, trace, zeros_of
from accumax._base.trees import Path, describe
from accumax._containers.row_sparse import RowSparse, concatenate_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Table:
    """A table on its way to a lookup. Casts wait until after it, where they cost only the rows."""

    array: Array
    path: Path = dataclasses.field(metadata={"static": True})
    casts: tuple[Any, ...] = dataclasses.field(default=(), metadata={"static": True})

    def cast(self, x: Array) -> Array:
        return functools.reduce(lax.convert_element_type, self.casts, x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Site:
    """One lookup: its ids, and rows of shape `ids.shape + row_shape`. As a tap it has no ids."""

    ids: Any
    rows: Any
    path: Path = dataclasses.field(metadata={"static": True})


def _is_site(node: Any) -> bool:
    return isinstance(node, _Site)


def _plain(x: Any) -> Any:
    return x.cast(x.array) if isinstance(x, _Table) else x


def grad_with_rows(
    fn: Callable[[Any, list[Array]], tuple[Array, Any]], dense: Any, tables: Mapping[Path, Array]
) -> tuple[tuple[Any, list[RowSparse]], Any]:
    """Like `jax.grad(fn, (0, 1), has_aux=True)(dense, tables)`, but the gradient of each table is a `RowSparse`."""
    if not tables:
        return jax.grad(fn, (0, 1), has_aux=True)(dense, [])
    traced, result = trace(fn, dense, list(tables.values()))
    marked = [_Table(array, path) for path, array in tables.items()]

    def tapped(dense: Any, taps: Any) -> tuple[Array, Any]:
        outputs, sites = _run(traced, [*jax.tree.leaves(dense), *marked], taps)
        loss, aux = jax.tree.structure(result).unflatten(map(_plain, outputs))
        return loss, (aux, sites)

    def zero_tap(site: _Site) -> _Site:
        return _Site(None, zeros_of(site.rows), site.path)

    _, shapes = trace(lambda dense: tapped(dense, None)[1][1], dense)
    taps = jax.tree.map(zero_tap, shapes, is_leaf=_is_site)
    (dense_grads, tap_grads), (aux, sites) = jax.grad(tapped, (0, 1), has_aux=True)(dense, taps)

    parts = {path: [RowSparse([], jnp.zeros((0, *x.shape[1:]), x.dtype), len(x))] for path, x in tables.items()}
    for site, tap in zip(jax.tree.leaves(sites, _is_site), jax.tree.leaves(tap_grads, _is_site), strict=True):
        parts[site.path].append(RowSparse(site.ids, tap.rows, len(tables[site.path])))
    return (dense_grads, [concatenate_rows(rows[1:] or rows) for rows in parts.values()]), aux


def _run(program: Any, args: Sequence[Any], taps: Any) -> tuple[list[Any], dict[int, Any]]:
    """Evaluate a jaxpr. Return its outputs and its sites by equation; `taps` is None or is structured like those."""
    from jax.extend.core import Literal

    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    sites = {}

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else env[var]

    for i, eqn in enumerate(jaxpr.eqns):
        inputs = [read(var) for var in eqn.invars]
        with eqn.ctx.manager:
            if any(isinstance(x, _Table) for x in inputs):
                outputs, sites[i] = _RULES.get(eqn.primitive.name, _refuse)(
                    eqn, inputs, None if taps is None else taps[i]
                )
            else:
                outputs = _bind(eqn, inputs)
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars], jax.tree.map(on_current_mesh, sites)


def _bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _refuse(eqn: Any, inputs: Sequence[Any], _: Any = None) -> Any:
    table = next(x for x in inputs if isinstance(x, _Table))
    raise TypeError(
        f"{describe(table.path)} is marked sparse, but {eqn.primitive.name} uses it other than by looking up whole "
        "rows (tied weights? a slice?). Leave it out of sparse=."
    )


def _tap(
    table: _Table, ids: Array, found: Array, row_axes: Sequence[int], tap: _Site | None
) -> tuple[list[Array], _Site]:
    """Add the tap to the rows `found`, whose elements lie along `row_axes`."""
    last = range(found.ndim - len(row_axes), found.ndim)
    moved = jnp.moveaxis(found, row_axes, last)
    rows = moved.reshape(ids.shape + table.array.shape[1:]).astype(wide(found.dtype))
    if tap is not None:
        found = jnp.moveaxis((rows + on_current_mesh(tap.rows)).reshape(moved.shape), last, row_axes).astype(
            found.dtype
        )
    return [table.cast(found)], _Site(ids, rows, table.path)


def _reads_one_row(eqn: Any, table: Any) -> bool:
    return isinstance(table, _Table) and tuple(eqn.params["slice_sizes"]) == (1, *table.array.shape[1:])


def _clip(ids: Array, table: _Table) -> Array:
    return jnp.clip(ids, 0, min(len(table.array) - 1, jnp.iinfo(ids.dtype).max))


def _gather(eqn: Any, inputs: Sequence[Any], tap: Any) -> Any:
    (table, starts), numbers = inputs, eqn.params["dimension_numbers"]
    if not _reads_one_row(eqn, table) or 0 not in numbers.start_index_map or numbers.operand_batching_dims:
        _refuse(eqn, inputs)
    starts = jnp.asarray(starts)
    column = numbers.start_index_map.index(0)
    ids = starts[..., column]
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        ids = _clip(ids, table)
    elif starts.shape[-1] > 1:
        # Every other mode drops the gradient of a slice that is out of range, even where the lookup clamps it.
        aligned = jnp.all((starts == 0) | (jnp.arange(starts.shape[-1]) == column), axis=-1)
        ids = jnp.where(aligned, ids.astype(int), -1)
    return _tap(table, ids, _bind(eqn, [table.array, starts])[0], numbers.offset_dims, tap)


def _dynamic_slice(eqn: Any, inputs: Sequence[Any], tap: Any) -> Any:
    table, *starts = inputs
    if not _reads_one_row(eqn, table):
        _refuse(eqn, inputs)
    (found,) = _bind(eqn, [table.array, *starts])
    return _tap(table, _clip(jnp.asarray(starts[0]), table), found, range(found.ndim), tap)


def _cast(eqn: Any, inputs: Sequence[Any], _: Any) -> Any:
    (table,), dtype = inputs, eqn.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.inexact):
        _refuse(eqn, inputs)
    return [dataclasses.replace(table, casts=(*table.casts, dtype))], None


def _identity(eqn: Any, inputs: Sequence[Any], _: Any) -> Any:
    outputs = _bind(eqn, [x.array if isinstance(x, _Table) else x for x in inputs])
    pairs = zip(inputs, outputs, strict=True)
    return [dataclasses.replace(x, array=y) if isinstance(x, _Table) else y for x, y in pairs], None


def _stop_gradient(eqn: Any, inputs: Sequence[Any], _: Any) -> Any:
    return _bind(eqn, [_plain(x) for x in inputs]), None


def _call(eqn: Any, inputs: Sequence[Any], taps: Any) -> Any:
    return _run(eqn.params["jaxpr"], inputs, taps)


def _remat(eqn: Any, inputs: Sequence[Any], taps: Any) -> Any:
    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    return jax.checkpoint(functools.partial(_call, eqn), prevent_cse=prevent_cse, policy=eqn.params["policy"])(
        inputs, taps
    )


def _scan(eqn: Any, inputs: Sequence[Any], taps: Any) -> Any:
    body = eqn.params["jaxpr"]

    # JAX versions name these counts differently. In all, only what is scanned over has an axis that the body lacks.
    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(var.aval.ndim == aval.ndim for var, aval in zip(outer, inner, strict=True))

    num_carry, num_whole = unscanned(eqn.outvars, body.out_avals), unscanned(eqn.invars, body.in_avals)
    consts, carry, xs = inputs[: num_whole - num_carry], inputs[num_whole - num_carry : num_whole], inputs[num_whole:]
    if any(isinstance(x, _Table) for x in xs):
        _refuse(eqn, xs)

    def step(carry: list[Any], sliced: Any) -> Any:
        outputs, sites = _run(body, [*consts, *carry, *sliced[0]], sliced[1])
        kept, ys = outputs[:num_carry], outputs[num_carry:]
        if jax.tree.structure(kept) != jax.tree.structure(carry) or any(isinstance(y, _Table) for y in ys):
            _refuse(eqn, [*outputs, *carry])
        return kept, (ys, sites)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, (ys, sites) = lax.scan(step, list(carry), (xs, taps), **options)
    return [*carry, *ys], sites


_RULES: dict[str, Callable[[Any, Sequence[Any], Any], Any]] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "convert_element_type": _cast,
    "stop_gradient": _stop_gradient,
    "jit": _call,
    "remat2": _remat,
    "scan": _scan,
    **dict.fromkeys(("copy", "name", "pvary", "reshard", "sharding_constraint", "device_put"), _identity),
}
