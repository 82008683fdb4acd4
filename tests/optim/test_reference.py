import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import RowSparse, sparse_rows
from tests.helpers import arrays, assert_close, assert_replays, reference_cases, stepper

packings = pytest.mark.parametrize("packed", [False, True], ids=["unpacked", "packed"])


@packings
@pytest.mark.parametrize(
    "case", reference_cases("mxnet_multi_adamw_update") + reference_cases("mxnet_multi_mp_adamw_update")
)
def test_mxnet_adamw(case, packed):
    settings, half = case["hyperparameters"], case["dtype"] == "float16"
    tx = accumax.adamw(
        *(settings[name] for name in ("lr", "beta1", "beta2", "epsilon")),
        weight_decay=settings["wd"],
        eta=settings["eta"],
        clip_gradient=settings["clip_gradient"],
        bias_correction=False,
        scale_decay_by_lr=False,
    )
    tx = accumax.master_weights(tx) if half else tx
    load = lambda tree: (accumax.pack if packed else dict)(arrays(tree, case["dtype"]))
    read = accumax.Packed.unpack if packed else dict
    params = load(case["initial_params"])
    step, state = jax.jit(stepper(tx)), tx.init(params)
    for call in case["steps"]:
        params, state = step(params, state, load(call["grads"]), rescale_grad=float(call["rescale_grad"]))
        for name, recorded in call["expected_state"].items():
            assert_replays(read(optax.tree.get(state, {"m": "mu", "v": "nu"}.get(name, name))), recorded)
        if half:
            for name, recorded in arrays(call["expected_params"], np.float16).items():
                np.testing.assert_array_max_ulp(np.asarray(read(params)[name]), np.asarray(recorded), maxulp=1)
        else:
            assert_replays(read(params), call["expected_params"])


@packings
@pytest.mark.parametrize("case", reference_cases("torch_adamw_fused"))
def test_torch_adamw(case, packed):
    groups, factors = case["hyperparameters"]["groups"], jnp.array([call["lr_factor"] for call in case["steps"]])

    def optimizer(group):
        rate = lambda n: group["lr"] * factors[n]
        return accumax.adamw(rate, group["beta1"], group["beta2"], group["eps"], weight_decay=group["weight_decay"])

    def load(tree):
        return [(accumax.pack if packed else dict)(arrays({n: tree[n] for n in group["params"]})) for group in groups]

    tx = optax.partition(dict(enumerate(map(optimizer, groups))), list(range(len(groups))))
    params = load(case["initial_params"])
    step, state = jax.jit(stepper(tx)), tx.init(params)
    for call in case["steps"]:
        params, state = step(params, state, load(call["grads"]))
        moments = [state.inner_states[i].inner_state[0] for i in range(len(groups))]
        found = params, [m.mu[i] for i, m in enumerate(moments)], [m.nu[i] for i, m in enumerate(moments)]
        recorded = call["expected_params"], call["expected_state"]["m"], call["expected_state"]["v"]
        assert_close(found, tuple(map(load, recorded)), rtol=1e-4, atol=2e-5)


def listed_rows(call, params, settings):
    ids = np.array(call["ids"], int)
    values = np.reshape(call["values"], (len(ids), params["table"].shape[1]))
    return {"table": RowSparse(np.where(ids == settings.get("padding_idx"), -1, ids), values, len(params["table"]))}


def bag_rows(call, params, settings):
    ids, bags = np.array(call["ids"]), len(call["offsets"])
    member = (np.searchsorted(call["offsets"], np.arange(len(ids)), "right") - 1) == np.arange(bags)[:, None]
    factors = member * (ids != settings["padding_idx"]) * np.array(call["per_sample_weights"] or 1.0)
    if settings["mode"] == "mean":
        factors /= np.maximum(factors.sum(1, keepdims=True), 1)

    def loss_fn(params, batch):
        output = batch[0] @ params["table"][ids]
        return bags * (output * batch[1]).sum(1), output

    grad_fn = accumax.batch_grad(loss_fn, sparse="table", has_aux=True)
    grads, info = jax.jit(grad_fn)(params, (factors, np.array(call["output_grads"])))
    recorded = np.zeros(params["table"].shape)
    recorded[call["expected_grad"]["ids"]] = call["expected_grad"]["values"]
    assert_replays(
        {"out": info.aux, "grad": grads["table"].to_dense()}, {"out": call["expected_output"], "grad": recorded}
    )
    return grads


def replay_rows(case, inner, gradient=listed_rows):
    tx, params = sparse_rows(inner), arrays(case["initial_params"])
    step, state = jax.jit(stepper(tx)), tx.init(params)
    for call in case["steps"]:
        params, state = step(params, state, gradient(call, params, case["hyperparameters"]))
        assert_replays(params, call["expected_params"])
        for name, recorded in call["expected_state"].items():
            assert_replays(optax.tree.get(state, {"m": "mu", "v": "nu", "sum": "sum_of_squares"}[name]), recorded)


@pytest.mark.parametrize("case", reference_cases("mxnet_sparse_adagrad_update"))
def test_mxnet_sparse_adagrad(case):
    s = case["hyperparameters"]
    replay_rows(
        case,
        accumax.adagrad(s["lr"], 0.0, s["epsilon"], rescale_grad=s["rescale_grad"], clip_gradient=s["clip_gradient"]),
    )


@pytest.mark.parametrize(
    "case", reference_cases("torch_embedding_adagrad") + reference_cases("torch_embedding_bag_adagrad")
)
def test_torch_adagrad(case):
    s = case["hyperparameters"]
    rate = lambda n: s["lr"] / (1 + n * s["lr_decay"])
    inner = accumax.adagrad(rate, s["initial_accumulator_value"], s["eps"], eps_inside_root=False)
    replay_rows(case, inner, bag_rows if "mode" in s else listed_rows)


@pytest.mark.parametrize("case", reference_cases("torch_embedding_sparse_adam"))
def test_torch_sparse_adam(case):
    s = case["hyperparameters"]
    rate = lambda n: s["lr"] * jnp.sqrt(1 - s["beta2"] ** (n + 1)) / (1 - s["beta1"] ** (n + 1))
    replay_rows(case, accumax.adamw(rate, s["beta1"], s["beta2"], s["eps"], weight_decay=0, bias_correction=False))
