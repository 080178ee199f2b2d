"""The gallery's programs that need `stdlib=True` or `lines=`, each with its fixed twin.

Together with `gallery.py`, they cover each class of bug in the GoBench study.
"""

import functools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace

from chankit import Channel, Group, go, select
from tests.testing.support import together

# Each program, and the keywords that it needs.
ORDINARY = {}


def exhibit(program):
    ORDINARY[program] = {"stdlib": True}
    return program


def by_lines(program):
    ORDINARY[program] = {"stdlib": True, "lines": [__name__]}
    return program


def on_threads(script):
    """`script` sets up, yields its threads' functions, and then checks what they did.

    That is also the shape that other tools ask for, so they can run `program.script`.
    """

    @functools.wraps(script)
    def program(fixed):
        steps = script(fixed)
        together(*next(steps))
        next(steps, None)

    program.script = script
    return program


class ReadWriteLock:
    """As in Go, a writer that waits keeps new readers out."""

    def __init__(self):
        self._changed, self._readers, self._writers = threading.Condition(), 0, 0

    @contextmanager
    def reading(self):
        with self._changed:
            self._changed.wait_for(lambda: not self._writers)
            self._readers += 1
        yield
        with self._changed:
            self._readers -= 1
            self._changed.notify_all()

    @contextmanager
    def writing(self):
        with self._changed:
            self._writers += 1
            self._changed.wait_for(lambda: not self._readers)
            yield
            self._writers -= 1
            self._changed.notify_all()


class WaitGroup:
    def __init__(self, count=0):
        self._changed, self._count = threading.Condition(), count

    def add(self, count):
        with self._changed:
            self._count += count
            self._changed.notify_all()

    def wait(self):
        with self._changed:
            self._changed.wait_for(lambda: not self._count)


# Double locking


@exhibit
@on_threads
def locked_again_on_a_miss(fixed):
    """Only a reader that comes after the eviction reloads, which takes the lock again."""
    lock, cache = threading.RLock() if fixed else threading.Lock(), {"key": "value"}

    def load():
        with lock:
            cache["key"] = "value"

    def read():
        with lock:
            if "key" not in cache:
                load()

    def evict():
        with lock:
            cache.clear()

    yield read, evict


@exhibit
@on_threads
def lock_kept_by_an_early_return(fixed):
    """One way out forgets to release, and the next call takes the lock again."""
    lock, closed = threading.Lock(), threading.Event()

    def write():
        lock.acquire()
        if closed.is_set() and not fixed:
            return
        lock.release()

    yield lambda: (write(), write()), closed.set


# Opposite lock order


@exhibit
@on_threads
def transfers_in_opposite_directions(fixed):
    """Each transfer locks its source first."""
    locks = [threading.Lock(), threading.Lock()]

    def transfer(*accounts):
        first, second = sorted(accounts) if fixed else accounts
        with locks[first], locks[second]:
            pass

    yield lambda: transfer(0, 1), lambda: transfer(1, 0)


@exhibit
@on_threads
def three_philosophers(fixed):
    """No two of them disagree on an order, but the three make a circle."""
    forks = [threading.Lock() for _ in range(3)]

    def dine(seat):
        left, right = sorted((seat, (seat + 1) % 3)) if fixed else (seat, (seat + 1) % 3)
        with forks[left], forks[right]:
            pass

    yield [functools.partial(dine, seat) for seat in range(3)]


# Readers and writers


@exhibit
@on_threads
def read_lock_taken_twice(fixed):
    """A writer comes between the two, and keeps the second out."""
    lock = ReadWriteLock()

    def read():
        with lock.reading():
            if not fixed:
                with lock.reading():
                    pass

    def write():
        with lock.writing():
            pass

    yield read, write


@exhibit
@on_threads
def reader_waits_for_a_reader(fixed):
    """The second reader is behind a writer, who is behind the first."""
    lock, checked = ReadWriteLock(), threading.Event()

    def check():
        with lock.reading():
            checked.set()

    def report():
        if fixed:
            checked.wait()
        with lock.reading():
            checked.wait()

    def write():
        with lock.writing():
            pass

    yield check, report, write


# A channel with a lock


@exhibit
def full_channel_under_a_lock(fixed):
    """The buffer is full, and its reader needs the lock to count each item."""
    lock, events = threading.Lock(), Channel(1, name="events")

    def publish():
        for event in range(3):
            if fixed:
                events.send(event)
            else:
                with lock:
                    events.send(event)

    go(publish)
    for _ in range(3):
        events.recv()
        with lock:
            pass


@exhibit
def stop_holds_the_lock_that_the_worker_needs(fixed):
    """It waits for the worker's last word with the lock held."""
    lock, stop, stopped = threading.Lock(), Channel(name="stop"), Channel(name="stopped")

    def work():
        while not stop.closed:
            with lock:
                pass
            select(stop, timeout=1)
        stopped.send(None)

    go(work)
    with lock:
        stop.close()
        if not fixed:
            stopped.recv()
    if fixed:
        stopped.recv()


# A channel with a condition


@exhibit
def notified_between_the_look_and_the_wait(fixed):
    """The consumer looks at the channel before it takes the condition's lock."""
    jobs, arrived = Channel(1, name="jobs"), threading.Condition()

    def consume():
        empty = not jobs.can_recv()
        with arrived:
            if not jobs.can_recv() if fixed else empty:
                arrived.wait()
        jobs.recv()

    go(consume)
    jobs.send("job")
    with arrived:
        arrived.notify()


@exhibit
def close_wakes_only_one_waiter(fixed):
    """Both may be waiting by the time that the channel closes."""
    jobs, changed = Channel(name="jobs"), threading.Condition()

    def watch():
        with changed:
            changed.wait_for(lambda: jobs.closed)

    go(watch)
    go(watch)
    jobs.close()
    with changed:
        changed.notify_all() if fixed else changed.notify()


# A channel with a wait group


@exhibit
def waits_for_senders_before_it_receives(fixed):
    """Two failures do not fit in the buffer, and nobody reads it until the workers are done."""
    errors, workers, overloaded = (
        Channel(2 if fixed else 1, name="errors"),
        WaitGroup(2),
        threading.Event(),
    )

    def work():
        if overloaded.is_set():
            errors.send("overloaded")
        workers.add(-1)

    go(work)
    go(work)
    go(overloaded.set)
    workers.wait()


@exhibit
def joins_the_wait_group_too_late(fixed):
    """The count is still zero, so the channel is closed under the worker."""
    results, workers = Channel(1, name="results"), WaitGroup(1 if fixed else 0)

    def work():
        if not fixed:
            workers.add(1)
        results.send("result")
        workers.add(-1)

    go(work)
    workers.wait()
    results.close()


# A channel with cancellation


@exhibit
def cancelled_with_a_permit(fixed):
    """A cancelled send skips the release."""
    permits, results = threading.Semaphore(1), Channel(1, name="results")

    def work():
        permits.acquire()
        try:
            results.send("result")
        finally:
            if fixed:
                permits.release()
        if not fixed:
            permits.release()

    with Group(cancel_on_exit=True) as group:
        group.go(work)
    permits.acquire()


@exhibit
def sender_ignores_the_stop(fixed):
    """An executor's call looks at the stop signal before its send, but not during it."""
    results, stop = Channel(name="results"), Channel(name="stop")

    def produce():
        if fixed:
            select(results.sending("result"), stop)
        elif not stop.closed:
            results.send("result")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(produce)
        stop.close()


# Data races


@by_lines
@on_threads
def counter_without_a_lock(fixed):
    """`+=` reads and then stores."""
    lock, stats = threading.Lock(), SimpleNamespace(hits=0)

    def hit():
        with lock if fixed else nullcontext():
            stats.hits += 1

    yield hit, hit
    assert stats.hits == 2


@by_lines
@on_threads
def made_twice_on_first_use(fixed):
    """Both threads find that there is no connection yet."""
    lock, client, used = threading.Lock(), SimpleNamespace(connection=None), []

    def use():
        with lock if fixed else nullcontext():
            if client.connection is None:
                client.connection = object()
        used.append(client.connection)

    yield use, use
    assert used[0] is used[1]


@by_lines
@on_threads
def dictionary_changed_during_a_loop(fixed):
    """A subscriber joins while the others are being told."""
    subscribers = {"first": [], "second": []}

    def publish():
        for inbox in subscribers.copy().values() if fixed else subscribers.values():
            inbox.append("news")

    def subscribe():
        subscribers["third"] = []

    yield publish, subscribe


@exhibit
@on_threads
def check_sleep_act(fixed):
    """Two buyers both see the last item."""
    lock, stock = threading.Lock(), ["item"]

    def buy():
        with lock if fixed else nullcontext():
            if stock:
                time.sleep(0)
                stock.pop()

    yield buy, buy


@exhibit
@on_threads
def queue_emptied_after_the_look(fixed):
    """Two workers both see that it is not empty."""
    jobs = queue.Queue()
    jobs.put("job")

    def work():
        with suppress(queue.Empty):
            if not jobs.empty():
                jobs.get(block=not fixed)

    yield work, work


# Order violations


@by_lines
@on_threads
def flag_raised_before_the_value(fixed):
    """The reader trusts the flag."""
    box = SimpleNamespace(ready=False, value=None)

    def write():
        box.ready = not fixed
        box.value = 42
        box.ready = True

    def read():
        if box.ready:
            assert box.value == 42

    yield write, read


@exhibit
@on_threads
def cleared_after_it_is_set_again(fixed):
    """The consumer clears the event after it has drained the queue, and wipes out a later set."""
    jobs, arrived, done = queue.Queue(), threading.Event(), []

    def produce():
        for job in range(2):
            jobs.put(job)
            arrived.set()

    def consume():
        while len(done) < 2:
            arrived.wait()
            if fixed:
                arrived.clear()
            while not jobs.empty():
                done.append(jobs.get())
            if not fixed:
                arrived.clear()

    yield produce, consume


@exhibit
@on_threads
def one_barrier_for_two_phases(fixed):
    """A quick thread writes its next value before the other has read the last."""
    barrier, cells, seen = threading.Barrier(2), [None, None], []

    def exchange(me):
        for phase in range(2):
            cells[me] = phase
            barrier.wait()
            seen.append(cells[1 - me] == phase)
            if fixed:
                barrier.wait()

    yield lambda: exchange(0), lambda: exchange(1)
    assert all(seen)


@exhibit
def result_read_before_its_callback(fixed):
    """A future is done before its callbacks have run."""
    saved, lock = [], threading.Lock()

    def save(future):
        with lock:
            saved.append(future.result())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(abs, -1)
        future.add_done_callback(save)
        future.result()
        if fixed:
            pool.shutdown()
        assert saved == [1]


# A closure's loop variable


@exhibit
def loop_variable_in_a_submitted_call(fixed):
    """Each call reads the variable when it runs. The pause nearly always hides that."""
    futures = []
    with ThreadPoolExecutor(2) as pool:
        for number in range(2):
            call = functools.partial(abs, number) if fixed else lambda: number  # noqa: B023
            futures.append(pool.submit(call))
            time.sleep(0.001)
    assert [future.result() for future in futures] == [0, 1]


@by_lines
def loop_variable_read_after_the_handshake(fixed):
    """The loop waits until each task has begun, but the task reads the variable a line later."""
    begun, seen = threading.Semaphore(0), []

    def work(own):
        begun.release()
        seen.append(own if fixed else number)

    with Group() as group:
        for number in range(2):
            group.go(work, number)
            begun.acquire()
    assert sorted(seen) == [0, 1]
