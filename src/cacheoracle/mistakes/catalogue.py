"""Every mistake that a port of one model can make."""

from cacheoracle.mistakes import attention, config, mlp, norms, precision, residual, rope, weights
from cacheoracle.mistakes.mistake import Mistake, Model

# Where two mistakes fit equally, the one from the earlier family is named first.
FAMILIES = (attention, mlp, residual, norms, rope, weights, precision, config)


def catalogue(model: Model) -> list[Mistake]:
    found: list[Mistake] = [mistake for family in FAMILIES for mistake in family.mistakes(model)]
    return [mistake for mistake in found if mistake.sites or mistake.config]
