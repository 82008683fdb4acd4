import jax
import numpy as np
import pytest

from accumax._util.grouping import group_by_hashing, group_by_sorting

SPARE = 2**31 - 1
IDS = {
    "one": [5],
    "all equal": [3] * 100,
    "all different": np.arange(5000)[::-1],
    "multiples of a power of two": np.arange(2048) % 1500 * 2**20,
    "skewed": np.random.default_rng(0).zipf(1.2, 5000) % SPARE,
}


@pytest.mark.parametrize("group", [group_by_hashing, group_by_sorting])
@pytest.mark.parametrize("name", IDS)
def test_each_id_gets_exactly_one_group(group, name):
    ids = np.array(IDS[name], np.int32)
    distinct, groups = map(np.asarray, jax.jit(group, static_argnums=1)(ids, SPARE))
    np.testing.assert_array_equal(distinct[groups], ids)
    np.testing.assert_array_equal(np.sort(distinct[distinct != SPARE]), np.unique(ids))
