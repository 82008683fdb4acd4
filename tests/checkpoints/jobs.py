"""One small job for each kind of state.

The `.msgpack` files beside this one hold each job after `SAVED_AT` calls, in the middle of its second window. Every
later version must open them, so neither they nor these updates may change.
For a new kind of state, add a job and run
`python -m tests.checkpoints.jobs`, which writes only the files that are missing.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
import accumax.flax
from tests.helpers import stepper

SAVED_AT, CALLS = 5, 9
FOLDER = Path(__file__).parent


def wave(phase, *shape):
    return jnp.asarray(np.sin(phase + np.arange(np.prod(shape))).reshape(shape), jnp.float32)


def tree(i):
    return {"table": wave(i, 8, 2), "layer": {"w": wave(i + 1, 2, 2), "v": wave(i + 2, 1, 3), "b": wave(i + 3, 2)}}


def adamw():
    rate = optax.linear_schedule(0.1, 0.01, 5)
    return accumax.adamw({"table": rate, "layer": 0.05}, weight_decay=rate, mask={"table": False, "layer": True})


def optimizer_job(tx, params, grads, **extra):
    step = jax.jit(lambda carry, grads, i: stepper(tx)(*carry, grads, weight=i + 1.0, value=2.0 * i, **extra))
    return (params, tx.init(params)), lambda carry, i: step(carry, grads(i), i)


def dense():
    return optimizer_job(accumax.accumulate(adamw(), 3), tree(0), tree)


def multi_steps():
    return optimizer_job(accumax.MultiSteps(accumax.adagrad(0.1), 3), tree(0), tree)


def packed():
    pack = lambda i: accumax.pack(tree(i), max_size=8)
    return optimizer_job(accumax.accumulate(adamw(), 3), pack(0), pack)


def master_weights():
    params = tree(0) | {"table": tree(0)["table"].astype(jnp.bfloat16)}
    return optimizer_job(accumax.accumulate(accumax.master_weights(adamw()), 3), params, tree)


def sparse():
    tx = accumax.accumulate(accumax.sparse_rows(accumax.adagrad(0.1, rowwise=True)), 3, max_rows={"table": 9})
    return optimizer_job(tx, tree(0), lambda i: tree(i) | {"table": accumax.RowSparse([i, 2, -1], wave(i, 3, 2), 8)})


def on_mesh(spec):
    return NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Auto,)), spec)


def sharded():
    place = lambda i: jax.device_put(tree(i), {"table": on_mesh(P("x")), "layer": on_mesh(P())})
    return optimizer_job(accumax.accumulate(adamw(), 3), place(0), place)


def per_device():
    tx, params = accumax.accumulate(adamw(), 3, axis_name="x"), jax.device_put(tree(0), on_mesh(P()))
    carry = params, tx.init(params)
    specs = jax.tree.map(lambda x: x.sharding.spec, carry)

    @jax.jit
    @jax.shard_map(mesh=on_mesh(P()).mesh, in_specs=(specs, P()), out_specs=specs)
    def step(carry, grads):
        device = jax.lax.axis_index("x")
        return stepper(tx)(*carry, jax.tree.map(lambda g: g + device, grads), weight=device)

    return carry, lambda carry, i: step(carry, tree(i))


def pool():
    batch = lambda i: {"x": wave(i, 4, 2), "id": 4 * i + jnp.arange(4)}
    empty = accumax.HardPool.create(accumax.hardest(7), batch(0))
    return empty, lambda pool, i: pool.add(batch(i), wave(3 * i, 4))


def metrics():
    reductions = {"accuracy": "mean", "tokens": "sum", "longest": "max", "shortest": "min"}
    tx = accumax.accumulate(
        optax.chain(accumax.clip_by_global_norm(1.0, keep_norm=True), adamw()), 3, metrics=reductions
    )
    return optimizer_job(tx, tree(0), tree, metrics=dict.fromkeys(reductions, 2.0))


def exact(i):
    """Powers of two, so that no rounding of the arithmetic can change a random rounding."""
    return jnp.asarray(2.0 ** ((i + np.arange(4100)) % 5 - 2), jnp.float32).reshape(2, 2050)


def exact_adamw(**options):
    return accumax.adamw(2.0**-6, 0.5, 0.75, weight_decay=0, **options)


def windows_of_three(tx, params):
    step = jax.jit(lambda carry, grads, i: stepper(tx)(*carry, grads, weight=1 + (i % 3 == 2)))
    return (params, tx.init(params)), lambda carry, i: step(carry, exact(i), i)


def moments_in_8_bits():
    return windows_of_three(accumax.accumulate(exact_adamw(state_bits=8), 3), exact(0))


def moments_in_16_bits():
    return windows_of_three(accumax.accumulate(exact_adamw(mu_dtype=jnp.bfloat16, nu_dtype=jnp.bfloat16), 3), exact(0))


def stochastic_rounding():
    tx = accumax.accumulate(accumax.stochastic_rounding(optax.sgd(2.0**-10, 0.5), seed=7), 3)
    return windows_of_three(tx, exact(0).astype(jnp.bfloat16))


def tables():
    grads = lambda i: tree(i) | {"table": accumax.RowSparse([i, 2, -1], wave(i, 3, 2), 8)}
    tx = accumax.partition_tables("table", tables=accumax.adagrad(0.1, rowwise=True), dense=accumax.adamw(0.1))
    return optimizer_job(accumax.accumulate(tx, 3, grads_like=grads(0)), tree(0), grads)


def sum_in_16_bits():
    tx = accumax.accumulate(exact_adamw(), 3, accumulator_dtype=jnp.bfloat16)
    step = jax.jit(lambda carry, grads, i: stepper(tx)(*carry, grads, weight=1 + 2**-9 * (i % 3)))  # So that it rounds.
    return (exact(0), tx.init(exact(0))), lambda carry, i: step(carry, exact(i), i)


def closed_by_a_flush():
    tx = accumax.accumulate(accumax.sparse_rows(accumax.adagrad(0.1)), None, max_rows={"table": 7})
    step = jax.jit(lambda carry, grads, i: stepper(tx)(*carry, grads, weight=i + 1.0, flush=i % 3 == 2))
    grads = lambda i: tree(i) | {"table": accumax.RowSparse([i, 2], wave(i, 2, 2), 8)}
    return (tree(0), tx.init(tree(0))), lambda carry, i: step(carry, grads(i), i)


JOBS = {job.__name__: job for job in (dense, multi_steps, packed, master_weights, sparse, sharded, per_device, pool)}
JOBS |= {job.__name__: job for job in (metrics, moments_in_8_bits, moments_in_16_bits, stochastic_rounding, tables)}
JOBS |= {job.__name__: job for job in (sum_in_16_bits, closed_by_a_flush)}


def advance(step, carry, start, stop):
    for i in range(start, stop):
        carry = step(carry, i)
    return carry


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for name, job in JOBS.items():
        if not (file := FOLDER / f"{name}.msgpack").exists():
            start, step = job()
            file.write_bytes(serialization.to_bytes(advance(step, start, 0, SAVED_AT)))
