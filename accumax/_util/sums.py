"""Adding a term, dense or of rows, to a running sum."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from accumax._util.averages import weighted
from accumax._util.dtypes import is_inexact, is_narrow, wide, widen
from accumax._util.grouping import group_by_sorting
from accumax._util.leading_axis import put_rows, take_rows
from accumax._util.rounding import add_stochastically, noise_for
from accumax._util.sharding import match_type, typed_spec, with_spec, zeros_of
from accumax._util.trees import Path
from accumax._util.xla import zero_if


class Rows(NamedTuple):
    """A term that is zero except in some rows. An id may repeat, and one that is out of range adds nothing."""

    ids: Array
    values: Array


Term: TypeAlias = Array | Rows


class Sum(NamedTuple):
    """A running sum, and how its terms are added."""

    total: Array
    factor: ArrayLike | None = None  # Multiplies each term. Where it is 0, even NaN adds nothing.
    seed: ArrayLike = 0  # For rounding a total of half precision. It must differ from term to term.
    drops_nan: ArrayLike | None = None  # Where it is true, an element that is not finite adds nothing.

    def plus(self, term: Term, path: Path = ()) -> Array:
        """Return the total with one more term, in the type that it had.

        Rounded to nearest, a half-precision sum would stop growing once its terms were below its spacing. So it is
        rounded stochastically, by a hash of the seed and of the unrounded sum. Without the latter, every batch would
        round an element the same way, and leave it a lasting bias.
        """
        total = self.total
        if isinstance(term, Rows):
            if not is_narrow(total):
                return put_rows(total, term.ids, self.scaled(term.values), add=True)
            # Each row must be rounded once, so the values of equal ids are added up first.
            ids, places = group_by_sorting(jnp.clip(term.ids, -1, len(total)), len(total))
            values = put_rows(jnp.zeros_like(widen(term.values)), places, term.values, add=True)
            return put_rows(total, ids, self._replace(total=take_rows(total, ids)).plus(values, path))
        # The sum may be sharded more finely than its terms, as in ZeRO-1.
        term = self.scaled(with_spec(jnp.asarray(term), typed_spec(total), total))
        if not is_narrow(total):
            return match_type(total.astype(term.dtype) + term, total)
        with jax.named_scope("accumax.narrow_sum"):
            old, term = widen(total), term.astype(jnp.float32)
            noise = noise_for(old + term, self.seed, path, of_value=True)
            return match_type(add_stochastically(old, term, total.dtype, noise), total)

    def scaled(self, x: Array) -> Array:
        x = x.astype(wide(self.total.dtype, x.dtype)) if is_inexact(self.total) else x
        x = x if self.drops_nan is None else zero_if(self.drops_nan & ~jnp.isfinite(x), x)
        return x if self.factor is None else weighted(x, self.factor)


def zeros_for_sum(term: jax.ShapeDtypeStruct) -> Array:
    """Return where a sum of such terms starts. Floating ones are added in float32 or wider."""
    return widen(zeros_of(term)) if is_inexact(term) else zeros_of(term)
