"""Threads for streaming work. NumPy, BLAKE3 and file reads release the interpreter's lock, so threads do scale."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

Piece = TypeVar("Piece")
Partial = TypeVar("Partial")

MOST_THREADS = 6  # each holds a few chunks, so this also bounds the memory
LEAST_SHARED_BYTES = 1 << 20  # on less, threads spend more on the lock than they gain


class _Turns:
    """This lets numbered steps run one at a time, in the order of their numbers."""

    def __init__(self) -> None:
        self._next = 0
        self._changed = threading.Condition()

    def wait_for(self, number: int, stop: threading.Event) -> bool:
        """Return False if the work was stopped first."""
        with self._changed:
            while self._next != number and not stop.is_set():
                self._changed.wait(0.05)  # wakes by itself, since the thread before it may have failed
            return self._next == number

    def pass_on(self) -> None:
        with self._changed:
            self._next += 1
            self._changed.notify_all()


class Job(ABC, Generic[Piece, Partial]):
    """A job's pieces can be scanned in any order and on any thread, but are merged in order, as a hash needs."""

    def __init__(self, pieces: Iterable[Piece], nbytes: int) -> None:
        self.nbytes = nbytes
        self.pieces = enumerate(pieces)

    @abstractmethod
    def scan(self, piece: Piece) -> Partial: ...

    @abstractmethod
    def merge(self, partial: Partial) -> Callable[[], None] | None:
        """It may return further work, which also runs in order, but beside the merge of the next piece."""

    def work_alone(self) -> None:
        for _, piece in self.pieces:
            if further := self.merge(self.scan(piece)):
                further()


class _SharedJob:
    def __init__(self, job: Job[Any, Any]) -> None:
        self._job = job
        self._issue = threading.Lock()
        self._merges, self._further = _Turns(), _Turns()

    def work(self, stop: threading.Event) -> None:
        """Take pieces until none is left. Several threads may do so at once."""
        while not stop.is_set():
            with self._issue:
                number, piece = next(self._job.pieces, (None, None))
            if number is None:
                return
            partial = self._job.scan(piece)
            if not self._merges.wait_for(number, stop):
                return
            further = self._job.merge(partial)
            self._merges.pass_on()
            if not self._further.wait_for(number, stop):
                return
            if further:
                further()
            self._further.pass_on()


def complete(jobs: Sequence[Job[Any, Any]]) -> None:
    """Each thread takes whole jobs while there are any, and then helps with those that are still running."""
    stop = threading.Event()
    large = [_SharedJob(job) for job in jobs if job.nbytes >= LEAST_SHARED_BYTES]
    unstarted = iter(large)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for job in unstarted:
                job.work(stop)
            for job in large:
                job.work(stop)
        except BaseException as error:
            errors.append(error)
            stop.set()

    for job in jobs:
        if job.nbytes < LEAST_SHARED_BYTES:
            job.work_alone()
    if large:
        _keep_freed_memory()
    threads = [threading.Thread(target=work, daemon=True) for _ in range(_thread_count() - 1 if large else 0)]
    try:
        for thread in threads:
            thread.start()
        work()
        for thread in threads:
            thread.join()
    finally:
        stop.set()
    if errors:
        raise errors[0]


def _thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


def _keep_freed_memory() -> None:
    """Once glibc has freed one large block, it keeps smaller ones for reuse instead of faulting them in anew."""
    np.empty(16 << 20, np.uint8)
