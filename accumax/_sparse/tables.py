"""A table as the loss reads it: whole, with its rows spread over devices, or through a function of each row."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from accumax._jaxpr.axes import Factor, shapes
from accumax._jaxpr.calls import Call, bodies, name_of
from accumax._jaxpr.interpreter import Atom, Program, bind, run, shape_of, trace, type_of, users_line
from accumax._jaxpr.primitives import groups, traits_of
from accumax._jaxpr.scatters import sets_rows, with_rows_set
from accumax._split.parts import resized
from accumax._util.leading_axis import in_range, take_rows, where_rows
from accumax._util.sharding import Axes, as_axes, device_count, on_current_mesh, on_own_mesh, typed_spec
from accumax._util.trees import Path, PyTree, describe


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A table on its way to a lookup. Casts wait until after it, where they cost only the rows."""

    # With a shard this is the all-gather of the shards. It gives the type, and is dead code unless the loss reads the
    # table other than by a lookup, which it may do under `stop_gradient`.
    array: Array
    path: Path = dataclasses.field(metadata={"static": True})
    shard: Array | None = None  # This device's rows.
    axes: Axes = dataclasses.field(default=(), metadata={"static": True})
    casts: tuple[DTypeLike, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of_shard(cls, shard: Array, path: Path, axes: Axes) -> "Table":
        return cls(lax.all_gather(shard, axes, tiled=True), path, shard, axes)

    def cast(self, x: Array) -> Array:
        return functools.reduce(lax.convert_element_type, self.casts, x)

    def rows(self, ids: Array) -> Array:
        """Return the rows of a vector of ids that are in range. Between devices, only ids and those rows move."""
        if self.shard is None:
            return _take(self.array, ids)
        own = lax.all_gather(ids.astype(jnp.int32), self.axes, tiled=True) - lax.axis_index(self.axes) * len(self.shard)
        found = where_rows(in_range(own, len(self.shard)), take_rows(self.shard, own))
        return lax.psum_scatter(found, self.axes, tiled=True)


@dataclasses.dataclass(frozen=True, eq=False)
class _Run:
    """One run of an equation. The calls of a jitted function share their equations, but not these."""

    eqn: JaxprEqn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Derived:
    """A function of tables that treats each row by itself, on its way to a lookup. It will be run on the rows found."""

    array: Array  # All its rows. As for a shard, this gives the type and is otherwise dead code.
    operands: tuple[PyTree, ...]
    run: _Run = dataclasses.field(metadata={"static": True})
    result: int = dataclasses.field(metadata={"static": True})  # Which of its results this is.

    @classmethod
    def results_of(cls, eqn: JaxprEqn, operands: Sequence[PyTree]) -> list["Derived"]:
        results, this_run = bind(eqn, [whole(x) for x in operands]), _Run(eqn)
        return [cls(x, tuple(operands), this_run, i) for i, x in enumerate(results)]

    @property
    def path(self) -> Path:
        return next(x.path for x in self.operands if isinstance(x, AnyTable))


AnyTable: TypeAlias = Table | Derived


def _take(x: Array, ids: Array) -> Array:
    """Around a gather with `out_sharding`, JAX treats explicit axes as automatic. A table comes from outside that."""
    with on_own_mesh(x):
        found = take_rows(x, on_current_mesh(ids))
    return on_current_mesh(found)


def whole(x: PyTree) -> PyTree:
    """Return any operand as an array."""
    return x.cast(x.array) if isinstance(x, Table) else x.array if isinstance(x, Derived) else x


def rows_of(table: AnyTable, ids: Array, fetch: Callable[[Table], Array]) -> Array:
    """Return some rows, by a vector of ids that are in range. `fetch` is asked once for each parameter's."""
    found: dict[Hashable, PyTree] = {}

    def rows(x: PyTree) -> Array:
        if isinstance(x, Table):
            if x.path not in found:
                found[x.path] = fetch(x)
            return x.cast(found[x.path])
        if not isinstance(x, Derived):  # It may be a scalar, or the same for every row.
            return _take(x, ids) if jnp.shape(x)[:1] == (len(table.array),) else x
        if x.run not in found:
            eqn, (first, *others) = x.run.eqn, x.operands
            found[x.run] = (
                [with_rows_set(eqn, rows(first), ids, *others)]
                if sets_rows(eqn)
                else bind_on_rows(eqn, [rows(operand) for operand in x.operands], len(ids))
            )
        return found[x.run][x.result]

    return rows(table)


def sharded_tables(tables: Mapping[Path, Array], axes: Axes) -> dict[Path, Array]:
    """Return the tables to cut along `axes`. Automatic axes hide a sharding, so there it is all that divide."""
    mesh = jax.sharding.get_abstract_mesh()
    explicit = set(axes) & set(mesh.explicit_axes)

    def may_be_sharded(x: Array) -> bool:
        return explicit <= set(as_axes(typed_spec(x)[0])) and len(x) % device_count(mesh, axes) == 0

    return {path: x for path, x in tables.items() if may_be_sharded(x)}


def _has_rows(x: Atom, count: int) -> bool:
    return getattr(type_of(x), "shape", ())[:1] == (count,)


def keeps_rows(eqn: JaxprEqn, count: int) -> bool:
    """Return whether row i of each result follows from row i of the operands that have `count` rows, and no other."""
    if not all(_has_rows(x, count) for x in eqn.outvars) or eqn.effects:
        return False
    if eqn.primitive.name == "custom_jvp_call":  # Such as `relu`. Its rule is checked when it is differentiated.
        return _all_keep_rows(bodies(eqn)[0], count)
    # A product or a gather may keep the rows too, but is a use of the whole table more often than a step to a lookup.
    if traits_of(eqn).role == "product" or name_of(eqn).startswith(("gather", "scatter", "iota", "random_bits")):
        return False
    wanted = [Factor(0) if _has_rows(x, count) else None for x in (*eqn.invars, *eqn.outvars)]
    return any(group.places == wanted for group in groups(eqn))


def _all_keep_rows(program: Program, count: int) -> bool:
    """Return whether a program would run on any of its `count` rows, given nothing but other shapes."""

    def is_safe(eqn: JaxprEqn) -> bool:
        if call := Call.of(eqn):
            return _all_keep_rows(call.body, count)
        return keeps_rows(eqn, count) or not any(_has_rows(x, count) for x in (*eqn.invars, *eqn.outvars))

    return all(map(is_safe, program.eqns)) and not any(_has_rows(x, count) for x in program.constants)


def bind_on_rows(eqn: JaxprEqn, operands: Sequence[Array], count: int) -> Sequence[Array]:
    """Run an equation that `keeps_rows` on `count` rows, which every device has."""
    if eqn.primitive.name == "custom_jvp_call":
        return _custom_jvp_on_rows(eqn, operands, count)

    def without_row_axes(setting: PyTree) -> PyTree:
        if isinstance(setting, NamedSharding) and len(setting.spec):
            return setting.update(spec=setting.spec.update(partitions=(None, *setting.spec[1:])))
        return setting

    eqn = resized(eqn, [jnp.shape(x) for x in operands], [(count, *x[1:]) for x in shapes(eqn.outvars)])
    with eqn.ctx.manager:  # The lookup may be in a region where JAX treats explicit axes as automatic.
        operands = [on_current_mesh(x) for x in operands]
        results = bind(eqn.replace(params={name: without_row_axes(x) for name, x in eqn.params.items()}), operands)
    return [on_current_mesh(x) for x in results]


def _run_on_rows(program: Program, args: Sequence[Array], total: int, count: int) -> Sequence[Array]:
    """Run a program whose equations `_all_keep_rows` on `count` of its `total` rows."""

    def rule(eqn: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
        if call := Call.of(eqn):
            return _run_on_rows(call.body, operands, total, count)
        has_rows = any(_has_rows(x, total) for x in eqn.outvars)
        return bind_on_rows(eqn, operands, count) if has_rows else bind(eqn, operands)

    return run(program, args, rule)


def _custom_jvp_on_rows(eqn: JaxprEqn, operands: Sequence[Array], count: int) -> Sequence[Array]:
    """Make a function with a custom derivative anew, since JAX has traced its body and its rule for all the rows.

    A rule may call its own function, so it can be traced only as deep as derivatives are taken.
    """
    total, types = type_of(eqn.outvars[0]).shape[0], [shape_of(x) for x in eqn.invars]

    def rule(primals: Sequence[Array], tangents: Sequence[PyTree]) -> tuple[Sequence[Array], Sequence[Array]]:
        moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def of_all_rows(primals: list[Array], tangents: list[Array]) -> PyTree:
            def call(*values: Array) -> Sequence[Array]:
                changed = dict(zip(moving, values, strict=True))
                return bind(eqn, [changed.get(i, x) for i, x in enumerate(primals)])

            return jax.jvp(call, [primals[i] for i in moving], tangents)

        traced = trace(of_all_rows, types, [types[i] for i in moving])
        if not _all_keep_rows(traced.program, total):
            refuse_rule(eqn)
        return traced.as_results(_run_on_rows(traced.program, [*primals, *(tangents[i] for i in moving)], total, count))

    function = jax.custom_jvp(lambda *args: _run_on_rows(bodies(eqn)[0], args, total, count))
    function.defjvp(rule, symbolic_zeros=True)
    return function(*operands)


_TIED = "If these are tied weights, score only the rows of sampled negatives, or leave the table out of sparse=."
_TRANSPOSED = "Only its first axis can be looked up. Store it transposed, with a row for each id."
_OUTSIDE = "Look the rows up outside that, and pass them in."
_REMEDIES = {
    "dot_general": _TIED,
    "transpose": f"{_TIED} Otherwise: {_TRANSPOSED}",
    "gather": _TRANSPOSED,
    "reshape": "Store it in the shape that it is looked up in, or reshape the rows after the lookup.",
    "concatenate": "Look up each part by itself, and choose between the rows with jnp.where.",
    "scan": "Close over the table, scan over ids, and look their rows up in the body.",
    "cond": _OUTSIDE,
    "while": _OUTSIDE,
    "shard_map": f"{_OUTSIDE} For a table that is sharded by rows, give batch_grad axis_name=.",
    "reduce": (
        "For a metric, such as its norm, read jax.lax.stop_gradient(table). For an L2 term, penalise the rows that "
        "were looked up, or give the optimizer a weight decay."
    ),
}
_OTHER = "Look the rows up first and apply that to them, or leave the table out of sparse=."


def refuse(eqn: JaxprEqn, table: Path, line: str) -> NoReturn:
    remedy = _REMEDIES.get("reduce" if name_of(eqn).startswith("reduce_") else name_of(eqn), _OTHER)
    raise TypeError(
        f"{describe(table)} is marked sparse, but {f'{line} gives' if line else 'the loss gives'} all of it to "
        f"{name_of(eqn)}. {remedy}"
    )


def refuse_rule(eqn: JaxprEqn) -> NoReturn:
    raise TypeError(
        f"{users_line(eqn) or 'The loss'} gives all of a table that is marked sparse to a function whose custom_jvp "
        f"rule does not treat each row by itself. {_OTHER}"
    )
