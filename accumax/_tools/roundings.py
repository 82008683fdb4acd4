"""How far rounding alone can move the results of a program."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import bind_through, name_of
from accumax._jaxpr.flow import NOTHING, Facts, Flow
from accumax._jaxpr.interpreter import Atom, Program, bind, run, type_of
from accumax._jaxpr.primitives import traits_of
from accumax._util.dtypes import is_inexact
from accumax._util.rounding import noise_for
from accumax._util.trees import PyTree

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


class Roundings:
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
        """Move only the backward pass and sums to a scalar, since other noise could flip a comparison."""

        def is_moved(eqn: JaxprEqn, operand: Atom) -> bool:
            return not type_of(eqn.outvars[0]).ndim or bool(self._cotangent.of(operand))

        return jittered(self._program, is_moved, args, seed)


def jittered(
    program: Program, is_moved: Callable[[JaxprEqn, Atom], bool], args: Sequence[Array], seed: Array
) -> list[Array]:
    """Run a program with some operands of its sums moved at random, by about a rounding each.

    Where terms cancel, as in a loss or a gradient that is truly 0, the error follows the size of the terms and not that
    of the result, and this shows it.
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
        pairs = zip(eqn.invars, operands, strict=True)
        return bind(eqn, [moved(x, spacing) if is_inexact(x) and is_moved(eqn, var) else x for var, x in pairs])

    return run(program, args, rule)


def distance(x: PyTree, true: PyTree) -> float:
    x, true = np.asarray(x).astype(complex), np.asarray(true).astype(complex)
    # The metrics of padding may be infinite or NaN. Such an entry says nothing of the size of the others.
    return float(np.linalg.norm((x - np.where(np.isfinite(true), true, 0))[np.isfinite(true)]))


def percent(share: float) -> str:
    return np.format_float_positional(100 * share, precision=3, fractional=False, trim="-") + "%"
