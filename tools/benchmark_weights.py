"""Time `cacheoracle weights` against decoding both checkpoints with their own libraries, and print a Markdown table."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from stopwatch import Command, side_by_side

WIDTH, MLP_WIDTH, VOCABULARY = 1024, 4096, 16384
MOST_TIME = 2.0  # times the decoding
MOST_GROWTH = 1.1  # of the peak memory, for a model that is four times as deep

_DECODE = """
import sys, gguf, ml_dtypes, numpy as np
from safetensors import safe_open
for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
    np.array(gguf.dequantize(tensor.data, tensor.tensor_type), copy=None)
with safe_open(sys.argv[2], "numpy") as file:
    for name in file.keys():
        file.get_tensor(name).astype(np.float32)
"""


def write_pair(folder: Path, layers: int, kind: gguf.GGMLQuantizationType) -> None:
    """Write a seeded bfloat16 Qwen2, whose weights llama.cpp takes as they are, and its GGUF file."""
    layer = {f"self_attn.{each}_proj": (WIDTH, WIDTH) for each in "qkvo"}
    layer |= {
        "mlp.gate_proj": (MLP_WIDTH, WIDTH),
        "mlp.up_proj": (MLP_WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, MLP_WIDTH),
    }
    shapes = {f"model.layers.{at}.{name}.weight": shape for at in range(layers) for name, shape in layer.items()}
    shapes["model.embed_tokens.weight"] = (VOCABULARY, WIDTH)
    random = np.random.default_rng(0)
    drawn = {
        shape: (random.standard_normal(shape, np.float32) / 50).astype(ml_dtypes.bfloat16)
        for shape in set(shapes.values())
    }
    quantized = {shape: gguf.quantize(weight.astype(np.float32), kind) for shape, weight in drawn.items()}
    save_file({name: drawn[shape] for name, shape in shapes.items()}, folder / "model.safetensors")
    config = {"model_type": "qwen2", "num_hidden_layers": layers, "hidden_size": WIDTH}
    (folder / "config.json").write_text(json.dumps(config))
    writer, names = (
        gguf.GGUFWriter(folder / "model.gguf", "qwen2"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, layers),
    )
    writer.add_block_count(layers)
    writer.add_embedding_length(WIDTH)
    for name, shape in shapes.items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), quantized[shape], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="of the larger model; each has 17 million weights")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| type | layers | `weights` | decoding both | ratio | peak memory |\n| --- | --- | --- | --- | --- | --- |")
    missed = False
    for kind in (gguf.GGMLQuantizationType[name] for name in ("Q4_0", "Q8_0", "F16")):
        peaks = []
        for layers in (max(arguments.layers // 4, 1), arguments.layers):
            with tempfile.TemporaryDirectory() as name:
                write_pair(folder := Path(name), layers, kind)
                audit = ["cacheoracle", "weights", folder / "model.gguf", "--model", folder, "--tolerance", "noise"]
                decode = ["-c", _DECODE, folder / "model.gguf", folder / "model.safetensors"]
                commands = Command([sys.executable, "-m", *audit, "--no-pin"]), Command([sys.executable, *decode])
                ours, theirs = side_by_side(*commands, rounds=arguments.rounds)
            ratio = ours.seconds / theirs.seconds
            times = f"{ours.seconds:.2f} s | {theirs.seconds:.2f} s | {ratio:.2f}"
            print(f"| {kind.name} | {layers} | {times} | {ours.mebibytes:.0f} MiB |", flush=True)
            peaks.append(ours.mebibytes)
            missed |= ratio > MOST_TIME
        missed |= peaks[1] > MOST_GROWTH * peaks[0]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
