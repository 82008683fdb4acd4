"""The aux of a loss: which of its leaves are metrics, and their values over the whole batch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from accumax._base.checks import check_choice
from accumax._base.metrics import REDUCTIONS, Reduction, reduce_metric
from accumax._base.trees import Path, PyTree, TreeDef, describe, describe_all, flatten_named, is_absent, prefixes
from accumax._gradients.microbatches import check_per_example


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

    @classmethod
    def of(cls, aux: PyTree, named: Mapping[Path, Reduction], size: int, doubled: Callable[[], PyTree]) -> "AuxLayout":
        """Sort the leaves of the aux of `size` examples. `doubled` gives the aux of twice as many."""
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
        if doubtful := [path for path, how in reductions.items() if how and size in jnp.shape(leaves[path])]:
            larger = flatten_named(doubled())[0]
            if grown := [path for path in doubtful if jnp.shape(larger[path]) != jnp.shape(leaves[path])]:
                raise ValueError(
                    f"aux_reduction covers {describe_all(grown, 'aux')}, which is per-example. Reduce it over the "
                    "examples in loss_fn, or let aux_reduction name only the metrics."
                )
        return cls(treedef, reductions)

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
            check_per_example(describe(path, "aux"), x, size, "If it is a metric, name it in aux_reduction.")
        return per_example, {path: jnp.asarray(x) for path, x in leaves.items() if self.reductions[path]}

    def reduce(self, parts: Mapping[Path, Array], weights: Array, *, only_weighted: bool) -> dict[Path, Array]:
        reductions: dict[Path, Reduction] = {path: how for path, how in self.reductions.items() if how}
        return {path: reduce_metric(reductions[path], x, weights, only_weighted) for path, x in parts.items()}

    def join(self, leaves: Mapping[Path, PyTree]) -> PyTree:
        return self.treedef.unflatten([leaves[path] for path in self.reductions])
