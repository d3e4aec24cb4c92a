from pathlib import Path

import click

from cacheoracle.cli.output import json_option, show
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.own import find_manifest
from cacheoracle.formats.verify import verify_dump
from cacheoracle.report.listing import dump_concerns, summary
from cacheoracle.report.sentences import health_warnings
from cacheoracle.report.terminal import remarks
from cacheoracle.report.text import safe


@click.command()
@click.argument("path", type=click.Path(path_type=Path, exists=True))
@json_option
def command(path: Path, as_json: bool) -> int:
    """Check the hashes of a dump or a receipt. Any mismatch is an error, with status 2."""
    manifest = find_manifest(path)
    if manifest is None:
        raise CacheOracleError(
            f"{path} is neither a cacheoracle dump nor a receipt, so it records no hashes. `inspect` computes them."
        )
    dump = verify_dump(manifest)
    concerns = dump_concerns(dump)
    document = {
        "verified": True,
        "kind": dump.kind,
        "tensors": len(dump.tensors),
        "checked": sum(tensor.source is not None for tensor in dump.tensors),
        "health": [vars(concern) for concern in concerns],
    }
    head = f"{click.style('VERIFIED', fg='green', bold=True)}  {safe(path)}: {summary(dump)}"
    show(as_json, lambda: document, lambda: f"{head}\n{remarks(health_warnings(concerns), [])}".rstrip())
    return 0
