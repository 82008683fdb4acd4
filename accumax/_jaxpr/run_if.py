"""`run_if`: a branch that does not copy its operands."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from accumax._jaxpr.interpreter import trace, type_of
from accumax._util.checks import is_traced
from accumax._util.sharding import in_memory_of, is_on_host

Carry = TypeVar("Carry")


def run_if(run: Array | bool, fn: Callable[[Carry], Carry], carry: Carry, *, select: bool = False) -> Carry:
    """Return `fn(carry) if run else carry`. `fn` must keep the types of its argument.

    With `select` there is no branch: `fn` always runs, and its result is dropped unless `run`.
    """
    if not is_traced(run):  # Outside `jit`, a loop would be compiled anew on every call.
        return fn(carry) if run else carry
    # A custom_jvp must get all that is differentiated as arguments, so `fn` may not stay a closure.
    traced = trace(fn, carry)
    results = traced.as_results(list(map(type_of, traced.program.outputs)))
    if any(map(is_on_host, jax.tree.leaves(results))):
        # A choice between two host arrays would bring both to the device on every call. And a state that has been
        # restored onto the device must go back before the loop, whose carry cannot change its place.
        select, carry = False, jax.tree.map(in_memory_of, carry, results)
        traced = trace(fn, carry)
    return (_select if select else _loop)(jnp.asarray(run), traced.closure_converted(), carry)


def _while(run: Array, fn: Callable[[Carry], Carry], carry: Carry) -> Carry:
    # lax.cond copies every operand, since XLA cannot tell which branch owns the buffers. A while loop owns its carry,
    # so a loop of zero or one trip updates it in place.
    return lax.while_loop(lambda x: x[0], lambda x: (jnp.zeros_like(x[0]), fn(x[1])), (run, carry))[1]


@jax.custom_jvp
def _select(run: Array, fn: Partial, carry: Carry) -> Carry:
    return jax.tree.map(lambda new, old: jnp.where(run, new, old), fn(carry), carry)


def _jvp(primals: tuple[Array, Partial, Carry], tangents: tuple[Array, Partial, Carry]) -> tuple[Carry, Carry]:
    # A while loop has no reverse mode, and a select would pass on the NaN derivatives of the result that it drops.
    def branch(fn: Partial, carry: Carry) -> Carry:
        return lax.cond(primals[0], lambda fn, carry: fn(carry), lambda _, carry: carry, fn, carry)

    return jax.jvp(branch, primals[1:], tangents[1:])


_loop = jax.custom_jvp(_while)
_loop.defjvp(_jvp)
_select.defjvp(_jvp)
