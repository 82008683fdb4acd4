"""What `check_exact` compares with: `jax.grad` of the user's loss on the whole batch, with nothing rewritten."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accumax._base.average import average, weighted
from accumax._base.axes import Axes
from accumax._base.dtypes import widen
from accumax._base.sharding import trainable
from accumax._base.trees import Path, PyTree, flatten_named
from accumax._gradients.call import Call
from accumax._gradients.chunked import as_plain_call
from accumax._gradients.devices import pass_keys
from accumax._gradients.examples import Examples, spread_weights
from accumax._gradients.loss import Inputs, Loss
from accumax._jaxprs.roundings import Roundings
from accumax._jaxprs.tracing import trace
from accumax._selection.selectors import Selection


class Compared(NamedTuple):
    """What the two runs must agree on."""

    grads: list[PyTree]  # One for each of `Loss.trained`.
    loss: PyTree
    aux: PyTree


class WholeBatch:
    """The results of a call, with its weights and its selection only as masks on the losses."""

    def __init__(self, call: Call, selection: Selection | None) -> None:
        loss = Loss(call, *flatten_named(jax.tree.map(jnp.asarray, trainable(call.model))), tables={})
        examples = Examples.of(call.batch, call.weights, coupled=True)
        if selection is not None:  # It is not made anew, since rounding might change it between two close losses.
            examples = examples.choose(selection.indices, selection.valid)
        self.paths: list[Path] = list(loss.trained)

        def mean_loss(trained: list[Array]) -> tuple[Array, PyTree]:
            # A batch that is not cut gets this key too, so that its dropout is no difference.
            key = examples.microbatches(None).first.own(pass_keys(call.key, ())[1])
            losses, aux, _ = loss(dict(zip(self.paths, trained, strict=True)), Inputs(examples.batch, key, call.state))
            weights = spread_weights(examples.weights, losses)
            return average(weighted(losses, weights).sum(), weights.sum()), aux

        def results(cotangent: Array) -> Compared:
            value, pullback, aux = jax.vjp(mean_loss, list(loss.trained.values()), has_aux=True)
            return Compared([widen(x) for x in pullback(cotangent.astype(value.dtype))[0]], value, aux)

        with as_plain_call(True):
            self._traced = trace(on_one_device(results, call.options.axes), 1.0)
        self._args = [*self._traced.program.constants.values(), jnp.ones(())]
        self._roundings = Roundings(self._traced.program.opened())
        self.results: Compared = jax.jit(lambda fn: fn(1.0))(self._traced.closure_converted())
        self.tolerances: Compared = self._traced.as_results(self._roundings.relative())

    @functools.cached_property
    def jittered(self) -> list[Compared]:
        """The results of a few runs with other roundings."""
        run = jax.jit(self._roundings.jittered)
        return [self._traced.as_results(run(self._args, seed)) for seed in range(3)]


def on_one_device(fn: Callable[..., PyTree], axes: Axes) -> Callable[..., PyTree]:
    """Bind each axis with a size of 1, so that collectives along it do nothing."""
    if not axes:
        return fn

    def mapped(*args: PyTree) -> PyTree:
        inner = functools.partial(on_one_device(fn, axes[1:]), *args)
        return jax.tree.map(lambda x: x[0], jax.vmap(inner, axis_name=axes[0], axis_size=1)())

    return mapped
