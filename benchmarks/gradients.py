"""Gradients inside one step: mining, pieces and `chunked`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import accumax
from benchmarks import workloads
from benchmarks.harness import Jitted, Table, race, random_arrays


def gradient(grad_fn: Any, params: Any, batch: Any) -> Jitted:
    params = jax.device_put(params)
    return Jitted(lambda _, *args: grad_fn(*args), optax.tree.zeros_like(params), params, batch, result=list)


def encode(params: Any, tokens: Array) -> Array:
    """An MLP on each of 32 tokens, then their mean, of unit length."""
    pooled = workloads.mlp(params, tokens).mean(axis=1)
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def info_nce(queries: Array, labels: Array, keys: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(queries @ keys.T / 0.1, labels)


def whole_loss(params: Any, batch: Any) -> Array:
    queries, keys = (encode(params, x) for x in batch)
    return info_nce(queries, jnp.arange(len(keys)), keys).mean()


def chunked_encoder_loss(params: Any, batch: Any) -> Array:
    queries, keys = (accumax.chunked(encode, 64)(params, x) for x in batch)
    return info_nce(queries, jnp.arange(len(keys)), keys).mean()


def chunked_loss(params: Any, batch: Any) -> Array:
    queries, keys = (accumax.chunked(encode, 64)(params, x) for x in batch)
    rows = accumax.chunked(lambda keys, piece: info_nce(*piece, keys), 64)
    return rows(keys, (queries, jnp.arange(len(keys)))).mean()


def run() -> Iterator[Table]:
    params, batch = workloads.mlp_params(), workloads.triplets(10_000)
    mining = {"batch_grad(select=hardest(100))": workloads.mined_grad(), "masked backward pass": workloads.masked_grad}
    contenders = {name: gradient(fn, params, batch) for name, fn in mining.items()}
    yield race("The 100 hardest of 10,000 triplets, three-layer MLP", contenders, rounds=31)

    pieces = {"batch_grad": workloads.pieces_grad(100), "optax.microbatch": workloads.optax_pieces_grad(100)}
    contenders = {name: gradient(fn, params, batch) for name, fn in pieces.items()}
    yield race("All 10,000 triplets, in pieces of 100", contenders, rounds=31)

    losses = {"chunked encoder and logits": chunked_loss, "chunked encoder": chunked_encoder_loss, "whole": whole_loss}
    for size in (256, 4096):
        batch = jax.device_put(random_arrays([(size, 32, 128)] * 2, 2, 1.0))
        contenders = {name: gradient(jax.grad(loss), params, batch) for name, loss in losses.items()}
        yield race(f"InfoNCE on {size:,} pairs, in chunks of 64", contenders, rounds=5)
