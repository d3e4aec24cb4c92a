from pathlib import Path

import click

from cacheoracle.align.load import load
from cacheoracle.align.options import ReadOptions
from cacheoracle.cli.options import PATH, device_option
from cacheoracle.cli.options.model import dump_option
from cacheoracle.cli.options.reading import read_options
from cacheoracle.cli.output import json_option, show
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.dump.files import check_replaceable, write_dump
from cacheoracle.pin.policies import Policies
from cacheoracle.report.snapshots import probe_document, render_probe


@click.command()
@click.argument("path", metavar="DUMP", type=PATH)
@click.option("--policy", multiple=True, metavar="POLICY|GROUP=POLICY", help="For --dump: raw (default), lazy or deep.")
@dump_option("probe")
@device_option
@read_options
@json_option
def command(
    path: Path, policy: tuple[str, ...], dump_path: Path | None, device: str | None, reading: ReadOptions, as_json: bool
) -> int:
    """Put a dump's tensors in an mlx-lm cache, and show what each snapshot policy changes.

    With --dtype, a float32 export is first narrowed to the dtype that the engine computes in.
    """
    policies, source = Policies.parse(policy), load(path, reading)
    if dump_path:
        check_replaceable(dump_path, "probe")
        if dump_path.resolve() in (path.resolve(), *path.resolve().parents):
            raise CacheOracleError(f"{dump_path} holds the input, which would be lost. Give --dump another folder.")

    from cacheoracle.experiments.probe import probe

    probed = probe(source, reading, policies, device)
    written = str(write_dump(probed.dump, dump_path).label) if dump_path else None
    show(as_json, lambda: probe_document(probed, written), lambda: render_probe(probed, written))
    return 0 if probed.intact else 1
