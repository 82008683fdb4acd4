"""What tracing a function of a batch shows of it, before it runs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from accumax._forms.algebra import Flaw, Form
from accumax._forms.linearity import is_linear_in_first_input
from accumax._forms.loss_scale import loss_scales
from accumax._forms.means import Mean
from accumax._forms.program import BatchProgram, Signature
from accumax._jaxpr.calls import CUSTOM_DERIVATIVES, bodies, equations, is_opaque, name_of
from accumax._jaxpr.flow import NOTHING, Facts, Flow, facts_of_leaves
from accumax._jaxpr.interpreter import Program, Rule, Traced, as_shape, run, trace, try_trace, type_of
from accumax._split.building import graph_of
from accumax._split.graph import Value
from accumax._util.checks import is_traced, is_users_file
from accumax._util.leading_axis import leading_size
from accumax._util.sharding import Axes, as_axes
from accumax._util.trees import Argument, Path, PyTree, flatten_named, is_array

_POOLING = ("psum", "pmax", "pmin", "all_gather")  # All devices get the same result from these.

Function: TypeAlias = Callable[[PyTree, PyTree, PyTree, Sequence[Argument]], PyTree]
"""Of a batch, the trained parameters, the keys and the state, and further arguments. It returns the new state last."""


class Output(NamedTuple):
    """One leaf of what the function returns."""

    value: Value
    form: Form
    mean: Mean | Flaw
    has_examples_first: bool


def is_per_example(x: PyTree, size: int, output: Output | None) -> bool:
    """Tell a result with a row for each example from a statistic that happens to be as long as the batch."""
    return jnp.shape(x)[:1] == (size,) and (not output or output.has_examples_first or output.form.is_fixed)


@dataclasses.dataclass(eq=False)
class Study:
    """Of a function that cannot be traced, because it reads values outside `jit`, nothing is known."""

    fn: Function
    batch: PyTree
    trained: PyTree
    streams: PyTree  # The keys and the state, which differ from call to call.
    args: Sequence[Argument]
    axes: Axes

    @functools.cached_property
    def traced(self) -> Traced | None:
        return try_trace(self._with(self.args), self.batch, self.trained, self.streams)

    @functools.cached_property
    def types(self) -> PyTree:
        return self.traced.types if self.traced else self.fn(self.batch, self.trained, self.streams, self.args)

    def _with(self, args: Sequence[Argument]) -> Callable[[PyTree, PyTree, PyTree], PyTree]:
        return lambda batch, trained, streams: self.fn(batch, trained, streams, args)

    def takes(self, inputs: PyTree) -> bool:
        """Return whether the function has been traced for a batch, parameters and streams of just these types."""
        own, given = (jax.tree.flatten(x) for x in ((self.batch, self.trained, self.streams), inputs))
        is_alike = own[1] == given[1] and list(map(jax.typeof, own[0])) == list(map(jax.typeof, given[0]))
        return is_alike and self.traced is not None

    def run(self, inputs: PyTree, replaced: Mapping[int, PyTree], rule: Rule) -> PyTree:
        """Run what was traced, with other arrays for the constants that have these `id`s."""
        assert self.traced
        constants = {var: replaced.get(id(x), x) for var, x in self.traced.program.constants.items()}
        program = dataclasses.replace(self.traced.program, constants=constants)
        return self.traced.as_results(run(program, jax.tree.leaves(inputs), rule))

    @functools.cached_property
    def has_users_rules(self) -> bool:
        """Whether the user has written a custom derivative. JAX traces such a rule only when it differentiates.

        If the rule closes over a value of the loss, that must happen in the trace that made the value.
        """
        custom = (x for x in equations(self.traced.program) if name_of(x) in CUSTOM_DERIVATIVES) if self.traced else ()
        return any(is_users_file(body.source_file) for eqn in custom for body in bodies(eqn)[:1])

    @functools.cached_property
    def has_float16(self) -> bool:
        """Whether that is on the way from a parameter to the first result, and so on the way of its cotangent."""
        if not self.traced:
            return True
        trained = [frozenset([x.dtype]) for x in jax.tree.leaves(self.trained)]
        given = [*facts_of_leaves(self.batch), *trained, *facts_of_leaves(self.streams)]
        return jnp.dtype(jnp.float16) in Flow(self.traced.program, given, _dtypes_on_the_way).outputs[0]

    def loss_scale(self, batch: PyTree, streams: PyTree) -> Array:
        """Return the largest scalar that the function multiplies its first result by, and at least 1."""
        assert self.traced
        graph = graph_of(self.traced.program)
        examples, trained = (len(jax.tree.leaves(x)) for x in (self.batch, self.trained))
        inputs = jax.tree.leaves((batch, self.trained, streams))
        scales = loss_scales(graph, graph.inputs[:examples], graph.inputs[examples : examples + trained], inputs)
        largest = jnp.nanmax(jnp.append(scales, 1))
        # A collective adds up the cotangents of all devices, so they must all be scaled alike.
        return lax.pmax(largest, self.axes) if self.axes and self.has_collectives else largest

    @functools.cached_property
    def program(self) -> BatchProgram | None:
        """The function's program, if it has a batch to read it by.

        One example alone would show nothing, since any axis of length 1 may be a broadcast. It is read for two.
        """
        if not (self.traced and (size := leading_size(self.batch))):
            return None
        times = 1 if size > 1 else 2
        if not (program := self.traced.program if size > 1 else self._repeated(2, self._arguments_of_one_row())):
            return None
        examples, trained, states = (len(jax.tree.leaves(x)) for x in (self.batch, self.trained, self.types[-1]))

        def doubled() -> Program | None:
            assert self.program
            return self._repeated(2 * times, self.program.per_example_constants() if size > 1 else [])

        return BatchProgram(program, Signature(examples, trained, states, self.axes, self._is_data), doubled)

    def _is_data(self, constant: PyTree) -> bool:
        if is_traced(constant) or any(constant is x for x in jax.tree.leaves(self.args)):
            return True
        return jnp.issubdtype(constant.dtype, jnp.floating) and bool(np.isnan(np.asarray(constant)).any())

    def _arguments_of_one_row(self) -> list[PyTree]:
        return [x for x in jax.tree.leaves(self.args) if is_array(x) and x.shape[:1] == (1,)]

    def _repeated(self, times: int, per_example: Sequence[PyTree]) -> Program | None:
        """Trace the function for a batch that is so many times as long, as are these of its further arguments."""

        def longer(x: PyTree) -> jax.ShapeDtypeStruct:
            return as_shape(jax.typeof(x)).update(shape=(times * len(x), *x.shape[1:]))

        try:
            longer_arguments = {id(x): jnp.concatenate([x] * times) for x in per_example}
            args = jax.tree.map(lambda x: longer_arguments.get(id(x), x), self.args) if per_example else self.args
            traced = trace(self._with(args), jax.tree.map(longer, self.batch), self.trained, self.streams)
        except Exception:  # It has the batch's size built in. The user's own assertion is as likely as JAX's error.
            return None
        return traced.program if jax.tree.structure(traced.types) == jax.tree.structure(self.types) else None

    def outputs(self, part: Callable[[PyTree], PyTree]) -> dict[Path, Output]:
        """Return what is known of each leaf of a part of the results."""
        if not (self.traced and (program := self.program)):
            return {}
        leaves = flatten_named(part(self.traced.as_results(program.graph.outputs)))[0]
        return {
            path: Output(x, program.form(x), program.mean(x), program.has_examples_first(x))
            for path, x in leaves.items()
            if isinstance(x, Value)
        }

    @functools.cached_property
    def loss(self) -> Output | None:
        """The first result, as it is in a call whose model takes its batch statistics over that call alone."""
        if not (program := self.program):
            return None
        value = program.graph.outputs[0]
        return Output(value, program.form_in_a_call(value), program.mean(value), program.has_examples_first(value))

    @property
    def has_statistics(self) -> bool:
        """Whether the model state follows the examples, as BatchNorm's does."""
        return not all(x.form.is_fixed for x in self.outputs(lambda x: x[-1]).values())

    @property
    def examples_meet(self) -> bool:
        return self.has_statistics or not all(x.form.is_separate for x in self.outputs(lambda x: x[0]).values())

    def pooled(self) -> PyTree:
        """Return, for each result, the axes along which the function has itself combined the devices' values."""
        if not (self.traced and (axes := self.axes)):
            return None

        def transfer(eqn: JaxprEqn, facts: Facts) -> Facts:
            pools = name_of(eqn).startswith(_POOLING)
            along = as_axes(eqn.params.get("axes", eqn.params.get("axis_name"))) if pools else ()
            return facts - set(along) | {_Pooled(axis) for axis in along}

        # The name of an axis is the fact that a value differs along it.
        given = facts_of_leaves(self.batch, *axes) + facts_of_leaves((self.trained, self.streams))
        found = Flow(self.traced.program, given, transfer).outputs
        return self.traced.as_results(
            [frozenset(x for x in axes if _Pooled(x) in facts and x not in facts) for facts in found]
        )

    @property
    def has_own_backward_rule(self) -> bool:
        """Whether there may be a `custom_vjp`, which need not be linear in its cotangent."""

        def may_have(eqn: JaxprEqn) -> bool:
            is_jaxs_own = name_of(eqn) in ("RematTraced", "Scan3", "CustomJVPTraced")
            return "custom_vjp" in name_of(eqn) or ("_prim" in eqn.params and not is_jaxs_own)

        return not self.traced or any(map(may_have, equations(self.traced.program)))

    @functools.cached_property
    def has_linear_backward_pass(self) -> bool:
        """Whether a multiple of the cotangent is sure to give that multiple of the gradient."""

        def backward(cotangent: PyTree, batch: PyTree, trained: PyTree, streams: PyTree) -> PyTree:
            return jax.vjp(lambda x: self.fn(batch, x, streams, self.args)[0], trained)[1](cotangent)

        if not self.has_own_backward_rule:
            return True
        traced = self.traced and try_trace(backward, self.types[0], self.batch, self.trained, self.streams)
        return traced is not None and is_linear_in_first_input(traced.program)

    @property
    def has_collectives(self) -> bool:
        names = (*_POOLING, "all_to_all", "ppermute", "reduce_scatter")
        return bool(self.traced) and any(name_of(eqn).startswith(names) for eqn in equations(self.traced.program))


class _Pooled(NamedTuple):
    axis: Hashable


def _dtypes_on_the_way(eqn: JaxprEqn, dtypes: Facts) -> Facts:
    """Collect the floating dtypes that a differentiable value passes through. A value that has none is a constant."""
    results = {x.dtype for x in map(type_of, eqn.outvars) if jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)}
    if not dtypes or name_of(eqn) == "stop_gradient" or not (results or eqn.effects):
        return NOTHING
    return dtypes | results | ({jnp.dtype(jnp.float16)} if is_opaque(eqn) else NOTHING)
