"""Write a seeded 2-layer Llama with a tokenizer to the folder `model`, so that the examples need no download."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, MLP_WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 128, 192, 2, 4, 2, 32
# Byte-level BPE writes a space as U+0120. llama.cpp needs at least one merge.
VOCABULARY = ["<|endoftext|>", *map(chr, range(33, 127)), "\u0120", "th"]
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(VOCABULARY),
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LAYER_SHAPES = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * HEAD_DIM, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_DIM, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_DIM, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (MLP_WIDTH, WIDTH),
    "mlp.up_proj": (MLP_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
}


def seeded_weights() -> dict[str, mx.array]:
    shapes = {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in LAYER_SHAPES.items()}
    shapes |= {"model.norm": (WIDTH,)} | dict.fromkeys(("model.embed_tokens", "lm_head"), (len(VOCABULARY), WIDTH))
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        normal = random.normal(size=shape)
        weights[name] = 1 + normal / 10 if len(shape) == 1 else normal / np.sqrt(shape[1])
    weights["model.embed_tokens"] *= np.sqrt(WIDTH)
    weights["lm_head"] *= 8  # a trained model is sure of most tokens
    weights["lm_head"][0] = 0  # the text never ends
    return {f"{name}.weight": mx.array(weight).astype(mx.bfloat16) for name, weight in weights.items()}


def main() -> None:
    folder = Path("model")
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), seeded_weights(), {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    tokenizer = Tokenizer(models.BPE({text: number for number, text in enumerate(VOCABULARY)}, [("t", "h")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(VOCABULARY[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": VOCABULARY[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    main()
