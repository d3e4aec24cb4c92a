"""Take the reference through a cache's life, and capture it at each stage."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import Ids, Plan, Walk
from cacheoracle.pin.settings import Settings
from cacheoracle.progress import progress
from cacheoracle.reference.capture import Capture
from cacheoracle.reference.entries import fork, leaves
from cacheoracle.reference.logical import Part
from cacheoracle.reference.session import Output, Reference
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import STAGES, TensorKey

DEFAULT_TURN = "Now count backwards."
_TURN_TOKENS = 8


def prefill(source: Settings | Reference, layers: Collection[int] = ()) -> Dump:
    """Prefill the prompt and hash every array. With `layers`, only those layers keep their bytes."""
    reference = _loaded(source)
    cache = _checked_cache(reference, layers)
    plan = Plan(tuple(reference.tokens), reference.steps(reference.tokens))
    output = reference.prefill(plan.tokens, cache, plan.prefill_steps)
    moves_on = reference.settings.policy.uses("lazy")
    taken = reference.capture(cache, STAGES[0], output, layers=layers, final=not moves_on)
    write_once_more(reference, cache, taken, output)
    return reference.dump([taken], plan)


def run(source: Settings | Reference, path: Walk | Plan | None = None, layers: Collection[int] = ()) -> Dump:
    """Run the stages. Without a plan, the model's greedy tokens are used and recorded as the plan."""
    from cacheoracle.reference.reopen import reopen

    runner = _StageRunner(_loaded(source), path or Walk(), layers)
    steps = [runner.cold_prefill, runner.verify, runner.cold, runner.warm]
    with progress("Running the stages", len(runner.stages)) as advance:
        for step in steps[: len(runner.stages)]:
            step()
            advance(1)
        if "reopen" not in runner.stages:
            runner.read_last_snapshot()
            return runner.reference.dump(runner.captures, runner.plan)

        def release() -> None:
            runner.read_last_snapshot()
            if not isinstance(source, Reference):  # the new process loads the weights again, and two may not fit
                del runner.reference.runtime, runner.cache
                runner.reference.backend.free_memory()

        tokens = runner.given.reopen_decoded if runner.given else runner.walk.decode
        taken, fed = reopen(runner.reference, runner.cache, runner.output.greedy[-1], tokens or 0, layers, release)
    return runner.reference.dump([*runner.captures, taken], replace(runner.plan, reopen_decoded=fed))


def decode(reference: Reference, cache: list[Any], first: int, tokens: Ids | int) -> tuple[Ids, list[int], Output]:
    """Feed these tokens, or this many greedy ones from `first` on. Return those fed, those chosen, and the output."""
    fed: list[int] = []
    emitted: list[int] = []
    for step in range(tokens if isinstance(tokens, int) else len(tokens)):
        fed.append([first, *emitted][-1] if isinstance(tokens, int) else tokens[step])
        output = reference.forward(fed[-1:], cache)
        emitted += output.greedy
    return tuple(fed), emitted, output


def capture_stage(
    reference: Reference, cache: list[Any], stage: str, output: Output, emitted: Sequence[int], layers: Collection[int]
) -> Capture:
    taken = reference.capture(cache, stage, output, layers=layers)
    taken.add("next_tokens", Part(reference.token_array(emitted), ("batch", "step")))
    return taken


def write_once_more(reference: Reference, cache: list[Any], taken: Capture, output: Output) -> None:
    """Write to the cache once more, as a server would before its lazy snapshot is read."""
    if taken.has_lazy_snapshot:
        reference.forward(output.greedy[-1:], cache)


class _StageRunner:
    """This runs the stages before `reopen`. Each method takes the cache one stage further, and adds to the plan."""

    plan: Plan
    output: Output
    next_token: int

    def __init__(self, reference: Reference, path: Walk | Plan, layers: Collection[int]) -> None:
        self.reference, self.layers = reference, layers
        self.given = path if isinstance(path, Plan) else None
        if self.given:
            reference.provenance["given_tokens"] = True
        self.walk = path if isinstance(path, Walk) else Walk()
        self.stages = self.given.stages if self.given else STAGES[: STAGES.index(self.walk.until) + 1]
        self.cache = _checked_cache(reference, layers)
        self.captures: list[Capture] = []
        self.turn = self._turn() if "warm" in self.stages else ()
        reference.check_tokens(self.turn)
        if "warm" in self.stages:
            reference.provenance |= {
                "bank_policy": str(reference.settings.bank_policy),
                "restore": reference.settings.restore,
            }

    def cold_prefill(self) -> None:
        tokens = self.given.tokens if self.given else tuple(self.reference.tokens)
        self.plan = Plan(tokens, self.given.prefill_steps if self.given else self.reference.steps(tokens))
        output = self.reference.prefill(tokens, self.cache, self.plan.prefill_steps)
        self._capture("cold-prefill", output, output.greedy)

    def verify(self) -> None:
        given = self.given
        drafts, accepted = (given.drafts or (), given.accepted or 0) if given else (self._drafts(), self.walk.accepted)
        output = self.reference.verify(drafts, accepted, self.cache, given.rollback if given else None)
        self.plan = replace(self.plan, drafts=drafts, accepted=accepted, rollback=output.rollback)
        following = [self.next_token, *output.greedy][accepted]
        self._capture("verify", output, output.greedy)
        self.next_token = following

    def cold(self) -> None:
        tokens = (self.given and self.given.decoded) or self.walk.decode
        fed, emitted, output = decode(self.reference, self.cache, self.next_token, tokens)
        self.plan = replace(self.plan, decoded=fed)
        self._capture("cold", output, emitted)

    def warm(self) -> None:
        bank = self.reference.bank(self.cache)
        self.reference.forward([self.next_token], self.cache)  # the bank must outlive its source's next write
        self.cache = self.reference.restore(bank)
        steps = (self.given and self.given.turn_steps) or self.reference.steps(self.turn)
        first = self.reference.prefill(self.turn, self.cache, steps).greedy
        tokens = (self.given and self.given.warm_decoded) or self.walk.decode
        fed, emitted, output = decode(self.reference, self.cache, first[0], tokens)
        self.plan = replace(self.plan, turn=self.turn, turn_steps=steps, warm_decoded=fed)
        self._capture("warm", output, first + emitted)

    def read_last_snapshot(self) -> None:
        write_once_more(self.reference, self.cache, self.captures[-1], self.output)
        _ = self.captures[-1].tensors

    def _capture(self, stage: str, output: Output, emitted: list[int]) -> None:
        if self.captures:
            _ = self.captures[-1].tensors  # the run has moved on from it
        self.captures.append(capture_stage(self.reference, self.cache, stage, output, emitted, self.layers))
        self.output, self.next_token = output, emitted[-1]

    def _drafts(self) -> Ids:
        """Return the drafts: first the greedy tokens that will be accepted, then tokens that will be rejected."""
        accepted, vocabulary = self.walk.accepted, self.output.logits.shape[-1]
        greedy = [self.next_token]
        if accepted:
            greedy += decode(self.reference, fork(self.cache), self.next_token, accepted)[1]
        size = min(vocabulary, self.reference.vocabulary or vocabulary)
        misses = [(greedy[accepted] + 1 + step) % size for step in range(self.walk.drafts - accepted)]
        return (*greedy[:accepted], *misses)

    def _turn(self) -> Ids:
        turn = self.given.turn if self.given else self.walk.turn
        if turn is None and self.reference.settings.tokens is not None:  # there may be no tokenizer
            return tuple(self.reference.tokens[::-1][:_TURN_TOKENS])
        return turn if isinstance(turn, tuple) else tuple(self.reference.tokenize(turn or DEFAULT_TURN, further=True))


def _loaded(source: Settings | Reference) -> Reference:
    """Open the reference without reading its weights, so that a wrong layer or prompt is refused at once."""
    return source if isinstance(source, Reference) else Reference(source, evaluate=False)


def _checked_cache(reference: Reference, layers: Collection[int]) -> list[Any]:
    cache = reference.make_cache()
    present = {layer for name, _ in leaves(cache) if (layer := TensorKey.of(f"{name}.entry").layer) is not None}
    if absent := sorted(set(layers) - present):
        raise CacheOracleError(
            f"There is no layer {absent[0]} in the cache of {reference.settings.model or 'the built-in model'}: "
            f"it has {len(present)} layers, 0 to {max(present, default=0)}. Correct --layer."
        )
    return cache
