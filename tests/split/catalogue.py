"""Calls of JAX's public functions, which between them reach every primitive.

Most functions are found by their module, and tried on a few kinds of arguments. Those that need more are written out.
"""

import contextlib
import inspect
import warnings

import jax
import jax.numpy as jnp
import jax.scipy.cluster.vq
import jax.scipy.optimize
import numpy as np
from jax import lax, random, scipy
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import layout
from jax.sharding import PartitionSpec as P

from accumax._jaxpr.interpreter import trace

DTYPES = [jnp.float32, jnp.int32, jnp.bool_, jnp.uint32, jnp.complex64, jnp.bfloat16]
SHAPE = 4, 6, 6
KEY = jax.eval_shape(random.key, 0)

MODULES = [jnp, jnp.linalg, jnp.fft, lax, lax.linalg, jax.nn, random, jax.image]
MODULES += [x for x in vars(scipy).values() if inspect.ismodule(x)]
MODULES += [x for x in vars(scipy.stats).values() if inspect.ismodule(x)]
NOT_OF_ARRAYS = {"load", "save", "savez", "fromfile", "set_printoptions", "printoptions"}

ARGUMENTS = [lambda f, key, x, n=n: f(*[x] * n) for n in (1, 2, 3, 4)]
ARGUMENTS += [lambda f, key, x: f(x, 1)]
DRAWS = [lambda f, key, x, n=n: f(key, *[x] * n) for n in (1, 2, 3)]
DRAWS += [lambda f, key, x: f(key, x.shape, x.dtype), lambda f, key, x: f(key)]

ROWS, LABELS = np.arange(4), np.array([2, 0, 3, 0])
NHWC = "NWC", "WIO", "NWC"


def convolved(x, features=1, batches=1):
    kernel = x[:2, : 6 // features].repeat(2, axis=2)
    groups = {"feature_group_count": features, "batch_group_count": batches}
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=NHWC, **groups)


def pooled(x, start, fn):
    return lax.reduce_window(x, np.array(start, x.dtype), fn, (1, 2, 1), (1, 2, 1), "VALID")


def scaled_dot(x):
    x, scales = jnp.tile(x, 32).astype(jnp.float8_e4m3fn), x.astype(jnp.float8_e8m0fnu)
    numbers = ((2,), (2,)), ((0,), (0,))
    return lax.scaled_dot(x, x, lhs_scale=scales, rhs_scale=scales, dimension_numbers=numbers)


def with_each_key(draw):
    return lambda key, x: jax.vmap(draw)(random.split(key, len(x)), x)


def in_turn(fn):
    """Make a collective a reduction of the array's own axis."""
    return lambda key, x: jax.vmap(lambda x: fn(x, "mapped"), axis_name="mapped", out_axes=None)(x)


WRITTEN_OUT = [
    *(
        lambda key, x, name=name: getattr(x.at[LABELS], name)(x[LABELS])
        for name in ("set", "add", "subtract", "multiply", "max", "min")
    ),
    *(lambda key, x, name=name: getattr(x.at[ROWS, LABELS], name)(x[:, 0]) for name in ("set", "add", "max")),
    *(lambda key, x, f=f: f(x, axis=(0, 2)) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.any, jnp.all)),
    *(lambda key, x, f=f: f.reduce(x, axis=1) for f in (jnp.bitwise_or, jnp.bitwise_and, jnp.bitwise_xor)),
    *(lambda key, x, f=f: f(x, axis=1) for f in (jnp.argmax, jnp.argmin, jnp.sort, jnp.flip, jnp.unstack)),
    *(lambda key, x, f=f: f([x, x], axis=1) for f in (jnp.stack, jnp.concatenate)),
    *(in_turn(f) for f in (lax.psum, lax.pmax, lax.pmin)),
    lambda key, x: x[ROWS, LABELS] + x[:, LABELS[0]] + x[LABELS, 1] + x[:, ::2, 1:].sum(),
    lambda key, x: jnp.take_along_axis(x, jnp.ones((4, 6, 1), int), 2),
    lambda key, x: jnp.take_along_axis(x[0], jnp.arange(6)[:, None], 1),
    lambda key, x: jax.vmap(lambda x, i: x.at[i].add(x[0]))(x, LABELS),
    lambda key, x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (0, 1, 0), (4, 2, 6)), (0, 3, 0)),
    lambda key, x: jnp.split(jnp.tile(x, (2, 1, 1)), 2),
    lambda key, x: jnp.tile(x[:1], (4, 1, 1)),
    lambda key, x: lax.pad(x, jnp.zeros((), x.dtype), [(4, 0, 0), (-2, 2, 0), (1, 0, 1)]),
    lambda key, x: x.reshape(2, 12, 6).reshape(24, 6).reshape(4, 36).reshape(6, 24),
    lambda key, x: lax.reshape(x, (6, 24), dimensions=(2, 0, 1)),
    lambda key, x: jnp.einsum("abc,dcb->da", x, x) + jnp.einsum("abc,adb->a", x, x),
    lambda key, x: convolved(x),
    lambda key, x: convolved(x, features=3),
    lambda key, x: convolved(x, batches=2),
    lambda key, x: pooled(x, 0, lax.add),
    lambda key, x: pooled(x, -np.inf, lax.max),
    lambda key, x: pooled(x, np.inf, lax.min),
    lambda key, x: lax.stop_gradient(pooled(lax.stop_gradient(x), 1, lax.mul)),
    lambda key, x: jax.jvp(lambda x: pooled(x, -np.inf, lax.max), (x,), (x,)),
    lambda key, x: lax.reduce((x, x), (x[0, 0, 0], x[0, 0, 1]), lambda a, b: (a[0] * b[0], a[1] + b[1]), (1,)),
    lambda key, x: (lax.top_k(x, 2), lax.top_k(x, 2, axis=1)),
    lambda key, x: lax.approx_max_k(x, 2),
    lambda key, x: lax.reduce_precision(x, 5, 3),
    lambda key, x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint8), jnp.int32),
    lambda key, x: lax.broadcasted_iota(x.dtype, x.shape, 1) + lax.empty(x.shape, x.dtype),
    lambda key, x: lax.linalg.tridiagonal_solve(x[..., 0], x[..., 1], x[..., 2], x),
    lambda key, x: lax.linalg.householder_product(x, x[..., 0]),
    lambda key, x: lax.linalg.ormqr(x, x[..., 0], x),
    lambda key, x: lax.linalg.qr(x, pivoting=True),
    lambda key, x: lax.linalg.lu_pivots_to_permutation(x, 6),
    lambda key, x: scaled_dot(x),
    lambda key, x: jax.image.resize(x, (4, 9, 3), "cubic"),
    lambda key, x: scipy.ndimage.map_coordinates(x[0], [x, x], 1),
    lambda key, x: scipy.sparse.linalg.cg(x[0], x[1, 0]),
    lambda key, x: jax.device_put((checkpoint_name(x, "x"), x[0]), jax.memory.Space.Device),
    lambda key, x: layout.with_layout_constraint(x, layout.Layout((2, 0, 1))),
    lambda key, x: jax.extend.random.threefry_2x32(random.key_data(key), x),
    lambda key, x: random.wrap_key_data(random.key_data(random.clone(jax.vmap(random.key)(x[:, 0, 0])))),
    *(with_each_key(f) for f in (random.gamma, random.poisson, lambda key, x: random.split(key))),
    with_each_key(lambda key, x: random.bits(random.fold_in(key, x[0, 0]), x.shape)),
    *(lambda key, x, dtype=dtype: random.bits(key, (5, 3, 3), dtype) for dtype in (jnp.uint8, jnp.uint16)),
]

ON_EXPLICIT_AXES = [lambda key, x: jax.reshard(x, P(None, None, "model"))]
ON_AUTOMATIC_AXES = [lambda key, x: lax.with_sharding_constraint(x, P(None, None, "model"))]
ON_EACH_DEVICE = [
    *(lambda key, x, f=f: f(x, "model") for f in (lax.psum, lax.pmax, lax.pmin, lax.all_gather)),
    lambda key, x: lax.all_gather(x, "model", axis=1, tiled=True),
    lambda key, x: lax.all_gather(x, "model", tiled=True, to="invarying"),
    lambda key, x: lax.psum_scatter(x, "model", scatter_dimension=1, tiled=True),
    lambda key, x: lax.all_to_all(x, "model", 1, 2, tiled=True),
    lambda key, x: lax.ppermute(x, "model", [(0, 1), (1, 0)]),
    lambda key, x: x * lax.psum(x, "model"),
]


def programs_of(call, shape, dtype, make=lambda shape, dtype: jax.ShapeDtypeStruct(shape, dtype)):
    """Return a call as a program, and its gradient too if it has one. Return none if it takes no such arguments."""

    def gradient(key, x):
        results, pullback = jax.vjp(lambda x: [y for y in jax.tree.leaves(call(key, x)) if is_inexact(y)], x)
        return pullback(results)

    is_inexact, found = lambda x: jnp.issubdtype(x.dtype, jnp.inexact), []
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        found.append(trace(lambda key, x: call(key, x), KEY, make(shape, dtype)).program)
        if dtype == jnp.float32:
            found.append(trace(gradient, KEY, make(shape, dtype)).program)
    return found


def public_programs():
    """Yield a program for each public function, for each dtype that it takes."""
    functions = {
        id(f): (module, f)
        for module in MODULES
        for name, f in vars(module).items()
        if callable(f) and not inspect.isclass(f) and not name.startswith("_") and name not in NOT_OF_ARRAYS
    }
    for module, f in functions.values():
        calls = [
            lambda key, x, f=f, given=given: given(f, key, x) for given in (DRAWS if module is random else ARGUMENTS)
        ]
        attempts = (
            (call, shape, dtype) for shape in (SHAPE, SHAPE[1:], SHAPE[2:]) for call in calls for dtype in DTYPES[:2]
        )
        if found := next((x for x in attempts if programs_of(*x)), None):
            # The functions of `scipy` are made of the others, and cast what they get to a float.
            dtypes = [found[2]] if "scipy" in module.__name__ else DTYPES
            yield from (program for dtype in dtypes for program in programs_of(*found[:2], dtype))
