"""Writing that appears whole or not at all, and reading of the text files that users write."""

import ctypes
import fcntl
import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from cacheoracle.errors import CacheOracleError

MOST_TEXT_BYTES = 256 << 20
_LFS_POINTER = b"version https://git-lfs"
_LOCK_SECONDS = 30.0


def refuse_lfs_pointer(path: Path, size: int) -> None:
    if 100 < size < 1024:
        with path.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CacheOracleError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise CacheOracleError(f"{path} is {'not a file' if path.exists() else 'missing'}. Check the path.")
        if (size := path.stat().st_size) > MOST_TEXT_BYTES:
            raise CacheOracleError(f"{path} has {size:,} bytes; the limit for a text file is {MOST_TEXT_BYTES:,}.")
        refuse_lfs_pointer(path, size)
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CacheOracleError(f"{path} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8.") from None
    except OSError as error:
        raise CacheOracleError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def parse_json(text: str | bytes, where: object) -> Any:
    """Parse JSON, and refuse a key that is given twice: a parser would silently keep one of the two."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise CacheOracleError(f"{where} gives the key {key!r} twice. Remove one.")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise CacheOracleError(f"{where} is not valid JSON ({error}). Correct it or write it again.") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def stamp_of(path: Path | str, follow_links: bool = True) -> str | None:
    """Return text that changes whenever the file is written. No program can set its change time back."""
    try:
        status = os.stat(path, follow_symlinks=follow_links)  # noqa: PTH116 - a Path costs more than the call
    except OSError:
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete."""
    if path.exists() and not path.is_file():  # such as /dev/stdout or a pipe, which cannot be replaced
        with _writing(path), path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.partial")
    with _writing(path):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            if draft.exists():
                draft.unlink()


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


@contextmanager
def whole_folder(path: Path, check_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a folder that takes the place of `path` only once it is complete. The last writer to finish wins."""
    target = path.resolve()
    prefix = f".{target.name[:100]}."
    holder = target.with_name(f"{prefix}{os.urandom(4).hex()}.partial")
    draft = holder / "draft"  # the holder is locked, and a writer inside the draft must be free to lock that
    with _writing(path):
        check_replaceable(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.parent):
            _remove_abandoned(target.parent, prefix)
            draft.mkdir(parents=True)
            claim = os.open(holder, os.O_RDONLY)
            _try_lock(claim)
        try:
            yield draft
            with _locked(target.parent):
                check_replaceable(path)
                _put_in_place(draft, target)
        except CacheOracleError as error:  # the draft's name would mean nothing to the reader
            raise CacheOracleError(str(error).replace(str(draft), str(path))) from None
        finally:
            shutil.rmtree(holder, ignore_errors=True)
            os.close(claim)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CacheOracleError(
            f"{path} cannot be written: {error.strerror or error}. What was there is intact. "
            "Free some space, or choose a folder that you can write to."
        ) from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while _try_lock(descriptor) is False:
            if time.monotonic() > deadline:
                raise CacheOracleError(f"Another program holds a lock on {folder}. Let it finish, or write elsewhere.")
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool | None:
    """Return None if the file system has no locks, as some network ones do not."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove the drafts of writers that were killed. A live writer holds a lock on its draft."""
    for entry in parent.iterdir():
        token = entry.name.removeprefix(prefix).removesuffix(".partial")
        if entry.name != f"{prefix}{token}.partial" or len(token) != 8 or not entry.is_dir():
            continue
        try:
            descriptor = os.open(entry, os.O_RDONLY)
        except OSError:
            continue
        if _try_lock(descriptor):
            shutil.rmtree(entry, ignore_errors=True)
        os.close(descriptor)


def _put_in_place(draft: Path, target: Path) -> None:
    """Afterwards `draft` is gone or holds what `target` held."""
    if not target.exists():
        draft.rename(target)
    elif not _exchange(draft, target):
        previous = draft.parent.with_suffix(".previous")
        target.rename(previous)
        draft.rename(target)
        previous.rename(draft)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the file system can."""
    libc, swap, working_folder = ctypes.CDLL(None), 2, -100
    if sys.platform == "darwin":
        return bool(libc.renamex_np(bytes(a), bytes(b), swap) == 0)
    return hasattr(libc, "renameat2") and libc.renameat2(working_folder, bytes(a), working_folder, bytes(b), swap) == 0
