"""Picks the reader for a file. A reader returns a Dump whose tensors have the file's own names, or none."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.unread import is_text, looks_like_data
from cacheoracle.tensors.dtypes import DType, find_dtype
from cacheoracle.tensors.dump import Dump

PLAIN_EXTENSIONS = (".bin", ".raw", ".dat", ".data", ".tensor")
_LITTER = frozenset(("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r"))


@dataclass(frozen=True)
class FileOptions:
    """The user declares these, and they say how to open files."""

    dtype: DType | None = None  # of files that do not state one
    skip: int = 0  # bytes before the elements of headerless files
    stage: str | None = None  # of tensors that name none; tensors of other stages are left out
    sequence: int | None = None  # which one of a batch to read
    ignore: tuple[str, ...] = ()  # globs for files and tensors to leave out
    may_be_empty: bool = False  # the engine has given text, so it need not give tensors


class Format(NamedTuple):
    reader: str  # "module.function" in this package, imported when a file needs it
    extensions: tuple[str, ...] = ()
    magics: tuple[bytes, ...] = ()

    def read(self, path: Path, options: FileOptions) -> Dump:
        module, _, function = self.reader.rpartition(".")
        dump: Dump = getattr(importlib.import_module(f"cacheoracle.formats.{module}"), function)(path, options)
        return dump


HEADERLESS = Format("headerless.read_headerless", PLAIN_EXTENSIONS)
SAFETENSORS = Format("safetensors.read_dump_file", (".safetensors", ".safetensor"))
NPY = Format("npy.read_npy", (".npy",), (b"\x93NUMPY",))
TORCH = Format("torch.reader.read_torch", (".pt", ".pth"))
LLAMACPP_LOGITS = Format("llamacpp.logits.read_logits")
FORMATS = (
    TORCH,
    SAFETENSORS,
    NPY,
    Format("npy.read_npz", (".npz",), (b"PK\3\4",)),
    Format("llamacpp.reader.read_llamacpp", (".session",), (b"nsgg", b"qsgg")),
    HEADERLESS,
)

_PICKLE = "is a pickle, which is never loaded. Save the tensors with torch.save, or as safetensors or npy"
_PACKED = "is an archive. Unpack it"
_OTHER = "is in a format that is not read. Save the tensors as safetensors, npy or bare elements"
_ARCHIVES = ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"
_REFUSED = {
    **dict.fromkeys((".pkl", ".pickle", ".ckpt", ".joblib"), _PICKLE),
    **dict.fromkeys(_ARCHIVES, _PACKED),
    **dict.fromkeys((".gguf", ".h5", ".hdf5", ".mat", ".onnx", ".pb", ".parquet", ".arrow"), _OTHER),
}


def is_litter(relative: str) -> bool:
    return any(part.startswith(".") or part.lower() in _LITTER for part in relative.split("/"))


def is_ignored(globs: Sequence[str], *spellings: str) -> bool:
    return any(fnmatchcase(spelling.lower(), glob.lower().rstrip("/")) for glob in globs for spelling in spellings)


def holds_tensors(path: Path, has_tensor_name: bool) -> bool:
    """Return whether a folder's reader would read this file or refuse it, and not pass it over."""
    try:
        is_read = not is_text(path) and path.is_file() and (has_tensor_name or format_of(path) is not None)
        return is_read or looks_like_data(path, has_tensor_name)
    except CacheOracleError:
        return path.suffix.lower() not in _ARCHIVES


def stem_of(relative: str) -> str:
    """Return a file's path without the extensions that say its format or dtype."""
    for _ in range(2):
        stem, dot, extension = relative.rpartition(".")
        if not stem or not (find_dtype(extension) or any(dot + extension.lower() in f.extensions for f in FORMATS)):
            break
        relative = stem
    return relative


def format_of(path: Path) -> Format | None:
    """Go by the extension, or else by the first bytes. Return None if neither says that the file holds tensors."""
    extension = path.suffix.lower()
    if extension in _REFUSED:
        raise CacheOracleError(f"{path} {_REFUSED[extension]}, or leave it out with --ignore.")
    named = next((found for found in FORMATS if extension in found.extensions), None)
    if named not in (None, HEADERLESS):
        return named
    with path.open("rb") as stream:
        head = stream.read(320)
    if find_dtype(extension[1:]):
        # Elements may be any bytes, so only the one long magic overrules a dtype.
        return NPY if head.startswith(NPY.magics) else HEADERLESS
    if head.startswith(b"PK\3\4") and b".npy" not in head[: 30 + int.from_bytes(head[26:28], "little")]:
        if b"/data.pkl" in head:
            return TORCH
        raise CacheOracleError(f"{path} {_PACKED}, or leave it out with --ignore.")
    if head[8:10] == b'{"' and not any(head[4:8]):
        return SAFETENSORS
    # llama.cpp's scripts save PyTorch's logits in the same form.
    if path.name.startswith(("llamacpp-", "pytorch-")) and extension == ".bin":
        is_part = path.with_stem(f"{path.stem.removesuffix('-tokens')}-tokens").is_file()
        named = LLAMACPP_LOGITS if is_part else named
    return next((found for found in FORMATS if found.magics and head.startswith(found.magics)), named)
