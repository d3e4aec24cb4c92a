"""Time `cacheoracle weights` against decoding both checkpoints with their own libraries, and print a Markdown table."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import gguf
import ml_dtypes
import mlx.core as mx
import numpy as np
from safetensors.numpy import save_file
from stopwatch import Command, side_by_side

WIDTH, MLP_WIDTH, VOCABULARY = 1024, 4096, 16384
FORMATS = ("Q4_0", "Q8_0", "F16", "MLX")
MOST_TIME = 2.0  # times the decoding
MOST_GROWTH = 1.1  # of the peak memory, for a model that is four times as deep
CONFIG = {
    "model_type": "qwen2",  # llama.cpp takes its weights as they are, so the converters here can be short
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "vocab_size": VOCABULARY,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-6,
}

_DECODE = """
import sys, ml_dtypes, numpy as np
from safetensors import safe_open
with safe_open(sys.argv[2] + "/model.safetensors", "numpy") as file:
    for name in file.keys():
        file.get_tensor(name).astype(np.float32)
if sys.argv[1].endswith(".gguf"):
    import gguf
    for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
        gguf.dequantize(tensor.data, tensor.tensor_type)
else:
    import mlx.core as mx
    arrays = mx.load(sys.argv[1] + "/model.safetensors")
    for module in [name.removesuffix("scales") for name in arrays if name.endswith("scales")]:
        parts = [arrays.pop(module + part) for part in ("weight", "scales", "biases")]
        mx.eval(mx.dequantize(*parts).astype(mx.float32))
"""


def write_pair(folder: Path, layers: int, kind: str) -> Path:
    """Write a seeded bfloat16 model and return its conversion. Tensors of one shape are equal, which saves time."""
    layer = {f"self_attn.{each}_proj": (WIDTH, WIDTH) for each in "qkvo"}
    layer |= {
        "mlp.gate_proj": (MLP_WIDTH, WIDTH),
        "mlp.up_proj": (MLP_WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, MLP_WIDTH),
    }
    shapes = {f"model.layers.{at}.{name}": shape for at in range(layers) for name, shape in layer.items()}
    shapes["model.embed_tokens"] = (VOCABULARY, WIDTH)
    random, config = np.random.default_rng(0), CONFIG | {"num_hidden_layers": layers}
    drawn = {
        shape: (random.standard_normal(shape, np.float32) / 50).astype(ml_dtypes.bfloat16)
        for shape in sorted(set(shapes.values()))
    }
    save_file({f"{name}.weight": drawn[shape] for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    wide = {shape: weight.astype(np.float32) for shape, weight in drawn.items()}
    return (
        write_mlx(folder / "mlx", config, shapes, wide)
        if kind == "MLX"
        else write_gguf(folder / "model.gguf", config, shapes, wide, kind)
    )


def write_mlx(folder: Path, config: dict, shapes: dict, drawn: dict) -> Path:
    quantized = {shape: mx.quantize(mx.array(weight).astype(mx.bfloat16)) for shape, weight in drawn.items()}
    parts = ("weight", "scales", "biases")
    arrays = {f"{name}.{part}": quantized[shape][at] for name, shape in shapes.items() for at, part in enumerate(parts)}
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 4, "group_size": 64}}))
    return folder


def write_gguf(path: Path, config: dict, shapes: dict, drawn: dict, name: str) -> Path:
    kind, writer = gguf.GGMLQuantizationType[name], gguf.GGUFWriter(path, "qwen2")
    quantized = {shape: gguf.quantize(weight, kind) for shape, weight in drawn.items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config["num_hidden_layers"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    for module, shape in shapes.items():
        writer.add_tensor(f"{names.get_name(module)}.weight", quantized[shape], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help="ggml types that gguf writes, or MLX for 4 bits")
    parser.add_argument("--layers", type=int, default=32, help="of the larger model; each has 17 million weights")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| format | layers | `weights` | decoding both | ratio | peak memory |\n" + "| --- " * 6 + "|")
    missed = False
    for kind in arguments.formats:
        peaks = []
        for layers in (max(arguments.layers // 4, 1), arguments.layers):
            with tempfile.TemporaryDirectory() as folder:
                converted = write_pair(Path(folder), layers, kind)
                audit = [
                    "-m",
                    "cacheoracle",
                    "weights",
                    converted,
                    "--model",
                    folder,
                    "--tolerance",
                    "noise",
                    "--no-pin",
                ]
                commands = (
                    Command([sys.executable, *audit]),
                    Command([sys.executable, "-c", _DECODE, converted, folder]),
                )
                ours, theirs = side_by_side(*commands, rounds=arguments.rounds)
            ratio = ours.seconds / theirs.seconds
            times = f"{ours.seconds:.1f} s | {theirs.seconds:.1f} s | {ratio:.2f}"
            print(f"| {kind} | {layers} | {times} | {ours.mebibytes:.0f} MiB |", flush=True)
            peaks.append(ours.mebibytes)
            missed |= ratio > MOST_TIME
        missed |= peaks[1] > MOST_GROWTH * peaks[0]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
