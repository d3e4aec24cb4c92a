import click

from cacheoracle.cli.options import device_option
from cacheoracle.cli.output import json_option, show
from cacheoracle.report.snapshots import doctor_document, render_doctor


@click.command()
@device_option
@json_option
def command(device: str | None, as_json: bool) -> int:
    """Measure what each policy and export does to every bit pattern on this device.

    It fails if a path that cacheoracle relies on alters a bit.
    """
    from cacheoracle.experiments.doctor import diagnose

    diagnosis = diagnose(device)
    show(as_json, lambda: doctor_document(diagnosis), lambda: render_doctor(diagnosis))
    return 0 if diagnosis.passed else 1
