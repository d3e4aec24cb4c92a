"""Every differing element, streamed to a CSV file."""

import csv
import io
from pathlib import Path

from cacheoracle.compare.stream import differences
from cacheoracle.files import whole_file
from cacheoracle.judge.result import Result
from cacheoracle.progress import progress
from cacheoracle.text import safe

_ROWS_AT_ONCE = 1 << 14


def spreadsheet_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless a quote leads it."""
    return f"'{safe(text)}" if text.lstrip().startswith(("=", "+", "-", "@")) else safe(text)


def write_coordinates(result: Result, path: Path) -> None:
    with whole_file(path) as stream, progress("Writing coordinates", result.differing) as advance:
        stream.write(b"stage,tensor,index,native,oracle\n")
        for pair in (outcome.comparison.pair for outcome in result.unequal if outcome.comparison.elements):
            names = io.StringIO()
            csv.writer(names, lineterminator="").writerow(map(spreadsheet_text, (pair.stage or "", pair.name)))
            prefix, hexadecimal = names.getvalue(), pair.dtype.hex
            for chunk in differences(pair):
                for start in range(0, len(chunk[0]), _ROWS_AT_ONCE):
                    rows = zip(*(column[start : start + _ROWS_AT_ONCE].tolist() for column in chunk), strict=True)
                    lines = (
                        f'{prefix},"{",".join(map(str, index))}",{hexadecimal(a)},{hexadecimal(b)}\n'
                        for index, a, b in rows
                    )
                    stream.write("".join(lines).encode())
                advance(len(chunk[0]))
