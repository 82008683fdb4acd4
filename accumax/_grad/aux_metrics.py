"""The aux of a loss: which of its leaves are metrics, and their values over the whole batch."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._grad.each import check_per_example, leaves_that_grow
from accumax._util.averages import REDUCTIONS, Reduction, reduce_metric
from accumax._util.checks import check_choice, warn
from accumax._util.leading_axis import batch_size
from accumax._util.mesh_axes import Axes
from accumax._util.trees import Path, PyTree, TreeDef, describe, describe_all, flatten_named, is_absent, prefixes

_NOT_PER_EXAMPLE = (
    "If it is a metric, name it in aux_reduction. If it is the model's state, as BatchNorm's running averages are, "
    "return it last, with has_state=True."
)
# A per-example leaf gets a warning from this many elements an example, and this many times the batch's own.
_LARGE, _TIMES_THE_BATCH = 8192, 8


def named_reductions(aux_reduction: PyTree) -> dict[Path, Reduction]:
    named = {path: how for path, how in flatten_named(aux_reduction)[0].items() if not is_absent(how)}
    for path, how in named.items():
        check_choice(describe(path, "aux_reduction"), how, REDUCTIONS)
    return named


def reduction_at(named: Mapping[Path, Reduction], path: Path) -> Reduction | None:
    return next((named[prefix] for prefix in prefixes(path) if prefix in named), None)


class AuxLayout(NamedTuple):
    treedef: TreeDef
    reductions: dict[Path, Reduction | None]  # None for a per-example leaf.
    pooled: Mapping[Path, Axes]  # The axes along which the loss has itself combined the devices' values of a leaf.

    @classmethod
    def of(cls, aux: PyTree, named: Mapping[Path, Reduction], pooled: Mapping[Path, Axes]) -> "AuxLayout":
        leaves, treedef = flatten_named(aux)
        if unknown := [path for path in named if not any(path in prefixes(leaf) for leaf in leaves)]:
            raise ValueError(
                f"{describe_all(unknown, 'aux_reduction')} matches nothing in the aux, which has "
                f"{describe_all(list(leaves), 'aux')}. Correct the name, or remove it."
            )
        reductions: dict[Path, Reduction | None] = dict.fromkeys(leaves)
        for path, x in leaves.items():
            if not is_absent(x):
                reductions[path] = reduction_at(named, path) or (None if jnp.ndim(x) else "mean")
        return cls(treedef, reductions, pooled)

    def check(self, aux: PyTree, batch: PyTree, aux_of: Callable[[PyTree], PyTree], is_joined: bool) -> None:
        """Refuse a leaf that would be taken for the wrong kind, because one of its sizes happens to be the batch's."""
        size, leaves = batch_size(batch), flatten_named(aux)[0]
        metrics = [path for path, how in self.reductions.items() if how and size in jnp.shape(leaves[path])]
        joined = [path for path, how in self.reductions.items() if is_joined and not (how or is_absent(leaves[path]))]
        if not (metrics or joined) or not size or (grown := leaves_that_grow(aux_of, batch, aux)) is None:
            return
        if wrong := [path for path in metrics if path in grown]:
            raise ValueError(
                f"aux_reduction covers {describe_all(wrong, 'aux')}, which is per-example. Reduce it over the "
                "examples in loss_fn, or let aux_reduction name only the metrics."
            )
        if wrong := [path for path in joined if path not in grown]:
            raise ValueError(
                f"{describe_all(wrong, 'aux')} has shape {jnp.shape(leaves[wrong[0]])} for any number of examples, so "
                f"it is not per-example. {_NOT_PER_EXAMPLE}"
            )

    def warn_of_large_leaves(self, aux: PyTree, batch: PyTree) -> None:
        own = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(batch))
        for path, x in flatten_named(aux)[0].items():
            is_per_example = not (self.reductions[path] or is_absent(x))
            if is_per_example and (each := math.prod(x.shape[1:])) >= max(_LARGE, _TIMES_THE_BATCH * own):
                warn(
                    f"{describe(path, 'aux')} has {each:,} elements for each example, as logits do. It is kept for the "
                    "whole batch, which undoes what microbatches save. Return what you compute from it instead: a "
                    "metric such as the accuracy, or the predictions."
                )

    @property
    def counts_examples(self) -> bool:
        """Whether a metric would change if an example occurred twice."""
        return bool({"mean", "sum"} & set(self.reductions.values()))

    @property
    def has_means(self) -> bool:
        return "mean" in self.reductions.values()

    def split(self, aux: PyTree, size: int) -> tuple[dict[Path, PyTree], dict[Path, Array]]:
        """Return the per-example leaves and the metrics."""
        leaves = flatten_named(aux)[0]
        per_example = {path: x for path, x in leaves.items() if not self.reductions[path]}
        for path, x in per_example.items():
            check_per_example(describe(path, "aux"), x, size, _NOT_PER_EXAMPLE)
        return per_example, {path: jnp.asarray(x) for path, x in leaves.items() if self.reductions[path]}

    def counted_once(self, metrics: Mapping[Path, Array]) -> dict[Path, Array]:
        """Keep a sum that the loss has already taken over devices on the first of them alone."""

        def on_first(path: Path, x: Array) -> Array:
            axes = self.pooled.get(path) if self.reductions[path] == "sum" else None
            return jnp.where(lax.axis_index(axes) == 0, x, jnp.zeros_like(x)) if axes else x

        return {path: on_first(path, x) for path, x in metrics.items()}

    def reduce(self, parts: Mapping[Path, Array], weights: Array, *, only_weighted: bool) -> dict[Path, Array]:
        reductions: dict[Path, Reduction] = {path: how for path, how in self.reductions.items() if how}
        return {path: reduce_metric(reductions[path], x, weights, only_weighted) for path, x in parts.items()}

    def join(self, leaves: Mapping[Path, PyTree]) -> PyTree:
        return self.treedef.unflatten([leaves[path] for path in self.reductions])
