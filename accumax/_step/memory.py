"""Where the memory of a compiled function goes."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from accumax._base.trees import Argument, PyTree
from accumax._step.intermediates import Intermediate, intermediates


class Memory(NamedTuple):
    """Bytes on one device."""

    peak: float
    arguments: dict[str, int]
    results: int  # Those that reuse no donated argument.
    scratch: int
    text: str = ""  # XLA's, of the compiled function.

    @property
    def largest(self) -> list[Intermediate]:
        return intermediates(self.text)

    def uses(self, scope: str) -> bool:
        """Return whether any of the function is inside a `jax.named_scope` whose name starts like this."""
        return re.search(rf'op_name="[^"]*{re.escape(scope)}', self.text) is not None

    @property
    def recomputes(self) -> bool:
        """Whether there is a checkpoint, other than the one around each chunk of an output layer."""
        found = re.findall(r'op_name="([^"]*rematted_computation[^"]*)"', self.text)
        return any("accumax.chunked" not in scopes for scopes in found)


def format_bytes(count: float) -> str:
    if math.isinf(count):
        return "more than the compiler could place"
    power = min(int(math.log2(max(count, 1)) // 10), 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def measure(jitted: Callable[..., object], args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Memory:
    lower = getattr(jitted, "lower", None)
    if lower is None:
        raise TypeError(f"build returned {jitted!r}, which is not jitted. Return jax.jit(step, donate_argnums=(0, 1)).")
    try:
        compiled = lower(*args, **kwargs).compile()
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that cannot fit, and a GPU's autotuner runs parts of it.
        if not re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE):
            raise
        return Memory(math.inf, {}, 0, 0)
    compiled = getattr(compiled, "compiled", compiled)  # Equinox and NNX wrap what JAX compiled.
    analysis = compiled.memory_analysis()
    results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    peak = analysis.argument_size_in_bytes + results + analysis.temp_size_in_bytes
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [name for name, x in inspect.signature(jitted).parameters.items() if x.kind in kinds]
    names += [f"argument {i}" for i in range(len(names), len(args))]
    arguments = {name: bytes_of(x) for name, x in (*zip(names, args, strict=False), *kwargs.items())}
    return Memory(peak, arguments, results, analysis.temp_size_in_bytes, compiled.as_text())


def bytes_of(tree: PyTree, dtype: object = None) -> int:
    """Return one device's share of the arrays of a tree, or of those that have `dtype`."""

    def share(x: PyTree) -> int:
        sharding = getattr(x, "sharding", None)
        return math.prod(x.shape if sharding is None else sharding.shard_shape(x.shape)) * x.dtype.itemsize

    arrays = [x for x in jax.tree.leaves(tree) if hasattr(x, "shape") and hasattr(x, "dtype")]
    return sum(share(x) for x in arrays if dtype is None or x.dtype == dtype)
