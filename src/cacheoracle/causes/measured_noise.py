"""The noise as measured with --floor: the oracle's distance from a run of the reference in another precision."""

import math
from dataclasses import replace

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.noise import NoiseLimit, epsilon_of, estimate
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.profile import measure_errors
from cacheoracle.causes.reading import ROW, Span, folded
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import find_dtype
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import STAGES
from cacheoracle.tensors.views import Rows
from cacheoracle.text import percent


class MeasuredNoise:
    def __init__(self, run: Dump, oracle: Dump, layers: int) -> None:
        self._label, self._layers = run.label, layers
        self._config = (oracle if oracle.config else run).model_config
        self._tensors = {(tensor.stage, tensor.name): tensor for tensor in run.tensors if tensor.source}
        # Some models compute in the dtype of their weights, and keep their cache in float32.
        dtypes = (find_dtype(str(dump.provenance.get("dtype"))) for dump in (run, oracle))
        self._epsilon = max((epsilon_of(dtype) for dtype in dtypes if dtype), default=0.0)
        if run.tokens and oracle.tokens and run.tokens != oracle.tokens:
            raise self._refusal("it ran other tokens")
        if not {name for _, name in self._tensors} & {tensor.name for tensor in oracle.tensors}:
            raise self._refusal("it holds the bytes of none of its tensors")

    def limit_for(self, pair: TensorPair, spans: list[Span], estimated: NoiseLimit) -> NoiseLimit:
        """The estimate stands where the run lacks the tensor, or where the engine rounds more coarsely than the run."""
        stages, start = (pair.stored.stage, None, STAGES[0]), pair.stored.start
        run = next(filter(None, (self._tensors.get((stage, pair.name)) for stage in stages)), None)
        if run is None or run.shape != pair.stored.oracle.shape or not run.dtype.is_float:
            return estimated
        source = folded(run.data, pair.stored.position_axis if pair.positional else None)
        own = measure_errors(pair.replaced(native=Rows(source, ROW, [(start, start + pair.rows)])), spans)
        epsilon = max(self._epsilon, pair.step, *map(epsilon_of, own.precisions))
        # A near tie in a router sends rows far away in a correct run too, so only tensors before any router count.
        most = min(th.UNRELATED_FLOOR * estimate(max(epsilon, estimated.epsilon), self._layers), th.MOST_NOISE)
        if own.error > most and not self._config.routes_before(pair.layer):
            raise self._refusal(f"its {pair.name} is {percent(own.error)} away, which no rounding explains")
        if own.error == 0 or epsilon < estimated.epsilon:
            return estimated
        floor = min(own.error * math.sqrt(2), th.MOST_NOISE)  # the engine has as much noise of its own
        limit = min(th.MEASURED_LIMIT * max(floor, estimate(epsilon, 0)), th.MOST_NOISE)
        rows = pair.positions.of_rows(own.rows), own.by_row
        return replace(estimated, epsilon=epsilon, floor=floor, limit=limit, earlier_rows=rows, measured=True)

    def _refusal(self, reason: str) -> CacheOracleError:
        return CacheOracleError(
            f"{self._label} cannot measure the oracle's noise: {reason}. "
            "Dump the same model and prompt with another --dtype than the oracle's, and pass that to --floor."
        )
