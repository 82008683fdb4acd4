"""Pallas calls, whose shapes are built in: which of their axes can be cut, and the same call for a part of one."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from jax.extend.core import JaxprEqn

from accumax._jaxpr.axes import Factor, Group, Shape, shapes
from accumax._jaxpr.calls import bodies, equations, name_of
from accumax._jaxpr.interpreter import Program
from accumax._util.trees import PyTree

_Use: TypeAlias = Factor | Literal["other"] | None
"""What an axis of the grid does to an array: it picks blocks along one axis, it has some other use, or it has none."""

_ASK_FOR_PLACE = ("program_id", "num_programs")


def kernel_groups(eqn: JaxprEqn) -> Iterator[Group]:
    yield from (group for _, group in _grid_groups(eqn))


def _grid_groups(eqn: JaxprEqn) -> Iterator[tuple[int, Group]]:
    """Yield each axis of the grid that does nothing but pick one block of some operands, and of every result."""
    mapping = eqn.params["grid_mapping"]
    if mapping.num_dynamic_grid_bounds or mapping.get_grid_indices is not None:
        return
    for axis, length in enumerate(mapping.grid):
        uses = [_use(block, axis, length) for block in mapping.block_mappings]
        places = [x if isinstance(x, Factor) else None for x in uses]
        results = places[mapping.num_inputs :]
        operands = [None] * (len(eqn.invars) - mapping.num_inputs) + places[: mapping.num_inputs]
        picks_every_result = "other" not in uses and None not in results and len(results) == len(eqn.outvars)
        are_aliases_alike = all(operands[i] == results[j] for i, j in eqn.params["input_output_aliases"])
        if picks_every_result and are_aliases_alike and _are_steps_independent(eqn, axis):
            yield axis, Group(operands, results)


def _are_steps_independent(eqn: JaxprEqn, axis: int) -> bool:
    """Return whether a step along an axis of the grid neither knows its place, nor hears from the step before."""
    mapping, kernel = eqn.params["grid_mapping"], bodies(eqn)[0]
    if axis in mapping.vmapped_dims:
        return True
    # The kernel numbers the axes of the grid as they were before `vmap` added some.
    number = axis - sum(x < axis for x in mapping.vmapped_dims)
    index_maps = [Program.of(block.index_map_jaxpr) for block in mapping.block_mappings]
    inside = [x for program in (kernel, *index_maps) for x in equations(program)]
    if any(name_of(x) in _ASK_FOR_PLACE and x.params["axis"] == number for x in inside):
        return False
    if mapping.grid_names and any(name_of(x) == "axis_index" for x in inside):
        return False
    semantics = getattr(eqn.params["compiler_params"], "dimension_semantics", None)
    is_parallel = bool(semantics) and len(semantics) > number and "parallel" in str(semantics[number]).lower()
    return is_parallel or not _keeps_state(eqn, inside)


def _keeps_state(eqn: JaxprEqn, inside: Sequence[JaxprEqn]) -> bool:
    """Scratch memory, the generator of random numbers, and an operand that is written to all outlive a step."""
    mapping, jaxpr = eqn.params["grid_mapping"], eqn.params["jaxpr"]
    operands = jaxpr.invars[: mapping.num_index_operands + mapping.num_inputs]
    writes = [x for x in jaxpr.effects if type(x).__name__ in ("WriteEffect", "AccumEffect")]
    # An effect names its ref by its position, or in newer versions of JAX by its variable.
    written = [jaxpr.invars[x.input_index] if hasattr(x, "input_index") else x.input for x in writes]
    draws = any(name_of(x).startswith("prng_") for x in inside)
    return bool(mapping.scratch_avals) or draws or any(x in operands for x in written)


def _use(block: PyTree, axis: int, length: int) -> _Use:
    index_map = Program.of(block.index_map_jaxpr)
    position = index_map.inputs[axis]
    is_computed_with = any(x is position for eqn in index_map.eqns for x in eqn.invars)
    if block.index_map_jaxpr.consts or is_computed_with:
        return "other"
    picked = [i for i, x in enumerate(index_map.outputs) if x is position]
    if not picked:
        return None
    if len(picked) > 1 or getattr(block, "transforms", ()) or len(index_map.outputs) != len(block.block_shape):
        return "other"
    extent = block.block_shape[picked[0]]
    size = {"Squeezed": 1, "Blocked": getattr(extent, "block_size", 0)}.get(type(extent).__name__, 0)
    return Factor(picked[0], after=size) if block.array_aval.shape[picked[0]] == length * size else "other"


def kernel_settings(eqn: JaxprEqn, operands: Sequence[Shape], results: Sequence[Shape]) -> Mapping[str, PyTree]:
    """Return the parameters that change for a call on arrays of these shapes, which are cut along one group."""
    mapping, whole = eqn.params["grid_mapping"], shapes(eqn.outvars)[0]
    grid = list(mapping.grid)
    for axis, group in _grid_groups(eqn):
        place = group.results[0]
        if isinstance(place, Factor) and results[0][place.axis] != whole[place.axis]:
            grid[axis] = results[0][place.axis] // place.after
    blocked = [*operands, *results][-len(mapping.block_mappings) :]
    blocks = tuple(
        dataclasses.replace(block, array_aval=block.array_aval.update(shape=shape))
        for block, shape in zip(mapping.block_mappings, blocked, strict=True)
    )
    return {
        "grid_mapping": dataclasses.replace(mapping, grid=tuple(grid), block_mappings=blocks),
        "out_avals": tuple(x.update(shape=shape) for x, shape in zip(eqn.params["out_avals"], results, strict=True)),
    }
