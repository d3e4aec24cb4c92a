"""The samples are seeded models of transformers, and what llama.cpp's convert_hf_to_gguf.py wrote for them."""

import shutil
import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from conversions import CONFIG, DOWN, GATE, UP, seeded_weights, stored_tensor, write_folder, write_gguf
from safetensors import deserialize

from cacheoracle import CacheOracleError
from cacheoracle.weights.restore import restored_weights

SAMPLES = Path(__file__).with_name("samples")
WIDE = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3", "phi3", "qwen35"])
def test_the_converters_output_passes_and_can_be_undone(name, audited):
    result = audited(SAMPLES / f"{name}.gguf", SAMPLES / name)
    assert (result.passed, result.warnings, result.notes) == (True, [], [])
    restored = restored_weights(result)
    assert restored.keys() == result.original.weights.keys()
    for key, weight in restored.items():
        np.testing.assert_allclose(weight.read(), result.original.weights[key].read(), atol=1e-6, strict=True)


def original_values(name, tensor):
    (entry,) = [each for key, each in deserialize((SAMPLES / name / "model.safetensors").read_bytes()) if tensor in key]
    return np.frombuffer(entry["data"], ml_dtypes.bfloat16)


def unconverted(name, tensor):
    return lambda old: original_values(name, tensor).view(np.uint8).reshape(old.shape)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause", "words"),
    [
        ("gemma3", "blk.0.attn_q_norm.weight", lambda old: old - 1, "norm-gain", "lacks the addition of 1"),
        ("gemma3", "output_norm.weight", lambda old: old + 1, "norm-gain", "twice"),
        ("qwen35", "blk.0.ssm_norm.weight", lambda old: old + 1, "norm-gain", "shifted by +1"),
        ("qwen35", "blk.0.ssm_a", lambda old: np.log(-old), "parameter-change", "lacks -exp(A_log)"),
        ("qwen35", "blk.0.ssm_out.weight", unconverted("qwen35", "out_proj"), "weight-layout", "value heads"),
        ("llama", "blk.0.attn_k.weight", unconverted("llama", "k_proj.weight"), "weight-layout", "lacks the perm"),
        ("llama", "rope_freqs.weight", np.ones_like, "config-key", "rope_scaling"),
        ("phi3", "rope_factors_long.weight", np.ones_like, "config-key", "long_factor"),
        ("phi3", "blk.0.ffn_up.weight", lambda old: np.roll(old, 16, 0), "weight-swap", "halves"),
        ("qwen3_moe", "blk.0.ffn_up_exps.weight", lambda old: old[[0, 2, 1, 3]], "weight-swap", "expert 1 holds"),
    ],
)
def test_a_change_that_is_missing_or_made_twice_is_a_fault(name, tensor, change, cause, words, audited, tmp_path):
    path = shutil.copy(SAMPLES / f"{name}.gguf", tmp_path)
    data = stored_tensor(path, tensor)
    data[...] = change(np.array(data))
    (found,) = audited(path, SAMPLES / name).causes
    assert found.id == cause and found.proof != "pattern" and words in found.summary


def test_restored_weights_are_the_files_own_numbers(seeded, audited, tmp_path):
    restored = restored_weights(audited(write_gguf(tmp_path / "m.gguf", seeded)))
    for name, weight in seeded.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if weight.ndim > 1 else "F32"]
        assert np.array_equal(restored[name].read(), gguf.dequantize(gguf.quantize(weight, kind), kind))
        assert restored[name].format.name == ("Q4_0" if weight.ndim > 1 else "float32")


def test_a_tied_head_may_be_stored_again(seeded, audited, tmp_path):
    head = seeded.pop("lm_head.weight")
    tied = write_folder(tmp_path / "tied", seeded, CONFIG | {"tie_word_embeddings": True})
    assert audited(write_gguf(tmp_path / "once.gguf", seeded), tied).passed
    twice = audited(
        write_gguf(tmp_path / "twice.gguf", seeded | {"lm_head.weight": seeded["model.embed_tokens.weight"]}), tied
    )
    assert twice.passed and "lm_head.weight" in restored_weights(twice)
    assert not audited(write_gguf(tmp_path / "other.gguf", seeded | {"lm_head.weight": head}), tied)


def test_an_unknown_architecture_is_not_accused(seeded, audited, tmp_path):
    with pytest.raises(CacheOracleError, match=r"architecture stablelm.*unknown, so nothing was judged"):
        audited(write_gguf(tmp_path / "m.gguf", seeded, architecture="stablelm"))


def test_any_part_of_a_split_file_opens_the_whole(seeded, audited, tmp_path):
    write_gguf(tmp_path / "m.gguf", seeded, split_max_tensors=8)
    assert audited(tmp_path / "m-00002-of-00003.gguf").compared == 21
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(CacheOracleError, match=r"m-00003-of-00003\.gguf is missing"):
        audited(tmp_path / "m-00001-of-00003.gguf")


@pytest.mark.llamacpp
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "IQ4_NL", "IQ3_S", "Q5_1"])
def test_llama_quantize_passes_and_hides_no_swap(kind, audited, tmp_path):
    weights = seeded_weights(WIDE)
    weights[DOWN][:, 7] *= 30  # trained weights have outliers
    model = write_folder(tmp_path / "wide", weights, WIDE)
    for changes, causes in (({}, ["weight-precision"]), ({GATE: weights[UP], UP: weights[GATE]}, ["weight-swap"])):
        source = write_gguf(tmp_path / "f32.gguf", weights | changes, "F32", WIDE)
        subprocess.run(["llama-quantize", source, tmp_path / "q.gguf", kind, "1"], check=True, capture_output=True)
        assert [cause.id for cause in audited(tmp_path / "q.gguf", model).causes] == causes
