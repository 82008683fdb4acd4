"""`check_exact`: proof that a gradient function gives what the whole batch gives."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._grad.batch_grad import GradientFunction
from accumax._grad.call import GradCall, GradFn, GradInfo
from accumax._grad.chunked import as_plain_call
from accumax._grad.destination import Destination
from accumax._grad.examples import Examples, spread_weights
from accumax._grad.gradient import gradient
from accumax._grad.loss import Loss
from accumax._jaxpr.calls import bind_through, name_of
from accumax._jaxpr.flow import NOTHING, Facts, Flow
from accumax._jaxpr.interpreter import Program, bind, run, trace, type_of
from accumax._jaxpr.primitives import traits_of
from accumax._mining.selectors import Selection
from accumax._sparse.row_sparse import RowSparse, is_sparse
from accumax._split.slicing import Microbatch
from accumax._util.dtypes import is_inexact, widen
from accumax._util.leading_axis import leading_size
from accumax._util.rounding import noise_for
from accumax._util.sharding import Axes, device_count, trainable
from accumax._util.sums import average, weighted
from accumax._util.trees import Argument, Path, PyTree, describe, flatten_named, is_absent


def check_exact(grad_fn: GradFn, params: PyTree, batch: PyTree, *args: Argument, **grad_fn_keywords: Argument) -> None:
    """Raise unless `grad_fn` gives the gradient, the loss and the metrics of the whole batch.

    The batch runs once as `grad_fn` is configured, through the backward pass that `make_step` uses. If it is no larger
    than `microbatch_size`, it is cut in two. It then runs through plain `jax.grad` of the loss: in one call, with
    `chunked` as a plain call too. Leave dropout on, except beside `exact=False` or `axis_name`, where each call of the
    loss has masks of its own.

    Each parameter is compared by itself, since Adam rescales each. It may differ by 1e-4 of its norm, by a few
    roundings of the narrowest dtype that its own cotangent passes through, or, where terms cancel, by the rounding of
    those terms. With `weights=` or `select=`, the metrics are compared in a second run without them. With `axis_name`
    and no mesh, as for a step under `pmap`, the batch is that of a single device.

    Args:
        grad_fn: What `batch_grad` or `accumax.flax.module_grad` returned.
        params: The parameters, or the module. They do not change.
        batch: A batch that is small enough to differentiate whole. Give its examples unequal padding.
        *args: Further arguments for `grad_fn`.
        **grad_fn_keywords: Keywords for `grad_fn`.

    Raises:
        ValueError: With the parameter that differs most, the size of the difference, and its likely causes.

    Examples:
        >>> check_exact(accumax.batch_grad(lambda w, x: w * x, microbatch_size=2), 1.0, jnp.arange(4.0))
        >>> coupled = accumax.batch_grad(lambda w, x: w * x * x.sum(), microbatch_size=2, exact=False)
        >>> check_exact(coupled, 1.0, jnp.arange(4.0))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: grad_fn differs from the whole batch: the gradient by 27.8% of its norm, ...
    """
    if not isinstance(grad_fn, GradientFunction):
        raise TypeError(
            f"grad_fn={grad_fn!r} cannot be run on a whole batch. Pass what batch_grad or module_grad returned, with "
            "no jax.jit or other wrapper around it."
        )
    grad_fn.with_call(_check, params, batch, args, grad_fn_keywords)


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
        self._roundings = _Roundings(self._traced.program.opened())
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
        error, norm = _distance(x, true), _distance(np.zeros(np.shape(true)), true)
        tolerance = part(whole.tolerances)[i]
        if error <= tolerance * norm:
            continue
        floor = 2 * max(_distance(part(run)[i], true) for run in whole.jittered) if is_inexact(true) else 0
        if not error <= floor:
            scale = norm or error
            yield _Difference(name, error / scale, max(tolerance, floor / scale))


def _distance(x: PyTree, true: PyTree) -> float:
    x, true = np.asarray(x).astype(complex), np.asarray(true).astype(complex)
    # The metrics of padding may be infinite or NaN. Such an entry says nothing of the size of the others.
    return float(np.linalg.norm((x - np.where(np.isfinite(true), true, 0))[np.isfinite(true)]))


def _refuse(wrong: list[_Difference], causes: Iterator[str]) -> None:
    listed = ", ".join(f"{x.name} by {_percent(x.share)} of its norm" for x in wrong)
    raise ValueError(
        f"grad_fn differs from the whole batch: {listed}, where rounding explains {_percent(wrong[0].tolerance)}. "
        "Likely causes:" + "".join(f"\n- {cause}" for cause in causes)
    )


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, precision=3, fractional=False, trim="-") + "%"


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
    yield "A generator such as rbg gives each microbatch other random numbers. Use the default one here."


def _on_one_device(fn: Callable[..., PyTree], axes: Axes) -> Callable[..., PyTree]:
    """Bind each axis with a size of 1, so that collectives along it do nothing."""
    if not axes:
        return fn

    def mapped(*args: PyTree) -> PyTree:
        inner = functools.partial(_on_one_device(fn, axes[1:]), *args)
        return jax.tree.map(lambda x: x[0], jax.vmap(inner, axis_name=axes[0], axis_size=1)())

    return mapped


_SUMS = ("dot_general", "conv_general_dilated", "reduce_sum", "add", "add_any", "sub", "scatter-add")
_BFLOAT16 = 2.0**-7
# Unless told otherwise, an accelerator rounds the factors of a float32 product: a GPU to TF32, a TPU to bfloat16.
_DEFAULT_PRODUCT = {"gpu": 2.0**-10, "tpu": _BFLOAT16}


def _spacing(eqn: JaxprEqn) -> float:
    """Return the relative spacing of the numbers that an equation rounds to, or 0 if it has no floating result."""
    dtypes = [getattr(type_of(x), "dtype", bool) for x in eqn.outvars]
    spacing = max((float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.inexact)), default=0)
    if spacing and traits_of(eqn).role == "product" and eqn.params.get("precision") != (lax.Precision.HIGHEST,) * 2:
        return max(spacing, _DEFAULT_PRODUCT.get(jax.default_backend(), 0))
    return spacing


class _Roundings:
    """How far rounding alone can move each result of a program, when its sums are taken in another order.

    The program is a forward and a backward pass, whose last input is the cotangent that the latter starts from.
    """

    def __init__(self, program: Program) -> None:
        def of_cotangent(eqn: JaxprEqn, spacings: Facts) -> Facts:
            return spacings | {_spacing(eqn)} if spacings else NOTHING

        def of_arithmetic(eqn: JaxprEqn, spacings: Facts) -> Facts:
            # A cast gives the same bits in any order. What follows a cast to 8 bits is computed in more.
            return spacings if name_of(eqn) == "convert_element_type" else spacings | {min(_spacing(eqn), _BFLOAT16)}

        others = [NOTHING] * (len(program.inputs) - 1)
        self._program, self._cotangent = program, Flow(program, [*others, frozenset([0.0])], of_cotangent)
        self._arithmetic = Flow(program, [*others, NOTHING], of_arithmetic)

    def relative(self) -> list[float]:
        """Return, for each output, the share of its norm that rounding explains.

        For a gradient, that is a few roundings of the narrowest dtype that its own cotangent passes through. The
        activations that it reads count for one: another order of a sum flips only a few of their last bits.
        """

        def share(cotangent: PyTree, arithmetic: PyTree) -> float:
            widest = max(arithmetic, default=0)
            return max(3 * max(cotangent), widest) if cotangent else 3 * widest

        return [
            min(max(share(*x), 1e-4), 0.2) for x in zip(self._cotangent.outputs, self._arithmetic.outputs, strict=True)
        ]

    def jittered(self, args: Sequence[Array], seed: Array) -> list[Array]:
        """Run the program with the terms of its sums moved at random, by about a rounding each.

        Where terms cancel, as in a loss or a gradient that is truly 0, the error follows the size of the terms and not
        that of the result, and this shows it. Only the backward pass and sums to a scalar are moved, since other noise
        in the forward pass could flip a comparison.
        """
        numbers = itertools.count()

        def moved(x: Array, spacing: float) -> Array:
            x = jnp.asarray(x)
            size = jnp.where(x == 0, 0, jnp.maximum(jnp.abs(x), jnp.finfo(x.dtype).tiny)).astype(jnp.float32)
            noise = 2 * noise_for(x, seed, (str(next(numbers)),)) - 1
            return x + (max(spacing, 1e-5) * noise * size).astype(x.dtype)

        def rule(eqn: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
            if name_of(eqn) not in _SUMS or not (spacing := min(_spacing(eqn), _BFLOAT16)):
                return bind_through(rule, eqn, operands)
            to_scalar, pairs = not type_of(eqn.outvars[0]).ndim, zip(eqn.invars, operands, strict=True)
            is_moved = [(to_scalar or self._cotangent.of(var)) and is_inexact(x) for var, x in pairs]
            return bind(eqn, [moved(x, spacing) if flag else x for x, flag in zip(operands, is_moved, strict=True)])

        return run(self._program, args, rule)
