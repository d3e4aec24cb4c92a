"""One set of inputs, and all that an operation made of it."""

from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import Array, DType
from cacheoracle.tensors.dump import Dump, Tensor


@dataclass(eq=False)
class Case:
    name: str | None  # its stage in the dump
    inputs: list[Tensor]
    elementwise: bool
    outputs: list[Tensor] = field(default_factory=list)  # the contracts judge the first
    incoming: Tensor | None = None  # the gradient that arrives at the first output
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by input
    after: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)  # which pass, an input, and what it left

    @staticmethod
    def numbers(tensor: Tensor) -> Array:
        with np.errstate(invalid="ignore"):
            return tensor.values().astype(np.float64 if tensor.dtype.is_float else np.int64)

    @property
    def arguments(self) -> list[Array]:
        return [self.numbers(tensor) for tensor in self.inputs]

    @property
    def dtype(self) -> DType:
        """Return the coarsest float among the inputs, which sets the size of rounding errors."""
        return max((tensor.dtype for tensor in self.inputs), key=lambda dtype: dtype.epsilon)

    @property
    def tensors(self) -> list[Tensor]:
        arrived = [self.incoming] if self.incoming and self.gradients else []
        listed = [*self.inputs, *self.outputs, *arrived, *self.gradients.values()]
        return [replace(tensor, stage=self.name) for tensor in listed]


def read_cases(dump: Dump) -> list[Case]:
    """Return a native kernel's cases, one per stage. Whether they are element-wise is for the operation to say."""
    dump = replace(dump, tensors=list(map(_staged, dump.tensors)))
    return [_read_case(dump, stage) for stage in dump.stages]


def _staged(tensor: Tensor) -> Tensor:
    """A plain file has its case in its name: `ties-input.0.npy`."""
    stage, _, name = tensor.name.rpartition("-")
    return replace(tensor, stage=stage, name=name) if stage and tensor.stage is None else tensor


def _read_case(dump: Dump, stage: str | None) -> Case:
    held = {tensor.name: tensor for tensor in dump.tensors if tensor.stage == stage}
    where = f"{dump.label} ({stage})" if stage else dump.label
    for word in ("input", "output", "gradient", "after"):
        if word in held and f"{word}.0" not in held:
            held[f"{word}.0"] = replace(held.pop(word), name=f"{word}.0")
    held = {name: _in_memory(tensor) for name, tensor in held.items()}

    def series(word: str) -> list[Tensor]:
        found: list[Tensor] = []
        while tensor := held.pop(f"{word}.{len(found)}", None):
            found.append(tensor)
        if not found:
            raise CacheOracleError(f"{where} has no tensor {word}.0. Dump the kernel's inputs and outputs together.")
        return found

    case = Case(stage, series("input"), False, series("output"), held.pop("incoming", None))
    for number, tensor in enumerate(case.inputs):
        if gradient := held.pop(f"gradient.{number}", None):
            case.gradients[number] = _shaped_like(gradient, tensor, where)
        if after := held.pop(f"after.{number}", None):
            case.after.append(("kernel", tensor, _shaped_like(after, tensor, where)))
    if held:
        raise CacheOracleError(
            f"{where} holds {next(iter(held))}, which is none of input.N, output.N, incoming, gradient.N and after.N, "
            "with N counted from 0. Rename it, or move it away."
        )
    if bool(case.gradients) != bool(case.incoming):
        raise CacheOracleError(f"{where} needs both `incoming` and gradient.N to check a backward. Dump the other too.")
    if case.incoming:
        _shaped_like(case.incoming, case.outputs[0], where)
    if not case.outputs[0].size or not any(tensor.dtype.is_float for tensor in case.inputs):
        raise CacheOracleError(f"{where} has an empty output, or no float input. There is nothing to check.")
    return case


def _in_memory(tensor: Tensor) -> Tensor:
    return Tensor.of(tensor.name, tensor.measured().bits(), tensor.dtype)


def _shaped_like(tensor: Tensor, model: Tensor, where: str) -> Tensor:
    if tensor.shape != model.shape:
        raise CacheOracleError(
            f"{where}: {tensor.name} has the shape {list(tensor.shape)}, but {model.name} has {list(model.shape)}. "
            "Dump them in the same shape."
        )
    return tensor
