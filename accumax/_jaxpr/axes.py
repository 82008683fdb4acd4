"""Rules of axes: which axes of an equation's operands go with which axes of its results.

A *group* is one index of the equation, written as an einsum. The equation can be run on any part of that index, and
then gives the same part of each result that has the index, and one term of each result that has not.
`primitives.py` says which primitive has which rule.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from accumax._jaxpr.interpreter import Atom, bind, shape_of, trace, type_of
from accumax._util.sharding import as_axes

Combination: TypeAlias = Literal["sum", "max", "min"]
Shape: TypeAlias = tuple[int, ...]


class Factor(NamedTuple):
    """The middle one of three factors of an axis, whose length is `before` x the group's length x `after`."""

    axis: int
    before: int = 1
    after: int = 1


Place: TypeAlias = int | Factor | Combination | None
"""Where an array has a group's index: along an axis, along a factor of one, combined away, or nowhere."""


class Group(NamedTuple):
    operands: Sequence[Place]
    results: Sequence[Place]
    # Of a gather or a scatter: the group holds only if this column of the indices counts along their axis.
    column: int | None = None

    @property
    def places(self) -> list[Factor | Combination | None]:
        """The places of the operands and then of the results. A whole axis is given as its only factor."""
        return [x if isinstance(x, Factor | str | None) else Factor(int(x)) for x in (*self.operands, *self.results)]


AxesRule: TypeAlias = Callable[[JaxprEqn], Iterable[Group]]


def shapes(atoms: Sequence[Atom]) -> list[Shape]:
    return [getattr(type_of(x), "shape", ()) for x in atoms]


def _rank(atom: Atom) -> int:
    return len(shapes([atom])[0])


# Primitives that leave their axes where they are.


def _alike(eqn: JaxprEqn, axes: Iterable[int]) -> Iterator[Group]:
    """These axes are in the same place in all the results, and in the operands that do not broadcast along them."""
    operands, results = shapes(eqn.invars), shapes(eqn.outvars)
    for axis in axes:
        length = results[0][axis : axis + 1]
        places = [axis if shape[axis : axis + 1] == length else None for shape in operands]
        yield Group(places, [axis] * len(results))


def all_but(eqn: JaxprEqn, axes: Iterable[int]) -> Iterator[Group]:
    rank = _rank(eqn.outvars[0])
    mixed = {int(axis) % rank for axis in axes}
    return _alike(eqn, (axis for axis in range(rank) if axis not in mixed))


def elementwise(eqn: JaxprEqn) -> Iterator[Group]:
    return all_but(eqn, ())


def along(*names: str) -> AxesRule:
    """Return the rule for a primitive that works along the axes which these parameters name."""

    def rule(eqn: JaxprEqn) -> Iterator[Group]:
        return all_but(eqn, [axis for name in names for axis in np.ravel(eqn.params[name])])

    return rule


def leading(trailing: int) -> AxesRule:
    """Return the rule for a primitive that treats each matrix, vector or element of its first operand by itself."""

    def rule(eqn: JaxprEqn) -> Iterator[Group]:
        batch_rank = min(_rank(eqn.invars[0]) - trailing, _rank(eqn.outvars[0]))
        return _alike(eqn, range(batch_rank))

    return rule


def fft(eqn: JaxprEqn) -> Iterable[Group]:
    return leading(len(eqn.params["fft_lengths"]))(eqn)


def pooling(eqn: JaxprEqn) -> Iterator[Group]:
    """An axis can be cut if the window neither spans, skips nor pads it."""
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    steps = [eqn.params[name] for name in names if name in eqn.params]
    unpadded = [axis for axis, padding in enumerate(eqn.params["padding"]) if not any(padding)]
    return _alike(eqn, (axis for axis in unpadded if all(step[axis] == 1 for step in steps)))


def dynamic_slice(eqn: JaxprEqn) -> Iterator[Group]:
    """An axis can be cut if the slice takes all of it."""
    arrays = [shape for shape in shapes([*eqn.invars, *eqn.outvars]) if shape]
    lengths = zip(*arrays, strict=True)
    return _alike(eqn, (axis for axis, each in enumerate(lengths) if len(set(each)) == 1))


# Primitives that combine along some axes.


def reduction(combination: Combination | None, parameter: str = "axes") -> AxesRule:
    """Return the rule for a reduction. A reduced axis can be cut only if `combination` joins the results of its parts.

    A collective is one too. Under `vmap` it reduces axes of the array, and otherwise only named ones.
    """

    def rule(eqn: JaxprEqn) -> Iterator[Group]:
        axes = range(_rank(eqn.invars[0]))
        kept = [axis for axis in axes if axis not in eqn.params[parameter]]
        for axis in axes if combination else kept:
            operands = [axis if shape else None for shape in shapes(eqn.invars)]
            result: Place = kept.index(axis) if axis in kept else combination
            yield Group(operands, [result for _ in eqn.outvars])

    return rule


def bitwise_reduction(of_booleans: Combination) -> AxesRule:
    """`any` is the maximum of booleans and `all` their minimum, but the bits of integers combine otherwise."""
    return lambda eqn: reduction(of_booleans if type_of(eqn.invars[0]).dtype == jnp.bool_ else None)(eqn)


def dot(eqn: JaxprEqn) -> Iterator[Group]:
    """The result has the batched axes first, then the free ones of the left operand, then those of the right."""
    contracted, batched = eqn.params["dimension_numbers"]

    def free(side: int) -> list[int]:
        return [axis for axis in range(_rank(eqn.invars[side])) if axis not in (*contracted[side], *batched[side])]

    kept: list[Sequence[Place]] = list(zip(*batched, strict=True))
    kept += [(axis, None) for axis in free(0)]
    kept += [(None, axis) for axis in free(1)]
    yield from (Group(pair, [place]) for place, pair in enumerate(kept))
    yield from (Group(pair, ["sum"]) for pair in zip(*contracted, strict=True))


def scaled_dot(eqn: JaxprEqn) -> Iterator[Group]:
    """Each operand's scales have its axes, but one scale serves a whole block of a contracted one."""
    for group in dot(eqn):
        if group.results != ["sum"]:
            yield Group([*group.operands, *group.operands], group.results)


def convolution(eqn: JaxprEqn) -> Iterator[Group]:
    """In the gradient of a kernel, the examples are the input features. Under `vmap` of a kernel, they are groups."""
    (batch, features, *_), (kernel_out, kernel_in, *_), (out_batch, out_features, *_) = eqn.params["dimension_numbers"]
    image, kernel = shapes(eqn.invars)
    batch_groups, feature_groups = eqn.params["batch_group_count"], eqn.params["feature_group_count"]
    groups = batch_groups * feature_groups  # At most one of them exceeds 1.

    yield Group([Factor(batch, before=batch_groups), None], [out_batch])
    yield Group([Factor(features, before=feature_groups), kernel_in], ["sum"])
    yield Group([None, Factor(kernel_out, before=groups)], [Factor(out_features, before=groups)])
    if groups > 1:
        grouped = batch if batch_groups > 1 else features
        inputs, outputs = image[grouped] // groups, kernel[kernel_out] // groups  # Of one group.
        operands = [Factor(grouped, after=inputs), Factor(kernel_out, after=outputs)]
        yield Group(operands, [Factor(out_features, after=outputs)])


# Primitives that move axes.


def _moved(eqn: JaxprEqn, sources: Iterable[int | None]) -> Iterator[Group]:
    """`sources` says, for each axis of the results, which axis of the operands it is."""
    for axis, source in enumerate(sources):
        yield Group([source] * len(eqn.invars), [axis] * len(eqn.outvars))


def transpose(eqn: JaxprEqn) -> Iterator[Group]:
    return _moved(eqn, eqn.params["permutation"])


def broadcast(eqn: JaxprEqn) -> Iterator[Group]:
    operand, result = shapes(eqn.invars)[0], eqn.params["shape"]
    targets = enumerate(eqn.params["broadcast_dimensions"])
    sources = {target: axis for axis, target in targets if operand[axis] == result[target]}
    return _moved(eqn, map(sources.get, range(len(result))))


def without(name: str) -> AxesRule:
    """Return the rule for a primitive that drops the axes which this parameter names."""

    def rule(eqn: JaxprEqn) -> Iterator[Group]:
        dropped = as_axes(eqn.params[name])
        return _moved(eqn, (axis for axis in range(_rank(eqn.invars[0])) if axis not in dropped))

    return rule


def with_new_axis(name: str) -> AxesRule:
    """Return the rule for a primitive that inserts an axis where this parameter says."""

    def rule(eqn: JaxprEqn) -> Iterator[Group]:
        for axis in range(_rank(eqn.invars[0])):
            yield Group([axis] * len(eqn.invars), [axis if axis < eqn.params[name] else axis + 1])

    return rule


class _Strides(NamedTuple):
    """The range of strides in memory that an axis spans: from that of one step along it, to that of all."""

    low: int
    high: int

    @classmethod
    def of(cls, shape: Sequence[int]) -> list["_Strides"]:
        return [cls(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]

    def factor(self, axis: int, part: "_Strides") -> Factor | None:
        """Return the factor of this axis that spans a part of its range, or None if that does not divide it."""
        divides = part.low % self.low == 0 and part.high % part.low == 0 and self.high % part.high == 0
        return Factor(axis, self.high // part.high, part.low // self.low) if divides else None


def reshape(eqn: JaxprEqn) -> Iterator[Group]:
    """An axis of the operand and one of the result share a factor where their ranges of strides overlap."""
    (operand, *_), (result,) = shapes(eqn.invars), shapes(eqn.outvars)
    order = eqn.params["dimensions"] or range(len(operand))
    for source, old in zip(order, _Strides.of([operand[axis] for axis in order]), strict=True):
        for target, new in enumerate(_Strides.of(result)):
            overlap = _Strides(max(old.low, new.low), min(old.high, new.high))
            if 0 < overlap.low < overlap.high:
                before, after = old.factor(source, overlap), new.factor(target, overlap)
                if before and after:
                    yield Group([before], [after])


def in_blocks(operands: Sequence[Shape], results: Sequence[Shape], axis: int, *offsets: int) -> Group:
    """Return the group of an axis along which whole blocks of one length are joined, dropped or repeated."""
    lengths = [shape[axis] for shape in (*operands, *results) if shape]
    block = math.gcd(*lengths, *offsets) or 1

    def place(shape: Shape) -> Factor | None:
        return Factor(axis, before=shape[axis] // block) if shape else None

    return Group([place(x) for x in operands], [place(x) for x in results])


def blocks(eqn: JaxprEqn) -> Iterator[Group]:
    """Joining or splitting whole copies of the batch, as DPO does, leaves each example its place in every copy."""
    operands, results, settings = shapes(eqn.invars), shapes(eqn.outvars), eqn.params
    if len(operands[0]) != len(results[0]):
        return
    for axis in range(len(results[0])):
        low, _, interior = settings["padding_config"][axis] if "padding_config" in settings else (0, 0, 0)
        start = settings["start_indices"][axis] if "start_indices" in settings else 0
        stride = settings["strides"][axis] if settings.get("strides") else 1
        if not interior and stride == 1:
            yield in_blocks(operands, results, axis, int(low), int(start))


def tile(eqn: JaxprEqn) -> Iterator[Group]:
    """Repeating a single element along an axis is a broadcast."""
    for axis, group in enumerate(blocks(eqn)):
        yield Group([None], [axis]) if shapes(eqn.invars)[0][axis] == 1 else group


def all_gather(eqn: JaxprEqn) -> Iterable[Group]:
    return blocks(eqn) if eqn.params["tiled"] else with_new_axis("all_gather_dimension")(eqn)


# Gathers and scatters.


class _Indexing(NamedTuple):
    """What a gather and a scatter share. The *slices* are the result of the one, and the updates of the other."""

    window_axes: Sequence[int]  # Of the slices.
    collapsed: Sequence[int]  # The operand's axes that the slices lack.
    indexed: Sequence[int]  # The operand's axis for each column of the indices.
    operand_batching: Sequence[int]
    indices_batching: Sequence[int]

    def groups(self, operand: Shape, indices: Shape, slices: Shape) -> Iterator[tuple[Sequence[Place], int | None]]:
        """Yield a group's places in the three arrays, and the column of the indices that must count for it to hold."""
        dropped = (*self.collapsed, *self.operand_batching)
        in_window = [axis for axis in range(len(operand)) if axis not in dropped]
        window = dict(zip(in_window, self.window_axes, strict=True))
        for source, target in window.items():
            if slices[target] == operand[source]:
                yield [source, None, target], None

        batched = dict(zip(self.indices_batching, self.operand_batching, strict=True))
        outside_window = [axis for axis in range(len(slices)) if axis not in self.window_axes]
        for axis, target in enumerate(outside_window):
            for column, source in enumerate(self.indexed):
                if operand[source] == indices[axis] and source not in window:
                    yield [source, axis, target], column
            yield [batched.get(axis), axis, target], None


def gather(eqn: JaxprEqn) -> Iterator[Group]:
    indexing = _Indexing(*eqn.params["dimension_numbers"])
    for places, column in indexing.groups(*shapes([*eqn.invars, *eqn.outvars])):
        yield Group(places[:2], places[2:], column)


def scatter(combination: Combination | None) -> AxesRule:
    """Return the rule for a scatter, whose updates to one element `combination` joins."""

    def rule(eqn: JaxprEqn) -> Iterator[Group]:
        indexing = _Indexing(*eqn.params["dimension_numbers"])
        for places, column in indexing.groups(*shapes(eqn.invars)):
            if places[0] is not None:
                yield Group(places, places[:1], column)
            elif combination:  # What is scattered into must be added only once, but may be in every maximum.
                yield Group(["sum" if combination == "sum" else None, *places[1:]], [combination])

    return rule


# Random numbers.


def is_threefry(atom: Atom) -> bool:
    """Recognise JAX's default keys. Others need not give a key the same numbers beside other keys."""
    return type_of(atom).dtype == jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def of_each_key(eqn: JaxprEqn) -> Iterable[Group]:
    """Only the axes of the keys can be cut. What one key draws depends on the shape that it is asked for."""
    return leading(0)(eqn) if is_threefry(eqn.invars[0]) else ()


def fold_in(eqn: JaxprEqn) -> Iterable[Group]:
    return elementwise(eqn) if is_threefry(eqn.invars[0]) else ()


def random_bits(eqn: JaxprEqn) -> Iterable[Group]:
    """The bits of a single key can be cut too, wherever `_split/draws.py` has a formula for any part of them."""
    is_single = not _rank(eqn.invars[0]) and len(eqn.outvars) == 1 and eqn.params.get("order") is None
    if not (is_single and is_threefry(eqn.invars[0])):
        return of_each_key(eqn)
    whole = shape_of(eqn.outvars[0])
    has_one_stream = max(whole.size, whole.size * whole.dtype.itemsize / 4) < 2**32 - 1
    return elementwise(eqn) if is_partitionable(eqn) or has_one_stream else ()


def is_partitionable(eqn: JaxprEqn) -> bool:
    with eqn.ctx.manager:
        return jax.threefry_partitionable.value


# Other libraries.


def cudnn_attention(eqn: JaxprEqn) -> Iterator[Group]:
    """Its operands are the query, key, value and bias, two lengths, two offsets, two page tables, and the residuals.

    Its dropout depends on an example's place in the call, as a `score_mod` may, and packed or paged sequences have
    other layouts. With any of those it runs whole.
    """
    operands, results = shapes(eqn.invars), shapes(eqn.outvars)
    is_packed_or_paged = any(len(shape) > 1 for shape in operands[6:10])
    if eqn.params["dropout_rate"] or eqn.params.get("score_mod") is not None or is_packed_or_paged:
        return
    examples = operands[0][:1]
    # A bias may serve all the examples. Its gradient is then their sum.
    yield Group(
        [0 if shape[:1] == examples else None for shape in operands],
        [0 if shape[:1] == examples else "sum" for shape in results],
    )


def callback(eqn: JaxprEqn) -> Iterable[Group]:
    """Nothing is known of a callback, except of those by which Equinox's `error_if` raises, whatever their shapes."""
    function = getattr(eqn.params["callback"], "callback_func", None)
    if getattr(function, "__module__", None) != "equinox._errors":
        return ()
    lengths = zip(*shapes(eqn.outvars), strict=False)
    return _alike(eqn, (axis for axis, each in enumerate(lengths) if len(set(each)) == 1))


def as_vmap_makes_it(eqn: JaxprEqn) -> Iterator[Group]:
    """The rule for a primitive that has none: an axis can be cut if `vmap` along it gives this very equation."""
    if not eqn.outvars or not all(hasattr(type_of(x), "shape") for x in (*eqn.invars, *eqn.outvars)):
        return
    for group in elementwise(eqn):
        mapped = jax.vmap(lambda x: bind(eqn, x), in_axes=(list(group.operands),), out_axes=group.results[0])
        try:
            program = trace(mapped, list(map(shape_of, eqn.invars))).program
        except Exception:  # It has no batching rule, or its parameters do not fit a single example.
            continue
        if len(program.eqns) != 1:
            continue
        (made,) = program.eqns
        is_same_call = made.primitive is eqn.primitive and str(made.params) == str(eqn.params)
        is_in_order = made.invars == list(program.inputs) and made.outvars == list(program.outputs)
        if is_same_call and is_in_order and shapes(made.outvars) == shapes(eqn.outvars):
            yield group
