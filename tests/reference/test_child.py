import os

import pytest

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import steps_of
from cacheoracle.pin.tokens import checked_tokens
from cacheoracle.reference.child import run_child


def test_the_function_runs_in_another_process_and_its_result_comes_back():
    assert run_child(os.getpid) != os.getpid()
    assert run_child(steps_of, 5, 2) == [2, 2, 1]


def test_an_error_and_a_crash_are_told_apart():
    with pytest.raises(CacheOracleError, match=r"^the prompt"):
        run_child(checked_tokens, [-1], "the prompt")
    with pytest.raises(CacheOracleError, match="The new process failed: TypeError"):
        run_child(steps_of)
