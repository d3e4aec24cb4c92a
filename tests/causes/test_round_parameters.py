import numpy as np
import pytest

from cacheoracle.causes.rope.fit import roundest


@pytest.mark.parametrize(("estimate", "reported"), [(29999.986639807325, 30000.0), (29990.0, 29990.0)])
def test_an_estimate_is_reported_without_the_error_of_float32(estimate, reported):
    assert roundest(estimate, lambda bases: np.square(bases - estimate), slack=0)[0] == reported
