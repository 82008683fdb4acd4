"""Shared by the tests and the doctests."""

import gc
import os
import traceback

import jax
import jax.numpy as jnp
import optax
import pytest

import accumax
from benchmarks import h100_target

DEVICE = os.environ.get("DEVICE", "cpu")

if DEVICE == "h100":  # Nothing runs there: `helpers.compiled` compiles for it.
    h100_target.prepare()
elif DEVICE == "cpu":
    jax.config.update("jax_platforms", "cpu")
    # The tests spend their time compiling small programs to machine code, which this makes quicker.
    jax.config.update("jax_disable_most_optimizations", True)
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # This halves the rest. It changes fusion, so `helpers.compiled` undoes it.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags)
else:
    jax.config.update("jax_platforms", f"{DEVICE},cpu")
    jax.config.update("jax_default_matmul_precision", "highest")  # The tolerances are those of float32.
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes millions of objects, and by default Python looks for cycles after every 700.


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=10, help="how many random losses to compare with jax.grad")


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(accumax=accumax, jax=jax, jnp=jnp, optax=optax)


def pytest_ignore_collect(collection_path):
    """Its modules import NNX, which may not work on this jax, and they have no doctests."""
    return collection_path.name == "_flax" or None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Skip a page or a doctest that imports NNX, where NNX itself does not import."""
    report = yield
    error = call.excinfo and getattr(call.excinfo.value, "exc_info", (None, call.excinfo.value))[1]
    if isinstance(error, ImportError) and any(
        "nnx" in frame.filename for frame in traceback.extract_tb(error.__traceback__)
    ):
        report.outcome, report.longrepr = "skipped", (__file__, 0, f"NNX does not import on this jax: {error}")
    return report


@pytest.fixture(autouse=True)
def _meshes_need_four_devices(monkeypatch):
    if jax.device_count() != 4:
        monkeypatch.setattr(jax, "make_mesh", lambda *_, **__: pytest.skip("a mesh in the tests has four devices"))
