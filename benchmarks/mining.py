"""Mining among all triplets of a batch, beside pytorch-metric-learning."""

from collections.abc import Iterator

import jax
import numpy as np
import torch
from pytorch_metric_learning import distances, miners

import accumax
from benchmarks.harness import Contender, Jitted, Table, race, random_arrays, sized

MARGIN = 0.2


def batch_of(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Unit embeddings of width 64, in ten classes."""
    (points,) = random_arrays([(count, 64)], 0)
    return points / np.linalg.norm(points, axis=1, keepdims=True), np.arange(count) % 10


def own(count: int) -> Jitted:
    select = accumax.hardest(100, min_loss=0, max_loss=MARGIN)
    return Jitted(
        lambda _, *batch: accumax.mine_triplets(*batch, select, margin=MARGIN, per=None).losses,
        jax.numpy.zeros(100),
        *jax.device_put(batch_of(count)),
        result=lambda losses: losses,
    )


def peer(count: int) -> Contender:
    """Its miner returns every semi-hard triplet, so the 100 hardest are taken from those."""
    (points, labels), distance = map(torch.tensor, batch_of(count)), distances.LpDistance(normalize_embeddings=False)
    miner = miners.TripletMarginMiner(MARGIN, "semihard", distance=distance)

    def hardest() -> np.ndarray:
        (anchors, positives, negatives), between = miner(points, labels), distance(points)
        return (between[anchors, positives] - between[anchors, negatives] + MARGIN).topk(100).values.numpy()

    return Contender(lambda: miner(points, labels), hardest)


def run() -> Iterator[Table]:
    count = sized(512, 128)
    contenders = {"mine_triplets": own(count), "pytorch-metric-learning, the miner alone": peer(count)}
    yield race(f"The 100 hardest semi-hard triplets of {count} embeddings", contenders, rounds=9, calls=2)
    contenders = {f"{n:,} embeddings": own(n) for n in (count, 4 * count, sized(10, 2) * count)}
    for contender in contenders.values():
        contender.result = None  # They are different jobs.
    yield race("mine_triplets on more embeddings", contenders, rounds=3, calls=3)

    queries, corpus = jax.device_put(random_arrays([(256, 128), (sized(100_000, 1000), 128)], 0))
    contenders = {
        f"{count} a query": Jitted(
            lambda _, *args: accumax.hard_negatives(*args[:2], 8, positives=args[2], relative_margin=0.05).scores,
            jax.numpy.zeros((256, 8)),
            queries,
            corpus,
            jax.device_put(np.random.default_rng(0).integers(len(corpus), size=(256, count))),
            result=None,
        )
        for count in (1, 200)
    }
    yield race(
        f"hard_negatives for 256 queries among {len(corpus):,} documents, by the number of positives", contenders, 7
    )
