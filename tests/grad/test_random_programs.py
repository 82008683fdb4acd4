"""`batch_grad` and `make_step` against `jax.grad`. For a long run: `make test ARGS="--programs 500 -k random_loss"`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import accumax
from accumax._split import sinks
from tests.grad.programs import Program, pick
from tests.helpers import AS_USERS_COMPILE, dense

SGD = optax.sgd(1.0)


def pytest_generate_tests(metafunc):
    """In loss 15, remat copies a `cond`."""
    metafunc.parametrize("seed", sorted({*range(metafunc.config.getoption("programs")), 15}))


def test_a_random_loss_has_the_gradient_that_jax_gives_it(seed, monkeypatch):
    if seed % 3:  # The weights are treated as large ones are.
        monkeypatch.setattr(sinks, "MIN_BYTES", 0)
    program, rng = Program(seed), np.random.default_rng([seed, 0, 0])
    params, batch = program.params(), program.batch(8)
    weights = pick(rng, [None, np.float32([1, 3, 0, 0, 0, 0, 0.5, 0]), np.float32([2, 1, 1, 0, 5, 1, 1, 3])])
    options = {"microbatch_size": pick(rng, [2, 4, 4, None]), "sparse": pick(rng, [None, None, "table"])}
    options["exact"] = seed % 4 > 0
    grad_fn = accumax.batch_grad(program, remat=rng.random() < 0.4, **options)

    def by_a_window(params, batch):
        tx = accumax.accumulate(SGD, 2, gate=pick(rng, ["auto", "auto", "select"]))

        def call(carry, factor):  # Twice the same mean, with unequal weights.
            scaled = None if weights is None else factor * weights
            return accumax.make_step(grad_fn, tx)(*carry, batch, weights=scaled)[:2], None

        return optax.tree.sub(params, jax.lax.scan(call, (params, tx.init(params)), jnp.array([1.0, 3.0]))[0][0])

    def by_a_step(params, batch):
        after = accumax.make_step(grad_fn, SGD)(params, SGD.init(params), batch, weights=weights)[0]
        return optax.tree.sub(params, after)

    def alone(params, batch):
        return dense(grad_fn(params, batch, weights=weights)[0])

    mean = lambda params, batch: jnp.average(program(params, batch), weights=weights)
    expected, tolerance = jax.jit(jax.grad(mean))(params, batch), 5e-2 if program.narrow else 1e-4
    scale = float(optax.tree.norm(expected))
    assert scale > 0
    for way in (alone, by_a_window if options["sparse"] or seed % 2 else by_a_step):
        for name, found in jax.jit(way, compiler_options=AS_USERS_COMPILE if seed % 5 == 0 else None)(
            params, batch
        ).items():
            error = np.linalg.norm(found - expected[name])
            assert error <= tolerance * np.linalg.norm(expected[name]) + 1e-5 * max(scale, 1), (way.__name__, name)
    if seed >= 10:  # A long run would otherwise keep every program that it has compiled.
        jax.clear_caches()
