"""`microbatch` and `max_array_bytes`: the memory and the arithmetic of many losses, and the time of a transformer."""

import time
from collections.abc import Callable, Iterator

import jax

import accumax
from benchmarks import large_arrays, training, transformer
from benchmarks.harness import Jitted, Row, Table, Tree, race, scratch_mb, sized
from benchmarks.training import FLOAT32_LOSS, Training, stock_adamw
from benchmarks.work import multiplications
from tests.split import losses


def compared(name: str, whole: Callable[..., Tree], split: Callable[..., Tree], *args: Tree) -> Row:
    unsplit, used = (scratch_mb(jax.jit(fn).lower(*args).compile()) for fn in (whole, split))
    work = multiplications(split, *args) / multiplications(whole, *args)
    return {"": name, "scratch MB": used, "share of the unsplit": used / unsplit, "times the multiplications": work}


def of_losses() -> Iterator[Row]:
    for name, make in list((losses.MEANS | losses.COUPLED).items())[sized(0, -1) :]:
        loss_fn, *args = make(64)
        whole = jax.value_and_grad(loss_fn, has_aux=True)
        yield compared(name, whole, accumax.microbatch(whole, 1, 2, in_axes=losses.axis_of(name)), *args)


def of_large_arrays() -> Iterator[Row]:
    lengths = {"attention": 1021, "distillation": 2039, "pairwise_distances": 2039, "contrastive": 2039}
    for name, length in list(lengths.items())[sized(0, -1) :]:
        loss_fn, *args = getattr(large_arrays, name)(length)
        whole = jax.value_and_grad(loss_fn, has_aux=True)
        yield compared(name, whole, accumax.microbatch(whole, 1, None, max_array_bytes="1MiB"), *args)


def ways(size: int) -> dict[str, Training]:
    return {
        "accumax.microbatch": training.decorated(stock_adamw(), size, FLOAT32_LOSS),
        "make_step": training.fused(stock_adamw(), size, FLOAT32_LOSS),
        "optax.microbatch": training.optax_microbatch(stock_adamw(), size, FLOAT32_LOSS),
    }


def seconds_to_compile(way: Training, layers: int) -> float:
    params = transformer.shapes(layers, 64, 128, scanned=False)
    args = params, jax.eval_shape(way.tx.init, params), transformer.batch_shapes(64, 8)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(way.step).lower(*args).compile()
    return time.perf_counter() - start


def run() -> Iterator[Table]:
    yield Table("A gradient and its metrics under microbatch: 64 examples, two at a time", list(of_losses()))
    yield Table("A gradient with max_array_bytes='1MiB'", list(of_large_arrays()))

    vocabulary = sized(8192, 64)
    shapes, batch = (
        transformer.shapes(*sized((6, 384), (1, 64)), vocabulary),
        transformer.random_batch(64, sized(32, 4), vocabulary),
    )
    contenders = {}
    for name, way in ways(2).items():
        params = transformer.initial(shapes, 0)
        contenders[name] = Jitted(lambda x, batch, way=way: way.step(*x, batch), (params, way.tx.init(params)), batch)
    size = transformer.size(shapes) / 1e6
    yield race(
        f"One Optax update of a transformer of {size:.0f}M parameters: 64 sequences, two at a time", contenders, 5
    )

    depths = sized((15, 60, 240), (1,))
    rows = [{"": name, **{f"{n} layers": seconds_to_compile(way, n) for n in depths}} for name, way in ways(2).items()]
    yield Table("Seconds to trace and compile the step of a transformer with unrolled layers", rows)
