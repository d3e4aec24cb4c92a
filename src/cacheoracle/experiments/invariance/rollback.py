"""Do rejected drafts leave a trace?"""

from cacheoracle.experiments.invariance.checks import Checker, is_rounding
from cacheoracle.experiments.invariance.results import Check
from cacheoracle.experiments.invariance.rows import without_last
from cacheoracle.experiments.invariance.setup import Setup
from cacheoracle.experiments.invariance.tokens import changed, further
from cacheoracle.judge.result import Result
from cacheoracle.tensors.dump import Dump


def run(setup: Setup, checker: Checker) -> None:
    # They differ from the tokens decoded afterwards, so that a row which stays behind cannot pass for a new one.
    drafts = further(setup.prompt, setup.options.drafts, shift=1)
    accepted = len(drafts) // 2
    kept, rejected = drafts[:accepted], drafts[accepted:]
    methods = checker.facts["rollback"] = []
    checker.facts.update(drafts=drafts, accepted=accepted)

    def rolled_back(tokens: list[int], count: int) -> Dump:
        trial = setup.prefilled()
        if (method := trial.verify(tokens, count)) not in methods:
            methods.append(method)
        return trial.capture("verify").decode(setup.decoded).capture("cold").dump()

    def never_drafted(tokens: list[int]) -> Dump:
        trial = setup.prefilled().forward(tokens) if tokens else setup.prefilled()
        return trial.capture("verify", outputs=False).decode(setup.decoded).capture("cold").dump()

    sides = f"{len(drafts)} drafts, all rejected", "no drafts"
    checker.compare("rejecting every draft equals drafting none", rolled_back(drafts, 0), never_drafted([]), sides)

    if "trim" not in methods:
        checker.note("This cache cannot be trimmed, so it went back to a copy and replayed the accepted drafts.")

    partly = rolled_back(drafts, accepted)
    others = rolled_back(kept + changed(rejected, setup.prompt), accepted)
    sides = f"{accepted} of {len(drafts)} drafts accepted", "the same, with other drafts rejected"
    checker.compare("it does not matter which drafts were rejected", partly, others, sides)

    name, short = "accepting some drafts equals drafting only those", never_drafted(kept)
    result = checker.judge(partly, short)
    wrong_place = (
        result.state.differences or result.missing or any(each.comparison.pair.lengths for each in result.outcomes)
    )
    if (
        not result.passed
        and not wrong_place
        and "trim" in methods
        and _width_explains(result, setup, checker, drafts, kept)
    ):
        reason = (
            f"The offsets agree, but the accepted rows differ between forwards of {len(drafts)} and of {accepted} "
            "tokens before any rollback. That is a matter for decode and causal."
        )
        checker.add(Check(name, None, reason))
    else:
        checker.record(name, result, (sides[0], "only the accepted drafts"))


def _width_explains(result: Result, setup: Setup, checker: Checker, drafts: list[int], kept: list[int]) -> bool:
    """Where the width of a forward changes only the rounding, as on a GPU, it excuses no more than rounding."""
    wide, narrow = (setup.prefilled().forward(tokens).capture().dump() for tokens in (drafts, kept))
    shared = without_last(wide, len(drafts) - len(kept)), without_last(narrow, 0)
    by_width = checker.judge(*shared)
    return not by_width.passed and (is_rounding(result) or not is_rounding(by_width))
