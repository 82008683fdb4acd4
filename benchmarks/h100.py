"""Compile for an H100 without one, and count what the compiler made. Nothing is run, so there are no times."""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import optax

import accumax
from benchmarks import h100_target, workloads
from benchmarks.harness import Row, Table, Tree, applying_step, scratch_mb, sized, update_step
from benchmarks.hlo import Program


def cost(
    name: str, fn: Callable[..., Tree], *args: Tree, donate: tuple[int, ...] = (), parameters: int | None = None
) -> Row:
    compiled = h100_target.compile_for_one(fn, *args, donate=donate)
    program = Program(compiled)
    kernels = program.on_every_call("fusion", "custom-call", "sort")
    moved = sum(x.elements + x.operand_elements for x in kernels + program.on_every_call("copy"))
    return {
        "": name,
        "kernels": len(kernels),
        "copies": len(program.everywhere("copy")),
        "loops": len(program.everywhere("while")),
        "scratch MB": scratch_mb(compiled),
        "largest constant": max((x.elements for x in program.everywhere("constant")), default=0),
        **({"words a parameter": moved / parameters} if parameters else {}),
    }


def update_cost(
    name: str,
    tx: optax.GradientTransformation,
    params: Tree,
    grads: Tree = None,
    way: Callable[..., Tree] = update_step,
) -> Row:
    carry = params, tx.init(params)
    parameters = None if grads else sum(math.prod(x.shape) for x in jax.tree.leaves(params))
    return cost(name, way(tx), carry, grads or params, donate=(0,), parameters=parameters)


def run() -> Iterator[Table]:
    h100_target.prepare()
    params, adamw = [jnp.zeros(shape) for shape in workloads.TRANSFORMER], optax.adamw(1e-3)
    rows = [
        update_cost("accumulate(adamw)", accumax.accumulate(adamw, 8), params),
        update_cost("accumulate(adamw), packed", accumax.accumulate(adamw, 8), accumax.pack(params)),
        update_cost("accumulate(adamw), gate='select'", accumax.accumulate(adamw, 8, gate="select"), params),
        update_cost("optax.MultiSteps(adamw)", optax.MultiSteps(adamw, 8), params),
        update_cost("accumulate(clip, adamw)", accumax.accumulate(workloads.clipped(), 8), params),
        update_cost(
            "the same, apply_gradients", accumax.accumulate(workloads.own_clipped(), 8), params, way=applying_step
        ),
        update_cost("optax.MultiSteps(clip, adamw)", optax.MultiSteps(workloads.clipped(), 8), params),
    ]
    yield Table("H100: a call that does not close its window, 147 tensors, 25M parameters (100 MB)", rows)

    params, settings = (
        [jnp.zeros(shape) for shape in workloads.small_shapes(sized(500, 5))],
        workloads.per_tensor_settings(sized(500, 5)),
    )
    packed, half = accumax.pack(params), accumax.pack(optax.tree.cast(params, jnp.bfloat16))
    cosine = optax.cosine_decay_schedule(1e-3, 1000)
    scheduled = settings | {"learning_rate": [cosine, 1e-4, 1e-4] * sized(166, 1) + [cosine] * 2}
    rows = [
        update_cost("accumax.adamw, packed, per-tensor numbers", accumax.adamw(**settings), packed),
        update_cost("the same, some rates a schedule", accumax.adamw(**scheduled), packed),
        update_cost(
            "the same numbers, bfloat16 with master_weights", accumax.master_weights(accumax.adamw(**settings)), half
        ),
        update_cost("optax.adamw", adamw, params),
        update_cost("accumax.adagrad, packed, per-tensor rates", accumax.adagrad(settings["learning_rate"]), packed),
        update_cost("optax.adagrad", optax.adagrad(0.1), params),
    ]
    yield Table("H100: 500 small tensors, 576,000 parameters (2.3 MB)", rows)

    args = workloads.mlp_params(), workloads.triplets(10_000)
    table, grad = jnp.zeros((1_000_000, 64)), workloads.zipf_gradient(8192, 1_000_000)
    rowwise = accumax.sparse_rows(accumax.adagrad(0.1, rowwise=True))
    linear_step = accumax.make_step(accumax.batch_grad(lambda table, ids: table[ids].sum(axis=1), sparse=True), rowwise)
    dense_step, dense = update_step(optax.adagrad(0.1)), (table, optax.adagrad(0.1).init(table))
    rows = [
        cost("batch_grad(select=hardest(100))", workloads.mined_grad(), *args),
        cost("masked backward pass", workloads.masked_grad, *args),
        cost("batch_grad, microbatches of 100", workloads.microbatch_grad(100), *args),
        cost("optax.microbatch, microbatches of 100", workloads.optax_microbatch_grad(100), *args),
        update_cost("sparse_rows(adagrad)", accumax.sparse_rows(accumax.adagrad(0.1)), table, grad),
        update_cost(
            "the same, 81,920 ids",
            accumax.sparse_rows(accumax.adagrad(0.1)),
            table,
            workloads.zipf_gradient(81_920, 1_000_000),
        ),
        cost("a whole row-wise step, a linear loss", linear_step, table, rowwise.init(table), grad.ids, donate=(0, 1)),
        cost(
            "optax.adagrad on the same rows, made dense",
            lambda c, g: dense_step(c, g.to_dense()),
            dense,
            grad,
            donate=(0,),
        ),
    ]
    yield Table("H100: 10,000 triplets; 8,192 ids of 1M x 64", rows)

    semi_hard, points = accumax.hardest(100, min_loss=0, max_loss=0.2), jnp.zeros((1024, 768))
    corpus, labels = jax.ShapeDtypeStruct((sized(10**6, 10**4), 768), jnp.float32), jnp.zeros(1024, int)
    miners = {
        "mine_triplets, 100 semi-hard": lambda x, y, _: accumax.mine_triplets(x, y, semi_hard, margin=0.2),
        "hard_negatives, 8 of 1M documents": lambda x, y, corpus: accumax.hard_negatives(x, corpus, 8, positives=y),
    }
    compiled = {name: h100_target.compile_for_one(fn, points, labels, corpus) for name, fn in miners.items()}
    rows = [
        {"": name, "kernel launches": Program(x).launches(), "scratch MB": scratch_mb(x)}
        for name, x in compiled.items()
    ]
    yield Table("H100: mining for 1,024 embeddings of width 768", rows)
