"""How far rounding alone can move each result of a program, when its sums are taken in another order."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import Call, Scan, Trip, kind
from accumax._jaxpr.flow import NOTHING, Facts, Flow
from accumax._jaxpr.interpreter import Program, bind, run, type_of
from accumax._util.dtypes import is_inexact
from accumax._util.rounding import noise_for
from accumax._util.trees import PyTree

_PRODUCTS = ("dot_general", "conv_general_dilated")
_SUMS = (*_PRODUCTS, "reduce_sum", "add", "add_any", "sub", "scatter-add")
_BFLOAT16 = 2.0**-7
# Unless told otherwise, an accelerator rounds the factors of a float32 product: a GPU to TF32, a TPU to bfloat16.
_DEFAULT_PRODUCT = {"gpu": 2.0**-10, "tpu": _BFLOAT16}


def _spacing(eqn: JaxprEqn) -> float:
    """Return the relative spacing of the numbers that an equation rounds to, or 0 if it has no floating result."""
    dtypes = [getattr(type_of(x), "dtype", bool) for x in eqn.outvars]
    spacing = max((float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.inexact)), default=0)
    if spacing and kind(eqn) in _PRODUCTS and eqn.params["precision"] != (lax.Precision.HIGHEST,) * 2:
        return max(spacing, _DEFAULT_PRODUCT.get(jax.default_backend(), 0))
    return spacing


class Roundings:
    """The roundings of a forward and a backward pass, whose last input is the cotangent that the latter starts from."""

    def __init__(self, program: Program) -> None:
        def of_cotangent(eqn: JaxprEqn, spacings: Facts) -> Facts:
            return spacings | {_spacing(eqn)} if spacings else NOTHING

        def of_arithmetic(eqn: JaxprEqn, spacings: Facts) -> Facts:
            # A cast gives the same bits in any order. What follows a cast to 8 bits is computed in more.
            return spacings if kind(eqn) == "convert_element_type" else spacings | {min(_spacing(eqn), _BFLOAT16)}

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
            if call := Call.of(eqn):
                return call.run(lambda x: run(call.body, x, rule), operands)
            if scan := Scan.of(eqn):
                return scan.run(lambda trip: Trip(run(scan.body, trip.values, rule)), Trip(operands)).values
            if kind(eqn) not in _SUMS or not (spacing := min(_spacing(eqn), _BFLOAT16)):
                return bind(eqn, operands)
            to_scalar, pairs = not type_of(eqn.outvars[0]).ndim, zip(eqn.invars, operands, strict=True)
            is_moved = [(to_scalar or self._cotangent.of(var)) and is_inexact(x) for var, x in pairs]
            return bind(eqn, [moved(x, spacing) if flag else x for x, flag in zip(operands, is_moved, strict=True)])

        return run(self._program, args, rule)
