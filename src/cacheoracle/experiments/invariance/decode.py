"""Does one forward of K tokens equal K steps?"""

from cacheoracle.experiments.invariance.bench import Bench
from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.tokens import further


def run(bench: Bench, checker: Checker) -> None:
    tokens = further(bench.prompt, bench.options.drafts)
    checker.facts["tokens"] = tokens
    together = bench.prefilled().forward(tokens).capture().dump()
    stepwise = bench.prefilled().decode(tokens).capture().dump()
    sides = f"{len(tokens)} steps", f"one forward of {len(tokens)} tokens"
    checker.compare(" equal ".join(sides), stepwise, together, sides)
