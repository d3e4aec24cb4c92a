"""Caches as other programs save them, written without any of cacheoracle's code."""

import struct
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

SHAPE = (1, 3, 5, 8)
ROLES = ("keys", "values")


def cache(layers=3, shape=SHAPE, dtype=np.float32, seed=0):
    """Arrays by (layer, role)."""
    random = np.random.default_rng(seed)
    return {(layer, role): random.normal(size=shape).astype(dtype) for layer in range(layers) for role in ROLES}


def write_named(path, arrays, name="layers.{layer}.{role}", metadata=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    named = {name.format(layer=layer, role=role): array.copy() for (layer, role), array in arrays.items()}
    save_file(named, path, metadata)


def write_bare(arrays, name="native/{role}{layer}.f32", header=b""):
    for (layer, role), array in arrays.items():
        path = Path(name.format(layer=layer, role=role, r=role[0]))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(header + array.tobytes())


def changed(arrays, function):
    return {key: np.ascontiguousarray(function(array)) for key, array in arrays.items()}


def assert_identical(ran, compared):
    assert ran.status == 0, ran.out + ran.err
    assert (ran.json["verdict"], ran.json["compared"]) == ("identical", compared)


def assert_refused(ran, *mentions):
    assert ran.status == 2, ran.out
    for mention in mentions:
        assert mention in ran.err


def words(*numbers):
    return struct.pack(f"<{len(numbers)}i", *numbers)


def ggml_rows(rows):
    kind = {np.float32: 0, np.float16: 1}[rows.dtype.type]
    return struct.pack("<iQ", kind, rows.shape[1] * rows.itemsize) + rows.tobytes()


def attention_section(keys, values, positions, extras=0, transposed=False, rotations=None, streams=(1, 0)):
    """llama.cpp's attention cache. Keys and values are lists of [cell, width]; `streams` is (count, the one used)."""
    cells = b"".join(words(position, 1, *[position] * extras, streams[1]) for position in positions)
    body = words(len(positions)) + cells + words(transposed, len(keys), *(rotations or ()))
    body += b"".join(map(ggml_rows, keys))
    for rows in values:
        body += words(1, 2, rows.shape[1]) + rows.T.tobytes() if transposed else ggml_rows(rows)
    return words(streams[0]) + b"".join(body if stream == streams[1] else words(0) for stream in range(streams[0]))


def recurrent_section(windows, states, position, layers):
    return words(1, position, 0, 0, layers) + b"".join(ggml_rows(each.reshape(1, -1)) for each in windows + states)


def state_file(kind, version, tokens, *sections):
    name = words(5) + b"llama" if kind == "session" else b""
    magic = {"session": 0x6767736E, "sequence": 0x67677371}[kind]
    return words(magic, version, len(tokens), *tokens) + name + b"".join(sections)


def write_swift(path, layers, model_state=None):
    """As mlx-swift-lm's savePromptCache. Each layer is its class, its `state` and its `metaState`."""
    arrays, metadata, mark = {}, {}, "__mlx_lm_state_v1__:" if model_state is not None else ""
    for layer, (kind, state, facts) in enumerate(layers):
        arrays |= {f"{layer}.{at}": np.ascontiguousarray(array).copy() for at, array in enumerate(state)}
        metadata |= {f"0.{layer}.{at}": str(fact) for at, fact in enumerate(facts)} | {f"2.{layer}": mark + kind}
    if mark:
        arrays["__mlx_lm_state_tensor_0"] = model_state
        metadata |= {"1.__mlx_lm_state_version": "1", "1.__mlx_lm_state_count": "1", "1.__mlx_lm_state_0_key": "delta"}
    save_file(arrays, path, metadata)


def swift_list(*members):
    facts = [fact for kind, state, own in members for fact in (kind, len(state), len(own), *own)]
    return "CacheList", [array for _, state, _ in members for array in state], [len(members), *facts]


def with_pickle(sample, data, path=Path("made.pt")):
    """The storages of a torch.save file under another pickle."""
    with zipfile.ZipFile(sample) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, data if name.endswith("data.pkl") else old.read(name))
    return path
