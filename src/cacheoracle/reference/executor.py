"""Take one cache through the steps of a plan. A step is one forward, and every run of the reference is made of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import Ids, Plan, Walk
from cacheoracle.progress import progress
from cacheoracle.reference.entries import fork
from cacheoracle.reference.session import Output, Reference
from cacheoracle.tensors.names import STAGES

DEFAULT_TURN = "Now count backwards."
_TURN_TOKENS = 8


class PlanStep(NamedTuple):
    stage: int  # its index in STAGES
    number: int  # within the stage
    kind: str  # "prefill", "verify" or "decode"
    start: int  # the position of its first token
    length: int
    rows: int  # the logits of the last so many tokens are wanted


StepRunner = Callable[[PlanStep, Sequence[int], list[Any]], Output]  # it takes the ids and the cache


class Executor:
    """Each step goes through `runner`, which can watch or edit it. By default the model runs as it is."""

    def __init__(self, reference: Reference, cache: list[Any], runner: StepRunner | None = None, start: int = 0):
        self.reference, self.cache, self.position, self._runner = reference, cache, start, runner
        self.plan = Plan((), ())  # what has been fed so far
        self._stage = self._number = 0

    def stages(self, path: Plan | Walk, first: int = 0, rows: int = 1) -> Iterator[tuple[str, list[Output]]]:
        """Yield each stage as it ends, with the outputs from which its next tokens are chosen.

        A walk feeds the model's greedy tokens. The prefill gives the last `rows` rows.
        """
        given, walk = (path, Walk()) if isinstance(path, Plan) else (Plan((), ()), path)
        stages = path.stages if isinstance(path, Plan) else STAGES[: STAGES.index(walk.until) + 1]
        turn = (given.turn or self._turn(walk)) if "warm" in stages else ()
        self.reference.check_tokens(turn)
        outputs: list[Output] = []
        for self._stage, stage in list(enumerate(stages))[first:]:
            self._number, earlier = 0, outputs
            if stage == "cold-prefill":
                tokens = given.tokens or tuple(self.reference.tokens)
                self.plan = Plan(tokens, given.prefill_steps or self.reference.steps(tokens))
                outputs = self.prefill(tokens, self.plan.prefill_steps, rows)
            elif stage == "verify":
                drafts = given.drafts or self._drafts(walk, earlier[-1])
                accepted = walk.accepted if given.accepted is None else given.accepted
                output, rollback = self.verify(drafts, accepted, given.rollback)
                self.plan = replace(self.plan, drafts=drafts, accepted=accepted, rollback=rollback)
                outputs, before_drafts = [output], earlier
            elif stage == "cold":
                following = None if given.decoded else [*before_drafts[-1].greedy, *earlier[-1].greedy][walk.accepted]
                fed, outputs = self.decode(given.decoded or walk.decode, following)
                self.plan = replace(self.plan, decoded=fed)
            elif stage == "warm":
                self._restore(turn[0] if given.turn else earlier[-1].greedy[-1])
                steps = given.turn_steps or self.reference.steps(turn)
                outputs = self.prefill(turn, steps)
                following = None if given.warm_decoded else outputs[-1].greedy[-1]
                fed, decoded = self.decode(given.warm_decoded or walk.decode, following)
                self.plan, outputs = (
                    replace(self.plan, turn=turn, turn_steps=steps, warm_decoded=fed),
                    outputs + decoded,
                )
            else:
                following = None if given.reopen_decoded else earlier[-1].greedy[-1]
                fed, outputs = self.decode(given.reopen_decoded or walk.decode, following)
                self.plan = replace(self.plan, reopen_decoded=fed)
            yield stage, outputs

    def forward(self, kind: str, ids: Sequence[int], rows: int = 1) -> Output:
        step = PlanStep(self._stage, self._number, kind, self.position, len(ids), rows)
        self._number, self.position = self._number + 1, self.position + len(ids)
        if self._runner:
            return self._runner(step, ids, self.cache)
        return self.reference.forward(ids, self.cache, rows, kind)

    def prefill(self, ids: Sequence[int], steps: Sequence[int], rows: int = 1) -> list[Output]:
        """Feed the ids in steps of these lengths. Return the outputs that hold the last `rows` rows."""
        self.reference.memory.check(max(steps), len(ids))
        outputs, end = [], 0
        with progress("Prefilling", len(ids) if steps[1:] else None) as advance:
            for length in steps:
                end += length
                self.reference.memory.check(length, end)  # again, since the cache has grown
                wanted = min(max(rows - (len(ids) - end), 0), length)
                output = self.forward("prefill", ids[end - length : end], wanted)
                outputs += [output] if wanted else []
                advance(length)
        return outputs

    def verify(self, drafts: Sequence[int], accepted: int, rollback: str | None = None) -> tuple[Output, str]:
        """Run all the drafts in one step, then take the cache back to the first `accepted`, and say how.

        It is trimmed where every entry can be. Otherwise it is put back as it was, and the accepted ones are replayed.
        """
        before, start = fork(self.cache), self.position
        output, rejected = self.forward("verify", drafts, len(drafts)), len(drafts) - accepted
        with self.reference.guard("trim the cache of"):
            trimmed = not rejected or (rollback != "replay" and self.reference.runtime.trim(self.cache, rejected))
        if not trimmed:
            if rollback == "trim":
                raise CacheOracleError("The plan rolls back by trim, which this cache cannot do. Make it replay.")
            self.cache[:], self.position = before, start
            if accepted:
                self.forward("verify", drafts[:accepted], 0)
        self.position = start + accepted
        return output, rollback or ("trim" if trimmed else "replay")

    def decode(self, tokens: Ids | int, first: int | None = None) -> tuple[Ids, list[Output]]:
        """Feed these tokens, or this many greedy ones from `first` on. Return those fed, and their outputs."""
        if not isinstance(tokens, int):
            return tokens, [self.forward("decode", [token]) for token in tokens]
        fed, outputs = [int(first or 0)], []
        for _ in range(tokens):
            outputs.append(self.forward("decode", fed[-1:]))
            fed += outputs[-1].greedy
        return tuple(fed[:-1]), outputs

    def _restore(self, token: int) -> None:
        bank = self.reference.bank(self.cache)
        if self._runner is None:  # the bank must outlive its source's next write
            self.reference.forward([token], self.cache)
        self.cache = self.reference.restore(bank)

    def _drafts(self, walk: Walk, prefilled: Output) -> Ids:
        """Return the drafts: first the greedy tokens that will be accepted, then tokens that will be rejected."""
        greedy, vocabulary = prefilled.greedy[-1:], prefilled.logits.shape[-1]
        _, outputs = Executor(self.reference, fork(self.cache)).decode(walk.accepted, greedy[0])
        greedy += [output.greedy[-1] for output in outputs]
        size = min(vocabulary, self.reference.vocabulary or vocabulary)
        return (*greedy[:-1], *((greedy[-1] + 1 + miss) % size for miss in range(walk.drafts - walk.accepted)))

    def _turn(self, walk: Walk) -> Ids:
        if walk.turn is None and self.reference.settings.tokens is not None:  # there may be no tokenizer
            return tuple(self.reference.tokens[::-1][:_TURN_TOKENS])
        if isinstance(walk.turn, tuple):
            return walk.turn
        return tuple(self.reference.tokenize(walk.turn or DEFAULT_TURN, further=True))
