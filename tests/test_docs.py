"""The docs' examples run, their links lead somewhere, and their flags exist."""

import re
import sys
from pathlib import Path

import click
import pytest
from doc_examples import FENCE, ROOT, run_examples

from cacheoracle.causes.kinds import KINDS
from cacheoracle.cli import COMMANDS, cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def test_every_cause_is_documented():
    text = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("causes", "check", "weights"))
    assert [name for name in KINDS if f"`{name}`" not in text] == []


def pages(*names, marks):
    return [pytest.param(f"docs/{name}.md", marks=marks) for name in names]


@pytest.mark.parametrize(
    "page",
    [
        "docs/api.md",
        *pages("mlx", "serving", "text", marks=[pytest.mark.slow, pytest.mark.cpu]),
        *pages("snapshots", "stages", "trace", marks=pytest.mark.slow),
        *pages("reference", "pin", marks=pytest.mark.weights),
        *pages("llamacpp", marks=pytest.mark.llamacpp),
    ],
)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    run_examples(page, tmp_path, Path(sys.executable).parent)


@pytest.mark.slow
@pytest.mark.cpu
def test_the_readme_does_both_jobs(tmp_path):
    run_examples("README.md", tmp_path, Path(sys.executable).parent)
