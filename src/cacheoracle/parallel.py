"""Threads for streaming work. NumPy, BLAKE3 and file reads release the interpreter's lock, so threads do scale."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

Piece = TypeVar("Piece")
Partial = TypeVar("Partial")

MOST_THREADS = 6  # each holds a few chunks, so this also bounds the memory
LEAST_SHARED_BYTES = 1 << 20  # on less, threads spend more on the lock than they gain


class Job(ABC, Generic[Piece, Partial]):
    """Pieces that can be scanned in any order and on any thread, but must be merged in order, as a hash must."""

    def __init__(self, pieces: Iterable[Piece], nbytes: int) -> None:
        self.nbytes = nbytes
        self._pieces = enumerate(pieces)
        self._merged = 0
        self._issue = threading.Lock()
        self._turn = threading.Condition()

    @abstractmethod
    def scan(self, piece: Piece) -> Partial: ...

    @abstractmethod
    def merge(self, partial: Partial) -> None: ...

    def work(self, stop: threading.Event) -> None:
        """Take pieces until none is left. Several threads may do so at once."""
        while not stop.is_set():
            with self._issue:
                taken = next(self._pieces, None)
            if taken is None:
                return
            partial = self.scan(taken[1])
            with self._turn:
                while self._merged != taken[0]:
                    if stop.is_set():
                        return
                    self._turn.wait(0.05)  # wakes by itself, since the thread before it may have failed
                self.merge(partial)
                self._merged += 1
                self._turn.notify_all()


def complete(jobs: Sequence[Job[Any, Any]]) -> None:
    """Each thread takes whole jobs while there are any, and then helps with those that are still running."""
    stop = threading.Event()
    large = [job for job in jobs if job.nbytes >= LEAST_SHARED_BYTES]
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
            job.work(stop)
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
