"""The verdict that nothing but rounding was found, and what that could have missed."""

from dataclasses import dataclass, field

import numpy as np

from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import Exhibit, middle
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.floor import Allowance
from cacheoracle.text import counted, percent

_BIASED = -0.25  # epsilons: truncation takes 0.35 off every value, and rounding to nearest nothing


@dataclass
class Noise:
    """The tensors that differ by no more than noise."""

    count: int = 0
    sampled: int = 0
    first: Exhibit | None = None
    worst: tuple[float, str] = (0.0, "")
    limits: list[float] = field(default_factory=list)
    row_limit: float = 0.0
    measured: int = 0
    gains: list[float] = field(default_factory=list)

    def add(self, exhibit: Exhibit, error: float, allowance: Allowance, reading: Reading | None = None) -> None:
        self.count += 1
        self.first = self.first or exhibit
        self.worst = max(self.worst, (error, exhibit.name))
        self.limits.append(allowance.limit)
        self.measured += allowance.measured
        self.sampled += reading is None or reading.profile.rows.size < exhibit.rows
        if reading is not None:
            self.row_limit = max(self.row_limit, float(reading.row_limits.max()))
            if exhibit.role and allowance.depth < 4 and exhibit.size >= 1024 and not exhibit.code_bits:
                self.gains.append(reading.profile.gain / reading.profile.precisions[0].epsilon)

    def cause(self) -> Cause | None:
        if self.first is None:
            return None
        if len(self.gains) >= 4 and max(self.gains) < _BIASED / 2 and -1 < middle(np.array(self.gains)) < _BIASED:
            summary = "The errors are of the size of noise, but they lean towards zero in every early layer."
            advice = "A conversion probably drops the low bits: round to nearest, ties to even."
            return Cause("truncation", "pattern", summary=summary, advice=advice, **self.first.place())
        error, name = self.worst
        floor = "measured" if self.measured == self.count else "partly measured" if self.measured else "estimated"
        least, most = percent(self.limits[0]), percent(max(self.limits))
        later = f" ({least} in {self.first.name})" if least != most else ""
        sampled = f" Of {counted(self.sampled, 'tensor')}, only sampled rows were searched for structure." * (
            self.sampled > 0
        )
        return Cause(
            "rounding-noise",
            "pattern",
            summary=f"The error is at most {percent(error)}, in {name}: within the {floor} noise, with no structure "
            "in position, head, dim or sign.",
            advice=f"This could hide a defect of up to {most} of a tensor{later}, or {percent(self.row_limit)} of one "
            f"row.{sampled}",
            residual=error,
            flag="--tolerance noise",
            details={
                "sensitivity": max(self.limits),
                "row_sensitivity": self.row_limit,
                "floor": floor,
                "sampled_tensors": self.sampled,
            },
            **self.first.place(),
        )
