"""`explore(reduce=True)` runs fewer schedules, and finds what the full search does."""

import asyncio
import queue
import threading
import time

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from chankit import Channel, ChannelClosed, Group, Pipeline, asleep, go, now, select, sleep
from chankit.testing import TooManySchedules, explore
from tests.testing.support import outcomes


class World:
    """All that a random program's tasks share. Each method is an operation on the n-th thing."""

    def __init__(self, capacity):
        self.channels = [Channel(capacity), Channel(1), Channel(2)]
        self.locks = [threading.Lock(), threading.Lock(), threading.RLock()]
        self.events = [threading.Event() for _ in range(3)]
        self.queues = [queue.Queue(1), queue.Queue(), queue.SimpleQueue()]
        self.tasks = [None] * 3

    def send(self, n, me):
        return self.channels[n].send(me)

    def recv(self, n, me):
        return self.channels[n].recv()

    def look(self, n, me):
        return self.channels[n].can_recv(), self.channels[n].stats().waiting_receivers

    def close(self, n, me):
        return self.channels[n].close()

    def select(self, n, me):
        return select(self.channels[n], self.channels[n - 1]).key

    def offer(self, n, me):
        return select(self.channels[n].sending(me), timeout=0).key

    def recv_in_time(self, n, me):
        return self.channels[n].recv(timeout=1)

    def sleep(self, n, me):
        return sleep(n), now()

    def is_done(self, n, me):
        return self.tasks[n] and self.tasks[n].done()

    def cancel(self, n, me):
        return self.tasks[n] and self.tasks[n].cancel()

    def go(self, n, me):
        go(self.offer, n, me)

    def coroutine(self, n, me):
        return asyncio.run(self.channels[n].arecv())

    def fail(self, n, me):
        if self.channels[n].can_recv():
            raise KeyError(me)

    def try_lock(self, n, me):
        return self.locks[n].acquire(blocking=False)

    def two_locks(self, n, me):
        with self.locks[n], self.locks[n - 1]:
            pass

    def set(self, n, me):
        return self.events[n].set()

    def is_set(self, n, me):
        return self.events[n].is_set()

    def wait(self, n, me):
        return self.events[n].wait()

    def put(self, n, me):
        return self.queues[n].put(me)

    def get(self, n, me):
        return self.queues[n].get(timeout=1)

    def thread(self, n, me):
        threading.Thread(target=self.put, args=(n, me), daemon=n == 0).start()

    def nap(self, n, me):
        return time.sleep(n), time.monotonic()


CHANKITS = ["send", "send", "recv", "recv", "look", "close", "select", "offer", "recv_in_time"]
CHANKITS += ["sleep", "is_done", "cancel", "go", "coroutine", "fail"]
STDLIBS = [
    "send",
    "recv",
    "fail",
    "try_lock",
    "two_locks",
    "set",
    "is_set",
    "wait",
    "put",
    "get",
    "thread",
    "nap",
]


def play(scripts, capacity, in_a_group):
    """The first script is the main task's. Return what each task saw."""
    world, seen = World(capacity), [[] for _ in scripts]

    def follow(me):
        for name, n in scripts[me]:
            try:
                seen[me].append(getattr(world, name)(n, me))
            except (ChannelClosed, TimeoutError, queue.Empty) as error:
                seen[me].append(type(error).__name__)

    def start_and_follow(start):
        # Like all that is shared, the list of tasks must not change once another can read it.
        ready = Channel()
        for me in range(1, len(scripts)):
            world.tasks[me] = start(lambda me: (needs_tasks(me) and [*ready], follow(me)), me)
        if any(map(needs_tasks, range(1, len(scripts)))):
            ready.close()
        follow(0)

    def needs_tasks(me):
        return any(name in ("is_done", "cancel") for name, _ in scripts[me])

    if in_a_group:
        with Group() as group:
            start_and_follow(group.go)
    else:
        start_and_follow(go)
    return seen


def endings(explored):
    return {repr(each.result) if each.error is None else kind_of(each.error) for each in explored}


def kind_of(error):
    """A hang's message has the tasks' numbers, which depend on the order of their starts."""
    return repr(getattr(error, "exceptions", error if type(error) is KeyError else type(error)))


@st.composite
def programs(draw):
    stdlib = draw(st.booleans())
    operations = st.tuples(st.sampled_from(STDLIBS if stdlib else CHANKITS), st.integers(0, 2))
    others = st.lists(st.lists(operations, min_size=1, max_size=2), min_size=1, max_size=2)
    scripts = [draw(st.lists(operations, max_size=2)), *draw(others)]
    keywords = {
        "stdlib": stdlib,
        "preemptions": draw(st.integers(0, 2)),
        "eager_timers": draw(st.booleans()),
    }
    return (scripts, draw(st.integers(0, 1)), draw(st.booleans())), keywords


def check_same_outcomes(program, limit):
    arguments, keywords = program
    try:
        full = explore(play, *arguments, limit=limit, **keywords)
    except TooManySchedules:
        reject()
    reduced = explore(play, *arguments, reduce=True, **keywords)
    assert endings(reduced) == endings(full)
    assert len(reduced) <= len(full)


@settings(max_examples=25)
@given(programs())
def test_it_finds_the_same_outcomes_on_random_programs(program):
    check_same_outcomes(program, limit=150)


@pytest.mark.heavy
@pytest.mark.timeout(900)
@settings(max_examples=500)
@given(programs())
def test_it_finds_the_same_outcomes_on_larger_random_programs(program):
    check_same_outcomes(program, limit=1500)


def a_channel_each(calls):
    def work(channel):
        for _ in range(calls):
            channel.send(None)

    with Group() as group:
        for _ in range(3):
            group.go(work, Channel(calls))


def test_calls_on_a_channel_of_ones_own_add_no_schedules():
    counts = [len(explore(a_channel_each, calls, reduce=True, preemptions=1)) for calls in (1, 10)]
    assert counts[0] == counts[1]
    with pytest.raises(TooManySchedules, match="reduce=True"):
        explore(a_channel_each, 10, limit=3 * counts[0], preemptions=1)


def test_each_schedule_replays_and_the_simplest_is_first():
    arguments = [[("send", 2)], [("send", 2), ("look", 1)], [("recv", 2)]], 0, True
    explored = explore(play, *arguments, reduce=True, preemptions=1)
    assert all(each.schedule.run(play, *arguments) == each.result for each in explored)
    lengths = [repr(each.schedule).count(">") for each in explored]
    assert lengths == sorted(lengths)
    assert len(endings(explored)) == 2


def coroutines():
    async def write(letter):
        await asleep(0)
        await log.asend(letter)

    log = Channel(3)
    go(write, "a"), go(write, "b")
    log.send("c")
    return log.recv() + log.recv()


def a_pipeline():
    with Pipeline("ab").map(str.upper, workers=2, ordered=False).run() as run:
        return "".join(run)


@pytest.mark.parametrize(
    ("program", "preemptions"),
    [(coroutines, 1), pytest.param(a_pipeline, 0, marks=pytest.mark.heavy)],
)
def test_loops_and_pipelines_keep_their_outcomes(program, preemptions):
    full = outcomes(program, preemptions=preemptions)
    assert outcomes(program, preemptions=preemptions, reduce=True) == full


def error_of(call):
    try:
        return call()
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize(
    ("make", "change", "look"),
    [
        (lambda: threading.Barrier(2), lambda it: it.abort(), lambda it: it.broken),
        (lambda: threading.Barrier(2), lambda it: error_of(it.wait), lambda it: it.n_waiting),
        (threading.Thread, lambda it: it.start(), lambda it: error_of(it.join)),
        (threading.Thread, lambda it: it.start(), lambda it: it.is_alive()),
        (object, lambda it: threading.Thread(), lambda it: threading.Thread().name),
    ],
)
def test_what_is_read_without_a_lock_depends_on_what_changes_it(make, change, look):
    def main():
        shared = make()
        threading.Thread(target=change, args=(shared,), name="changer", daemon=True).start()
        threading.Lock().locked()  # an independent step
        seen = look(shared)
        time.sleep(1)
        return seen

    options = {"stdlib": True, "preemptions": 1, "eager_timers": False}
    full = outcomes(main, **options)
    assert len(full) == 2
    assert outcomes(main, reduce=True, **options) == full


def test_it_must_be_true_or_false():
    with pytest.raises(TypeError, match="reduce must be True or False"):
        explore(bool, reduce=1)
