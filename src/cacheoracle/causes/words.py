"""Numbers and lists as the causes' sentences give them."""

import math
from collections.abc import Iterable


def percent(fraction: float) -> str:
    if not math.isfinite(fraction):
        return "an unbounded amount"
    if fraction < 1e-4:
        return f"{fraction:.1e}".replace("e-0", "e-") if fraction else "0"
    return f"{100 * fraction:.2g}%" if fraction < 0.995 else f"{100 * fraction:.3g}%"


def ranges(noun: str, numbers: Iterable[int], most: int = 5) -> str:
    """As in "layers 0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    plural = len(runs) > 1 or any(first != last for first, last in runs)
    return f"{noun}{'s' * plural} {listed}{' and more' * (len(runs) > most)}"
