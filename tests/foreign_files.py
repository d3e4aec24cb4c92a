"""Caches as other programs save them, written without any of cacheoracle's code."""

import struct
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
