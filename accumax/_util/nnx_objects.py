"""Calling a function of NNX objects through a transformation of JAX's, so that the objects move on as under `nnx.jit`.

Flax need not be installed unless the user has made such objects, so it is imported only then.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator

import jax

from accumax._util.trees import PyTree, find_nodes, is_instance_of

_TAG = "accumax"


def nnx_objects(tree: PyTree) -> list[PyTree]:
    return find_nodes(tree, lambda x: is_instance_of(x, "flax.nnx", "Pytree", "Variable"))


@contextlib.contextmanager
def as_states(arguments: PyTree) -> Iterator[PyTree]:
    """Give the arguments with a plain tree in place of each object. Use the next two functions inside this context."""
    from flax import nnx

    with nnx.update_context(_TAG):
        yield nnx.to_tree(arguments, ctxtag=_TAG)


def on_copies(fn: Callable[[PyTree], PyTree], states: PyTree) -> tuple[PyTree, PyTree]:
    """Call a function on objects that are made from these states. Return their new states, and its result."""
    from flax import nnx

    copies = nnx.from_tree(jax.tree.map(lambda x: x, states), ctxtag=_TAG, is_inner=True)
    before, structure = jax.tree.flatten(objects := nnx_objects(copies))
    result = fn(copies)
    after, new_structure = jax.tree.flatten(objects)
    # A function that only reads them may return new ones, as with `nnx.split`. The old would take memory beside those.
    is_unchanged = structure == new_structure and all(map(operator.is_, before, after)) and not nnx_objects(after)
    return nnx.to_tree(([] if is_unchanged else objects, result), ctxtag=_TAG)


def moved_on(states_and_result: tuple[PyTree, PyTree]) -> PyTree:
    """Give the original objects the states that `on_copies` returned, and return the function's own result."""
    from flax import nnx

    return nnx.from_tree(states_and_result, ctxtag=_TAG, is_inner=False)[1]
