"""Caches that hold another history: other tokens, too many or too few rows, other offsets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.detectors.row_search import nearest_rows
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import ROW, distance, first_elements, read_numbers
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.causes.views import Recomputed
from cacheoracle.compare.context import StateDifference, TokenDifference
from cacheoracle.tensors.dtypes import FLOAT16
from cacheoracle.tensors.views import Rows
from cacheoracle.text import counted, ranges

_TOKEN_ADVICE = "Compare the token ids: look for a doubled or missing BOS, another chat template or another tokenizer."
_FARTHEST_SHIFT = 256


def other_tokens(tokens: TokenDifference) -> Cause:
    ours, theirs = ("no token" if token is None else f"token {token}" for token in (tokens.a, tokens.b))
    summary = f"At position {tokens.position} the native ran {ours} and the oracle {theirs}."
    return Cause(kinds.TOKEN_MISMATCH, "pattern", {"position": tokens.position}, summary=summary, advice=_TOKEN_ADVICE)


def metadata(differences: list[StateDifference], arrays_equal: bool) -> Cause:
    first, *others = differences
    more = f", and {len(others):,} more of the state's entries differ" if others else ""
    summary = f"{first.name} is {first.a} in the native and {first.b} in the oracle{more}."
    advice = "The next token will be written or rotated in the wrong place: check what a trim or a restore updates."
    params = {"name": first.name, "value": first.a}
    return Cause(kinds.METADATA, "exact" if arrays_equal else "pattern", params, first.stage, None, summary, advice)


def unequal_lengths(state: StageState, pair: TensorPair) -> Iterator[Hypothesis]:
    if pair.stored.lengths is None or pair.name in state.tainted_from or not pair.positional:
        return
    (ours, theirs), values = pair.stored.lengths, state.layer_of(pair)[0]
    if values.numeric and not (values.comparison and values.comparison.differing == 0):
        analysis, row = _first_wrong_row(state.analyse(values))
        if row is not None and values.role:
            yield from _shifted(state, pair, analysis, row, ours - theirs)
        if row is not None:
            summary = f"The native has {counted(ours, 'row')}, the oracle {theirs:,}; they first differ at row {row}."
            kind, advice = kinds.TOKEN_MISMATCH, _TOKEN_ADVICE
            if not _may_be_other_tokens(state, pair):
                kind, advice = kinds.UNKNOWN, "Check which rows the engine dumps, and declare them with --positions."
            yield _from_row(state, pair, row, kind, summary, advice)
    row, extra, start = values.rows, abs(ours - theirs), pair.stored.start
    if ours < theirs:
        summary = f"The native stops {counted(extra, 'row')} short, at position {pair.positions.of(row)}."
        advice = "Check that the dump is taken after the last token has been written."
        kind, flag = kinds.UNWRITTEN_ROWS, f"--positions {start}:{start + row}"
    else:
        tail = Rows(values.uncut[0], ROW, [(row, ours)]) if values.uncut and values.width else None
        blank = tail is not None and not first_elements(tail, 1 << 16).any()
        summary = f"The native has {counted(extra, 'more row')} after the oracle's last{', all zero' if blank else ''}."
        advice = "Dump the live rows alone, and check that rejected or spare rows are trimmed."
        kind, flag = kinds.UNWRITTEN_ROWS if blank else kinds.STALE_ROWS, f"--positions 0:{row}"
    yield _from_row(state, pair, row, kind, summary, advice, flag if row else None)


def other_rows(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """The first layer's values depend on nothing but the token, so a wrong row there is another token's."""
    pair, values = analysis.pair, state.layer_of(analysis.pair)[0]
    if values.layer != 0 or values.key.mtp or values.role != "values" or analysis.noise.inherited:
        return
    analysis, row = _first_wrong_row(analysis.of(values))
    if row is None:
        return
    rows, errors, heads = analysis.pair.rows, analysis.profile.by_row, analysis.profile.by_head
    for shift in dict.fromkeys([*_shifts(values, min(row + 8, rows - 1)), *_shifts(values, row)]):
        if rows - row - abs(shift) >= 2:
            yield from _shifted(state, pair, analysis, row, shift)
    gross, clean = errors > th.OTHER_TOKEN * th.GROSS, errors <= analysis.row_limits
    native, oracle = values.numbers((row, row + 1))
    whole_row = np.mean(np.abs(native - oracle) > th.GROSS * np.abs(oracle)) > th.OTHER_TOKEN_ELEMENTS
    if (gross | clean).all() and clean.any() and heads.min() >= heads.max() / th.UNEVEN_HEADS and whole_row:
        where = ranges("position", analysis.positions[gross].tolist())
        summary = f"At {where} the first layer holds the rows of other tokens."
        advice = "Check that rejected drafts and a restored prefix are overwritten."
        kind, advice = (
            (kinds.TOKEN_MISMATCH, _TOKEN_ADVICE) if _may_be_other_tokens(state, pair) else (kinds.STALE_ROWS, advice)
        )
        yield _from_row(state, pair, row, kind, summary, advice)


def unwritten_rows(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """Find whole rows of zeros where the oracle has values. The replay sets them to zero in the oracle too."""
    pair = analysis.pair
    if not pair.positional and pair.layer is None:
        return
    analysis, _ = _first_wrong_row(analysis)
    profile, positions = analysis.profile, analysis.positions
    blank = (profile.row_oracle > 0) & np.isclose(profile.row_error, profile.row_oracle, rtol=1e-6, atol=0)
    if not (blank.any() if pair.positional else blank.all()):
        return
    first, last = profile.rows[blank][[0, -1]].tolist()
    if read_numbers(pair.native, (first, first + 1)).any():
        return
    listed = ranges("position", positions[blank].tolist())
    where = f"from position {positions[blank][0]}" if analysis.is_sampled else f"at {listed}"
    summary = f"The native's {pair.name} is all zero {where if pair.positional else 'throughout'}."
    advice = "Wait for pending writes before the dump is taken, and check the offset at which rows are stored."
    # A norm that overflows gives zeros too, but for single tokens, and seldom as early as in the first layer.
    one_run = blank[blank.argmax() :][: blank.sum()].all() and (last > first or last == pair.rows - 1)
    kind, first_layer = kinds.UNWRITTEN_ROWS, pair.layer == 0 and not pair.key.mtp
    if not (one_run and first_layer):
        unwritten = one_run or (first_layer and profile.precisions[0] != FLOAT16)
        overflow = "Look for a norm before it whose sum of squares overflows, as it does in float16 from values of 256."
        kind, advice = (kind, f"{advice} {overflow}") if unwritten else (kinds.ISOLATED_ROWS, overflow)
    shown = _from_row(state, pair, first, kind, summary, advice)
    if one_run and first_layer:
        zeroed = Recomputed(pair.oracle, lambda x, rows: np.where(((rows >= first) & (rows <= last))[:, None], 0, x))
        yield _tested(shown, analysis, pair.replaced(oracle=zeroed))
    yield shown


def _shifts(pair: TensorPair, row: int) -> Iterator[int]:
    """Yield how much later the native has the oracle's row. Where the oracle has it later, the shift is negative."""
    for searched, other, sign in ((pair.native, pair.oracle, 1), (pair.oracle, pair.native, -1)):
        probe, stop = read_numbers(other, (row, row + 1)), min(row + _FARTHEST_SHIFT, pair.rows)
        yield from (sign * (at - row) for at in nearest_rows(searched, probe, row + 1, stop))


def _shifted(
    state: StageState, pair: TensorPair, analysis: ErrorAnalysis, row: int, shift: int
) -> Iterator[Hypothesis]:
    """The replay takes `shift` rows out of the native at `row`, or out of the oracle if `shift` is negative."""
    values, position, flag = analysis.pair, pair.positions.of(row), None
    native, oracle = values.uncut or (values.native, values.oracle)
    ours, theirs = row + max(shift, 0), row + max(-shift, 0)
    if (count := min(native.shape[ROW] - ours, oracle.shape[ROW] - theirs)) < 1:
        return
    kind, advice = kinds.TOKEN_MISMATCH, _TOKEN_ADVICE
    if shift < 0:
        summary = f"The native lacks {counted(-shift, 'row')} at position {position}; the rest follow, shifted."
        if not _may_be_other_tokens(state, pair) or (row == 0 and _keys_line_up(state, pair, -shift)):
            kind, flag = kinds.UNWRITTEN_ROWS, f"--positions {-shift}:{oracle.shape[ROW]}" if row == 0 else None
            advice = "The rows that it has are right, so look at what the cache evicts or trims."
    else:
        twice = (
            row == position == shift == 1 and distance(*(read_numbers(native, (x, x + 1)) for x in (1, 0))) < th.GROSS
        )
        what = "its first token twice" if twice else f"{counted(shift, 'extra row')} at position {position}"
        summary = f"The native has {what}; without that, the layer's other rows line up."
        if row > 1 or not _may_be_other_tokens(state, pair):
            kind, advice = kinds.STALE_ROWS, "Trim rejected draft tokens from every layer before the next step."
    rest = state.analyse(values.cut(row + count, row), replace(analysis.noise, earlier_rows=None))
    sides = Rows(native, ROW, [(ours, ours + count)]), Rows(oracle, ROW, [(theirs, theirs + count)])
    shown = _from_row(state, pair, row, kind, summary, advice, flag, rows=shift)
    yield _tested(shown, rest, rest.pair.replaced(native=sides[0], oracle=sides[1]))


def _may_be_other_tokens(state: StageState, pair: TensorPair) -> bool:
    """Other tokens would show in the token lists, and in the first keys and values that are compared."""
    known = state.inputs.native.tokens and state.inputs.oracle.tokens
    return not known and next(iter(state.caches), None) == pair.cache


def _keys_line_up(state: StageState, pair: TensorPair, missing: int) -> bool:
    """Whether the deepest keys of this length match after the shift. Fewer tokens would have changed them."""
    alike = (each for each in state.pairs.values() if each.stored.lengths == pair.stored.lengths and each.numeric)
    for keys in [each for each in alike if each.role == "keys" and each.size][-1:]:
        native, oracle = keys.uncut or (keys.native, keys.oracle)
        if (count := min(native.shape[ROW], oracle.shape[ROW] - missing, 8)) > 0:
            return (
                distance(read_numbers(native, (0, count)), read_numbers(oracle, (missing, missing + count))) < th.GROSS
            )
    return False


def _first_wrong_row(analysis: ErrorAnalysis) -> tuple[ErrorAnalysis, int | None]:
    """Return the first row that is grossly wrong, and an analysis whose sample holds it."""
    least = max(th.GROSS, th.WRONG_ROW * analysis.noise.limit)
    profile = (analysis := analysis.with_onset(least)).profile
    return analysis, next(iter(profile.rows[profile.by_row > least].tolist()), None)


def _from_row(
    state: StageState,
    pair: TensorPair,
    row: int,
    kind: str,
    summary: str,
    advice: str,
    flag: str | None = None,
    **params: int,
) -> Hypothesis:
    position = pair.positions.of(row)
    tainted = state.downstream(pair, position) | {each.name: position for each in state.layer_of(pair)}
    cause = pair.cause(kind, "pattern", summary, advice, position=position, **params)
    return Hypothesis(replace(cause, flag=flag), tainted=tainted)


def _tested(shown: Hypothesis, before: ErrorAnalysis, replayed: TensorPair) -> Hypothesis:
    cause = replace(shown.cause, proof="fit")
    return replace(shown, cause=cause, tested_on=before, replay=lambda _: replayed, fitted_numbers=2)
