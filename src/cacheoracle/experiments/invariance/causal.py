"""Does a later token change an earlier row?"""

from dataclasses import replace

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.experiments.invariance.checks import Checker, is_rounding
from cacheoracle.experiments.invariance.rows import without_last
from cacheoracle.experiments.invariance.setup import Setup
from cacheoracle.experiments.invariance.tokens import changed
from cacheoracle.judge.result import Result
from cacheoracle.pin.plan import steps_of
from cacheoracle.tensors.dump import Dump

_SHORT_FORWARD = 4


def run(setup: Setup, checker: Checker) -> None:
    prompt, length = setup.prompt, len(setup.prompt)

    def computed(tokens: list[int], width: int) -> Dump:
        """The last `width` tokens share one forward. Both runs have the same shapes, so they take the same kernels."""
        trial = setup.trial().prefill(tokens[:-width]) if width < length else setup.trial()
        return trial.forward(tokens[-width:]).capture().dump()

    longest = min(length, max(*steps_of(length, setup.settings.prefill_step), _SHORT_FORWARD))
    # A mask can be right for an empty cache and wrong at an offset, so a short forward after a prefill is tried too.
    cases = {longest: [1, longest // 2]}
    cases.setdefault(_SHORT_FORWARD, [2])
    for width, counts in cases.items():
        original = computed(prompt, width)
        for count in counts:
            start = length - count
            other = computed(prompt[:start] + changed(prompt[start:], prompt), width)
            name = f"rows before {start} ignore later tokens in a forward of {width}"
            sides = f"other tokens from position {start} on", "the prompt"
            result = checker.judge(without_last(other, count), without_last(original, count))
            # Later tokens decide how many rows each expert gets, and a GPU picks its kernels by that number.
            excused = result.passed or (result.oracle.model_config.has_router and is_rounding(result))
            checker.record(name, _as_leak(result) if not excused and setup.is_steady else result, sides)


def _as_leak(result: Result) -> Result:
    """Only later tokens changed, so the experiment itself shows the cause, whatever the damage looks like."""
    if result.first is None:
        return result
    cause = Cause(
        kinds.CAUSAL_LEAK,
        "pattern",
        tensor=result.first.pair.name,
        summary="Only later tokens changed, and these rows moved.",
        advice="Check the mask, and whatever is pooled over positions, in the layer before it.",
    )
    return replace(result, explanation=Explanation([cause]))
