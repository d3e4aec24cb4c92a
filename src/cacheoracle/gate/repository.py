"""Asks git which files are gated, and notices when they change during a run."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cacheoracle.files import stamp_of
from cacheoracle.process import output_of

# Git sets these for a hook. A test that makes a repository of its own would follow them into the user's.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
# With any of these, git could call a file unchanged without a look at it.
_SHORTCUTS = ("core.sparseCheckout", "core.ignoreStat", "core.fsmonitor", "core.untrackedCache")
_STATUS = ("status", "--porcelain", "-z", "--no-renames", "--ignore-submodules=none")

Git = Callable[..., str | None]


@dataclass(frozen=True)
class Checkout:
    commit: str | None = None  # None outside a repository, and before its first commit
    dirty: bool | None = None  # None outside a repository
    tree: str | None = None  # of the staged files, where the working files are exactly those
    unstaged: list[str] = field(default_factory=list)  # tracked files with changes that a commit would leave out
    stamps: dict[str, object] = field(default_factory=dict)  # of each tracked file, and of what is staged for it


def outside_hook() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}


def read_checkout(root: Path, own_folders: Sequence[Path]) -> Checkout:
    """Untracked files in the gate's own folders do not make a checkout dirty."""
    with _git_on_a_copy(root) as (git, top):
        if top is None:
            return Checkout()
        stamps = _stamps(git, top)
        sparse = [line[2:] for line in _lines(git("ls-files", "-z", "-t")) if line[0] == "S"]
        # An index that is read anew has no assume-unchanged or skip-worktree flags, so git compares every file.
        if tree := git("write-tree"):
            git("read-tree", "--empty")
            git("read-tree", tree)
        inside = (folder.resolve() for folder in own_folders if top in folder.resolve().parents)
        excluded = [f":(top,literal,exclude){folder.relative_to(top)}" for folder in inside]
        tracked = git(*_STATUS, "--untracked-files=no")
        others = git(*_STATUS, "--untracked-files=normal", "--", ":/", *excluded)
        if tracked is None or others is None:
            return Checkout()
        changes = [*_lines(tracked), *(line for line in _lines(others) if line[0] == "?")]
        whole = all(change[1] == " " for change in changes)
        left_out = {f" D {name}" for name in sparse}  # by a sparse checkout, and not by the user
        changes = [change for change in changes if change not in left_out]
        unstaged = [change[3:] for change in changes if change[1] not in " ?"]
        commit = git("rev-parse", "--verify", "--quiet", "HEAD")
        return Checkout(commit, bool(changes), tree if whole else None, unstaged, stamps)


def changed_since(checkout: Checkout, root: Path) -> list[str]:
    """List the tracked files that were written or staged since. One that was put back as it was counts too."""
    with _git_on_a_copy(root) as (git, top):
        now = _stamps(git, top) if top and checkout.dirty is not None else {}
    return [name for name in checkout.stamps | now if checkout.stamps.get(name) != now.get(name)]


@contextmanager
def _git_on_a_copy(root: Path) -> Iterator[tuple[Git, Path | None]]:
    """Yield git and the top of the working tree. Git locks and rewrites the index that it reads, so it gets a copy."""
    environment = outside_hook()
    places = output_of(
        "git", "rev-parse", "--show-toplevel", "--git-path", "index", folder=root, environment=environment
    )
    if places is None:
        yield output_of, None
        return
    top, usual_index = places.splitlines()[-2:]
    index = Path(top, os.environ.get("GIT_INDEX_FILE") or root / usual_index)
    with tempfile.TemporaryDirectory() as scratch:
        environment["GIT_INDEX_FILE"] = f"{scratch}/index"
        if index.exists():
            shutil.copy2(index, environment["GIT_INDEX_FILE"])
        options = [word for shortcut in _SHORTCUTS for word in ("-c", f"{shortcut}=false")]
        yield partial(output_of, "git", *options, folder=Path(top), environment=environment), Path(top)


def _stamps(git: Git, top: Path) -> dict[str, object]:
    entries = (line.split("\t", 1) for line in _lines(git("ls-files", "-z", "--stage", "--recurse-submodules")))
    return {name: (staged, stamp_of(top / name, follow_links=False)) for staged, name in entries}


def _lines(output: str | None) -> list[str]:
    return list(filter(None, (output or "").split("\0")))
