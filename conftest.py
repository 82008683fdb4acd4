"""Shared by the tests and the doctests."""

import jax
import jax.numpy as jnp
import optax
import pytest

import accumax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(accumax=accumax, jax=jax, jnp=jnp, optax=optax)
