"""What tracing the loss shows of it, before it runs."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from accumax._grad.loss import Inputs, Loss, Result
from accumax._jaxpr.calls import equations, kind
from accumax._jaxpr.flow import NOTHING, Facts, Flow, dtypes_on_the_way, facts_of_leaves
from accumax._jaxpr.interpreter import Traced, try_trace
from accumax._util.mesh_axes import Axes, as_axes
from accumax._util.trees import Path, PyTree, flatten_named

_POOLING = ("psum", "pmax", "pmin", "all_gather")  # All devices get the same result from these.
_COLLECTIVES = (*_POOLING, "all_to_all", "ppermute", "reduce_scatter")


class Probe(NamedTuple):
    """Of a loss that cannot be traced, because it reads values outside `jit`, the worst is assumed."""

    types: Result
    traced: Traced | None = None  # A function of the batch and of the trained parameters.
    has_float16: bool = True  # On the way from a parameter to the losses, and so on the way of their cotangent.
    has_own_backward_rule: bool = True  # A `custom_vjp`, which need not be linear in its cotangent.
    has_collectives: bool = False

    @classmethod
    def of(cls, loss: Loss, inputs: Inputs) -> "Probe":
        paths, params = list(loss.trained), list(loss.trained.values())

        def call(batch: PyTree, params: Sequence[Array]) -> Result:
            return loss(dict(zip(paths, params, strict=True)), inputs._replace(batch=batch))

        if (traced := try_trace(call, inputs.batch, params)) is None:
            return cls(loss({}, inputs))
        given = facts_of_leaves(inputs.batch) + [frozenset([x.dtype]) for x in params]
        eqns = list(equations(traced.program))
        return cls(
            traced.types,
            traced,
            has_float16=jnp.dtype(jnp.float16) in Flow(traced.program, given, dtypes_on_the_way).outputs[0],
            has_own_backward_rule=any(map(_may_have_own_backward_rule, eqns)),
            has_collectives=any(kind(eqn).startswith(_COLLECTIVES) for eqn in eqns),
        )

    def pooled_aux(self, batch: PyTree, axes: Axes) -> dict[Path, Axes]:
        """Return, for leaves of the aux, the axes along which the loss has itself combined the devices' values."""
        if self.traced is None or not (self.has_collectives and axes):
            return {}

        def transfer(eqn: JaxprEqn, facts: Facts) -> Facts:
            pools = kind(eqn).startswith(_POOLING)
            along = as_axes(eqn.params.get("axes", eqn.params.get("axis_name"))) if pools else ()
            return facts - set(along) | {_Pooled(axis) for axis in along}

        # The name of an axis is the fact that a value differs along it.
        given = facts_of_leaves(batch, *axes)
        flow = Flow(self.traced.program, given + [NOTHING] * (len(self.traced.program.inputs) - len(given)), transfer)
        aux = flatten_named(self.traced.as_results(flow.outputs).aux)[0]
        return {
            path: tuple(x for x in axes if _Pooled(x) in facts and x not in facts)
            for path, facts in aux.items()
            if facts
        }


class _Pooled(NamedTuple):
    axis: Hashable


def _may_have_own_backward_rule(eqn: JaxprEqn) -> bool:
    is_jaxs_own = kind(eqn) in ("RematTraced", "Scan3", "CustomJVPTraced")
    return "custom_vjp" in kind(eqn) or ("_prim" in eqn.params and not is_jaxs_own)
