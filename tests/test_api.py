"""What is released keeps working. Add to these lists; never remove from them or change an entry."""

import functools
import inspect
import re

import jax.numpy as jnp
import optax
import pytest

import accumax
import accumax.flax
from tests.helpers import ROOT

SIGNATURES = """
HardPool.add(self, batch, losses, *, valid=None, key=None)
HardPool.create(select, example_batch)
MultiSteps(opt, every_k_schedule, use_grad_mean=True, should_skip_update_fn=None, accumulator_dtype=float32)
MultiSteps.gradient_transformation(self)
MultiSteps.has_updated(self, state)
Packed.unpack(self)
RowSparse(ids, values, num_rows)
RowSparse.coalesce(self)
RowSparse.to_dense(self)
Selection(indices, valid, num_eligible, num_nonfinite)
GradInfo(loss, weight, losses, aux, selection, state)
accumulate(inner, every_k, *, reduction='mean', accumulator_dtype=None, skip_nonfinite=False, gate='auto', \
sparse=None, max_rows=None, axis_name=None)
accumulation_steps(simulated_batch_size, batch_size, num_replicas=1)
adagrad(learning_rate, initial_accumulator_value=0.1, eps=1e-07, *, eps_inside_root=True, rowwise=False, \
clip_gradient=None, rescale_grad=1.0)
adamw(learning_rate, b1=0.9, b2=0.999, eps=1e-08, eps_root=0.0, mu_dtype=None, weight_decay=0.0001, mask=None, *, \
nesterov=False, eta=1.0, clip_gradient=None, rescale_grad=1.0, bias_correction=True, scale_decay_by_lr=True)
batch_grad(loss_fn, *, microbatch_size=None, select=None, scoring_size=None, sparse=None, has_aux=False, \
has_state=False, axis_name=None)
chunked(fn, size)
flax.TrainState.apply_gradients(self, *, grads, extra_args=None, **fields)
global_norm(tree)
hardest(k, *, min_loss=None, max_loss=None)
has_updated(state)
last_window(state)
mask_hard_examples(select)
master_weights(inner)
pack(params, *, max_size=None)
random_hard(k, *, min_loss=0.0, max_loss=None)
sparse_rows(inner)
update_count(state)
Window(value, weight, skipped)
accumulate(inner, every_k, *, metrics=None)
adamw(learning_rate, *, nu_dtype=None, state_bits=None)
apply_gradients(tx, grads, opt_state, params, **extra)
batch_grad(loss_fn, *, mean_over=None, aux_reduction=None, coupled=False)
chunked(fn, size, *, has_state=False, axis_name=None)
clip_by_global_norm(max_norm, *, keep_norm=False)
flax.module_grad(loss_fn, *, wrt=None, **batch_grad_options)
check_exact(grad_fn, params, batch, *args, **grad_fn_keywords)
convert_state(opt_state, like, *, call_weight=1, summed=False)
fit_size(build, *args, batch_size=None, sizes=None, budget=None, **kwargs)
Fit(size, peak_bytes, budget, tried)
accumulate(inner, every_k, *, grads_like=None)
partition_tables(sparse, *, tables, dense)
hardest(k=None, *, fraction=None, skip_fraction=0)
hard_negatives(queries, corpus, k, *, positives=None, relative_margin=None, skip_top=0, size=None)
mine_triplets(embeddings, labels, select, *, margin, per='pair', distance='euclidean', valid=None, key=None)
Negatives(indices, scores, valid)
Triplets(indices, losses, valid)
make_step(grad_fn, tx, *, in_place=True)
stochastic_rounding(inner, *, seed=0)
flax.module_step(grad_fn)
mine_triplets(embeddings, labels, select, *, margin, references=None, reference_labels=None, reference_valid=None)
split_by_length(batch, mask, max_tokens=4096, buckets=None, multiple_of=1)
batch_grad(loss_fn, *, remat=False, accumulator_dtype=None)
""".strip().splitlines()


def assert_accepts(fn, released):
    """Every call that the released signature took must bind, and mean the same."""
    old = inspect.signature(eval(f"lambda {released[1:-1]}: None", {"float32": jnp.float32}))
    old, new = old.parameters.values(), inspect.signature(fn).parameters.values()
    by_name = {p.name: p for p in new}
    positional = lambda parameters: [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    assert positional(new)[: len(positional(old))] == positional(old)
    for p in old:
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            assert p.kind in {q.kind for q in new}
        else:
            assert by_name[p.name].kind in (p.kind, p.POSITIONAL_OR_KEYWORD)
            assert p.default is p.empty or by_name[p.name].default == p.default
    added = [p for p in new if p.name not in {q.name for q in old}]
    assert all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added)


@pytest.mark.parametrize(
    "changed",
    [lambda b, a, *, c=1: 0, lambda a, b, *, c=2: 0, lambda a, b: 0, lambda a, b, d, *, c=1: 0, lambda a, b, /, c=1: 0],
)
def test_the_check_notices_a_break(changed):
    assert_accepts(lambda a, b=0, c=1, *, d=None: 0, "(a, b, *, c=1)")
    with pytest.raises((AssertionError, KeyError)):
        assert_accepts(changed, "(a, b, *, c=1)")


def test_the_public_names():
    assert set(accumax.__all__) == {re.match(r"\w+", line)[0] for line in SIGNATURES} - {"flax"} | {"Selector"}
    assert {name for name in vars(accumax) if not name.startswith("_")} == {*accumax.__all__, "flax"}
    assert accumax.flax.__all__ == ["TrainState", "module_grad", "module_step"]


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_released_calls_still_bind(line):
    name = line.partition("(")[0]
    assert_accepts(functools.reduce(getattr, name.split("."), accumax), line.removeprefix(name))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (
            accumax.batch_grad(max),
            "(params, batch, *args, weights=None, scores=None, key=None, select_key=None, state=None)",
        ),
        (accumax.chunked(max, 1), "(params, batch, *args, key=None)"),
        (accumax.chunked(max, 1), "(params, batch, *args, state=None)"),
        (
            accumax.make_step(max, optax.identity()),
            "(params, opt_state, batch, /, *args, flush=False, extra_args=None, **grad_fn_keywords)",
        ),
        (accumax.hardest(1), "(losses, *, valid=None, key=None)"),
        (
            accumax.accumulate(optax.identity(), 1).update,
            "(updates, state, params=None, *, weight=1, flush=False, rescale_grad=1, **extra)",
        ),
        (accumax.adamw(1).update, "(updates, state, params=None, *, rescale_grad=1.0, **_)"),
        (accumax.adagrad(1).update, "(updates, state, params=None, *, rescale_grad=1.0, **_)"),
        (accumax.mask_hard_examples(max).update, "(updates, state, params=None, *, losses=None, select_key=None, **_)"),
    ],
)
def test_signatures_of_what_is_returned(fn, expected):
    assert_accepts(fn, expected)


def test_attributes():
    assert {"value", "weight", "skipped"} <= set(
        dir(accumax.last_window(accumax.accumulate(optax.sgd(1), 1).init(0.0)))
    )
    assert {"batch", "losses", "valid"} <= set(dir(accumax.HardPool.create(accumax.hardest(1), jnp.zeros(1))))
    assert {"ids", "values", "num_rows", "shape"} <= set(dir(accumax.RowSparse([0], [1.0], 1)))
    assert {"init", "update", "inner_opt"} <= set(dir(accumax.MultiSteps(optax.sgd(1), 1)))


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("_base", set()),
        ("_containers", set()),
        ("_jaxprs", {"_containers"}),
        ("_accumulation", {"_containers", "_jaxprs"}),
        ("_optimizers", {"_containers", "_jaxprs"}),
        ("_selection", {"_containers"}),
        ("_gradients", {"_containers", "_jaxprs", "_selection"}),
        ("_nnx", {"_jaxprs", "_gradients", "_step"}),
        ("_step", {"_containers", "_jaxprs", "_selection", "_gradients", "_accumulation", "_optimizers"}),
    ],
)
def test_stages_do_not_import_each_other(folder, allowed):
    source = "".join(file.read_text("utf-8") for file in (ROOT / "accumax" / folder).glob("*.py"))
    assert set(re.findall(r"^\s*(?:from|import) accumax\.(\w+)", source, re.MULTILINE)) <= {"_base", folder, *allowed}
