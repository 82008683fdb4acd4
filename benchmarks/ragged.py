"""A transformer's update on real text of unequal length: padded, and in parts by length."""

import ast
import os
import re
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import accumax
from benchmarks import training, transformer
from benchmarks.harness import Contender, Table, Tree, race, sized, update_step

VOCABULARY = sized(4096, 64)
SHAPES = transformer.shapes(sized(4, 1), sized(256, 64), VOCABULARY)
EXAMPLES, LENGTH, BATCHES, MAX_TOKENS = sized(64, 4), sized(256, 4), sized(3, 1), sized(512, 8)


def docstrings() -> list[list[int]]:
    """Return the docstrings of the standard library's top-level modules. A token is a word or a sign, hashed."""
    trees = (
        ast.parse(file.read_bytes()) for file in sorted(Path(os.__file__).parent.glob(sized("[a-z]*.py", "abc.py")))
    )
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    texts = (re.findall(r"\w+|[^\w\s]", ast.get_docstring(node) or "") for node in nodes)
    return [[zlib.crc32(word.encode()) % VOCABULARY for word in words] for words in texts if len(words) > 1]


def batches(dead: float) -> list[dict[str, np.ndarray]]:
    """A dead example is one that a policy gradient gives no advantage: it is read, and weighs nothing."""
    texts, rng = docstrings(), np.random.default_rng(0)
    rows = [texts[i][: LENGTH + 1] for i in rng.choice(len(texts), BATCHES * EXAMPLES)]
    tokens = np.array([row + [0] * (LENGTH + 1 - len(row)) for row in rows], np.int32)
    mask = np.float32(np.arange(LENGTH) < np.array([len(row) - 1 for row in rows])[:, None])
    mask[rng.permutation(len(rows)) < dead * len(rows)] = 0
    whole = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}
    return [{name: x[i : i + EXAMPLES] for name, x in whole.items()} for i in range(0, len(rows), EXAMPLES)]


def summed_loss(params: Tree, batch: transformer.Batch) -> Array:
    logits = transformer.logits(params, batch["inputs"], jnp.float32)
    return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]) * batch["mask"])


class Updates(Contender):
    """Makes an update from each of the batches, on the host. `split` cuts one into the calls of the step."""

    def __init__(self, way: training.Training, split: Tree, data: list[Tree]) -> None:
        params, step = transformer.initial(SHAPES, 0), jax.jit(way.step, donate_argnums=(0, 1))
        self.carry, parts = (params, way.tx.init(params)), [part for batch in data for part in split(batch)]
        start, shapes = time.perf_counter(), {part["mask"].shape: part for part in parts}
        compiled = {shape: step.lower(*self.carry, part, False).compile() for shape, part in shapes.items()}
        seconds = time.perf_counter() - start

        def call() -> None:
            for pieces in map(split, data):
                for part in pieces:
                    self.carry = compiled[part["mask"].shape](*self.carry, part, part is pieces[-1])
            jax.block_until_ready(self.carry)

        super().__init__(call, lambda: self.carry[0])
        tokens = sum(part["mask"].size for part in parts)
        self.facts = {"tokens computed": tokens, "calls": len(parts), "compiles": len(shapes), "compile s": seconds}


def by_length(data: list[Tree]) -> Updates:
    tx = accumax.accumulate(training.own_adamw(), every_k=None)
    step = accumax.make_step(training.gradients(None, lambda *x: summed_loss(*x) / x[1]["mask"].sum()), tx)
    way = training.Training(tx, lambda params, state, part, last: step(params, state, part, flush=last)[:2])
    return Updates(way, lambda batch: accumax.split_by_length(batch, batch["mask"], MAX_TOKENS), data)


def padded(data: list[Tree]) -> Updates:
    """Its microbatches have as many tokens as the parts. It sums them and divides once, so that it is exact too."""
    tx, summed = training.stock_adamw(), optax.microbatch(jax.grad(summed_loss), 1, MAX_TOKENS // LENGTH)

    def step(params: Tree, state: Tree, batch: transformer.Batch, _: Array) -> Tree:
        return update_step(tx)((params, state), optax.tree.scale(1 / batch["mask"].sum(), summed(params, batch)))

    return Updates(training.Training(tx, step), lambda batch: [batch], data)


def run() -> Iterator[Table]:
    for dead in sized((0, 0.6), (0,)):
        data = batches(dead)
        real = np.mean([batch["mask"] for batch in data])
        job = f"{BATCHES} updates of a transformer, each from {EXAMPLES} docstrings padded to {LENGTH}"
        title = f"{job}, {dead:.0%} of them dead: {real:.0%} of the tokens count"
        yield race(title, {"split_by_length, make_step": by_length(data), "optax.microbatch": padded(data)}, rounds=3)
