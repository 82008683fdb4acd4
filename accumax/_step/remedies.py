"""What would lower the peak of a compiled function, of all that it does not use already."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from accumax._base.nesting import states_with
from accumax._base.trees import PyTree, find_nodes
from accumax._optimizers.quantized import Quantized, can_quantize, quantized_zeros
from accumax._step.intermediates import Intermediate
from accumax._step.memory import Memory, bytes_of, format_bytes


def may_be_logits(x: Intermediate, params: PyTree) -> bool:
    """Recognise an array that has an axis as long as a vocabulary: the long side of a matrix far from square."""
    shapes = [matrix.shape for matrix in _arrays(params) if matrix.ndim == 2]
    if sorted(x.shape) in map(sorted, shapes):  # It is a parameter's transpose, or that of its gradient.
        return False
    return any(max(shape) > 4 * min(shape) and max(shape) in x.shape for shape in sorted(shapes, key=max)[-1:])


def remedies(memory: Memory, arguments: PyTree) -> Iterator[str]:
    """Yield each remedy that is worth a twentieth of the peak."""
    uses, params = memory.uses, arguments[0][:1]
    logits = [x for x in memory.largest[:3] if may_be_logits(x, params) and "accumax.chunked" not in x.scopes]
    moments = [
        x for state in states_with(arguments, "nu") if hasattr(state, "mu") for x in _arrays(state.nu, Quantized)
    ]
    sums = [state.grad_sum for state in states_with(arguments, "grad_sum")]
    windows = states_with(arguments, "mini_step")
    float32_sum = bytes_of(sums, jnp.float32)
    if not windows and uses("accumax.batch_grad") and not uses("accumax.narrow_sum"):
        float32_sum = sum(4 * bytes_of(x) / x.dtype.itemsize for x in _arrays(params))
    savings = {
        "Donate the parameters and the state, with jax.jit(step, donate_argnums=(0, 1))": memory.results,
        "Cut the batch into microbatches, with accumax.batch_grad": 0 if uses("accumax.") else memory.scratch,
        "Add the gradient straight into the window's sum, with accumax.make_step and accumax.accumulate": (
            min(bytes_of(params), memory.scratch) if windows and not uses("accumax.window_sum") else 0
        ),
        "Recompute the activations, with batch_grad(remat=True)": 0 if memory.recomputes else memory.scratch,
        # The logits, their softmax and its gradient are in memory together.
        "Compute the logits a few tokens at a time, with accumax.chunked around the output layer": (
            min(3 * logits[0].nbytes, memory.scratch) if logits else 0
        ),
        "On an accelerator, keep Adam's moments in 8 bits, with accumax.adamw(state_bits=8)": sum(
            2 * (bytes_of(x) - bytes_of(jax.eval_shape(lambda x: quantized_zeros(x, jnp.int8), x)) * _share(x))
            for x in moments
            if not isinstance(x, Quantized) and can_quantize(x)
        ),
        'Keep the sum of the gradients in bfloat16, with accumulator_dtype="bfloat16"': float32_sum / 2,
        "Drop the float32 copy of the parameters, with accumax.stochastic_rounding for master_weights": bytes_of(
            [x.master for x in states_with(arguments, "master")]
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
    yield "Shard the parameters and the state over more devices."


def _arrays(tree: PyTree, *leaf_types: type) -> list[PyTree]:
    return find_nodes(tree, lambda x: isinstance(x, (jax.ShapeDtypeStruct, jax.Array, np.ndarray, *leaf_types)))


def _share(x: PyTree) -> float:
    """Return the part of an array that one device has."""
    return bytes_of(x) / (x.size * x.dtype.itemsize)
