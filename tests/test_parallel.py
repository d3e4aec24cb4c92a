import time

import pytest

from cacheoracle import parallel


class Collect(parallel.Job):
    def __init__(self, count, failing=None):
        super().__init__(range(count), parallel.LEAST_SHARED_BYTES)
        self.failing, self.merged, self.further = failing, [], []

    def scan(self, piece):
        time.sleep(0.002 * (piece % 3 == 0))  # so that later pieces overtake this one
        if piece == self.failing:
            raise OSError("unreadable")
        return piece

    def merge(self, partial):
        self.merged.append(partial)
        return lambda: self.further.append(self.scan(partial))


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(parallel, "_thread_count", lambda: 4)


def test_pieces_are_merged_once_and_in_order():
    counts = 60, 0, 1, 7
    jobs = [Collect(count) for count in counts]
    parallel.complete(jobs)
    expected = [list(range(count)) for count in counts]
    assert [job.merged for job in jobs] == [job.further for job in jobs] == expected


def test_a_failure_on_any_thread_stops_the_rest_and_is_raised():
    job = Collect(10_000, failing=9)
    with pytest.raises(OSError, match="unreadable"):
        parallel.complete([job])
    assert job.merged == list(range(len(job.merged)))
    assert len(job.merged) <= 9
