"""Compiling for H100s on a machine that has none. Nothing can be run."""

import os
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled

from benchmarks.harness import Tree

# The properties of an H100 SXM, as XLA's text format for a target wants them.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65_536,
    "registers_per_core_limit": 65_536,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 }",
}
TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in DEVICE.items())} }} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 }'
)
# Autotuning, CUB's sort and Triton's matmuls each need a real device at compile time.
FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false --xla_gpu_enable_triton_gemm=false"
# Where a step does not fit, XLA would try to recompute its way out, and use up the host's memory in trying.
NO_REMAT = "--xla_disable_hlo_passes=rematerialization"


def prepare(flags: str = "") -> None:
    """Call this before JAX has done anything."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {FLAGS} {flags}"
    jax.config.update("jax_platforms", "cpu")


def mesh_of(sizes: Mapping[str, int]) -> Mesh:
    """Return a mesh with automatic axes of these sizes, on one host."""
    topology = f"1x1x{np.prod(list(sizes.values()))}"
    devices = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology=topology).devices
    return Mesh(np.reshape(devices, list(sizes.values())), tuple(sizes))


def shapes_on_one(tree: Tree) -> Tree:
    there, shapes = NamedSharding(mesh_of({"device": 1}), P()), jax.eval_shape(lambda x: x, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), shapes)


def compile_for_one(fn: Callable[..., Tree], *args: Tree, donate: tuple[int, ...] = ()) -> Compiled:
    return jax.jit(fn, donate_argnums=donate).lower(*shapes_on_one(args)).compile()
