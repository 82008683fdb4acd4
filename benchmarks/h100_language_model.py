"""The peak of a language model's step with each remedy, compiled for an H100 and never run."""

from collections.abc import Iterator

import jax

from benchmarks import h100_target, transformer
from benchmarks.harness import Table, peak_bytes, sized
from benchmarks.language_model import LanguageModel
from benchmarks.one_card import Way, ways


def peak_gib(model: LanguageModel, way: Way) -> float:
    params, (tx, step) = model.shapes(way.dtype), way.training
    args = params, jax.eval_shape(tx.init, params), transformer.batch_shapes(8, sized(8192, 512))
    return peak_bytes(h100_target.compile_for_one(step, *args, donate=(0, 1))) / 2**30


def run() -> Iterator[Table]:
    h100_target.prepare(h100_target.NO_REMAT)
    model, large = LanguageModel(*sized((), (1, 256, 64))), LanguageModel(*sized((31, 4096), (1, 256, 64)))
    rows = [
        {"": name, "peak GiB": peak_gib(model, way)} for name, way in list(ways(model, 512).items())[sized(0, -1) :]
    ]
    small, size = (transformer.size(x.shapes()) / 1e9 for x in (model, large))
    rows.append(
        {"": f"the same, {size:.1f}B parameters", "peak GiB": peak_gib(large, [*ways(large, 512).values()][-1])}
    )
    yield Table(f"H100: a language model of {small:.2f}B parameters, 8 sequences of 8,192, clip and AdamW", rows)
