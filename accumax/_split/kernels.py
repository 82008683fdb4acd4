"""Pallas calls, whose shapes are built in: which of their axes can be cut, and the same call for a part of one."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import bodies, equations
from accumax._jaxpr.interpreter import Program
from accumax._split.axes import Group, Shape, shapes
from accumax._util.trees import PyTree


def kernel_groups(eqn: JaxprEqn) -> Iterator[Group]:
    yield from (group for _, group in _grid_groups(eqn))


def _grid_groups(eqn: JaxprEqn) -> Iterator[tuple[int, Group]]:
    """Yield each axis of the grid that does nothing but pick one index of some operands, and of every result."""
    mapping, (kernel,) = eqn.params["grid_mapping"], bodies(eqn)[:1]
    if mapping.num_dynamic_grid_bounds or mapping.get_grid_indices is not None:
        return
    # The kernel numbers the axes of the grid as they were before `vmap` added some.
    own = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    asked = [x.params["axis"] for x in equations(kernel) if x.primitive.name in ("program_id", "num_programs")]
    uses_names = mapping.grid_names and any(x.primitive.name == "axis_index" for x in equations(kernel))
    for axis, length in enumerate(mapping.grid):
        if axis in own and (own.index(axis) in asked or uses_names):
            continue
        picked = [_picked(block, axis, length) for block in mapping.block_mappings]
        operands, results = picked[: mapping.num_inputs], picked[mapping.num_inputs :]
        if -1 not in picked and None not in results and len(results) == len(eqn.outvars):
            yield axis, Group([None] * (len(eqn.invars) - len(operands)) + operands, results)


def _picked(block: PyTree, axis: int, length: int) -> int | None:
    """Return the axis of an array that an axis of the grid picks from, None if it is unread, and -1 for other uses."""
    index_map = Program.of(block.index_map_jaxpr)
    position = index_map.inputs[axis]
    if block.index_map_jaxpr.consts or any(x is position for eqn in index_map.eqns for x in eqn.invars):
        return -1
    found = [i for i, x in enumerate(index_map.outputs) if x is position]
    if not found:
        return None
    size = block.block_shape[found[0]] if len(index_map.outputs) == len(block.block_shape) else None
    is_one_index = type(size).__name__ == "Squeezed" or (type(size).__name__ == "Blocked" and size.block_size == 1)  # pyright: ignore[reportOptionalMemberAccess]
    is_plain = len(found) == 1 and not getattr(block, "transforms", ()) and is_one_index
    return found[0] if is_plain and block.array_aval.shape[found[0]] == length else -1


def kernel_settings(eqn: JaxprEqn, operands: Sequence[Shape], results: Sequence[Shape]) -> Mapping[str, PyTree]:
    """Return the parameters that change for a call on arrays of these shapes, which are cut along one group."""
    mapping, new, old = eqn.params["grid_mapping"], [*operands, *results], shapes([*eqn.invars, *eqn.outvars])
    grid = list(mapping.grid)
    for axis, group in _grid_groups(eqn):
        place = group.results[0]
        if isinstance(place, int) and results[0][place] != old[len(operands)][place]:
            grid[axis] = results[0][place]
    blocks = tuple(
        dataclasses.replace(block, array_aval=block.array_aval.update(shape=shape))
        for block, shape in zip(mapping.block_mappings, new[-len(mapping.block_mappings) :], strict=True)
    )
    return {
        "grid_mapping": dataclasses.replace(mapping, grid=tuple(grid), block_mappings=blocks),
        "out_avals": tuple(x.update(shape=shape) for x, shape in zip(eqn.params["out_avals"], results, strict=True)),
    }
