"""The table of primitives, line by line: each group of each rule is cut, and compared with the whole."""

import contextlib
import functools
import gc
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive, Var, primitives
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from accumax._jaxpr import axes
from accumax._jaxpr.axes import Factor
from accumax._jaxpr.interpreter import Program, as_shape, bind
from accumax._jaxpr.primitives import PRIMITIVES, groups
from accumax._split.building import graph_of
from accumax._split.graph import LINKS, Node
from accumax._split.kinds import Kinds
from accumax._split.passes import Passes
from accumax._split.plan import Plan, Stage, Task
from accumax._split.rewrite import Rewrite
from accumax._split.slicing import Cut, Microbatches
from accumax._util.sharding import match_type, vary
from tests.split import catalogue

NO_RULE = {
    "The graph opens it, or puts its definition in its place": """
        call closed_call composite cond custom_jvp_call custom_jvp_call_jaxpr custom_lin custom_linear_solve
        custom_vjp_call eval_jaxpr jit optimization_barrier remat2 scan shard_map while
    """,
    "It has no axis to cut": "after_all axis_index create_token dce_sink empty2 platform_index zeros_like",
    "It takes a single matrix": "cholesky_update",
    "Its numbers depend on the shape of the whole draw": "rng_bit_generator rng_uniform",
    "The sizes of its groups count rows of the whole batch": "ragged_all_to_all ragged_dot_general",
    "It is an effect, or reads or writes a ref": "addupdate empty_ref free_ref freeze get new_ref precv psend swap",
    "Only a GPU's library runs it, on shapes that it pads": "scaled_matmul_wrapper",
    "It has no derivative, and its scales are packed": "dot_general_ext",
    "No public function makes it": "geqp3 geqrf select_and_scatter",
}
"""The primitives that run whole, or as `vmap` shows that they may, by their reason."""

NOT_RUN = {
    "dot_product_attention_fwd_wrapper": "It needs cuDNN. test_kernels.py lowers it.",
    "dot_product_attention_bwd_wrapper": "It needs cuDNN. test_kernels.py lowers it.",
    "stage": "It is the identity on a constant, and tracing folds it away.",
    "pbroadcast": "XLA's CPU back end does not have it.",
}


class World(NamedTuple):
    """Where some calls are traced and run: on one device, on a mesh, or on each device of one."""

    calls: list
    axis_type: AxisType | None = None
    check_vma: bool | None = None  # Of a `shard_map`, if there is one.

    def mesh(self):
        if self.axis_type is None:
            return contextlib.nullcontext()
        return jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (self.axis_type,) * 2))

    def inside(self, fn):
        if self.check_vma is None:
            return fn
        stacked = lambda *args: jax.tree.map(lambda x: vary(x, ["model"])[None], fn(*args))
        return jax.shard_map(stacked, in_specs=P(), out_specs=P("model"), check_vma=self.check_vma)

    def programs(self):
        for call in self.calls:
            own = call if self.check_vma is None else lambda key, x, call=call: call(key, vary(x, ["model"]))
            for dtype in catalogue.DTYPES:
                yield from catalogue.programs_of(self.inside(own), catalogue.SHAPE, dtype)
        if self.axis_type is None:
            yield from catalogue.public_programs()


WORLDS = [
    World(catalogue.WRITTEN_OUT),
    World(catalogue.ON_EXPLICIT_AXES, AxisType.Explicit),
    World(catalogue.ON_AUTOMATIC_AXES, AxisType.Auto),
    World(catalogue.ON_EACH_DEVICE, AxisType.Auto, check_vma=True),
    World(catalogue.ON_EACH_DEVICE[:1], AxisType.Auto, check_vma=False),
]


class Case(NamedTuple):
    """One group of one equation."""

    node: Node
    group: axes.Group

    @property
    def factors(self):
        """The arrays that have the group's index, as their positions among the operands and results."""
        return {i: x for i, x in enumerate(self.group.places) if isinstance(x, Factor)}

    @property
    def length(self):
        slot, factor = next(iter(self.factors.items()))
        shape = [*self.node.operands, *self.node.results][slot].shape
        return shape[factor.axis] // max(factor.before * factor.after, 1)

    @property
    def signature(self):
        """Cases that differ in nothing but their sizes are tried once. In other dtypes, so are those of other axes."""
        dtypes = tuple(str(x.type.dtype) for x in (*self.node.operands[:3], self.node.results[0]))
        tries_all_axes = self.node.traits.axes is not axes.elementwise and not {"int32", "float32"}.isdisjoint(dtypes)
        tries_all_axes &= dtypes[-1] == "float32" or self.node.role == "draw"

        def outline(x):
            return (tries_all_axes and min(x.axis, 2), x.before > 1, x.after > 1) if isinstance(x, Factor) else x

        places = self.group.places
        outlines = frozenset(map(outline, places)) if len(places) > 4 else tuple(map(outline, places))
        if not tries_all_axes:
            outlines = frozenset(x for x in places if isinstance(x, str))
        return self.node.name, dtypes[0], dtypes[-1], outlines, self.group.column is None

    def __str__(self):
        return f"{self.node.eqn} along {self.group}"


@functools.cache
def harvest():
    """Return the names of the primitives that the catalogue reaches, and for each world its cases."""
    reached, cases = set(), []
    for world in WORLDS:
        found, seen = {}, set()
        with world.mesh():
            for node in (node for program in world.programs() for node in graph_of(program).nodes):
                if node.name in LINKS or node.eqn in seen:
                    continue
                seen.add(node.eqn)
                reached.add(node.name)
                is_new = node.is_in_table and not any(node.name == x.node.name for each in cases for x in each)
                is_new |= node.role == "transfer"
                is_small = all(0 < x.size < 5000 for x in (*node.operands, *node.results))
                for case in (Case(node, group) for group in (groups(node.eqn) if is_new and is_small else ())):
                    if case.length > 1:
                        found.setdefault(case.signature, case)
        cases.append(list(found.values()))
    return reached, cases


def operands_of(case, seed=0):
    """Return random operands. A column of indices that has to count does."""
    node, rng = case.node, np.random.default_rng([zlib.crc32(case.node.name.encode()), seed])

    def random(value):
        if jnp.issubdtype(dtype := value.type.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(rng.integers(0, 99, (*value.shape, 2), np.uint32))
        if not jnp.issubdtype(dtype, jnp.inexact):
            limit = len(node.operands) - 1 if node.name == "select_n" else 2 if dtype == np.bool_ else 4
            return rng.integers(0, limit, value.shape).astype(dtype)
        x = rng.uniform(0.1, 1.5, value.shape) + (9 * np.eye(value.shape[-1]) if node.name == "cholesky" else 0)
        return np.asarray(x * np.exp(0.1j * x) if jnp.issubdtype(dtype, jnp.complexfloating) else x).astype(dtype)

    operands = list(map(random, node.operands))
    if node.name == "polygamma":  # Its order is a whole number.
        operands[0] = np.ceil(operands[0]).astype(operands[0].dtype)
    if (column := case.group.column) is not None:
        operands[1][..., column] = np.indices(operands[1].shape[:-1])[case.group.operands[1]]
    return operands


def typed(case, operands):
    """Give operands the types that the equation was traced with. Each device gets values of its own."""

    def own(x, value):
        if "model" in jax.sharding.get_abstract_mesh().manual_axes and case.node.role == "transfer":
            x = jnp.roll(x, lax.axis_index("model"), -1) if case.node.name != "pvary" else x
        return match_type(lax.optimization_barrier(x), as_shape(value.type))  # XLA is not to fold the constants.

    return list(map(own, operands, case.node.operands))


def in_parts(case, operands, as_tiles):
    """Run an equation along a group. Microbatches follow an operand forwards, and tiles a result backwards."""
    inputs, outputs = ([Var(x.type) for x in side] for side in (case.node.operands, case.node.results))
    eqn, args = case.node.eqn.replace(invars=inputs, outvars=outputs), typed(case, operands)
    constants = {inputs[1]: operands[1]} if case.group.column is not None else {}
    args = [x for var, x in zip(inputs, args, strict=True) if var not in constants]
    graph = graph_of(Program([x for x in inputs if x not in constants], [eqn], outputs, constants))
    (node,) = graph.nodes
    slot, factor = list(case.factors.items())[-1 if as_tiles else 0]
    kinds = Kinds(graph, {[*node.operands, *node.results][slot]: Cut(*factor)})
    way = kinds.ways[node]
    stage = Stage({Task(node, True)}, dict.fromkeys(graph.inputs), dict(zip(node.results, way.results, strict=True)))
    plan = Plan(graph, kinds.ways, [Stage(), stage])
    assert [*way.operands, *way.results][slot] == Cut(*factor), case
    size = -(-case.length // 2) if as_tiles else 1
    return Passes(plan, Microbatches.in_runs(case.length, size, 1), Rewrite())(args)


def whole(case, operands):
    with case.node.eqn.ctx.manager:
        return bind(case.node.eqn, typed(case, operands))


def as_numbers(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def computed(fn, wanted=lambda case: True):
    """Yield each case with `fn(case, operands)`. Many are compiled as one program, which is quicker."""
    for world, cases in zip(WORLDS, harvest()[1], strict=True):
        cases = [x for x in cases if wanted(x) and x.node.name not in NOT_RUN]
        with world.mesh():
            for some in (cases[i : i + 40] for i in range(0, len(cases), 40)):
                try:
                    results = run(world, fn, some)
                except Exception:
                    results = run(world, fn, some := [x for x in some if jax_can_run(world, x)])
                yield from zip(some, results, strict=True)


def run(world, fn, cases):
    return jax.device_get(jax.jit(world.inside(lambda: as_numbers([fn(x, operands_of(x)) for x in cases])))())


def jax_can_run(world, case):
    """JAX traces a few equations that it cannot lower, such as LAPACK's in bfloat16. In float32 all must run."""
    try:
        jax.jit(world.inside(lambda: whole(case, operands_of(case)))).lower().compile()
    except Exception:
        return all(x.type.dtype == jnp.float32 for x in (*case.node.operands, *case.node.results))
    return True


def is_close(found, expected):
    tolerance = 0.05 if expected.dtype.itemsize < 4 else 1e-4
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return np.array_equal(found, expected)
    return np.allclose(found.astype(complex), expected.astype(complex), tolerance, tolerance, equal_nan=True)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_the_table_of_primitives():
    """The parts are one test, since they share the harvest, which takes most of the time."""
    reached, cases = harvest()
    exported = {
        x.name for module in (lax, lax.linalg, primitives) for x in vars(module).values() if isinstance(x, Primitive)
    }
    explained = {name for names in NO_RULE.values() for name in names.split()}
    faults = [f"{name} has no rule and no reason" for name in (reached | exported) - explained - PRIMITIVES.keys()]
    faults += [f"{name} has both a rule and a reason for none" for name in explained & PRIMITIVES.keys()]

    in_this_jax = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    cut = {x.node.name for each in cases for x in each}
    faults += [
        f"the rule of {name} was never reached" for name in (PRIMITIVES.keys() & in_this_jax) - cut - NOT_RUN.keys()
    ]

    faults += wrong_groups()
    faults += wrong_claims_of_linearity()
    faults += wrong_claims_of_copying()
    assert not faults, "\n".join(faults)


def wrong_groups():
    def three_ways(case, operands):
        return whole(case, operands), in_parts(case, operands, False), in_parts(case, operands, True)

    for case, (expected, *found) in computed(three_ways):
        for name, results in zip(("microbatches", "tiles"), found, strict=True):
            if case.node.name != "empty" and not all(map(is_close, results, expected)):
                yield f"in {name}, another result for {case}"
        if np.isnan(expected[0].astype(complex)).all():
            yield f"nothing but NaN to compare for {case}"


def one_for_each_primitive(wanted):
    chosen = {}
    is_float32 = lambda case: all(x.type.dtype == jnp.float32 for x in case.node.results)
    return lambda case: wanted(case) and is_float32(case) and chosen.setdefault(case.node.name, case) is case


def wrong_claims_of_linearity():
    def both_sides(case, first):
        second, found = operands_of(case, seed=1), []
        for picked in case.node.traits.linear:
            linear = range(len(first))[picked]
            mixed = lambda a, b, linear=linear: [
                a * x + b * second[i] if i in linear else x for i, x in enumerate(first)
            ]
            found.append([whole(case, mixed(*weights))[0] for weights in [(1, 0), (0, 1), (2, -3)]])
        return found

    takes_floats = lambda case: (
        case.node.traits.linear
        and case.node.operands[-1 if case.node.name == "select_n" else 0].type.dtype == jnp.float32
    )
    for case, found in computed(both_sides, one_for_each_primitive(takes_floats)):
        if not all(is_close(mixed, 2 * first - 3 * second) for first, second, mixed in found):
            yield f"not linear: {case}"


def wrong_claims_of_copying():
    copies = lambda case: case.node.role in ("view", "move", "choice") and case.node.name != "convert_element_type"
    for case, (result, *_) in computed(whole, one_for_each_primitive(copies)):
        elements = np.concatenate([np.ravel(x).astype(np.float32) for x in operands_of(case)])
        if not np.isin(result[~np.isnan(result)], elements).all():
            yield f"makes new elements: {case}"


@pytest.mark.parametrize("is_elementwise", [True, False])
def test_a_primitive_that_the_table_lacks_is_cut_where_vmap_shows_that_it_can_be(is_elementwise):
    primitive = Primitive("unheard_of")
    primitive.def_abstract_eval(lambda x: x)

    def batching_rule(operands, axes):
        return (primitive.bind(*operands), *axes) if is_elementwise else (lax.map(primitive.bind, *operands), 0)

    jax.interpreters.batching.primitive_batchers[primitive] = batching_rule
    (eqn,) = jax.make_jaxpr(primitive.bind)(jnp.ones((3, 4))).eqns
    assert [x.places for x in groups(eqn)] == [[Factor(axis)] * 2 for axis in range(2) if is_elementwise]
