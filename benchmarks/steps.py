"""Whole training steps of a small transformer: time and peak memory, and what the microbatch size does to them."""

import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import jax
import optax

import accumax
from benchmarks import training, transformer
from benchmarks.harness import Jitted, Table, peak_bytes, race, sized
from benchmarks.training import FLOAT32_LOSS, Training, own_adamw, stock_adamw

VOCABULARY, LENGTH = sized(8192, 64), sized(32, 4)
SHAPES = transformer.shapes(sized(6, 1), sized(384, 64), VOCABULARY)


def ways() -> dict[str, tuple[Training, int]]:
    """Each makes one update from 16 sequences, two at a time, in so many calls."""
    return {
        "make_step, microbatches": (training.fused(own_adamw(), 2, FLOAT32_LOSS), 1),
        "make_step, a window": (training.fused(accumax.accumulate(own_adamw(), 8), None, FLOAT32_LOSS), 8),
        "the same, gate='select'": (
            training.fused(accumax.accumulate(own_adamw(), 8, gate="select"), None, FLOAT32_LOSS),
            8,
        ),
        "optax.microbatch": (training.optax_microbatch(stock_adamw(), 2, FLOAT32_LOSS), 1),
        "gradient refs, a hand-written scan": (training.with_refs(stock_adamw(), 2, FLOAT32_LOSS), 1),
        "optax.MultiSteps": (training.whole_batch(optax.MultiSteps(stock_adamw(), 8), FLOAT32_LOSS), 8),
    }


def contender(way: Training, calls: int, examples: int = 2, copies: int = 8) -> Jitted:
    """The batch repeats its examples, so that a window, which gets the same in each call, has the same gradient."""
    batch = transformer.random_batch(examples, LENGTH, VOCABULARY)
    batch, params = (
        jax.tree.map(lambda x: jax.numpy.tile(x, (copies // calls, 1)), batch),
        transformer.initial(SHAPES, 0),
    )
    found = Jitted(lambda carry, batch: way.step(*carry, batch), (params, way.tx.init(params)), batch, steps=calls)
    found.facts["peak MB"] = peak_bytes(found.compiled) / 1e6
    return found


def measured_peak(name: str) -> float:
    """Return the device's own high-water mark; on a CPU, that of the whole process. Neither can be reset."""
    contender(*ways()[name]).call()
    memory = jax.local_devices()[0].memory_stats()
    return (memory["peak_bytes_in_use"] if memory else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 1e6


def run() -> Iterator[Table]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        names = list(ways())[: sized(None, 1)]
        peaks = dict(zip(names, pool.map(measured_peak, names), strict=True))
    contenders = {name: contender(*way) for name, way in ways().items()}
    for name, peak in peaks.items():
        contenders[name].facts["measured peak MB"] = peak
    size = transformer.size(SHAPES) / 1e6
    yield race(f"One update of a transformer of {size:.0f}M parameters: 16 sequences, two at a time", contenders, 7)

    sizes = sized((32, 33, 22, 64), (32, 22))
    contenders = {f"size {n}": contender(training.fused(own_adamw(), n, FLOAT32_LOSS), 1, 64, 1) for n in sizes}
    yield race("64 sequences through make_step, in microbatches that do and do not divide them", contenders, 3)
