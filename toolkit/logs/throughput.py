"""How fast a run goes, and how much of its time it waits for data."""

from collections.abc import Iterator
from time import perf_counter
from typing import TypeVar

from toolkit.console import logger
from toolkit.distributed.devices import cores_per_process

T = TypeVar("T")
# The loader is called the bottleneck if it takes this share of this many seconds.
_TOO_MUCH_WAITING, _EVIDENCE_SECONDS = 0.25, 30


class Throughput:
    def __init__(self) -> None:
        self._waited = 0.0
        self._window = (perf_counter(), 0, 0.0)

    def restart(self, samples: int) -> None:
        self._window = (perf_counter(), samples, self._waited)

    def timed(self, batches: Iterator[T], advice: str) -> Iterator[T]:
        """The same batches. The first is not timed, since it waits for the workers to start."""
        yield next(batches)
        since, waited_then = perf_counter(), self._waited
        while True:
            asked = perf_counter()
            if advice and asked - since > _EVIDENCE_SECONDS:
                share = (self._waited - waited_then) / (asked - since)
                if share > _TOO_MUCH_WAITING:
                    logger.warning(f"training waits for data {share:.0%} of the time. {advice}")
                    advice = ""
                since, waited_then = asked, self._waited
            batch = next(batches)
            self._waited += perf_counter() - asked
            yield batch

    def read(self, samples: int) -> dict[str, float]:
        """Since the last reading, validation and saves included."""
        then, samples_then, waited_then = self._window
        self.restart(samples)
        seconds = self._window[0] - then
        waiting = {"data_wait": (self._waited - waited_then) / seconds} if self._waited else {}
        return {"samples_per_second": (samples - samples_then) / seconds, **waiting}


def loader_advice(workers: int) -> str:
    cores = cores_per_process()
    if workers < cores - 1:
        return f"The loader is the bottleneck: raise --workers from {workers}, to at most {cores}"
    return (
        f"The loader is the bottleneck, with {workers} workers on {cores} cores: give the job "
        "more cores, or shrink the files, or move them to a faster disk"
    )
