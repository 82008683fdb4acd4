"""`remat=True` beside checkpoints that are placed by hand, compiled for an H100 and never run."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import accumax
from benchmarks import h100_target
from benchmarks.harness import Row, Table, Tree, peak_bytes, sized
from benchmarks.unrolled_models import ResNet, Transformer, UNet, Wrap
from benchmarks.work import multiplications

MODELS: dict[str, tuple[Callable[[Wrap], nn.Module], jax.ShapeDtypeStruct]] = {
    "transformer with dropout, 16 x 1,024 tokens": (
        functools.partial(Transformer, depth=sized(12, 1)),
        jax.ShapeDtypeStruct((16, 1024), jnp.int32),
    ),
    "ResNet-50, 128 images of 224 x 224": (ResNet, jax.ShapeDtypeStruct((128, 224, 224, 3), jnp.bfloat16)),
    "U-Net, 32 images of 128 x 128": (UNet, jax.ShapeDtypeStruct((32, 128, 128, 3), jnp.bfloat16)),
}


def cost(model: nn.Module, batch: jax.ShapeDtypeStruct, remat: bool) -> tuple[float, int]:
    """Return the peak of a gradient in GiB, and the multiplications of its matrix products and convolutions."""

    def loss_fn(params: Tree, x: Array, key: Array, state: Tree) -> Tree:
        y, state = model.apply({"params": params} | state, x, mutable=list(state), rngs={"dropout": key})
        return jnp.square(y.astype(jnp.float32)).mean(), state

    def gradient(params: Tree, x: Array, key: Array, state: Tree) -> Tree:
        grad_fn = accumax.batch_grad(loss_fn, has_state=True, remat=remat)
        return grad_fn(params, x, key=key, state=state)

    state = jax.eval_shape(model.init, key := jax.random.key(0), batch)
    args = state.pop("params"), batch, key, state
    return peak_bytes(h100_target.compile_for_one(gradient, *args)) / 2**30, multiplications(gradient, *args)


def run() -> Iterator[Table]:
    h100_target.prepare(h100_target.NO_REMAT)
    rows: list[Row] = []
    for name, (model, batch) in list(MODELS.items())[: sized(3, 1)]:
        plain = model(lambda block: block)
        none, by_hand, ours = cost(plain, batch, False), cost(model(nn.remat), batch, False), cost(plain, batch, True)
        rows.append(
            {"": name, "no remat": none[0], "by hand": by_hand[0], "remat=True": ours[0]}
            | {"peak over by hand": ours[0] / by_hand[0], "products over by hand": ours[1] / by_hand[1]}
        )
    yield Table("H100: peak GiB of a gradient", rows)
