"""A dtype is suggested only for errors that look like its rounding, and a jump among probes is never left out."""

import numpy as np
import pytest
from causes_cases import BF16, cache, diff, noisy

from cacheoracle.report.terminal import render

EXACT = cache(dtype=np.float32)


def suggests_bfloat16(native, oracle=EXACT):
    result = diff(native, oracle)
    assert not result.passed
    return "bfloat16" in render(result)


def test_an_even_error_in_every_tensor_suggests_a_dtype():
    assert suggests_bfloat16(noisy(EXACT, 0.003))


def test_an_exact_tensor_speaks_against_rounding():
    assert not suggests_bfloat16(noisy(EXACT, 0.004) | {name: EXACT[name] for name in EXACT if ".0." in name})


@pytest.mark.parametrize("rows", [np.s_[:1], np.s_[7:8], np.s_[1::3]])
def test_an_exact_row_speaks_against_rounding(rows):
    native = noisy(EXACT, 0.003)
    for name in native:
        native[name][:, :, rows] = EXACT[name][:, :, rows]
    assert not suggests_bfloat16(native)


def test_one_row_cannot_show_the_shape_of_rounding():
    oracle = {"logits": np.random.default_rng(0).standard_normal((1, 1, 256), np.float32)}
    assert not suggests_bfloat16(noisy(oracle, 0.005), oracle)


@pytest.mark.parametrize(("held", "declared"), [(BF16, "float32"), (np.float32, "bfloat16"), (BF16, "float16")])
def test_values_that_contradict_the_declared_dtype_are_noted(cli, held, declared):
    np.savez("native.npz", **{name: x.astype(held).astype(np.float32) for name, x in noisy(EXACT, 1e-6).items()})
    np.savez("oracle.npz", **EXACT)

    def notes(dtype):
        ran = cli("diff", "native.npz", "oracle.npz", "--atol", "0.1", "--json", "--dtype", dtype)
        return " ".join(ran.json["notes"])

    assert f"--dtype says {declared}" in notes(declared)
    assert "--dtype" not in notes(np.dtype(held).name)


def probes(errors):
    rng, names = np.random.default_rng(0), ["self_attn.q_proj", "self_attn", "mlp.up_proj", "mlp.down_proj", "output"]
    oracle = {f"layers.0.{name}": rng.standard_normal((1, 24, 64), np.float32) for name in names}
    sizes = dict(zip(oracle, errors, strict=True))
    native = {name: x + sizes[name] * rng.standard_normal(x.shape, np.float32) for name, x in oracle.items()}
    return diff(native, oracle, axes=("batch", "position", "dim"), in_execution_order=True)


def test_a_jump_leads_where_the_error_before_it_is_small():
    result = probes([0.004, 0.008, 0.014, 0.53, 0.4])
    cause = result.causes[0]
    assert (cause.tensor, cause.details["last_clean"]) == ("layers.0.mlp.down_proj", "layers.0.mlp.up_proj")
    assert "q_proj" in cause.summary
    assert "may be noise" not in " ".join(result.explanation.notes)


def test_a_jump_is_named_after_an_earlier_defect():
    cause = probes([0.05, 0.05, 0.06, 1.5, 1.0]).causes[0]
    assert cause.tensor == "layers.0.self_attn.q_proj"
    assert "in layers.0.mlp.down_proj" in cause.summary


def test_steady_growth_is_no_jump():
    assert "jumps" not in probes([0.004, 0.012, 0.04, 0.12, 0.4]).causes[0].summary
