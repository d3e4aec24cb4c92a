"""Audits a conversion: pair the weights, measure each, explain those that do not fit, and compare the settings."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Verdict
from cacheoracle.progress import progress
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.hashes import raw_hash
from cacheoracle.tensors.names import natural_key
from cacheoracle.tensors.sources import CHUNK_ELEMENTS
from cacheoracle.text import counted, percent, some
from cacheoracle.weights.causes import causes_of
from cacheoracle.weights.checkpoint import Checkpoint, StoredWeight
from cacheoracle.weights.closeness import LOST, measure
from cacheoracle.weights.faults import Fingerprint, diagnose
from cacheoracle.weights.pairs import Sanitizer, WeightPair, WeightPairing, pair_folders, with_vocabulary
from cacheoracle.weights.precision import CALIBRATED
from cacheoracle.weights.rescaling import rescaled
from cacheoracle.weights.result import AuditedWeight, ConversionFault, DifferingWeight, WeightAudit
from cacheoracle.weights.settings import ComparedSetting, folder_settings, gguf_settings
from cacheoracle.weights.tokenizer import read_vocabulary, tokenizer_settings

MOST_UNEXPLAINED = 8  # after this many searches in vain, the checkpoint is another model and the rest are only measured
_MISSING = "is missing"


def audit(
    converted: Checkpoint,
    original: Checkpoint,
    sanitizer: Sanitizer,
    *,
    accept_noise: bool = False,
    calibrated: bool = False,
) -> WeightAudit:
    """Compare a converted checkpoint with its original. Raises CacheOracleError where it cannot be judged."""
    found, wanted = read_vocabulary(converted), read_vocabulary(original)
    if converted.kind == "gguf":
        from cacheoracle.weights.llamacpp import pair_gguf

        pairing = pair_gguf(converted, original)
    else:
        pairing = pair_folders(converted, original, sanitizer)
    if not any(pair.converted and pair.converted.size for pair in pairing.pairs):
        raise CacheOracleError(f"{converted.path} and {original.path} have no tensor in common. Check --model.")
    settings = [*_settings(converted, original, pairing), *tokenizer_settings(found, wanted, converted.kind == "gguf")]
    tokens = max(wanted.tokens, default=-1) + 1
    ordered = sorted(pairing.pairs, key=lambda pair: natural_key(pair.name))
    run = _Run({pair.name: replace(with_vocabulary(pair, tokens), calibrated=calibrated) for pair in ordered})
    run.measure_all("Comparing the weights", list(run.pairs))
    run.follow_rescaling(ModelConfig(original.settings).head_dim)
    faults, unplaced = run.explain(pairing.extra)
    faults += [each.fault() for each in settings if each.binding and not each.agrees]
    _refuse_doubt(converted, run, faults, unplaced)

    tensors = list(run.audited.values())
    exact = not any(each.differing for each in tensors)
    verdict: Verdict = "identical" if exact else "within-tolerance"
    if faults or not (exact or accept_noise):
        verdict = "different"
    doubts = (each.fault() for each in settings if not (each.binding or each.agrees))
    warnings = [*run.warnings(), *(f"{each.subject} {each.text}." for each in doubts)]
    notes = run.notes
    if pairing.dropped:
        notes.append(f"The converted model has no use for these tensors of the original: {some(pairing.dropped)}.")
    if unplaced:
        warnings.append(f"The original has nothing for these tensors, which were not judged: {some(unplaced)}.")
    if not (found.tokens and wanted.tokens):
        lacking = converted if wanted.tokens else original
        notes.append(f"No tokenizer could be read from {lacking.path}, so tokens and chat template were not compared.")
    causes = causes_of(faults, tensors)
    keys = list(dict.fromkeys(each.key for each in settings))
    return WeightAudit(verdict, converted, original, tensors, faults, causes, keys, accept_noise, warnings, notes)


def _settings(converted: Checkpoint, original: Checkpoint, pairing: WeightPairing) -> list[ComparedSetting]:
    try:
        if converted.kind == "gguf":
            return list(gguf_settings(converted, original))
        return list(folder_settings(converted, original, pairing.defaults))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CacheOracleError(
            f"{original.path / 'config.json'} or {converted.path} has a setting that makes no sense ({error}). "
            "Check the values of rope_scaling."
        ) from None


class _Run:
    """Holds what is known of each weight. It keeps no array but the fingerprints."""

    def __init__(self, pairs: dict[str, WeightPair]) -> None:
        self.pairs = pairs
        self.audited: dict[str, AuditedWeight] = {}
        self.fingerprints: dict[str, Fingerprint] = {}
        self.unhealthy: dict[str, str] = {}
        self.odd_gains: dict[str, float | None] = {}
        self.notes: list[str] = []

    @property
    def misfits(self) -> list[str]:
        return [name for name, each in self.audited.items() if not each.fits]

    def measure_all(self, label: str, names: list[str]) -> None:
        self.each(label, names, self.measure)

    def each(self, label: str, names: list[str], work: Callable[[WeightPair], None]) -> None:
        sizes = {name: sum(source.size for source in self.pairs[name].sources) for name in names}
        with progress(label, sum(sizes.values())) as advance:
            for name in names:
                work(self.pairs[name])
                advance(sizes[name])

    def measure(self, pair: WeightPair) -> None:
        expected = _expected(pair)
        self.fingerprints[pair.name] = Fingerprint.of(pair, expected)
        if pair.converted is None or (actual := _actual(pair.converted, expected)).shape != expected.shape:
            self.audited[pair.name] = AuditedWeight(pair, False, expected.shape, expected.size)
            return
        found = measure(actual, expected, pair.allowed)
        self.odd_gains[pair.name] = found.odd_gain
        if found.concern:
            self.unhealthy[pair.name] = found.concern
        common = np.result_type(actual, expected)
        a, b = (
            np.ascontiguousarray(each, common).reshape(-1).view(f"u{common.itemsize}") for each in (actual, expected)
        )
        digest = raw_hash([a], on_every_core=True)
        hashes = digest, raw_hash([b], on_every_core=True) if found.differing else digest
        first = _first_difference(a, b, expected.shape) if found.differing else None
        self.audited[pair.name] = AuditedWeight(
            pair, found.fits, expected.shape, found.differing, found.error, found.limit, first, hashes
        )

    def follow_rescaling(self, head_dim: int | None) -> None:
        if not self.misfits:
            return
        with progress("Looking for rescaled channels"):
            changed = rescaled(self.pairs, set(self.misfits), head_dim)
        if changed:
            self.pairs = {name: replace(pair, calibrated=True) for name, pair in (self.pairs | changed).items()}
            self.measure_all("Comparing the rescaled weights", list(dict.fromkeys([*changed, *self.misfits])))
            self.notes.append(f"{counted(len(changed), 'tensor')} were rescaled by channel, as AWQ and SmoothQuant do.")

    def explain(self, extra: list[StoredWeight]) -> tuple[list[ConversionFault], list[str]]:
        """Return a fault for each weight that does not fit, and the converted weights that nothing accounts for."""
        faults: list[ConversionFault] = []
        others = list(self.fingerprints.values())
        # A bias of zeros changes nothing, and GPTQ's libraries write one for every module.
        unplaced = {each.name: each for each in extra if not each.name.endswith(".bias") or each.read().any()}

        def explain(pair: WeightPair) -> None:
            error = self.audited[pair.name].error
            if pair.converted is None:
                faults.append(_missing(pair, unplaced))
            elif error is not None and sum(each.proof == "pattern" for each in faults) >= MOST_UNEXPLAINED:
                faults.append(
                    ConversionFault(kinds.UNKNOWN, "pattern", pair.name, f"is {percent(error)} off", {}, error)
                )
            else:
                expected = _expected(pair)
                faults.append(diagnose(pair, _actual(pair.converted, expected), expected, others))

        self.each("Explaining the differences", self.misfits, explain)
        if 2 * sum(each.proof == "pattern" for each in faults) > len(self.pairs):  # no one tensor is to blame
            faults = [replace(each, cause=kinds.UNKNOWN) if each.proof == "pattern" else each for each in faults]
        return faults, list(unplaced)

    def warnings(self) -> list[str]:
        concerns = dict.fromkeys(self.unhealthy.values())
        groups = {concern: [name for name, each in self.unhealthy.items() if each == concern] for concern in concerns}
        return [f"The original has {concern} in {some(names)}." for concern, names in groups.items()]


def _expected(pair: WeightPair) -> Array:
    try:
        return pair.expected()
    except (IndexError, ValueError) as error:
        raise CacheOracleError(
            f"The original's {some([each.name for each in pair.sources])} cannot be made into {pair.name} ({error}). "
            "Check that its config.json belongs to its weights."
        ) from None


def _actual(weight: StoredWeight, expected: Array) -> Array:
    """Decode a weight. A vector may be stored as a matrix of one row."""
    actual = weight.read()
    return actual.reshape(expected.shape) if actual.shape == (1, *expected.shape) else actual


def _first_difference(a: Array, b: Array, shape: tuple[int, ...]) -> DifferingWeight | None:
    for start in range(0, len(a), CHUNK_ELEMENTS):
        if (differs := a[start : start + CHUNK_ELEMENTS] != b[start : start + CHUNK_ELEMENTS]).any():
            at = start + int(differs.argmax())
            bits = (f"0x{each[at]:0{2 * a.itemsize}x}" for each in (a, b))
            return DifferingWeight(tuple(map(int, np.unravel_index(at, shape))), *bits)
    return None


def _missing(pair: WeightPair, unplaced: dict[str, StoredWeight]) -> ConversionFault:
    """Describe a missing weight. If it is there under another name, take that name off the list."""
    expected = pair.expected()
    for weight in list(unplaced.values()):
        stored = replace(pair, converted=weight).allowed
        if weight.shape == expected.shape and measure(weight.read(), expected, stored).fits:
            del unplaced[weight.name]
            return ConversionFault(
                kinds.WEIGHT_MISSING, "exact", pair.name, f"is stored as {weight.name}, so it is never loaded"
            )
    return ConversionFault(kinds.WEIGHT_MISSING, "exact", pair.name, _MISSING)


def _refuse_doubt(converted: Checkpoint, run: _Run, faults: list[ConversionFault], unplaced: list[str]) -> None:
    """Refuse to judge where an honest converter could account for all that was found."""
    if unplaced and all(each.text == _MISSING for each in faults):
        lacking = f", and lacks {some([each.subject for each in faults])}" if faults else ""
        raise CacheOracleError(
            f"{converted.path} has {some(unplaced)}, for which the original has nothing{lacking}. That layout is "
            "unknown, so the conversion cannot be judged. Check that --model names the model that was converted."
        )
    if not faults and (odd := [name for name, gain in run.odd_gains.items() if gain is not None]):
        stored = run.pairs[odd[0]].allowed
        raise CacheOracleError(
            f"In {converted.path}, {odd[0]} is {run.odd_gains[odd[0]]:.3f} times the original, where {stored.name} "
            f"usually leaves {stored.gains[0]} to {stored.gains[1]}. That format is too coarse to tell a wrong factor "
            "from its own error, so there is no verdict. Audit the file that it was quantized from."
        )
    vague = [each for each in faults if each.cause == kinds.UNKNOWN and (each.error or LOST) < LOST]
    if faults and vague == faults and all(run.pairs[each.subject].allowed.leeway == CALIBRATED for each in vague):
        raise CacheOracleError(
            f"In {converted.path}, {vague[0].subject} {vague[0].text}. No known fault explains that, and calibration "
            "may move weights so far, so they cannot be judged. Compare the two models' logits instead."
        )
    if len(faults) > 1 and all(
        each.proof == "pattern" and _fits_if_calibrated(run.pairs[each.subject]) for each in faults
    ):
        raise CacheOracleError(
            f"{counted(len(faults), 'tensor')} of {converted.path}, such as {faults[0].subject}, are a little further "
            "from the original than rounding explains. If GPTQ, DWQ or a like method made it, pass --calibrated. "
            "If not, it was quantized twice, or from another checkpoint than --model."
        )


def _fits_if_calibrated(pair: WeightPair) -> bool:
    if pair.converted is None or pair.converted.shape != (expected := pair.expected()).shape:
        return False
    return measure(pair.converted.read(), expected, replace(pair, calibrated=True).allowed).fits
