"""Train an NNX image classifier on every device, with a simulated batch size, and resume it from any step.

The checkpoint holds the open window, so a run that is killed and resumed ends with the same parameters.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
import accumax.flax
from helpers import cli
from helpers.batches import padded_batches
from helpers.checkpoints import Checkpoints
from helpers.images import DATA_HELP, Images, load_images


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help=DATA_HELP)
    parser.count("--batch-size", 16, "images that one device sees in one step")
    parser.count("--simulated-batch-size", 128, "images in one update, over all devices")
    parser.count("--epochs", 10, "passes over the images")
    parser.number("--learning-rate", 3e-3, "of AdamW")
    parser.number("--clip-norm", 1.0, "the longest gradient of a simulated batch")
    parser.output("--checkpoints", "out/classifier", "a folder for the checkpoints")
    parser.count("--checkpoint-every", 250, "steps between checkpoints")
    parser.add_argument("--resume", action="store_true", help="go on from the latest checkpoint")
    parser.seed()
    parser.memory_budget("how many images a device differentiates at a time")
    flags = parser.parse_args(argv)
    cli.check_output("--checkpoints", flags.checkpoints, is_folder=True)
    return flags


class Classifier(nnx.Module):
    def __init__(self, height: int, width: int, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.dropout = nnx.Dropout(0.2)
        self.head = nnx.Linear(-(-height // 2) * -(-width // 2) * 32, classes, rngs=rngs)

    def __call__(self, pixels: Array, key: Array | None = None) -> Array:
        """With a key, this trains: dropout is on, and BatchNorm moves its statistics."""
        x = nnx.relu(self.norm(self.first(pixels[..., None]), use_running_average=key is None))
        x = nnx.relu(self.second(x)).reshape(len(x), -1)
        return self.head(self.dropout(x, deterministic=key is None, rngs=key))


def loss_fn(model: Classifier, batch: Images, key: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch.pixels, key), batch.labels)


def build_step(size: int) -> Callable[..., accumax.GradInfo]:
    grad_fn = accumax.flax.module_grad(loss_fn, microbatch_size=size, axis_name="data")
    return nnx.jit(accumax.flax.module_step(grad_fn), donate_argnums=(0, 1))


@nnx.jit
def predict(model: Classifier, pixels: Array) -> Array:
    return model(pixels)


def accuracy(model: Classifier, images: Images) -> float:
    logits = [predict(model, images.pixels[i : i + 1000]) for i in range(0, len(images.labels), 1000)]
    return 100 * float(np.mean(np.concatenate(logits).argmax(axis=1) == images.labels))


def train(flags: argparse.Namespace, images: Images, held_out: Images) -> Classifier:
    devices = jax.device_count()
    every_k = cli.window_length(flags.simulated_batch_size, flags.batch_size, devices)
    print(f"{devices} device(s) x {flags.batch_size} images x {every_k} step(s) in each update")
    model = Classifier(*images.pixels.shape[1:], int(images.labels.max()) + 1, nnx.Rngs(flags.seed))
    nnx.update(model, jax.device_put(nnx.state(model), P()))
    inner = optax.chain(accumax.clip_by_global_norm(flags.clip_norm), accumax.adamw(flags.learning_rate))
    optimizer = nnx.Optimizer(model, accumax.accumulate(inner, every_k), wrt=nnx.Param)

    size = flags.batch_size
    if flags.memory_budget:
        rows = np.zeros(devices * size, int)
        batch, weights = jax.device_put((Images(images.pixels[rows], images.labels[rows]), np.float32(rows)), P("data"))
        keywords = {"weights": weights, "key": jax.random.key(0), "flush": False}
        size = cli.size_within(flags.memory_budget, build_step, size, model, optimizer, batch, **keywords)
    train_step = build_step(size)

    settings = {"--batch-size": flags.batch_size, "--seed": flags.seed, "devices": devices}
    settings |= {"images": str(images.pixels.shape), "classes": model.head.out_features}
    with Checkpoints(flags.checkpoints, {"model": model, "optimizer": optimizer}, settings) as checkpoints:
        # The order of the images and the dropout key follow from the step, so the step is all the position there is.
        step, per_epoch = checkpoints.start(flags.resume), -(-len(images.labels) // (devices * flags.batch_size))
        for epoch in range(step // per_epoch, flags.epochs):
            order = np.random.default_rng([flags.seed, epoch]).permutation(len(images.labels))
            batches = padded_batches(order, devices * flags.batch_size)[step % per_epoch :]
            for rows, weights in cli.progress(batches, "step", leave=False):
                step += 1
                batch, weights = jax.device_put((Images(images.pixels[rows], images.labels[rows]), weights), P("data"))
                key = jax.random.fold_in(jax.random.key(flags.seed), step)
                # An epoch's last window is short, and its last batch partly padding. The weights keep its mean exact.
                info = train_step(model, optimizer, batch, weights=weights, key=key, flush=step % per_epoch == 0)
                cli.finite(info.loss)
                if step % flags.checkpoint_every == 0 or step == flags.epochs * per_epoch:
                    checkpoints.save(step)
            print(
                f"epoch {epoch + 1}: {accumax.update_count(optimizer)} updates, "
                f"last loss {accumax.last_window(optimizer).value:.3f}, "
                f"held-out accuracy {accuracy(model, held_out):.1f}%"
            )
    print(f"{step // per_epoch} epochs are done. The checkpoints are in {flags.checkpoints}.")
    return model


def main(argv: Sequence[str] | None = None) -> Classifier:
    flags = parse_flags(argv)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))):
        return train(flags, *load_images(flags.data))


if __name__ == "__main__":
    main()
