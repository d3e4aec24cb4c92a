"""Finds cacheoracle.toml. This imports no parser, so a command that finds none starts sooner."""

import os
from pathlib import Path

PIN_NAME = "cacheoracle.toml"


def locate_pin(start: Path | None = None) -> Path | None:
    """Find the nearest pin in `start` (by default the working folder) or above it."""
    folder = (start or Path.cwd()).absolute()
    return next((each / PIN_NAME for each in (folder, *folder.parents) if os.path.lexists(each / PIN_NAME)), None)
