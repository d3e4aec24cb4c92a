"""Which reader a file goes to. A reader returns a Dump whose tensors have the file's own names, or none."""

import importlib
from pathlib import Path
from typing import NamedTuple

from cacheoracle.align.names import word_set
from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.headerless import PLAIN_EXTENSIONS
from cacheoracle.tensors.dtypes import find_dtype
from cacheoracle.tensors.dump import Dump


class Format(NamedTuple):
    reader: str  # "module.function" in this package, imported when a file needs it
    extensions: tuple[str, ...] = ()
    magics: tuple[bytes, ...] = ()

    def read(self, path: Path, options: ReadOptions) -> Dump:
        module, _, function = self.reader.rpartition(".")
        dump: Dump = getattr(importlib.import_module(f"cacheoracle.formats.{module}"), function)(path, options)
        return dump


HEADERLESS = Format("headerless.read_headerless", PLAIN_EXTENSIONS)
SAFETENSORS = Format("containers.read_container", (".safetensors", ".safetensor"))
NPY = Format("npy.read_npy", (".npy",), (b"\x93NUMPY",))
FORMATS = (
    SAFETENSORS,
    NPY,
    Format("npz.read_npz", (".npz",), (b"PK\3\4",)),
    Format("llamacpp.reader.read_llamacpp", (".session",), (b"nsgg", b"qsgg")),
    HEADERLESS,
)

_PICKLE = "is a pickle, which is never loaded. Save the tensors as safetensors or npy"
_PACKED = "is an archive. Unpack it"
_OTHER = "is in a format that is not read. Save the tensors as safetensors, npy or bare elements"
_REFUSED = {
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib"), _PICKLE),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"), _PACKED),
    **dict.fromkeys((".gguf", ".h5", ".hdf5", ".mat", ".onnx", ".pb", ".parquet", ".arrow"), _OTHER),
}
_TEXT = word_set(
    ".txt .log .out .err .md .rst .json .jsonl .toml .yaml .yml .csv .tsv .xml .html .svg .png .jpg .pdf .py .sh .c "
    ".cpp .h .rs .swift .metal .sha256 .b3 .md5 .lock"
)


def is_text(path: Path) -> bool:
    """Logs, reports and sources, which hold no tensors."""
    return path.suffix.lower() in _TEXT


def stem_of(relative: str) -> str:
    """A file's path without the extensions that say its format or dtype."""
    for _ in range(2):
        stem, dot, extension = relative.rpartition(".")
        if not stem or not (find_dtype(extension) or any(dot + extension.lower() in f.extensions for f in FORMATS)):
            break
        relative = stem
    return relative


def format_of(path: Path) -> Format | None:
    """By a telling extension, else by the first bytes. None where neither says that it holds tensors."""
    extension = path.suffix.lower()
    if extension in _REFUSED:
        raise CacheOracleError(f"{path} {_REFUSED[extension]}, or leave it out with --ignore.")
    named = next((found for found in FORMATS if extension in found.extensions), None)
    if named not in (None, HEADERLESS):
        return named
    with path.open("rb") as stream:
        head = stream.read(64)
    if find_dtype(extension[1:]):
        # Elements may be any bytes, so only the one long magic overrules a dtype.
        return NPY if head.startswith(NPY.magics) else HEADERLESS
    if head.startswith(b"PK\3\4") and b".npy" not in head:
        raise CacheOracleError(f"{path} {_PICKLE if b'.pkl' in head else _PACKED}, or leave it out with --ignore.")
    if head[8:10] == b'{"' and not any(head[4:8]):
        return SAFETENSORS
    return next((found for found in FORMATS if found.magics and head.startswith(found.magics)), named)
