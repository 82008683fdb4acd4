"""`check_exact`: proof that a step, or a gradient function, gives what the whole batch gives."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from accumax._grad.batch_grad import GradientFunction
from accumax._grad.call import GradCall, GradInfo
from accumax._grad.chunked import as_plain_call
from accumax._grad.destination import Destination
from accumax._grad.examples import Examples, spread_weights
from accumax._grad.gradient import gradient
from accumax._grad.loss import Loss
from accumax._jaxpr.interpreter import trace
from accumax._mining.selectors import Selection
from accumax._sparse.row_sparse import RowSparse, is_sparse
from accumax._split.slicing import Microbatch
from accumax._tools.check_step import check_step, is_split_function
from accumax._tools.roundings import Roundings, distance, percent
from accumax._util.dtypes import is_inexact, widen
from accumax._util.leading_axis import leading_size
from accumax._util.sharding import Axes, device_count, trainable
from accumax._util.sums import average, weighted
from accumax._util.trees import Argument, Path, PyTree, describe, flatten_named, is_absent


def check_exact(grad_fn: Callable[..., PyTree], *args: Argument, **keywords: Argument) -> None:
    """Raise unless a function gives what the whole batch gives in plain JAX. No argument is consumed or changed.

    A function from `accumax.jit` or `microbatch` runs split and plain, and all its results are compared. If it would
    not split a batch as small as this one, the batch is cut in two.

    For a function from `batch_grad`, the gradient, the loss and the metrics are compared. The batch runs once as
    `grad_fn` is configured, cut in two if it is no larger than `microbatch_size`. It then runs through plain `jax.grad`
    of the loss, in which `chunked` is a plain call too. Leave dropout on, except beside `exact=False` or `axis_name`,
    where each call of the loss has masks of its own.

    Each parameter is compared by itself, since Adam rescales each. It may differ by 1e-4 of its norm, by a few
    roundings of the narrowest dtype that its own cotangent passes through, or, where terms cancel, by the rounding of
    those terms. With `weights=` or `select=`, the metrics are compared in a second run without them. With `axis_name`
    and no mesh, as for a step under `pmap`, the batch is that of a single device.

    Args:
        grad_fn: What `accumax.jit`, `microbatch`, `batch_grad` or `accumax.flax.module_grad` returned.
        *args: Its arguments, with a batch that is small enough to run whole. Give the examples unequal padding.
        **keywords: Its keywords.

    Raises:
        ValueError: With what differs most, the size of the difference, and its likely causes.

    Examples:
        >>> check_exact(accumax.batch_grad(lambda w, x: w * x, microbatch_size=2), 1.0, jnp.arange(4.0))
        >>> coupled = accumax.batch_grad(lambda w, x: w * x * x.sum(), microbatch_size=2, exact=False)
        >>> check_exact(coupled, 1.0, jnp.arange(4.0))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: grad_fn differs from the whole batch: the gradient by 27.8% of its norm, ...
    """
    if isinstance(grad_fn, GradientFunction):
        _check_gradient(grad_fn, *args, **keywords)
    elif is_split_function(grad_fn):
        check_step(grad_fn, args, keywords)
    else:
        raise TypeError(
            f"grad_fn={grad_fn!r} cannot be run on a whole batch. Pass what accumax.jit, microbatch, batch_grad or "
            "module_grad returned, with no jax.jit or other wrapper around it."
        )


def _check_gradient(
    grad_fn: GradientFunction, params: PyTree, batch: PyTree, *args: Argument, **keywords: Argument
) -> None:
    grad_fn.with_call(_check, params, batch, args, keywords)


def _check(call: GradCall) -> None:
    call = call if leading_size(call.batch) is None else _with_several_microbatches(call)
    grads, info = _as_configured(call)
    whole = _WholeBatch(call, info.selection)
    if not all(np.isfinite(x).all() for x in (*whole.results.grads, whole.results.loss)):
        raise ValueError(
            "The whole batch has a NaN or infinite loss or gradient, so there is nothing to compare with. Use "
            "parameters and padding whose losses are finite, and weights of 0 or more."
        )
    leaves = flatten_named(grads, RowSparse)[0]
    dense = [x.to_dense() if is_sparse(x := leaves[path]) else x for path in whole.paths]
    names = [f"the gradient of {describe(path)}" if path else "the gradient" for path in whole.paths]
    # A half-precision sum is rounded once for each microbatch, and the errors add up as a random walk's steps do.
    dtype, terms = call.options.accumulator_dtype or float, call.size / (call.options.microbatch_size or call.size)
    least = float(jnp.finfo(dtype).eps) * (2 + terms**0.5)
    whole.tolerances = whole.tolerances._replace(grads=[max(x, least) for x in whole.tolerances.grads])
    wrong = sorted(_differences(names, dense, whole, lambda x: x.grads), key=lambda x: -x.share / x.tolerance)
    wrong = [*wrong[:1], *_differences(["the loss"], [info.loss], whole, lambda x: [x.loss])]
    if wrong:
        _refuse(wrong, _causes(call))

    # A metric of the chosen or weighted examples is not one of the whole batch, which the loss computes it over.
    if call.options.has_aux and (call.options.select is not None or call.weights is not None):
        options = dataclasses.replace(call.options, select=None, scoring_size=None)
        call = dataclasses.replace(call, options=options, weights=None, scores=None)
        info, whole = _as_configured(call)[1], _WholeBatch(call, None)
    names = [describe(path, "aux") for path, x in flatten_named(info.aux)[0].items() if not is_absent(x)]
    if wrong := list(_differences(names, jax.tree.leaves(info.aux), whole, lambda x: jax.tree.leaves(x.aux))):
        cause = 'A metric is not a mean of what the loss is a mean of. For a count, say aux_reduction={name: "sum"}.'
        _refuse(wrong, iter([cause]))


def _with_several_microbatches(call: GradCall) -> GradCall:
    options, mesh = call.options, jax.sharding.get_abstract_mesh()
    if call.size < 2:
        raise ValueError(f"batch has {call.size} examples, which would prove nothing. Pass two or more.")
    own = call.size // device_count(mesh, set(options.axes) & set(mesh.axis_names))
    if options.microbatch_size is None or options.microbatch_size < own:
        return call
    return dataclasses.replace(call, options=dataclasses.replace(options, microbatch_size=-(-own // 2)))


def _as_configured(call: GradCall) -> tuple[PyTree, GradInfo]:
    axes = () if call.shares_out_batch else call.options.axes
    destination = Destination(call.options.accumulator_dtype, always_sums=True)
    traced = trace(_on_one_device(lambda: gradient(call, destination), axes))
    return jax.jit(lambda fn: fn())(traced.closure_converted())


class _Compared(NamedTuple):
    """What the two runs must agree on."""

    grads: list[PyTree]  # One for each of `Loss.trained`.
    loss: PyTree
    aux: PyTree


class _WholeBatch:
    """The results of a call, with its weights only as masks on the losses."""

    def __init__(self, call: GradCall, selection: Selection | None) -> None:
        loss = Loss(call, *flatten_named(jax.tree.map(jnp.asarray, trainable(call.model))), tables={})
        examples = Examples.of(call.batch, call.weights)
        if selection is not None:  # It is not made anew, since rounding might change it between two close losses.
            is_masked = not call.options.reads_loss
            examples = (examples.masked if is_masked else examples.chosen)(selection.indices, selection.valid)
        self.paths: list[Path] = list(loss.trained)

        def mean_loss(trained: list[Array]) -> tuple[Array, PyTree]:
            key = call.options.calling.key_of(Microbatch(0, 0, examples.size, 1), call.options.keys(call.key)[1])
            losses, aux, _ = loss(dict(zip(self.paths, trained, strict=True)), examples.batch, key, call.state)
            weights = spread_weights(examples.weights, losses)
            return average(weighted(losses, weights).sum(), weights.sum()), aux

        def results(cotangent: Array) -> _Compared:
            value, pullback, aux = jax.vjp(mean_loss, list(loss.trained.values()), has_aux=True)
            return _Compared([widen(x) for x in pullback(cotangent.astype(value.dtype))[0]], value, aux)

        with as_plain_call(True):
            self._traced = trace(_on_one_device(results, call.options.axes), 1.0)
        self._args = [*self._traced.program.constants.values(), jnp.ones(())]
        self._roundings = Roundings(self._traced.program.opened())
        self.results: _Compared = jax.jit(lambda fn: fn(1.0))(self._traced.closure_converted())
        self.tolerances: _Compared = self._traced.as_results(self._roundings.relative())

    @functools.cached_property
    def jittered(self) -> list[_Compared]:
        """The results of a few runs with other roundings."""
        run = jax.jit(self._roundings.jittered)
        return [self._traced.as_results(run(self._args, seed)) for seed in range(3)]


class _Difference(NamedTuple):
    name: str
    share: float  # Of the norm of the whole batch's value.
    tolerance: float


def _differences(
    names: list[str], found: list[PyTree], whole: _WholeBatch, part: Callable[[_Compared], list[PyTree]]
) -> Iterator[_Difference]:
    """Yield what rounding does not explain. `part` picks the values that `found` stands for."""
    for i, (name, x, true) in enumerate(zip(names, found, part(whole.results), strict=True)):
        error, norm = distance(x, true), distance(np.zeros(np.shape(true)), true)
        tolerance = part(whole.tolerances)[i]
        if error <= tolerance * norm:
            continue
        floor = 2 * max(distance(part(run)[i], true) for run in whole.jittered) if is_inexact(true) else 0
        if not error <= floor:
            scale = norm or error
            yield _Difference(name, error / scale, max(tolerance, floor / scale))


def _refuse(wrong: list[_Difference], causes: Iterator[str]) -> None:
    listed = ", ".join(f"{x.name} by {percent(x.share)} of its norm" for x in wrong)
    raise ValueError(
        f"grad_fn differs from the whole batch: {listed}, where rounding explains {percent(wrong[0].tolerance)}. "
        "Likely causes:" + "".join(f"\n- {cause}" for cause in causes)
    )


def _causes(call: GradCall) -> Iterator[str]:
    options = call.options
    if not options.calling.is_exact:
        yield (
            "With exact=False each microbatch is a batch of its own. That differs where the examples meet, as in "
            "BatchNorm, where mean_over does not count what the loss divides by, and in the masks of dropout."
        )
    if options.axes:
        yield "With axis_name each device has its own batch statistics and dropout masks. Turn those off here."
    yield "A function inside chunked(exact=False) sees only a chunk of the examples, and draws masks of its own."


def _on_one_device(fn: Callable[..., PyTree], axes: Axes) -> Callable[..., PyTree]:
    """Bind each axis with a size of 1, so that collectives along it do nothing."""
    if not axes:
        return fn

    def mapped(*args: PyTree) -> PyTree:
        inner = functools.partial(_on_one_device(fn, axes[1:]), *args)
        return jax.tree.map(lambda x: x[0], jax.vmap(inner, axis_name=axes[0], axis_size=1)())

    return mapped
