"""The arguments of a call as `jax.jit` can take them, and what tells one call's plan from another's."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.core import AbstractValue
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from accumax._util.checks import is_traced, positional_names
from accumax._util.sharding import default_device
from accumax._util.trees import Argument, PyTree, is_parameter


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that is no array, such as an activation function in an Equinox module, as a part of the structure."""

    value: Hashable
    kind: type  # Since 1, 1.0 and True are equal.


def with_static_hidden(tree: PyTree) -> PyTree:
    if all(is_traceable := is_parameter(tree)):
        return tree
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten([x if kept else _Static(x, type(x)) for x, kept in zip(leaves, is_traceable, strict=True)])


def with_static_shown(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.value if _is_hidden(x) else x, tree, is_leaf=_is_hidden)


def hides_any(tree: PyTree) -> bool:
    return any(map(_is_hidden, jax.tree.leaves(tree, _is_hidden)))


def _is_hidden(node: object) -> bool:
    return isinstance(node, _Static)


class StaticPlaces:
    """The arguments that the user has declared static. As in `jax.jit`, names imply numbers, and the reverse."""

    def __init__(self, fun: Callable[..., PyTree], options: Mapping[str, Argument]) -> None:
        numbers, names = options.get("static_argnums"), options.get("static_argnames")
        self._numbers = [] if numbers is None else [numbers] if isinstance(numbers, int) else list(numbers)
        self._names = [] if names is None else [names] if isinstance(names, str) else list(names)
        positional = positional_names(fun)
        if names is None:
            self._names = [name for i, name in enumerate(positional) if i in self._numbers]
        elif numbers is None:
            self._numbers = [i for i, name in enumerate(positional) if name in self._names]

    def call(self, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> "Call":
        given: dict[int | str, Argument] = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        places = [*(i + len(args) if i < 0 else i for i in self._numbers), *self._names]
        static = {place: given.pop(place) for place in places if place in given}
        return Call(given, static)


class Call(NamedTuple):
    """Arguments by their positions or names. The leaves of the dynamic ones are in the order of a jaxpr's inputs."""

    dynamic: dict[int | str, Argument]
    static: dict[int | str, Argument]

    @property
    def args(self) -> list[Argument]:
        given = self.dynamic | self.static
        return [given[i] for i in sorted(x for x in given if isinstance(x, int))]

    @property
    def kwargs(self) -> dict[str, Argument]:
        return {name: x for name, x in (self.dynamic | self.static).items() if isinstance(name, str)}

    @property
    def leaves(self) -> list[PyTree]:
        return jax.tree.leaves(list(self.dynamic.values()))

    def with_values(self, values: Sequence[Argument]) -> "Call":
        return self._replace(dynamic=dict(zip(self.dynamic, values, strict=True)))

    def glance(self) -> tuple[object, ...]:
        """Return what is equal for two calls only if their signatures are. It is quick to make and to compare."""
        leaves, treedef = jax.tree.flatten(list(self.dynamic.values()))
        types = [getattr(x, "aval", None) or _type_at_a_glance(x) for x in leaves]
        shardings = [getattr(x, "sharding", None) for x in leaves]
        return *self._context(), treedef, types, shardings

    def signature(self) -> Hashable:
        """Return all that the memory of a call depends on. Arrays and their shapes have the same one."""
        for place, x in self.static.items():
            if not isinstance(x, Hashable):
                raise ValueError(
                    f"The static argument {place}={x!r} cannot be hashed. Pass a tuple, or a frozen object."
                )
        leaves, treedef = jax.tree.flatten(list(self.dynamic.values()))
        for shape in (getattr(x, "shape", ()) for x in leaves):
            if any(map(jax.export.is_symbolic_dim, shape)):
                raise ValueError(
                    f"An argument has the symbolic shape {shape}, whose memory is unknown. Use jax.jit for it."
                )
        return *self._context(), treedef, tuple((type_of_leaf(x), _placement(x)) for x in leaves)

    def _context(self) -> tuple[Hashable, ...]:
        static = tuple((place, type(x), x) for place, x in self.static.items())
        return static, tuple(self.dynamic), jax.sharding.get_abstract_mesh(), jax.default_device.value

    def shardings(self, in_shardings: PyTree) -> list[Sharding | None]:
        """Return where each leaf will be, as far as it says so itself or `in_shardings` does."""
        values = tuple(self.dynamic.values())
        if in_shardings is None:
            return list(map(_sharding_of, self.leaves))
        prefix = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
        entries, structure = jax.tree.flatten(prefix, lambda x: x is None)
        parts = zip(entries, structure.flatten_up_to(values), strict=True)
        return [as_sharding(entry) or _sharding_of(x) for entry, part in parts for x in jax.tree.leaves(part)]


def as_sharding(entry: object) -> Sharding | None:
    """Read an entry of `in_shardings` or `out_shardings`."""
    if isinstance(entry, PartitionSpec):
        return NamedSharding(jax.sharding.get_abstract_mesh(), entry)
    entry = getattr(entry, "sharding", entry)  # A `Format` has a layout as well.
    return entry if isinstance(entry, Sharding) else None


def type_of_leaf(leaf: PyTree) -> PyTree:
    return leaf if isinstance(leaf, AbstractValue) else jax.typeof(leaf)


def _type_at_a_glance(leaf: object) -> object:
    return type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)


def _sharding_of(leaf: PyTree) -> Sharding | None:
    """An array that is not committed to a device goes wherever the others are."""
    if is_traced(leaf) or not getattr(leaf, "committed", True):
        return None
    sharding = getattr(leaf, "sharding", None)
    return sharding if has_devices(sharding) else None


def has_devices(sharding: Sharding | None) -> bool:
    return sharding is not None and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def _placement(leaf: PyTree) -> Hashable:
    """A step's results may spell their sharding otherwise than its arguments did, or have become committed."""
    sharding = _sharding_of(leaf)
    if sharding is None or sharding.device_set == {default_device()}:
        return None
    return frozenset(sharding.device_set), sharding.shard_shape(leaf.shape)
