"""Where the memory of a compiled function goes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from accumax._util.checks import is_users_file, positional_names
from accumax._util.sharding import is_on_host
from accumax._util.trees import Argument, PyTree

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([\w-]+)\(")
# These hand on arrays that others have made.
_PASSING = ("parameter", "get-tuple-element", "tuple", "bitcast", "while", "call", "conditional", "opt-barrier")


class Intermediate(NamedTuple):
    dtype: str  # As XLA writes it, such as "bf16".
    shape: tuple[int, ...]
    line: str  # Of the user's code, or "" if it is not known.
    scopes: str  # The transformations and named scopes around it.

    @property
    def nbytes(self) -> int:
        return _nbytes(self.dtype, self.shape)


def _nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * int(re.findall(r"\d+", dtype + " 8")[0]) // 8


class Memory(NamedTuple):
    """Bytes on one device."""

    peak: float
    arguments: dict[str, int]
    results: int  # Those that reuse no donated argument.
    scratch: int
    text: str = ""  # XLA's, of the compiled function.
    host: int = 0  # The bytes in host memory, which are no part of the peak.
    constants: int = 0  # Arrays that the function closes over, which have been compiled into it.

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


def intermediates(text: str) -> list[Intermediate]:
    """Return one array of each shape, the largest first. Those that are shaped like an argument are left out."""
    lines, fused = _user_lines(text), set(re.findall(r" fusion\(.*?calls=%([\w.-]+)", text))
    arguments = {shape for _, shape in _arrays("".join(re.findall(r"^ENTRY .*? ->", text, re.MULTILINE)))}
    found: list[Intermediate] = []
    for computation in text.split("\n}\n"):
        if set(re.findall(r"^%([\w.-]+) \(", computation, re.MULTILINE)) & fused:
            continue
        for line in computation.splitlines():
            if (match := _INSTRUCTION.match(line)) and match[2] not in _PASSING:
                frame, scopes = "".join(re.findall(r"stack_frame_id=(\d+)", line)), re.findall(r'op_name="(.*?)"', line)
                results = list(_arrays(match[1]))[: 1 if match[2] == "custom-call" else None]  # The rest is workspace.
                found += [Intermediate(*x, lines.get(frame, ""), "".join(scopes)) for x in results]
    # Of arrays with the same sizes in any order, the one to name is the first that the forward pass makes.
    distinct: dict[tuple[int, ...], Intermediate] = {}
    for x in sorted(found, key=lambda x: (-x.nbytes, not x.line, "transpose(" in x.scopes)):
        if x.shape not in arguments:
            distinct.setdefault(tuple(sorted(size for size in x.shape if size > 1)), x)
    return list(distinct.values())


def _arrays(types: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    return ((dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in _ARRAY.findall(types))


def _user_lines(text: str) -> dict[str, str]:
    """Return, for each stack frame, the innermost line of it or of its callers that is in no installed package."""
    files = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("\nFunctionNames")[0], re.MULTILINE))
    places = {
        id_: (files[file], line) for id_, file, line in re.findall(r"(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text)
    }
    frames = re.findall(r"(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text)
    lines: dict[str, str] = {}
    for frame, place, parent in frames:
        file, line = places[place]
        # The first frame has no caller, so what is printed for it says how the callers' numbers are shifted.
        caller = lines.get(str(int(parent) - int(frames[0][2])), "")
        lines[frame] = f"{file}:{line}" if is_users_file(file) else caller
    return lines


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
    constants = _constant_bytes(text := compiled.as_text())
    peak = analysis.argument_size_in_bytes + constants + results + analysis.temp_size_in_bytes
    names = positional_names(jitted)
    names += [f"argument {i}" for i in range(len(names), len(args))]
    arguments = {name: bytes_of(_on_device(x)) for name, x in (*zip(names, args, strict=False), *kwargs.items())}
    new_on_host = analysis.host_output_size_in_bytes - analysis.host_alias_size_in_bytes
    host = analysis.host_argument_size_in_bytes + new_on_host + analysis.host_temp_size_in_bytes
    return Memory(peak, arguments, results, analysis.temp_size_in_bytes, text, host, constants)


def _constant_bytes(text: str) -> int:
    """Before jax 0.12, an array that a function closes over is copied into its code, where XLA's count leaves it out.

    XLA prints a constant of more than a few elements as `{...}`.
    """
    types = re.findall(r"= (\S+) constant\(\{\.\.\.\}\)", text)
    return sum(_nbytes(dtype, shape) for dtype, shape in _arrays(" ".join(types)))


def as_they_will_stay(jitted: PyTree, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> PyTree:
    """Return the arguments and the keywords, with each shape on the host if the result that replaces it is there.

    `jax.eval_shape` forgets that `offload` has put an array there.
    """
    is_shape = [isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((args, kwargs))]
    if not (any(is_shape) and hasattr(jitted, "trace")) or any(map(is_on_host, jax.tree.leaves((args, kwargs)))):
        return args, kwargs
    traced = jitted.trace(*args, **kwargs)
    if not hasattr(traced, "jaxpr") or not any(map(is_on_host, traced.jaxpr.out_avals)):
        return args, kwargs

    def types(tree: PyTree) -> list[PyTree]:
        return [(getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in jax.tree.leaves(tree)]

    parts = [traced.out_tree.unflatten(traced.jaxpr.out_avals)]
    for part in parts:  # This grows to all the parts of the result, from the outermost.
        parts += [x for x in jax.tree.leaves(part, lambda x, part=part: x is not part) if x is not part]

    def placed(argument: Argument) -> Argument:
        leaves, treedef = jax.tree.flatten(argument)
        result = next((x for x in parts if types(x) == types(argument)), argument)
        return treedef.unflatten(map(_on_host_like, leaves, jax.tree.leaves(result)))

    return [placed(x) for x in args], {name: placed(x) for name, x in kwargs.items()}


def _on_host_like(x: PyTree, result: PyTree) -> PyTree:
    if not (isinstance(x, jax.ShapeDtypeStruct) and is_on_host(result)):
        return x
    if x.sharding is not None and x.sharding.num_devices > 1:
        return x.update(sharding=x.sharding.with_memory_kind("pinned_host"))
    return jax.typeof(x).update(memory_space=jax.memory.Space.Host)  # A shape can say so only through a mesh.


def _on_device(tree: PyTree) -> list[PyTree]:
    return [x for x in jax.tree.leaves(tree) if not is_on_host(x)]


def bytes_of(tree: PyTree, dtype: object = None) -> int:
    """Return one device's share of the arrays of a tree, or of those that have `dtype`."""

    def share(x: PyTree) -> int:
        sharding = getattr(x, "sharding", None)
        return math.prod(x.shape if sharding is None else sharding.shard_shape(x.shape)) * x.dtype.itemsize

    arrays = [x for x in jax.tree.leaves(tree) if hasattr(x, "shape") and hasattr(x, "dtype")]
    return sum(share(x) for x in arrays if dtype is None or x.dtype == dtype)
