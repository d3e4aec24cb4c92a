"""Dump writers for native engines: one file each, with no dependencies."""

from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_text, write_text

WRITERS = {"c": "cacheoracle.h", "rust": "cacheoracle.rs"}


def install_writer(language: str, folder: Path) -> Path:
    """Put a language's writer in `folder`, and return its path. A file with other contents is never replaced."""
    if language not in WRITERS:
        raise CacheOracleError(f"There is no writer for {language!r}. Choose one of: {', '.join(WRITERS)}.")
    text = read_text(Path(__file__).with_name(WRITERS[language]))
    target = folder / WRITERS[language]
    if not target.exists():
        write_text(target, text)
    elif read_text(target) != text:
        raise CacheOracleError(f"{target} differs from this version's writer. Move it away to get a new one.")
    return target
