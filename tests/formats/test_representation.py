from pathlib import Path

import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, changed, write_bare, write_named

from cacheoracle.align.load import load
from cacheoracle.formats.dump.files import write_dump


def sylvester(size):
    return np.ones((1, 1)) if size == 1 else np.kron([[1, 1], [1, -1]], sylvester(size // 2)) / np.sqrt(2)


@pytest.mark.parametrize(
    ("layout", "order"),
    [
        ("paired", [0, 4, 1, 5, 2, 6, 3, 7]),
        ("split", [0, 2, 4, 6, 1, 3, 5, 7]),
        ("paired:6", [0, 3, 1, 4, 2, 5, 6, 7]),
        ("paired:2:8", [0, 1, 2, 5, 3, 6, 4, 7]),
    ],
)
def test_a_declared_rotary_layout_applies_to_keys_alone(cli, layout, order):
    write_named("oracle/cache.safetensors", cache())
    write_bare({key: array[..., order].copy() if key[1] == "keys" else array for key, array in cache().items()})
    assert cli("diff", "native", "oracle").status == 1
    ran = cli("diff", "native", "oracle", "--rope-layout", layout, "--json")
    assert_identical(ran, 6)
    assert any("rotary pairs" in note for note in ran.json["notes"])


@pytest.mark.parametrize(("flag", "block"), [("hadamard", 8), ("hadamard:4", 4)])
def test_a_declared_rotation_is_undone(cli, flag, block):
    write_named("oracle/cache.safetensors", cache())
    matrix = np.kron(np.eye(8 // block), sylvester(block))
    write_bare(changed(cache(), lambda array: (array @ matrix).astype(np.float32)))
    arguments = "diff", "native", "oracle", "--atol", "1e-5", "--rotation"
    assert cli(*arguments, flag).status == 0
    assert cli(*arguments, f"keys={flag}").status == 1


@pytest.mark.parametrize("flag", [("--rotation", "hadamard:16"), ("--rope-layout", "paired:16")])
def test_a_representation_larger_than_the_head_is_refused(cli, flag):
    write_named("cache.safetensors", cache())
    write_named("oracle.safetensors", cache())
    assert_refused(cli("diff", "cache.safetensors", "oracle.safetensors", *flag), flag[0], "heads of 8")


def test_a_layer_map_moves_tensors_and_state(cli):
    write_named("oracle/cache.safetensors", cache())
    Path("oracle/state.json").write_text('{"layers.0.offset": 4, "layers.1.offset": 5}')
    write_bare({(layer + 1, role): array for (layer, role), array in cache().items()})
    Path("native/state.json").write_text('{"layers.1.offset": 4, "layers.2.offset": 5}')
    ran = cli("diff", "native", "oracle", "--layer-map", "-1", "--json")
    assert_identical(ran, 6)
    assert ran.json["state"]["compared"] == 2
    assert_refused(cli("diff", "native", "oracle", "--layer-map", "-2"), "layer -1")
    assert_refused(cli("diff", "native", "oracle", "--layer-map", "1=2"), "both read as layers.2.keys")


@pytest.mark.parametrize("flag", [("--rope-layout", "paired"), ("--axes", "position,head,dim")])
def test_a_declaration_does_not_switch_off_the_hash_check(cli, flag):
    write_named("cache.safetensors", cache())
    write_dump(load(Path("cache.safetensors")), Path("native"))
    (file,) = Path("native").glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-500] ^= 1
    file.write_bytes(data)
    assert_refused(cli("diff", "native", "cache.safetensors", *flag), "manifest records")
