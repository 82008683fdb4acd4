"""Argument checks. They look at concrete values only: `inject_hyperparams` and `jit` pass tracers."""

import difflib
import inspect
import math
import os
import re
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer
from jax.typing import ArrayLike

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), jax.__file__, optax.__file__))
"""The folders of the code that stands between a line of the user's and what it causes."""


def is_users_file(name: str) -> bool:
    """Tell the user's own code from accumax, from Python and from installed packages."""
    return not name.startswith((*_LIBRARIES, *(sysconfig.get_path(folder) for folder in ("stdlib", "purelib"))))


def is_framework_file(name: str) -> bool:
    """Recognise the code of accumax, JAX and Optax, and Python's own."""
    is_installed = name.startswith(sysconfig.get_path("purelib"))
    return name.startswith(_LIBRARIES) or not (is_installed or is_users_file(name))


def warn(message: str) -> None:
    """Warn of a cost, never of a number, and point at the nearest line that is the user's."""
    files = [frame.filename for frame in reversed(traceback.extract_stack())]
    warnings.warn(message, stacklevel=next((i for i, f in enumerate(files, 1) if not f.startswith(_LIBRARIES)), 2))


def refuse_near_misses(who: str, given: Collection[str], read: Collection[str]) -> None:
    """Refuse what looks like a misspelling of a keyword that was not given.

    Optax hands every extra argument to every transformation, so an unknown one is not an error by itself.
    """
    for name in set(given) - set(read):
        for meant in difflib.get_close_matches(name, set(read) - set(given), n=1, cutoff=0.8):
            raise ValueError(
                f"{who} does not read {name}=. If you meant {meant}=, correct the name. If it is for another "
                f"transformation, pass {meant}= as well."
            )


def is_traced(value: object) -> bool:
    return isinstance(value, Tracer)


def check_scalar(name: str, value: object) -> None:
    """Refuse anything but a number or an array of shape ()."""
    if not isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass a number.")
    if np.shape(value) != ():
        raise ValueError(f"{name} has shape {np.shape(value)}. Pass a scalar.")


def known(value: ArrayLike) -> float | None:
    """Return a scalar as a Python float, or None if it is traced."""
    # `inject_hyperparams` makes every setting complex when a parameter is.
    return None if is_traced(value) else complex(np.asarray(value).item()).real


def check_number(name: str, value: ArrayLike, holds: Callable[[float], bool], remedy: str) -> None:
    """Refuse a scalar whose value is known and fails `holds`."""
    check_scalar(name, value)
    number = known(value)
    if number is not None and not holds(number):
        raise ValueError(f"{name}={value} is not allowed. {remedy}")


def check_not_negative(name: str, value: ArrayLike) -> None:
    check_number(name, value, lambda x: 0 <= x < math.inf, "Use a finite number of 0 or more.")


def check_count(name: str, value: ArrayLike) -> None:
    """Refuse a count that is zero, negative or fractional."""
    check_number(name, value, lambda x: x >= 1 and x.is_integer(), "Use a whole number of 1 or more.")
    if getattr(value, "dtype", type(value)) in (bool, jnp.bool_):
        raise TypeError(f"{name}={value} is a bool. Use a whole number of 1 or more.")


def static_count(name: str, value: ArrayLike) -> int:
    """Return a count that decides a shape as a Python int."""
    check_count(name, value)
    if is_traced(value):
        raise TypeError(f"{name} is traced, but it decides a shape. Pass a Python int, as a static argument.")
    return int(np.asarray(value).item().real)


def optional_count(name: str, value: ArrayLike | None) -> int | None:
    return None if value is None else static_count(name, value)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")


def check_function(name: str, value: object, example: str) -> None:
    if not callable(value):
        raise TypeError(f"{name}={value!r} is not callable. Pass {example}.")


def positional_names(fun: Callable[..., object]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except ValueError:  # A function that is written in C may have none.
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def checked_transform(name: str, value: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Return a transformation that accepts extra arguments."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(f"{name}={value!r} is not a gradient transformation. Pass one, such as optax.sgd(0.1).")
    return optax.with_extra_args_support(value)


def require_params(who: str, params: object) -> None:
    if params is None:
        raise ValueError(f"{who} needs params, but got params=None. Call update(grads, state, params).")


def check_state_fits(path: str, stored: Sequence[int], needed: Sequence[int]) -> None:
    """Refuse state of another shape, which might broadcast. `flax.serialization` restores it without a word."""
    if tuple(stored) != tuple(needed):
        raise ValueError(
            f"What is stored for {path} has shape {tuple(stored)}, but its gradient needs {tuple(needed)}. "
            "Make the state with init(params), or restore a checkpoint of this model."
        )


_UNITS = {"": 1} | {
    prefix + mark: base**power for power, prefix in enumerate("kmgt", 1) for mark, base in (("", 1000), ("i", 1024))
}


def parse_bytes(name: str, amount: float | str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt]i?)?b)?\s*", str(amount).lower())
    if not match or not 1 <= (count := float(match[1]) * _UNITS[match[2] or ""]) < 2**63:
        raise ValueError(
            f"{name}={amount!r} is not an amount of memory of 1 to 2**63 bytes. Pass bytes, or a string "
            'such as "40GiB".'
        )
    return int(count)


def format_bytes(count: float) -> str:
    if math.isinf(count):
        return "more than the compiler could place"
    power = min(int(math.log2(max(count, 1)) // 10), 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def optional_bytes(name: str, amount: float | str | None) -> int | None:
    return None if amount is None else parse_bytes(name, amount)
