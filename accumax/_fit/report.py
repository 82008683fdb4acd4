"""Telling the user what was chosen, where the memory goes, and which remedies are left."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._fit.memory import Intermediate, Memory, bytes_of
from accumax._optim.half_precision import MasterWeightsState
from accumax._optim.quantized import Quantized, can_quantize, quantized_zeros
from accumax._split.budget import Choice
from accumax._split.graph import Value, at_line
from accumax._util.checks import format_bytes
from accumax._util.protocol import states_that
from accumax._util.sharding import is_on_host
from accumax._util.trees import Argument, PyTree, find_nodes, nodes_of
from accumax._window.state import AccumulateState


@dataclasses.dataclass(frozen=True)
class Fit:
    """What `accumax.jit` chose, or `fit_size` found. `print` it to see where the memory goes."""

    size: int | None
    """The size of a microbatch; None if `accumax.jit` runs the batch whole."""
    peak_bytes: int
    """The peak of the compiled function, on one device."""
    budget: int
    """The bytes that it had to stay within."""
    tried: dict[int | str, float]
    """The peak for each size, or setting, that was compiled; infinite where the compiler itself ran out of memory."""
    _report: str = dataclasses.field(default="", repr=False, compare=False)
    max_array_bytes: int | None = None
    """The limit on tiles that `accumax.jit` chose."""
    remat: bool = False
    """Whether `accumax.jit` recomputes activations."""
    multiplications: float = 1.0
    """Those of the program that `accumax.jit` chose, over those of the plain one."""
    host_bytes: int = 0
    """What the function keeps in host memory beside that, for each device."""
    _headline: str = dataclasses.field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        peak, budget = format_bytes(self.peak_bytes), format_bytes(self.budget)
        headline = self._headline or f"Size {self.size} fits: {peak} of {budget} a device."
        return f"{headline}\n{self._report}"


def report(
    memory: Memory,
    args: Sequence[Argument],
    kwargs: Mapping[str, Argument],
    compiled: str,
    more_parts: Sequence[str] = (),
    chooses: bool = False,
) -> str:
    """Return the parts of a peak, its largest arrays, the sentence on what was `compiled`, and the remedies."""
    if math.isinf(memory.peak):
        return "The compiler itself ran out of memory. Shard the model, or make it smaller."
    parts = [f"{name}: {format_bytes(x)}" for name, x in memory.arguments.items() if x >= memory.peak / 1000]
    if memory.constants >= memory.peak / 1000:
        parts += [f"arrays that it closes over: {format_bytes(memory.constants)}"]
    parts += [f"results that reuse no argument: {format_bytes(memory.results)}"]
    parts += [f"scratch (gradients and activations): {format_bytes(memory.scratch)}", *more_parts]
    if memory.host:
        parts += [f"in host memory, and not in the peak: {format_bytes(memory.host)}"]
    largest = [
        f"{x.dtype}{list(x.shape)}: {format_bytes(x.nbytes)}{', shaped like logits' * _may_be_logits(x, args[:1])}"
        + (f", made at {x.line}" if x.line else "")
        for x in memory.largest[:3]
    ]
    return "\n".join(
        [
            *(f"  {line}" for line in parts),
            *(["The largest arrays in the scratch:", *(f"  {line}" for line in largest)] if largest else []),
            compiled,
            "To need less:",
            *(f"- {remedy}" for remedy in _remedies(memory, (args, kwargs), chooses)),
        ]
    )


def about_the_split(choice: Choice, is_used: bool, large: float) -> list[str]:
    """Say how the batch is cut, and which arrays of `large` bytes or more are not; or why it is not cut at all."""
    if not (choice.plan and is_used):
        return [f"The batch runs whole. {choice.obstacle.cause}"] if choice.obstacle else []
    passes, meeting = choice.plan.passes, choice.meeting
    lines = [f"It makes {passes} pass{'es' * (passes > 1)} over {choice.microbatches.number} microbatches."]
    if meeting:
        lines += [f"The examples meet in the {meeting.name}{at_line(meeting)}."]
    if choice.obstacle:
        lines += [f"{format_bytes(choice.obstacle.activations)} of activations stay whole. {choice.obstacle.cause}"]
    whole = sorted((x for x in choice.kept_whole if x.nbytes >= large), key=lambda x: (-x.nbytes, _number(x)))
    return [*lines, *list(dict.fromkeys(map(_why_whole, whole)))[:5]]


def _number(value: Value) -> int:
    return value.node.number if value.node else 0


def _why_whole(value: Value) -> str:
    needs_all = max(value.readers, key=lambda x: not x.is_link, default=value.node)
    cause = f", for the {needs_all.name}{at_line(needs_all)}" if needs_all else ""
    return f"{value.type.str_short(short_dtypes=True)} stays whole, {format_bytes(value.nbytes)}{cause}."


def _may_be_logits(x: Intermediate, params: PyTree) -> bool:
    """Recognise an array that has an axis as long as a vocabulary: the long side of a matrix far from square."""
    shapes = [matrix.shape for matrix in _arrays(params) if matrix.ndim == 2]
    if sorted(x.shape) in map(sorted, shapes):  # It is a parameter's transpose, or that of its gradient.
        return False
    return any(max(shape) > 4 * min(shape) and max(shape) in x.shape for shape in sorted(shapes, key=max)[-1:])


def _remedies(memory: Memory, arguments: PyTree, chooses: bool) -> Iterator[str]:
    """Yield each remedy that is worth a twentieth of the peak. `accumax.jit` `chooses` some by itself."""
    uses, params = memory.uses, arguments[0][:1]
    largest = max((x.nbytes for x in memory.largest[:1] if "accumax.chunked" not in x.scopes), default=0)
    moments = [x for state in nodes_of(arguments, optax.ScaleByAdamState) for x in _arrays(state.nu, Quantized)]
    sums = [state.grad_sum for state in nodes_of(arguments, AccumulateState)]
    windows = states_that(arguments, lambda x: x.is_window)
    float32_sum = bytes_of(sums, jnp.float32)
    if not windows and uses("accumax.batch_grad") and not uses("accumax.narrow_sum"):
        float32_sum = sum(4 * bytes_of(x) / x.dtype.itemsize for x in _arrays(params))
    savings = {
        "Donate the parameters and the state, with donate_argnums=": memory.results,
        "Pass the arrays that it closes over as arguments, so that they are not copied": memory.constants,
        "Keep the optimizer's state in host memory, with accumax.offload around the optimizer": _offloadable(arguments),
        "Cut the batch into microbatches, with accumax.jit, accumax.microbatch or accumax.batch_grad": (
            0 if chooses or uses("accumax.") else memory.scratch
        ),
        "Add the gradient straight into the window's sum, with accumax.make_step and accumax.accumulate": (
            min(bytes_of(params), memory.scratch) if windows and not uses("accumax.window_sum") else 0
        ),
        "Recompute the activations, with remat=True": 0 if chooses or memory.recomputes else memory.scratch,
        # Such an array, its softmax and its gradient are in memory together.
        "Compute attention scores, logits and other large arrays in tiles, with max_array_bytes=": (
            min(3 * largest, memory.scratch) if not (chooses or uses("accumax.max_array_bytes")) else 0
        ),
        "On an accelerator, keep Adam's moments in 8 bits, with accumax.adamw(state_bits=8)": sum(
            2 * (bytes_of(x) - bytes_of(jax.eval_shape(lambda x: quantized_zeros(x, jnp.int8), x)) * _share(x))
            for x in moments
            if not isinstance(x, Quantized) and can_quantize(x)
        ),
        'Keep the sum of the gradients in bfloat16, with accumulator_dtype="bfloat16"': float32_sum / 2,
        "Drop the float32 copy of the parameters, with accumax.stochastic_rounding for master_weights": bytes_of(
            [x.master for x in nodes_of(arguments, MasterWeightsState)]
        ),
        "Keep the parameters in bfloat16, with accumax.stochastic_rounding around the optimizer": (
            bytes_of(params, jnp.float32) / 2 if moments else 0
        ),
        "Give 8-bit moments a last axis of 32 or more, by reshaping or packing the parameters": sum(
            2 * (bytes_of(x.scales) - bytes_of(x.codes) / 16) for x in moments if isinstance(x, Quantized)
        ),
    }
    for remedy, saving in savings.items():
        if saving >= memory.peak / 20:
            yield f"{remedy}: up to {format_bytes(saving)}."
    limits = [int(x) for x in re.findall(r"accumax\.max_array_bytes_(\d+)", memory.text)]
    for x in (x for x in memory.largest[:1] if limits and x.nbytes > max(2 * max(limits), memory.peak / 50)):
        yield (
            f"Write {x.dtype}{list(x.shape)}{f' at {x.line}' if x.line else ''} another way: it is above "
            "max_array_bytes, but none of its axes can be cut, or it is no larger than what it is made from."
        )
    yield "Shard the parameters and the state over more devices."


def _offloadable(arguments: PyTree) -> int:
    """Return the bytes of the optimizers' states that are on the device. Each such state is a named tuple."""

    def is_state(node: object) -> bool:
        return isinstance(node, tuple) and type(node).__module__.startswith(("optax.", "accumax._optim."))

    return bytes_of([x for x in jax.tree.leaves(find_nodes(arguments, is_state)) if not is_on_host(x)])


def _arrays(tree: PyTree, *leaf_types: type) -> list[PyTree]:
    return nodes_of(tree, jax.ShapeDtypeStruct, jax.Array, np.ndarray, *leaf_types)


def _share(x: PyTree) -> float:
    """Return the part of an array that one device has."""
    return bytes_of(x) / (x.size * x.dtype.itemsize)
