"""The `schedule` fixture. Pytest loads this in every run, so it imports nothing until asked."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from chankit.testing.schedule import Schedule

_SCHEDULE: pytest.StashKey[Schedule] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("chankit").addoption(
        "--chankit-schedules",
        type=int,
        default=20,
        metavar="N",
        help="how many seeds each test with the `schedule` fixture runs under (default: 20)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (count := config.getoption("chankit_schedules")) < 1:
        raise pytest.UsageError(f"--chankit-schedules must be at least 1, not {count}")
    config.addinivalue_line(
        "markers", "schedule(**keywords): chankit.testing.Schedule's, for the `schedule` fixture"
    )

    # The fixture has the parameters, not the test, so a project's own `schedule` replaces both.
    class Fixtures:
        @pytest.fixture(params=range(count), ids="seed={}".format)
        def schedule(self, request: pytest.FixtureRequest) -> Schedule:
            """A `chankit.testing.Schedule`. The test runs once for each seed."""
            from chankit.testing.schedule import Schedule

            marker = request.node.get_closest_marker("schedule")
            if marker and (marker.args or "seed" in marker.kwargs):
                raise TypeError(
                    "the `schedule` fixture chooses its own seeds: to replay one schedule, "
                    "call Schedule(...).run(...) in the test"
                )
            schedule = Schedule(seed=request.param, **(marker.kwargs if marker else {}))
            request.node.stash[_SCHEDULE] = schedule
            return schedule

    config.pluginmanager.register(Fixtures(), "chankit-fixtures")


@pytest.hookimpl(hookwrapper=True)  # the older form, which every version of pytest takes
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    schedule = item.stash.get(_SCHEDULE, None)
    # An exception from the run itself has the story already.
    if schedule and report.failed and "The interleaving:" not in report.longreprtext:
        report.sections.append(("chankit schedule", schedule.story))
