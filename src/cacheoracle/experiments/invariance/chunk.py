"""Does chunked prefill equal whole prefill?"""

from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.setup import Setup
from cacheoracle.pin.plan import steps_of
from cacheoracle.tensors.dump import Dump
from cacheoracle.text import some

_SMALL_CHUNK = 3  # odd, and shorter than the usual convolution, whose window then spans several forwards
_MOST_CHUNKS = 16


def run(setup: Setup, checker: Checker) -> None:
    length = len(setup.prompt)

    def prefilled(steps: tuple[int, ...]) -> Dump:
        return setup.trial(setup.reference.empty_like_used()).prefill(setup.prompt, steps).capture().dump()

    if setup.settings.quantized_kv_start:
        checker.note(
            "The cache is quantized after the forward that reaches --quantized-kv-start, so the split matters."
        )
    elif setup.settings.kv_bits:
        checker.note(
            "The cache was quantized from the start. mlx-lm quantizes it after the first forward, "
            "so in its own runs the size of that forward does change the result."
        )
    whole, splits = prefilled((length,)), _splits(length, setup.settings.prefill_step)
    checker.facts["chunks"] = [list(steps) for steps in splits]
    for steps in splits:
        chunks = f"chunks of {some(steps, 4)}"
        checker.compare(f"{chunks} equal one forward", prefilled(steps), whole, (chunks, "one forward"))


def _splits(length: int, asked: int | str | None) -> list[tuple[int, ...]]:
    """Unless it is asked for, no chunk has a single token: that takes the path of `decode`."""
    if len(steps := steps_of(length, asked)) > 1:
        return [steps]
    small = steps_of(length, max(_SMALL_CHUNK, (length // _MOST_CHUNKS) | 1))
    if small[-1] == 1:
        small = (*small[:-2], small[-2] + 1)
    return [(length // 2, length - length // 2), small]
