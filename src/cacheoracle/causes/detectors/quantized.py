"""A quantized cache whose codes are right and whose scales or biases are not."""

from collections.abc import Iterator
from dataclasses import replace

from cacheoracle.causes import kinds
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.quantized import Dequantized
from cacheoracle.causes.reading import distance, median
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.text import factor

_ADVICE = (
    "Check the group size, the order of scales and biases, and that a trim, a restore or a growing buffer "
    "moves them with the codes."
)


def wrong_scales(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """The replay reads the native's codes with the oracle's scales and biases."""
    pair = state.pairs[analysis.pair.name]
    native, oracle, name = pair.native, pair.oracle, pair.name.rpartition(".")[0]
    if pair.key.component in ("scales", "biases") and (codes := state.pairs.get(f"{name}.codes")) and codes.equal:
        summary = f"The codes of {name} agree, but its scales or biases are wrong."
        cause = pair.cause(kinds.QUANT_SCALES, "exact", summary, _ADVICE)
        yield Hypothesis(cause, tainted=state.downstream(pair), settled=[pair.name])
    elif isinstance(native, Dequantized) and isinstance(oracle, Dequantized):
        for wrong in [part.pair.name for part in pair.parts[1:] if not part.equal][:1]:
            summary = f"The codes of {pair.name} agree, but its scales or biases {_how(pair, native, oracle)}."
            cause = replace(pair.cause(kinds.QUANT_SCALES, "exact", summary, _ADVICE), tensor=wrong)
            replayed = pair.replaced(native=Dequantized(native.codes, oracle.scales, oracle.biases))
            yield Hypothesis(cause, analysis, {pair: replayed}.get, tainted=state.downstream(pair), settled=[pair.name])


def _how(pair: TensorPair, native: Dequantized, oracle: Dequantized) -> str:
    spans = pair.sample_rows()
    ours, theirs = pair.replaced(native=native.scales, oracle=oracle.scales).numbers(*spans)
    if oracle.biases and distance(*pair.replaced(native=native.scales, oracle=oracle.biases).numbers(*spans)) < 0.05:
        return "have changed places"
    ratio = median(ours[theirs != 0] / theirs[theirs != 0])
    if abs(ratio - 1) > 0.01 and distance(ours, ratio * theirs) < 0.05:
        return f"are wrong: the scales are {factor(ratio)} times the oracle's"
    return "are wrong"
