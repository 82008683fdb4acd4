"""Ways to write one training step of the transformer, each as `(params, opt_state, batch) -> (params, opt_state)`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import accumax
from benchmarks import transformer
from benchmarks.harness import Tree, update_step

Loss = Callable[[Tree, transformer.Batch], Array]


class Training(NamedTuple):
    tx: optax.GradientTransformation
    step: Callable[..., tuple[Tree, optax.OptState]]


def stock_adamw() -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-5))


def own_adamw(**options: Tree) -> optax.GradientTransformation:
    # With the default eps, the rounding of a gradient near 0 would decide the sign of its update.
    return optax.chain(accumax.clip_by_global_norm(1.0), accumax.adamw(1e-3, eps=1e-5, **options))


def plain_loop(tx: optax.GradientTransformation, grad_fn: Callable[[Tree, transformer.Batch], Tree]) -> Training:
    return Training(tx, lambda params, state, batch: update_step(tx)((params, state), grad_fn(params, batch)))


def whole_batch(tx: optax.GradientTransformation, loss: Loss = transformer.mean_loss) -> Training:
    return plain_loop(tx, jax.grad(loss))


def optax_microbatch(tx: optax.GradientTransformation, size: int, loss: Loss = transformer.mean_loss) -> Training:
    """This is a mean of means, so it equals the others only on a batch with no padding."""
    return plain_loop(tx, optax.microbatch(jax.grad(loss), 1, size, optax.microbatching.AccumulationType.MEAN))


def with_refs(tx: optax.GradientTransformation, size: int, loss: Loss = transformer.mean_loss) -> Training:
    """JAX's own way to add a gradient in place: the backward pass writes to a ref for each parameter."""

    def grad_fn(params: Tree, batch: transformer.Batch) -> Tree:
        sums = jax.tree.map(lambda x: jax.new_ref(jnp.zeros_like(x)), params)

        def add(_: None, part: transformer.Batch) -> tuple[None, None]:
            share = transformer.real_tokens(part) / transformer.real_tokens(batch)
            jax.vjp(lambda params: loss(params, part), params)[1].with_refs(sums)(share)
            return None, None

        jax.lax.scan(add, None, jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch))
        return jax.tree.map(jax.freeze, sums)

    return plain_loop(tx, grad_fn)


def decorated(
    tx: optax.GradientTransformation, size: int, loss: Loss = transformer.mean_loss, **options: Tree
) -> Training:
    """The step for the whole batch, unchanged, with the one line above it."""
    return Training(tx, accumax.microbatch(whole_batch(tx, loss).step, 2, size, **options))


def gradients(size: int | None, loss: Loss = transformer.mean_loss, **options: object) -> Callable[..., Tree]:
    return accumax.batch_grad(loss, microbatch_size=size, **options)


def fused(
    tx: optax.GradientTransformation, size: int | None, loss: Loss = transformer.mean_loss, **options: object
) -> Training:
    step = accumax.make_step(gradients(size, loss, **options), tx)
    return Training(tx, lambda *args: step(*args)[:2])


FLOAT32_LOSS = functools.partial(transformer.mean_loss, dtype=jnp.float32)
"""A CPU has no quick bfloat16."""
