"""Peak bytes a parameter of a whole training step, compiled for an H100 and never run."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.stages import Compiled

import accumax
import accumax.flax
from benchmarks import h100_target, training, transformer
from benchmarks.harness import Row, Table, Tree, peak_bytes, sized
from benchmarks.hlo import Program
from benchmarks.training import Training, fused, own_adamw, stock_adamw

SIZES = sized({}, {"layers": 1, "width": 128, "vocabulary": 128})
Wrapper = Callable[[optax.GradientTransformation], optax.GradientTransformation]


def ways(wrap: Wrapper) -> Iterator[tuple[str, Training, int]]:
    """Yield each step, and the sequences that it gets in one call. All differentiate one sequence at a time."""
    stock, own = wrap(stock_adamw()), wrap(own_adamw())
    yield "no accumulation", training.whole_batch(stock), 1
    yield "optax.MultiSteps", training.whole_batch(optax.MultiSteps(stock, 4)), 1
    yield "accumax.MultiSteps, plain loop", training.whole_batch(accumax.MultiSteps(stock, 4)), 1
    yield "accumulate, plain loop", training.whole_batch(accumax.accumulate(stock, 4)), 1
    yield "optax.microbatch and MultiSteps", training.optax_microbatch(optax.MultiSteps(stock, 4), 1), 4
    yield "gradient refs, a hand-written scan", training.with_refs(stock, 1), 4
    yield "accumax.microbatch, an unchanged Optax step", training.decorated(stock, 1), 4
    plain = training.gradients(1)
    yield "batch_grad, plain loop", training.plain_loop(own, lambda *x: plain(*x)[0]), 4
    yield (
        "batch_grad and accumulate, plain loop",
        training.plain_loop(accumax.accumulate(own, 4), lambda *x: plain(*x)[0]),
        4,
    )
    yield "make_step, batch_grad", fused(own, 1), 4
    yield "make_step, batch_grad and accumulate", fused(accumax.accumulate(own, 4), 1), 4


def compile_step(way: Training, params: Tree, examples: int) -> Compiled:
    args = params, jax.eval_shape(way.tx.init, params), transformer.batch_shapes(examples, sized(128, 8))
    return h100_target.compile_for_one(way.step, *args, donate=(0, 1))


def compile_module_step(params: Tree) -> Compiled:
    class Model(nnx.Module):
        def __init__(self, params: Tree) -> None:
            self.params = nnx.data(jax.tree.map(nnx.Param, params))

    def create(params: Tree) -> tuple[Model, nnx.Optimizer]:
        return (model := Model(params)), nnx.Optimizer(model, accumax.accumulate(own_adamw(), 4), wrt=nnx.Param)

    def loss_fn(model: Model, batch: transformer.Batch) -> jax.Array:
        return transformer.mean_loss(nnx.as_pure(model.params), batch)

    def step(objects: Tree, batch: transformer.Batch) -> Tree:
        accumax.flax.module_step(grad_fn)(*objects, batch)
        return objects

    grad_fn = accumax.flax.module_grad(loss_fn, microbatch_size=1)
    batch = transformer.batch_shapes(4, sized(128, 8))
    return h100_target.compile_for_one(step, jax.eval_shape(create, params), batch, donate=(0,))


def all_at_once(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """The usual way to offload: the whole state is fetched before the update, and sent back after it."""

    def moved(state: Tree, space: jax.memory.Space) -> Tree:
        return jax.tree.map(lambda x: jax.device_put(x, space) if x.ndim > 1 else x, state)

    def update(grads: Tree, state: Tree, params: Tree) -> Tree:
        updates, state = inner.update(grads, moved(state, jax.memory.Space.Device), params)
        return updates, moved(state, jax.memory.Space.Host)

    return optax.GradientTransformation(inner.init, update)


def offloaded(forms: dict[str, Tree]) -> Iterator[Row]:
    steps = {
        "all of the state at once": training.decorated(all_at_once(stock_adamw()), 1),
        "offload": training.decorated(accumax.offload(stock_adamw()), 1),
        "offload in a window, make_step": fused(accumax.accumulate(accumax.offload(stock_adamw()), 4), 1),
    }
    for name, way in steps.items():
        row: Row = {"": name}
        for form, params in forms.items():
            args = params, jax.eval_shape(way.tx.init, params), transformer.batch_shapes(4, sized(128, 8))
            step = accumax.jit(way.step, memory="1TB", donate_argnums=(0, 1))
            fit = step.plan(*h100_target.shapes_on_one(args))
            row |= {form: fit.peak_bytes / transformer.size(params)}
        yield row | {"on the host": fit.host_bytes / transformer.size(params)}


def run() -> Iterator[Table]:
    h100_target.prepare()
    single, half = transformer.shapes(**SIZES), transformer.shapes(**SIZES, dtype=jnp.bfloat16)
    count, rows = transformer.size(single), dict[str, Row]()
    forms: dict[str, tuple[Tree, Wrapper]] = {
        "scanned": (single, lambda tx: tx),
        "unrolled": (transformer.shapes(**SIZES, scanned=False), lambda tx: tx),
        "bfloat16, master_weights": (half, accumax.master_weights),
    }
    for form, (params, wrap) in list(forms.items())[: sized(3, 1)]:
        for name, way, examples in ways(wrap):
            compiled = compile_step(way, params, examples)
            row = rows.setdefault(name, {"": name, **dict.fromkeys(forms)})
            row[form] = peak_bytes(compiled) / count
            if form == "scanned":
                kernels = Program(compiled).on_every_call, Program(compiled).everywhere
                row["kernels outside loops"], row["in all"] = (len(x("fusion", "custom-call")) for x in kernels)
    name = "module_step, NNX, and accumulate"
    rows[name] = {"": name, "scanned": peak_bytes(compile_module_step(single)) / count}
    yield Table(
        f"H100: peak bytes a parameter of a step, {count / 1e6:.0f}M parameters, clip and AdamW", list(rows.values())
    )

    rows_on_host = offloaded({name: forms[name][0] for name in ("scanned", "unrolled")})
    yield Table("H100: the same step in microbatches, with the state in host memory", list(rows_on_host))

    small = {
        "bfloat16 moments": (own_adamw(mu_dtype=jnp.bfloat16, nu_dtype=jnp.bfloat16), single),
        "8-bit moments": (own_adamw(state_bits=8), single),
        "bfloat16 weights, stochastic_rounding": (accumax.stochastic_rounding(own_adamw()), half),
        "8-bit moments and stochastic_rounding": (accumax.stochastic_rounding(own_adamw(state_bits=8)), half),
    }
    steps = {name: (fused(accumax.accumulate(tx, 4), 1), x) for name, (tx, x) in small.items()}
    smallest, dtype = small["8-bit moments and stochastic_rounding"][0], {"accumulator_dtype": jnp.bfloat16}
    steps["the same, and a bfloat16 sum"] = fused(accumax.accumulate(smallest, 4, **dtype), 1), half
    steps["the same, with no window"] = fused(smallest, 1, **dtype), half
    peaks = {name: peak_bytes(compile_step(*step, 4)) for name, step in list(steps.items())[sized(0, -2) :]}
    yield Table(
        "H100: make_step with batch_grad and accumulate, and smaller state",
        [{"": name, "scanned": peak / count} for name, peak in peaks.items()],
    )
