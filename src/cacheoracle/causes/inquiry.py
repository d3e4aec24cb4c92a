"""The walk through one stage: find the first tensor above the noise, explain it, undo or fence off that, go on."""

from collections.abc import Callable
from dataclasses import replace

from cacheoracle.causes import bits, history, layout, mixups, quantized, rotation, rounding, ties, unknown, upstream
from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import Exhibit, relative
from cacheoracle.causes.findings import HARMLESS, Cause
from cacheoracle.causes.floor import Allowance
from cacheoracle.causes.noise import Noise
from cacheoracle.causes.scene import MOST_ROWS, Family, Finding, Scene
from cacheoracle.text import counted, percent

# These show in the bits, however small the error.
ROUNDINGS: tuple[Family, ...] = rounding.narrowed, rounding.truncation
# These are proven by a replay, so they can be recognised even in a tensor that an earlier cause has reached.
REPLAYS: tuple[Family, ...] = (
    quantized.quant_scales,
    mixups.kv_swap,
    layout.misplaced,
    mixups.layers,
    history.unwritten_rows,
    history.other_rows,
    rotation.rotation,
)
PATTERNS: tuple[Family, ...] = ties.tie, upstream.by_position, upstream.isolated_events

_MOST_FINDINGS = 24  # each takes a pass over all tensors
_MOST_SURVEYS = 1024
_FAULTS_IN_ONE_TENSOR = 4
_LEAST_SOUND_ROWS = 4


class Inquiry:
    def __init__(self, scene: Scene, noise: Noise, report: Callable[[Cause], None]) -> None:
        self.scene, self.noise, self._report = scene, noise, report
        self.allowances: dict[str, Allowance] = {}
        self.downstream: list[str] = []
        self.origins: dict[str, int] = {}  # the tensors in which causes arose, and from which position
        self._differing = {name for name, each in scene.exhibits.items() if not each.equal}
        self._findings = self._surveys = 0
        self._damage = 0.0  # the largest error that a known cause has left
        self._keys_error: float | None = None

    def run(self) -> None:
        for name in list(self.scene.exhibits):
            for _ in range(_FAULTS_IN_ONE_TENSOR):
                if not self._examine(name):
                    break

    def _examine(self, name: str) -> bool:
        """Whether a finding has changed the tensor, so that it must be examined again."""
        scene = self.scene
        subject = scene.exhibits[name]
        if subject.numeric and not (subject.equal and subject.layer is None):
            scene.floor.meet(subject)
        if subject.numeric and name in self._differing:
            self.allowances[name] = scene.floor.allowance(subject)
        if subject.equal or name in scene.settled:
            if subject.equal and name not in scene.horizons:
                self._clean(subject, 0.0)
            self._damage = max(self._damage, _known_error(subject) if name in scene.settled else 0)
            return False
        if self._findings >= _MOST_FINDINGS:
            self.downstream.append(name)
            return False
        if self._apply(history.unequal_lengths(scene, subject)):
            return True
        if not subject.size or (subject.found and subject.found.differing == 0):
            return False
        if subject.found is None and (subject.parts or scene.budget.spend("comparisons", subject.size)):
            scene.exhibits[name] = subject = subject.compared()
        sound = scene.sound_rows(subject)
        if sound == subject.rows or (subject.found and subject.found.non_finite):
            for finding in bits.special_values(scene, subject):
                self._apply(finding)
        if name in scene.settled or subject.equal:
            return False
        if sound < subject.rows:
            return self._examine_spoiled(subject, sound)
        if not subject.numeric:
            what = f"differs in {counted((subject.found and subject.found.differing) or 1, 'integer')}"
            self._apply(ties.chosen_otherwise(scene, subject) or unknown.unexplained(scene, subject, what))
            return False
        return self._examine_sound(subject)

    def _examine_sound(self, subject: Exhibit) -> bool:
        scene = self.scene
        if self._plainly_noise(subject):
            return False
        reading = self._read(subject)
        self.allowances[subject.name] = reading.allowance
        if self._apply(self._first(ROUNDINGS, reading)) and subject.name in scene.settled:
            return False
        if reading.damage:
            return self._apply(self._explained(reading))
        if self._suspect_keys(reading) and self._apply(rotation.rotation(scene, reading)):
            return True
        self._clean(subject, reading.error, reading)
        self.noise.add(subject, reading.error, reading.allowance, reading)
        return False

    def _explained(self, reading: Reading) -> Finding:
        stray = reading.punctual and len(reading.peaks) <= 2  # no replay moves so little
        finding = None if stray else self._first(REPLAYS, reading)
        if finding is None:
            layer, worse = self.scene.alike(reading)
            reading = layer[0] if worse else reading  # what the layer's tensors share arose first
            finding = self._first(PATTERNS, reading) or unknown.unknown(self.scene, reading)
        if not finding.repaired or finding.spoiled:
            self._damage = max(self._damage, min(reading.error, 2.0))
        return finding

    def _read(self, subject: Exhibit) -> Reading:
        """A sample is widened until it accounts for the largest errors that the comparison saw."""
        scene = self.scene
        self._surveys += 1
        reading = scene.read(subject)
        for more in (scene.worst_bin(subject), [(0, min(subject.rows, MOST_ROWS))]):
            if reading.damage != "unseen":
                break
            reading = scene.closer(reading, more)
        return reading

    def _plainly_noise(self, subject: Exhibit) -> bool:
        """Among thousands of tensors, one whose largest error is too small to hide anything is not read again."""
        found, allowance = subject.found, self.allowances[subject.name]
        if self._surveys < _MOST_SURVEYS or found is None or self.scene.measured:
            return False
        error = _known_error(subject)
        if error > allowance.limit / 2 or found.max_error > 8 * max(error, allowance.epsilon / 2) * found.scale:
            return False
        self._clean(subject, error)
        self.noise.add(subject, error, allowance)
        return True

    def _suspect_keys(self, reading: Reading) -> bool:
        """A slightly wrong rotation stays under the limit, but it makes the keys worse than those before them."""
        subject = reading.exhibit
        if subject.role != "keys" or reading.error < 1.2 * min(reading.allowance.floor, self._keys_error or 1):
            return False
        found = subject.found
        least = max(reading.allowance.floor / 2, 2 * self.scene.floor.angle_error)
        if reading.error < least or (found and found.differing == len(found.elements)):
            return False
        return subject.rows > 3 and self.scene.budget.spend("searches", 1)

    def _examine_spoiled(self, subject: Exhibit, sound: int) -> bool:
        """Downstream of a cause, another one shows in the rows before it, or as a leap in the error."""
        scene, found = self.scene, subject.found
        if not subject.numeric:
            self.downstream.append(subject.name)
            return False
        untouched = found and found.elements and subject.positional and subject.row_of(found.elements[0].index) >= sound
        if untouched:
            scene.floor.record(subject, 0.0)
        elif sound >= _LEAST_SOUND_ROWS and self._surveys < _MOST_SURVEYS:
            self._surveys += 1
            reading = scene.read(subject.leading(sound))
            if reading.damage:
                return self._apply(self._explained(reading))
            scene.floor.record(subject, reading.error, reading.profile)
        error = _known_error(subject)
        leaps = not scene.other_history and error > 3 * max(self._damage, self.allowances[subject.name].limit)
        if leaps and scene.budget.spend("searches", 3):
            limit = max(1.5 * self._damage, self.allowances[subject.name].limit)
            inherited = replace(self.allowances[subject.name], floor=limit / 2, limit=limit, inherited=True)
            reading = scene.read(subject, inherited)
            finding = self._first(REPLAYS, reading)
            if finding is None and subject.layer is None and "routing-event" in scene.known:
                finding = self._beyond_events(reading)
            if self._apply(finding):
                return True
        self._damage = max(self._damage, error)
        self.downstream.append(subject.name)
        return False

    def _beyond_events(self, reading: Reading) -> Finding | None:
        """An isolated event can spread, but it cannot make most of a later tensor far worse than it was itself."""
        errors = reading.profile.by_channel
        if (errors > reading.allowance.limit).mean() < 0.75 or reading.exhibit.size < 64:
            return None
        what = f"is off by {percent(reading.error)} throughout, which is more than the routing event explains"
        return unknown.unexplained(self.scene, reading.exhibit, what)

    def _first(self, families: tuple[Family, ...], reading: Reading) -> Finding | None:
        return next(filter(None, (family(self.scene, reading) for family in families)), None)

    def _clean(self, subject: Exhibit, error: float, reading: Reading | None = None) -> None:
        self.scene.floor.record(subject, error, reading.profile if reading else None)
        self.scene.clean[subject.name] = None
        self.scene.last_clean = subject
        if subject.role == "keys" and error:
            self._keys_error = error

    def _apply(self, finding: Finding | None) -> bool:
        if finding is None:
            return False
        scene = self.scene
        if finding.cause:
            self._report(finding.cause)
            scene.known.add(finding.cause.id)
            scene.other_history |= finding.cause.id in history.OTHER_ROWS
            if finding.cause.id not in HARMLESS:
                self._findings += 1
                self.origins |= dict.fromkeys(finding.settled, finding.cause.params.get("position", 0))
                scene.leniency = 1.5  # nothing can pass any more, and a second cause needs firmer ground
        scene.exhibits.update((each.name, each) for each in finding.repaired)
        scene.settled.update(finding.settled)
        for name, position in finding.spoiled.items():
            scene.horizons[name] = min(position, scene.horizons.get(name, position))
        return True


def _known_error(exhibit: Exhibit) -> float:
    found = exhibit.found
    return relative(found.error_squares, found.scale**2 * exhibit.size) if found else 0.0
