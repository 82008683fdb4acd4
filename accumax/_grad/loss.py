"""The user's loss function: how it is called, and what it must return."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from accumax._forms.floors import Guards, guarding
from accumax._grad.call import GradCall
from accumax._grad.study import Study
from accumax._sparse.lookups import WithOffsets
from accumax._sparse.tables import Table
from accumax._util.dtypes import is_inexact, widen
from accumax._util.leading_axis import leading_size
from accumax._util.sharding import vary
from accumax._util.trees import Argument, Path, PyTree, TreeDef, is_absent, with_static

Arrays: TypeAlias = dict[Path, Array]


class Result(NamedTuple):
    losses: Array  # In float32 or wider. One for each example or token, or a scalar.
    aux: PyTree
    state: PyTree


@dataclasses.dataclass(frozen=True)
class Loss:
    """The loss function, with what all microbatches share."""

    call: GradCall
    leaves: dict[Path, PyTree]  # Of the parameters.
    treedef: TreeDef
    tables: dict[Path, Table]  # Those of them that are marked sparse.
    studied: Study | None = None
    replaced: Mapping[int, Array] = dataclasses.field(default_factory=dict)  # Constants, by the `id` of the old ones.
    guards: Guards = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, call: GradCall, leaves: Mapping[Path, PyTree], treedef: TreeDef, tables: Collection[Path], shards: Arrays
    ) -> "Loss":
        """Return the loss as one device sees it. `shards` are its own rows of some of the tables."""
        axes = call.options.axes

        def own(x: PyTree) -> Array:
            # Unmarked, a parameter's gradient would be summed over devices after every microbatch.
            return vary(jnp.asarray(x), axes if is_inexact(x) else ())

        sharded = {path: Table.of_shard(x, path, axes) for path, x in shards.items()}
        leaves = {path: sharded[path].array if path in sharded else jax.tree.map(own, x) for path, x in leaves.items()}
        return cls(call, leaves, treedef, {path: Table(leaves[path], path) for path in tables} | sharded)

    @property
    def params(self) -> PyTree:
        return self.treedef.unflatten(self.leaves.values())

    @property
    def trained(self) -> Arrays:
        return {path: x for path, x in self.leaves.items() if not is_absent(x) and is_inexact(x)}

    @property
    def dense(self) -> Arrays:
        return {path: x for path, x in self.trained.items() if path not in self.tables}

    def frozen(self) -> "Loss":
        """Return the same loss, but with no derivative by the parameters."""
        return dataclasses.replace(self, leaves=self.leaves | jax.lax.stop_gradient(self.trained))

    def __call__(self, trained: Arrays, batch: PyTree, key: PyTree, state: PyTree) -> Result:
        """Call the loss with `trained` in place of those parameters. If it has been traced for such, run that."""
        inputs = batch, list((self.trained | trained).values()), (key, state)
        if study := self.studied:
            is_traced = (self.replaced or not study.has_users_rules) and study.takes(inputs)
            if is_traced or self.guards:
                return study.run(inputs, self.replaced, guarding(self.guards))
        return self._called(trained, batch, key, state)

    def _called(self, trained: Arrays, batch: PyTree, key: PyTree, state: PyTree) -> Result:
        options = self.call.options
        # The loss gets containers of its own: NNX changes its state in place, and Equinox's can be used only once.
        params, state = jax.tree.map(lambda x: x, (self.treedef.unflatten((self.leaves | trained).values()), state))
        keywords = key_argument(key) | ({"state": state} if options.has_state else {})
        result = options.loss_fn(with_static(params, self.call.model), batch, *self.call.args, **keywords)
        names = ["losses", *["aux"] * options.has_aux, *["state"] * options.has_state]
        parts = list(result) if isinstance(result, tuple) else [result]
        if len(parts) != len(names) or not hasattr(parts[0], "shape"):
            raise TypeError(
                f"loss_fn returned {jax.tree.structure(result)}, but with has_aux={options.has_aux} and "
                f"has_state={options.has_state} it must return {', '.join(names)}, where losses is a scalar or a "
                "per-example array."
            )
        self._check_losses(parts[0], leading_size(batch))
        return Result(widen(parts[0]), parts[1] if options.has_aux else None, parts[-1] if options.has_state else None)

    def study(self, batch: PyTree, key: PyTree, state: PyTree) -> Study:
        def result(batch: PyTree, trained: Sequence[Array], streams: PyTree, args: Sequence[Argument]) -> Result:
            return self._with_args(args)._called(dict(zip(self.trained, trained, strict=True)), batch, *streams)

        return Study(result, batch, list(self.trained.values()), (key, state), self.call.args, self.call.options.axes)

    def after(self, study: Study, guards: Guards) -> "Loss":
        return dataclasses.replace(self, studied=study, guards=guards)

    def _with_args(self, args: Sequence[Argument]) -> "Loss":
        return dataclasses.replace(self, call=dataclasses.replace(self.call, args=args))

    def with_constants(self, old: Sequence[Array], new: Sequence[Array]) -> "Loss":
        """Return the same loss, but with other arrays for some of those that it gets beside the batch."""
        return dataclasses.replace(self, replaced=dict(zip(map(id, old), new, strict=True)))

    def forward(self, batch: PyTree, key: PyTree, state: PyTree) -> Result:
        """Call the loss where no gradient is taken. A table that is sharded by rows is still not gathered."""
        sharded = {path: table for path, table in self.tables.items() if table.shard is not None}
        return WithOffsets.of(lambda _, tables: self(tables, batch, key, state), None, sharded).fn(None, None)[0]

    def _check_losses(self, losses: Array, size: int | None) -> None:
        call = self.call
        if not jnp.issubdtype(losses.dtype, jnp.floating):
            raise TypeError(f"loss_fn returned losses of dtype {losses.dtype}. Return real floating losses.")
        if losses.ndim and call.options.mean_over is not None:
            raise ValueError(
                f"mean_over says that loss_fn returns a scalar mean, but it returned shape {losses.shape}. For "
                "per-example losses, leave mean_over out."
            )
        if losses.ndim and losses.shape[0] != size:
            raise ValueError(
                f"The result of loss_fn has shape {losses.shape} for {size or 'a ragged batch of'} examples, but must "
                f"be a scalar or per-example. If these are the losses of all tokens, return their mean."
            )
        if not losses.ndim and call.weights is not None and not call.options.select:
            raise ValueError(
                "weights= needs a loss for each example, but loss_fn returned a scalar. Return per-example losses, and "
                "leave mean_over out."
            )


def key_argument(key: PyTree) -> dict[str, PyTree]:
    return {} if key is None else {"key": key}
