"""`check --server`: find out which server it is, compare its tokens, and judge its replies."""

import statistics
from dataclasses import asdict, replace
from pathlib import Path

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.diagnose.budget import SearchBudget
from cacheoracle.diagnose.inputs import EngineOutput
from cacheoracle.diagnose.result import CheckResult, Suspect
from cacheoracle.diagnose.run import CheckOptions, OutputChecker, output_checker
from cacheoracle.diagnose.top_check import TopSetup, require_enough, without_numbers
from cacheoracle.engines.keeping import option_flags
from cacheoracle.engines.options import Driving
from cacheoracle.engines.plans import EDGE
from cacheoracle.engines.result import DrivenResult
from cacheoracle.engines.servers.connection import Connection
from cacheoracle.engines.servers.dialects import Dialect, identify
from cacheoracle.engines.servers.keeping import keep_request
from cacheoracle.engines.servers.repeats import repeat_notes
from cacheoracle.engines.servers.search import Failure, RequestSearch
from cacheoracle.engines.servers.server import OtherTokens, Server
from cacheoracle.engines.servers.tokenization import Tokenization
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import combine_verdicts
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.editing.editor import adapter_for
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import dtype_named
from cacheoracle.tensors.dump import Dump


def check_server(
    url: str,
    settings: Settings,
    options: CheckOptions,
    *,
    timeout: float | None = None,
    max_tokens: int | None = None,
    keep: Path | None = None,
) -> DrivenResult:
    """`timeout` is that of each request, in seconds."""
    dialect = identify(Connection(url, timeout))
    dialect.template_args = dict(settings.template_args)
    with output_checker(settings, options) as checker:
        if checker.audit is not None and checker.audit.faults:
            return DrivenResult.of(checker(EngineOutput(Dump(dialect.connection.url, [])), options))
        result, failure = _check(dialect, checker, options, max_tokens)
    native, details = replace(result.native, provenance={"runtime": dialect.name}), {"server": dialect.name}
    result = checker.with_audit(replace(result, native=native, details=details | result.details), options)
    if failure is None:
        return result
    flags = ["--server", url, *option_flags(settings, options)]
    flags += ["--timeout", f"{timeout:g}"] if timeout else []
    flags += ["--max-tokens", str(max_tokens)] if max_tokens else []
    try:
        folder, command = keep_request(keep or Driving.keep, failure, flags)
    except CacheOracleError as error:  # the verdict stands without it
        return replace(result, warnings=[f"The failing request was not kept. {error}", *result.warnings])
    return replace(result, kept=folder, repeat=command)


def _check(
    dialect: Dialect, checker: OutputChecker, options: CheckOptions, max_tokens: int | None
) -> tuple[DrivenResult, Failure | None]:
    settings = checker.settings
    # Without tokens in its settings, the model's tokenizer is downloaded too.
    reference = Reference.for_any_dtype(replace(settings, tokens=None), checker.folder)
    prompt = (settings.tokens or tuple(reference.tokens)) if options.prompt_is_given else None
    reference.check_tokens(prompt or ())
    dtype, budget = dtype_named(settings.dtype) if settings.dtype else None, SearchBudget(options.seconds)
    setup = TopSetup(adapter_for(reference), options.criteria, checker.approximation, budget, dtype, options.on_located)
    server = Server(dialect, reference)
    tokenization, search = Tokenization(server, settings), RequestSearch(server, setup, max_tokens, prompt)
    tokenization.compare_ids()

    def unjudged(cause: Cause) -> tuple[DrivenResult, None]:
        result = DrivenResult.of(without_numbers(Dump(server.label, []), setup, [cause]), runs=len(server.requests))
        return _with_first(result, tokenization.causes), None

    is_declared = options.weights or options.weight_format or any("quantization" in key for key in reference.config)
    if dialect.quantization and not is_declared:
        summary = f"The server runs quantized weights ({dialect.quantization}), so its numbers were not judged."
        advice = "Pass its GGUF file as --weights. The reference then runs the same numbers."
        return unjudged(Cause(kinds.WEIGHT_PRECISION, "pattern", summary=summary, advice=advice))
    try:
        failure = search.run()
    except OtherTokens as other:
        return unjudged(other.cause)
    if not dialect.takes_ids:
        noise = statistics.median(search.clean[0].check.noise.values()) if search.clean else None
        tokenization.compare_replies(noise, search.trimmed)
    if failure:
        result = DrivenResult.of(failure.result, smallest=failure.smallest, takes=failure.takes)
    else:
        result = DrivenResult.of(_combined(search, tokenization.gaps))
    result = replace(
        _with_first(result, tokenization.causes),
        runs=len(server.requests),
        notes=[*repeat_notes(search.repeats), *result.notes],
        warnings=[*result.warnings, *search.warnings],
        details={"repeats": [asdict(each) for each in search.repeats]},
    )
    return result, failure


def _combined(search: RequestSearch, gaps: list[str]) -> CheckResult:
    """The mistakes were tried on the first request, and the noisiest request gives the bound."""
    results, tops = search.results, [each.answer.top for each in search.clean]
    rows = [row for top in tops for row in top.listed]
    first, verdict = results[0], combine_verdicts(each.verdict for each in results)
    if verdict != "different":
        require_enough(tops[0])
    noisiest = max((each.causes[0] for each in results), key=lambda cause: cause.details["sensitivity"])
    summary = f"{noisiest.summary} That is the noisiest of {len(tops)} replies, with {len(rows):,} rows in all."
    stages = ["cold-prefill", "cold", *(["warm"] if search.was_warm else [])]
    if not any(row.position >= top.prompt_length for top in tops for row in top.listed):
        stages.remove("cold")
        gaps = [*gaps, "decoding, for which the server gave no log-probabilities"]
    coverage = max((each.coverage for each in results if each.coverage), key=lambda each: each.positions)
    if coverage.positions <= EDGE:
        gaps = [*gaps, f"more than {coverage.positions:,} tokens, for which the context or --max-tokens is too small"]
    if not search.was_warm:
        gaps = [*gaps, "a cached prefix, since the server reused none"]
    unseen = list(dict.fromkeys([*coverage.not_reached, *search.gaps, *gaps]))
    bound = None if unseen or coverage.not_recognised else noisiest.details["sensitivity"]
    return replace(
        first,
        verdict=verdict,
        outcomes=[outcome for each in results for outcome in each.outcomes],
        explanation=replace(first.explanation, causes=[replace(noisiest, summary=summary)]),
        coverage=replace(coverage, stages=stages, not_reached=unseen, bound=bound),
        notes=list(dict.fromkeys(note for each in results for note in each.notes)),
    )


def _with_first(result: DrivenResult, mismatches: list[Cause]) -> DrivenResult:
    """Other tokens come before the model. They are one cause, which the first difference stands for."""
    if not mismatches:
        return result
    others = [each for each in result.causes if each.id not in (kinds.ROUNDING_NOISE, kinds.TOKEN_MISMATCH)]
    is_right = [each.id for each in result.causes] == [kinds.ROUNDING_NOISE]
    notes = ["On the original's tokens, the server's model differs only by rounding."] if is_right else []
    cause = replace(mismatches[0], details=mismatches[0].details | {"more": [each.summary for each in mismatches[1:]]})
    return replace(
        result,
        verdict="different",
        explanation=replace(result.explanation, causes=[cause, *others], notes=[*notes, *result.explanation.notes]),
        suspects=result.suspects or [Suspect(None, [])],
        coverage=None,
    )
