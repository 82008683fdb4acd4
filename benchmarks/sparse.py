"""Sparse row updates, beside dense Optax and torch's sparse Adagrad."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import linen
from jax import Array

import accumax
from benchmarks.harness import Contender, Jitted, Table, optimizer, race, random_arrays, update_step
from benchmarks.workloads import zipf_gradient, zipf_ids

SPARSE_ADAGRAD = accumax.sparse_rows(accumax.adagrad(0.1))


def torch_adagrad(table: np.ndarray, grad: accumax.RowSparse) -> Contender:
    weight = torch.tensor(table, requires_grad=True)
    ids, values = torch.tensor(np.array(grad.ids, np.int64))[None], torch.tensor(np.array(grad.values))
    torch.sparse.check_sparse_tensor_invariants.disable()
    weight.grad = torch.sparse_coo_tensor(ids, values, table.shape)
    adagrad = torch.optim.Adagrad([weight], lr=0.1, initial_accumulator_value=0.1)
    return Contender(adagrad.step, lambda: weight.detach().numpy())


class TwoTowers(linen.Module):
    @linen.compact
    def __call__(self, batch: dict[str, Array]) -> Array:
        def tower(name: str) -> Array:
            x = linen.Embed(1_000_000, 64, name=name)(batch[name])
            return linen.Dense(64)(linen.relu(linen.Dense(128)(x)))

        return optax.sigmoid_binary_cross_entropy((tower("users") * tower("items")).sum(-1), batch["clicked"])


def two_towers() -> Table:
    batch = {
        "users": zipf_ids(4096, 1_000_000, 0),
        "items": zipf_ids(4096, 1_000_000, 1),
        "clicked": np.arange(4096.0) % 2,
    }
    batch, model = jax.device_put(batch), TwoTowers()

    def contender(grad_fn: Any, tx: Any) -> Jitted:
        params = model.init(jax.random.key(0), batch)
        step = update_step(tx)
        return Jitted(lambda carry, batch: step(carry, grad_fn(carry[0], batch)), (params, tx.init(params)), batch)

    sparse_grad = accumax.batch_grad(model.apply, sparse="embedding")
    contenders = {
        "sparse": contender(lambda *args: sparse_grad(*args)[0], SPARSE_ADAGRAD),
        "dense": contender(jax.grad(lambda *args: jnp.mean(model.apply(*args))), optax.adagrad(0.1)),
    }
    return race("A whole step of a two-tower Flax model: two tables of 1M x 64, 4,096 pairs", contenders, 7, calls=3)


def table_of(num_rows: int) -> Table:
    (table,), grad = random_arrays([(num_rows, 64)], 0), zipf_gradient(8192, num_rows)
    touched = {"result": lambda carry: carry[0][grad.ids]} if num_rows > 1_000_000 else {}
    contenders: dict[str, Contender] = {
        "sparse_rows(adagrad)": optimizer(SPARSE_ADAGRAD, table, grad, **touched),
        "dense optax.adagrad": optimizer(optax.adagrad(0.1), table, grad.to_dense(), **touched),
    }
    if num_rows == 1_000_000:
        contenders["torch sparse Adagrad"] = torch_adagrad(table, grad)
    del table
    return race(f"Adagrad on 8,192 Zipf ids of {num_rows:,} x 64", contenders, rounds=15, calls=6)


def run() -> Iterator[Table]:
    yield from map(table_of, (100_000, 1_000_000, 10_000_000))
    yield two_towers()
