from dataclasses import replace

import click
import numpy as np
import pytest
from report_cases import cache, copied, dump_of, judged, one_zero_sign

from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.judge.verdict import judge
from cacheoracle.report.terminal import SCREEN_LINES, render
from cacheoracle.tensors.dump import Dump, Tensor, Witness
from cacheoracle.text import WIDTH, clipped, percent


def lines_of(result):
    return click.unstyle(render(result)).splitlines()


def test_the_map_shows_the_layer_and_position_at_which_the_error_begins():
    oracle = cache()
    native = copied(oracle)
    for name in ("layers.2.keys", "layers.3.keys", "layers.3.values"):
        native[name][:, :, 12:] += 5
    rows = [line.split() for line in lines_of(judged(native, oracle))]
    broken = "·" * 12 + "█" * 8
    assert ["1", "·" * 20, "·" * 20] in rows
    assert ["2", broken, "·" * 20] in rows
    assert ["3", broken, broken] in rows
    assert ["position", "0", "19", "0", "19"] in rows


def test_nans_are_not_drawn_or_told_as_a_harmless_difference():
    native, oracle = one_zero_sign("layers.0.keys")
    native["layers.0.values"][:, :, 15:] = np.nan
    assert ["0", "·" * 11 + "+" + "·" * 8, "·" * 15 + "!" * 5] in map(str.split, lines_of(judged(native, oracle)))
    native["layers.0.keys"] = oracle["layers.0.keys"]
    assert "  80 of 320 differ here; 80 not finite" in lines_of(judged(native, oracle))


def test_a_stray_element_behind_a_zero_sign_is_listed_too():
    native, oracle = one_zero_sign("layers.0.keys")
    native["layers.3.keys"][0, 1, 7, 5] = 64
    rows = [line.split()[:6] for line in lines_of(judged(native, oracle, explain=True))]
    assert ["0", "1", "7", "5", "0x42800000", "+64.0"] in rows


def test_one_element_needs_no_map():
    lines = lines_of(judged(*one_zero_sign()))
    assert lines[-1].split() == ["0", "1", "11", "2", "0x80000000", "-0.0", "0x00000000", "+0.0"]


def test_a_deep_long_cache_with_many_causes_fits_one_screen():
    oracle = cache(layers=80, heads=1, positions=300, dims=4)
    result = judged({name: array * 2 for name, array in oracle.items()}, oracle)
    causes = [Cause(f"cause-{n}", "pattern", {}, None, "layers.0.keys", "word " * 18, "word " * 18) for n in range(5)]
    for count in (1, 5):
        lines = lines_of(replace(result, explanation=Explanation(causes[:count], notes=["Downstream."])))
        assert len(lines) <= SCREEN_LINES
        assert max(map(len, lines)) <= WIDTH
        assert any("█" * 40 in line for line in lines)


def test_a_witnessed_snapshot_is_told_as_such():
    native, oracle = one_zero_sign()
    dump = dump_of(oracle)
    witness = Witness.between("deep", *(side["layers.2.keys"].view(np.uint32) for side in (native, oracle)))
    dump.tensors[4] = replace(dump.tensors[4], witness=witness)
    text = " ".join(lines_of(judge(dump_of(native), dump)))
    assert text.startswith("MEASUREMENT  1 element differs")
    assert "deep snapshot (value + zeros) cleared this sign" in text
    assert "Cause" not in text


def probes(**changes):
    oracle = {name: np.arange(1, 65, dtype=np.float32) for name in ("norm", "attention", "mlp", "output")}
    native = {name: array * np.float32(changes.get(name, 1)) for name, array in oracle.items()}
    return judged(native, oracle, in_execution_order=True)


def test_probes_give_the_first_that_differs_and_the_last_that_is_clean():
    text = " ".join(lines_of(probes(mlp=2, output=2)))
    assert "The first probe that differs is mlp; the last clean one is attention." in text


def test_probes_under_noise_also_give_the_first_above_it():
    result = probes(norm=1 + 2e-7, attention=1 + 2e-7, mlp=2)
    explanation = Explanation([Cause("routing-event", "pattern", tensor="mlp")])
    text = " ".join(lines_of(replace(result, explanation=explanation)))
    assert "The first probe that differs is norm; no probe comes before it." in text
    assert "The first above the noise is mlp; the last within it is attention." in text


def test_a_cause_in_a_later_stage_than_the_first_difference_says_so():
    native, oracle = one_zero_sign()
    later = {name: array * 3 for name, array in oracle.items()}
    sides = [
        Dump("", [Tensor.of(*each, stage=stage) for stage, arrays in stages.items() for each in arrays.items()])
        for stages in ({"cold-prefill": native, "warm": later}, {"cold-prefill": oracle, "warm": oracle})
    ]
    lines = lines_of(judge(*sides))
    assert ["layer", "keys", "values", "in", "warm"] in map(str.split, lines)
    assert any(line.startswith("Cause:") and "in warm layers.0.keys" in line for line in lines)


def test_a_cache_is_not_called_probes():
    assert "probe" not in render(judged(*one_zero_sign()))


def test_escape_codes_in_names_are_spelled_out():
    oracle = {f"\x1b[2J{name}": np.ones(9, np.float32) for name in "ab"}
    assert "\x1b[2J" not in render(judged({name: -array for name, array in oracle.items()}, oracle, explain=True))


@pytest.mark.parametrize(
    ("fraction", "text"),
    [
        (0, "0"),
        (1e-7, "1.0e-7"),
        (2.54e-5, "2.5e-5"),
        (1e-4, "0.01%"),
        (0.0234, "2.3%"),
        (0.999, "100%"),
        (3e4, "3.0e4"),
    ],
)
def test_percent(fraction, text):
    assert percent(fraction) == text


def test_clipping_keeps_both_ends():
    assert [clipped("abcdefghij", most) for most in (10, 6, 5)] == ["abcdefghij", "abc…ij", "ab…ij"]
