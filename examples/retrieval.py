"""Train image retrieval on the 100 hardest of 10,000 triplets.

Each batch scores a pool of triplets, chooses k of them, and takes their gradient in pieces.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import accumax
from helpers import cli
from helpers.images import DATA_HELP, load_images
from helpers.ranking import Quality, quality, save_picture, triplet_sampler

MARGIN = 0.2
MINING = {
    "hardest": lambda k: accumax.hardest(k, min_loss=0),
    "semi-hard": lambda k: accumax.hardest(k, min_loss=0, max_loss=MARGIN),
    "random-hard": accumax.random_hard,
    "none": lambda k: None,
}


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help=DATA_HELP)
    parser.add_argument("--mining", choices=MINING, default="hardest", help="how to choose (default: hardest)")
    parser.count("--pool", 10_000, "triplets to score for each batch")
    parser.count("--k", 100, "triplets to train on in each batch")
    parser.count("--piece-size", 20, "triplets to differentiate at a time")
    parser.count("--scoring-size", 500, "triplets to score at a time")
    window = parser.add_mutually_exclusive_group()
    window.add_argument(
        "--accumulate-grad-batches",
        type=cli.count,
        metavar="N",
        help="multiplies the batch: one update for N batches of k. Memory does not grow with N, but an update takes "
        "N times as long (default: 1)",
    )
    window.add_argument(
        "--simulated-batch-size", type=cli.count, metavar="N", help="triplets in an update, a multiple of k"
    )
    parser.count("--updates", 300, "updates to make")
    parser.number("--learning-rate", 1e-3, "at the start; it falls to 0")
    parser.output("--picture", "out/retrieval.png", "where to draw the learning curve and some neighbours")
    parser.seed()
    flags = parser.parse_args(argv)
    if flags.mining != "none" and flags.k > flags.pool:
        cli.fail(f"--k {flags.k} is more than --pool {flags.pool}. Lower --k, or raise --pool.")
    size = flags.simulated_batch_size or flags.k * (flags.accumulate_grad_batches or 1)
    flags.every_k = cli.window_length(size, flags.k)
    return flags


def init_model(key: Array, pixels: int) -> list[dict[str, Array]]:
    shapes = itertools.pairwise([pixels, 256, 128, 32])
    initial = jax.nn.initializers.he_normal()
    return [{"w": initial(jax.random.fold_in(key, i), s), "b": jnp.zeros(s[1])} for i, s in enumerate(shapes)]


@jax.jit
def embed(params: accumax.Packed, images: Array) -> Array:
    """A three-layer MLP, whose outputs have length 1."""
    *hidden, last = params.unpack()
    x = images.reshape(*images.shape[:-2], -1)
    for layer in hidden:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    x = x @ last["w"] + last["b"]
    return x / optax.safe_norm(x, 1e-6, axis=-1, keepdims=True)


def triplet_loss(params: accumax.Packed, triplets: Array, images: Array) -> Array:
    """One loss for each triplet. Triplets are indices, so only the images of the current piece are gathered."""
    return optax.losses.triplet_margin_loss(*embed(params, images[triplets.T]), margin=MARGIN)


def warn_of_collapse(embeddings: Array) -> None:
    """With all images on one point, every loss equals the margin, and the flat curve looks like convergence."""
    distance = float(jnp.sqrt(2 * embeddings.var(axis=0).sum()))
    if not distance > MARGIN:
        print(
            f"warning: the embedding has collapsed: images are about {distance:.2g} apart, and the margin is {MARGIN}. "
            "Where classes overlap, the hardest triplets do that. Try --mining semi-hard, or a lower --learning-rate.",
            file=sys.stderr,
        )


def main(argv: Sequence[str] | None = None) -> Quality:
    flags = parse_flags(argv)
    train, held_out = load_images(flags.data)
    images, sample = jnp.asarray(train.pixels), triplet_sampler(train.labels, flags.seed)
    print(f"raw pixels  {quality(*held_out)}")

    select = MINING[flags.mining](flags.k)
    grad_fn = accumax.batch_grad(
        triplet_loss, select=select, microbatch_size=flags.piece_size, scoring_size=select and flags.scoring_size
    )
    rate = optax.cosine_decay_schedule(flags.learning_rate, flags.updates)
    tx = accumax.accumulate(optax.chain(optax.clip_by_global_norm(1.0), accumax.adamw(rate)), flags.every_k)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: accumax.Packed, state: Any, triplets: Array, images: Array, key: Array) -> Any:
        grads, info = grad_fn(params, triplets, images, select_key=key)
        updates, state = tx.update(grads, state, params, weight=info.weight, value=info.loss)
        return optax.apply_updates(params, updates), state

    model_key, key = jax.random.split(jax.random.key(flags.seed))
    params = accumax.pack(init_model(model_key, images[0].size))
    state, curve = tx.init(params), []
    for update in (bar := cli.progress(range(1, flags.updates + 1), "update")):
        for _ in range(flags.every_k):
            key, batch_key = jax.random.split(key)
            params, state = step(params, state, sample(flags.pool if select else flags.k), images, batch_key)
        bar.set_postfix(loss=f"{accumax.last_window(state).value:.3f}", refresh=False)
        if update % max(flags.updates // 15, 1) == 0:
            curve.append((update, quality(embed(params, held_out.pixels[:2000]), held_out.labels[:2000]).map_at_r))

    embeddings = embed(params, held_out.pixels)
    print(f"trained     {(result := quality(embeddings, held_out.labels))}")
    warn_of_collapse(embeddings)
    save_picture(flags.picture, curve, held_out, embeddings)
    return result


if __name__ == "__main__":
    main()
