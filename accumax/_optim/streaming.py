"""Running an update whose state is in host memory, with the state of one parameter on the device at a time.

The update is traced for a state on the device. Arrays of the state that meet in a large value, as Adam's two moments
do, form a *group*. Each group has its *turn*: it is fetched, all equations that can then run do, and what they give of
the new state goes back to the host.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from accumax._jaxpr.calls import bodies, called_body, has_effect, name_of, within
from accumax._jaxpr.interpreter import Program, as_shape, bind, run, trace, type_of
from accumax._util.sharding import default_device, is_on_host, mesh_of
from accumax._util.trees import PyTree, is_array
from accumax._util.xla import behind_barriers

Result = TypeVar("Result")
State = TypeVar("State")

_LARGE = 2**16  # Bytes. A smaller array would take longer to send than its room on the device is worth.


def is_large(x: PyTree) -> bool:
    return is_array(x) and math.prod(x.shape) * x.dtype.itemsize >= _LARGE


def streamed(fn: Callable[[State], tuple[Result, State]], state: State) -> tuple[Result, State]:
    """Return `fn(state)`, with the large arrays of the new state on the host. Those of the old one may be anywhere."""
    leaves, treedef = jax.tree.flatten(state)
    large = {i: x for i, x in enumerate(leaves) if is_large(x)}

    def of_large(large: dict[int, Array]) -> tuple[Result, State]:
        return fn(treedef.unflatten([large.get(i, x) for i, x in enumerate(leaves)]))

    shapes = {i: as_shape(jax.typeof(x)) for i, x in large.items()}
    traced = trace(of_large, shapes)
    program = trace(lambda large: _flattened(traced.program, large), list(shapes.values())).program
    results = len(jax.tree.leaves(traced.types[0]))
    of_state = list(enumerate(program.outputs))[results:]
    to_send = {i: x for i, x in of_state if isinstance(x, Var) and is_large(type_of(x))}
    return traced.as_results(_in_turns(program, list(large.values()), to_send))


def _has_own_memory(x: Array) -> bool:
    """Return whether an array is for an accelerator.

    A CPU's memory is the host's, so there is nothing to move. JAX would take the two for different places all the
    same, and it aborts the process when an array in the one is donated to a result in the other.
    """
    meshes = (mesh_of(x), jax.sharding.get_abstract_mesh())
    devices = [*(mesh.abstract_device for mesh in meshes if mesh.abstract_device), default_device()]
    return devices[0].device_kind != "cpu"


def _flattened(program: Program, state: Sequence[Array]) -> list[Array]:
    """Run a program with no call, and with no branch, that would need all of the state at once."""
    own = {id(x): x.size for x in state}

    def rule(eqn: JaxprEqn, operands: Sequence[PyTree]) -> Sequence[PyTree]:
        if name_of(eqn) in ("jit", "closed_call") and (body := called_body(eqn)):
            return run(body, operands, rule)
        takes_most = 2 * sum(own.get(x, 0) for x in set(map(id, operands))) > sum(own.values())
        if name_of(eqn) == "cond" and takes_most and _can_always_run(eqn):
            # This is `apply_if_finite`. Both of its branches run, and each array is chosen by itself.
            branches = [run(body, operands[1:], rule) for body in bodies(eqn)]
            return [lax.select_n(operands[0], *map(jnp.asarray, each)) for each in zip(*branches, strict=True)]
        return bind(eqn, operands)

    return run(program, state, rule)


def _can_always_run(eqn: JaxprEqn) -> bool:
    return not has_effect(eqn) and not any(name_of(x) == "while" for x in within(eqn))


def _groups(program: Program) -> list[list[Var]]:
    """Return the inputs of a program, with those together that meet in a large value."""
    group_of = {x: frozenset([x]) for x in program.inputs}
    sources: dict[Var, Var] = {x: x for x in program.inputs}  # For each large value, one input that it comes from.
    for eqn in program.eqns:
        meeting = [sources[x] for x in eqn.invars if isinstance(x, Var) and x in sources]
        if meeting and (results := [x for x in eqn.outvars if is_large(type_of(x))]):
            joined = frozenset[Var]().union(*(group_of[x] for x in meeting))
            group_of |= dict.fromkeys(joined, joined)
            sources |= dict.fromkeys(results, meeting[0])
    groups: dict[frozenset[Var], list[Var]] = collections.defaultdict(list)
    for x in program.inputs:
        groups[group_of[x]].append(x)
    return list(groups.values())


def _turns(program: Program, groups: Sequence[Sequence[Var]]) -> list[list[JaxprEqn]]:
    """Return the equations that can run once each group has been fetched, and no sooner."""
    turn_of = {x: turn for turn, group in enumerate(groups) for x in group}
    turns: list[list[JaxprEqn]] = [[] for _ in groups]
    latest_effect = 0
    for eqn in program.eqns:
        turn = max((turn_of.get(x, 0) for x in eqn.invars if isinstance(x, Var)), default=0)
        if has_effect(eqn):  # Effects keep their order.
            turn = latest_effect = max(turn, latest_effect)
        turns[turn].append(eqn)
        turn_of |= dict.fromkeys(eqn.outvars, turn)
    return turns


def _in_turns(program: Program, state: Sequence[Array], to_send: Mapping[int, Var]) -> list[Array]:
    """Run a program whose inputs may be on the host, and put the outputs at some positions there."""
    groups = [[], *_groups(program)]  # The first turn is for what needs none of the state, such as a global clip.
    values: dict[Var, PyTree] = {**program.constants, **dict(zip(program.inputs, state, strict=True))}
    sent: dict[int, Array] = {}
    just_sent: list[int] = []
    for group, eqns in zip(groups, _turns(program, groups), strict=True):
        # XLA would start the fetches early, and keep the state of several parameters on the device together. So each
        # goes through a barrier with what the turn before has sent back.
        if just_sent:
            held = behind_barriers([*(values[x] for x in group), *(sent[i] for i in just_sent)])
            values.update(zip(group, held, strict=False))
            sent.update(zip(just_sent, held[len(group) :], strict=True))
        values |= {x: _moved(values[x], jax.memory.Space.Device) for x in group}
        made = [x for eqn in eqns for x in eqn.outvars]
        values.update(zip(made, run(Program([], eqns, made, values), []), strict=True))
        new = {*group, *made, *([] if group else program.constants)}
        just_sent = [i for i, x in to_send.items() if x in new]
        sent |= {i: _moved(values[to_send[i]], jax.memory.Space.Host) for i in just_sent}
    outputs = run(Program([], [], program.outputs, values), [])
    return list((dict(enumerate(outputs)) | sent).values())


def _moved(x: Array, space: PyTree) -> Array:
    return jax.device_put(x, space) if _has_own_memory(x) or is_on_host(x) else x
