"""Put correct runs through the test that the engine has failed, in a model whose routers rounding can tip."""

import math

import numpy as np

from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.estimate import ratio, row_squares
from cacheoracle.diagnose.tensor_fit import TensorFit
from cacheoracle.errors import CacheOracleError
from cacheoracle.progress import progress
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import percent


def require_a_fair_test(fit: TensorFit) -> None:
    """Refuse a verdict if a correct run fails about as badly.

    Not every choice is followed as a near tie: a router may compare a score with a threshold, and the ties of tokens
    that the dump does not show add up.
    """
    moments, bad = fit.editor.structure.site_moments, fit.first_bad
    if not bad or ratio(fit.errors[bad]) > thresholds.GROSS:
        return
    if not any(moments[site]._replace(stage=bad.moment.stage) < bad.moment for site in fit.routing.sites):
        return
    with progress("Testing correct runs likewise"):
        controls = map(fit.of_correct_run, range(thresholds.CONTROL_RUNS))
        if any(each.failed and all(_sizes(fit) < thresholds.LIKE_A_CONTROL * _sizes(each)) for each in controls):
            raise CacheOracleError(
                f"There is no verdict. {bad.label} is {percent(fit.relative_errors[bad])} off, but a correct "
                f"{fit.dtype} run fails about as badly: rounding tips choices in this model that cannot be followed. "
                "Run the engine in float32, with nothing quantized, and dump every row of its cache."
            )


def _sizes(fit: TensorFit) -> Array:
    """Return the ratios of the worst tensor and of the worst row."""
    errors = fit.errors.values()
    return np.array([max(map(ratio, errors)), math.sqrt(max(row_squares(each).max() for each in errors))])
