"""`check_exact` for a function from `accumax.jit` or `microbatch`: all its results, against those of the plain one."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from accumax._fit.fitting import with_setting
from accumax._fit.jit import Jitted, Method
from accumax._fit.settings import Setting
from accumax._jaxpr.calls import name_of
from accumax._jaxpr.interpreter import Atom, Program
from accumax._split.microbatch import SplitFunction
from accumax._tools.roundings import distance, jittered, percent
from accumax._util.dtypes import is_inexact, is_typed_key
from accumax._util.trees import Argument, PyTree

_ROUNDINGS = 4  # A result may always differ by so many of its own.


def is_split_function(fn: object) -> bool:
    return isinstance(fn, Jitted | Method) or SplitFunction.of(fn) is not None


def check_step(fn: Callable[..., PyTree], args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> None:
    if isinstance(fn, Method):
        fn, args = fn.__func__, (fn.__self__, *args)
    if split := SplitFunction.of(fn):
        # Where `microbatch` leaves a Python number as it is, the function may rely on that.
        others = {i: x for i, x in {**dict(enumerate(args)), **kwargs}.items() if isinstance(x, int | float)}
        static = {
            "static_argnums": [i for i in others if isinstance(i, int)],
            "static_argnames": [i for i in others if isinstance(i, str)],
        }
        plain, halved = (Jitted(x, None, static) for x in (split.unsplit, split.in_two_at_least))
        with halved.prepared(args, kwargs) as (call, has_objects):
            found = halved.plain(has_objects)(*call.args, **call.kwargs)
    else:
        assert isinstance(fn, Jitted)
        plain = fn.without_donation()
        with plain.prepared(args, kwargs) as (call, has_objects):
            fitting = plain.fitting(call, has_objects)
            setting, batch = fitting.setting, fitting.options.batch
            if batch and not setting.size:
                setting = Setting(batch, batch.sizes[-1], setting.max_array_bytes, remat=True)
            found = with_setting(plain.plain(has_objects), setting, fitting.jit_options)(*call.args, **call.kwargs)
    with plain.prepared(args, kwargs) as (call, has_objects):
        whole = plain.plain(has_objects)
        expected, program = whole(*call.args, **call.kwargs), Program.of(whole.trace(*call.args, **call.kwargs).jaxpr)
        _compare(
            found, expected, functools.partial(jax.jit(functools.partial(jittered, program, _is_moved)), call.leaves)
        )


def _is_moved(eqn: JaxprEqn, _: Atom) -> bool:
    """Noise in the addition of an update to its parameter would hide a wrong update."""
    return name_of(eqn) not in ("add", "sub")


def _compare(found: PyTree, expected: PyTree, with_other_roundings: Callable[[int], Sequence[PyTree]]) -> None:
    runs = functools.cache(lambda: [with_other_roundings(seed) for seed in range(3)])
    wrong: list[tuple[float, str]] = []
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves_with_path(expected), strict=True)
    for i, (x, (path, true)) in enumerate(pairs):
        x, true = _as_numbers(x), _as_numbers(true)
        error, norm = distance(x, true), distance(np.zeros(true.shape), true)
        if error <= (_ROUNDINGS * float(jnp.finfo(true.dtype).eps) * norm if is_inexact(true) else 0):
            continue
        floor = 2 * max(distance(_as_numbers(run[i]), true) for run in runs())
        if not error <= floor:
            shares = [percent(x / (norm or error)) for x in (error, floor)]
            text = f"result{jax.tree_util.keystr(path)} by {shares[0]} of its norm, where rounding explains {shares[1]}"
            wrong.append((error / floor if floor and math.isfinite(error) else math.inf, text))
    if wrong:
        raise ValueError(
            f"The split function differs from the plain one in {len(wrong)} of its results; most in {max(wrong)[1]}. "
            "A callback whose answers change would cause that. Anything else is a fault of accumax."
        )


def _as_numbers(x: PyTree) -> PyTree:
    return jax.random.key_data(x) if is_typed_key(x) else x
