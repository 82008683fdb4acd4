"""`split_by_length`: a padded batch as parts that hold little padding."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accumax._util.checks import is_traced, static_count
from accumax._util.dtypes import is_typed_key
from accumax._util.leading_axis import batch_size, take_rows
from accumax._util.per_tensor import Mask, marked_paths
from accumax._util.trees import Path, PyTree, describe, flatten_named, is_absent, with_leaves

_HALVINGS = 4


def split_by_length(
    batch: PyTree,
    mask: ArrayLike,
    max_tokens: int = 4096,
    buckets: Iterable[int] | None = None,
    multiple_of: int = 1,
    *,
    cut: str | Mask | None = None,
) -> list[PyTree]:
    """Sort a padded batch by length, and cut it into parts that are each about as short as their examples.

    Give the parts to a step with `accumulate(every_k=None)`, and flush on the last. The window weighs each by its real
    tokens, so the update is the whole batch's. Call this outside `jit`.

    A part has as many rows of the length `bucket` as `max_tokens` allows, so a run compiles a few shapes, whatever its
    data. No example is invented or repeated: where too few are left for a bucket, a longer one takes them. Unless the
    batch is a multiple of the longest bucket's rows, the last few may go at that length, into parts whose rows are a
    power of two times `multiple_of`.

    Args:
        batch: A pytree of NumPy or JAX arrays.
        mask: Of shape (examples, length), or with more axes between the two, as (examples, 2, length) for pairs. An
            example ends at the last true position of this mask, and of any leaf to cut that has its shape and holds
            only 0 and 1. That must reach all that the loss reads. Padding on the left is kept, and saves nothing. An
            example with no true position in this mask is left out, unless it fills the last part, so it must weigh 0
            in the loss.
        max_tokens: The most tokens in a part, padding included.
        buckets: The lengths that a part may have. By default the mask's length, and that halved up to four times.
        multiple_of: The rows of every part are a multiple of this, such as the number of devices.
        cut: The leaves to cut on the right: a regular expression to search for in each `/`-joined path, or a mask. By
            default they are those whose shape starts with the mask's, and a leaf that leaves room for doubt is
            refused. One axis of a leaf is cut, so make an attention mask inside the loss.

    Returns:
        Batches of the same structure, the longest examples first. If the mask is all false, there are none.

    Examples:
        >>> mask = jnp.arange(8) < jnp.array([[2], [8], [1], [2], [2]])
        >>> [part["mask"].shape for part in split_by_length({"mask": mask}, mask, max_tokens=8)]
        [(1, 8), (4, 2)]
    """
    if any(map(is_traced, jax.tree.leaves((batch, mask)))):
        raise TypeError(
            "split_by_length got traced arrays, but the shapes of its parts depend on their values. Call it outside "
            "jax.jit, and jit the step that takes each part."
        )
    max_tokens, multiple_of = static_count("max_tokens", max_tokens), static_count("multiple_of", multiple_of)
    mask = np.asarray(mask)
    _check_mask(batch, mask, multiple_of)
    leaves = {path: x for path, x in flatten_named(batch)[0].items() if not is_absent(x)}
    axes = _default_axes(leaves, mask) if cut is None else _marked_axes(leaves, mask, marked_paths("cut", cut, batch))
    masks = [np.asarray(x) for path in axes if (x := leaves[path]).shape == mask.shape and _is_mask(x)]
    lengths = np.max([_lengths(x) for x in (mask, *masks)], axis=0) * (_lengths(mask) > 0)
    if not lengths.any():
        return []
    sequences, longest = math.prod(mask.shape[1:-1]), int(lengths.max())
    if (needed := longest * sequences * multiple_of) > max_tokens:
        raise ValueError(
            f"max_tokens={max_tokens} has no room for {multiple_of} example(s) of {longest * sequences} tokens, which "
            f"example {lengths.argmax()} has. Use max_tokens={needed} or more, or shorten the examples."
        )
    rows = _rows_of_buckets(buckets, mask.shape[-1], longest, max_tokens // sequences, multiple_of)
    order = np.argsort(-lengths, kind="stable")

    def part(examples: np.ndarray, bucket: int) -> PyTree:
        def take(path: Path, x: PyTree) -> PyTree:
            x = x[(slice(None),) * axes[path] + (slice(bucket),)] if path in axes else x
            return take_rows(x, examples, spread=True) if isinstance(x, jax.Array) else x[examples]

        return with_leaves(batch, {path: take(path, x) for path, x in leaves.items()})

    return [part(order[start:stop], bucket) for start, stop, bucket in _parts(lengths[order], rows, multiple_of)]


def _lengths(mask: np.ndarray) -> np.ndarray:
    return ((mask != 0) * np.arange(1, mask.shape[-1] + 1)).max(axis=tuple(range(1, mask.ndim)), initial=0)


def _is_mask(x: PyTree) -> bool:
    return not is_typed_key(x) and bool(np.isin(np.asarray(x), (0, 1)).all())


def _default_axes(leaves: Mapping[Path, PyTree], mask: np.ndarray) -> dict[Path, int]:
    """Return the axis to cut of each leaf that plainly has one."""

    def doubt(x: PyTree) -> str:
        if x.shape == mask.shape and jnp.issubdtype(x.dtype, jnp.inexact) and not _is_mask(x):
            return "may hold a number for each token, or features"
        if x.shape != mask.shape and x.shape[:-1] == mask.shape[:-1] and _is_mask(x):
            return "may be a mask of the last tokens, which cutting the others would remove"
        if x.shape[: mask.ndim] != mask.shape and mask.ndim > 2 and mask.shape[-1] in x.shape[1:]:
            return "may have an axis of tokens, or that length by chance"
        return ""

    if doubts := [
        f"{describe(path, 'batch')}, of shape {x.shape}, {why}" for path, x in leaves.items() if (why := doubt(x))
    ]:
        raise ValueError(
            f"Beside a mask of shape {mask.shape}, {'; '.join(doubts)}. Name the leaves that are padded on the right "
            "with cut=, such as cut='tokens|mask'."
        )
    return {path: mask.ndim - 1 for path, x in leaves.items() if x.shape[: mask.ndim] == mask.shape}


def _marked_axes(leaves: Mapping[Path, PyTree], mask: np.ndarray, marked: Collection[Path]) -> dict[Path, int]:
    def axis(path: Path, shape: tuple[int, ...]) -> int:
        if mask.shape[-1] not in shape[1:]:
            raise ValueError(
                f"cut= marks {describe(path, 'batch')}, of shape {shape}, which has no axis as long as the mask's "
                f"{mask.shape[-1]} tokens. Pad it to that length, or leave it out of cut=."
            )
        return mask.ndim - 1 if shape[: mask.ndim] == mask.shape else shape.index(mask.shape[-1], 1)

    return {path: axis(path, leaves[path].shape) for path in marked}


def _check_mask(batch: PyTree, mask: np.ndarray, multiple_of: int) -> None:
    size, shapes = batch_size(batch), [x.shape for x in jax.tree.leaves(batch)]
    if mask.ndim < 2 or mask.shape not in [shape[: mask.ndim] for shape in shapes]:
        raise ValueError(
            f"mask has shape {mask.shape}, but the leaves of batch have {shapes}. Pass a mask of shape "
            f"({size}, length) or ({size}, ..., length), with which the shapes of the leaves to cut start."
        )
    if not (mask >= 0).all():  # In a mask that is added to logits, 0 marks the tokens, and they would be cut.
        raise ValueError(
            f"mask holds {mask.min()}, so it is not clear which positions are padding. Pass booleans, such as "
            "tokens != pad_id, or mask == 0 for a mask that is added to logits."
        )
    if size % multiple_of:
        raise ValueError(
            f"batch has {size} examples, which multiple_of={multiple_of} does not divide. Pad it to "
            f"{size + -size % multiple_of} with examples whose mask is all false."
        )


def _rows_of_buckets(
    buckets: Iterable[int] | None, length: int, longest: int, max_tokens: int, multiple_of: int
) -> dict[int, int]:
    """Return the rows of a part in each bucket, the shortest bucket first."""
    limit = min(length, max_tokens // multiple_of)
    if buckets is None:
        sizes = {min(math.ceil(length / 2**i), limit) for i in range(_HALVINGS + 1)}
    elif not isinstance(buckets, Iterable):
        raise TypeError(f"buckets={buckets!r} is not a list of lengths. Pass one, such as [{length // 2}, {length}].")
    else:
        sizes = {static_count("buckets", x) for x in buckets}
        if not longest <= max(sizes, default=0) <= limit:
            raise ValueError(
                f"buckets={sorted(sizes)} cannot serve examples of up to {longest} tokens, padded to {length}, with "
                f"{max_tokens} tokens a part, multiple_of={multiple_of}. Let the longest be from {longest} to {limit}."
            )
    return {bucket: max_tokens // bucket // multiple_of * multiple_of for bucket in sorted(sizes)}


def _parts(lengths: np.ndarray, rows: Mapping[int, int], multiple_of: int) -> Iterator[tuple[int, int, int]]:
    """Yield where each part starts and stops among examples that are sorted by length, and its bucket."""
    size, real, longest = len(lengths), np.count_nonzero(lengths), max(rows)

    def choices(start: int) -> list[int]:
        return [bucket for bucket, count in rows.items() if bucket >= lengths[start] and start + count <= size]

    # One bucket's rows need not be a multiple of another's. So look ahead, for where whole parts can finish the batch.
    can_finish = np.ones(size + 1, bool)
    if size % rows[longest] == 0:
        for start in reversed(range(real)):
            can_finish[start] = any(can_finish[start + rows[bucket]] for bucket in choices(start))
    start = 0
    while start < real:
        if bucket := next((bucket for bucket in choices(start) if can_finish[start + rows[bucket]]), None):
            count = rows[bucket]
        else:
            most, enough = (size - start) // multiple_of, math.ceil((real - start) / multiple_of)
            bucket, count = longest, multiple_of << min(most.bit_length() - 1, int(enough - 1).bit_length())
        yield start, start + count, bucket
        start += count
