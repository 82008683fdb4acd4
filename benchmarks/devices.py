"""Collectives for each update on four CPU devices, counted in the compiled programs."""

from collections.abc import Iterator
from typing import Any

import jax
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import accumax
from benchmarks import workloads
from benchmarks.harness import Contender, Row, Table, check_agreement, update_step
from benchmarks.hlo import Program

K = 8
SGD = optax.sgd(0.1)


def mean_grad(params: Any, batch: Any) -> Any:
    return jax.grad(lambda p: workloads.triplet_loss(p, batch).mean())(params)


def measure(tx: Any, grad_fn: Any, calls: int, per_device: bool = False) -> tuple[Contender, Row]:
    """One update on 1,024 triplets, made in `calls` calls."""
    params = jax.device_put(workloads.mlp_params(), P())
    carry = [(params, tx.init(params))]
    size = 1024 // calls
    batches = [
        jax.device_put([x[i : i + size] for x in workloads.triplets(1024)], P("data")) for i in range(0, 1024, size)
    ]

    def step(carry: Any, batch: Any) -> Any:
        params = jax.lax.pcast(carry[0], "data", to="varying") if per_device else carry[0]
        return update_step(tx)(carry, grad_fn(params, batch))

    specs = jax.tree.map(lambda x: x.sharding.spec, carry[0])
    mapped = jax.shard_map(step, in_specs=(specs, P("data")), out_specs=specs) if per_device else step
    compiled = jax.jit(mapped).lower(carry[0], batches[0]).compile()

    def update() -> None:
        for batch in batches:
            carry[0] = jax.block_until_ready(compiled(carry[0], batch))

    program = Program(compiled)

    def executed(*opcodes: str) -> list[int]:
        return [x.elements for i in range(calls) for op in opcodes for x in program.executed(op, i == calls - 1)]

    reduces, others = executed("all-reduce"), executed("all-gather", "all-to-all", "collective-permute")
    row = {"all-reduces": len(reduces), "MB reduced": 4e-6 * sum(reduces), "other collectives": len(others)}
    return Contender(update, lambda: carry[0][0]), row


def run() -> Iterator[Table]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    pieces = accumax.batch_grad(workloads.triplet_loss, microbatch_size=1024 // K // 4, axis_name="data")
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        measured = {
            "accumulate(axis_name=...)": measure(accumax.accumulate(SGD, K, axis_name="data"), mean_grad, K, True),
            "optax.MultiSteps": measure(optax.MultiSteps(SGD, K), mean_grad, K),
            "batch_grad(axis_name=...)": measure(SGD, lambda *args: pieces(*args)[0], 1),
            "optax.microbatch": measure(SGD, workloads.optax_pieces_grad(1024 // K), 1),
        }
        check_agreement({name: contender for name, (contender, _) in measured.items()})
    yield Table(
        f"Collectives for one update of {K} pieces, 4 devices", [{"": n, **row} for n, (_, row) in measured.items()]
    )
