"""The remedies for a language model, one after another, and what each costs in time."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import accumax
from benchmarks import training, transformer
from benchmarks.harness import Jitted, Table, peak_bytes, race, sized
from benchmarks.language_model import Head, LanguageModel
from benchmarks.training import Training, own_adamw, stock_adamw


class Way(NamedTuple):
    training: Training
    dtype: DTypeLike = jnp.float32  # Of the parameters.
    is_exact: bool = True  # It rounds nothing that plain Optax does not.


def tiled(head: Head, size: int) -> Head:
    """An output layer in chunks, as it is written without accumax."""

    def by_map(table: Array, tokens: tuple[Array, Array]) -> Array:
        chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), tokens)
        return jax.lax.map(jax.checkpoint(functools.partial(head, table)), chunks).ravel()

    return by_map


def ways(model: LanguageModel, chunk: int) -> dict[str, Way]:
    """All differentiate one sequence at a time. Each of accumax's rows adds a remedy to the one before it."""
    by_hand = dataclasses.replace(model, checkpoint=True).mean_loss
    in_chunks = functools.partial(model.mean_loss, head=accumax.chunked(model.head, chunk))
    fused = functools.partial(training.fused, size=1, loss=in_chunks, remat=True)
    small = own_adamw(state_bits=8)
    return {
        "optax.microbatch": Way(training.optax_microbatch(stock_adamw(), 1, model.mean_loss)),
        "and jax.checkpoint around each layer": Way(training.optax_microbatch(stock_adamw(), 1, by_hand)),
        "and the output layer tiled by lax.map": Way(
            training.optax_microbatch(stock_adamw(), 1, functools.partial(by_hand, head=tiled(model.head, chunk)))
        ),
        "make_step": Way(training.fused(own_adamw(), 1, model.mean_loss)),
        "and remat=True": Way(training.fused(own_adamw(), 1, model.mean_loss, remat=True)),
        "and the output layer in chunked": Way(fused(own_adamw())),
        "and 8-bit moments": Way(fused(small), is_exact=False),
        "and bfloat16 weights": Way(fused(accumax.stochastic_rounding(small)), jnp.bfloat16, False),
        "and a bfloat16 sum": Way(
            fused(accumax.stochastic_rounding(small), accumulator_dtype=jnp.bfloat16), jnp.bfloat16, False
        ),
    }


def run() -> Iterator[Table]:
    # The state of all nine ways is in memory at once, so the model is small. A CPU has no quick bfloat16.
    on_a_cpu = jax.default_backend() == "cpu"
    model = LanguageModel(*sized((4, 256, 16_384), (1, 256, 64)), jnp.float32) if on_a_cpu else LanguageModel(8, 1024)
    length, chunk = sized((512, 128) if on_a_cpu else (2048, 512), (8, 4))
    batch, contenders = transformer.random_batch(4, length, model.vocabulary), {}
    for name, (way, dtype, is_exact) in list(ways(model, chunk).items())[sized(0, -1) :]:
        params = transformer.initial(model.shapes(dtype), 0)
        result = {} if is_exact and on_a_cpu else {"result": None}
        contenders[name] = Jitted(
            lambda x, batch, way=way: way.step(*x, batch), (params, way.tx.init(params)), batch, **result
        )
        contenders[name].facts["peak MB"] = peak_bytes(contenders[name].compiled) / 1e6
    size = transformer.size(model.shapes()) / 1e6
    yield race(f"One update of a language model of {size:.0f}M parameters: 4 sequences of {length:,}", contenders, 7)
