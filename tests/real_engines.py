"""Real engines, set up with a known mistake: llama.cpp, and the C++ example."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy hold bfloat16 weights)
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

TOOLS = Path(__file__).parents[1] / "tools"
PROMPT = "The lighthouse keeper climbed the stairs at dusk, and"
STORY = (
    f"{PROMPT} lit the lamp as he had done for thirty years. Far out at sea, a fishing boat turned towards the "
    "harbour. Its crew of five had caught nothing since Monday."
)
FLOAT32_CACHE = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
FUSED_NORM = 'return mx::fast::rms_norm(x, weight(name), config_.number("rms_norm_eps"));'
# MLX casts the normalised row to the model's dtype, and then applies the gain.
GAIN_BEFORE_CAST = (
    "return mx::astype(mx::fast::rms_norm(mx::astype(x, mx::float32), mx::astype(weight(name), mx::float32), "
    'config_.number("rms_norm_eps")), x.dtype());'
)


def story_tokens(model):
    return Tokenizer.from_file(str(Path(model) / "tokenizer.json")).encode(STORY).ids


def write_gguf(model, folder, *, swap=None, quantize=None, **settings):
    """Convert a model, with these config keys changed and two modules' weights swapped. Return the GGUF file."""
    model, source, gguf = Path(model), folder / "source", folder / "model.gguf"
    source.mkdir(parents=True)
    for path in model.glob("tokenizer*.json"):
        shutil.copy(path, source)
    (source / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | settings))
    weights = load_file(model / "model.safetensors")
    if swap:
        first, second = swap
        for name in [name for name in weights if first in name]:
            sibling = name.replace(first, second)
            weights[name], weights[sibling] = weights[sibling], weights[name]
    save_file(weights, source / "model.safetensors")
    subprocess.run([sys.executable, TOOLS / "llamacpp-gguf", source, gguf], check=True)
    shutil.rmtree(source)
    if quantize:
        subprocess.run(["llama-quantize", gguf, folder / "quantized.gguf", quantize, "1"], check=True)
        (folder / "quantized.gguf").replace(gguf)
    return gguf


def llamacpp_state(gguf, tokens, native, *options):
    plan = gguf.with_name("plan.json")
    plan.write_text(json.dumps({"tokens": tokens}))
    subprocess.run(
        [sys.executable, TOOLS / "llamacpp-dump", gguf, plan, native, "--threads", "1", *options], check=True
    )
    return native


def llamacpp_text(gguf):
    """Return the greedy continuation of PROMPT, as a user would copy it from the terminal."""
    command = ["llama-completion", "--model", gguf, "--prompt", PROMPT, "--predict", "48", "--temp", "0"]
    command += ["--ctx-size", "256", "--threads", "1", "--no-conversation", "--no-display-prompt"]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    return printed.decode(errors="replace").removesuffix("\n\n")


def build_cpp_engine(folder, norm=FUSED_NORM):
    """Build a copy of the example engine with this body for its norm, and return the program."""
    shutil.copytree(TOOLS / "llama_prefill", folder)
    source, program = (folder / "main.cpp").read_text(), folder / "llama-prefill"
    assert source.count(FUSED_NORM) == 1
    (folder / "main.cpp").write_text(source.replace(FUSED_NORM, norm))
    subprocess.run(["make", "-C", folder, f"PYTHON={sys.executable}", f"OUT={program}"], check=True)
    return program


def cpp_dump(program, model, tokens, native):
    plan = program.with_name("plan.json")
    plan.write_text(json.dumps({"tokens": tokens, "prefill_steps": [len(tokens)]}))
    native.mkdir(parents=True)
    subprocess.run([program, model, plan, native], check=True)
    return native
