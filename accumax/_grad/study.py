"""What tracing a function of a batch shows of it, before it runs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from accumax._jaxpr.calls import equations, is_opaque, kind
from accumax._jaxpr.flow import NOTHING, Facts, Flow, facts_of_leaves
from accumax._jaxpr.interpreter import Program, Traced, as_shape, trace, try_trace, type_of
from accumax._split.forms import Form, Forms
from accumax._split.graph import Node, Value
from accumax._split.plan import downstream
from accumax._util.leading_axis import leading_size
from accumax._util.sharding import Axes, as_axes
from accumax._util.trees import Path, PyTree, flatten_named

_POOLING = ("psum", "pmax", "pmin", "all_gather")  # All devices get the same result from these.


@dataclasses.dataclass(eq=False)
class Study:
    """Of `fn(batch, trained, streams)`. The last are the keys and the state, which differ from call to call.

    Of a function that cannot be traced, because it reads values outside `jit`, nothing is known.
    """

    fn: Callable[[PyTree, PyTree, PyTree], PyTree]
    batch: PyTree
    trained: PyTree
    streams: PyTree

    @functools.cached_property
    def traced(self) -> Traced | None:
        return try_trace(self.fn, self.batch, self.trained, self.streams)

    @functools.cached_property
    def types(self) -> PyTree:
        return self.traced.types if self.traced else self.fn(self.batch, self.trained, self.streams)

    @functools.cached_property
    def has_float16(self) -> bool:
        """Whether that is on the way from a parameter to the first result, and so on the way of its cotangent."""
        if not self.traced:
            return True
        trained = [frozenset([x.dtype]) for x in jax.tree.leaves(self.trained)]
        given = [*facts_of_leaves(self.batch), *trained, *facts_of_leaves(self.streams)]
        return jnp.dtype(jnp.float16) in Flow(self.traced.program, given, _dtypes_on_the_way).outputs[0]

    @functools.cached_property
    def forms(self) -> Forms | None:
        """One example alone would show nothing, since any axis of length 1 may be a broadcast."""
        if not (self.traced and (size := leading_size(self.batch))):
            return None
        program, doubled = (self.traced.program, self._repeated(2)) if size > 1 else map(self._repeated, (2, 4))
        examples, trained = (len(jax.tree.leaves(x)) for x in (self.batch, self.trained))
        return program and Forms(program, doubled, examples, range(examples, examples + trained))

    def _repeated(self, times: int) -> Program | None:
        batch = jax.tree.map(lambda x: as_shape(jax.typeof(x)).update(shape=(times * len(x), *x.shape[1:])), self.batch)
        try:
            traced = trace(self.fn, batch, self.trained, self.streams)
        except Exception:  # It has the batch's size built in. The user's own assertion is as likely as JAX's error.
            return None
        return traced.program if jax.tree.structure(traced.types) == jax.tree.structure(self.types) else None

    def results(self, part: Callable[[PyTree], PyTree]) -> dict[Path, Form]:
        """Return the form of each leaf of a part of the results."""
        if not (self.traced and (forms := self.forms)):
            return {}
        leaves = flatten_named(part(self.traced.as_results(forms.graph.outputs)))[0]
        return {path: forms.of_output(x) for path, x in leaves.items() if isinstance(x, Value)}

    @property
    def form(self) -> Form | None:
        """Of the first result, such as the losses."""
        return self.forms and self.forms.of_output(self.forms.graph.outputs[0])

    @property
    def has_statistics(self) -> bool:
        """Whether the model state, which is the last result, follows the examples as BatchNorm's does."""
        return any(form.kind != "fixed" for form in self.results(lambda x: x[-1]).values())

    @property
    def examples_meet(self) -> bool:
        return self.has_statistics or not all(form.is_separate for form in self.results(lambda x: x[0]).values())

    @property
    def knows_degrees(self) -> bool:
        """Whether a sum can be told from a mean."""
        return self.forms is not None and self.forms.knows_degrees

    def repeated_draw(self, devices_only: bool) -> Node | None:
        """Return a draw for each example that every call would repeat, because its key is the same in all."""
        if not (forms := self.forms):
            return None
        inputs, first = forms.graph.inputs, len(jax.tree.leaves(self.batch))
        own = [*inputs[:first], *inputs[first + len(jax.tree.leaves(self.trained)) :]]
        own += [x.results[0] for x in forms.graph.nodes if devices_only and x.name == "axis_index"]
        differs = downstream(own)
        draws = (x for x in forms.graph.nodes if x.name in ("random_bits", "random_gamma"))
        return next((x for x in draws if x.results[0] in forms.growing and x.results[0] not in differs), None)

    def pooled(self, axes: Axes) -> PyTree:
        """Return, for each result, the axes along which the function has itself combined the devices' values."""
        if not (self.traced and axes):
            return None

        def transfer(eqn: JaxprEqn, facts: Facts) -> Facts:
            pools = kind(eqn).startswith(_POOLING)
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
            is_jaxs_own = kind(eqn) in ("RematTraced", "Scan3", "CustomJVPTraced")
            return "custom_vjp" in kind(eqn) or ("_prim" in eqn.params and not is_jaxs_own)

        return not self.traced or any(map(may_have, equations(self.traced.program)))

    @property
    def has_collectives(self) -> bool:
        names = (*_POOLING, "all_to_all", "ppermute", "reduce_scatter")
        return bool(self.traced) and any(kind(eqn).startswith(names) for eqn in equations(self.traced.program))


class _Pooled(NamedTuple):
    axis: Hashable


def _dtypes_on_the_way(eqn: JaxprEqn, dtypes: Facts) -> Facts:
    """Collect the floating dtypes that a differentiable value passes through. A value that has none is a constant."""
    results = {x.dtype for x in map(type_of, eqn.outvars) if jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)}
    if not dtypes or kind(eqn) == "stop_gradient" or not (results or eqn.effects):
        return NOTHING
    return dtypes | results | ({jnp.dtype(jnp.float16)} if is_opaque(eqn) else NOTHING)
