"""Batches whose leaves have no leading size in common, as a graph's nodes and edges have none. They are never cut."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp

from accumax._grad.call import GradCall
from accumax._util.trees import Argument, PyTree

Tree = TypeVar("Tree")


def as_one_example(call: GradCall) -> GradCall:
    """Return a call whose batch is the ragged one as a single example, which weighs what `mean_over` counts in it."""
    options, count = call.options, call.options.mean_over
    assert callable(count)

    def loss_fn(params: PyTree, batch: PyTree, *args: Argument, **keywords: Argument) -> PyTree:
        result = options.loss_fn(params, without_example_axis(batch), *args, **keywords)
        if not (options.has_aux and isinstance(result, tuple) and len(result) > 1):
            return result
        return result[0], jax.tree.map(lambda x: x[None] if jnp.ndim(x) else x, result[1]), *result[2:]

    whole = dataclasses.replace(options, loss_fn=loss_fn, mean_over=lambda batch: count(without_example_axis(batch)))
    return dataclasses.replace(call, options=whole, batch=jax.tree.map(lambda x: jnp.asarray(x)[None], call.batch))


def without_example_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x[0] if jnp.ndim(x) else x, tree)
