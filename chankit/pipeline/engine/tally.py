"""What one task of a stage has counted, and what it has spent its time on."""

from collections.abc import Callable
from typing import Final

BUSY: Final = 0
STARVED: Final = 1
BACKED_UP: Final = 2
IDLE: Final = 3

# Takes a phase, when it began and ended, and the position of the item.
Track = Callable[[int, float, float, int], None]


class Tally:
    """Only its own task changes it, so it needs no lock.

    Attributes:
        position: of the item last taken, in the stage's input.
        at_work: whether being busy now is work on an item, which a trace should show.
        seconds: by phase, up to `since`, when the current `phase` began.
        created, dropped, failed: the weight that it has added to the run, and taken out.
        items_dropped, items_failed: those items, with a batch counted as one.
    """

    at_work = False

    def __init__(self, now: Callable[[], float], track: Track | None, timed: bool) -> None:
        self.now, self._track, self.timed = now, track, timed
        self.position = -1
        self.created = self.dropped = self.failed = 0
        self.items_dropped = self.items_failed = self.retried = 0
        self.seconds = [0.0] * 4
        self.phase, self.since = IDLE, now()

    def switch(self, phase: int) -> None:
        """End the current phase, and begin another."""
        now, ended, since = self.now(), self.phase, self.since
        self.phase, self.since = phase, now
        self.seconds[ended] += now - since
        if self._track is not None and (self.at_work or ended != BUSY):
            self._track(ended, since, now, self.position)
