import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax
from accumax import pack
from tests.helpers import assert_close, assert_same_bits, compiled, instructions, normal, stepper, train

MIXED = {
    "matrix": normal(0, 13, 11),
    "nested": [normal(1, 2, 3, 4), None, (normal(2), normal(3, 128))],
    "half": normal(4, 5, dtype=jnp.bfloat16),
    "complex": jnp.complex64([1j]),
    "int": jnp.int32(2**24 + 1),
    "flag": jnp.array([True]),
    "empty": jnp.zeros((0, 3)),
}


@pytest.mark.parametrize("max_size", [None, 1, 24])
@pytest.mark.parametrize("tree", [MIXED, {}, jnp.zeros((0, 3)), normal(0, 3)], ids=["mixed", "none", "empty", "array"])
def test_unpack_returns_the_same_bits(tree, max_size):
    packed = pack(tree, max_size=max_size)
    assert all(buffer.size for buffer in jax.tree.leaves(packed))
    assert_same_bits(jax.jit(accumax.Packed.unpack)(packed), tree)


def test_a_key_keeps_its_own_buffer():
    assert pack({"key": jax.random.key(3), "w": 1.0}).unpack()["key"] == jax.random.key(3)


def test_the_gradient_through_unpack_arrives_packed():
    rng = np.random.default_rng(0)
    params = [normal(i, *rng.choice([2, 70], rng.integers(3))) for i in range(70)]
    loss = lambda params: sum(i * jnp.sum(x**2) for i, x in enumerate(params))
    grads = jax.jit(jax.grad(lambda packed: loss(packed.unpack())))(pack(params))
    assert_close(grads, pack([2 * i * np.asarray(x) for i, x in enumerate(params)]))


@pytest.mark.parametrize("library", [optax, accumax])
@pytest.mark.parametrize("lazy", [True, False])
def test_the_usual_decay_mask_decays_the_matrices(library, lazy):
    packed, matrices = pack({"w": jnp.ones((2, 2)), "b": jnp.ones(2)}), lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    tx = library.adamw(1.0, weight_decay=0.25, mask=matrices if lazy else matrices(packed))
    result = train(tx, [optax.tree.zeros_like(packed)], packed)[0].unpack()
    assert_close(result, {"w": np.full((2, 2), 0.75), "b": np.ones(2)})


def test_a_per_tensor_norm_needs_one_pack_a_tensor():
    params = {"a": normal(0, 3), "b": 100 * normal(1, 3)}
    expected = train(optax.lamb(0.1), [params], params)[0]
    apart = {name: pack(x) for name, x in params.items()}
    assert_close({name: x.unpack() for name, x in train(optax.lamb(0.1), [apart], apart)[0].items()}, expected)
    assert not np.allclose(train(optax.lamb(0.1), [pack(params)], pack(params))[0].unpack()["a"], expected["a"])


@pytest.mark.counts
def test_the_update_does_not_grow_with_the_number_of_tensors():
    def cost(count):
        params = pack([jnp.ones((8, 64))] * count + [jnp.ones(300)] * count)
        tx = accumax.adamw(list(np.linspace(0.1, 0.2, 2 * count)), weight_decay=[0.1, lambda n: 0.1 * n] * count)
        program = compiled(stepper(tx), params, tx.init(params), params, donate=(0, 1))
        assert program.memory_analysis().temp_size_in_bytes < 2048 * count / 8
        return len(instructions(program, "fusion"))

    assert cost(200) <= cost(20) + 1  # A GPU may give the larger vector of settings a kernel of its own.


def test_the_keys_tell_layouts_apart():
    one, two = jnp.ones((2, 3)), jnp.ones((3, 2))
    packs = [
        pack({"dense": one, "head": two}),
        pack({"head": one, "proj": two}),
        pack({"dense": two, "head": one}),
        pack({"dense": one, "head": two.astype(jnp.bfloat16)}),
        pack({"dense": one, "head": two}, max_size=5),
    ]
    keys = [path for packed in packs for path, _ in jax.tree.leaves_with_path(packed)]
    assert len(keys) == len(set(keys)) == 7


def test_repr():
    packed = pack({"w": jnp.ones((13, 11)), "v": jnp.ones((1, 1)), "b": jnp.ones(2, jnp.bfloat16)})
    assert repr(packed).startswith("Packed(3 tensors: bfloat16[128] holds 1, float32[3, 128] holds 2, layout ")
    assert "True holds 2" in repr(jax.tree.map(lambda x: x.ndim > 1, packed))


def test_bad_input():
    with pytest.raises(ValueError, match="max_size=0"):
        pack(MIXED, max_size=0)
    with pytest.raises(TypeError, match="a buffer has no rows"):
        pack({"t": accumax.RowSparse([0], [1.0], 2)})
