"""A run's progress bar. Imported only by a run that has one."""

from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from chankit.pipeline.engine.reports import printable
from chankit.pipeline.runs.statistics import RunStats
from chankit.tasks.clock import sleep

REFRESH_SECONDS = 0.1


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # its monitor is a thread that would outlive the run


class Progress:
    """Counts the items that are settled: delivered, failed or dropped."""

    def __init__(self, total: int | None, measure: Callable[[], RunStats]) -> None:
        self._bar: Any = _Bar(total=total, unit="item", mininterval=0, miniters=0)
        self._measure = measure

    async def follow(self) -> None:
        while True:
            sleep(REFRESH_SECONDS)
            self._show()

    def close(self) -> None:
        self._show()
        self._bar.close()

    def _show(self) -> None:
        stats = self._measure()
        self._bar.set_postfix_str(f"bottleneck: {printable(stats.bottleneck)}", refresh=False)
        self._bar.update(stats.delivered + stats.failed + stats.dropped - self._bar.n)
