"""Find which elements of an operation's operands feed one element of its result."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from cacheoracle.reference.calls import is_float
from cacheoracle.reference.mlx.arrays import MxArray, from_bits, to_bits
from cacheoracle.reference.mlx.tracing.tape import Node
from cacheoracle.tensors.bits import is_nan, magnitudes, round_to
from cacheoracle.tensors.dtypes import DType

Index = tuple[int, ...]

# These only move elements. The value is which of their positional arguments hold the data.
MOVES = dict.fromkeys(
    """as_strided broadcast_to concat concatenate contiguous expand_dims flatten flip index moveaxis pad permute_dims
    repeat reshape roll slice split squeeze stack stop_gradient swapaxes take take_along_axis tile transpose unflatten
    depends""".split(),  # noqa: SIM905
    (0,),
) | {"store": (0, 2), "put_along_axis": (0, 2), "slice_update": (0, 1)}
_ELEMENTWISE = frozenset(
    """abs add astype ceil clip cos divide erf exp expm1 floor log log1p log2 logaddexp maximum minimum multiply
    nan_to_num negative power reciprocal round rsqrt sigmoid sign sin sqrt square subtract tanh where""".split()  # noqa: SIM905
)
_ALONG_A_ROW = {"rms_norm": ("input", "gain"), "layer_norm": ("input", "gain", "bias"), "softmax": ("input",)}
_FIRST_TAG = 1 << 20  # above any constant that a move may fill in


@dataclass(frozen=True)
class Feed:
    operand: int
    index: Index
    role: str = "operand"


def element(array: MxArray, index: Index) -> tuple[int, DType]:
    bits, dtype = to_bits(array[index] if index else array)
    return int(bits), dtype


def moved_from(node: Node, output: int, index: Index) -> Feed | None:
    """Find an element's source by replaying the move on coordinates. Return None for a constant, such as padding."""
    assert node.operands is not None
    operands, data = node.operands, node.operands_at(MOVES[node.name])

    def arrives(tags: dict[int, MxArray]) -> int:
        tagged = [
            mx.broadcast_to(tags.get(at, mx.array(0)), each.shape) if at in data else each
            for at, each in enumerate(operands)
        ]
        return int(node.replay(tagged)[output][index].item())

    source = arrives({at: mx.array(_FIRST_TAG + at) for at in data}) - _FIRST_TAG
    if source not in data:
        return None
    shape = operands[source].shape
    coordinates = (mx.arange(size).reshape(-1, *[1] * (len(shape) - axis - 1)) for axis, size in enumerate(shape))
    return Feed(source, tuple(arrives({source: each}) for each in coordinates))


def direct_feeds(node: Node, index: Index) -> list[Feed]:
    """Return the few elements that this one is computed from. For a sum over many, return none."""
    assert node.operands is not None

    def broadcast(operand: int, role: str = "operand") -> Feed:
        assert node.operands is not None
        shape = node.operands[operand].shape
        return Feed(
            operand, tuple(at % size for at, size in zip(index[len(index) - len(shape) :], shape, strict=True)), role
        )

    if node.name == "where" and (condition := node.operands_at([0])):
        chosen = element(node.operands[condition[0]], broadcast(condition[0]).index)[0]
        return [broadcast(operand) for operand in node.operands_at([1 if chosen else 2])]
    if node.name in _ELEMENTWISE:
        return [broadcast(operand) for operand in range(len(node.operands))]
    if node.name.startswith("at."):
        return [Feed(0, index)]
    if node.name == "rope":
        given = dict(zip(("a", "dims"), node.arguments, strict=False)) | node.options
        dims, dim = given["dims"], index[-1]
        partner = dim ^ 1 if given["traditional"] else (dim + dims // 2) % dims
        return [Feed(0, index, "input"), *([Feed(0, (*index[:-1], partner), "partner")] if dim < dims else [])]
    roles = _ALONG_A_ROW.get(node.name, ())
    return [broadcast(operand, role) for at, role in enumerate(roles) for operand in node.operands_at([at])]


def non_finite_source(node: Node, output: int, index: Index) -> Feed | None:
    """Find by bisection a NaN, or else an infinity, in the operands that alone makes this element not finite."""
    assert node.operands is not None
    floats = {at: to_bits(each) for at, each in enumerate(node.operands) if is_float(each)}
    bad = {at: magnitudes(bits, dtype) >= dtype.first_non_finite for at, (bits, dtype) in floats.items()}

    def alone_suffices(operand: int, places: np.ndarray) -> bool:
        assert node.operands is not None
        replaced = list(node.operands)
        for at, (bits, dtype) in floats.items():
            if bad[at].any():
                cleaned = np.where(bad[at], round_to(np.ones(1), dtype)[0], bits)
                if at == operand:
                    cleaned.flat[places] = bits.flat[places]
                replaced[at] = from_bits(cleaned, dtype)
        pattern, dtype = element(node.replay(replaced)[output], index)
        return pattern & (dtype.sign_bit - 1) >= dtype.first_non_finite

    if alone_suffices(-1, np.empty(0, int)):
        return None
    for nans in (True, False):
        for at, (bits, dtype) in floats.items():
            places = np.flatnonzero(bad[at] & (is_nan(bits, dtype) == nans))
            if not (places.size and alone_suffices(at, places)):
                continue
            while places.size > 1:
                front, back = np.array_split(places, 2)
                places = back if not alone_suffices(at, front) and alone_suffices(at, back) else front
            return Feed(at, tuple(map(int, np.unravel_index(places[0], bits.shape))), "one of its terms")
    return None
