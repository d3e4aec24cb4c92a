"""The docs' examples run, their links lead somewhere, and their flags exist."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from cacheoracle.cli import COMMANDS, cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_their_flags(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for name, rest in re.findall(rf"cacheoracle ({'|'.join(COMMANDS)})\b([^`'\n#|]*)", text):
        options = cli.get_command(click.Context(cli), name).params
        known = {flag for option in options for flag in option.opts + option.secondary_opts}
        assert set(re.findall(r"(?<= )--[a-z-]+", rest)) <= known | {"--help"}


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        *(pytest.param(f"docs/{name}.md", marks=pytest.mark.slow) for name in ("snapshots", "stages", "trace")),
        *(pytest.param(f"docs/{name}.md", marks=pytest.mark.weights) for name in ("reference", "pin")),
    ],
)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    outputs = []
    for language, text in FENCE.findall((ROOT / page).read_text()):
        if language in ("sh", "python"):
            script = re.sub(r"(?m)^(.*)  # exits with (\d)$", r"\1 && exit 99 || test $? = \2", text)
            command = ["bash", "-ec", script] if language == "sh" else [sys.executable, "-c", text]
            ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert ran.returncode == 0, ran.stdout + ran.stderr
            outputs.append(ran.stdout)
        elif language == "text" and page == "README.md":
            assert text in outputs[-1]
    assert outputs
