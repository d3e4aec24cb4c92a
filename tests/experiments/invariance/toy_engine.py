"""A two-layer attention engine in plain Python that `pack --engine` drives. Usage: toy_engine.py BATCHES [FAULT]."""

import json
import math
import struct
import sys
from pathlib import Path

WIDTH = 4


def embed(token):
    return [math.sin(token * (dim + 1.5)) for dim in range(WIDTH)]


def run_batch(batch, fault, history):
    """Layer 0 holds the embeddings, and layer 1 their running mean."""
    rows = [request["tokens"] + batch["decoded"] for request in batch["requests"]]
    for slot, row in enumerate(rows):
        padding = max(map(len, rows)) - len(row)
        stray = {
            "row-count": len(rows) - 1,
            "slot": slot,
            "neighbours": rows[slot - 1][0] - row[0],
            "padding-length": padding,
            "pad-token": padding * (1 + batch["pad_token"]),
            "residue": any(size > 1 for size in history),
            "drift": len(history),
            "slight": 1e-5 * slot,
            "nan": math.nan if slot else 0,
        }.get(fault, 0)
        first = [embed(token) for token in row]
        second = [
            [sum(each[dim] for each in first[: at + 1]) / (at + 1) for dim in range(WIDTH)] for at in range(len(row))
        ]
        second[2][1] += stray
        zeros, by_position = [[0.0] * WIDTH for _ in row], [embed(at) for at in range(len(row))]
        first, second = {
            "one-zero-row": (zeros[:1], zeros[:1]),
            "zeros": (zeros, zeros),
            "one-layer-of-zeros": (first, zeros),
            "no-tokens": (by_position, by_position),
            "last-row": (first[-1:], second[-1:]),
            "no-decode": (first[:-2], second[:-2]),
            "whole-buffer": ((first + zeros * 9)[:32], (second + zeros * 9)[:32]),
            "window": (first[-8:], second),
        }.get(fault, (first, second))
        yield {"layers.0.keys": first, "layers.1.keys": second}


def save(tensors, path):
    header, payload = {}, b""
    for name, rows in tensors.items():
        data = struct.pack(f"<{len(rows) * WIDTH}f", *(value for row in rows for value in row))
        offsets = [len(payload), len(payload) + len(data)]
        header[name] = {"dtype": "F32", "shape": [1, 1, len(rows), WIDTH], "data_offsets": offsets}
        payload += data
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(text)) + text + payload)


def main(batches, fault=""):
    history = []
    for batch in json.loads(Path(batches).read_text())["batches"]:
        for request, tensors in zip(batch["requests"], run_batch(batch, fault, history), strict=True):
            save(tensors, Path(request["out"], "cache.safetensors"))
        history.append(len(batch["requests"]))
    if fault != "no-digests":
        after = {"lora": "changed" if fault == "weights" else "b2", "embed": "a1"}
        digests = {"before": {"embed": "a1", "lora": "b2"}, "after": after}
        Path(request["out"]).parent.with_name("weights.json").write_text(json.dumps(digests))


if __name__ == "__main__":
    main(*sys.argv[1:])
