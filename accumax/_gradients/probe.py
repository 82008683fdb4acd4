"""What tracing the loss shows of it, before it runs."""

from typing import NamedTuple

import jax.numpy as jnp

from accumax._gradients.loss import Inputs, Loss, Result
from accumax._jaxprs.flow import Flow, dtypes_on_the_way, facts_of_leaves
from accumax._jaxprs.nested import equations, kind
from accumax._jaxprs.tracing import Traced, try_trace

_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "ppermute", "reduce_scatter")
_JAXS_OWN_RULES = ("RematTraced", "Scan3", "CustomJVPTraced")


class Probe(NamedTuple):
    types: Result
    has_float16: bool  # On the way from a parameter to the losses, and so on the way of their cotangent.
    has_own_backward_rule: bool  # A `custom_vjp`, which need not be linear in its cotangent.
    has_collectives: bool
    traced: Traced | None  # A function of the batch and the trained parameters, in that order.

    @classmethod
    def of(cls, loss: Loss, inputs: Inputs) -> "Probe":
        traced = try_trace(
            lambda batch, trained: loss(dict(zip(loss.trained, trained, strict=True)), inputs._replace(batch=batch)),
            inputs.batch,
            list(loss.trained.values()),
        )
        if traced is None:  # It can only be run, and the worst assumed.
            return cls(
                loss({}, inputs), has_float16=True, has_own_backward_rule=True, has_collectives=False, traced=None
            )
        given = facts_of_leaves(inputs.batch) + [frozenset([x.dtype]) for x in loss.trained.values()]
        dtypes = Flow(traced.program, given, dtypes_on_the_way).outputs[0]
        eqns = list(equations(traced.program))
        return cls(
            traced.types,
            has_float16=jnp.dtype(jnp.float16) in dtypes,
            has_own_backward_rule=any(
                "custom_vjp" in kind(eqn) or ("_prim" in eqn.params and kind(eqn) not in _JAXS_OWN_RULES)
                for eqn in eqns
            ),
            has_collectives=any(kind(eqn).startswith(_COLLECTIVES) for eqn in eqns),
            traced=traced,
        )
