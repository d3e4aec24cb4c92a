"""The commands, tables and programs in the docs are run."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from cacheoracle.writers import install_writer

CHECKOUT = Path(__file__).parents[2]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", (CHECKOUT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def steady(text):
    """Without the times and ids that change from run to run."""
    return re.sub(r"\d{8}T\S+?\.json|\b[0-9a-f]{12}\b| +\d+\.\d s", "_", text)


@pytest.mark.parametrize("table", [text for _, text in blocks("gate.md", "toml")])
def test_the_tables_in_the_manual_are_valid(project, table):
    project.pin(table)
    assert len(project.cli("gate", "--list", "--json").json["gates"]) == table.count("[[gate]]")


@pytest.mark.native
@pytest.mark.parametrize(
    ("language", "command"),
    [
        ("c", ["cc", "-std=c99", "-Wall", "-Werror", "-c", "-x", "c"]),
        ("rust", ["rustc", "--edition=2021", "-Dwarnings", "--crate-type=lib"]),
    ],
)
def test_the_examples_of_the_writers_compile(tmp_path, language, command):
    install_writer(language, tmp_path)
    ((_, source),) = blocks("writers.md", language)
    (tmp_path / "example").write_text(source)
    assert subprocess.run([*command, "example"], cwd=tmp_path).returncode == 0


@pytest.mark.install
@pytest.mark.native
@pytest.mark.weights
def test_the_tutorial_leads_to_a_gated_commit(project):
    script, shown = ["set -e"], []
    for language, text in blocks("tutorial.md", "sh", "text"):
        if language == "sh":
            script += [re.sub(r"(?m)^(.*)  # exits with (\d)$", r"\1 && exit 99 || test $? = \2", text), "echo '<end>'"]
            shown.append([])
        else:
            shown[-1] = [line for line in text.splitlines() if line not in ("", "...")]
    environment = os.environ | {"CHECKOUT": str(CHECKOUT), "PIP_CONSTRAINT": str(CHECKOUT / "constraints.txt")}
    ran = subprocess.run(
        ["bash", "-c", "\n".join(script)], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert ran.returncode == 0, ran.stdout
    for lines, output in zip(shown, ran.stdout.split("<end>\n")[:-1], strict=True):
        for line in lines:
            assert steady(line) in steady(output)
    log = project.git("-C", "port", "log", "--format=%s").stdout
    assert log.splitlines() == ["Commit the oracle's hashes", "Port the prefill"]
