"""Files that llama.cpp itself writes for tiny seeded models, against the same models on MLX in float32."""

import json
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny_models import VOCABULARY, tiny_model

from cacheoracle.align.load import load

pytestmark = pytest.mark.llamacpp

PROMPT = "TheQuickBrownFoxJumps"
TOKENS = [ord(char) for char in PROMPT]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
MODELS = {
    "llama": ("llama", {"head_dim": 128}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "gemma3_text": (
        "gemma3",
        {"num_hidden_layers": 7, "sliding_window_pattern": 6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 32},
    ),
    "mamba": ("mamba", {}),
    "qwen3_next": ("qwen3next", EXPERTS | {"num_hidden_layers": 8, "shared_expert_intermediate_size": 32}),
    "deepseek_v3": ("deepseek2", {"first_k_dense_replace": 2}),
}
RENAMED = {"switch_mlp": "experts", "embed_q": "k_b_proj", "unembed_out": "v_b_proj", "dt_bias": "dt_proj.bias"}


def settings_of(architecture, config):
    get, head = config.get, config["head_dim"]
    settings = {
        "block_count": get("num_hidden_layers"),
        "context_length": 4096,
        "embedding_length": get("hidden_size"),
        "feed_forward_length": get("intermediate_size"),
        "attention.head_count": get("num_attention_heads"),
        "attention.head_count_kv": get("num_key_value_heads"),
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": get("rms_norm_eps"),
        "rope.freq_base": get("rope_theta"),
        "rope.dimension_count": int(head * get("partial_rotary_factor", 1)),
    }
    ssm = ("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank", "ssm.group_count")
    experts = {"expert_used_count": 2, "expert_feed_forward_length": 32}
    return settings | {
        "gemma3": {"attention.sliding_window": get("sliding_window")},
        "mamba": dict(zip(ssm, (4, 128, 8, 4), strict=False))
        | {"attention.head_count": 0, "attention.head_count_kv": 0, "attention.layer_norm_rms_epsilon": 1e-5},
        "qwen3next": dict(zip(ssm, (4, 64, 32, 2, 2), strict=True))
        | experts
        | {"expert_count": 2, "expert_shared_feed_forward_length": 32},
        "deepseek2": experts
        | {"expert_count": 4, "expert_shared_count": 1, "leading_dense_block_count": 2, "rope.dimension_count": 16}
        | {"attention.head_count_kv": 1, "attention.q_lora_rank": 32, "attention.kv_lora_rank": 32}
        | {"attention.key_length": 48, "attention.value_length": 32}
        | {"attention.key_length_mla": 32, "attention.value_length_mla": 16},
    }.get(architecture, {})


def converted(name, array, architecture, config):
    """What llama.cpp's converter does to a weight."""
    if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        return array.reshape(-1, 2, config["head_dim"] // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return array + 1
    if name.endswith("A_log"):
        return -np.exp(array)
    return array.squeeze() if "conv1d" in name or "shared_expert_gate" in name else array


def write_gguf(folder, architecture):
    import gguf

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    for key, value in settings_of(architecture, config).items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{code:02X}>" for code in range(3, VOCABULARY))])
    writer.add_token_types([2, 3, 3, *[6] * (VOCABULARY - 3)])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    for name, array in load_file(folder / "model.safetensors").items():
        theirs = ".".join(RENAMED.get(word, word) for word in name.split("."))
        theirs = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(theirs, np.ascontiguousarray(converted(name, array, architecture, config)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def save_session(model, target, *flags):
    """The program saves all but the last token, so it gets one more."""
    command = ["llama-completion", "-m", model, "-p", PROMPT + "x", "-n", "1", "-c", "256", "-t", "1", "-no-cnv"]
    ran = subprocess.run([*command, "--prompt-cache", target, *flags], capture_output=True, stdin=subprocess.DEVNULL)
    assert target.exists(), ran.stderr.decode(errors="replace")[-2000:]


def save_slot(model, target, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, body):
        return opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), timeout=60).close()

    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", "512", "-t", "1"]
    command += ["-np", "2", "--slot-save-path", target.parent, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama-server stopped"
                try:
                    post("completion", {"prompt": TOKENS, "n_predict": 1, "id_slot": 1})
                    break
                except OSError:
                    time.sleep(0.1)
            post("slots/1?action=save", {"filename": target.name})
        finally:
            server.kill()


def judged(cli, tmp_path, family, save, *flags):
    architecture, config = MODELS[family]
    folder = tiny_model(tmp_path / "model", family, dtype="float32", **config)
    save(write_gguf(folder, architecture), tmp_path / "state.bin", *flags)
    dumped = cli("prefill", "--model", folder, "--tokens", ",".join(map(str, TOKENS)), "--dump", "--json")
    assert dumped.status == 0, dumped.err
    ran = cli("diff", "state.bin", "oracle", "--json")
    assert ran.status == 1, ran.err
    report = ran.json
    assert {entry["tensor"] for entry in report["missing"]} <= {"logits", "hidden"}
    assert report["tokens"] is None
    assert not report["state"]["differences"]
    assert all(entry["shape"]["a"] == entry["shape"]["b"] for entry in report["tensors"])
    return report, max(entry.get("relative_error") or 0 for entry in report["tensors"])


@pytest.mark.parametrize("save", [save_session, save_slot])
@pytest.mark.parametrize("family", MODELS)
def test_every_layer_lines_up(cli, tmp_path, family, save):
    flash = "off" if save is save_session else "on"  # without it, values are stored transposed
    report, worst = judged(cli, tmp_path, family, save, "-fa", flash)
    assert report["compared"] == 2 * MODELS[family][1].get("num_hidden_layers", 2)
    assert worst < 0.02


@pytest.mark.parametrize(
    ("storage", "bound", "rotated"),
    [("bf16", 0.02, False), ("q8_0", 0.03, True), ("q8_0", 0.03, False), ("q4_0", 0.3, True), ("q5_1", 0.15, True)],
)
def test_cache_types(cli, tmp_path, monkeypatch, storage, bound, rotated):
    if not rotated:
        monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    report, worst = judged(cli, tmp_path, "llama", save_session, "-fa", "on", "-ctk", storage, "-ctv", storage)
    notes = " ".join(report["notes"])
    assert worst < bound
    assert ("blocks of 128" in notes, "blocks of 64" in notes) == (rotated, rotated)


def test_a_sliding_cache_that_has_wrapped(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "PROMPT", PROMPT * 15)
    monkeypatch.setitem(globals(), "TOKENS", TOKENS * 15)
    report, worst = judged(cli, tmp_path, "gemma3_text", save_session, "-c", "1024", "-ub", "16", "-b", "512")
    assert (report["compared"], worst < 0.02) == (14, True)
    assert "In sliding-window layers, the last" in " ".join(report["notes"])


def test_saved_logits(cli, tmp_path):
    folder = tiny_model(tmp_path / "model", "llama", dtype="float32", head_dim=128)
    command = ["llama-debug", "-m", write_gguf(folder, "llama"), "-p", PROMPT, "-c", "256", "-t", "1", "--save-logits"]
    subprocess.run([*command, "--logits-output-dir", "data"], capture_output=True, check=True)
    cli("prefill", "--model", folder, "--tokens", ",".join(map(str, TOKENS)), "--dump")
    assert load(tmp_path / "data").tokens == TOKENS
    for native in ("data", "data/llamacpp-model.bin"):
        (entry,) = cli("diff", native, "oracle", "--json").json["tensors"]
        assert (entry["tensor"], entry["relative_error"] < 0.01) == ("logits", True)
