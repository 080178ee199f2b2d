"""Small buggy programs, each with its fixed twin: `program(fixed=False)` and `program(fixed=True)`.

The kinds are those that studies of real Go programs report. A program fails by raising or hanging.
"""

import asyncio

import hypothesis

from chankit import (
    Channel,
    ChannelClosed,
    Group,
    Received,
    after,
    asleep,
    go,
    select,
    shielded,
    sleep,
)
from chankit.testing import schedules

GALLERY = []


def exhibit(program):
    GALLERY.append(program)
    return program


def examples_until_failure(program, seed, **keywords):
    """How many of its 100 examples Hypothesis needs to make the buggy `program` fail, or `None`."""
    failed = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        database=None, deadline=None, max_examples=100, phases=[hypothesis.Phase.generate]
    )
    @hypothesis.given(schedules(**keywords))
    def test(schedule):
        try:
            schedule.run(program, False)
        except Exception:  # not what Hypothesis raises to drop an example
            failed.append(True)
            raise
        failed.append(False)

    try:
        test()
    except Exception:
        return failed.index(True) + 1
    return None


def mutex(name):
    lock = Channel(1, name=name)
    lock.send(None)
    return lock


@exhibit
def leak_after_a_timeout(fixed):
    """The caller gives up, and the worker has nobody to send to."""
    reply = Channel(1 if fixed else 0, name="reply")
    go(reply.send, "answer")
    select(reply, timeout=1)


@exhibit
def leak_of_the_slower_replicas(fixed):
    """Only the first answer is read, and the buffer is one short for the rest."""
    answers = Channel(2 if fixed else 1, name="answers")
    for replica in range(2):
        go(answers.send, replica)
    select(answers, after(1))


@exhibit
def send_racing_close(fixed):
    """The first producer to finish closes the channel under the other."""
    items = Channel(4, name="items")

    def produce(end, item):
        if not end.closed:
            end.send(item)
        end.close()

    with Group() as group:
        for item, end in enumerate(items.senders(2) if fixed else [items, items]):
            group.go(produce, end, item)


@exhibit
def two_channels_in_opposite_order(fixed):
    """Each task holds the token that the other needs."""
    a, b = mutex("a"), mutex("b")

    def transfer(first, second):
        first.recv()
        second.recv()
        second.send(None)
        first.send(None)

    with Group() as group:
        group.go(transfer, a, b)
        group.go(transfer, *((a, b) if fixed else (b, a)))


@exhibit
def select_takes_the_wrong_ready_case(fixed):
    """The stop signal can win while a job is still buffered."""
    jobs, stop, done = Channel(1, name="jobs"), Channel(name="stop"), []

    def work():
        while isinstance(outcome := select(jobs, stop, biased=fixed), Received):
            done.append(outcome.value)

    with Group() as group:
        group.go(work)
        jobs.send(1)
        stop.close()
    assert done == [1]


@exhibit
def check_then_act(fixed):
    """Two workers both see the last job."""
    jobs = Channel(1, name="jobs")
    jobs.send("job")

    def work():
        if fixed:
            with jobs.locked():
                if jobs.can_recv():
                    jobs.recv()
        elif jobs.can_recv():
            jobs.recv()

    with Group() as group:
        group.go(work)
        group.go(work)


@exhibit
def lost_wake_up(fixed):
    """A signal that nobody waits for yet is dropped."""
    work, wake = Channel(1, name="work"), Channel(1 if fixed else 0, name="wake")

    def consume():
        while not work.can_recv():
            wake.recv()

    with Group() as group:
        group.go(consume)
        work.send("job")
        select(wake.sending(None), timeout=0)


@exhibit
def lost_update(fixed):
    """A read and a write each take the lock, but not together."""
    lock, account = mutex("lock"), {"balance": 0}

    def deposit():
        lock.recv()
        balance = account["balance"]
        if not fixed:
            lock.send(None)
            lock.recv()
        account["balance"] = balance + 1
        lock.send(None)

    with Group() as group:
        group.go(deposit)
        group.go(deposit)
    assert account["balance"] == 2


@exhibit
def send_while_holding_a_lock(fixed):
    """The receiver needs the lock before it can receive."""
    lock, requests = mutex("lock"), Channel(1 if fixed else 0, name="requests")

    def request():
        lock.recv()
        requests.send("request")
        lock.send(None)

    with Group() as group:
        group.go(request)
        lock.recv()
        lock.send(None)
        requests.recv()


@exhibit
def counted_after_it_starts(fixed):
    """A task is counted only once it runs, so the count can reach zero too soon."""
    running, ended, results = Channel(2, name="running"), Channel(2, name="ended"), []

    def work(number):
        if not fixed:
            running.send(None)
        sleep(0)
        results.append(number)
        running.recv()
        ended.send(None)

    for number in range(2):
        if fixed:
            running.send(None)
        go(work, number)
    ended.recv()
    while len(running):
        ended.recv()
    assert len(results) == 2


@exhibit
def sleep_as_synchronisation(fixed):
    """A pause is no promise that the other task has run."""
    results = Channel(1, name="results")
    task = go(results.send, "ready")
    if fixed:
        task.result()
    else:
        sleep(0.01)
    assert results.can_recv()


@exhibit
def item_dropped_on_cancellation(fixed):
    """A relay is cancelled between its receive and its send."""
    source, sink = Channel(1, name="source"), Channel(1, name="sink")

    def relay():
        item = source.recv()
        if fixed:
            with shielded():
                sink.send(item)
        else:
            sink.send(item)

    source.send("item")
    with Group(cancel_on_exit=True) as group:
        group.go(relay)
    assert len(source) + len(sink) == 1


@exhibit
def stale_reply_after_a_retry(fixed):
    """The late answer to a request that timed out is taken for the next one's."""
    requests, shared = Channel(2, name="requests"), Channel(2, name="replies")

    def serve():
        for number, replies in requests:
            replies.send(number)

    with Group() as group, requests:
        group.go(serve)
        for number in range(2):
            replies = Channel(1, name="replies") if fixed else shared
            requests.send((number, replies))
            if isinstance(outcome := select(replies, timeout=1), Received):
                assert outcome.value == number


@exhibit
def coroutine_checks_and_thread_closes(fixed):
    """A coroutine sees an open channel, which a thread closes before the send."""
    events = Channel(1, name="events")

    async def publish():
        await asleep(0)
        try:
            if not events.closed:
                await events.asend("event")
        except ChannelClosed:
            if not fixed:
                raise

    async def main():
        async with Group() as group:
            group.go(publish)
            group.go(events.close)

    asyncio.run(main())


@exhibit
def race_at_the_end_of_a_long_run(fixed, items=200):
    """After hundreds of harmless calls, two tasks both believe that they finished last."""
    numbers, finished, reports = Channel(4, name="numbers"), Channel(2, name="finished"), []

    def finish():
        if fixed:
            with finished.locked():
                finished.send(None)
                last = len(finished) == 2
        else:
            finished.send(None)
            last = len(finished) == 2
        if last:
            reports.append("done")

    def consume():
        for _ in numbers:
            pass
        finish()

    with Group() as group:
        group.go(consume)
        with numbers:
            for number in range(items):
                numbers.send(number)
        finish()
    assert reports == ["done"]
