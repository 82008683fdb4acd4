"""Jobs for four devices. `python -m tests.devices.worker PORT RANK` runs them as one of two processes."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
from tests.devices import layouts


def loss_fn(w, x):
    return jnp.square(x @ w - 1)


RAGGED = {"x": np.arange(160.0).reshape(20, 8) / 160, "mask": np.arange(8) < np.array([[1], [2], [0], [2], [7]] * 4)}


def masked_loss(w, batch):
    return jnp.square(w * batch["x"]).mean(where=batch["mask"])


def train_language_model():
    """Reduce once a window."""
    layout, start = layouts.ONE_REDUCTION_A_WINDOW, layouts.start()
    with jax.set_mesh(mesh := layouts.mesh_for(layout)):
        params, _ = layouts.train(*layouts.make(layout, mesh, start), mesh)
    return np.concatenate([np.ravel(x.addressable_data(0)) for x in jax.tree.leaves(params)]).tolist()


def train_on_parts():
    """Every process splits the same batch, and takes its own rows of each part."""
    tx, sharding = (
        accumax.accumulate(optax.sgd(1.0), None, axis_name="data"),
        NamedSharding(jax.sharding.get_mesh(), P("data")),
    )
    options = {"mean_over": lambda batch: batch["mask"].sum(), "axis_name": "data"}
    step = jax.jit(accumax.make_step(accumax.batch_grad(masked_loss, **options), tx))
    carry, parts = (
        (w := jnp.ones(()), tx.init(w)),
        accumax.split_by_length(RAGGED, RAGGED["mask"], 32, [2, 8], 4, cut="x|mask"),
    )
    for part in parts:
        own = jax.tree.map(lambda x: np.split(x, jax.process_count())[jax.process_index()], part)
        carry = step(*carry, jax.make_array_from_process_local_data(sharding, own), flush=part is parts[-1])[:2]
    return float(carry[0].addressable_data(0))


def train_by_hand():
    rng, mined = np.random.default_rng(0), accumax.batch_grad(loss_fn, select=accumax.hardest(5), axis_name="data")
    tx = accumax.accumulate(accumax.adamw(0.1), 2, axis_name="data")
    params = jnp.zeros(3)
    state = tx.init(params)
    specs = jax.tree.map(lambda x: x.sharding.spec, state)

    @jax.jit
    @jax.shard_map(in_specs=(P(), specs, P("data"), P("data")), out_specs=(P(), specs))
    def step(params, state, x, weights):
        grads, info = accumax.batch_grad(loss_fn)(jax.lax.pcast(params, "data", to="varying"), x, weights=weights)
        updates, state = tx.update(grads, state, params, weight=info.weight)
        return params + updates - 0.01 * mined(params, x, weights=weights)[0], state

    for _ in range(4):
        batch = jax.device_put((rng.standard_normal((16, 3), np.float32), rng.random(16, np.float32)), P("data"))
        params, state = step(params, state, *batch)
    return params.addressable_data(0).tolist()


def fitted_gradient():
    """Every process must reach the same plan, by itself."""
    x = jax.device_put(np.linspace(-1, 1, 4096, dtype=np.float32), P("data"))
    gradient = jax.grad(lambda w, x: jnp.tanh(x[:, None] * w).std(axis=1).mean())
    fitted, w = accumax.jit(gradient, memory="256KiB"), jnp.linspace(0, 1, 256)
    plans = fitted.plan(w, x), accumax.jit(gradient).plan(w, x)
    settings = [x or 0 for plan in plans for x in (plan.size, plan.max_array_bytes)]
    return [*settings, *fitted(w, x).addressable_data(0).tolist()]


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address, initialization_timeout=60)
    results = {"processes": jax.process_count(), "language model": train_language_model()}
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        print(json.dumps(results | {"by hand": train_by_hand(), "parts": train_on_parts(), "jit": fitted_gradient()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
