"""Each mistake's effect on the reference, kept in a folder so that the next check need not run it again."""

import io
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from blake3 import blake3

from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.forward import Recording
from cacheoracle.reference.editing.structure import Moment

if TYPE_CHECKING:
    from cacheoracle.check.fit import Fit

MOST_BYTES = 1 << 30
_SEAL_BYTES = 32


class Effects:
    """The caller must empty the folder when the model or any code changes. All else is in each file's key."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.reused, self.computed = folder, 0, 0
        self._fit: Fit | None = None
        self._place, self._room = folder, 0

    def recording(self, fit: "Fit", mistake: Mistake, stop: Moment, run: Callable[[], Recording]) -> Recording:
        """Return what `run` returns, as far as the fit observes it. A damaged file is only a missing one."""
        # These runs depend on the engine's own numbers, or end the search early.
        if fit.mistakes or fit.setup.run.inputs or fit.routing.flips or fit.first_bad is not None:
            return run()
        if fit is not self._fit:
            self._open(fit)
        sites = [(site.layer, site.path, site.kind.__name__, site.turn) for site in mistake.sites]
        facts = mistake.id, mistake.text, mistake.params, mistake.value, mistake.config_key, mistake.positions
        key = blake3(repr([self._place.name, facts, sites, stop]).encode()).digest()
        file = self._place / key.hex()[:32]
        plain = {each.name: fit.baseline.arrays[each.name] for each in fit.observations if each.moment <= stop}
        with suppress(OSError):
            stored = file.read_bytes()
            if blake3(content := stored[_SEAL_BYTES:], key=key).digest() == stored[:_SEAL_BYTES]:
                self.reused += 1
                return Recording(plain | dict(np.load(io.BytesIO(content), allow_pickle=False)))
        recording = run()
        self.computed += 1
        if self._room > 0 and plain.keys() <= recording.arrays.keys():
            pairs = ((name, recording.arrays[name], array) for name, array in plain.items())
            changed: dict[str, Any] = {name: new for name, new, old in pairs if not np.array_equal(new, old)}
            np.savez(stream := io.BytesIO(), **changed)
            content = stream.getvalue()
            self._room -= len(content)
            with suppress(OSError):  # a full disk only makes the next check slower
                file.write_bytes(blake3(content, key=key).digest() + content)
        return recording

    def _open(self, fit: "Fit") -> None:
        """Turn to the effects for this prompt, precision and set of tensors, and remove any others."""
        setup, margins = fit.setup, list(fit.routing.margins.values())
        names = [each.name for each in fit.observations]
        facts = setup.editor.tokens, setup.dtype.name, str(setup.run.rounding), setup.run.logit_rows, names, margins
        digest = blake3(repr(facts).encode())
        for name in names:
            digest.update(fit.baseline.arrays[name].tobytes())
        self._fit, self._place = fit, self.folder / digest.hexdigest()[:32]
        self._place.mkdir(parents=True, exist_ok=True)
        for other in set(self.folder.iterdir()) - {self._place}:
            shutil.rmtree(other, ignore_errors=True)
        self._room = MOST_BYTES - sum(file.stat().st_size for file in self._place.iterdir())
