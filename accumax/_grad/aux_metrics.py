"""The aux of a loss: which of its leaves are metrics, and how those of several calls combine."""

import math
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accumax._forms.algebra import FIXED, Flaw
from accumax._forms.means import Mean, is_sum
from accumax._grad.call import GradCall
from accumax._grad.study import Output, Study, is_per_example
from accumax._split.graph import at_line
from accumax._util.checks import check_choice, warn
from accumax._util.leading_axis import batch_size, leading_size
from accumax._util.sums import REDUCTIONS, Reduction, reduce_metric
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
    pooled: Mapping[Path, Collection[Hashable]]  # The axes along which the loss has itself combined a leaf's values.

    @classmethod
    def of(cls, call: GradCall, study: Study, joined_by: str) -> "AuxLayout":
        """`joined_by` says what will combine the aux of several calls. If nothing does, it may hold anything."""
        named, (leaves, treedef) = call.options.aux_reduction, flatten_named(study.types.aux)
        if unknown := [path for path in named if not any(path in prefixes(leaf) for leaf in leaves)]:
            raise ValueError(
                f"{describe_all(unknown, 'aux_reduction')} matches nothing in the aux, which has "
                f"{describe_all(list(leaves), 'aux')}. Correct the name, or remove it."
            )
        size, outputs = leading_size(study.batch), study.outputs(lambda x: x.aux) if joined_by else {}
        reductions: dict[Path, Reduction | None] = dict.fromkeys(leaves)
        for path, x in ((path, x) for path, x in leaves.items() if not is_absent(x)):
            name, output = describe(path, "aux"), outputs.get(path)
            if how := reduction_at(named, path):
                if output and output.has_examples_first and "own" in output.form.sources:
                    raise ValueError(
                        f"aux_reduction covers {name}, which is per-example. Reduce it over the examples in loss_fn, "
                        "or let aux_reduction name only the metrics."
                    )
            elif not jnp.ndim(x):
                how = (
                    _reduction_of(name, output, call, study, joined_by)
                    if output and call.options.calling.is_exact
                    else "mean"
                )
            elif joined_by and size is not None and not is_per_example(x, size, output):
                raise ValueError(
                    f"{name} has shape {jnp.shape(x)} for {size} examples. It is not per-example, so with {joined_by} "
                    f"nothing says how its values combine. {_NOT_PER_EXAMPLE}"
                )
            reductions[path] = how
        pooled = study.pooled() if "sum" in reductions.values() else None
        return cls(treedef, reductions, flatten_named(pooled.aux)[0] if pooled else {})

    def warn_of_large_leaves(self, aux: PyTree, batch: PyTree) -> None:
        own, size = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(batch)), batch_size(batch)
        for path, x in flatten_named(aux)[0].items():
            has_examples = not (self.reductions[path] or is_absent(x)) and x.shape[0] == size
            if has_examples and (each := math.prod(x.shape[1:])) >= max(_LARGE, _TIMES_THE_BATCH * own):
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

    def split(self, aux: PyTree) -> tuple[dict[Path, PyTree], dict[Path, Array]]:
        """Return the per-example leaves and the metrics."""
        leaves = flatten_named(aux)[0]
        per_example = {path: x for path, x in leaves.items() if not self.reductions[path]}
        return per_example, {path: jnp.asarray(x) for path, x in leaves.items() if self.reductions[path]}

    def from_each_example(self, aux: PyTree) -> PyTree:
        """Return the aux of a batch, from that of each of its examples alone."""
        per_example, metrics = self.split(aux)
        rows = jax.tree.map(lambda x: x[:, 0], per_example)
        return self.join(
            rows | {path: getattr(jnp, str(self.reductions[path]))(x, axis=0) for path, x in metrics.items()}
        )

    def counted_once(self, metrics: Mapping[Path, Array]) -> dict[Path, Array]:
        """Keep a sum that the loss has already taken over devices on the first of them alone."""

        def on_first(path: Path, x: Array) -> Array:
            axes = self.pooled.get(path) if self.reductions[path] == "sum" else None
            return jnp.where(lax.axis_index(tuple(axes)) == 0, x, jnp.zeros_like(x)) if axes else x

        return {path: on_first(path, x) for path, x in metrics.items()}

    def reduce(self, parts: Mapping[Path, Array], weights: Array, *, only_weighted: bool) -> dict[Path, Array]:
        reductions: dict[Path, Reduction] = {path: how for path, how in self.reductions.items() if how}
        return {path: reduce_metric(reductions[path], x, weights, only_weighted) for path, x in parts.items()}

    def join(self, leaves: Mapping[Path, PyTree]) -> PyTree:
        return self.treedef.unflatten([leaves[path] for path in self.reductions])


def _reduction_of(name: str, metric: Output, call: GradCall, study: Study, joined_by: str) -> Reduction:
    """Return how a scalar that `aux_reduction` does not name is combined."""
    for which in ("max", "min"):
        if which in metric.form.sources:
            return which
    if is_sum(metric.form):
        return "sum"
    loss = study.loss
    assert loss
    # Parts are weighed as their losses are, which is right for a mean of the same things.
    weighed_by = loss.mean if isinstance(loss.mean, Mean) else Mean(None, None)
    is_mean = isinstance(mean := metric.mean, Mean) and (call.weights is not None or mean.has_count_of(weighed_by))
    # Beside `weights=`, examples that meet are all shown to the loss, whose metrics are then the whole batch's.
    is_own_batch = call.options.coupled or study.has_statistics or "met" in loss.form.sources
    if not (is_mean or is_own_batch or metric.form.terms <= {FIXED}):
        line = at_line(mean.node if isinstance(mean, Flaw) else None)
        raise ValueError(
            f"{name} is no sum, extreme or mean of what the loss is a mean of{line}, so with "
            f"{joined_by} it would not be the whole batch's. Return the sums that it is computed from; or, for the "
            'weighted mean of its parts, name it in aux_reduction as a "mean".'
        )
    return "mean"
