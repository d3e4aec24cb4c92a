"""What a user can declare about a foreign dump, by flags or in the pin."""

from dataclasses import dataclass

from cacheoracle.tensors.dtypes import DType
from cacheoracle.tensors.sources import Shape


@dataclass(frozen=True)
class ReadOptions:
    shape: Shape | None = None  # of headerless files
    dtype: DType | None = None  # of files that do not state one
    axes: tuple[str, ...] | None = None  # the order of the stored axes of keys and values
    stage: str | None = None  # of tensors that name none
    ignore: tuple[str, ...] = ()  # globs for files and tensors to leave out
    positions: tuple[int, int | None] | None = (
        None  # the oracle's rows that the dump holds: start, and one past the end
    )
