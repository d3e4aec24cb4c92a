"""A seeded Llama, and converters for it that share no code with the package."""

import json

import gguf
import mlx.core as mx
import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "vocab_size": 96,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENS = ["<unk>", "<s>", "</s>", *(f"t{at}" for at in range(3, 90))]
TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
Q, K, V, O = (f"model.layers.1.self_attn.{each}_proj.weight" for each in "qkvo")  # noqa: E741
GATE, UP, DOWN = (f"model.layers.1.mlp.{each}_proj.weight" for each in ("gate", "up", "down"))
NORM, MLP_NORM = "model.layers.1.input_layernorm.weight", "model.layers.1.post_attention_layernorm.weight"


def seeded_weights(config=CONFIG, seed=0):
    random, width, inner = np.random.default_rng(seed), config["hidden_size"], config["intermediate_size"]
    narrow = width * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {Q: (width, width), K: (narrow, width), V: (narrow, width), O: (width, width), NORM: (width,)}
    layer |= {GATE: (inner, width), UP: (inner, width), DOWN: (width, inner), MLP_NORM: (width,)}
    shapes = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (config["vocab_size"], width))
    shapes["model.norm.weight"] = (width,)
    for at in range(config["num_hidden_layers"]):
        shapes |= {name.replace(".1.", f".{at}."): shape for name, shape in layer.items()}
    draws = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {name: 1 + draw / 5 if draw.ndim == 1 else draw / 20 for name, draw in draws.items()}


def write_folder(folder, weights, config=CONFIG):
    folder.mkdir()
    save_file({name: np.ascontiguousarray(each) for name, each in weights.items()}, folder / "model.safetensors")
    added = [{"id": at, "content": TOKENS[at], "special": True} for at in range(3)]
    model = {"vocab": {token: at for at, token in enumerate(TOKENS)}, "merges": [["t", "3"], ["t", "4"]]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "add_bos_token": True}))
    return folder


def write_mlx(folder, weights, config=CONFIG, **options):
    options = {"group_size": 32, "bits": 4} | options
    write_folder(folder, {}, config | {"quantization": options})
    arrays = {}
    for name, weight in weights.items():
        array, module = mx.array(weight).astype(mx.bfloat16), name.removesuffix("weight")
        parts = mx.quantize(array, **options) if weight.ndim > 1 else [array]
        arrays |= dict(zip((name, module + "scales", module + "biases"), parts, strict=False))
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, metadata={"format": "mlx"})
    return folder


def permuted(weight, heads):
    return weight.reshape(heads, 2, -1, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)


def write_gguf(path, weights, kind="Q4_0", config=CONFIG, settings=(), architecture="llama", **splitting):
    """A setting of None is left out."""
    writer, kind = gguf.GGUFWriter(path, architecture, **splitting), gguf.GGMLQuantizationType[kind]
    padding = [f"[PAD{at}]" for at in range(len(TOKENS), config["vocab_size"])]
    table = {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": 512,
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": config["rope_theta"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": TOKENS + padding,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (config["vocab_size"] - 3),
        "tokenizer.ggml.merges": ["t 3", "t 4"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    } | dict(settings)
    for key, value in table.items():
        if value is not None:
            form = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, form)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weight in weights.items():
        if (module := name.split(".")[-2]) in heads:
            weight = permuted(weight, heads[module])
        stored = kind if weight.ndim > 1 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(np.ascontiguousarray(weight, np.float32), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]) or name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored_tensor(path, name):
    """Return a GGUF tensor's stored data. Writing to it changes the file."""
    return next(tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name)
