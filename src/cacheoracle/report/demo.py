"""The demo, as a story and as JSON."""

from typing import TYPE_CHECKING, Any

import click

from cacheoracle.report.document import result_document
from cacheoracle.report.terminal import render
from cacheoracle.text import wrapped

if TYPE_CHECKING:
    from cacheoracle.experiments.demo import Act


def demo_document(acts: list["Act"]) -> dict[str, Any]:
    return {
        "passed": all(act.as_expected for act in acts),
        "acts": [{"story": act.story, "expected": act.expected, "diff": result_document(act.result)} for act in acts],
    }


def render_demo(acts: list["Act"]) -> str:
    device = acts[0].result.oracle.provenance["device"]
    blocks = [
        wrapped(
            f"The reference is the built-in seeded model, a 36-layer qwen3_next in bfloat16, run on {device}. "
            "A second copy of it stands in for the engine."
        )
    ]
    for number, act in enumerate(acts, 1):
        blocks.append(click.style(wrapped(act.story, f"{number}. "), bold=True))
        blocks.append("\n".join(f"$ {command}" for command in act.commands))
        blocks.append(f"{render(act.result)}\n(exit status {act.result.exit_status})")
        if not act.as_expected:
            blocks.append(f"This should have been {act.expected}. Run `cacheoracle doctor`, and please report both.")
    return "\n\n".join(blocks)
