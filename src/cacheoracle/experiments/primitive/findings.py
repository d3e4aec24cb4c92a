"""What the contracts found. All the elements that fail by one mechanism are one finding."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.tensors.bits import describe
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Dump, Tensor

Contract = Literal["output", "range", "derivative", "inputs", "repeat", "quantization"]


@dataclass(frozen=True)
class ElementBits:
    tensor: str
    index: tuple[int, ...]
    bits: str
    value: str

    @classmethod
    def of(cls, tensor: Tensor, flat: int) -> "ElementBits":
        pattern = int(tensor.bits().ravel()[flat])
        index = tuple(map(int, np.unravel_index(flat, tensor.shape)))
        return cls(tensor.name, index, tensor.dtype.hex(pattern), describe(pattern, tensor.dtype))


@dataclass(frozen=True)
class Example:
    case: str | None
    readings: list[ElementBits]  # the inputs, then the tensor at fault
    expected: float | None
    size: float  # of its inputs, element-wise: the smallest example stands for its finding, or else the earliest


@dataclass(frozen=True)
class ContractFinding:
    id: str
    subject: str  # the tensor at fault
    summary: str
    count: int
    example: Example | None = None
    span: tuple[float, float] | None = None  # the least and greatest magnitude of the first input, element-wise
    note: bool = False  # worth knowing, but no failure


@dataclass
class ContractCheck:
    """A contract holds only if its check judged something and found no failure."""

    contract: Contract
    checked: int = 0
    findings: list[ContractFinding] = field(default_factory=list)
    skipped: str = ""  # why nothing was judged
    remarks: list[str] = field(default_factory=list)

    def add(self, finding: ContractFinding) -> None:
        for at, known in enumerate(self.findings):
            if (known.id, known.subject) == (finding.id, finding.subject):
                smaller = min(known, finding, key=lambda each: each.example.size if each.example else np.inf)
                self.findings[at] = replace(smaller, count=known.count + finding.count)
                return
        self.findings.append(finding)

    def flag(
        self, id: str, summary: str, case: Case, tensor: Tensor, failing: Array, expected: Array, note: bool = False
    ) -> None:
        """Add the elements of `tensor` that the mask `failing` marks, if there are any."""
        places = np.flatnonzero(failing)
        if not places.size:
            return
        beside = [each for each in case.inputs if each.shape == tensor.shape and each.name != tensor.name]
        sizes = sum((np.abs(numbers.ravel()[places]) for numbers in map(case.numbers, beside)), np.zeros(places.size))
        if not case.elementwise:  # one element of an array is no simpler than another, so the plainest error is shown
            sizes = -np.nan_to_num(np.abs(case.numbers(tensor).ravel() - expected.ravel())[places])
        place = int(places[np.argmin(sizes)])
        if tensor.name.startswith("gradient") and case.incoming and case.elementwise:
            beside.append(case.incoming)
        readings = [ElementBits.of(each, place) for each in (*beside, tensor)]
        size = float(sizes.min()) if case.elementwise else 0.0
        span = None
        if case.elementwise:
            first = np.abs(case.numbers(case.inputs[0]).ravel()[places])
            span = float(first.min()), float(first.max())
        example = Example(case.name, readings, float(expected.ravel()[place]), size)
        self.add(ContractFinding(id, tensor.name, summary, places.size, example, span, note))

    @property
    def status(self) -> Literal["holds", "fails", "not checked"]:
        if any(not finding.note for finding in self.findings):
            return "fails"
        return "holds" if self.checked else "not checked"


@dataclass(frozen=True)
class Audit:
    """An audit holds one operation to its contracts."""

    call: str  # such as "mlx.core.power(input.0, 0)"
    cases: list[Case]
    checks: list[ContractCheck]
    dump: Dump
    native: bool = False  # the cases are a native kernel's, and the operation only says what is true

    @property
    def failures(self) -> list[ContractFinding]:
        return [finding for check in self.checks for finding in check.findings if not finding.note]

    @property
    def notes(self) -> list[ContractFinding]:
        return [finding for check in self.checks for finding in check.findings if finding.note]

    @property
    def exit_status(self) -> int:
        return 1 if self.failures else 0
