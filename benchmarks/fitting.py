"""`accumax.jit` and `remat=True` on a transformer with unrolled layers: their choices, and their times."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

import accumax
from accumax._fit.fitting import FOR_REMAT_ON_A_CPU
from benchmarks import training
from benchmarks.harness import Contender, Row, Table, Tree, peak_bytes, race, sized
from benchmarks.unrolled_models import Wrap

FOR_REMAT = FOR_REMAT_ON_A_CPU if jax.default_backend() == "cpu" else None
WIDTH, DEPTH, VOCABULARY, BATCH = sized((256, 6, 2048, (8, 512)), (64, 2, 512, (4, 128)))
TX = training.stock_adamw()


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x += nn.MultiHeadDotProductAttention(WIDTH // 64)(nn.LayerNorm()(x))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    wrap: Wrap = lambda block: block

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for i in range(DEPTH):
            x = self.wrap(Block)(name=f"block_{i}")(x)
        logits = nn.Dense(VOCABULARY)(nn.LayerNorm()(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def step_of(model: nn.Module) -> Callable[..., Tree]:
    step = training.whole_batch(TX, model.apply).step
    return lambda carry, tokens: step(*carry, tokens)


def arguments() -> tuple[Tree, Array]:
    tokens = jax.random.randint(jax.random.key(0), BATCH, 0, VOCABULARY)
    params = Transformer().init(jax.random.key(0), tokens[:1])
    return (params, TX.init(params)), tokens


def contender(jitted: Tree) -> Contender:
    carry, tokens = arguments()
    start = time.perf_counter()
    compiled = jitted.lower(carry, tokens).compile()
    seconds = time.perf_counter() - start

    def call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, tokens))

    found = Contender(call, lambda: optax.tree.get(carry, "mu"))
    found.facts = {"compile s": seconds, "peak MB": peak_bytes(compiled) / 1e6}
    return found


def by_hand(size: int | None, limit: str | None, remat: bool) -> Contender:
    step = accumax.microbatch(step_of(Transformer()), 1, size, max_array_bytes=limit, remat=remat)
    return contender(jax.jit(step, donate_argnums=0, compiler_options=FOR_REMAT if remat else None))


def within_budgets() -> Iterator[Row]:
    settings = list(itertools.product(sized((4, 2, 1), (1,)), sized((None, "1MiB"), (None,)), (False, True)))
    grid = {
        f"size {size}, tiles {limit}, remat {remat}": by_hand(size, limit, remat) for size, limit, remat in settings
    }
    for megabytes in sized((600, 250, 165), (30,)):
        fitted = accumax.jit(step_of(Transformer()), memory=megabytes * 1e6, donate_argnums=0)
        ours, fit = contender(fitted), fitted.plan(*arguments())
        fitting = {name: x for name, x in grid.items() if x.facts["peak MB"] <= megabytes}
        for x in fitting.values():
            x.result = None  # They have taken different numbers of steps by now.
        own, *others = race("", {"accumax.jit": ours, **fitting}, 3).rows
        fastest = min(others, key=lambda x: x["median ms"])
        alone = by_hand(fit.size, fit.max_array_bytes, fit.remat).facts["compile s"]
        yield {
            "budget MB": megabytes,
            "peak MB": own["peak MB"],
            "plan": f"size {fit.size}, tiles {fit.max_array_bytes}, remat {fit.remat}",
            "median ms": own["median ms"],
            "over the fastest of the grid": 1 / fastest["ratio"],
            "programs": len(fit.tried),
            "wait": own["compile s"] / alone,
        }


def dispatch(jit: Callable[..., Tree]) -> Contender:
    step, arrays = (
        jit(functools.partial(jax.tree.map, jnp.negative), donate_argnums=0),
        [jnp.ones(4) + i for i in range(500)],
    )

    def call() -> None:
        nonlocal arrays
        for _ in range(10):
            arrays = step(arrays)
        arrays[-1].block_until_ready()

    return Contender(call, lambda: arrays)


def run() -> Iterator[Table]:
    checkpoints = jax.jit(step_of(Transformer(nn.remat)), donate_argnums=0, compiler_options=FOR_REMAT)
    contenders = {"nn.remat around each block": contender(checkpoints), "remat=True": by_hand(None, None, True)}
    contenders["no remat"] = contender(jax.jit(step_of(Transformer()), donate_argnums=0))
    yield race(f"One update of an unrolled transformer: {BATCH[0]} sequences of {BATCH[1]}", contenders, 7)
    yield Table("The same step under accumax.jit", list(within_budgets()))
    yield race(
        "Ten calls on 500 small arrays", {"jax.jit": dispatch(jax.jit), "accumax.jit": dispatch(accumax.jit)}, 15, 9
    )
