import inspect

import pytest

from chankit import Channel, Group, after, dump, select
from tests.channels.waits import waiting
from tests.support import until


def test_dump_names_the_task_the_channel_and_the_line():
    jobs, results = Channel(name="jobs"), Channel(name="results\x1b[2J")

    def worker():
        select(jobs, after(3600))

    async def reporter():
        await results.asend(1)

    with Group(cancel_on_exit=True) as group:
        group.go(worker), group.go(reporter)
        until(lambda: "'worker'" in dump() and "'reporter'" in dump() and waiting(results))
        text = dump()
    line = inspect.getsourcelines(worker)[1] + 1
    assert (
        f"select on channel 'jobs', the timer made at test_dump.py:{line} at {__file__}:{line}"
        in text
    )
    assert (
        f"'reporter' is parked in send on channel 'results\\x1b[2J' at {__file__}:{line + 3}"
        in text
    )
    assert "'jobs'" not in dump()


@pytest.mark.parametrize("with_default", [False, True])
def test_a_wait_in_an_async_generator_shows_its_own_line(with_default):
    async def events():
        yield await Channel(name="events").arecv()

    async def reader():
        await anext(events(), *[None] * with_default)

    with Group(cancel_on_exit=True) as group:
        group.go(reader)
        line = inspect.getsourcelines(events)[1] + 1
        until(lambda: f"recv on channel 'events' at {__file__}:{line}" in dump())
