"""`microbatch`: any function, in the memory of a microbatch."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax import Array

from accumax._jaxpr.interpreter import READS_VALUES
from accumax._split.batch_axes import axis_of_examples, largest_of, length_along
from accumax._split.split_call import Split, split_call
from accumax._util.checks import check_function, optional_bytes, optional_count, positional_names
from accumax._util.nnx_objects import as_states, moved_on, nnx_objects, on_copies
from accumax._util.trees import Argument, PyTree, is_array

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_RECORD = "_accumax_split_function"


@overload
def microbatch(
    fun: Callable[Arguments, Result],
    argnums: int | Sequence[int] = (),
    microbatch_size: int | None = ...,
    *,
    argnames: str | Sequence[str] = (),
    in_axes: int | Sequence[int] = 0,
    max_array_bytes: float | str | None = None,
    remat: bool = False,
) -> Callable[Arguments, Result]: ...


@overload
def microbatch(
    *,
    argnums: int | Sequence[int] = (),
    microbatch_size: int | None,
    argnames: str | Sequence[str] = (),
    in_axes: int | Sequence[int] = 0,
    max_array_bytes: float | str | None = None,
    remat: bool = False,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...


def microbatch(
    fun: Callable[..., PyTree] | None = None,
    argnums: int | Sequence[int] = (),
    microbatch_size: PyTree = inspect.Parameter.empty,
    *,
    argnames: str | Sequence[str] = (),
    in_axes: int | Sequence[int] = 0,
    max_array_bytes: float | str | None = None,
    remat: bool = False,
) -> Callable[..., PyTree]:
    """Return a function that gives what `fun` gives, up to rounding, in the memory of a microbatch.

    `fun` may be a gradient, an evaluation or a whole training step, and nothing is declared about its loss. It is
    traced once, for the whole batch. Sums over the examples are then added up a microbatch at a time, and where the
    examples meet in any other way, the program takes another pass over them. Dropout draws the masks that it would have
    drawn unsplit. Put the result under `jax.jit`.

    Args:
        fun: Any function. Leave it out to get a decorator.
        argnums: The positions of the arguments that hold the batch. Each may be a tree of arrays. The largest array
            gives the number of examples, and others of any shape may be beside it.
        microbatch_size: The most examples at a time, or None for all, which needs no `argnums`. It need not divide the
            batch. On a mesh it counts the examples of all devices, and a device along an explicit axis gets at least
            one.
        argnames: The names of further arguments that hold the batch.
        in_axes: The axis of the examples: one for all, or one for each of `argnums` and then of `argnames`.
        max_array_bytes: Bytes, or a string such as `"512MiB"`. A larger array inside a microbatch, such as attention
            scores or logits, is computed in tiles wherever one of its axes can be cut.
        remat: Recompute activations in the backward pass instead of keeping them, as `jax.checkpoint` around each layer
            would. `fun` holds its gradient already, or is differentiated outside. It costs about one more forward pass.

    Returns:
        A function with the arguments and the results of `fun`.

    Raises:
        ValueError: When it is compiled, if the examples meet too often for a split to pay, as in many layers of
            BatchNorm, and the activations exceed 64 MiB. The message names the line. With `remat` or `max_array_bytes`,
            such a function runs as one batch under those.

    Examples:
        >>> def loss_fn(w, x):
        ...     return jnp.std(w * x)  # No mean of the microbatches' losses gives this.
        >>> grad_fn = microbatch(jax.grad(loss_fn), argnums=1, microbatch_size=2)
        >>> float(jax.jit(grad_fn)(1.0, jnp.array([0.0, 0.0, 4.0, 4.0])))
        2.0
    """
    if microbatch_size is inspect.Parameter.empty:
        raise TypeError("microbatch_size is missing. Pass the most examples to compute at a time, or None for all.")
    places = [*_integers("argnums", argnums), *([argnames] if isinstance(argnames, str) else argnames)]
    axes = _integers("in_axes", in_axes) * (1 if isinstance(in_axes, Sequence) else len(places))
    size = optional_count("microbatch_size", microbatch_size)
    if size and not places:
        raise ValueError(f"argnums={argnums} and argnames={argnames} name no argument. Say which ones hold the batch.")
    if len(axes) != len(places):
        raise ValueError(
            f"in_axes={in_axes} is for {len(axes)} arguments, but the batch is {places}. Give each one axis."
        )
    split = Split((), size, optional_bytes("max_array_bytes", max_array_bytes), checked_remat(remat))

    def decorate(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        check_function("fun", fun, "a function, or argnums= and microbatch_size= by name for a decorator")

        def under(cuts_in_two: bool) -> Callable[..., PyTree]:
            @functools.wraps(fun, updated=())
            def split_fun(*args: Argument, **kwargs: Argument) -> PyTree:
                found = [_locate(fun, place, args, kwargs) for place in places]
                return _split_by_arguments(fun, args, kwargs, dict(zip(found, axes, strict=True)), split, cuts_in_two)

            return split_fun

        split_fun = under(cuts_in_two=False)
        vars(split_fun)[_RECORD] = SplitFunction(split_fun, fun, under(cuts_in_two=True))
        return split_fun

    return decorate if fun is None else decorate(fun)


class SplitFunction(NamedTuple):
    """What `check_exact` needs to know of a function that `microbatch` has returned."""

    split: Callable[..., PyTree]
    unsplit: Callable[..., PyTree]
    in_two_at_least: Callable[..., PyTree]

    @staticmethod
    def of(fn: object) -> "SplitFunction | None":
        """A wrapper, such as `jax.jit`, has a copy of the attributes of what it wraps, but is another function."""
        record = getattr(fn, _RECORD, None)
        return record if record and record.split is fn else None


def checked_remat(remat: object) -> bool:
    if not isinstance(remat, bool):
        raise TypeError(f"remat={remat!r} is not a bool. Pass True; for a policy, use jax.checkpoint in the model.")
    return remat


def _integers(name: str, given: object) -> list[int]:
    values = given if isinstance(given, Sequence) else [given]
    if not all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in values):
        raise TypeError(f"{name}={given!r} is not allowed. Pass an integer, or a sequence of integers.")
    return [int(x) for x in values]  # pyright: ignore[reportArgumentType]


def _locate(
    fun: Callable[..., PyTree], place: int | str, args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> int | str:
    """Return where an argument is in this call, which may pass it by position or by name."""
    if place in kwargs or (isinstance(place, int) and -len(args) <= place < len(args)):
        return place % len(args) if isinstance(place, int) else place
    for position, name in enumerate(positional_names(fun)):
        if place in (position, name) and (position < len(args) or name in kwargs):
            return name if name in kwargs else position
    raise ValueError(
        f"{'argnums' if isinstance(place, int) else 'argnames'}={place!r} is not among the {len(args)} positional "
        f"arguments and the keywords {sorted(kwargs)} of this call. Name the argument that holds the batch."
    )


def _split_by_arguments(
    fun: Callable[..., PyTree],
    args: Sequence[Argument],
    kwargs: Mapping[str, Argument],
    axes: Mapping[int | str, int],
    split: Split,
    cuts_in_two: bool,
) -> PyTree:
    """Return `fun(*args, **kwargs)`, as a split call. `axes` go by the batch's positions or names."""
    given: dict[int | str, Argument] = {**dict(enumerate(args)), **kwargs}
    batch = [given[place] for place in axes]
    leaves, treedef = jax.tree.flatten(batch)
    arrays = {i: x for i, x in enumerate(leaves) if is_array(x)}
    split = dataclasses.replace(split, axes=_axes_of_examples(given, axes) if split.size else (None,) * len(arrays))

    if cuts_in_two and split.size:
        examples = max(x.shape[axis] for x, axis in zip(arrays.values(), split.axes, strict=True) if axis is not None)
        split = dataclasses.replace(split, size=min(split.size, math.ceil(examples / 2)))

    def call(arrays: dict[int, Array], values: Sequence[Argument]) -> PyTree:
        merged = dict(zip(given, values, strict=True))
        merged.update(zip(axes, treedef.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)]), strict=True))
        return fun(*(merged[i] for i in range(len(args))), **{name: merged[name] for name in kwargs})

    try:
        if nnx_objects(values := list(given.values())):
            with as_states(values) as states:
                return moved_on(split_call(lambda x: on_copies(functools.partial(call, x), states), arrays, split))
        # As under `jax.jit`, the function gets containers of its own, so that it leaves no tracer in the caller's.
        return split_call(lambda arrays: call(arrays, jax.tree.map(lambda x: x, values)), arrays, split)
    except READS_VALUES:  # If the function may not do that here, it fails again, with the plain message.
        return fun(*args, **kwargs)


class _Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axis: int


def _axes_of_examples(given: Mapping[int | str, Argument], axes: Mapping[int | str, int]) -> tuple[int | None, ...]:
    """Return the axis of each array of the batch that has as many examples as the largest. Any other gets None."""
    leaves: list[_Leaf] = []
    for place, axis in axes.items():
        name = place if isinstance(place, str) else f"argument {place}"
        arrays = [(path, x) for path, x in jax.tree.leaves_with_path(given[place]) if is_array(x)]
        leaves += [_Leaf(name + jax.tree_util.keystr(path), x.shape, axis) for path, x in arrays]
    for name, shape, _ in leaves:
        if any(map(jax.export.is_symbolic_dim, shape)):
            raise ValueError(
                f"{name} has the symbolic shape {shape}, but a plan for microbatches needs real sizes. Export for a "
                "fixed shape, or export the function without accumax.microbatch."
            )
    if not leaves:
        raise ValueError(f"The batch, {list(axes)}, has no arrays. Name the arguments that hold it in argnums.")
    largest = largest_of(leaves)
    if (examples := length_along(largest, largest.axis)) is None:
        raise ValueError(
            f"{largest.name}, the largest array of the batch, has shape {largest.shape}, and so no axis "
            f"in_axes={largest.axis}. Correct argnums or in_axes."
        )
    return tuple(axis_of_examples(x, x.axis, examples) for x in leaves)
