import numpy as np
import pytest
from causes_cases import cache, diff, dump, named, noisy

TABLE = [5, 2, 7, 0]


def paged(arrays, listed):
    """Pools of 9 blocks with 8 slots, written through TABLE. The other blocks hold other requests."""
    pools = {name: x.reshape(9, 8, 2, 32) for name, x in cache(shape=(9, 8, 2, 32), seed=7).items()}
    for name, pool in pools.items():
        for position in range(27):
            pool[TABLE[position // 8], position % 8] = arrays[name][0, :, position]
    return dump(pools | {"block_table": np.int32(listed)}, tokens=[1] * 27)


@pytest.mark.parametrize("listed", [[2, 5, 7, 0], [5, 2, 0, 7], [5, 3, 7, 0], [0, 1, 2, 3], [2, 7, 0, 5], [5, 5, 5, 5]])
def test_the_right_table_is_found_and_replayed(listed):
    oracle = cache(shape=(1, 2, 27, 32))
    for native, proof in ((oracle, "exact"), (noisy(oracle), "fit")):
        result = diff(paged(native, listed), oracle)
        assert (named(result), result.causes[0].params["table"]) == ([("page-order", proof)], TABLE)


def test_a_page_that_the_pool_does_not_hold_is_no_wrong_table():
    oracle = cache(shape=(1, 2, 27, 32))
    native = {name: x.copy() for name, x in oracle.items()}
    for name, other in cache(shape=(1, 2, 8, 32), seed=3).items():
        native[name][:, :, 8:16] = other
    assert [cause.id for cause in diff(paged(native, TABLE), oracle, tokens=[1] * 27).causes] == ["stale-rows"]
