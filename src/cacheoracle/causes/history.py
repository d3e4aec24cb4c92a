"""Caches that hold another past: other tokens, rows too many or too few, other offsets."""

from dataclasses import replace
from typing import Any

import numpy as np

from cacheoracle.causes.damage import GROSS, Reading
from cacheoracle.causes.exhibit import ROW, Exhibit, distance, first_elements, read_numbers
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.scene import Finding, Scene
from cacheoracle.causes.search import nearest_rows
from cacheoracle.compare.context import StateDifference, TokenDifference
from cacheoracle.tensors.views import Rows
from cacheoracle.text import counted, ranges

OTHER_ROWS = {"token-mismatch", "stale-rows", "unwritten-rows"}
_TOKEN_ADVICE = "Compare the token ids: look for a doubled or missing BOS, another chat template or another tokenizer."
_FARTHEST_SHIFT = 256


def other_tokens(tokens: TokenDifference) -> Cause:
    ours, theirs = ("no token" if token is None else f"token {token}" for token in (tokens.a, tokens.b))
    summary = f"At position {tokens.position} the native ran {ours} and the oracle {theirs}."
    return Cause("token-mismatch", "pattern", {"position": tokens.position}, summary=summary, advice=_TOKEN_ADVICE)


def metadata(differences: list[StateDifference], arrays_equal: bool) -> Cause:
    first = differences[0]
    others = f", and {len(differences) - 1:,} more of the state's entries differ" * (len(differences) > 1)
    return Cause(
        "metadata",
        "exact" if arrays_equal else "pattern",
        {"name": first.name, "value": first.a},
        first.stage,
        summary=f"{first.name} is {first.a} in the native and {first.b} in the oracle{others}.",
        advice="The next token will be written or rotated in the wrong place: check what a trim or a restore updates.",
    )


def unequal_lengths(scene: Scene, subject: Exhibit) -> Finding | None:
    if subject.pair.lengths is None or subject.name in scene.horizons or not subject.positional:
        return None
    ours, theirs = subject.pair.lengths
    witness = scene.layer_of(subject)[0]
    if witness.numeric and not (witness.found and witness.found.differing == 0):
        reading = _with_onset(scene, scene.read(witness))
        if (row := _first_gross(reading)) is not None:
            summary = f"The native has {counted(ours, 'row')}, the oracle {theirs:,}; they part at row {row}."
            parted = _finding(scene, subject, row, "token-mismatch", summary, _TOKEN_ADVICE)
            return _shifted(scene, subject, reading, row, ours - theirs) or parted
    row, extra = witness.rows, abs(ours - theirs)
    if ours < theirs:
        summary = f"The native stops {counted(extra, 'row')} short, at position {subject.first + row}."
        advice = "Check that the dump is taken after the last token has been written."
        name, flag = "unwritten-rows", f"--positions {subject.pair.start}:{subject.pair.start + row}" if row else None
    else:
        tail = Rows(witness.uncut[0], ROW, [(row, ours)]) if witness.uncut and witness.width else None
        blank = tail is not None and not first_elements(tail, 1 << 16).any()
        summary = f"The native has {counted(extra, 'more row')} after the oracle's last{', all zero' * blank}."
        advice = "Dump the live rows alone, and check that rejected or spare rows are trimmed."
        name, flag = "unwritten-rows" if blank else "stale-rows", f"--positions 0:{row}" if row else None
    return _finding(scene, subject, row, name, summary, advice, flag=flag)


def other_rows(scene: Scene, reading: Reading) -> Finding | None:
    """The first layer's values depend on nothing but the token, so a wrong row there is another token's."""
    subject = reading.exhibit
    witness = scene.layer_of(subject)[0]
    if not _first_layer(witness) or witness.role != "values" or reading.allowance.inherited:
        return None
    reading = _with_onset(scene, scene.reread(reading, witness))
    row, errors = _first_gross(reading), reading.profile.by_row
    if row is None:
        return None
    rows, later = reading.exhibit.rows, min(row + 8, reading.exhibit.rows - 1)
    moved = [
        *(at - later for at in _nearby(witness, "a", later)),
        *(later - at for at in _nearby(witness, "b", later)),
        *(at - row for at in _nearby(witness, "a", row)),
        *(row - at for at in _nearby(witness, "b", row)),
    ]
    for shift in dict.fromkeys(each for each in moved if each and rows - row - abs(each) >= 2):
        if finding := _shifted(scene, subject, reading, row, shift):
            return finding
    gross, clean = errors > 3 * GROSS, errors <= reading.row_limits
    heads = reading.profile.by_head
    if not (gross | clean).all() or clean.sum() < 1 or heads.min() < heads.max() / 4 or not _whole_row(witness, row):
        return None
    same_tokens = scene.evidence.native.tokens is not None and scene.evidence.oracle.tokens is not None
    where = ranges("position", (subject.first + reading.profile.rows[gross]).tolist())
    summary = f"At {where} the first layer holds the rows of other tokens."
    advice = "Check that rejected drafts and a restored prefix are overwritten." if same_tokens else _TOKEN_ADVICE
    return _finding(scene, subject, row, "stale-rows" if same_tokens else "token-mismatch", summary, advice)


def _whole_row(exhibit: Exhibit, row: int) -> bool:
    a, b = exhibit.numbers((row, row + 1))
    return bool(np.mean(np.abs(a - b) > GROSS * np.abs(b)) > 0.5)


def _nearby(exhibit: Exhibit, side: str, row: int) -> list[int]:
    """Where one side has the other's row, at or after its own place."""
    searched, other = (exhibit.a, exhibit.b) if side == "a" else (exhibit.b, exhibit.a)
    return nearest_rows(
        searched, read_numbers(other, (row, row + 1)), row + 1, min(row + _FARTHEST_SHIFT, exhibit.rows)
    )


def _shifted(scene: Scene, subject: Exhibit, reading: Reading, row: int, shift: int) -> Finding | None:
    """The replay: take `shift` rows out of the native at `row`, or out of the oracle if it is negative."""
    witness = reading.exhibit
    a, b = witness.uncut or (witness.a, witness.b)
    ours, theirs = row + max(shift, 0), row + max(-shift, 0)
    count = min(a.shape[ROW] - ours, b.shape[ROW] - theirs)
    if count < 1:
        return None
    rest = witness.replayed(a=Rows(a, ROW, [(ours, ours + count)]), b=Rows(b, ROW, [(theirs, theirs + count)]))
    after = scene.read(rest, replace(reading.allowance, history=None))
    if after.damage:
        return None
    position, known = subject.first + row, scene.evidence.native.tokens and scene.evidence.oracle.tokens
    stale = shift > 0 and bool(row > 1 or known)
    if shift < 0:
        summary = f"The native lacks {counted(-shift, 'row')} at position {position}; the rest follow, shifted."
    else:
        doubled = row > 0 and distance(read_numbers(a, (row, row + 1)), read_numbers(a, (row - 1, row))) < GROSS
        what = "has its first token twice" if doubled and position == shift == 1 else None
        what = what or f"has {counted(shift, 'extra row')} at position {position}"
        summary = f"The native {what}; without that, the layer's other rows line up."
    advice = "Trim rejected draft tokens from every layer before the next step." if stale else _TOKEN_ADVICE
    name = "stale-rows" if stale else "token-mismatch"
    facts: dict[str, Any] = {"proof": "fit", "params": {"position": position, "rows": shift}, "residual": after.error}
    if shift < 0 and known:
        name, advice = "unwritten-rows", "Both sides ran the same tokens, so look at what the cache evicts or trims."
        facts["flag"] = f"--positions {-shift}:{b.shape[ROW]}" if row == 0 else None
    return _finding(scene, subject, row, name, summary, advice, **facts)


def unwritten_rows(scene: Scene, reading: Reading) -> Finding | None:
    """Whole rows of zeros, where the oracle has values."""
    subject = reading.exhibit
    if not subject.positional and subject.layer is None:
        return None
    reading = _with_onset(scene, reading)
    profile = reading.profile
    blank = (profile.row_oracle > 0) & np.isclose(profile.row_error, profile.row_oracle, rtol=1e-6, atol=0)
    if not blank.any() or (not subject.positional and not blank.all()):
        return None
    row = int(profile.rows[blank.argmax()])
    if read_numbers(subject.a, (row, row + 1)).any():
        return None
    rows = subject.first + profile.rows[blank]
    sampled = profile.rows.size < subject.rows
    where = f"from position {rows[0]}" if sampled else f"at {ranges('position', rows.tolist())}"
    summary = f"The native's {subject.name} is all zero {where if subject.positional else 'throughout'}."
    advice = "Wait for pending writes before the dump is taken, and check the offset at which rows are stored."
    # The replay: with those rows of the oracle set to zero, is the rest noise?
    fits = not (reading.bad_rows & ~blank).any() and not reading.allowance.inherited
    return _finding(scene, subject, row, "unwritten-rows", summary, advice, proof="fit" if fits else "pattern")


def _first_layer(exhibit: Exhibit) -> bool:
    return exhibit.layer == 0 and exhibit.role is not None and not exhibit.name.startswith("mtp.")


def _first_gross(reading: Reading) -> int | None:
    gross = reading.profile.by_row > max(GROSS, 2 * reading.allowance.limit)
    return int(reading.profile.rows[gross.argmax()]) if gross.any() else None


def _with_onset(scene: Scene, reading: Reading) -> Reading:
    return scene.with_onset(reading, max(GROSS, 2 * reading.allowance.limit))


def _finding(scene: Scene, subject: Exhibit, row: int, name: str, summary: str, advice: str, **facts: Any) -> Finding:
    position = subject.first + row
    spoiled = scene.downstream(subject, position) | {each.name: position for each in scene.layer_of(subject)}
    cause = Cause(name, "pattern", {"position": position}, summary=summary, advice=advice, **subject.place())
    return Finding(replace(cause, **facts), spoiled=spoiled)
