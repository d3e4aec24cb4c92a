"""Does one forward of K tokens equal K steps?"""

from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.setup import Setup
from cacheoracle.experiments.invariance.tokens import further


def run(setup: Setup, checker: Checker) -> None:
    tokens = further(setup.prompt, setup.options.drafts)
    checker.facts["tokens"] = tokens
    together = setup.prefilled().forward(tokens).capture().dump()
    stepwise = setup.prefilled().decode(tokens).capture().dump()
    sides = f"{len(tokens)} steps", f"one forward of {len(tokens)} tokens"
    checker.compare(" equal ".join(sides), stepwise, together, sides)
