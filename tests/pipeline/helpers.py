import functools
import itertools

from chankit import asleep
from chankit.testing import Schedule


def in_virtual_time(fn):
    """Make a test run where time moves only once every task waits."""

    @functools.wraps(fn)
    def test(*args, **kwargs):
        Schedule(seed=0, eager_timers=False).run(fn, *args, **kwargs)

    return test


def same(item):
    return item


async def asame(item):
    await asleep(0)
    return item


def fails_at(*bad):
    def check(item):
        if item in bad:
            raise ValueError(item)
        return item

    return check


class Numbers:
    def __init__(self, length, load=same):
        self.length, self.load, self.loaded = length, load, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return self.load(index)


class Counted:
    """An endless source that knows how far it has been read."""

    def __init__(self):
        self.taken = 0
        self.closed = False

    def __iter__(self):
        try:
            for self.taken in itertools.count(1):
                yield self.taken - 1
        finally:
            self.closed = True


def drain(run):
    """The items up to the end, and the exception there, if any."""
    items = []
    try:
        for item in run:
            items.append(item)
    except Exception as error:
        return items, error
    return items, None


def totals(run):
    stats = run.stats()
    return stats.taken, stats.delivered, stats.failed, stats.dropped, stats.abandoned
