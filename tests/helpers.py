import contextlib
import itertools
import json
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax._fit.fitting import FOR_REMAT_ON_A_CPU
from benchmarks import h100_target, transformer
from benchmarks.harness import peak_bytes

try:
    from flax import nnx
except ImportError:  # NNX imports private names of JAX's, and so lags behind a new release.
    nnx = None
needs_nnx = pytest.mark.skipif(nnx is None, reason="this Flax's NNX does not import on this jax")

DEVICE = os.environ.get("DEVICE", "cpu")
ON_A_GPU = DEVICE in ("cuda", "h100")
on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="this is about XLA's CPU back end")

ADAMW = optax.chain(accumax.clip_by_global_norm(1.0), accumax.adamw(0.1))
ROOT = Path(__file__).parent.parent
SCRIPT_ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "4",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # As in conftest.py, so that a script rounds as the tests do.
}

# These undo what conftest.py does to compile quickly.
AS_USERS_COMPILE = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
if DEVICE == "cpu" and jax.__version_info__ < (0, 11):
    AS_USERS_COMPILE["xla_cpu_use_fusion_emitters"] = True

AS_FOR_REMAT = FOR_REMAT_ON_A_CPU if DEVICE == "cpu" else {}


def crossed(**axes):
    """Parametrize with every value of the first two axes together, and the values of the others in turn."""
    first, second, *others = (list(values) for values in axes.values())
    pairs = itertools.product(enumerate(first), enumerate(second))
    cases = [(a, b, *(x[(i + j) % len(x)] for x in others)) for (i, a), (j, b) in pairs]
    return pytest.mark.parametrize(tuple(axes), cases)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a).astype(np.complex128), np.asarray(b).astype(np.complex128)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=False)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def normal(seed, *shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def stepper(tx):
    def step(params, state, grads, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def through_a_step(grad_fn):
    """Return the gradient function that `make_step` runs with a window."""
    tx = accumax.accumulate(optax.sgd(1.0), 1)

    def run(params, *args, **keywords):
        after, _, info = accumax.make_step(grad_fn, tx)(params, tx.init(params), *args, **keywords)
        return optax.tree.sub(params, after), info

    return run


def train(tx, grads, params=None, state=None, **per_call):
    """Return the parameters and state after a jitted call for each gradient. Keywords have a value for each call."""
    params = jnp.zeros(()) if params is None else params
    state = tx.init(params) if state is None else state
    step = jax.jit(stepper(tx))
    for i, grad in enumerate(grads):
        params, state = step(params, state, grad, **{name: values[i] for name, values in per_call.items()})
    return params, state


def dense(tree):
    is_sparse = lambda x: isinstance(x, accumax.RowSparse)
    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


@contextlib.contextmanager
def compiles_of(name):
    """Give a list that grows with each compile of the jitted function of this name."""
    found = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and fun_name == f"jit({name})":
            found.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def compiled(fn, *args, donate=(), **options):
    """Compile with the fusion that users get, for a count of bytes or kernels."""
    if DEVICE == "h100":
        return h100_target.compile_for_one(fn, *args, donate=donate)
    if DEVICE == "cpu" and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = True
    return jax.jit(fn, donate_argnums=donate).lower(*args).compile(options or None)


def on_the_target(*args):
    """Return arguments for which a jitted function compiles where `compiled` would."""
    return h100_target.shapes_on_one(args) if DEVICE == "h100" else args


def workspace(program):
    """Return the bytes that cuBLAS takes for its matrix products, whatever their size."""
    return max(map(int, re.findall(r"s8\[(\d+)\]\S*\) custom-call\(.*__cublas", program.as_text())), default=0)


def scratch(fn, *args, donate=(), **options):
    program = compiled(fn, *args, donate=donate, **options)
    return program.memory_analysis().temp_size_in_bytes - workspace(program)


def peak(fn, *args, donate=()):
    program = compiled(fn, *args, donate=donate)
    return peak_bytes(program) - workspace(program)


def bytes_a_parameter(way, **sizes):
    """Return the peak of a step of the benchmarks' transformer, whose activations hardly count."""
    params = transformer.shapes(**{"layers": 24, "width": 1024, "vocabulary": 128} | sizes)
    args = params, jax.eval_shape(way.tx.init, params), transformer.batch_shapes(4, 2)
    return peak(way.step, *args, donate=(0, 1)) / transformer.size(params)


def instructions(program, opcode):
    """Return the result type of each `opcode` in a compiled program."""
    return re.findall(rf"= (.*?) {opcode}(?:-start)?\(", program.as_text())


def reference_cases(name):
    cases = json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())["cases"]
    return [pytest.param(case, id=f"{name}-{case['name']}") for case in cases]


def arrays(tree, dtype=np.float32):
    return {name: jnp.asarray(np.asarray(value, dtype)) for name, value in tree.items()}


def assert_replays(actual, recorded):
    assert_close(actual, arrays(recorded), rtol=1e-4, atol=2e-5)
