import re
from dataclasses import replace

import numpy as np
import pytest
from html_page import Page
from report_cases import cache, copied, dump_of, judged, one_zero_sign, wrong_rope_base

from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.report.html import render_html
from cacheoracle.tensors.dump import Dump, Tensor


def test_one_bit_is_shown_in_the_maps_and_in_the_sign_field():
    page = Page(judged(*one_zero_sign(), explain=True))
    cells = [path["d"] for path in page.drawn("path", "bits")]
    assert cells == ["M11 2h1v1h-1z", "M2 1h1v1h-1z", "M2 11h1v1h-1z"]  # position by layer, dim by head and position
    assert re.findall('<td class="field">(<b>.*?)</td>', page.source) == ["<b>1</b>", "<b>0</b>"]
    assert "signed-zero in layers.2.keys exact" in page.text


def test_a_rope_fault_has_its_cause_and_every_picture():
    native, oracle, config = wrong_rope_base()
    page = Page(judged(native, oracle, explain=True, config=config))
    assert "rope-frequency base 10000" in page.text
    pictures = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
    assert pictures == ["keys", "values", "error by depth", "head by dim", "position by dim"]
    assert page.drawn("path", "noise")[0]["d"]


def test_the_depth_plot_puts_a_tenfold_error_one_decade_higher():
    oracle = cache(layers=3)
    native = copied(oracle)
    for layer in range(3):
        native[f"layers.{layer}.keys"] *= np.float32(1 + 2 * 10.0 ** (layer - 3))
    page = Page(judged(native, oracle))
    heights = [float(point["cy"]) for point in page.drawn("circle", "")]
    decades = [float(rule["d"].split()[1].partition("H")[0]) for rule in page.drawn("path", "rule")]
    assert np.diff(heights) == pytest.approx([decades[0] - decades[1]] * 2, abs=0.2)
    assert len(page.drawn("circle", "equal")) == 3


def test_names_stay_text_and_nothing_is_fetched():
    name = '"><script>alert(1)</script><img src=x>{{ 7 * 7 }}\x00'
    ones = np.ones((3, 4), np.float32)
    sides = [
        Dump(name, [Tensor.of(name + end, sign * ones, stage=name, axes=("position", name)) for end in "ab"])
        for sign in (1, -1)
    ]
    sides[0].provenance, sides[0].notes = {name: name}, [name]
    cause = Cause("unknown", "pattern", {name: name}, name, name + "a", name, name, flag=name)
    page = Page(replace(judge(*sides, Criteria(explain=False)), explanation=Explanation([cause], notes=[name])))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "a", "iframe"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert not re.search(r"url\(|@import|\x00", page.source)
    assert "<script>alert(1)</script><img src=x>{{ 7 * 7 }}\\x00" in page.text


def odd_results():
    oracle = cache(layers=2)
    yield "identical", judged(oracle, oracle)
    yield "4 positions", judged({name: array[:, :, :4] for name, array in oracle.items()}, oracle, explain=True)
    yield "0 positions", judged({name: array[:, :, :0] for name, array in oracle.items()}, oracle, explain=True)
    yield "not finite", judged({name: array * np.nan for name, array in oracle.items()}, oracle, explain=True)
    yield "100%", judged(oracle, {name: array * 0 for name, array in oracle.items()}, explain=True)
    hashes = dump_of(oracle)
    hashes.tensors = [replace(tensor.measured(), source=None) for tensor in hashes.tensors]
    yield "hash differs", judge(dump_of({name: -array for name, array in oracle.items()}), hashes)
    yield "its only element", judged({"loss": np.array(1e300)}, {"loss": np.array(-1e300)})
    yield "int64", judged({"ids": np.arange(5)}, {"ids": np.arange(5) * 2}, explain=True)
    huge = {name: array.astype(np.float64) * 1e300 for name, array in oracle.items()}
    yield "float64", judged(huge, {name: -array for name, array in huge.items()})


def test_odd_results_have_pages_too():
    for expected, result in odd_results():
        page = Page(result)
        assert expected in page.text
        assert not any(re.search(r"\b(nan|inf)\b", str(value)) for _, each in page.tags for value in each.values())


def test_the_page_stays_under_5_mb_for_many_stages_layers_and_long_names():
    random = np.random.default_rng(0)
    speckles = 10 ** random.uniform(-7, 0, (3, 70, 1, 1, 128, 1)).astype(np.float32)
    ones = np.ones((1, 1, 128, 1), np.float32)
    axes, long = ("batch", "head", "position", "dim"), "&" * 5000

    def side(weight):
        tensors = [
            Tensor.of(f"layers.{layer}.{part}", ones + weight * speckles[at, layer], stage=f"{stage}{long}", axes=axes)
            for stage in range(6)
            for layer in range(70)
            for at, part in enumerate(("keys", "values", long[:300]))
        ]
        return Dump(long, tensors, provenance={f"{n}{long}": long for n in range(99)}, notes=[*map(str, range(9999))])

    assert 1e6 < len(render_html(judge(side(1), side(0), Criteria(explain=False))).encode()) < 5e6
