"""What `batch_grad` was given, what its function was called with, and what that returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from accumax._grad.calling import Calling
from accumax._mining.selectors import Selection, Selector
from accumax._util.leading_axis import batch_size, leading_size
from accumax._util.per_tensor import Mask
from accumax._util.sharding import Axes, are_unbound
from accumax._util.sums import Reduction
from accumax._util.trees import Argument, Path, PyTree, find_nodes, is_instance_of

MeanOver: TypeAlias = Literal["examples"] | Callable[[PyTree], ArrayLike]

Window: TypeAlias = Literal["weighted", "unweighted", "single"] | None
"""The kind of window that a gradient will enter, if any. `MultiSteps` is unweighted, and a single one has one call."""

window_ahead = jax.make_user_context(None)
"""The `Window`, while `make_step` calls a wrapper around a gradient function."""

_KEYWORDS = ("weights", "scores", "key", "select_key", "state")
_RAGGED = ' A batch that cannot be cut, such as a graph, needs no microbatch_size; see the recipe "Graphs".'


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `batch_grad`, checked."""

    loss_fn: Callable[..., PyTree]
    microbatch_size: int | None
    select: Selector | None
    scoring_size: int | None
    sparse: str | Mask | None
    has_aux: bool
    has_state: bool
    axes: Axes
    mean_over: MeanOver | None
    aux_reduction: Mapping[Path, Reduction]
    coupled: bool
    calling: Calling
    max_array_bytes: int | None
    remat: bool
    accumulator_dtype: DTypeLike | None

    @property
    def reads_loss(self) -> bool:
        """A loss is not read for its form if each call of it is a batch of its own."""
        return self.calling.is_exact and not self.coupled

    def keys(self, key: PyTree) -> tuple[PyTree, PyTree]:
        """Return the keys for scoring and for the gradient."""
        scoring, gradient = self.calling.keys(key)
        # A coupled loss runs on the same batch both times. With the same key too, XLA runs it once.
        return gradient if self.coupled else scoring, gradient


@dataclasses.dataclass(frozen=True, eq=False)
class GradCall:
    """One call of a gradient function."""

    options: Options
    model: PyTree  # The parameters as they were given, with their leaves that are not arrays.
    batch: PyTree
    args: Sequence[Argument]
    shares_out_batch: bool  # The batch is that of all devices along `axis_name`, as it is outside a `shard_map`.
    weights: ArrayLike | None = None
    scores: ArrayLike | None = None
    key: PyTree = None
    select_key: Array | None = None
    state: PyTree = None
    window: Window = None

    @classmethod
    def of(
        cls, options: Options, model: PyTree, batch: PyTree, args: Sequence[Argument], keywords: Mapping[str, Argument]
    ) -> "GradCall":
        for name in set(keywords) - set(_KEYWORDS):
            raise TypeError(
                f"grad_fn got {name}=, which is none of {', '.join(_KEYWORDS)}. To give it to the loss, write "
                f"batch_grad(functools.partial(loss_fn, {name}=...)), or pass it by position after the batch."
            )
        call = cls(options, model, batch, args, are_unbound(options.axes), window=window_ahead.value, **keywords)
        call._check()
        return call

    @property
    def size(self) -> int:
        """The number of examples. A ragged batch, whose leaves have no leading size in common, counts as one."""
        is_cut = (
            self.options.microbatch_size or self.options.select or self.shares_out_batch or self.weights is not None
        )
        return batch_size(self.batch, advice=_RAGGED) if is_cut or leading_size(self.batch) is not None else 1

    @property
    def joined_by(self) -> str:
        """What joins the loss of these examples with that of others, or chooses among them; or nothing."""
        has_other_calls = self.window not in (None, "single")
        reasons = {"select=": self.options.select, "axis_name": self.options.axes, "a window": has_other_calls}
        return next((name for name, given in reasons.items() if given), "")

    def _check(self) -> None:
        options, size = self.options, self.size
        if self.weights is not None and (shape := jnp.asarray(self.weights).shape)[:1] != (size,):
            raise ValueError(f"weights has shape {shape} for {size} examples. Pass shape ({size}, ...).")
        for name, value in (("scores", self.scores), ("select_key", self.select_key)):
            if value is not None and options.select is None:
                raise ValueError(f"{name}= does nothing without a selector. Give batch_grad select=, or leave it out.")
        if self.scores is not None and (shape := jnp.asarray(self.scores).shape) != (size,):
            raise ValueError(f"scores has shape {shape} for {size} examples. Pass shape ({size},).")
        if self.state is not None and not options.has_state:
            raise ValueError("state= would not reach loss_fn. Give batch_grad has_state=True, or leave state out.")
        if find_nodes(self.model, lambda node: is_instance_of(node, "flax", "RngState", "BatchStat")):
            raise TypeError(
                "params holds the random streams or batch statistics of an NNX module, which cannot move on here: "
                "every step would get the same dropout mask. Use accumax.flax.module_grad."
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradInfo:
    """What `batch_grad` found beside the gradient."""

    loss: Array
    """The weighted mean loss of the differentiated examples."""
    weight: Array
    """What that is the mean of, ready for `accumulate`'s `weight=`: the count that a scalar loss divides by, or the
    total weight of every entry of the losses."""
    losses: Array | None
    """The losses of each differentiated example, in the order of `selection.indices` if there is a selection.
    Zeros for an example that has no weight or is not valid. None for a scalar loss."""
    aux: PyTree
    """With `has_aux`, the per-example aux of those same examples, and the metrics of the whole batch; else None."""
    selection: Selection | None
    """With `select`, the choice."""
    state: PyTree
    """With `has_state`, the new model state; else None."""
    # For the window of `make_step`: what the call weighs where `weight` is 0, or None if the loss does not show that.
    _count_floor: float | None = dataclasses.field(default=None, repr=False, metadata={"static": True})


GradFn: TypeAlias = Callable[..., tuple[PyTree, GradInfo]]
