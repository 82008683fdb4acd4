"""`chunked`: a function in microbatches, of which the backward pass keeps no activation."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from accumax._grad.calling import InTurn, calling_for, calls_of, for_each_call
from accumax._grad.devices import device_keys, next_state, on_each_device, own_state, shared_state
from accumax._grad.loss import key_argument
from accumax._grad.refusals import check_repeatable
from accumax._grad.study import Study, is_per_example
from accumax._jaxpr.interpreter import trace
from accumax._split.graph import at_line
from accumax._split.microbatch import microbatch
from accumax._split.slicing import Microbatch, Microbatches, Outputs
from accumax._util.checks import check_choice, check_function, is_traced, static_count
from accumax._util.dtypes import is_inexact, is_narrow, widen
from accumax._util.leading_axis import batch_size
from accumax._util.sharding import Axes, AxisName, are_unbound, as_axes, vary
from accumax._util.trees import Argument, PyTree, describe, flatten_named, is_absent

as_plain_call = jax.make_user_context(False)
"""Under `as_plain_call(True)`, `chunked(fn)` is `fn`. Unlike a context variable, it reaches a `jit` that was traced."""


def chunked(
    fn: Callable[..., PyTree],
    size: int,
    *,
    has_state: bool = False,
    axis_name: AxisName | None = None,
    exact: bool = True,
) -> Callable[..., PyTree]:
    """Run `fn` on `size` examples at a time, and keep none of its activations for the backward pass.

    It returns what `fn` would, whatever `fn` does, as `microbatch` does. Use it for one part of a loss that has
    examples of its own, such as the output layer of a language model, whose "examples" are the tokens. The price is a
    second forward pass. Under plain `jax.grad`, each call keeps a sum of its whole gradient, so join the inputs of one
    encoder into one call.

    Args:
        fn: `fn(params, batch, *args)`.
        size: The most examples in a microbatch.
        has_state: `fn` takes `state=` and returns `(outputs, state)`.
        axis_name: The mesh axis that the batch is sharded along. The gradient is then reduced over devices once, not
            after every microbatch, and `size` counts one device's examples. The outputs must be per-example.
        exact: With False, each microbatch is a batch of its own, as many layers of BatchNorm need. It gets its own
            `key=` and the state of the one before, the same in both passes. The outputs must be per-example.

    Returns:
        A function `(params, batch, *args, key=None, state=None)`. If `key` is given, `fn` gets it as `key=`.

    References:
        Gao et al., [Scaling Deep Contrastive Learning Batch Size under Memory Limited
        Setup](https://arxiv.org/abs/2101.06983), 2021.

    Examples:
        >>> encode = chunked(lambda w, x: x @ w, size=4)
        >>> encode(jnp.ones((3, 2)), jnp.ones((10, 3))).shape
        (10, 2)
    """
    check_function("fn", fn, "fn(params, batch, *args)")
    check_choice("exact", exact, (True, False))
    size, axes, calling = static_count("size", size), as_axes(axis_name), calling_for(exact)

    def with_state(params: PyTree, batch: PyTree, args: Sequence[Argument], key: PyTree, state: PyTree) -> PyTree:
        result = fn(params, batch, *args, **key_argument(key), **({"state": state} if has_state else {}))
        if has_state and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"fn returned {jax.tree.structure(result)}. With has_state, return (outputs, state).")
        return result if has_state else (result, None)

    @jax.named_scope("accumax.chunked")
    def on_device(batch: PyTree, shared: PyTree, on_all_devices: bool) -> tuple[PyTree, PyTree]:
        params, args, key, old_state = shared
        if axes:  # Unmarked, their gradient would be summed over devices after every microbatch.
            params, args = jax.tree.map(functools.partial(_own_if_differentiated, axes=axes), (params, args))
        batch, key, state = jax.tree.map(jnp.asarray, batch), device_keys(key, axes), own_state(old_state, axes, batch)
        calls = calls_of(calling, batch, size)

        def for_study(batch: PyTree, _: PyTree, streams: PyTree, args: Sequence[Argument]) -> tuple[PyTree, PyTree]:
            return with_state(params, batch, args, *streams)

        if axes or not exact:
            study = Study(for_study, calls.first.of(batch), (), (key, state), args, axes)
            check_repeatable(study, params, in_a_loop=calls.number > 1, on_all_devices=on_all_devices)
            may_meet = not exact or not on_all_devices or study.has_statistics or study.has_collectives
            _check_outputs(study, may_meet)
        run = microbatch(with_state, 1, size) if exact else functools.partial(_in_turn, with_state, calls)
        outputs, state = run(params, batch, args, key, state)
        if axes and has_state:
            state = shared_state(state, old_state, jnp.ones(()), jnp.asarray(jax.lax.axis_size(axes)), axes)
        return outputs, state

    def apply(params: PyTree, batch: PyTree, *args: Argument, key: PyTree = None, state: PyTree = None) -> PyTree:
        if state is not None and not has_state:
            raise ValueError("state= would not reach fn. Give chunked has_state=True, or leave state out.")
        if as_plain_call.value:
            outputs, state = with_state(params, batch, args, key, state)
        else:
            run = functools.partial(on_device, on_all_devices=are_unbound(axes))
            outputs, state = on_each_device(
                run, axes, batch_size(batch), batch, (params, args, key, state), (True, False)
            )
        return (outputs, state) if has_state else outputs

    return apply


def _check_outputs(study: Study, may_meet: bool) -> None:
    """Refuse outputs that cannot be joined from those of separate calls."""
    size, outputs = batch_size(study.batch), study.outputs(lambda x: x[0])
    for path, x in flatten_named(study.types[0])[0].items():
        name, output = describe(path, "The result of fn"), outputs.get(path)
        if not is_absent(x) and not is_per_example(x, size, output):
            raise ValueError(
                f"{name} has shape {jnp.shape(x)} for {size} examples, and is not per-example. Leave axis_name and "
                "exact=False out; or, if it is the model's state, return (outputs, state), with has_state=True."
            )
        if output and not may_meet and (output.form.flaw or not output.form.is_separate):
            line = at_line(output.form.flaw and output.form.flaw.node)
            raise ValueError(
                f"The examples of fn meet{line}, and with axis_name each would see only those of its "
                "own device. Leave axis_name out, or pass exact=False."
            )


def _own_if_differentiated(x: PyTree, axes: Axes) -> PyTree:
    return vary(x, axes) if is_traced(x) and is_inexact(x) else x


def _in_turn(
    fn: Callable[..., tuple[PyTree, PyTree]],
    calls: Microbatches,
    params: PyTree,
    batch: PyTree,
    args: Sequence[Argument],
    key: PyTree,
    state: PyTree,
) -> tuple[PyTree, PyTree]:
    """Call `fn` for each microbatch, under a checkpoint.

    The microbatches' gradients add up in the dtype that the loop sees, so it must not see half precision. Tracing finds
    all that could be differentiated: the parameters, the arguments and what `fn` closes over.
    """

    def traced_for(size: int) -> Partial:
        sample = calls.first._replace(size=size).of(batch)
        return trace(lambda batch, *streams: fn(params, batch, args, *streams), sample, key, state).closure_converted()

    functions = {size: traced_for(size) for size in calls.sizes()}
    widened = {id(x): widen(x) for x in jax.tree.leaves(functions) if is_traced(x) and is_narrow(x)}

    def narrowed(x: Array) -> Array:
        return _with_tangent_of(widened[id(x)], x) if id(x) in widened else x

    def body(state: PyTree, _: None, key: PyTree, call: Microbatch) -> tuple[PyTree, Outputs]:
        def run(state: PyTree) -> tuple[PyTree, PyTree]:  # It cuts the batch itself, so that no part of it is kept.
            return jax.tree.map(narrowed, functions[call.size])(call.of(batch), key, state)

        outputs, new_state = jax.checkpoint(run)(state)
        return next_state(new_state, state), Outputs(outputs)

    state, (outputs, _) = for_each_call(InTurn(), calls, body, state, None, key)
    return outputs, state


@jax.custom_jvp
def _with_tangent_of(wide: Array, x: Array) -> Array:
    """Return `x`, but give its gradient to `wide`, a float32 copy. Nothing reads that copy, so it is never made."""
    return x


_with_tangent_of.defjvp(lambda primals, tangents: (primals[1], tangents[0].astype(primals[1].dtype)))
