"""Finds cacheoracle.toml. This imports no parser, so a command that finds none starts sooner."""

import os
from pathlib import Path

PIN_NAME = "cacheoracle.toml"


def locate_pin() -> Path | None:
    """Find the nearest pin in the working folder or above it."""
    folder = Path.cwd()
    return next((each / PIN_NAME for each in (folder, *folder.parents) if os.path.lexists(each / PIN_NAME)), None)
