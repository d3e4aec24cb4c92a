"""Reads a pickle as plain data. It imports and calls nothing: a class, a function or a call is only written down.

Python's own unpickler, even with an allow-list, sets attributes, hashes keys and allocates as the file tells it to.
"""

import pickletools
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Global(NamedTuple):
    name: str  # such as "torch._utils._rebuild_tensor_v2"


@dataclass(eq=False, repr=False)
class PickledObject:
    """A node stands for a container, or for the object that calling `maker` would give."""

    maker: str  # "list" for lists, tuples and sets; "dict"; "persistent" for a reference to data outside the pickle
    arguments: list[Any] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    entries: list[tuple[Any, Any]] = field(default_factory=list)
    state: Any = None


def read_pickle(data: bytes) -> Any:
    """Return nodes, globals, numbers and texts. Raise ValueError if the data is no whole pickle."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each open mark
    memo: dict[int, Any] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # a damaged text may have an invalid escape
            for opcode, argument, _ in pickletools.genops(data):
                name = opcode.name
                if name == "MARK":
                    outer.append(stack)
                    stack = []
                elif pickletools.markobject in opcode.stack_before:
                    marked, stack = stack, outer.pop()
                    _use_marked(name, marked, stack)
                elif name.endswith("PUT") or name == "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                elif name.endswith("GET"):
                    stack.append(memo[argument])  # type: ignore[index]
                else:
                    _step(name, argument, stack)
        return stack.pop()
    except (IndexError, KeyError, AttributeError, TypeError, OverflowError):
        raise ValueError("its opcodes do not fit together") from None


def _use_marked(name: str, marked: list[Any], stack: list[Any]) -> None:
    if name in ("TUPLE", "LIST", "FROZENSET"):
        stack.append(PickledObject("list", items=marked))
    elif name in ("APPENDS", "ADDITEMS"):
        stack[-1].items += marked
    elif name == "SETITEMS":
        stack[-1].entries += zip(marked[::2], marked[1::2], strict=True)
    elif name != "POP_MARK":
        raise ValueError(f"torch.save never writes its opcode {name}")


def _step(name: str, argument: Any, stack: list[Any]) -> None:
    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    if name in _CONSTANTS:
        stack.append(_CONSTANTS[name])
    elif name in _TUPLES or name in ("EMPTY_LIST", "EMPTY_SET"):
        stack.append(PickledObject("list", items=pop(_TUPLES.get(name, 0))))
    elif name == "EMPTY_DICT":
        stack.append(PickledObject("dict"))
    elif name in ("GLOBAL", "STACK_GLOBAL"):
        stack.append(Global(".".join(argument.split(" ") if name == "GLOBAL" else pop(2))))
    elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        maker, arguments, *_ = pop(3 if name == "NEWOBJ_EX" else 2)
        stack.append(PickledObject(maker.name if isinstance(maker, Global) else "object", arguments.items))
    elif name == "BINPERSID":
        stack.append(PickledObject("persistent", stack.pop().items))
    elif name in ("BUILD", "APPEND", "SETITEM"):
        popped = pop(2 if name == "SETITEM" else 1)
        if name == "BUILD":
            stack[-1].state = popped[0]
        else:
            _use_marked(f"{name}S", popped, stack)
    elif name == "POP":
        stack.pop()
    elif any(kind in name for kind in ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTE")):
        stack.append(argument)
    elif name not in ("PROTO", "FRAME", "STOP"):
        raise ValueError(f"torch.save never writes its opcode {name}")
