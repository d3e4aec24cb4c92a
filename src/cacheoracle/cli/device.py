"""The option of the commands that use MLX without a model."""

import click

device_option = click.option("--device", type=click.Choice(["metal", "cpu"]), help="Default: Metal where there is one.")
