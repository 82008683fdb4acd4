"""`chunked`: an encoder in rematerialised microbatches."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from accumax._grad.devices import device_keys, on_each_device
from accumax._grad.each import check_per_example, check_repeatable, key_argument, leaves_that_grow
from accumax._grad.model_state import check_counters, next_state, own_state, shared_state
from accumax._jaxpr.calls import equations, kind
from accumax._jaxpr.interpreter import trace
from accumax._split.microbatches import Microbatch, Microbatches, Outputs
from accumax._util.checks import check_function, is_traced, static_count, warn
from accumax._util.dtypes import is_inexact, is_narrow, widen
from accumax._util.leading_axis import batch_size
from accumax._util.mesh_axes import AxisName, as_axes, vary
from accumax._util.trees import Argument, PyTree, describe_all, flatten_named, is_absent

as_plain_call = jax.make_user_context(False)
"""Under `as_plain_call(True)`, `chunked(fn)` is `fn`. Unlike a context variable, it reaches a `jit` that was traced."""


def chunked(
    fn: Callable[..., PyTree], size: int, *, has_state: bool = False, axis_name: AxisName | None = None
) -> Callable[..., PyTree]:
    """Run `fn` on `size` examples at a time, and keep none of its activations for the backward pass.

    Use it for the encoder of a loss that couples the batch, such as InfoNCE, or for the output layer of a language
    model, whose "examples" are then the tokens. The loss still sees every example, so its gradient is exact; the price
    is a second forward pass. Under plain `jax.grad`, each call keeps a sum of its whole gradient, so join the inputs of
    one encoder into one call.

    Args:
        fn: `fn(params, batch, *args)`, which returns a pytree of per-example arrays.
        size: The most examples in a microbatch.
        has_state: `fn` takes `state=` and returns `(outputs, state)`. The state is carried from microbatch to
            microbatch, and the second pass does not change it again.
        axis_name: The mesh axis that the batch is sharded along. The gradient is then reduced over devices once, not
            after every microbatch, and `size` counts one device's examples.

    Returns:
        A function `(params, batch, *args, key=None, state=None)` that returns what `fn` would. If `key` is given,
        each microbatch gets a `key=` of its own, the same in both passes.

    References:
        Gao et al., [Scaling Deep Contrastive Learning Batch Size under Memory Limited
        Setup](https://arxiv.org/abs/2101.06983), 2021.

    Examples:
        >>> encode = chunked(lambda w, x: x @ w, size=4)
        >>> encode(jnp.ones((3, 2)), jnp.ones((10, 3))).shape
        (10, 2)
    """
    check_function("fn", fn, "fn(params, batch, *args)")
    size, axes = static_count("size", size), as_axes(axis_name)

    @jax.named_scope("accumax.chunked")
    def on_device(batch: PyTree, shared: PyTree) -> tuple[PyTree, PyTree]:
        params, args, key, old_state = shared
        # Unmarked, their gradient would be summed over devices after every microbatch.
        params, args = jax.tree.map(lambda x: vary(x, axes) if is_traced(x) and is_inexact(x) else x, (params, args))
        batch, key, state = jax.tree.map(jnp.asarray, batch), device_keys(key, axes), own_state(old_state, axes, batch)
        microbatches = Microbatches.of(batch, batch_size(batch), size)
        check_repeatable(microbatches, axes, params, args)

        def encode(part: PyTree, keywords: dict[str, PyTree], state: PyTree) -> tuple[PyTree, PyTree]:
            result = fn(params, part, *args, **keywords, **({"state": state} if has_state else {}))
            if has_state and not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError(f"fn returned {jax.tree.structure(result)}. With has_state, return (outputs, state).")
            return result if has_state else (result, None)

        def arguments(microbatch: Microbatch, state: PyTree) -> tuple[PyTree, dict[str, PyTree], PyTree]:
            return microbatch.of(batch), key_argument(microbatch.own(key)), state

        # The microbatches' gradients add up in the dtype that the loop sees, so it must not see half precision.
        # Tracing finds all that could be differentiated: the parameters, the arguments and what `fn` closes over.
        samples = {n: microbatches.first._replace(size=n) for n in microbatches.sizes()}
        traced = {n: trace(encode, *arguments(x, state)) for n, x in samples.items()}
        for n, x in traced.items():
            check_per_example("The result of fn", x.types[0], n, "Reduce over examples outside chunked.")
        if axes:
            check_counters(traced[microbatches.first.size], batch)
        outputs, (part, *others) = traced[microbatches.first.size].types[0], arguments(microbatches.first, state)
        if microbatches.number > 1 and len(jax.tree.leaves(outputs)) > 1:
            _check_all_grow(lambda part: encode(part, *jax.tree.map(lambda x: x, others))[0], part, outputs)
        encoders = {n: x.closure_converted() for n, x in traced.items()}
        widened = {id(x): widen(x) for x in jax.tree.leaves(encoders) if is_traced(x) and is_narrow(x)}

        def narrowed(x: Array) -> Array:
            return _with_tangent_of(widened[id(x)], x) if id(x) in widened else x

        def body(state: PyTree, microbatch: Microbatch) -> tuple[PyTree, Outputs]:
            def run(state: PyTree) -> tuple[PyTree, PyTree]:
                return jax.tree.map(narrowed, encoders[microbatch.size])(*arguments(microbatch, state))

            outputs, new_state = jax.checkpoint(run)(state)
            return next_state(new_state, state), Outputs(outputs)

        state, (outputs, _) = microbatches.scan(body, state)
        if axes and has_state:
            state = shared_state(state, old_state, jnp.ones(()), jnp.asarray(jax.lax.axis_size(axes)), axes)
        return outputs, state

    def apply(params: PyTree, batch: PyTree, *args: Argument, key: PyTree = None, state: PyTree = None) -> PyTree:
        if state is not None and not has_state:
            raise ValueError("state= would not reach fn. Give chunked has_state=True, or leave state out.")
        if as_plain_call.value:
            plain = functools.partial(fn, params, batch, *args, **key_argument(key))
            traced = trace(lambda: plain(**({"state": jax.tree.map(lambda x: x, state)} if has_state else {})))
            if not any(kind(eqn) == "random_bits" for eqn in equations(traced.program)):
                return plain(**({"state": state} if has_state else {}))
            warn(
                "A function inside chunked draws random numbers, which would differ in a plain call, so check_exact "
                "cannot see whether its examples see each other. Turn dropout off to check that too."
            )
        shared = params, args, key, state
        outputs, state = on_each_device(on_device, axes, batch_size(batch), batch, shared, (True, False))
        return (outputs, state) if has_state else outputs

    return apply


def _check_all_grow(fn: Callable[[PyTree], PyTree], batch: PyTree, outputs: PyTree) -> None:
    """Refuse statistics beside the outputs, which pass for per-example where one of their sizes is the chunk's."""
    grown = leaves_that_grow(fn, batch, outputs)
    leaves = [path for path, x in flatten_named(outputs)[0].items() if not is_absent(x)]
    if grown is not None and (fixed := [path for path in leaves if path not in grown]):
        raise ValueError(
            f"{describe_all(fixed, 'The result of fn')} has the same shape for any number of examples, so it is not "
            "per-example. If it is the model's state, return (outputs, state), with has_state=True."
        )


@jax.custom_jvp
def _with_tangent_of(wide: Array, x: Array) -> Array:
    """Return `x`, but give its gradient to `wide`, a float32 copy. Nothing reads that copy, so it is never made."""
    return x


_with_tangent_of.defjvp(lambda primals, tangents: (primals[1], tangents[0].astype(primals[1].dtype)))
