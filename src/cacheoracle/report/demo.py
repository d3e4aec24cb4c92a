"""The demo, as a story and as JSON."""

from typing import TYPE_CHECKING, Any

import click

from cacheoracle.judge.result import Result
from cacheoracle.report import sentences
from cacheoracle.report.check import check_document
from cacheoracle.report.document import result_document
from cacheoracle.report.forms import as_text
from cacheoracle.report.terminal import verdict_word
from cacheoracle.text import wrapped

if TYPE_CHECKING:
    from cacheoracle.experiments.demo import DemoStep
    from cacheoracle.experiments.demo_mistakes import PlantedMistake

_REPORT_IT = "Run `cacheoracle doctor`, and please report both."


def demo_document(mistakes: list["PlantedMistake"], steps: list["DemoStep"]) -> dict[str, Any]:
    return {
        "passed": all(each.as_expected for each in mistakes) and all(step.as_expected for step in steps),
        "mistakes": [
            {
                "story": each.story,
                "expected": each.expected,
                "check": check_document(each.result),
                "diff": None if each.diff is None else result_document(each.diff),
            }
            for each in mistakes
        ],
        "acts": [
            {"story": step.story, "expected": step.expected, "diff": result_document(step.result)} for step in steps
        ],
    }


def render_demo(mistakes: list["PlantedMistake"], steps: list["DemoStep"]) -> str:
    device = steps[0].result.oracle.provenance["device"]
    blocks = [
        wrapped(
            f"First, find the bug in a port. The model is a seeded 2-layer Llama in bfloat16, run on {device}. "
            "A copy of it, with a mistake planted, stands in for the port."
        )
    ]
    for number, each in enumerate(mistakes, 1):
        blocks.append(click.style(wrapped(each.story, f"{number}. "), bold=True))
        if each.diff is not None:
            first_line = f"{verdict_word(each.diff.verdict)}  {sentences.headline(each.diff).partition(' (')[0]}"
            blocks.append(f"$ cacheoracle diff {each.native}/ oracle/ --tolerance noise")
            blocks.append(f"{first_line}\n...\n(exit status {each.diff.exit_status})")
        blocks += [f"$ cacheoracle check {each.native}/ --model model/ --tolerance noise", _report(each.result)]
        if not each.as_expected:
            also = "" if each.diff is None else ", and `diff` should have passed"
            blocks.append(f"`check` should have named {each.expected}{also}. {_REPORT_IT}")
    blocks.append(
        wrapped(
            "Second, prove a cache bit for bit. The reference is the built-in seeded model, a 36-layer qwen3_next in "
            "bfloat16. A second copy of it stands in for the engine."
        )
    )
    for number, step in enumerate(steps, len(mistakes) + 1):
        blocks.append(click.style(wrapped(step.story, f"{number}. "), bold=True))
        blocks += ["\n".join(f"$ {command}" for command in step.commands), _report(step.result)]
        if not step.as_expected:
            blocks.append(f"This should have been {step.expected}. {_REPORT_IT}")
    return "\n\n".join(blocks)


def _report(result: Result) -> str:
    return f"{as_text(result)}\n(exit status {result.exit_status})"
