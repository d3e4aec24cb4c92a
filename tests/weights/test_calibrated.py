"""AWQ, GPTQ, FP8 and compressed-tensors: their layouts, and what they may do to the weights on purpose."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from conversions import CONFIG, DOWN, GATE, MLP_NORM, NORM, UP, K, O, Q, V, write_folder, write_gguf, write_mlx
from mlx_lm import utils

from cacheoracle import CacheOracleError
from cacheoracle.weights.reading import read_checkpoint

GROUP = 32


def packed(codes, bits):
    """Pack each row into int32 words, as one little-endian number."""
    numbers = [sum(int(code) << bits * at for at, code in enumerate(row)) for row in codes]
    return np.array([np.frombuffer(each.to_bytes(codes.shape[1] * bits // 8, "little"), "<i4") for each in numbers])


def rounded(weight, bits):
    """Return the codes, zero points and scales of asymmetric rounding, and the weights that they stand for."""
    groups = weight.reshape(len(weight), -1, GROUP)
    scales = (np.ptp(groups, axis=2, keepdims=True) / (2**bits - 1)).astype(np.float16).astype(np.float32)
    zeros = np.rint(-groups.min(2, keepdims=True) / scales).clip(1, 2**bits - 1)
    codes = (np.rint(groups / scales) + zeros).clip(0, 2**bits - 1)
    values = ((codes - zeros) * scales).reshape(weight.shape)
    return codes.reshape(weight.shape), zeros[..., 0], scales[..., 0].astype(np.float16), values


def awq(weight):
    codes, zeros, scales, values = rounded(weight, 4)
    qweight, qzeros = (
        packed(x.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(x.T.shape), 4) for x in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(weight, bits=4, less=1):
    order = np.random.default_rng(0).permutation(weight.shape[1])
    codes, zeros, scales, values = rounded(weight[:, order], bits)
    back = np.argsort(order)
    parts = {"qweight": packed(codes[:, back], bits).T, "qzeros": packed(zeros.T - less, bits), "scales": scales.T}
    return parts | {"g_idx": (back // GROUP).astype(np.int32), "bias": np.zeros(len(weight), np.float16)}, values[
        :, back
    ]


def compressed(weight):
    codes, zeros, scales, values = rounded(weight, 4)
    parts = {"weight_packed": packed(codes, 4), "weight_zero_point": packed(zeros.T, 4).T, "weight_scale": scales}
    return parts | {"weight_shape": np.array(weight.shape)}, values


def fp8_tiles(weight, side=48):
    rows, columns = (np.arange(size) // side for size in weight.shape)
    scales = np.zeros((rows[-1] + 1, columns[-1] + 1), np.float32)
    np.maximum.at(scales, (rows[:, None], columns), np.abs(weight) / 448)
    codes = (weight / scales[rows][:, columns]).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float32) * scales[rows][:, columns]


def fp8_tensor(weight):
    scale = np.abs(weight).max() / np.float32(448)
    codes = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale": np.array(scale), "input_scale": np.array(1, np.float32)}
    return parts, codes.astype(np.float32) * scale


def int8_rows(weight):
    scales = np.abs(weight).max(1, keepdims=True) / 127
    codes = np.rint(weight / scales).astype(np.int8)
    return {"weight": codes, "weight_scale": scales}, codes * scales


def nvfp4(weight):
    groups, divisor = weight.reshape(len(weight), -1, 16), 6 * 448 / np.abs(weight).max()
    scales = (np.abs(groups).max(2, keepdims=True) / 6 * divisor).astype(ml_dtypes.float8_e4m3fn)
    steps = scales.astype(np.float32) / divisor
    codes = (groups / steps).astype(ml_dtypes.float4_e2m1fn)
    nibbles = packed(codes.view(np.uint8).reshape(weight.shape), 4).view(np.uint8)
    parts = {"weight_packed": nibbles, "weight_scale": scales[..., 0], "weight_global_scale": np.array([divisor])}
    return parts, (codes.astype(np.float32) * steps).reshape(weight.shape)


GPTQ = {"quant_method": "gptq", "group_size": GROUP, "desc_act": True}
SCHEMES = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "gptq": (gptq, GPTQ),
    "gptq-3": (lambda weight: gptq(weight, 3), GPTQ),
    "gptq-v2": (lambda weight: gptq(weight, 8, 0), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "packed": (compressed, {"quant_method": "compressed-tensors"}),
    "int8": (int8_rows, {"quant_method": "compressed-tensors"}),
    "nvfp4": (nvfp4, {"quant_method": "compressed-tensors"}),
    "fp8-tiles": (fp8_tiles, {"quant_method": "fp8", "weight_block_size": [48, 48]}),
    "fp8-tensor": (fp8_tensor, {"quant_method": "modelopt", "quant_algo": "FP8"}),
}


def write_scheme(folder, weights, quantize, stated):
    tensors = {name: each for name, each in weights.items() if "_proj" not in name}
    for name in weights.keys() - tensors.keys():
        tensors |= {name.replace("weight", part): each for part, each in quantize(weights[name])[0].items()}
    return write_folder(folder, tensors, CONFIG | {"quantization_config": stated})


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_decoded_and_passes_and_hides_no_swap(scheme, seeded, audited, tmp_path):
    folder = write_scheme(tmp_path / "honest", seeded, *SCHEMES[scheme])
    expected = SCHEMES[scheme][0](seeded[DOWN])[1]
    np.testing.assert_allclose(read_checkpoint(folder).weights[DOWN].read(), expected, atol=1e-7)
    assert audited(folder).passed
    swapped = write_scheme(tmp_path / "swapped", seeded | {GATE: seeded[UP], UP: seeded[GATE]}, *SCHEMES[scheme])
    assert [cause.id for cause in audited(swapped).causes] == ["weight-swap"]


def test_awq_is_decoded_as_mlx_lm_does(seeded, tmp_path):
    folder = write_scheme(tmp_path / "awq", seeded, *SCHEMES["awq"])
    arrays, options = utils._transform_awq_weights(mx.load(str(folder / "model.safetensors")), SCHEMES["awq"][1])
    expected = mx.dequantize(
        *(arrays[UP.replace("weight", part)] for part in ("weight", "scales", "biases")), **options
    )
    np.testing.assert_allclose(read_checkpoint(folder).weights[UP].read(), np.array(expected), atol=3e-4)


def test_zero_points_of_the_other_gptq_version_are_a_fault(seeded, audited, tmp_path):
    folder = write_scheme(tmp_path / "gptq", seeded, lambda weight: gptq(weight, less=0), GPTQ)
    assert [(cause.id, cause.proof) for cause in audited(folder).causes] == [("quant-scales", "fit")]


def with_channel_scales(weights, forgotten=None):
    random, scaled = np.random.default_rng(0), dict(weights)
    for writer, readers in ((NORM, (Q, K, V)), (V, (O,)), (MLP_NORM, (GATE, UP)), (UP, (DOWN,))):
        scales = np.exp(random.normal(0, 0.5, len(weights[writer]))).astype(np.float32)
        scaled[writer] = (scaled[writer].T / scales).T
        inputs = np.repeat(scales.reshape(2, 16), 2, 0).ravel() if writer == V else scales
        scaled |= {name: scaled[name] * inputs for name in readers if name != forgotten}
    return scaled


@pytest.mark.parametrize(
    "write", [write_mlx, write_gguf, lambda folder, weights: write_scheme(folder, weights, *SCHEMES["awq"])]
)
def test_channel_scales_pass_only_where_they_cancel(write, seeded, audited, tmp_path):
    honest = audited(write(tmp_path / "honest", with_channel_scales(seeded)))
    assert honest.passed and "9 tensors were rescaled" in honest.notes[0]
    (cause,) = audited(write(tmp_path / "keys", with_channel_scales(seeded, K))).causes
    assert cause.id == "scale-factor" and "lacks the channel scales" in cause.summary
    assert not audited(write(tmp_path / "down", with_channel_scales(seeded, DOWN)))
    assert not audited(write(tmp_path / "norm", with_channel_scales(seeded) | {NORM: seeded[NORM]}))


def test_undeclared_calibration_is_neither_passed_nor_accused(seeded, audited, tmp_path):
    random = np.random.default_rng(1)
    moved = {name: each + (each.ndim > 1) * random.normal(0, 0.007, each.shape) for name, each in seeded.items()}
    folder = write_mlx(tmp_path / "tuned", moved)
    with pytest.raises(CacheOracleError, match="pass --calibrated"):
        audited(folder)
    assert audited(folder, calibrated=True).passed
    far = write_mlx(tmp_path / "far", seeded | {UP: seeded[UP] + random.normal(0, 0.025, seeded[UP].shape)})
    with pytest.raises(CacheOracleError, match="cannot be judged"):
        audited(far, calibrated=True)


def test_experts_that_a_quantizer_took_apart_are_paired(audited, tmp_path):
    random, prefix = np.random.default_rng(0), "model.layers.0.mlp.experts."
    gate_up, down = random.standard_normal((3, 64, 96), np.float32), random.standard_normal((3, 96, 32), np.float32)
    model = write_folder(tmp_path / "fused", {prefix + "gate_up_proj": gate_up, prefix + "down_proj": down})
    for first, second, cause in (("gate", "up", "weight-precision"), ("up", "gate", "weight-swap")):
        stacks = {first: gate_up[:, :32], second: gate_up[:, 32:], "down": down}
        apart = {f"{prefix}{at}.{part}_proj.weight": stack[at] for part, stack in stacks.items() for at in range(3)}
        result = audited(write_scheme(tmp_path / first, apart, *SCHEMES["fp8-tensor"]), model)
        assert [each.id for each in result.causes] == [cause]


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotated"),
    ],
)
def test_a_scheme_that_is_not_read_is_refused_by_name(stated, name, seeded, audited, tmp_path):
    with pytest.raises(CacheOracleError, match=f"{name}.* is not read"):
        audited(write_scheme(tmp_path / "odd", seeded, awq, stated))
