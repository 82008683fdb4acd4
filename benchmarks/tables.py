"""Whole steps of recommenders: many unequal tables beside dense Optax, and bags beside FBGEMM."""

from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from jax import Array

import accumax
from benchmarks.harness import Contender, Jitted, Table, Tree, race, random_arrays, sized, update_step
from benchmarks.workloads import TABLE_ROWS, zipf_ids


def stepping(
    grad_fn: Callable[..., Tree], tx: optax.GradientTransformation, params: Tree, batch: Tree, **options: Tree
) -> Jitted:
    """The loss is among the results, as it is in a loop that logs it."""
    step, params = accumax.make_step(grad_fn, tx), jax.tree.map(jnp.array, params)

    def advance(carry: Tree, batch: Tree) -> Tree:
        params, state, info = step(*carry[:2], batch)
        return params, state, info.loss

    return Jitted(advance, (params, tx.init(params), jnp.zeros(())), jax.device_put(batch), **options)


def fbgemm(table: np.ndarray, ids: np.ndarray, linear: bool) -> Contender:
    """Its backward pass is also the row-wise Adagrad."""
    bags = SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        eps=1e-4,
    )
    bags.split_embedding_weights()[0].copy_(torch.tensor(table))
    flat, offsets = torch.tensor(ids.ravel(), dtype=torch.int64), torch.arange(0, ids.size + 1, ids.shape[1])

    def call() -> None:
        pooled = bags(flat, offsets)
        (pooled if linear else pooled.square()).sum(dim=1).mean().backward()

    return Contender(call, lambda: bags.split_embedding_weights()[0].numpy())


def bags_of(count: int, length: int, linear: bool = False) -> Table:
    (table,), ids = random_arrays([(TABLE_ROWS, 64)], 0), zipf_ids(count * length, TABLE_ROWS).reshape(count, length)

    def loss(table: Array, ids: Array) -> Array:
        pooled = table[ids].sum(axis=1)
        return (pooled if linear else jnp.square(pooled)).sum(axis=1)

    tx = accumax.sparse_rows(accumax.adagrad(0.01, 0.0, 1e-4, eps_inside_root=False, rowwise=True))
    contenders = {
        "make_step": stepping(accumax.batch_grad(loss, sparse=True), tx, table, ids),
        "FBGEMM": fbgemm(table, ids, linear),
    }
    job = f"{count:,} bags of {length}" if length > 1 else f"{count:,} single ids"
    return race(f"A whole row-wise Adagrad step, {job}{', a linear loss' * linear}", contenders, calls=4)


def dlrm_loss(params: Tree, batch: Mapping[str, Array]) -> Array:
    pooled = jnp.stack([table[batch[name]].sum(axis=1) for name, table in params["tables"].items()], axis=1)
    products = jnp.einsum("bid,bjd->bij", pooled, pooled).reshape(len(pooled), -1)
    return optax.sigmoid_binary_cross_entropy(
        jax.nn.relu(products @ params["hidden"]) @ params["out"], batch["clicked"]
    )


def dlrm() -> Table:
    """26 tables, from 3 rows to a million, whose bags have from 1 id to 100."""
    count, examples = sized(26, 3), sized(512, 8)
    rows = np.geomspace(3, TABLE_ROWS, count).astype(int).tolist()
    lengths = [sized(100, 4) if i == count - 2 else (1, 1, 2, 1, 6, 1, 3, 12)[i % 8] for i in range(count)]
    names = [f"{i:02}" for i in range(count)]
    hidden, out, *tables = random_arrays([(count * count, 64), (64,), *((n, 64) for n in rows)], 0)
    params = {"tables": dict(zip(names, tables, strict=True)), "hidden": hidden, "out": out}
    batch = {x: zipf_ids(examples * n, r).reshape(-1, n) for x, r, n in zip(names, rows, lengths, strict=True)}
    batch["clicked"] = np.arange(examples, dtype=np.float32) % 2

    grad_fn, adagrad = accumax.batch_grad(dlrm_loss, sparse="tables"), accumax.adagrad(0.01)
    inner = optax.chain(
        accumax.clip_by_global_norm(1.0), accumax.partition_tables("tables", tables=adagrad, dense=adagrad)
    )
    sized_by_gradient = accumax.accumulate(inner, 4, grads_like=jax.eval_shape(grad_fn, params, batch)[0])
    dense = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.01)), 4)
    dense_grad, own = jax.grad(lambda *args: dlrm_loss(*args).mean()), jax.tree.map(jnp.array, params)
    contenders = {
        "grads_like": stepping(grad_fn, sized_by_gradient, params, batch, steps=4),
        "dense optax.MultiSteps": Jitted(
            lambda carry, batch: update_step(dense)(carry, dense_grad(carry[0], batch)),
            (own, dense.init(own)),
            jax.device_put(batch),
            steps=4,
        ),
    }
    return race(
        f"A window of 4 of a DLRM: {count} tables, {sum(rows):,} rows of 64, {examples} examples", contenders, 5
    )


def window_length() -> Table:
    (table,), ids = random_arrays([(TABLE_ROWS, 64)], 0), zipf_ids(1024, TABLE_ROWS)
    grad_fn = accumax.batch_grad(lambda table, ids: jnp.square(table[ids]).sum(axis=1), sparse=True)
    like, calls, contenders = jax.eval_shape(grad_fn, table, ids)[0], sized(320, 32), {}
    for k in (4, 32, 320):
        tx = accumax.accumulate(accumax.sparse_rows(accumax.adagrad(0.1)), k, grads_like=like)
        contenders[f"k = {k}"] = stepping(grad_fn, tx, table, ids, steps=calls, result=None)
    return race(f"{calls} calls of 1,024 ids, in windows of k", contenders, 7)


def run() -> Iterator[Table]:
    yield dlrm()
    yield window_length()
    if jax.default_backend() != "cpu":  # The peer is FBGEMM's build for CPUs.
        return
    yield bags_of(sized(8192, 64), 1)
    yield bags_of(sized(4096, 16), 20)
    yield bags_of(sized(4096, 16), 20, linear=True)
