"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cacheoracle.pin.devices import GPU, MLX_DEVICES

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
PATH, FILE = click.Path(path_type=Path), click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)

device_option = click.option(
    "--device", type=click.Choice([*MLX_DEVICES, GPU]), help="Default: Metal where there is one, else the CPU."
)


def with_options(command: Command, *options: Decorator) -> Command:
    """Add the options, so that the help lists them in this order."""
    for option in reversed(options):
        command = option(command)
    return command
