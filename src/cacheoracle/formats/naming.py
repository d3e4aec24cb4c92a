"""The canonical stage and name behind an engine's own spelling."""

import re

from cacheoracle.tensors.names import STAGES


def recognise(spelling: str) -> tuple[str | None, str]:
    stage = next((stage for stage in STAGES if re.match(f"{stage}($|[-_./])", spelling)), None)
    rest = spelling.removeprefix(stage)[1:] if stage else spelling
    if match := re.fullmatch(r"(key|value)s?([0-9]+)", rest):
        return stage, f"layers.{int(match[2])}.{match[1]}s"
    return stage, rest
