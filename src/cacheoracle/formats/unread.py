"""Tells whether a file that no reader takes may hold a tensor. Such a file is refused, and any other is passed over."""

import codecs
import re
from pathlib import Path

from cacheoracle.errors import CacheOracleError

MANY_NUMBERS = 16  # settings and shapes have fewer
_DATA_TEXT = (".txt", ".out", ".csv", ".tsv", ".json", ".jsonl")
_NO_DATA = """.log .err .md .rst .toml .yaml .yml .xml .html .svg .png .jpg .jpeg .gif .pdf .py .sh .c .cpp .h .rs
.swift .metal .metallib .o .a .so .dylib .sha256 .b3 .md5 .lock""".split()  # noqa: SIM905
_PROGRAMS = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"
_HEAD_BYTES = 1 << 14
_BINARY_SHARE = 0.05  # of the characters; a log may hold a few broken ones, where a token ends inside a character
_DECIMAL = r"(?<![\w.])[-+]?[0-9]+(?:\.[0-9]*(?:e[-+]?[0-9]+)?|e[-+]?[0-9]+)(?![\w.])"
_RUN = re.compile(rf"(?:{_DECIMAL}[\s,;\[\]]*){{{MANY_NUMBERS},}}")


def is_text(path: Path) -> bool:
    """Return whether the extension is that of text, a picture or a program. No reader takes these."""
    return path.suffix.lower() in (*_DATA_TEXT, *_NO_DATA)


def looks_like_data(path: Path, has_tensor_name: bool) -> bool:
    """Return whether the file is binary, or lists numbers as a tensor has them."""
    if path.suffix.lower() in _NO_DATA or not path.is_file():
        return False
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if is_wide else "utf-8", errors="replace").lower()
    if text.count("\0") + text.count("\ufffd") > _BINARY_SHARE * len(text):
        return not head.startswith(_PROGRAMS) and (has_tensor_name or path.suffix.lower() != ".json")
    if has_tensor_name:
        words = set(re.findall("[a-z]+", text)) - {"e", "nan", "inf", "infinity"}
        return not words or len(re.findall(_DECIMAL, text)) >= MANY_NUMBERS
    # Timings and losses are long lists too, but none of them is negative.
    return any(re.search("(?<!e)-", run) for run in _RUN.findall(text))


def refuse_data(path: Path, has_tensor_name: bool) -> None:
    if looks_like_data(path, has_tensor_name):
        raise CacheOracleError(
            f"{path} looks like tensor data, in a format that is not read. Save it as safetensors, npy or bare "
            "elements (as in logits.f32), or leave it out with --ignore."
        )
