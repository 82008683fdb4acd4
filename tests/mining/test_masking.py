import jax
import jax.numpy as jnp
import optax
import pytest

import accumax
from accumax import hardest, mask_hard_examples
from tests.helpers import train

LOSSES = jnp.array([5.0, jnp.nan, 7.0, 0.0])
GRADS = jnp.array([1.0, jnp.nan, 6.0, jnp.inf])


@pytest.mark.parametrize("select", [hardest(2), hardest(4, min_loss=0), accumax.random_hard(3)])
def test_first_in_the_chain_it_gives_the_mean_of_the_chosen(select):
    tx = optax.chain(mask_hard_examples(select), accumax.accumulate(optax.sgd(1.0), 2))
    assert train(tx, [GRADS, 3 * GRADS], losses=[LOSSES] * 2, select_key=[jax.random.key(0)] * 2)[0] == -7


def test_nothing_eligible_gives_zero():
    assert train(mask_hard_examples(hardest(2, min_loss=9)), [GRADS], losses=[LOSSES])[0] == 0


def test_half_precision_does_not_overflow():
    tx = mask_hard_examples(hardest(4096))
    assert tx.update(jnp.full(4096, 20, jnp.float16), tx.init(0.0), losses=jnp.ones(4096))[0] == 20


@pytest.mark.parametrize("wrapper", [accumax.accumulate, accumax.MultiSteps])
def test_inside_a_window_it_is_refused(wrapper):
    with pytest.raises(ValueError, match=r"optax.chain\(mask_hard_examples"):
        wrapper(optax.chain(mask_hard_examples(hardest(1)), optax.sgd(1.0)), 2).init(0.0)


def test_bad_input():
    tx = mask_hard_examples(hardest(2))
    with pytest.raises(ValueError, match="losses="):
        train(tx, [GRADS])
    with pytest.raises(ValueError, match=r"per-example gradients of shape \(4, 4\)"):
        train(tx, [GRADS], jnp.zeros(4), losses=[LOSSES])
