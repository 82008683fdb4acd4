"""Small losses that each make an array far larger than their inputs. Each returns a loss and its arguments."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.harness import Tree, random_arrays

Problem: TypeAlias = tuple[Callable[[Tree, Tree], tuple[Array, Tree]], Tree, Tree]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def attention(length: int, scanned: bool = True, remat: bool = False) -> Problem:
    """Two layers of causal attention, with a learned bias by distance and dropout, for two sequences."""

    def layer(x: Array, own: tuple[Array, Array, Array]) -> tuple[Array, None]:
        weights, bias, key = own
        q, k, v = jnp.unstack((x @ weights).reshape(*x.shape[:2], 3, 4, -1), axis=2)
        distance = jnp.arange(length)[:, None] - jnp.arange(length)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias[:, jnp.clip(distance, 0, 31)]
        shares = jax.nn.softmax(jnp.where(distance >= 0, scores, -1e9))
        shares *= jax.random.bernoulli(key, 0.9, shares.shape) / 0.9
        return x + jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape), None

    def loss_fn(params: Tree, x: Array) -> tuple[Array, None]:
        step, layers = jax.checkpoint(layer) if remat else layer, (*params, jax.random.split(jax.random.key(0)))
        if scanned:
            x = jax.lax.scan(step, x, layers)[0]
        for own in () if scanned else zip(*layers, strict=True):
            x = step(x, own)[0]
        return jnp.square(x).mean(), None

    *params, x = map(jnp.asarray, random_arrays([(2, 16, 48), (2, 4, 32), (2, length, 16)], 0, 0.5))
    return loss_fn, params, x


def distillation(length: int) -> Problem:
    """A student's capped logits against a teacher's, over a vocabulary of 2,003, with an accuracy."""
    student, teacher, x = map(jnp.asarray, random_arrays([(16, 2003), (16, 2003), (2, length, 16)], 0, 0.5))

    def loss_fn(head: Array, x: Array) -> tuple[Array, Array]:
        own, taught = 30 * jnp.tanh(x @ head / 30), jax.lax.stop_gradient(jnp.sin(x) @ teacher)
        divergence = optax.losses.kl_divergence_with_log_targets(jax.nn.log_softmax(own), jax.nn.log_softmax(taught))
        return divergence.mean(), (own.argmax(axis=-1) == taught.argmax(axis=-1)).mean()

    return loss_fn, student, x


def pairwise_distances(length: int) -> Problem:
    """From each point of a cloud to the nearest of another, and a kernel between all pairs."""

    def loss_fn(transform: Array, clouds: Tree) -> tuple[Array, None]:
        distances = jnp.square((clouds[0] @ transform)[:, :, None] - clouds[1][:, None]).sum(axis=-1)
        return distances.min(axis=2).mean() - jnp.exp(-distances).mean(), None

    transform, *clouds = map(jnp.asarray, random_arrays([(3, 3), (1, length, 3), (1, length, 3)], 0, 1.0))
    return loss_fn, transform, clouds


def contrastive(pairs: int) -> Problem:
    """The n x n logits of in-batch negatives, in both directions."""

    def loss_fn(weights: Tree, views: Tree) -> tuple[Array, None]:
        queries, keys = (jnp.tanh(x @ weights[0]) @ weights[1] for x in views)
        logits, labels = queries @ keys.T, jnp.arange(pairs)
        return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)).mean(), None

    *weights, first, second = map(jnp.asarray, random_arrays([(8, 64), (64, 16), (pairs, 8), (pairs, 8)], 0, 0.3))
    return loss_fn, weights, (first, second)
