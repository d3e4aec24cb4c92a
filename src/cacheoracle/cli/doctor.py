import click

from cacheoracle.cli.options import device_option
from cacheoracle.cli.output import json_option, show
from cacheoracle.report.snapshots import doctor_document, render_doctor, render_doctor_markdown


@click.command()
@device_option
@click.option("--markdown", is_flag=True, help="Print the report as a block to paste into an issue.")
@json_option
def command(device: str | None, markdown: bool, as_json: bool) -> int:
    """Measure which bit patterns each snapshot policy and export changes on this device.

    It fails if a path that cacheoracle relies on alters a bit.
    """
    from cacheoracle.experiments.doctor import diagnose

    diagnosis = diagnose(device)
    text = render_doctor_markdown(diagnosis) if markdown else render_doctor(diagnosis)
    show(as_json, lambda: doctor_document(diagnosis) | ({"markdown": text} if markdown else {}), lambda: text)
    return 0 if diagnosis.passed else 1
