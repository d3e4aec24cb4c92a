import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.testing import assert_bits_equal

KEYS = np.random.default_rng(0).standard_normal((1, 2, 5, 4)).astype(np.float32)


def test_equal_bits_pass_across_frameworks_and_widths():
    narrow = mx.array([-0.0, float("nan"), 1.5], mx.bfloat16)
    assert_bits_equal(narrow, np.array([-0.0, np.nan, 1.5], np.float32))
    with pytest.raises(AssertionError, match="0x80000000"):
        assert_bits_equal(narrow, np.array([0.0, np.nan, 1.5], np.float32))


@pytest.mark.parametrize(
    ("native", "oracle", "message"),
    [
        (KEYS, KEYS[0, 0], "shape"),
        (KEYS[:0], KEYS[:0], "nothing to judge"),
        ({"a": KEYS}, {"a": KEYS, "b": KEYS}, "1 tensor missing"),
        ({"a": KEYS, "b": KEYS}, {"a": KEYS}, "no counterpart"),
        ([KEYS, KEYS], [KEYS, -KEYS], r"array\.1"),
    ],
)
def test_what_is_not_equal_fails(native, oracle, message):
    with pytest.raises(AssertionError, match=message):
        assert_bits_equal(native, oracle)


def test_an_array_finds_its_counterpart_in_a_dump(tmp_path):
    tensors = [Tensor.of(f"layers.{layer}.keys", KEYS + layer, stage="cold-prefill") for layer in range(2)]
    write_dump(Dump("oracle", tensors), tmp_path / "oracle")
    assert_bits_equal(KEYS + 1, tmp_path / "oracle", name="layers.1.keys", complete=False)
    with pytest.raises(AssertionError, match="position"):
        assert_bits_equal(KEYS, tmp_path / "oracle", name="layers.1.keys", complete=False)


def test_a_wrong_path_is_an_error_and_no_failed_assertion(tmp_path):
    with pytest.raises(CacheOracleError, match="absent"):
        assert_bits_equal(KEYS, tmp_path / "absent")


def test_pytest_shows_the_report_and_none_of_our_frames(tmp_path):
    (tmp_path / "test_port.py").write_text(
        "import numpy as np\nfrom cacheoracle.testing import assert_bits_equal\n"
        "def test_port():\n    assert_bits_equal(np.float32([1, -0.0]), np.float32([1, 0]))\n"
    )
    shown = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "AssertionError: DIFFERENT" in shown
    assert "0x80000000" in shown
    assert "testing.py" not in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("changed", [KEYS.swapaxes(1, 2), KEYS.ravel(), KEYS.swapaxes(1, 2).reshape(1, 5, 8)])
@pytest.mark.parametrize("name", ["layers.0.keys", None])
def test_an_array_of_another_shape_fails(changed, name):
    for sides in ((changed, KEYS), (KEYS, changed)):
        with pytest.raises(AssertionError):
            assert_bits_equal(*sides, name=name)
    assert_bits_equal(KEYS[0], KEYS, name=name)


def test_a_reused_buffer_does_not_equal_itself():
    buffer = KEYS.copy()
    before = Dump("before", [Tensor.of("x", buffer)])
    buffer += 1
    with pytest.raises(AssertionError):
        assert_bits_equal(Dump("after", [Tensor.of("x", buffer)]), before)
