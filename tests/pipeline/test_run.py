import asyncio
import gc
import itertools
import threading
import weakref

import pytest

from chankit import Channel, Group, Pipeline, TimedOut, dump, go, select, shielded, sleep
from chankit._core.caller import current_strand
from chankit._core.strand import ThreadStrand
from tests.pipeline.helpers import Counted, asame, drain, in_virtual_time, same, totals
from tests.support import auntil, run_python, until


def test_a_run_can_be_read_only_inside_its_block():
    run = Pipeline(range(9)).run()
    for read in (run.recv, run.stats):
        with pytest.raises(RuntimeError, match="has not begun"):
            read()
    with run:
        iterator = iter(run)
        assert next(iterator) == 0
    reads = [run.recv, iterator.__next__, lambda: list(run), lambda: select(run)]
    for read in [*reads, lambda: run.recv_many(2), lambda: asyncio.run(run.arecv())]:
        with pytest.raises(RuntimeError, match="was left"):
            read()
    with pytest.raises(RuntimeError, match="only once"), run:
        pass
    assert run.stats().delivered == 1


@in_virtual_time
def test_leaving_wakes_another_reader():
    with Pipeline(Channel()).run() as run:
        reader = go(drain, run)
        sleep(1)
    assert "was left" in str(reader.result()[1])


def test_a_run_is_a_receiver_and_leaves_its_source_channel_open():
    channel = Channel()
    with Pipeline(channel).map(str).run() as run:
        assert select(run, timeout=0) == TimedOut()
        channel.send(1)
        assert run.gave(outcome := select(run))
        assert outcome.value == "1"
        assert current_strand().scope is None
        until(lambda: "output of str" not in dump() and "'source' is parked" in dump())
    assert not channel.closed
    assert channel.stats().waiting_receivers == 0


def leave_by_break(pipeline):
    for _ in pipeline:
        break


def leave_by_exception(pipeline):
    with pytest.raises(KeyError):
        for _ in pipeline:
            raise KeyError


def leave_by_dropping(pipeline):
    next(iter(pipeline))


def leave_by_cancellation(pipeline):
    with Group() as group:
        for _ in pipeline:
            group.cancel()


@pytest.mark.parametrize(
    "leave", [leave_by_break, leave_by_exception, leave_by_dropping, leave_by_cancellation]
)
def test_leaving_early_stops_every_stage(leave):
    source = Counted()
    leave(Pipeline(source).map(same, workers=3, name="stage").map(asame).batch(2, name="stage"))
    assert not [thread for thread in threading.enumerate() if thread.name == "stage"]
    until(lambda: source.closed)


def test_an_iterator_dropped_by_one_of_its_own_stages_does_not_wait_for_itself():
    holder, gate, source = [], Channel(), Counted()

    def drop(item):
        if item == 1:
            gate.recv()
            holder.clear()

    holder.append(iter(Pipeline(source).map(drop)))
    next(holder[0])
    gate.send(None)
    until(lambda: source.closed)


def test_leaving_waits_for_running_calls_and_cancels_async_ones():
    began, ended, release = Channel(2), [], threading.Event()

    def blocking(_):
        began.send(None)
        release.wait()
        ended.append("blocking")

    async def forever(_):
        await began.asend(None)
        try:
            await asyncio.Event().wait()
        finally:
            ended.append("async")
            release.set()

    with Pipeline([1]).map(blocking).merge(Pipeline([1]).map(forever)).run() as run:
        began.recv(), began.recv()
    assert ended == ["async", "blocking"]
    assert totals(run) == (2, 0, 0, 0, 2)


def test_a_source_blocked_outside_chankit_does_not_hold_up_leaving():
    blocked, release = threading.Event(), threading.Event()

    def source():
        yield 1
        blocked.set()
        release.wait()
        yield 2

    with Pipeline(source).map(same).run() as run:
        assert run.recv() == 1
        blocked.wait()
    assert totals(run) == (1, 1, 0, 0, 0)
    release.set()
    until(lambda: totals(run) == (2, 1, 0, 0, 1))


@in_virtual_time
def test_abandoned_counts_the_items_in_batches():
    source = Counted()
    with Pipeline(source).batch(7).map(same, workers=2).run() as run:
        run.recv()
        sleep(1)
        assert totals(run) == (source.taken, 7, 0, 0, 0)
    assert totals(run) == (source.taken, 7, 0, 0, source.taken - 7)


class Thing:
    pass


@in_virtual_time
def test_leaving_lets_go_of_the_items_without_the_collector():
    alive = weakref.WeakSet()

    def make(_):
        alive.add(thing := Thing())
        return thing

    with Pipeline(Counted()).map(make, workers=2).batch(3).through(lambda *_: sleep(9)).run():
        sleep(1)
        assert alive
    assert not alive


def refuses(_):
    raise ValueError


@pytest.mark.parametrize(
    "leave_out", [lambda p: p.batch(5, drop_last=True), lambda p: p.flat_map(refuses)]
)
def test_items_that_are_left_out_go_without_the_collector(leave_out, request):
    # On real threads, which leaving joins: without the GIL, a thread frees the objects it made.
    gc.disable()
    request.addfinalizer(gc.enable)
    alive, errors = weakref.WeakSet(), Channel(3)

    def make(_):
        alive.add(thing := Thing())
        return thing

    with leave_out(Pipeline(range(3)).map(make)).run(errors=errors) as run:
        assert list(run) == []
    errors.close()
    assert len(list(errors)) + run.stats().dropped == 3
    assert not alive


def test_a_finished_run_is_collected():
    with Pipeline([0]).map(lambda x: 1 / x).run() as run:
        drain(run)
    reference = weakref.ref(run)
    del run
    gc.collect()
    assert reference() is None


async def test_cancelling_an_async_consumer_stops_every_stage():
    source, reading = Counted(), asyncio.Event()

    async def consume():
        async with Pipeline(source).map(asame, workers=3).map(same).run() as run:
            await run.arecv()
            reading.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(consume())
    await reading.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await auntil(lambda: source.closed)


async def test_breaking_out_of_async_for_closes_an_async_source():
    closed = asyncio.Event()

    async def source():
        try:
            for item in itertools.count():
                yield item
        finally:
            await asyncio.sleep(0)
            closed.set()

    async for _ in Pipeline(source).map(same):
        break
    await closed.wait()


def test_an_async_iterator_dropped_as_its_loop_ends_stops_its_threads():
    source = Counted()

    async def main():
        async for _ in Pipeline(source).map(same):
            break

    asyncio.run(main())
    gc.collect()
    until(lambda: source.closed)


def test_ctrl_c_ends_a_run_whose_source_is_blocked():
    process = run_python("""
        import os, signal, threading
        from chankit import Pipeline

        def source():
            yield 1
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        try:
            list(Pipeline(source).map(str, workers=2))
        except KeyboardInterrupt:
            print(sorted(thread.name for thread in threading.enumerate()))
    """)
    assert (process.stdout, process.stderr) == ("['MainThread', 'source']\n", "")


def test_a_program_can_end_in_the_middle_of_a_run_and_needs_no_extras():
    process = run_python("""
        import itertools, sys
        from chankit import Pipeline

        items = iter(Pipeline(itertools.count()).map(str, workers=2).batch(2))
        extras = {"asyncio", "numpy", "optree", "tabulate", "tqdm"}
        print(next(items), extras & {*sys.modules})
    """)
    assert (process.returncode, process.stdout, process.stderr) == (0, "['0', '1'] set()\n", "")


async def test_a_blocking_read_on_the_loop_of_the_async_stages_is_refused():
    async with Pipeline([1]).map(asame).run() as run:
        for read in (run.recv, lambda: list(run), lambda: run.recv_many(2)):
            with pytest.raises(RuntimeError, match="would block the loop"):
                read()
        assert await asyncio.to_thread(list, run) == [1]


async def test_an_async_stage_that_never_waits_lets_its_loop_run():
    async def never(_):
        return False

    async with Pipeline(range(10**4)).filter(never).run() as run:
        await asyncio.sleep(0)
        await asyncio.sleep(0)
    assert run.stats().taken < 10**4


def test_ctrl_c_while_the_stages_are_being_told_to_stop_spares_none(monkeypatch):
    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Pipeline(Channel()).map(same).run() as run:
        until(lambda: "'source' is parked" in dump() and "'same' is parked" in dump())
        monkeypatch.setattr(ThreadStrand, "poke", interrupt)
    until(lambda: "'same' is parked" not in dump())
    assert run.stats().taken == 0


def yields_shielded(*_):
    with shielded():
        yield from itertools.count()


async def ayields_shielded(*_):
    with shielded():
        for number in itertools.count():
            yield number


def relays_shielded(inbox, outbox):
    with shielded():
        for item in inbox:
            outbox.send(item)


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(yields_shielded),
        Pipeline(ayields_shielded).map(same),
        Pipeline([0]).flat_map(yields_shielded),
        Pipeline([0]).flat_map(ayields_shielded, workers=2),
        Pipeline(range(999)).through(relays_shielded),
        Pipeline([0]).merge(Pipeline(Channel)).through(relays_shielded),
    ],
)
@in_virtual_time
def test_a_shielded_wait_on_one_of_the_runs_own_channels_does_not_hold_up_leaving(pipeline):
    with pipeline.run() as run:
        assert run.recv() == 0
        sleep(1)
    stats = run.stats()
    assert (stats.delivered, stats.failed) == (1, 0)
    assert stats.abandoned == stats.taken + stats.added - 1 >= 0


@pytest.mark.parametrize(
    "shrink", [lambda p: p.map(id, capacity=0), lambda p: p.batch(3, collate=len, capacity=0)]
)
@in_virtual_time
def test_a_stage_that_waits_for_room_has_let_go_of_its_input(shrink):
    channel, things = Channel(), [Thing() for _ in range(3)]
    first = weakref.ref(things[0])
    with shrink(Pipeline(channel)).run():
        while things:
            channel.send(things.pop(0))
        sleep(1)
        gc.collect()  # without the GIL, what a parked thread made is not freed until it runs
        assert first() is None
