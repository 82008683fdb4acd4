import jax
import optax
import pytest

import accumax
from tests.helpers import arrays, assert_replays, reference_cases, stepper


def torch_sgd(settings):
    """Clipping and momentum. The rate and 1/k come with each call."""
    clip = optax.clip_by_global_norm(settings["clip_norm"]) if settings["clip_norm"] else optax.identity()
    scale = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda g, state, params, *, rate, **_: (optax.tree.scale(-rate, g), state)
    )
    return optax.chain(clip, optax.trace(settings["momentum"]), scale)


@pytest.mark.parametrize("case", reference_cases("lightning_accumulate_grad_batches"))
def test_lightning(case):
    settings, params = case["hyperparameters"], arrays(case["initial_params"])
    by_epoch = {0: 1} | {int(epoch): k for epoch, k in settings["accumulate_by_epoch"].items()}

    def optimizer(k):
        return accumax.accumulate(optax.chain(optax.scale(1 / k), torch_sgd(settings)), k, reduction="sum")

    step = jax.jit(lambda k, *args, **extra: stepper(optimizer(k))(*args, **extra))
    state = optimizer(1).init(params)
    for i, call in enumerate(case["steps"]):
        k = by_epoch[max(epoch for epoch in by_epoch if epoch <= call["epoch"])]
        decays = int(accumax.update_count(state)) if settings["lr_interval"] == "step" else call["epoch"]
        rate, last = settings["lr"] * settings["lr_gamma"] ** decays, (i + 1) % settings["batches_per_epoch"] == 0
        params, state = step(k, params, state, arrays(call["grads"]), flush=last, rate=rate)
        assert accumax.has_updated(state) == call["expected_update"]
        assert_replays(params, call["expected_params"])


@pytest.mark.parametrize("wrapper", [accumax.accumulate, accumax.MultiSteps])
@pytest.mark.parametrize("case", reference_cases("classyvision_simulated_global_batchsize"))
def test_classy_vision(case, wrapper):
    settings, params = case["hyperparameters"], arrays(case["initial_params"])
    size = settings["global_batchsize"]
    tx = wrapper(torch_sgd(settings), accumax.accumulation_steps(settings["simulated_global_batchsize"] or size, size))
    step, state = jax.jit(stepper(tx)), tx.init(params)
    for i, call in enumerate(case["steps"]):
        rate = settings["lr_start"] + (settings["lr_end"] - settings["lr_start"]) * i / len(case["steps"])
        params, state = step(params, state, arrays(call["grads"]), rate=rate)
        assert accumax.has_updated(state) == call["expected_update"]
        assert_replays(params, call["expected_params"])
