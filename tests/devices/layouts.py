"""The Linen language model, trained in each layout. `tests.devices.worker` runs this on two processes too."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accumax
from tests.ports.linen_model import LanguageModel, batch_of, initial, make_loss

MODEL = LanguageModel(dtype=jnp.float32)
LOSS = make_loss(MODEL)
OPTIMIZER = optax.chain(accumax.clip_by_global_norm(1.0), accumax.adamw(0.01, eps=1e-3))
CALLS = 4


@dataclasses.dataclass(frozen=True)
class Layout:
    shape: tuple[int, int] = (4, 1)  # Devices along "data" and along "model".
    params: str | None = None  # The axis that parameters are sharded along.
    state: str | None = None  # The same for the state, if that differs.
    batch_axis: str | None = None  # The `axis_name` of `batch_grad`.
    window_axis: str | None = None  # That of `accumulate`.


ONE_REDUCTION_A_WINDOW = Layout(batch_axis="data", window_axis="data")
LAYOUTS = {
    "data parallel": Layout(),
    "ZeRO-1, one reduction a call": Layout(state="data", batch_axis="data"),
    "FSDP": Layout(params="data"),
    "data and model": Layout((2, 2), params="model"),
    "data and model, one reduction a window": Layout((2, 2), "model", batch_axis="data", window_axis="data"),
}


def shardings(tree, mesh, axis):
    """Shard the last dimension of every matrix."""
    spec = lambda x: P(*[None] * (x.ndim - 1), axis) if axis and x.ndim > 1 else P()
    return jax.tree.map(lambda x: NamedSharding(mesh, spec(x)), tree)


def make(layout, mesh, params):
    """Return the jitted step, and the parameters and state to start from."""
    tx = accumax.accumulate(OPTIMIZER, 2, axis_name=layout.window_axis, metrics={"accuracy": "mean"})
    options = {"mean_over": lambda batch: batch["mask"].sum(), "has_aux": True, "axis_name": layout.batch_axis}
    grad_fn = accumax.batch_grad(LOSS, microbatch_size=2 if layout.batch_axis else 8, **options)
    params = jax.device_put(params, shardings(params, mesh, layout.params))
    state = tx.init(jax.device_put(params, shardings(params, mesh, layout.state)) if layout.state else params)
    placed = jax.tree.map(lambda x: x.sharding, (params, state))
    out_shardings = (*placed, None) if layout.state or layout.params else None
    return jax.jit(accumax.make_step(grad_fn, tx), donate_argnums=(0, 1), out_shardings=out_shardings), params, state


def mesh_for(layout, kind=AxisType.Auto):
    return jax.make_mesh(layout.shape, ("data", "model"), (kind, kind), devices=jax.devices()[: np.prod(layout.shape)])


def train(step, params, state, mesh, calls=range(CALLS)):
    for i in calls:
        batch = jax.device_put(batch_of(i), NamedSharding(mesh, P("data")))
        params, state, _ = step(params, state, batch, key=jax.random.key(i))
    return params, state


@functools.cache
def start():
    return jax.device_get(initial(MODEL))


@functools.cache
def on_one_device():
    """Return the parameters, and the last loss and metrics, of plain Optax on the whole batch of each window."""
    tx, params = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, eps=1e-3)), start()
    state, grad_fn = tx.init(params), jax.jit(jax.value_and_grad(LOSS, has_aux=True))
    for i in range(0, CALLS, 2):
        batch = jax.tree.map(lambda *x: np.concatenate(x), batch_of(i), batch_of(i + 1))
        logged, grads = grad_fn(params, batch, jax.random.key(0))
        updates, state = jax.jit(tx.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
    return jax.device_get((params, logged))
