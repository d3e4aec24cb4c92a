"""Run the reference in a second process. Changed code can crash or never end, and then only that process dies."""

import gc
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

from cacheoracle.process import keep_freed_memory
from cacheoracle.reference.child import child_environment
from cacheoracle.reference.editing.editor import CannotRun, Editor, adapter_for
from cacheoracle.reference.editing.overrides import SourceEdit
from cacheoracle.reference.editing.run import Place, Run
from cacheoracle.reference.memory import has_room_for
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import Array

_PATIENCE, _LEAST_SECONDS = 50, 10.0  # a run may take so many times as long as the plain one, or this long
_LOADING_SECONDS = 3600.0
Arrays = dict[Place, Array]


class Worker:
    """The process starts by the first run at the latest, and again after it has died."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._process: subprocess.Popen[bytes] | None = None
        self._base: Run | None = None
        self._is_loading = False
        self.failure: str | None = None  # why no process could load the model
        self.safe: set[SourceEdit] = set()  # these have run there, and may now run here

    def start(self) -> None:
        """Let the process load the model while this one goes on, if there is memory for it."""
        reference = self._editor.adapter.reference
        if self._process or self.failure:
            return
        size = sum(each.nbytes for each in reference.backend.parameters(reference.model).values())
        if not has_room_for(2 * size):
            return
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._base, self._is_loading = None, True
        self._send("load", reference.settings, reference.converted, self._editor.plan)

    def can_run(self) -> bool:
        self.start()
        if not (self._process or self.failure):
            self.failure = "A second process with the model needs more memory than is free."
        return self.failure is None

    def run(self, base: Run, changed: Run, places: Collection[Place]) -> tuple[Arrays, Arrays]:
        """Return these arrays of both runs, neither of which may have edits. `changed` resumes from `base`."""
        try:
            if self.can_run() and base is not self._base:
                self._run_base(base)
        except CannotRun as error:
            self.failure = str(error)
        if self.failure:
            raise CannotRun(self.failure)
        self._send("changed", Run(overrides=changed.overrides, start=changed.start, stop=changed.stop), places)
        return self._plain, self._reply(self._seconds)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None

    def _run_base(self, base: Run) -> None:
        work = self._editor.work  # a verdict must not depend on how often the process died
        if self._is_loading:
            self._is_loading = False
            self._reply(_LOADING_SECONDS)
        started = time.monotonic()
        self._send("base", base)
        self._plain, self._base = self._reply(_LOADING_SECONDS), base
        self._seconds = max(_PATIENCE * (time.monotonic() - started), _LEAST_SECONDS)
        self._editor.work = work

    def _send(self, *request: Any) -> None:
        with suppress(OSError):  # the missing reply shows that the process has died
            self._connection.send(request)

    def _reply(self, seconds: float) -> Arrays:
        with suppress(EOFError, OSError):
            if self._connection.poll(seconds):
                reply, work = self._connection.recv()
                self._editor.work += work + 1
                if isinstance(reply, str):
                    raise CannotRun(reply)
                return dict(reply)
        self.close()
        raise CannotRun("The process that runs changed code died, or did not end.")


class _Server:
    editor: Editor

    def load(self, settings: Any, converted: Any, plan: Any) -> tuple[Arrays, float]:
        self.editor = Editor(adapter_for(Reference(settings, evaluate=False, converted=converted)), plan)
        return {}, 0

    def base(self, run: Run) -> tuple[Arrays, float]:
        self._run = replace(run, resume=(recording := self.editor.run(run)))
        return recording.arrays, 0

    def changed(self, run: Run, places: Collection[Place]) -> tuple[Arrays, float]:
        work = self.editor.work
        arrays = self.editor.run(replace(self._run, overrides=run.overrides, start=run.start, stop=run.stop)).arrays
        return {place: arrays[place] for place in places}, self.editor.work - work


def _serve(connection: Connection) -> None:
    gc.set_threshold(100_000)  # as in the command line, before the framework is imported
    keep_freed_memory()
    server = _Server()
    while True:
        name, *arguments = connection.recv()  # it raises, and ends this process, once the other has gone
        try:
            connection.send(getattr(server, name)(*arguments))
        except Exception as error:
            connection.send((str(error) or type(error).__name__, 1))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
