"""Facts about how a tensor was stored, beyond its dtype and shape."""

from typing import NamedTuple

LARGEST_BLOCK = -1  # as the size of a Hadamard block: the largest power of two that divides the head size


class Quantization(NamedTuple):
    """Quantized keys or values have `bits` for each element, and a scale for each group of elements."""

    bits: int
    group_size: int = 0  # 0 where it is unknown
    decoded_from: str | None = None  # such as "q8_0", where the reader gives floats in place of the codes


class Hints(NamedTuple):
    """Hints say what a file leaves open. A reader sets them, `align` settles them, and none is ever saved."""

    headerless: bool = False  # the file holds bare elements
    shapeless: bool = False  # its shape is flat only because the file gives none
    untyped: bool = False  # it is shown as bytes only because the file gives no dtype
    stored_at: tuple[str, str] | None = None  # the real path of its file or manifest, and its name there
    lone: bool = False  # it is the only array of a file that was given on its own
    file_stem: str = ""  # the path of its file in the dump, without extensions
    spelling: str | None = None  # its name in the file, if that is not its name here
    stack: str | None = None  # such as "kv" or "layers.3.kv", for an array that may hold several layers or both roles
    engine: str | None = None  # the program that wrote it, where the format fixes the order of the axes
    layer_group: int | None = None  # set where the file groups layers by their kind of cache and gives no numbers
    own_window: bool = False  # the engine keeps its own number of rows from before a sliding window
    short_window: bool = False  # it may keep one row less than the window, which is all that the next token reads
    window: int | None = None  # the size of that window, where the file gives it
    step: int | None = None  # which forward it is from, where the file's name says
    rope_layouts: tuple[str, ...] = ()  # the orders of the rotary dims that the engine may have used, the usual first
    hadamard_blocks: tuple[int, ...] = ()  # likewise the block sizes of a Hadamard rotation; 0 for none
