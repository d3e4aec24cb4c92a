"""The noise floor as measured: the oracle against a run of the reference in another precision."""

import math
from dataclasses import replace

from cacheoracle.causes.exhibit import ROW, Exhibit, Span, folded
from cacheoracle.causes.floor import Allowance, epsilon_of, estimate
from cacheoracle.causes.profile import survey
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.views import Rows

_MARGIN = 2.5
_UNRELATED = 20  # times the estimate


class MeasuredFloor:
    def __init__(self, dump: Dump, oracle: Dump, layers: int) -> None:
        self._label, self._layers = dump.label, layers
        self._tensors = {(each.stage, each.name): each for each in dump.tensors if each.source}
        if dump.tokens and oracle.tokens and dump.tokens != oracle.tokens:
            raise self._refusal("it ran other tokens")
        if not {name for _, name in self._tensors} & {each.name for each in oracle.tensors}:
            raise self._refusal("it holds the bytes of none of its tensors")

    def applied(self, estimated: Allowance, exhibit: Exhibit, spans: list[Span]) -> Allowance:
        """The estimate stands where there is nothing to measure with, or where the engine rounds more coarsely."""
        stages = exhibit.pair.stage, None, "cold-prefill"
        run = next(filter(None, (self._tensors.get((stage, exhibit.name)) for stage in stages)), None)
        if run is None or run.shape != exhibit.pair.oracle.shape or not run.dtype.is_float:
            return estimated
        source = folded(run.data, exhibit.pair.position_axis if exhibit.positional else None)
        start = exhibit.pair.start
        own = survey(exhibit.replayed(a=Rows(source, ROW, [(start, start + exhibit.rows)])), spans)
        epsilon = max(map(epsilon_of, own.precisions))
        if own.error > min(_UNRELATED * estimate(max(epsilon, estimated.epsilon), self._layers), 0.5):
            raise self._refusal(f"its {exhibit.name} is {own.error:.0%} away, which no rounding explains")
        if own.error == 0 or epsilon < estimated.epsilon:
            return estimated
        floor = own.error * math.sqrt(2)  # the engine has noise of its own, as large as the oracle's
        limit = min(max(_MARGIN * floor, estimate(epsilon, 0) * _MARGIN), 0.5)
        history = exhibit.first + own.rows, own.by_row
        return replace(estimated, epsilon=epsilon, floor=floor, limit=limit, history=history, measured=True)

    def _refusal(self, reason: str) -> CacheOracleError:
        return CacheOracleError(
            f"{self._label} cannot measure the oracle's noise: {reason}. "
            "Dump the same model and prompt with --dtype float32, and pass that to --floor."
        )
