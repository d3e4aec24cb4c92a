"""The result of `check` for generated tokens alone. They can show a mistake, but they can never rule all out."""

from dataclasses import replace
from typing import Any

from cacheoracle.causes.findings import Explanation
from cacheoracle.check.generated import GeneratedSearch, Score
from cacheoracle.check.result import Candidate, CheckResult
from cacheoracle.check.wording import mistake_cause, sentence
from cacheoracle.compare.context import StateComparison
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Criteria
from cacheoracle.mistakes.catalogue import catalogue
from cacheoracle.mistakes.mistake import Model
from cacheoracle.progress import progress
from cacheoracle.reference.editing.editor import Editor, adapter_for
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT32, DType
from cacheoracle.tensors.dump import Dump
from cacheoracle.text import counted

_ASK = "Dump the engine's logits for the prompt, or its KV cache, and check those."


def check_generated(
    reference: Reference,
    native: Dump,
    prompt: list[int],
    given: tuple[int, ...] | str,
    dtype: DType,
    criteria: Criteria,
) -> CheckResult:
    generated = _ids_of(reference, given) if isinstance(given, str) else list(given)
    reference.check_tokens(generated)
    adapter, config = adapter_for(reference), reference.runtime.config
    # Tokens do not show the engine's precision, and the coarsest usual one accuses the fewest correct engines.
    dtype = BFLOAT16 if dtype == FLOAT32 and not reference.settings.dtype else dtype
    with progress("Running the reference"):
        editor = Editor(adapter, [*prompt, *generated[:-1]])
        search = GeneratedSearch(
            editor, generated, dtype, _tokenizer(reference).decode if isinstance(given, str) else None
        )
    structure = editor.structure
    best = search.run(
        catalogue(Model(structure, ModelConfig(config), config, adapter.with_config, len(editor.tokens), dtype))
    )
    if best is None or best.mistake is None:
        raise CacheOracleError(f"{_why_none(search)} {_ASK}")

    def candidate(score: Score) -> Candidate:
        assert score.mistake is not None and best is not None
        found = Candidate(
            score.mistake.id, sentence(score.mistake, structure), "confirmed" if score is best else "ruled-out"
        )
        if score is not best and not search.is_far_behind(score, best):
            return replace(found, status="too-faint", advice=_ASK)
        unseen = abs(score.total - search.plain.total) < search.lead  # it could be there beside the confirmed one
        return replace(found, status="untested", advice=_ASK) if unseen and score is not best else found

    candidates = [candidate(score) for score in search.ranked]
    alternatives = [{"id": each.id, "mistake": each.mistake} for each in candidates if each.status == "too-faint"]
    cause = mistake_cause(
        best.mistake,
        structure,
        config,
        generated=search.count,
        refused_without=int(search.refused.sum()),
        refused_with=int(search.refusals(best).sum()),
        alternatives=alternatives,
        tell_apart=f"To tell them apart: {_ASK}" if alternatives else None,
    )
    return CheckResult(
        "different",
        native,
        Dump("the reference", [], "model", tokens=prompt, config=reference.config, provenance=reference.provenance),
        criteria,
        [],
        [],
        None,
        StateComparison(0, [], [], []),
        {},
        Explanation([cause]),
        [],
        candidates=candidates,
        precision=dtype.name,
        searched=True,
    )


def _tokenizer(reference: Reference) -> Any:
    tokenizer = getattr(reference.runtime, "tokenizer", None)
    if tokenizer is None:
        raise CacheOracleError("This runtime has no tokenizer for --generated. Put the ids in a generated.json.")
    return tokenizer


def _ids_of(reference: Reference, text: str) -> list[int]:
    """The text continues the prompt, so it gets no chat template and no special tokens."""
    if not (ids := [int(token) for token in _tokenizer(reference).encode(text, add_special_tokens=False)]):
        raise CacheOracleError("--generated gives no token. Pass the text that the engine wrote after the prompt.")
    return ids


def _why_none(search: GeneratedSearch) -> str:
    refused, count = int(search.refused.sum()), counted(search.count, "generated token")
    if not refused:
        return f"The correct model also gives these {count}. That is no pass: many mistakes leave the text as it is."
    start = f"The correct model would not choose {refused} of the {count}"
    if not search.scores:
        return f"{start}, but too few different ones to name a mistake. Generate more tokens, with greedy sampling."
    best = search.ranked[0]
    rivals = [score.mistake for score in (best, *search.rivals(best)) if score.mistake]
    if search.is_far_behind(search.plain, best) and rivals[1:]:
        kinds = ", ".join(list(dict.fromkeys(each.id for each in rivals))[:4])
        return f"{start}, and the text does not tell these mistakes apart: {kinds}."
    return (
        f"{start}, and no mistake in the catalogue gives them. Check that the engine samples greedily (temperature 0, "
        "no repetition penalty), and that it has the same prompt tokens and chat template."
    )
