"""The demo, as a story and as JSON."""

from typing import TYPE_CHECKING, Any

import click

from cacheoracle.report.document import result_document
from cacheoracle.report.terminal import render
from cacheoracle.text import wrapped

if TYPE_CHECKING:
    from cacheoracle.experiments.demo import DemoStep


def demo_document(steps: list["DemoStep"]) -> dict[str, Any]:
    return {
        "passed": all(step.as_expected for step in steps),
        "acts": [
            {"story": step.story, "expected": step.expected, "diff": result_document(step.result)} for step in steps
        ],
    }


def render_demo(steps: list["DemoStep"]) -> str:
    device = steps[0].result.oracle.provenance["device"]
    blocks = [
        wrapped(
            f"The reference is the built-in seeded model, a 36-layer qwen3_next in bfloat16, run on {device}. "
            "A second copy of it stands in for the engine."
        )
    ]
    for number, step in enumerate(steps, 1):
        blocks.append(click.style(wrapped(step.story, f"{number}. "), bold=True))
        blocks.append("\n".join(f"$ {command}" for command in step.commands))
        blocks.append(f"{render(step.result)}\n(exit status {step.result.exit_status})")
        if not step.as_expected:
            blocks.append(f"This should have been {step.expected}. Run `cacheoracle doctor`, and please report both.")
    return "\n\n".join(blocks)
