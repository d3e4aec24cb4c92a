"""Does warm equal cold, and does a banked snapshot keep its hash while a borrower writes?"""

from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.setup import Setup
from cacheoracle.experiments.invariance.tokens import further
from cacheoracle.tensors.dump import Dump

_TURN = 5
_REWRITTEN = 2


def run(setup: Setup, checker: Checker) -> None:
    checker.facts.update(bank_policy=str(setup.settings.bank_policy), restore=setup.settings.restore)
    _bank_holds(setup, checker)
    _warm_equals_cold(setup, checker)


def _bank_holds(setup: Setup, checker: Checker) -> None:
    reference, source = setup.reference, setup.prefilled()
    bank = reference.bank(source.cache)

    def look() -> tuple[Dump, Dump]:
        banked = setup.trial(reference.restore(bank, clone=False), setup.prompt)
        return banked.capture().dump(), source.capture(outputs=False).dump()

    before = look()
    borrower = setup.trial(reference.restore(bank), setup.prompt)
    # A borrower that shares only part of the prompt writes over banked rows; one that appends may never touch them.
    checker.facts["rewrote_rows"] = bool(reference.runtime.trim(borrower.cache, _REWRITTEN))
    borrower.decode(further(setup.prompt, _REWRITTEN, shift=1)).forward(further(setup.prompt, _TURN, shift=2))
    for subject, now, then in zip(("the bank", "its source"), look(), before, strict=True):
        sides = f"{subject} after a borrower wrote", f"{subject} before"
        checker.compare(f"{subject} keeps its hashes while a borrower writes", now, then, sides)


def _warm_equals_cold(setup: Setup, checker: Checker) -> None:
    """Nothing reads this bank before its source moves on, because reading would evaluate a lazy snapshot."""
    reference, source = setup.reference, setup.prefilled()
    turn, other_turn = (further(setup.prompt, _TURN, shift) for shift in (0, 1))
    bank = reference.bank(source.cache)
    source.decode(further(setup.prompt, 1, shift=2))
    warm, rival = (setup.trial(reference.restore(bank), setup.prompt) for _ in range(2))
    warm.prefill(turn)
    rival.prefill(other_turn)
    warm.decode(setup.decoded)
    cold = setup.prefilled().prefill(turn).decode(setup.decoded)
    sides = "restored from the bank, beside a second borrower", "never banked"
    checker.compare("warm equals cold", warm.capture("warm").dump(), cold.capture("warm").dump(), sides)
