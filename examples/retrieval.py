"""Train image retrieval on the 100 hardest of 10,000 triplets.

Each batch embeds every image of a pool of triplets once, scores the triplets, chooses k, and differentiates only those.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import accumax
from helpers import cli
from helpers.images import DATA_HELP, Images, load_images
from helpers.ranking import Quality, class_sampler, quality, save_picture, triplet_sampler

MARGIN = 0.2
WIDTH = 32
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
    parser.add_argument(
        "--all-triplets-of",
        type=cli.count,
        metavar="N",
        help="in place of a pool, mine among all triplets of a class-balanced batch of N images",
    )
    parser.add_argument(
        "--memory",
        type=cli.count,
        metavar="N",
        help="with --all-triplets-of, take positives and negatives from the last N images, as they were embedded then",
    )
    parser.add_argument(
        "--score-each-triplet", action="store_true", help="embed an image anew for each triplet, for comparison"
    )
    parser.count("--k", 100, "triplets to train on in each batch")
    parser.add_argument(
        "--microbatch-size",
        "--piece-size",
        type=cli.count,
        default=20,
        metavar="N",
        help="triplets to differentiate at a time (default: 20)",
    )
    parser.memory_budget("--microbatch-size")
    parser.count("--scoring-size", 500, "images, or with --score-each-triplet triplets, to score at a time")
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
    cli.check_output("--picture", flags.picture)
    if flags.all_triplets_of and (flags.mining == "none" or flags.score_each_triplet):
        cli.fail("--all-triplets-of mines from embeddings. Leave out --mining none and --score-each-triplet.")
    if flags.memory and not (flags.all_triplets_of and flags.all_triplets_of <= flags.memory):
        cli.fail(f"--memory {flags.memory} holds whole batches. Give --all-triplets-of {flags.memory} or less.")
    if flags.mining != "none" and not flags.all_triplets_of and flags.k > flags.pool:
        cli.fail(f"--k {flags.k} is more than --pool {flags.pool}. Lower --k, or raise --pool.")
    size = flags.simulated_batch_size or flags.k * (flags.accumulate_grad_batches or 1)
    flags.every_k = cli.window_length(size, flags.k)
    return flags


def init_model(key: Array, pixels: int) -> list[dict[str, Array]]:
    shapes = itertools.pairwise([pixels, 256, 128, WIDTH])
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
    """One loss for each triplet. Triplets are indices, so only the images of the current microbatch are gathered."""
    return optax.losses.triplet_margin_loss(*embed(params, images[triplets.T]), margin=MARGIN)


class Memory(NamedTuple):
    """The images of the last batches, newest first, with the embeddings that they had then."""

    rows: Array  # -1 until there has been an image for the place.
    embeddings: Array

    @classmethod
    def empty(cls, size: int) -> "Memory":
        return cls(jnp.full(size, -1, jnp.int32), jnp.zeros((size, WIDTH)))

    def after(self, batch: "Memory") -> "Memory":
        return jax.tree.map(lambda new, old: jnp.concatenate([new, old])[: len(old)], batch, self)


def mined_triplets(
    flags: argparse.Namespace, params: accumax.Packed, memory: Memory, drawn: Array, train: Images, key: Array
) -> tuple[Array, Array, Memory]:
    """Return the triplets chosen among all that a batch's images anchor, which of them are real, and the new memory."""
    embeddings, select = embed(params, train.pixels[drawn]), MINING[flags.mining](flags.k)
    mine = functools.partial(accumax.mine_triplets, embeddings, train.labels[drawn], select, margin=MARGIN, key=key)
    if not flags.memory:
        mined = mine()
        return drawn[mined.indices], mined.valid, memory
    # Old embeddings only choose. The loss embeds the chosen images anew, so all three of a triplet are trained.
    rows, references = memory = memory.after(Memory(drawn, embeddings))
    mined = mine(references=references, reference_labels=train.labels[rows], reference_valid=rows >= 0)
    return jnp.column_stack([drawn[mined.indices[:, 0]], rows[mined.indices[:, 1:]]]), mined.valid, memory


def scoring_keywords(
    flags: argparse.Namespace, params: accumax.Packed, drawn: Array, train: Images, key: Array
) -> dict[str, Array]:
    """Return the keywords that tell the step how to choose among a pool of triplets."""
    if flags.mining == "none":
        return {}
    if flags.score_each_triplet:
        return {"select_key": key}
    # A pool names each image many times, unless the images far outnumber it.
    rows, places = (
        (jnp.arange(len(train.labels)), drawn)
        if len(train.labels) <= drawn.size
        else jnp.unique(drawn, return_inverse=True, size=drawn.size)
    )
    embeddings = accumax.chunked(lambda params, rows: embed(params, train.pixels[rows]), flags.scoring_size)(
        params, rows
    )
    return {"scores": optax.losses.triplet_margin_loss(*embeddings[places.T], margin=MARGIN), "select_key": key}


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
    sample = triplet_sampler(train.labels, flags.seed)
    sample = class_sampler(train.labels, flags.seed) if flags.all_triplets_of else sample
    drawn = flags.all_triplets_of or (flags.k if flags.mining == "none" else flags.pool)
    print(f"raw pixels  {quality(*held_out)}")

    select = None if flags.all_triplets_of else MINING[flags.mining](flags.k)
    rate = optax.cosine_decay_schedule(flags.learning_rate, flags.updates)
    tx = accumax.accumulate(optax.chain(accumax.clip_by_global_norm(1.0), accumax.adamw(rate)), flags.every_k)

    def build(size: int) -> Callable[..., tuple]:
        grad_fn = accumax.batch_grad(
            triplet_loss, select=select, microbatch_size=size, scoring_size=select and flags.scoring_size
        )

        def step(
            params: accumax.Packed, state: optax.OptState, memory: Memory, drawn: Array, train: Images, key: Array
        ) -> tuple:
            if flags.all_triplets_of:
                triplets, is_real, memory = mined_triplets(flags, params, memory, drawn, train, key)
                keywords = {"weights": is_real}
            else:
                triplets, keywords = drawn, scoring_keywords(flags, params, drawn, train, key)
            return *accumax.make_step(grad_fn, tx)(params, state, triplets, train.pixels, **keywords), memory

        return jax.jit(step, donate_argnums=(0, 1))

    model_key, key = jax.random.split(jax.random.key(flags.seed))
    params, train = accumax.pack(init_model(model_key, train.pixels[0].size)), jax.device_put(train)
    state, memory = tx.init(params), Memory.empty(flags.memory or 0)
    size, curve, seconds = flags.microbatch_size, [], []
    if flags.memory_budget:
        shape = jax.ShapeDtypeStruct((drawn,) if flags.all_triplets_of else (drawn, 3), jnp.int32)
        size = cli.size_within(flags.memory_budget, build, flags.k, params, state, memory, shape, train, key)
    step = build(size)
    for update in (bar := cli.progress(range(1, flags.updates + 1), "update")):
        start = time.perf_counter()
        for _ in range(flags.every_k):
            key, batch_key = jax.random.split(key)
            params, state, info, memory = step(params, state, memory, sample(drawn), train, batch_key)
            cli.finite(info.loss)
        seconds.append(time.perf_counter() - start)
        bar.set_postfix(loss=f"{accumax.last_window(state).value:.3f}", refresh=False)
        if update % max(flags.updates // 15, 1) == 0:
            curve.append((update, quality(embed(params, held_out.pixels[:2000]), held_out.labels[:2000]).map_at_r))
    print(f"median update: {1e3 * statistics.median(seconds):.1f} ms")

    embeddings = embed(params, held_out.pixels)
    print(f"trained     {(result := quality(embeddings, held_out.labels))}")
    warn_of_collapse(embeddings)
    save_picture(flags.picture, curve, held_out, embeddings)
    return result


if __name__ == "__main__":
    main()
