import json
import subprocess
import sys

import pytest
from report_cases import one_zero_sign
from safetensors.numpy import save_file


@pytest.fixture
def sides(tmp_path):
    for name, arrays in zip(("native", "oracle"), one_zero_sign(), strict=True):
        (tmp_path / name).mkdir()
        save_file(arrays, tmp_path / name / "cache.safetensors")
    return "native", "oracle"


def test_html_goes_to_its_file_beside_the_usual_report(cli, sides, tmp_path):
    ran = cli("diff", *sides, "--html", "out/report.html")
    assert (ran.status, ran.out) == (1, cli("diff", *sides).out)
    assert "0x80000000" in (tmp_path / "out/report.html").read_text()


def test_markdown_replaces_the_text_and_joins_the_json(cli, sides):
    ran = cli("diff", *sides, "--markdown")
    assert ran.status == 1
    assert ran.out.startswith("**DIFFERENT**")
    assert cli("diff", *sides, "--markdown", "--json").json["markdown"] == ran.out.rstrip("\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--html", "native/cache.safetensors"], "part of the input"),
        (["--coordinates", "oracle/cache.safetensors"], "part of the input"),
        (["--html", "both", "--coordinates", "both"], "two reports"),
        (["--html", "native/cache.safetensors/report.html"], "cannot be written"),
    ],
)
def test_a_report_never_takes_the_place_of_something_else(cli, sides, options, message):
    ran = cli("diff", *sides, *options)
    assert ran.status == 2
    assert message in ran.err
    assert cli("diff", *sides).status == 1


def test_a_plain_diff_imports_nothing_heavy(sides, tmp_path):
    code = (
        "import json, sys; from cacheoracle.cli import execute; execute(['diff', 'native', 'oracle']); "
        "print(json.dumps(list(sys.modules)))"
    )
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ran.stdout.startswith("DIFFERENT")
    assert not {"jinja2", "rich", "mlx", "gguf"} & set(json.loads(ran.stdout.splitlines()[-1]))
