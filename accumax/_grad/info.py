"""`GradInfo`, and the type of a function that returns one."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax import Array

from accumax._mining.selectors import Selection
from accumax._util.trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradInfo:
    """What `batch_grad` found beside the gradient."""

    loss: Array
    """The weighted mean loss of the differentiated examples."""
    weight: Array
    """Their total weight, over every entry of the losses: ready for `accumulate`'s `weight=`."""
    losses: Array | None
    """The losses of each differentiated example, in the order of `selection.indices` if there is a selection.
    Zeros for an example that has no weight or is not valid. None for a scalar loss."""
    aux: PyTree
    """With `has_aux`, the per-example aux of those same examples, and the metrics of the whole batch; else None."""
    selection: Selection | None
    """With `select`, the choice."""
    state: PyTree
    """With `has_state`, the new model state; else None."""


GradFn: TypeAlias = Callable[..., tuple[PyTree, GradInfo]]
