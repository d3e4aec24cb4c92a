"""A format of two bits is so far off that a lost block or a small factor adds little to its error."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from conversions import CONFIG, UP, seeded_weights, write_folder, write_gguf, write_mlx

from cacheoracle.weights.closeness import measure
from cacheoracle.weights.precision import IMPORTANCE_WEIGHTED, ggml_format

WIDE = CONFIG | {"hidden_size": 256, "intermediate_size": 256}


def q2_k(path, weights):
    source = write_gguf(path.with_name(f"{path.name}.f16"), weights, "F16", WIDE)
    subprocess.run(["llama-quantize", "--pure", source, path, "Q2_K", "1"], check=True, capture_output=True)
    return path


def affine_2(path, weights):
    return write_mlx(path, weights, WIDE, bits=2, group_size=64)


@pytest.mark.parametrize("write", [pytest.param(q2_k, marks=pytest.mark.llamacpp), affine_2])
def test_a_lost_block_is_named_and_a_small_factor_is_no_pass(cli, tmp_path, write):
    weights = seeded_weights(WIDE)
    write_folder(tmp_path / "original", weights, WIDE)
    lost = weights[UP].copy()
    lost[7] = 0

    def audit(name, changed):
        converted = write(tmp_path / name, weights | {UP: changed})
        return cli("weights", converted, "--model", tmp_path / "original", "--tolerance", "noise", "--json")

    assert audit("honest", weights[UP]).status == 0
    [cause] = audit("lost", lost).json["causes"]
    assert (cause["id"], "256 weights from [7, 0] on" in cause["summary"]) == ("parameter-change", True)
    for name, factor in ("larger", 1.1), ("smaller", 1 / 1.1):
        ran = audit(name, weights[UP] * factor)
        assert (ran.status, "too coarse" in ran.err) == (2, True)


def test_weights_that_already_lie_on_the_grid_keep_their_gain():
    weights = np.random.default_rng(0).integers(-1, 2, (64, 256)).astype(np.float32)
    found = measure(weights * np.float32(1.002), weights, ggml_format("IQ1_S", 256))
    assert (found.fits, found.odd_gain) == (True, None)


def test_an_importance_matrix_may_give_a_block_up_and_not_zero_it():
    weights, stored = np.random.default_rng(0).standard_normal((64, 256), np.float32), ggml_format("IQ1_S", 256)
    weighted, given_up, zeroed = replace(stored, leeway=IMPORTANCE_WEIGHTED), weights.copy(), weights.copy()
    given_up[3], zeroed[3] = -0.05 * weights[3], 0
    assert measure(given_up, weights, weighted).fits
    assert not measure(given_up, weights, stored).fits
    assert not measure(zeroed, weights, weighted).fits
