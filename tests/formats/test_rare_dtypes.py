import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from foreign_files import assert_identical

from cacheoracle.align.load import load


def write(path, code, count, data):
    entries = {"k0": ("F32", 2, [0, 8]), "odd": (code, count, [8, 8 + len(data)])}
    header = {
        name: {"dtype": kind, "shape": [size], "data_offsets": ends} for name, (kind, size, ends) in entries.items()
    }
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + np.float32([1, 2]).tobytes() + data)
    return Path(path)


@pytest.mark.parametrize(
    ("code", "count"), [("F4", 48), ("F6_E2M3", 32), ("F6_E3M2", 32), ("F8_E8M0", 24), ("F8_E4M3FNUZ", 24), ("C64", 3)]
)
def test_a_rare_dtype_is_compared_or_ignored(cli, code, count):
    sides = write("a.safetensors", code, count, bytes(24)), write("b.safetensors", code, count, bytes(23) + b"\x80")
    assert cli("diff", *sides, "--json").json["first"]["tensor"] == "odd"
    assert_identical(cli("diff", *sides, "--ignore", "odd", "--json"), 1)


@pytest.mark.parametrize(
    ("code", "name"), [("F8_E8M0", "e8m0fnu"), ("F8_E4M3FNUZ", "e4m3fnuz"), ("F8_E5M2FNUZ", "e5m2fnuz")]
)
def test_every_pattern_of_a_rare_float_has_its_value(tmp_path, code, name):
    patterns = np.arange(256, dtype=np.uint8)
    tensor = load(write(tmp_path / "a.safetensors", code, 256, patterns.tobytes())).tensor("odd")
    np.testing.assert_array_equal(tensor.values(), patterns.view(getattr(ml_dtypes, f"float8_{name}")).astype("f4"))
    assert np.unique(tensor.bits()).size == 256
