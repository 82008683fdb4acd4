"""Telling the user why a function cannot be split: the operation that stops the cut, its line, and the way out."""

from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from accumax._jaxpr.interpreter import described_line
from accumax._split.graph import Graph, Node, Value, at_line
from accumax._split.plan import activation_bytes
from accumax._util.checks import format_bytes

MAX_WHOLE_BYTES = 64 * 2**20  # What cannot be split simply runs whole, up to this much.

_OTHER_REMEDIES = "pass remat=True or max_array_bytes=, with which it runs as one batch in less memory"
_OWN_BATCHES = "make each microbatch a batch of its own, with accumax.batch_grad(exact=False)"
_RECUT = ("reshape", "slice", "split", "dynamic_slice", "concatenate", "pad", "unstack")


class Obstacle(NamedTuple):
    node: Node | None
    activations: int  # In bytes.
    cost: str | None  # What an exact split would take. None if the activations are out of the splitter's reach.
    loop: JaxprEqn | None  # A while loop that cannot run a microbatch at a time.

    def __str__(self) -> str:
        cause, remedies = self._cause()
        size = format_bytes(self.activations)
        outcome = (
            f"The activations are {size}, and to split them exactly would {self.cost}."
            if self.cost
            else f"So {size} of activations stay whole, whatever the microbatch_size."
        )
        return f"{cause} {outcome} You can {'; or '.join([*remedies[:1], _OTHER_REMEDIES, *remedies[1:]])}."

    @property
    def cause(self) -> str:
        """The cause, and the ways out that take an edit."""
        cause, remedies = self._cause()
        return f"{cause} You can {'; or '.join(remedies)}."

    def _cause(self) -> tuple[str, list[str]]:
        node, line = self.node, at_line(self.node)
        if self.loop:
            return (
                f"Each trip of the while loop at {described_line(self.loop)} needs all the examples, as in a solver or "
                "an ODE with adaptive steps.",
                ["put accumax.microbatch around the function that the loop calls", _OWN_BATCHES],
            )
        if node and node.role == "draw":
            return (
                f"The {node.name}{line} cannot be drawn a part at a time. That takes a key of JAX's default generator, "
                "and for gamma or poisson, a key for each example.",
                ['make the key by jax.random.key(seed, impl="threefry2x32"), or vmap the draw over split keys'],
            )
        if node and node.name in _RECUT:
            return (
                f"The {node.name}{line} regroups the examples, as a loop over chunks by hand does.",
                ["leave that out, and let accumax.microbatch or max_array_bytes= make the chunks"],
            )
        if node and not (node.is_in_table or node.is_link or node.name in ("scan", "while", "cond")):
            return f"accumax has no rule to run the {node.name}{line} on a part of the examples.", [_OWN_BATCHES]
        where = f"{line}, in a {node.name}," if node and not node.is_link else f"{line},"
        if node and node.name in ("reduce_sum", "psum"):
            return (
                f"The examples of the batch meet{where} as they do in many layers of BatchNorm.",
                ["use a layer that treats each example by itself, such as GroupNorm", _OWN_BATCHES],
            )
        return f"The examples of the batch meet{where} and much depends on what they give together.", [_OWN_BATCHES]


def activations_among(graph: Graph, values: Iterable[Value]) -> int:
    """Return the peak of some values, less those that are shaped like an input, as gradients and updates are."""
    shapes = {tuple(sorted(x.shape)) for x in graph.inputs}
    return activation_bytes(x for x in values if tuple(sorted(x.shape)) not in shapes and not x.outputs)


def nothing_to_tile(graph: Graph, limit: int) -> str | None:
    """Say why `max_array_bytes` has changed nothing, if there are many activations."""
    if (activations := activations_among(graph, graph.values)) <= MAX_WHOLE_BYTES:
        return None
    largest = max((x for x in graph.values if activations_among(graph, [x])), key=lambda x: x.nbytes)
    whole = f"The function runs whole, with {format_bytes(activations)} of activations."
    if largest.nbytes <= limit or not largest.node:
        return f"{whole} No array exceeds max_array_bytes={limit}. Lower that, or pass remat=True or a microbatch_size."
    return (
        f"{whole} Its largest array, of shape {largest.shape}, is from the {largest.node.name}{at_line(largest.node)}, "
        "and has no axis along which its operands or its results are much smaller. Pass remat=True or a "
        "microbatch_size."
    )
