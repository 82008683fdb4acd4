"""Random functions in which the examples stay apart, or meet, in every way.

All axes have one length, so that a splitter which takes one for another gives a wrong number and no error.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers import normal

N = 4
KEY = jax.random.key(1)
LABELS = np.int32([2, 0, 3, 0])


@jax.custom_vjp
def clipped_cotangent(x):
    """Its rule is not linear, and reads the whole batch's cotangent."""
    return x


clipped_cotangent.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.sqrt(1 + jnp.square(g).sum()),))


@jax.custom_jvp
def straight_through(x):
    return jnp.tanh(x)


straight_through.defjvp(lambda primals, tangents: (jnp.tanh(*primals), 2 * tangents[0]))


def along(fn):
    """Return an operation that applies `fn` with a random axis moved to the front, and back to a random place."""
    return lambda r: (
        lambda x, y, w, a=r.randrange(3), b=r.randrange(3): jnp.moveaxis(fn(jnp.moveaxis(x, a, 0), y, w), 0, b)
    )


def with_axis(fn):
    return lambda r: functools.partial(fn, a=r.randrange(3))


def with_axes(fn):
    return lambda r: functools.partial(fn, a=tuple(r.sample(range(3), r.randint(1, 3))))


def permuted(fn):
    return lambda r: functools.partial(fn, a=r.sample(range(3), 3))


def halves(x, y, w, a):
    first, second = jnp.split(jnp.sin(jnp.concatenate([x, y], a)), 2, a)
    return first - 2 * second


def merged(x, y, w, a):
    rows = x.transpose(a).reshape(N * N, N) @ w
    return (rows + rows[jnp.arange(N * N), jnp.tile(LABELS, N)][:, None]).reshape(N, N, N)


def convolved(x, y, w, a):
    kernel = jnp.stack([w, w.T, w])
    return lax.conv_general_dilated(x.transpose(a), kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


OPERATIONS = [
    lambda r: lambda x, y, w: jnp.tanh(x) * y + w[0],
    lambda r: lambda x, y, w: jnp.sin(x @ w),
    lambda r: lambda x, y, w: x + jnp.tanh(y @ w.T),
    lambda r: lambda x, y, w: clipped_cotangent(x) + straight_through(y),
    permuted(lambda x, y, w, a: x.transpose(a) + y),
    permuted(lambda x, y, w, a: jnp.tanh(x.transpose(a) @ y / N)),
    permuted(lambda x, y, w, a: jnp.tanh(jnp.tensordot(x, y, (a[:2], a[1:])) / N) + x),
    permuted(lambda x, y, w, a: x.transpose(a).reshape(2, -1).T.reshape(N, N, N)),
    permuted(merged),
    permuted(convolved),
    with_axes(lambda x, y, w, a: x - y.mean(a, keepdims=True)),
    with_axes(lambda x, y, w, a: x * y.max(a, keepdims=True) + y.min(a)),
    with_axes(lambda x, y, w, a: x / jnp.sqrt(1 + y.var(a, keepdims=True))),
    with_axes(lambda x, y, w, a: x + (y > 0).any(a, keepdims=True) + (y > 0).sum(a, keepdims=True) / N),
    with_axes(lambda x, y, w, a: x + 0.5 * y.sum(a) - jnp.flip(y, a)),
    with_axis(halves),
    with_axis(lambda x, y, w, a: jax.nn.softmax(x, a) + y),
    with_axis(lambda x, y, w, a: jnp.roll(x, 1, a)),
    with_axis(lambda x, y, w, a: jnp.roll(x, 2, a) + jnp.cumsum(y, a) / N),
    with_axis(lambda x, y, w, a: jnp.sort(x + DISTINCT, a)),
    with_axis(lambda x, y, w, a: jnp.take(x, LABELS, a) + jnp.take(y, jnp.arange(N), a)),
    with_axis(lambda x, y, w, a: jnp.take_along_axis(x, jnp.argsort(y + DISTINCT, a), a)),
    with_axis(lambda x, y, w, a: x + w[(y + DISTINCT).argmax(a)]),
    with_axis(lambda x, y, w, a: x + w.at[(y + DISTINCT).argmax(a)].add(x / N)),
    with_axis(lambda x, y, w, a: x * lax.broadcasted_iota(x.dtype, x.shape, a) / N),
    with_axis(lambda x, y, w, a: jnp.stack([x, y], a).mean(a + 1).repeat(2, a)),
    with_axis(
        lambda x, y, w, a: lax.slice_in_dim(jnp.tile(x, [3 if i == a else 1 for i in range(3)]), N, 2 * N, axis=a)
    ),
    lambda r: lambda x, y, w, i=r.randrange(9): x * jax.random.bernoulli(jax.random.fold_in(KEY, i), 0.7, x.shape),
    lambda r: lambda x, y, w, i=r.randrange(1, 3): x + jax.random.normal(KEY, x.shape[:i] + (1,) * (3 - i)),
    along(lambda x, y, w: x + jax.vmap(lambda k: jax.random.uniform(k, (N, N)))(jax.random.split(KEY, N))),
    along(lambda x, y, w: y + x[jnp.arange(N), LABELS][:, None]),
    along(lambda x, y, w: y + x[np.arange(N)[::-1], LABELS][:, None] + x[LABELS, np.arange(N)]),
    along(lambda x, y, w: x.at[jnp.arange(N), LABELS].set(y[:, 0])),
    along(
        lambda x, y, w: y + jnp.take_along_axis(x[0], jnp.arange(N)[:, None], 1) * x[:, jnp.arange(N), jnp.arange(N)]
    ),
    along(lambda x, y, w: jnp.maximum(x, y) - jnp.clip(x, -0.3, 0.4) * (x == x.max(axis=1, keepdims=True))),
    along(lambda x, y, w: x.at[LABELS].add(y).at[1].multiply(2)),
    along(lambda x, y, w: jnp.pad(x[1:], [(0, 1), (0, 0), (0, 0)]) + lax.dynamic_slice_in_dim(y, 1, 1)),
    along(lambda x, y, w: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME")),
    along(lambda x, y, w: lax.map(lambda row: jnp.sin(row @ w), x)),
]
DISTINCT = np.random.default_rng(0).normal(size=(N, N, N)).astype(np.float32)  # So that rounding breaks no tie.


def scanned(body, r):
    reverse, axis = r.random() < 0.3, r.randrange(3)

    def over_layers(x, y, w):
        def step(carry, own):
            new = body(carry[0], y, own + w)
            return (jnp.tanh(new), carry[1] + new.mean()), new

        (last, total), stacked = lax.scan(step, (x, 0.0), jnp.stack([w, w.T]) / 2, reverse=reverse)
        return last + total * stacked[0] / 2

    def over_time(x, y, w):
        step = lambda state, row: (new := jnp.tanh(state @ w + row), new)
        return body(lax.scan(step, jnp.zeros((N, N)), jnp.moveaxis(x, axis, 0), reverse=reverse)[1], y, w)

    return over_layers if r.random() < 0.7 else over_time


def branched(body, r):
    test = r.choice([lambda x, w: x.mean() > 0.01, lambda x, w: w.sum() > 0])
    return lambda x, y, w: lax.cond(test(x, w), body, lambda x, y, w: x - y.mean() * w, x, y, w)


def looped(body, r):
    """A while loop has no reverse mode, so its result is a constant."""
    is_mapped = r.random() < 0.5

    def doubled(x):
        return lax.while_loop(lambda x: jnp.abs(x).max() < 3.1, lambda x: 2 * x + 0.3, jnp.abs(x))

    def loop(x, y, w):
        x, y, w = lax.stop_gradient((x, y, w))
        if is_mapped:
            return jax.vmap(doubled)(x)
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.tanh(body(c[1], y, w))), (0, x))[1]

    return lambda x, y, w: x * jnp.sin(loop(x, y, w))


WRAPPERS = [lambda body, r: jax.jit(body), lambda body, r: jax.checkpoint(body), scanned, scanned, branched, looped]


def block(r, depth):
    steps = [
        r.choice(WRAPPERS)(block(r, depth + 1), r)
        if r.random() < 0.3 / (depth + 1) and depth < 2
        else r.choice(OPERATIONS)(r)
        for _ in range(r.randint(2, 4) if depth == 0 else r.randint(1, 2))
    ]
    others = [r.randrange(i + 2) for i in range(len(steps))]

    def run(x, y, w):
        values = [y, x]
        for step, other in zip(steps, others, strict=True):
            values.append(step(values[-1], values[other], w))
        return values[-1]

    return run


ENDS = [
    jnp.mean,
    jnp.sum,
    lambda x: jnp.sqrt(jnp.square(x).mean() + 1),
    lambda x: jax.nn.logsumexp(x),
    lambda x: x[0].mean(),
]


def random_loss(seed):
    """Return `loss_fn(w, batch)`, which has an aux, and its arguments."""
    r = random.Random(seed)
    body, end = block(r, 0), r.choice(ENDS)

    def loss_fn(w, batch):
        out = body(batch[0] @ w, batch[1], w)
        return end(jnp.sin(out)), {"each": out[:, 0], "largest": out.max()}

    return loss_fn, normal(seed, N, N) / 2, (normal(seed + 1, N, N, N), normal(seed + 2, N, N, N))
