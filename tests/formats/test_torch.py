"""Files that torch.save wrote (see samples_torch/make.py), and hostile ones."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, with_pickle

from cacheoracle.align.load import load
from cacheoracle.formats.torch.storage import _Strided
from cacheoracle.tensors.dtypes import UINT32
from cacheoracle.tensors.sources import InFile, TensorFile

SAMPLES = Path(__file__).parent / "samples_torch"


@pytest.fixture
def oracle(cli):
    Path("oracle").mkdir()
    shutil.copy(SAMPLES / "model.npz", "oracle")
    Path("oracle/tokens.json").write_text("[1, 2, 3, 4, 5, 6]")
    config = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    Path("oracle/config.json").write_text(json.dumps(config))
    return "oracle"


def test_dtypes_and_strides():
    dump, expected = load(SAMPLES / "kinds.pt"), np.load(SAMPLES / "kinds.npz")
    assert {tensor.name for tensor in dump.tensors} == set(expected)
    for tensor in dump.tensors:
        np.testing.assert_array_equal(tensor.values().astype(np.float64), expected[tensor.name], strict=True)


def test_a_sparse_stride_is_read_in_pieces(tmp_path):
    flat = np.arange(1 << 20, dtype="<u4")
    flat.tofile(tmp_path / "flat")
    source = _Strided(InFile(TensorFile(tmp_path / "flat"), 0, UINT32, flat.shape), (7, 9, 4), (3, 100_000, 20_000))
    expected = np.lib.stride_tricks.as_strided(flat, (7, 9, 4), (12, 400_000, 80_000))
    np.testing.assert_array_equal(source.read((slice(2, 7), slice(1, 9), slice(0, 3))), expected[2:, 1:, :3])


@pytest.mark.parametrize("name", ["cache-object.pt", "cache-static.pt", "cache-tuple.pt"])
@pytest.mark.parametrize("extension", [".pt", ".pth", ".bin"])
def test_a_cache_with_a_sliding_layer(cli, oracle, name, extension):
    ran = cli("diff", shutil.copy(SAMPLES / name, f"saved{extension}"), oracle, "--json")
    assert_identical(ran, 4)
    assert "which both sides hold" in " ".join(ran.json["notes"])


def test_a_window_that_ends_elsewhere_or_is_too_short_differs(cli, oracle):
    Path("oracle/config.json").write_text('{"sliding_window": 5, "sliding_window_pattern": 2}')
    assert cli("diff", SAMPLES / "cache-object.pt", oracle).status == 1
    Path("oracle/config.json").unlink()
    assert cli("diff", SAMPLES / "cache-object.pt", oracle).status == 0
    Path("oracle/tokens.json").write_text("[1, 2, 3, 4, 5, 6, 7]")
    assert cli("diff", SAMPLES / "cache-object.pt", oracle).status == 1


def test_a_models_whole_output(cli, oracle):
    assert_identical(cli("diff", SAMPLES / "outputs.pt", oracle, "--json"), 8)


def test_what_is_no_plain_tensor_is_refused_unless_ignored(cli):
    ignored = []
    for name in ("sparse", "array", "negated"):
        assert_refused(cli("inspect", SAMPLES / "odd.pt", *ignored), f"odd.pt:{name}", "--ignore")
        ignored += ["--ignore", name]
    assert cli("inspect", SAMPLES / "odd.pt", *ignored).status == 0


def test_sglangs_dumper(cli):
    Path("native").mkdir()
    names = ["name=non_intrusive__model.layers.2.mlp.output___layer_id=2", "name=gate___layer_id=3"]
    for step in (4, 5):
        for index, name in enumerate(names):
            shutil.copy(SAMPLES / "sglang.pt", f"native/step={step}___rank=0___dump_index={index}___{name}.pt")
    rows = np.load(SAMPLES / "kinds.npz")["permuted"][:, 0].T[None]
    np.savez("trace.npz", **{"cold-prefill/layers.2.mlp": rows, "cold-prefill/layers.3.gate": rows})
    assert_refused(cli("diff", "native", "trace.npz"), "step-5", "--stage")
    assert_identical(cli("diff", "native", "trace.npz", "--stage", "cold-prefill", "--json"), 2)


def test_sglangs_forwards(cli, oracle):
    Path("native/TP0_PP0_Rank0_pid1").mkdir(parents=True)
    shutil.copy(SAMPLES / "outputs.pt", "native/TP0_PP0_Rank0_pid1/Pass00002.pt")
    assert_identical(cli("diff", "native", oracle, "--json"), 8)


class Hostile:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_that_a_file_names_is_called_or_imported(cli, protocol, monkeypatch):
    Path("planted.py").write_text("open('called', 'w')")
    monkeypatch.syspath_prepend(".")
    calls = [Hostile(os.mkdir, "called"), Hostile(exec, "open('called', 'w')"), Hostile(Path.touch, Path("called"))]
    for data in [*(pickle.dumps({"x": call}, protocol) for call in calls), b"\x80\x02cplanted\nanything\n)R."]:
        assert_refused(cli("inspect", with_pickle(SAMPLES / "kinds.pt", data)), "made.pt", "no tensors")
        Path("bare.pt").write_bytes(data)
        assert_refused(cli("inspect", "bare.pt"), "bare.pt", "pickle")
    assert not Path("called").exists()


def test_a_pickle_that_repeats_or_nests_without_end(cli):
    doubled, deep, cycle = [], [], []
    for _ in range(30):
        doubled, deep = [doubled, doubled], [[deep]]
    cycle.append(cycle)
    for root, mention in ((doubled, "nests"), (deep, "nests"), (cycle, "no tensors")):
        assert_refused(cli("inspect", with_pickle(SAMPLES / "kinds.pt", pickle.dumps(root, 2))), mention)


@pytest.mark.parametrize(
    "data",
    [
        b"]" * 1_000_000 + b"a" * 999_999,
        b"]q\0](" + b"h\0" * 1_000_000 + b"e",
        b"]q\0(" + b"N" * 20_000 + b"e](" + b"h\0" * 2_000 + b"e",
    ],
    ids=["nested", "repeated", "long and repeated"],
)
def test_a_small_deflated_file_is_refused_by_a_stated_limit(cli, data):
    with zipfile.ZipFile("small.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("small/data.pkl", b"\x80\x02" + data + b".")
    assert_refused(cli("inspect", "small.pt"), "small.pt", "the limit is")
