import copy

import jax
import jax.numpy as jnp
import optax
import pytest

import accumax
from tests.helpers import assert_close, normal, train

INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
PARAMS = {"w": normal(0, 3, 2), "b": normal(1, 2)}
GRADS = [{"w": normal(i, 3, 2), "b": normal(10 + i, 2)} for i in range(2, 10)]
OPTIONS = [
    {"every_k_schedule": 3},
    {"every_k_schedule": 3, "use_grad_mean": False},
    {"every_k_schedule": lambda n: n + 2},
    {"every_k_schedule": 2, "should_skip_update_fn": lambda g, n, p: optax.skip_large_updates(g, n, p, 8.0)},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("first", "second"), [(optax, accumax), (accumax, optax)])
def test_a_state_from_the_middle_of_a_window_continues_in_the_other(first, second, options):
    middle = train(first.MultiSteps(INNER, **options), GRADS[:4], PARAMS)
    assert type(middle[1]) is optax.MultiStepsState
    resumed = train(second.MultiSteps(INNER, **options), GRADS[4:], *middle)
    assert_close(resumed, train(optax.MultiSteps(INNER, **options), GRADS, PARAMS))


@pytest.mark.parametrize("grad_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("param_dtype", [jnp.bfloat16, jnp.float32])
def test_dtypes_are_those_of_optax(grad_dtype, param_dtype):
    params, grads = jnp.ones(2, param_dtype), jnp.ones(2, grad_dtype)
    ours, theirs = (
        [x.dtype for x in jax.tree.leaves(jax.eval_shape(tx.update, grads, tx.init(params), params))]
        for tx in (accumax.MultiSteps(optax.adam(0.1), 2), optax.MultiSteps(optax.adam(0.1), 2))
    )
    assert ours == theirs


def test_faults_of_a_running_mean_are_absent():
    sgd = optax.sgd(1.0)
    assert train(accumax.MultiSteps(optax.apply_if_finite(sgd, 5), 2), [jnp.nan, 1.0, 3.0, 5.0])[0] == -4
    assert train(accumax.MultiSteps(sgd, 2), [1 + 2j] * 2, jnp.zeros((), jnp.complex64))[0] == -1 - 2j
    _, open_window = train(accumax.MultiSteps(sgd, 8), [1.0, 2.0, 3.0])
    params, state = train(accumax.MultiSteps(sgd, 2), [6.0], state=open_window)
    assert (params, accumax.has_updated(state), accumax.update_count(state)) == (-3, True, 1)


def test_methods_and_copies():
    tx = copy.deepcopy(accumax.MultiSteps(optax.sgd(1.0), 2))
    assert train(tx.gradient_transformation(), [1.0, 3.0])[0] == -2
    assert train(tx.inner_opt, [1.0, 3.0])[0] == -4
    assert jax.jit(lambda tx: tx.has_updated(tx.init(0.0)))(tx) == jnp.asarray(False)


def test_bad_input():
    with pytest.raises(ValueError, match="every_k_schedule=0"):
        accumax.MultiSteps(INNER, 0)
    with pytest.raises(ValueError, match="boolean scalar"):
        accumax.MultiSteps(INNER, 2, should_skip_update_fn=lambda *_: (jnp.zeros(2, bool), ())).init(PARAMS)
    with pytest.raises(ValueError, match="Use accumulate"):
        accumax.last_window(accumax.MultiSteps(INNER, 2).init(PARAMS))
