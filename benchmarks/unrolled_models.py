"""Three Linen models whose layers are a Python loop. Each takes the wrapper for its blocks: `nn.remat`, or none."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

Wrap = Callable[[type[nn.Module]], type[nn.Module]]
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
Conv = functools.partial(nn.Conv, dtype=jnp.bfloat16)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, dropout = x.shape[-1], nn.Dropout(0.1, deterministic=False)
        x += dropout(nn.MultiHeadDotProductAttention(width // 64, dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(x)))
        return x + dropout(Dense(width)(nn.gelu(Dense(4 * width)(nn.LayerNorm(dtype=x.dtype)(x)))))


class Transformer(nn.Module):
    wrap: Wrap
    depth: int = 12

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(1024, 768, dtype=jnp.bfloat16)(tokens)
        for _ in range(self.depth):
            x = self.wrap(Block)()(x)
        return Dense(1024)(nn.LayerNorm(dtype=x.dtype)(x))


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def layer(x: Array, width: int, size: int, stride: int = 1) -> Array:
            return nn.BatchNorm(False, dtype=x.dtype)(Conv(width, (size, size), stride, use_bias=False)(x))

        y = layer(nn.relu(layer(nn.relu(layer(x, self.width, 1)), self.width, 3, self.stride)), 4 * self.width, 1)
        return nn.relu(y + (x if x.shape == y.shape else layer(x, 4 * self.width, 1, self.stride)))


class ResNet(nn.Module):
    """With the default depths, ResNet-50."""

    wrap: Wrap
    depths: tuple[int, ...] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        x = nn.relu(nn.BatchNorm(False, dtype=jnp.bfloat16)(Conv(64, (7, 7), 2, use_bias=False)(pixels)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for i in range(depth):
                x = self.wrap(Bottleneck)(64 * 2**stage, 2 if stage and not i else 1)(x)
        return Dense(1000)(x.mean(axis=(1, 2)))


class Residual(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x
        for _ in range(2):
            y = Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(dtype=x.dtype)(y)))
        return y + (x if x.shape == y.shape else Conv(self.width, (1, 1))(x))


class UNet(nn.Module):
    """As in diffusion models, every block on the way down has a skip connection to one on the way up."""

    wrap: Wrap
    widths: tuple[int, ...] = (128, 256, 256, 512)

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        x, skips, block = Conv(self.widths[0], (3, 3))(pixels), [], self.wrap(Residual)
        for width in self.widths:
            for _ in range(2):
                skips.append(x := block(width)(x))
            x = Conv(width, (3, 3), 2)(x)
        x = block(self.widths[-1])(x)
        for width in reversed(self.widths):
            x = jax.image.resize(x, (*skips[-1].shape[:3], x.shape[-1]), "nearest")
            for _ in range(2):
                x = block(width)(jnp.concatenate([x, skips.pop()], axis=-1))
        return Conv(3, (3, 3))(nn.silu(nn.GroupNorm(dtype=x.dtype)(x)))
