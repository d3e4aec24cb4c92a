"""Seeded damage to every kind of file. The only outcomes are a result or a clear error."""

import json
import os
import random
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from foreign_files import (
    attention_section,
    cache,
    recurrent_section,
    state_file,
    swift_list,
    with_pickle,
    write_named,
    write_swift,
)
from safetensors.numpy import save_file

from cacheoracle.align.load import load
from cacheoracle.align.options import OPTION_NAMES, parse_options
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor, Witness

ROUNDS = int(os.environ.get("CACHEORACLE_FUZZ_ROUNDS", 150))
HERE = Path(__file__).parent
NUMBERS = [0, 1, 2, 3, 8, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1]
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**63,
    10**30,
    1.5,
    "",
    "0",
    "x",
    "../x",
    "\ud800",
    [],
    [0],
    [-1],
    [[1]],
    {},
    {"0": 1},
]
SMALL = cache(2, (1, 2, 3, 4))


def damaged_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.choice([chance.randrange(len(data)), chance.randrange(min(len(data), 400))])
        match chance.randrange(6):
            case 0:
                data[at] ^= 1 << chance.randrange(8)
            case 1:
                data[at] = chance.choice(b"0123456789-,()[]'\0\xff")
            case 2 | 3:
                data[at & ~3 : (at & ~3) + 4] = chance.choice(NUMBERS).to_bytes(4, "little")
            case 4:
                data[at:at] = chance.randbytes(chance.randint(1, 8))
            case 5:
                del data[at + 1 : chance.choice([at + 5, len(data)])]
    return bytes(data)


def damaged_tree(node, chance):
    if not isinstance(node, dict | list) or not node or chance.random() < 0.08:
        return chance.choice(VALUES)
    node = node.copy()
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if chance.random() < 0.15:
        moved = node.pop(key)
        if isinstance(node, dict) and chance.random() < 0.6:
            node[chance.choice([f"{key}.0", key[:-2], re.sub(r"\d$", "7", key)])] = moved
    else:
        node[key] = damaged_tree(node[key], chance)
    return node


def damaged(path, data, chance):
    """Damage to the bytes mostly ends at the first check, so JSON is also damaged as a tree."""
    if chance.random() < 0.3 or path.suffix not in (".json", ".safetensors"):
        return damaged_bytes(data, chance)
    if path.suffix == ".json":
        return json.dumps(damaged_tree(json.loads(data), chance)).encode()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if "__metadata__" in header and chance.random() < 0.5:
        header["__metadata__"] = damaged_tree(header["__metadata__"], chance)
    else:
        header = damaged_tree(header, chance)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def write_manifest(path):
    before = np.array([0x80000000, 5], np.uint32)
    after = np.array([0, 5], np.uint32)
    witnessed = Tensor.of(
        "hidden", after.view(np.float32), stage="cold", witness=Witness.between("deep", before, after)
    )
    tensors = [Tensor.of(f"layers.{layer}.{role}", array, stage="cold") for (layer, role), array in SMALL.items()]
    write_dump(
        Dump("", [*tensors, witnessed], "model", {"cold": {"offset": 3}}, [1, 2, 3], {"head_dim": 4}), path.parent
    )


def write_hybrid(path):
    rows, state = [np.ones((3, 8), np.float16)], [np.ones(4, np.float32)]
    sections = [attention_section(rows, rows, [2, 0, 1], transposed=each, rotations=(0, 0)) for each in (False, True)]
    path.write_bytes(state_file("sequence", 4, [1, 2, 3], *sections, recurrent_section(state, state, 2, 3)))


def write_paged(path):
    arrays = {
        "kv0": np.ones((2, 3, 5, 2, 4), np.int8),
        "k0_scale": np.ones(2, np.float32),
        "input_ids": np.ones((1, 3), int),
    }
    save_file(
        arrays | {"v0_scale": np.ones(1), "block_table": np.array([[2, 0]]), "attention_mask": np.ones((1, 3), int)},
        path,
    )


def with_tensors(text):
    return lambda path: (write_named(path.parent / "cache.safetensors", SMALL), path.write_text(text))


def copy_of(sample):
    return lambda path: shutil.copy(HERE / sample, path)


STACK = np.array([SMALL[0, "keys"], SMALL[1, "keys"]])
WRITERS = {
    "k0.npy": lambda path: np.save(path, SMALL[0, "keys"]),
    "stored.npz": lambda path: np.savez(path, k=STACK, v0=STACK[0]),
    "compressed.npz": lambda path: np.savez_compressed(path, k=STACK, v0=STACK[0]),
    "cache.safetensors": lambda path: write_named(path, SMALL, metadata={"stage": "cold"}),
    "old.safetensors": copy_of("samples_mlx_lm/0.31.safetensors"),
    "new.safetensors": copy_of("samples_mlx_lm/0.32.safetensors"),
    "quantized.session": copy_of("samples_llamacpp/llama-q8_0.session"),
    "cache.pt": copy_of("samples_torch/cache-object.pt"),
    "swift.safetensors": lambda path: write_swift(
        path, [swift_list(("KVCache", [STACK[0]] * 2, [""]), ("MambaCache", [STACK], [2, 1]))]
    ),
    "paged.safetensors": write_paged,
    "hybrid.bin": write_hybrid,
    "manifest.json": write_manifest,
    "tokens.json": with_tensors("[1, 2, 3]"),
    "config.json": with_tensors('{"head_dim": 4, "text_config": {"rope_theta": 1e4}, "layer_types": ["sliding"]}'),
    "state.json": with_tensors('{"cold": {"layers": [{"offset": 3, "rotated": false}], "left_padding": [0, 1]}}'),
}


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files(tmp_path, name):
    path, chance, refused = tmp_path / "native" / name, random.Random(name), 0
    path.parent.mkdir()
    WRITERS[name](path)
    intact = path.read_bytes()
    shutil.copytree(path.parent, tmp_path / "intact")
    write_named(tmp_path / "plain.safetensors", SMALL)
    oracles = [load(tmp_path / "intact"), load(tmp_path / "plain.safetensors")]
    for _ in range(ROUNDS):
        path.write_bytes(damaged(path, intact, chance))
        try:
            native = load(path.parent)
            for oracle in oracles:
                judge(native, oracle, Criteria(explain=False))
        except CacheOracleError as error:
            assert str(tmp_path) in str(error)
            refused += 1
    assert refused


def test_option_values(tmp_path):
    chance, accepted = random.Random(0), 0
    pieces = [*"0123,:=-+?*x{}[ ", "{layer}", "{role}", "paired", "hadamard", "keys=", "position,", "head,", "dim"]
    write_named(tmp_path / "cache.safetensors", SMALL)
    SMALL[0, "keys"].tofile(tmp_path / "k0.f32")
    oracle = load(tmp_path / "cache.safetensors")
    for _ in range(10 * ROUNDS):
        value = chance.choice([chance.choice(VALUES), "".join(chance.choices(pieces, k=chance.randint(1, 4)))])
        try:
            options = parse_options({chance.choice(OPTION_NAMES): value})
            judge(load(tmp_path / "k0.f32", options), oracle, Criteria(explain=False), options)
            accepted += 1
        except CacheOracleError:
            pass
    assert accepted


@pytest.mark.parametrize("sample", ["kinds.pt", "outputs.pt", "cache-static.pt", "cache-tuple.pt"])
def test_a_damaged_pickle_gives_tensors_or_a_clear_error(tmp_path, sample):
    with zipfile.ZipFile(HERE / "samples_torch" / sample) as archive:
        intact = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    chance, refused = random.Random(sample), 0
    for _ in range(ROUNDS):
        data = bytearray(damaged_bytes(intact, chance) if chance.random() < 0.5 else intact)
        data[chance.randrange(len(data))] = chance.choice(intact)
        try:
            for tensor in load(with_pickle(HERE / "samples_torch" / sample, bytes(data), tmp_path / "made.pt")).tensors:
                assert tensor.bits().shape == tensor.shape
        except CacheOracleError as error:
            assert "made.pt" in str(error)
            refused += 1
    assert 0 < refused < ROUNDS
