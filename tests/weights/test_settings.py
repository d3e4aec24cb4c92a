import json

import pytest
from conversions import CONFIG, TOKENS, write_folder, write_gguf, write_mlx


@pytest.mark.parametrize(
    ("place", "value", "key"),
    [
        ("llama.rope.freq_base", None, "rope_theta"),
        ("llama.rope.freq_base", 5.05e5, "rope_theta"),
        ("llama.rope.scaling.factor", 2.0, "rope_scaling"),
        ("llama.rope.dimension_count", 8, "head_dim"),
        ("llama.attention.layer_norm_rms_epsilon", 1e-6, "rms_norm_eps"),
        ("llama.attention.head_count_kv", None, "num_key_value_heads"),
        ("llama.block_count", 1, "num_hidden_layers"),
        ("tokenizer.ggml.eos_token_id", 0, "eos_token_id"),
        ("tokenizer.ggml.bos_token_id", None, "bos_token_id"),
        ("tokenizer.ggml.add_bos_token", False, "add_bos_token"),
        ("tokenizer.ggml.tokens", [*TOKENS[:5], *TOKENS[6:]], "vocab"),
        ("tokenizer.ggml.merges", ["t 4", "t 3"], "merges"),
        ("tokenizer.ggml.merges", None, "merges"),
        ("tokenizer.ggml.token_type", [1] * 96, "added_tokens"),
        ("tokenizer.chat_template", None, "chat_template"),
        ("tokenizer.chat_template", "{{ messages }}", "chat_template"),
    ],
)
def test_a_lost_or_changed_key_of_a_gguf_file_is_named(place, value, key, seeded, audited, tmp_path):
    result = audited(write_gguf(tmp_path / "m.gguf", seeded, settings={place: value}))
    assert [(cause.id, cause.params) for cause in result.causes] == [("config-key", {"key": key})]


def test_a_lost_key_is_harmless_where_llama_cpp_has_that_default(seeded, audited, tmp_path):
    model = write_folder(tmp_path / "model", seeded, CONFIG | {"rope_theta": 10000})
    assert audited(write_gguf(tmp_path / "m.gguf", seeded, settings={"llama.rope.freq_base": None}), model).passed


def changed(changes):
    return {key: value for key, value in (CONFIG | changes).items() if value is not None}


NESTED = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


@pytest.mark.parametrize("write", [write_folder, write_mlx])
@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_theta": None}, "rope_theta"),
        ({"rms_norm_eps": 1e-6}, "rms_norm_eps"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"eos_token_id": 0}, "eos_token_id"),
        ({"model_type": "qwen2"}, "model_type"),
    ],
)
def test_a_lost_or_changed_key_of_a_config_is_named(changes, key, write, seeded, audited, tmp_path):
    result = audited(write(tmp_path / "converted", seeded, changed(changes)))
    assert [(cause.id, cause.params) for cause in result.causes] == [("config-key", {"key": key})]


def test_a_config_saved_by_a_newer_transformers_passes(seeded, audited, tmp_path):
    config = changed(NESTED | {"dtype": "float32", "attention_bias": False, "eos_token_id": [2, 5]})
    result = audited(write_folder(tmp_path / "saved", seeded, config))
    assert (result.verdict, result.warnings) == ("identical", [])


def test_a_base_where_mlx_lm_does_not_look_is_lost(seeded, audited, tmp_path):
    model = write_folder(tmp_path / "model", seeded, CONFIG | {"model_type": "qwen2"})
    (cause,) = audited(write_mlx(tmp_path / "mlx", seeded, changed(NESTED | {"model_type": "qwen2"})), model).causes
    assert cause.params == {"key": "rope_theta"} and "the loader uses 1000000" in cause.summary


def test_a_stop_token_of_the_generation_config_must_be_kept(seeded, audited, tmp_path):
    model = write_folder(tmp_path / "model", seeded)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    assert audited(write_mlx(tmp_path / "mlx", seeded), model).causes[0].params == {"key": "eos_token_id"}
    assert audited(write_gguf(tmp_path / "m.gguf", seeded, settings={"tokenizer.ggml.eos_token_id": 7}), model).passed
