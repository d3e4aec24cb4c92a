"""The files of a foreign folder, without its litter and without leaving it."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import check_count

_LITTER = frozenset(("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r"))


def is_litter(relative: str) -> bool:
    return any(part.startswith(".") or part.lower() in _LITTER for part in relative.split("/"))


def is_ignored(globs: Sequence[str], *spellings: str) -> bool:
    return any(fnmatchcase(spelling.lower(), glob.lower().rstrip("/")) for glob in globs for spelling in spellings)


def walk(folder: Path, ignore: Sequence[str]) -> Iterator[tuple[Path, str]]:
    """Each entry that is no folder, with its path from `folder`. Links to folders are listed, not entered."""
    pending, count = [""], 0
    while pending:
        prefix = pending.pop()
        with os.scandir(folder / prefix) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        check_count(count := count + len(entries), folder)
        for entry in entries:
            relative = prefix + entry.name
            if is_litter(entry.name) or is_ignored(ignore, entry.name, relative, entry.path):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append(f"{relative}/")
            else:
                yield Path(entry.path), relative


def check_inside(path: Path, folder: Path) -> None:
    if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise CacheOracleError(
            f"{path} is a link that points outside {folder}, and is not followed. "
            "Copy what it points to into the folder, or leave it out with --ignore."
        )
