from pathlib import Path

import click

from cacheoracle.cli.options import PATH
from cacheoracle.cli.options.criteria import check_outputs, html_option
from cacheoracle.cli.options.model import settings_from
from cacheoracle.cli.output import json_option, show


@click.command()
@click.argument("converted", type=PATH)
@click.option("--model", help="The original: a hub id or a folder. Default: the pin's.")
@click.option("--revision", help="The hub model's branch, tag or commit.")
@click.option("--no-pin", is_flag=True, help="Ignore cacheoracle.toml.")
@click.option("--tolerance", type=click.Choice(["noise"]), help="Pass if each tensor is as close as its format allows.")
@click.option(
    "--calibrated", is_flag=True, help="Use this if GPTQ or DWQ made the weights and the files do not say so."
)
@html_option
@click.option("--markdown", is_flag=True, help="Print the report as a block to paste into a bug report.")
@json_option
def command(
    converted: Path,
    model: str | None,
    revision: str | None,
    no_pin: bool,
    tolerance: str | None,
    calibrated: bool,
    html: Path | None,
    markdown: bool,
    as_json: bool,
) -> int:
    """Compare a converted checkpoint with its original: every tensor, the settings and the tokenizer.

    CONVERTED is a GGUF file, or a folder of MLX or safetensors weights. No engine is needed, and no model is run.

    Most runs need only this: cacheoracle weights model.gguf --model MODEL --tolerance noise
    """
    from cacheoracle.reference.conversion import audit_conversion
    from cacheoracle.report import weights as report

    settings = settings_from({key: value for key, value in (("model", model), ("revision", revision)) if value}, no_pin)
    check_outputs((html,), (converted, Path(settings.model) if settings.model else None))
    result = audit_conversion(converted, settings, tolerance == "noise", calibrated)
    if html:
        from cacheoracle.report.html.weights_page import write_weights_html

        write_weights_html(result, html)
    block = {"markdown": report.audit_markdown(result)} if markdown else {}
    show(
        as_json,
        lambda: report.audit_document(result) | block,
        lambda: block.get("markdown") or report.render_audit(result),
    )
    return result.exit_status
