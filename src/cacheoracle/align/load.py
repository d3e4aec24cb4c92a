"""Opens any file or folder as a Dump whose tensors have canonical names."""

from dataclasses import replace
from pathlib import Path

from cacheoracle.align.axes import with_declared_shapes
from cacheoracle.align.declarations import declare
from cacheoracle.align.inputs import with_tokens
from cacheoracle.align.names import lone_stem, rename
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.spelling import recognise
from cacheoracle.align.stacks import unstack
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.dump.files import read_own
from cacheoracle.formats.folder import read_file, read_folder
from cacheoracle.tensors.dump import Dump


def load(path: Path, options: ReadOptions | None = None) -> Dump:
    """Open a dump to look at it on its own. A stack is taken apart if that needs no other dump."""
    return unstack(read(path, options), options or ReadOptions())


def read(path: Path, options: ReadOptions | None = None) -> Dump:
    """Open a dump for `align`. Only headers are read, and each tensor keeps the shape and order of its file."""
    options = options or ReadOptions()
    try:
        if not path.exists():
            raise CacheOracleError(f"{path} does not exist. Give a dump's folder or a tensor file.")
        dump = _read(path, options)
    except OSError as error:
        raise CacheOracleError(
            f"{error.filename or path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    return declare(replace(dump, label=str(path)), options)


def _read(path: Path, options: ReadOptions) -> Dump:
    def is_tensor_name(stem: str) -> bool:
        return bool(recognise(stem) or any(pattern.read(stem) for pattern in options.pattern))

    if own := read_own(path, options.ignore, is_tensor_name):
        return own
    stored = read_folder(path, options, is_tensor_name) if path.is_dir() else read_file(path, lone_stem(path), options)
    return with_tokens(with_declared_shapes(rename(stored, options), options), options)
