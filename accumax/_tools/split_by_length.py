"""`split_by_length`: a padded batch as parts that hold little padding."""

import math
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from accumax._util.checks import is_traced, static_count
from accumax._util.leading_axis import batch_size, take_rows
from accumax._util.trees import PyTree

_HALVINGS = 4


def split_by_length(
    batch: PyTree, mask: ArrayLike, max_tokens: int = 4096, buckets: Iterable[int] | None = None, multiple_of: int = 1
) -> list[PyTree]:
    """Sort a padded batch by length, and cut it into parts that are each about as short as their examples.

    Give the parts to a step with `accumulate(every_k=None)`, and flush on the last. The window weighs each by its real
    tokens, so the update is the whole batch's. Call this outside `jit`.

    A part has `max_tokens // bucket` rows of the length `bucket`, so a run compiles a few shapes, whatever its data. No
    example is invented or repeated: where too few are left for a bucket, a longer one takes them. Unless the batch is a
    multiple of the longest bucket's rows, the last few may go at that length, into parts whose rows are a power of two
    times `multiple_of`.

    Args:
        batch: A pytree of NumPy or JAX arrays. Each leaf whose second axis is as long as the mask's is cut on the
            right, and of the others only examples are taken. A leaf that has this length by chance, such as features,
            is cut too: give it another axis first, with `x[:, None]`. No later axis is cut, so make an attention mask
            inside the loss.
        mask: Of shape (examples, length). An example ends at its last true position, so the mask must reach the last
            one that the loss reads: for a masked language model it is the attention mask. Padding on the left is kept,
            and saves nothing. An example with no true position is left out, unless it fills the last part, so it must
            weigh 0 in the loss and in `mean_over`.
        max_tokens: The most tokens in a part, padding included.
        buckets: The lengths that a part may have. By default the mask's length, and that halved up to four times.
        multiple_of: The rows of every part are a multiple of this, such as the number of devices.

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
    size, mask = batch_size(batch), np.asarray(mask)
    _check_mask(batch, mask, multiple_of)
    length = mask.shape[1]
    lengths = ((mask != 0) * np.arange(1, length + 1)).max(axis=1, initial=0)
    if not size or not lengths.any():
        return []
    if (longest := int(lengths.max())) * multiple_of > max_tokens:
        raise ValueError(
            f"max_tokens={max_tokens} has no room for {multiple_of} example(s) of {longest} tokens, which example "
            f"{lengths.argmax()} has. Use max_tokens={longest * multiple_of} or more, or shorten the examples."
        )
    rows = _rows_of_buckets(buckets, length, longest, max_tokens, multiple_of)
    order = np.argsort(-lengths, kind="stable")

    def part(examples: np.ndarray, bucket: int) -> PyTree:
        def cut(x: PyTree) -> PyTree:
            x = x[:, :bucket] if x.shape[1:2] == (length,) else x
            return take_rows(x, examples, spread=True) if isinstance(x, jax.Array) else x[examples]

        return jax.tree.map(cut, batch)

    return [part(order[start:stop], bucket) for start, stop, bucket in _parts(lengths[order], rows, multiple_of)]


def _check_mask(batch: PyTree, mask: np.ndarray, multiple_of: int) -> None:
    size, shapes = batch_size(batch), [x.shape for x in jax.tree.leaves(batch)]
    if mask.ndim != 2 or mask.shape not in [shape[:2] for shape in shapes]:
        raise ValueError(
            f"mask has shape {mask.shape}, but the leaves of batch have {shapes}. Pass a mask of shape "
            f"({size}, length), where length is the padded second axis of the leaves to cut."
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
                f"max_tokens={max_tokens} and multiple_of={multiple_of}. Let the longest be from {longest} to {limit}."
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
