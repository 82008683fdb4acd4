"""Random compositions of every stage, through `make_step`, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax

ROWS, WIDTH, CALLS = 6, 3, 7


def loss_fn(params, batch):
    dense = params["dense"].unpack() if isinstance(params["dense"], accumax.Packed) else params["dense"]
    rows, w, b = (x.astype(jnp.float32) for x in (params["table"][batch["ids"]], dense["w"], dense["b"]))
    return jnp.square(rows @ w + b - batch["y"])


def oracle(params, batches, k, hardest, clip, rate, dtype):
    """Clipped Adagrad on the weighted mean gradient of each window. The model sees its weights rounded to `dtype`."""
    params = {name: np.float64(x) for name, x in params.items()}
    squares, window = {name: np.full_like(x, 0.1) for name, x in params.items()}, []
    for batch, weights, flush in batches:
        seen = {name: x.astype(np.float32).astype(dtype).astype(np.float64) for name, x in params.items()}
        rows = seen["table"][batch["ids"]]
        errors = rows @ seen["w"] + seen["b"] - batch["y"]
        weights = np.float64(weights)
        if hardest:
            weights[np.argsort(np.where(weights > 0, -(errors**2), np.inf), kind="stable")[hardest:]] = 0
        slopes = 2 * errors * weights
        table = np.zeros((ROWS, WIDTH))
        np.add.at(table, batch["ids"], np.outer(slopes, seen["w"]))
        window.append(({"table": table, "w": slopes @ rows, "b": slopes.sum()}, weights.sum()))
        if flush or len(window) == k:
            if total := sum(weight for _, weight in window):
                mean = {name: sum(grads[name] for grads, _ in window) / total for name in params}
                factor = min(1, clip / np.sqrt(sum(np.sum(x**2) for x in mean.values())))
                squares = {name: x + (factor * mean[name]) ** 2 for name, x in squares.items()}
                params = {n: x - rate * factor * mean[n] / np.sqrt(squares[n] + 1e-7) for n, x in params.items()}
            window = []
    return params


@pytest.mark.parametrize("seed", range(16))
def test_a_random_composition_equals_float64(seed):
    rng = np.random.default_rng(seed)
    choose = lambda *options: options[rng.integers(len(options))]
    size, hardest, dtype = choose(5, 8), choose(None, None, 3), choose(np.float32, np.float32, jnp.bfloat16)
    windows, packed, sparse = choose((), (1,), (3,), (3,), (2, 2)), choose(False, True), choose(None, "table")
    start = {
        name: rng.normal(size=shape).astype(dtype)
        for name, shape in {"table": (ROWS, WIDTH), "w": WIDTH, "b": ()}.items()
    }

    tx = accumax.adagrad(0.2) if dtype == np.float32 else accumax.master_weights(accumax.adagrad(0.2))
    tx, calls = optax.chain(accumax.clip_by_global_norm(2.0), accumax.sparse_rows(tx)), 1
    for k in windows:
        rows = {"max_rows": {sparse: 64}} if sparse and len(windows) == 1 and choose(True, False) else {}
        tx, calls = accumax.accumulate(tx, k, gate=choose("loop", "select"), **rows), calls * k
    grad_fn = accumax.batch_grad(
        loss_fn, microbatch_size=choose(None, 1, 2, 3), select=hardest and accumax.hardest(hardest), sparse=sparse
    )
    step = jax.jit(accumax.make_step(grad_fn, tx), donate_argnums=(0, 1))

    dense = {"w": jnp.asarray(start["w"]), "b": jnp.asarray(start["b"])}
    params = {"table": jnp.asarray(start["table"]), "dense": accumax.pack(dense) if packed else dense}
    state, batches = tx.init(params), []
    for i in range(CALLS):
        batch = {"ids": rng.integers(0, ROWS, size), "y": np.float32(rng.normal(size=size))}
        weights = np.float32(rng.choice([0, 0.5, 1, 3], size))
        weights[0] += 1
        flush = i == CALLS - 1 or rng.random() < 0.15
        batches.append((batch, weights, flush))
        padded = batch | {"y": np.where(weights > 0, batch["y"], np.nan)}
        params, state, _ = step(params, state, padded, weights=weights, flush=flush)

    found = {"table": params["table"], **(params["dense"].unpack() if packed else params["dense"])}
    tolerance = 2e-5 if dtype == np.float32 else 2e-2
    for name, expected in oracle(start, batches, calls, hardest, 2.0, 0.2, dtype).items():
        assert found[name].dtype == dtype
        np.testing.assert_allclose(np.float64(found[name]), expected, rtol=tolerance, atol=tolerance)
