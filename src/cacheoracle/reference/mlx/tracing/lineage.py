"""Follow one element's bits back through the operations that produced it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cacheoracle.reference.mlx.tracing.feeds import (
    MOVES,
    Feed,
    Index,
    direct_feeds,
    element,
    moved_from,
    non_finite_source,
)
from cacheoracle.reference.mlx.tracing.tape import Node, NodeOutput, Producer
from cacheoracle.tensors.dtypes import DType

NEGATIVE_ZERO, NAN, INFINITY = "-0.0", "NaN", "infinity"


@dataclass(frozen=True)
class Value:
    index: Index
    pattern: int
    dtype: DType

    @property
    def special(self) -> str | None:
        magnitude = self.pattern & (self.dtype.sign_bit - 1)
        if not self.dtype.is_float:
            return None
        if magnitude >= self.dtype.first_non_finite:
            return NAN if magnitude >= self.dtype.first_nan else INFINITY
        return NEGATIVE_ZERO if self.pattern == self.dtype.sign_bit else None


@dataclass
class Step:
    operation: str  # an MLX operation, "parameter", "snapshot", or "unseen" for one that the tape cannot see
    site: str
    value: Value
    operands: list[tuple[str, Value]] = field(default_factory=list)  # each with its role, or its parameter's name
    moves: bool = False  # it does no arithmetic
    first: bool = False  # its value is odd, and no operand was odd in that way


def lineage(start: Producer, value: Value, node_at: Callable[[int], Node]) -> list[Step]:
    """Return the steps in order of execution. They start at the nearest sum, or at a NaN's or infinity's source."""
    steps: list[Step] = []
    producer = start
    while isinstance(producer, NodeOutput):
        node = node_at(producer.node)
        assert node.operands is not None
        if node.name in MOVES:
            feeds = list(filter(None, [moved_from(node, producer.output, value.index)]))
        else:
            feeds = direct_feeds(node, value.index)
        read = {feed: _value(node, feed) for feed in feeds}
        if (
            value.special in (NAN, INFINITY)
            and node.name not in MOVES
            and value.special not in (each.special for each in read.values())
        ):
            term = non_finite_source(node, producer.output, value.index)
            if term and not any((feed.operand, feed.index) == (term.operand, term.index) for feed in read):
                read[term] = _value(node, term)
        operands = [(_role(node, feed), each) for feed, each in read.items()]
        first = value.special is not None and all(each.special != value.special for each in read.values())
        steps.append(Step(node.name, node.site, value, operands, node.name in MOVES, first))
        if not read:
            return steps[::-1]
        feed = _followed(node, value, read)
        producer, value = node.producers[feed.operand], read[feed]
    # What came from an operation that is off the tape may have been odd long before.
    last = Step("parameter", producer, value, first=bool(value.special)) if producer else Step("unseen", "", value)
    return [last, *steps[::-1]]


def _value(node: Node, feed: Feed) -> Value:
    assert node.operands is not None
    return Value(feed.index, *element(node.operands[feed.operand], feed.index))


def _role(node: Node, feed: Feed) -> str:
    producer = node.producers[feed.operand]
    return producer if isinstance(producer, str) else feed.role


def _followed(node: Node, value: Value, read: dict[Feed, Value]) -> Feed:
    """Choose the oldest operand that already had the special value, or else the one that was computed last."""

    def age(feed: Feed) -> int:
        producer = node.producers[feed.operand]
        return producer.node if isinstance(producer, NodeOutput) else -1

    for special in {NAN: (NAN, INFINITY), None: ()}.get(value.special, (value.special,)):
        if carriers := [feed for feed, each in read.items() if each.special == special]:
            return min(carriers, key=age)
    return max(read, key=age)
