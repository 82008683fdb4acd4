"""Wrong nestings that show in a state. Stages do not import each other, so what marks their states is here."""

from typing import Any, NamedTuple

import optax

from accumax._base.trees import PyTree, find_nodes


class MaskHardExamplesState(NamedTuple):
    """The empty state of `mask_hard_examples`."""


def is_window_state(node: Any) -> bool:
    """Recognise the state of `accumulate` and of either `MultiSteps`."""
    return isinstance(node, tuple) and {"mini_step", "gradient_step"} <= set(getattr(node, "_fields", ()))


def refuse_masking_inside(wrapper: str, inner_state: PyTree) -> None:
    if find_nodes(inner_state, lambda node: isinstance(node, MaskHardExamplesState)):
        raise ValueError(
            f"mask_hard_examples needs per-example gradients, which {wrapper} does not pass on. "
            f"Write optax.chain(mask_hard_examples(...), {wrapper}(...))."
        )


def refuse_window_inside_rows(inner_state: PyTree) -> None:
    if find_nodes(inner_state, lambda node: is_window_state(node) or isinstance(node, optax.ApplyEvery)):
        raise ValueError(
            "sparse_rows(accumulate(...)) would lose gradients, because the rows differ from call to call; so would "
            "MultiSteps or apply_every. Write accumulate(sparse_rows(...), sparse=..., max_rows=...)."
        )
