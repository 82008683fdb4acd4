"""Random losses, in which parameters travel by every route. All shapes are alike, so a mix-up raises no error."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import accumax

D = 3
SHAPES = {"a": (D, D), "b": (D, D), "stack": (D, D, D), "other stack": (D, D, D), "stacks": (D, D, D, D)}


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a layer can read."""

    arrays: tuple  # Parameters and slices of them, as this part of the program sees them.
    table: jax.Array | None  # A parameter that is only ever looked up.
    ids: jax.Array  # One for each example; many are out of range.
    index: jax.Array  # A traced -1.

    def of_rank(self, rank):
        return [x for x in self.arrays if x.ndim == rank]

    def also(self, *arrays):
        return dataclasses.replace(self, arrays=(*arrays, *arrays, *self.arrays))  # New ones are likelier to be read.


@jax.custom_vjp
def doubled_backward(x):
    return x


doubled_backward.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


@jax.custom_jvp
def rolled(x):
    return jnp.roll(x, 1, axis=0)


rolled.defjvp(lambda x, t: (rolled(*x), jnp.concatenate([t[0][-1:], t[0][:-1]])))

LOOKUPS = [
    lambda t, i: t[i],
    lambda t, i: jnp.take(t, i, axis=0, fill_value=0.5),
    lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    lambda t, i: t.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False),
    lambda t, i: jax.vmap(lambda j: t[j])(i),
    lambda t, i: jax.vmap(lambda j: lax.dynamic_index_in_dim(t, j, keepdims=False, allow_negative_indices=False))(i),
    lambda t, i: t[jnp.stack([i, i + 1], axis=1)].mean(axis=1),
    lambda t, i: jnp.concatenate([t[i, 1:], t[i, 0][:, None]], axis=1),
]
ROW_BY_ROW = [
    lambda t, row: t * row,
    lambda t, row: t + row[:, None],
    lambda t, _: t / jnp.sqrt(1 + jnp.square(t).sum(axis=1, keepdims=True)),
    lambda t, _: jnp.concatenate([t[:, 1:], jnp.tanh(t[:, :1])], axis=1),
    lambda t, _: t.at[0].set(0),
    lambda t, row: t.at[-1].set(row),
    lambda t, _: jax.jit(lambda a, b: jnp.where(a > 0, a, jnp.sin(b)))(t, t),
    lambda t, row: jnp.logaddexp(jax.nn.relu(t), t * row),
]


class Program:
    """A loss for each example, `program(params, batch)`.

    JAX may trace a part of it any number of times, so each part draws its choices from a seed of its own.
    """

    def __init__(self, seed):
        self.seed = seed
        self.narrow = [None, None, None, jnp.bfloat16, jnp.float16][seed % 5]

    def params(self):
        rng = np.random.default_rng(self.seed)
        return {name: np.float32(rng.normal(0, 0.5, shape)) for name, shape in (SHAPES | {"table": (D, D)}).items()}

    def batch(self, size):
        rng = np.random.default_rng(self.seed + 1)
        ids = rng.choice([0, 1, 2, 2, -1, -100, 3, 50], size)
        return {"x": np.float32(rng.normal(size=(size, D))), "ids": np.int32(ids)}

    def __call__(self, params, batch):
        arrays = tuple(params[name] for name in SHAPES)
        scope = Scope(arrays, params["table"], batch["ids"], (arrays[0].ravel()[0] > 99).astype(int) - 1)
        return jnp.sin(self.layers([self.seed], 3, scope, batch["x"])).sum(axis=1)

    def layers(self, seed, depth, scope, x):
        rng = np.random.default_rng(seed)
        simple = [self.dense, self.dense, self.lookup, self.sparse_lookup, self.cancelling, self.every_trip]
        nested = [self.scan] * 3 + [self.carried, self.mapped, self.call, self.call, self.cond, self.vmap, self.chunks]
        for i in range(1 + (depth > 1) + (rng.random() < 0.3)):
            layer = pick(rng, nested if rng.random() < [0, 0.4, 0.55, 0.9][depth] else simple)
            x = layer(rng, functools.partial(self.layers, [*seed, i + 1], depth - 1), scope, x)
        return x

    def array(self, rng, scope, rank):
        """Return a parameter of this rank, or a slice of one, after some operations that keep its shape."""
        if (larger := scope.of_rank(rank + 1)) and rng.random() < 0.15:
            x, slice_at = pick(rng, larger), functools.partial(lax.dynamic_index_in_dim, keepdims=False)
            x = pick(rng, [x[1], slice_at(x, scope.index), slice_at(x, scope.index, allow_negative_indices=False)])
        else:
            x = pick(rng, scope.of_rank(rank))
        routes = [doubled_backward, rolled, jax.jit(jnp.copy), lax.optimization_barrier, lambda x: x.mT]
        routes += [lambda x: x + 0.5 * x, lambda x: x + lax.stop_gradient(x) / 2]
        routes += [lambda x: x.astype(self.narrow)] * 4 if self.narrow else []
        while rng.random() < 0.3:
            x = pick(rng, routes)(x)
        return x

    def dense(self, rng, _, scope, x):
        return x + jnp.tanh(x @ self.array(rng, scope, 2).astype(x.dtype))

    def cancelling(self, rng, _, scope, x):
        """The gradient is what is left when terms that are a thousand times larger have cancelled."""
        w, shrink = self.array(rng, scope, 2), pick(rng, [lambda h: h - 0.7 * h, lambda h: h - 0.7 * h[jnp.arange(D)]])
        h = w.astype(self.narrow or x.dtype)
        h = lax.fori_loop(0, 6, lambda _, h: shrink(h), h, unroll=pick(rng, [1, True]))
        return x + jnp.tanh(x @ (1024 * h.astype(x.dtype)))

    def every_trip(self, rng, _, scope, x):
        w, trips = self.array(rng, scope, 2), pick(rng, [5, 5 if self.narrow else 300])
        return lax.fori_loop(0, trips, lambda _, x: x + jnp.tanh(x @ w.astype(x.dtype)) / trips, x)

    def lookup(self, rng, _, scope, x):
        return x + jnp.cos(x) * pick(rng, LOOKUPS)(self.array(rng, scope, 2), scope.ids).astype(x.dtype)

    def sparse_lookup(self, rng, inner, scope, x):
        if scope.table is None:
            return self.lookup(rng, inner, scope, x)
        table, row = scope.table, self.array(rng, scope, 2)[0].astype(x.dtype)
        while rng.random() < 0.5:
            table = pick(rng, ROW_BY_ROW)(table, row)
        return x + jnp.cos(x) * pick(rng, LOOKUPS)(table, scope.ids)

    def scan(self, rng, inner, scope, x):
        def body(x, slices):
            x = inner(scope.also(*slices), x)
            return x, jnp.sin(x)

        stacks = [self.array(rng, scope, pick(rng, [3, 3, 4])) for _ in range(rng.integers(1, 3))]
        body = pick(rng, [body, jax.checkpoint(body), jax.jit(body)])
        x, each = lax.scan(body, x, stacks, reverse=rng.random() < 0.3, unroll=pick(rng, [1, 1, 2]))
        return x + each[0] if rng.random() < 0.5 else x

    def carried(self, rng, inner, scope, x):
        change = pick(rng, [lambda a, b: (a, b), lambda a, b: (b, a), lambda a, b: (a, a), lambda a, b: (a, a + b)])

        def body(_, carry):
            return inner(scope.also(*carry[1]), carry[0]), change(*carry[1])

        pair = tuple(self.array(rng, scope, 2).astype(x.dtype) for _ in range(2))
        x, (a, _) = lax.fori_loop(0, 2, body, (x, pair))
        return x + jnp.tanh(x @ a) if rng.random() < 0.5 else x

    def mapped(self, rng, _, scope, x):
        w = self.array(rng, scope, 2)
        return x + jnp.tanh(x @ lax.map(lambda row: w @ row, w).astype(x.dtype))

    def call(self, rng, inner, scope, x):
        dots = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
        given = [self.array(rng, scope, rank) for rank in (2, 3)]
        fn = pick(rng, [jax.jit, jax.jit, jax.checkpoint, dots])(lambda x, *ws: (inner(scope.also(*ws), x), ws[0]))
        x, returned = fn(x, *given, *given)
        return x + jnp.tanh(x @ returned.astype(x.dtype)) if rng.random() < 0.5 else x

    def cond(self, rng, inner, scope, x):
        scope, w = dataclasses.replace(scope, table=None), self.array(rng, scope, 2)
        taken, other = lambda v: inner(scope.also(v), x), lambda v: x @ (v * w).astype(x.dtype)
        return lax.cond(scope.index < 0, taken, other, w)

    def vmap(self, _, inner, scope, x):
        return jax.vmap(lambda x, i: inner(dataclasses.replace(scope, ids=i[None]), x[None])[0])(x, scope.ids)

    def chunks(self, rng, inner, scope, x):
        encode = lambda w, part: inner(dataclasses.replace(scope.also(w), ids=part[1]), part[0])
        return accumax.chunked(encode, max(len(x) // 2, 1))(self.array(rng, scope, 2), (x, scope.ids))


def pick(rng, options):
    return options[rng.integers(len(options))]
