"""Record every MLX operation that runs, and which results it takes as operands."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from cacheoracle.reference.calls import Call, around_function, patched
from cacheoracle.reference.mlx.arrays import MxArray, to_bits
from cacheoracle.reference.mlx.compiling import uncompiled

MOST_HELD_BYTES = 1 << 30
_LEAST_HELD_NODES = 64  # `resolved` looks among them for an operand's producer

_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "power",
    "matmul": "matmul",
}
_METHODS = {f"__{side}{short}__": name for short, name in _OPERATORS.items() for side in ("", "r", "i")}
_METHODS |= {"__neg__": "negative", "__abs__": "abs", "__getitem__": "index", "__setitem__": "store"}
_TRANSFORMS = ("eval", "async_eval", "compile", "vjp", "jvp")


class NodeOutput(NamedTuple):
    node: int
    output: int


Producer = NodeOutput | str | None  # an operation's result, a parameter's name, or nothing that the tape saw


class _Operand(NamedTuple):
    number: int


@dataclass(eq=False)
class Node:
    name: str
    site: str  # the module that ran it
    function: Callable[..., Any]
    arguments: Any  # with an _Operand for each array
    options: Any
    producers: list[Producer]
    operands: list[MxArray] | None = None  # both None where the tape has let go of the arrays
    outputs: list[MxArray] | None = None

    def operands_at(self, positions: Sequence[int]) -> list[int]:
        """Return the numbers of the arrays in these positional arguments."""
        found: list[int] = []
        _mapped(
            [self.arguments[at] for at in positions if at < len(self.arguments)],
            _Operand,
            lambda each: found.append(each.number),
        )
        return found

    def replay(self, operands: Sequence[MxArray]) -> list[MxArray]:
        arguments, options = _mapped(
            (self.arguments, self.options), _Operand, lambda each: copy.copy(operands[each.number])
        )
        result = self.function(*arguments, **options)
        return _arrays_in(arguments[0] if self.name == "store" else result)


class Tape:
    """A tape holds the arrays of the last operations up to `until`, as many as fit in MOST_HELD_BYTES."""

    def __init__(self, parameters: Mapping[str, MxArray], until: int | None = None) -> None:
        self.nodes: list[Node] = []
        self.site: Callable[[], str] = lambda: ""
        self._parameters, self._until = parameters, until
        self._names = {id(array): name for name, array in parameters.items()}
        self._results: dict[int, tuple[weakref.ref[MxArray], NodeOutput]] = {}
        self._held: deque[tuple[Node, int]] = deque()
        self._held_bytes = 0

    def producer(self, array: MxArray) -> Producer:
        alive, result = self._results.get(id(array), (None, None))
        return result if alive is not None and alive() is array else self._names.get(id(array))

    def serves(self, number: int) -> bool:
        """Say whether the tape holds this node's arrays, and enough earlier ones to find their producers."""
        node = self.nodes[number]
        sees_all = self.nodes[0].outputs is not None or self._until == number
        return node.operands is not None and (sees_all or None not in node.producers)

    def place(self, array: MxArray) -> NodeOutput:
        """Put an array on the running tape, so that it can be found again."""
        mx.stop_gradient(array)
        return NodeOutput(len(self.nodes) - 1, 0)

    def resolved(self, number: int) -> Node:
        """Return the node, after finding the producers of operands that reached it as new array objects.

        A function under `mx.compile` gets and returns new handles, even where it runs uncompiled. Two live arrays
        that are the same view of the same memory are one.
        """
        node = self.nodes[number]
        for at, operand in enumerate(node.operands or ()):
            if node.producers[at] is None and operand.size:
                alike = (
                    each
                    for each in self._before(number)
                    if (each[1].shape, each[1].dtype) == (operand.shape, operand.dtype)
                )
                memory = _memory(operand)
                node.producers[at] = next((producer for producer, array in alike if _memory(array) == memory), None)
        return node

    def _before(self, number: int) -> Iterator[tuple[Producer, MxArray]]:
        yield from self._parameters.items()
        for earlier in reversed(range(number)):
            yield from ((NodeOutput(earlier, at), array) for at, array in enumerate(self.nodes[earlier].outputs or ()))

    @contextmanager
    def running(self) -> Iterator[None]:
        compiled = type(mx.add)
        methods = {name: name for name, each in vars(mx.array).items() if name[0] != "_" and callable(each)} | _METHODS
        with uncompiled(), ExitStack() as stack:
            for owner in (mx, mx.fast):
                for name, function in list(vars(owner).items()):
                    if isinstance(function, compiled) and name not in _TRANSFORMS:
                        stack.enter_context(around_function(owner, name, partial(self._record, name)))
            stack.enter_context(patched(mx.array, "T", property(lambda array: array.transpose())))
            updater = partial(_Updater, self._record, vars(mx.array)["at"].fget)
            stack.enter_context(patched(mx.array, "at", property(updater)))
            for method, name in methods.items():
                if method in vars(mx.array):
                    stack.enter_context(around_function(mx.array, method, partial(self._record, name)))
            yield

    def _record(self, name: str, call: Call) -> Any:
        operands: list[MxArray] = []
        producers: list[Producer] = []

        def note(array: MxArray) -> _Operand:
            operands.append(copy.copy(array))  # a handle of its own, since the operation may be in place
            producers.append(self.producer(array))
            return _Operand(len(operands) - 1)

        arguments, options = _mapped((call.arguments, dict(call.options)), mx.array, note)
        result = call()
        if not (outputs := _arrays_in(call.arguments[0] if name == "store" else result)):
            return result
        node, number = Node(name, self.site(), call.function, arguments, options, producers), len(self.nodes)
        self.nodes.append(node)
        for at, output in enumerate(outputs):
            self._results[id(output)] = weakref.ref(output), NodeOutput(number, at)
        if self._until is None or number <= self._until:
            self._hold(node, operands, list(map(copy.copy, outputs)))
        return result

    def _hold(self, node: Node, operands: list[MxArray], outputs: list[MxArray]) -> None:
        node.operands, node.outputs = operands, outputs
        self._held.append((node, size := sum(output.nbytes for output in outputs)))
        self._held_bytes += size
        while self._held_bytes > MOST_HELD_BYTES and len(self._held) > _LEAST_HELD_NODES:
            oldest, size = self._held.popleft()
            oldest.operands = oldest.outputs = None
            self._held_bytes -= size


@dataclass
class _Updater:
    """This replaces `array.at`, so that `array.at[place].multiply(factor)` is one operation on the tape."""

    record: Callable[[str, Call], Any]
    original: Callable[[MxArray], Any]
    array: MxArray
    place: Any = None

    def __getitem__(self, place: Any) -> "_Updater":
        return _Updater(self.record, self.original, self.array, place)

    def __getattr__(self, verb: str) -> Callable[[Any], MxArray]:
        original = self.original

        def update(array: MxArray, place: Any, value: Any) -> MxArray:
            return getattr(original(array)[place], verb)(value)

        return lambda value: self.record(f"at.{verb}", Call(update, update, (self.array, self.place, value), {}))


def _memory(array: MxArray) -> tuple[int, tuple[int, ...]]:
    bits, _ = to_bits(array, copy=False)
    return bits.ctypes.data, bits.strides


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, kind, change) for item in value)
    return {key: _mapped(item, kind, change) for key, item in value.items()} if type(value) is dict else value


def _arrays_in(result: Any) -> list[MxArray]:
    return [each for each in (result if isinstance(result, list | tuple) else [result]) if isinstance(each, mx.array)]
