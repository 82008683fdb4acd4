"""The peak of a language model's step with each remedy, compiled for an H100 and never run."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import accumax
from benchmarks import h100_target, training, transformer
from benchmarks.harness import Table, peak_bytes, sized
from benchmarks.language_model import LanguageModel
from benchmarks.one_card import Way, ways
from benchmarks.training import own_adamw, stock_adamw


def peak_gib(model: LanguageModel, way: Way, length: int = 8192) -> float:
    params, (tx, step) = model.shapes(way.dtype), way.training
    args = params, jax.eval_shape(tx.init, params), transformer.batch_shapes(8, sized(length, 512))
    return peak_bytes(h100_target.compile_for_one(step, *args, donate=(0, 1))) / 2**30


def textbook_ways(model: LanguageModel) -> dict[str, Way]:
    """The model has plain attention and whole logits, and a checkpoint around each layer."""
    limit, loss = {"max_array_bytes": sized("512MiB", "1MiB")}, model.mean_loss
    small = accumax.stochastic_rounding(own_adamw(state_bits=8))
    return {
        "optax.microbatch": Way(training.optax_microbatch(stock_adamw(), 1, loss)),
        "accumax.microbatch with max_array_bytes": Way(training.decorated(stock_adamw(), 1, loss, **limit)),
        "make_step with max_array_bytes": Way(training.fused(own_adamw(), 1, loss, **limit)),
        "and bfloat16 weights and sum, 8-bit moments": Way(
            training.fused(small, 1, loss, accumulator_dtype=jnp.bfloat16, **limit), jnp.bfloat16
        ),
    }


def run() -> Iterator[Table]:
    h100_target.prepare(h100_target.NO_REMAT)
    model, large = LanguageModel(*sized((), (1, 256, 64))), LanguageModel(*sized((31, 4096), (1, 256, 64)))
    textbook = dataclasses.replace(model, checkpoint=True, plain_attention=True)
    rows = [
        {"": name, **{f"{n:,} tokens": peak_gib(textbook, way, n) for n in sized((8192, 32_768), (512,))}}
        for name, way in list(textbook_ways(textbook).items())[sized(0, -1) :]
    ]
    yield Table("H100: peak GiB of a textbook language model, 8 sequences, one at a time, clip and AdamW", rows)

    rows = [
        {"": name, "peak GiB": peak_gib(model, way)} for name, way in list(ways(model, 512).items())[sized(0, -1) :]
    ]
    small, size = (transformer.size(x.shapes()) / 1e9 for x in (model, large))
    rows.append(
        {"": f"the same, {size:.1f}B parameters", "peak GiB": peak_gib(large, [*ways(large, 512).values()][-1])}
    )
    yield Table(f"H100: a language model of {small:.2f}B parameters, 8 sequences of 8,192, clip and AdamW", rows)
