from pathlib import Path

import click

from cacheoracle.cli.options.dump import export_option, finish
from cacheoracle.cli.options.model import dump_option, layer_option, model_options_without
from cacheoracle.cli.output import json_option
from cacheoracle.pin.settings import Settings


@click.command()
@model_options_without("bank_policy", "restore")
@layer_option
@dump_option()
@export_option
@json_option
def command(
    settings: Settings, layers: frozenset[int], dump_path: Path | None, exports: tuple[str, ...], as_json: bool
) -> int:
    """Run the reference on a prompt, hash every array, and optionally dump them.

    Options override the prompt, dtype and policies of cacheoracle.toml. Another model or device needs --no-pin.
    """
    from cacheoracle.reference.stages import prefill

    return finish(lambda: prefill(settings, layers), dump_path, exports, as_json)
