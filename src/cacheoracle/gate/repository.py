"""What git says about the files that are gated."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cacheoracle.process import output_of

# Git sets these for a hook. A test that makes a repository of its own would follow them into the user's.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


@dataclass(frozen=True)
class Checkout:
    commit: str | None = None  # None outside a repository, and before its first commit
    dirty: bool | None = None  # None outside a repository
    tree: str | None = None  # of the staged files, where the working files are exactly those
    unstaged: list[str] = field(default_factory=list)  # tracked files with changes that a commit would leave out


def outside_hook() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}


def read_checkout(root: Path, own_folders: Sequence[Path]) -> Checkout:
    """The gate's own folders do not make a checkout dirty."""
    environment = outside_hook()
    git = partial(output_of, "git", folder=root, environment=environment)
    places = git("rev-parse", "--show-toplevel", "--git-path", "index")
    if places is None:
        return Checkout()
    top, usual_index = places.splitlines()[-2:]
    index = Path(os.environ.get("GIT_INDEX_FILE") or root / usual_index)
    inside = (folder.resolve() for folder in own_folders if folder.resolve().is_relative_to(top))
    excluded = [f":(top,literal,exclude){folder.relative_to(top)}" for folder in inside if folder != Path(top)]
    with tempfile.TemporaryDirectory() as scratch:
        # Git locks and rewrites the index that it reads, so it gets a copy.
        environment["GIT_INDEX_FILE"] = f"{scratch}/index"
        if (Path(top) / index).exists():
            shutil.copy2(Path(top) / index, environment["GIT_INDEX_FILE"])
        options = "--porcelain", "-z", "--no-renames", "--untracked-files=normal"
        status = git("status", *options, "--", ":/", *excluded)
        if status is None:
            return Checkout()
        changes = list(filter(None, status.split("\0")))
        unstaged = [change[3:] for change in changes if change[1] not in " ?"]
        tree = git("write-tree") if all(change[1] == " " for change in changes) else None
    return Checkout(git("rev-parse", "--verify", "--quiet", "HEAD"), bool(changes), tree, unstaged)
