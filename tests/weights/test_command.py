import json
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from conversions import CONFIG, DOWN, GATE, UP, seeded_weights, write_folder, write_gguf
from doc_examples import run_examples

import cacheoracle


def test_quantization_passes_only_with_the_tolerance(cli, seeded, original, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", seeded)
    strict = cli("weights", path, "--model", original, "--json")
    assert (strict.status, [cause["id"] for cause in strict.json["causes"]]) == (1, ["weight-precision"])
    (entry,) = [each for each in strict.json["tensors"] if each["original"] == [UP]]
    kind = gguf.GGMLQuantizationType.Q4_0
    error = np.linalg.norm(gguf.dequantize(gguf.quantize(seeded[UP], kind), kind) - seeded[UP])
    assert entry["relative_error"] == pytest.approx(error / np.linalg.norm(seeded[UP]), rel=1e-4)
    lenient = cli("weights", path, "--model", original, "--tolerance", "noise")
    assert lenient.status == 0 and lenient.out.startswith("WITHIN-TOLERANCE") and "Q4_0" in lenient.out


def test_the_api_gives_what_the_command_gives(cli, seeded, original, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", seeded | {GATE: seeded[UP], UP: seeded[GATE]})
    result, command = cacheoracle.weights(path, model=original), ("weights", path, "--model", original)
    document = cli(*command, "--json").json
    assert json.loads(cacheoracle.render(result, "json")) == document
    assert (document["first"]["tensor"], document["compared"]) == ("blk.1.ffn_gate.weight", 21)
    assert cacheoracle.render(result) + "\n" == cli(*command).out
    assert cacheoracle.render(result, "markdown") + "\n" == cli(*command, "--markdown").out


def test_the_report_fits_one_screen_however_much_differs(cli, seeded, original, tmp_path):
    faults = {GATE: seeded[GATE] * 3, UP: seeded[UP] * 0, DOWN: seeded[DOWN].T}
    path = write_gguf(tmp_path / "m.gguf", seeded_weights(seed=1) | faults, settings={"llama.rope.freq_base": None})
    lines = cli("weights", path, "--model", original).out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100


def test_names_stay_text(cli, seeded, original, tmp_path):
    seeded["<script>\x1b[2J.weight"] = seeded.pop(DOWN)
    ran = cli("weights", write_folder(tmp_path / "odd", seeded), "--model", original, "--html", "report.html")
    page = Path("report.html").read_text()
    assert "\x1b[2J" not in ran.out + page and "<script>" not in page and "&lt;script&gt;" in page
    assert "weight-missing" in page and page.count("<tr>") > 21


HEADER = b"GGUF" + struct.pack("<I", 3)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "is no GGUF file"),
        (lambda data: data[:300], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: HEADER + struct.pack("<QQ", 2**40, 0), "the limit is 1,000,000"),
        (lambda data: HEADER + struct.pack("<QQQ1sIIQ", 0, 1, 1, b"k", 9, 8, 2**50), "the limit is 100,000,000"),
        (lambda data: HEADER + struct.pack("<QQQ1sIQIQ", 1, 0, 1, b"t", 1, 32, 999, 0), "ggml type 999"),
    ],
)
def test_a_damaged_file_is_an_error(damage, words, cli, seeded, original, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", seeded)
    path.write_bytes(damage(path.read_bytes()))
    ran = cli("weights", path, "--model", original)
    assert ran.status == 2 and words in ran.err and "m.gguf" in ran.err


def test_no_damage_to_a_header_crashes(cli, seeded, original, tmp_path):
    path, random = write_gguf(tmp_path / "m.gguf", seeded), np.random.default_rng(0)
    data, end = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for at in random.integers(0, end, 40):
        path.write_bytes(data[:at] + bytes([random.integers(256)]) + data[at + 1 :])
        assert cli("weights", path, "--model", original).status in (1, 2)


def test_misuse_says_what_to_do(cli, seeded, original, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", seeded)
    unrelated = write_folder(tmp_path / "unrelated", {"x": seeded[UP]})
    extra = write_folder(tmp_path / "extra", seeded | {"model.more.weight": seeded[UP]})
    for arguments, words in (
        ([path], "Pass --model"),
        ([original, "--model", path], "takes the original"),
        ([original, "--model", original], "also the --model"),
        (["absent", "--model", original], "absent does not exist"),
        ([tmp_path, "--model", original], "Name one of them"),
        ([unrelated, "--model", original], "no tensor in common"),
        ([extra, "--model", original], "model.more.weight, for which the original has nothing"),
        ([path, "--model", original, "--html", path], "part of the input"),
    ):
        ran = cli("weights", *arguments)
        assert ran.status == 2 and words in ran.err


def test_memory_does_not_grow_with_the_model(audited, tmp_path):
    peaks = []
    for layers in (2, 8):
        config = CONFIG | {"num_hidden_layers": layers, "hidden_size": 256, "intermediate_size": 1024}
        weights = seeded_weights(config)
        model = write_folder(tmp_path / str(layers), weights, config)
        path = write_gguf(tmp_path / f"{layers}.gguf", weights, "Q8_0", config)
        tracemalloc.start()
        assert audited(path, model).passed
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + weights[UP].nbytes


def test_a_gguf_file_needs_no_framework(seeded, original, tmp_path):
    script = "import sys, cacheoracle; sys.modules.update(mlx=None, torch=None)\n"
    script += "assert cacheoracle.weights(sys.argv[1], model=sys.argv[2], tolerance='noise')"
    subprocess.run([sys.executable, "-c", script, write_gguf(tmp_path / "m.gguf", seeded), original], check=True)


@pytest.mark.slow
def test_the_how_to_runs_and_prints_what_it_shows(tmp_path):
    run_examples("docs/converted-model.md", tmp_path, Path(sys.executable).parent)
