import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from conversions import CONFIG, UP, write_folder, write_mlx
from mlx_lm import utils

from cacheoracle import CacheOracleError
from cacheoracle.weights.reading import read_checkpoint
from cacheoracle.weights.restore import restored_weights

SAMPLES = Path(__file__).with_name("samples")
MODES = [{"bits": bits, "group_size": 64 if bits % 2 else 32} for bits in (2, 3, 4, 5, 6, 8)]
MODES += [{"mode": "mxfp4"}, {"mode": "mxfp8", "bits": 8}, {"mode": "nvfp4", "group_size": 16}]


@pytest.mark.parametrize("options", MODES, ids=str)
def test_every_mode_decodes_as_in_mlx_and_passes(options, seeded, audited, tmp_path):
    folder = write_mlx(tmp_path / "mlx", seeded, **options)
    stored = mx.load(str(folder / "model.safetensors"))
    parts = [stored[name] for part in ("weight", "scales", "biases") if (name := UP.replace("weight", part)) in stored]
    parts = [part.astype(mx.float32) if part.dtype == mx.bfloat16 else part for part in parts]
    expected = mx.dequantize(*parts, **{"group_size": 32, "bits": 4} | options).astype(mx.float32)
    np.testing.assert_allclose(read_checkpoint(folder).weights[UP].read(), np.array(expected), atol=1e-7)
    assert audited(folder).passed


def test_a_module_may_have_bits_of_its_own(seeded, audited, tmp_path):
    folder, fine = write_mlx(tmp_path / "mixed", seeded), write_mlx(tmp_path / "fine", {UP: seeded[UP]}, bits=8)
    arrays = mx.load(str(folder / "model.safetensors")) | mx.load(str(fine / "model.safetensors"))
    mx.eval(arrays)
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    with pytest.raises(CacheOracleError, match=r"up_proj cannot be decoded.*not 4 bits in groups of 32"):
        audited(folder)
    stated = {"bits": 4, "group_size": 32, UP.removesuffix(".weight"): {"bits": 8, "group_size": 32}}
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization": stated}))
    result = audited(folder)
    assert result.passed and [each.format for each in result.tensors if each.pair.name == UP] == ["affine 8-bit"]


def converted_by_mlx_lm(name, tmp_path):
    """Return the sample with a config that mlx-lm reads, and the folder that mlx-lm saves from it."""
    config = json.loads((SAMPLES / name / "config.json").read_text())
    if name == "qwen35":
        config = {"model_type": "qwen3_5", "text_config": config}
    else:
        config |= {"num_experts": 4, "head_dim": 4, "rope_theta": 1e4}
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    (source / "model.safetensors").symlink_to(SAMPLES / name / "model.safetensors")
    (source / "config.json").write_text(json.dumps(config))
    model, config = utils.load_model(source)
    utils.save_model(target, model)
    utils.save_config(config, target / "config.json")
    return source, target


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen35"])
def test_what_sanitize_does_is_expected_and_can_be_undone(name, audited, tmp_path):
    source, target = converted_by_mlx_lm(name, tmp_path)
    result = audited(target, source)
    assert result.passed and result.converted.weights.keys() != result.original.weights.keys()
    restored = restored_weights(result)
    assert restored.keys() == result.original.weights.keys()
    for key, weight in restored.items():  # mlx-lm adds 1 to the norms in bfloat16
        np.testing.assert_allclose(weight.read(), result.original.weights[key].read(), atol=2**-8 * ("norm" in key))


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("qwen35", "input_layernorm.weight", lambda old: old + 1, "norm-gain"),
        ("qwen35", "input_layernorm.weight", lambda old: old - 1, "norm-gain"),
        ("qwen35", "conv1d.weight", lambda old: old.swapaxes(1, 2), "norm-gain"),  # mlx-lm then adds 1 again
        ("qwen3_moe", "switch_mlp.up_proj.weight", lambda old: old[::-1], "weight-swap"),
    ],
)
def test_a_fault_beside_sanitize_is_named(name, ending, change, cause, audited, tmp_path):
    source, target = converted_by_mlx_lm(name, tmp_path)
    arrays = mx.load(str(target / "model.safetensors"))
    arrays = {key: change(each) if key.endswith(ending) else each for key, each in arrays.items()}
    mx.eval(arrays)
    mx.save_safetensors(str(target / "model.safetensors"), arrays, metadata={"format": "mlx"})
    assert [each.id for each in audited(target, source).causes] == [cause]


@pytest.mark.parametrize("change", [{"model_type": "unheard_of"}, {"model_file": "own.py"}])
def test_an_unknown_architecture_is_not_accused_and_its_code_is_not_run(change, seeded, audited, tmp_path):
    model = write_folder(tmp_path / "model", seeded, CONFIG | change)
    (model / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(CacheOracleError, match="unknown, so nothing was judged"):
        audited(write_mlx(tmp_path / "mlx", seeded, CONFIG | change), model)
