"""What a run does, how it ends, and what it says about it."""

import asyncio
import contextvars
import gc
import os
import re
import signal
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from chankit import (
    Cancelled,
    Channel,
    Group,
    Received,
    TimedOut,
    after,
    asleep,
    go,
    now,
    select,
    shielded,
    sleep,
    tick,
)
from chankit.testing import Deadlock, Schedule, Stuck, TooManySteps, explore
from tests.support import run_python
from tests.testing import gallery

SEEDS = range(25)
HERE = re.escape(os.path.basename(__file__))


@pytest.fixture(autouse=True)
def leaves_the_process_as_it_was():
    before = set(threading.enumerate()), asyncio.new_event_loop, asyncio.wrap_future
    yield
    assert set(threading.enumerate()) <= before[0]
    assert (asyncio.new_event_loop, asyncio.wrap_future) == before[1:]
    assert gc.isenabled()


def three_senders():
    results = Channel(3)
    with Group() as group:
        for number in range(3):
            group.go(results.send, number)
    return tuple(results.recv_many(3))


def test_seeds_differ_and_each_repeats_itself():
    orders = [Schedule(seed=seed).run(three_senders) for seed in range(80)]
    assert len(set(orders)) == 6
    assert orders == [Schedule(seed=seed).run(three_senders) for seed in range(80)]


def test_a_seed_keeps_its_meaning():
    schedule = Schedule(seed=0)
    assert schedule.run(three_senders) == (0, 2, 1)
    assert schedule.story.endswith("Schedule('2.2.0>4 4.2.1>3 3.2.0>2').run(...)")


@pytest.mark.parametrize("program", gallery.GALLERY)
def test_the_printed_schedule_replays_the_story(program):
    def story_under(schedule):
        try:
            schedule.run(program, False)
        except Exception as error:
            assert error.__notes__[-1] == schedule.story
        return schedule.story

    for seed in range(4):
        story = story_under(Schedule(seed=seed))
        assert story_under(eval(re.search(r"Schedule\(.*?\)", story)[0])) == story


def test_repr_keeps_the_options():
    for text in ("Schedule(seed=3, eager_timers=False)", "Schedule('2.1.0>3', max_steps=50)"):
        assert repr(eval(text)) == text


def test_arguments_context_and_errors_pass_through():
    variable = contextvars.ContextVar("variable")
    variable.set("outer")
    assert Schedule().run(lambda a, fn: (a, fn, variable.get()), 1, fn=2) == (1, 2, "outer")
    with pytest.raises(ZeroDivisionError):
        Schedule().run(lambda: 1 / 0)


def test_a_caller_that_has_used_channels_is_still_simulated():
    three_senders()
    assert len(explore(three_senders, preemptions=0)) > 1


def test_runs_on_two_threads_at_once_do_not_meet():
    def orders():
        return [Schedule(seed=seed).run(three_senders) for seed in SEEDS]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.submit(orders), pool.submit(orders)
    assert first.result() == second.result() == orders()


def test_a_run_gives_back_the_functions_that_it_found(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "new_event_loop", own := object())
        assert Schedule().run(lambda: asyncio.run(asyncio.sleep(3600, "slept"))) == "slept"
        assert asyncio.new_event_loop is own


def test_a_schedule_keeps_no_item_alive():
    class Item:
        pass

    def main():
        items, item = Channel(1), Item()
        items.send(item)
        return weakref.ref(item)

    schedule = Schedule()
    item = schedule.run(main)
    gc.collect()
    assert item() is None
    assert "send" in schedule.story


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: Schedule(3), TypeError, "seed="),
        (lambda: Schedule(seed="a"), TypeError, "seed"),
        (lambda: Schedule("1.2.3>1", seed=1), ValueError, "not both"),
        (lambda: Schedule("1.2"), ValueError, "'1.2' is not part"),
        (lambda: Schedule(max_steps=0), ValueError, "max_steps"),
        (lambda: Schedule(stuck_after=0), ValueError, "stuck_after"),
        (lambda: Schedule(eager_timers="no"), TypeError, "eager_timers"),
        (lambda: Schedule().run(asleep(1)), TypeError, r"not fn\(\)"),
        (lambda: explore(bool, preemptions=-1), ValueError, "preemptions"),
        (lambda: explore(bool, limit=0), ValueError, "limit"),
    ],
)
def test_bad_arguments(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


class TestTime:
    def test_every_kind_of_timer_is_virtual_and_exact(self):
        def main():
            sleep(3600)
            assert select(Channel(), timeout=3600) == TimedOut()
            assert after(3600).recv() == 3 * 3600
            with pytest.raises(TimeoutError), Group(timeout=3600):
                Channel().recv()
            ticker = tick(1e9)
            return [ticker.recv() - 4 * 3600 for _ in range(2)]

        assert Schedule(seed=1, eager_timers=False).run(main) == [1e9, 2e9]

    def test_asyncio_is_on_the_same_clock(self):
        async def main():
            await asyncio.sleep(1e9)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.5), asyncio.TaskGroup() as tasks:
                    tasks.create_task(Channel().arecv())
            with pytest.raises(TimeoutError):
                await Channel().arecv(timeout=0.25)
            await asyncio.to_thread(sleep, 0.25)
            return now(), asyncio.get_running_loop().time()

        for fn in (main, lambda: asyncio.run(main()), lambda: go(main).result()):
            assert Schedule(seed=1, eager_timers=False).run(fn) == (1e9 + 1, 1e9 + 1)

    def test_asyncio_run_waits_for_a_thread_whose_await_was_cancelled(self):
        async def main():
            await asyncio.wait([asyncio.create_task(asyncio.to_thread(sleep, 5))], timeout=1)

        assert Schedule().run(lambda: (asyncio.run(main()), now())) == (None, 5)


class TestHangs:
    def test_a_hang_names_each_task_channel_and_line(self):
        a, b = Channel(name="a"), Channel(name="b")

        def sender():
            a.send(1)

        async def receiver():
            await b.arecv()

        async def bystander():
            await asyncio.Event().wait()

        def main():
            with Group() as group:
                for fn in (sender, receiver, bystander):
                    group.go(fn)

        with pytest.raises(Deadlock) as hang:
            Schedule().run(main)
        for fn, doing in (
            (sender, "parked in send on channel 'a' "),
            (receiver, "parked in recv on channel 'b' "),
            (bystander, ""),
        ):
            line = fn.__code__.co_firstlineno + 1
            assert f"{fn.__name__!r} is {doing}at {__file__}:{line}" in str(hang.value)
        assert a.stats().waiting_senders == b.stats().waiting_receivers == 0

    @pytest.mark.parametrize("call", ["recv", "arecv"])
    @pytest.mark.parametrize("from_coroutine", [False, True])
    def test_a_leaked_task(self, call, from_coroutine):
        def main():
            go(getattr(Channel(name="jobs"), call))

        async def amain():
            main()

        with pytest.raises(Deadlock, match=f"left tasks waiting\n  '{call}' .* channel 'jobs'"):
            Schedule().run(amain if from_coroutine else main)

    def test_tasks_that_can_finish_do_after_the_function_returns(self):
        ended = []
        Schedule().run(lambda: go(lambda: (sleep(60), ended.append(now()))))
        assert ended == [60]

    def test_a_leaked_ticker_loop(self):
        with pytest.raises(Deadlock, match="left tasks waiting\n  'list' is parked in recv"):
            Schedule().run(lambda: go(list, tick(1)))

    def test_a_partial_hang_beside_a_heartbeat(self):
        def main():
            go(list, tick(1))
            Channel(name="reply").recv()

        with pytest.raises(Deadlock, match="'main' is parked in recv on channel 'reply'"):
            Schedule(max_steps=500).run(main)

    def test_an_endless_loop_of_calls(self):
        def spin():
            while True:
                sleep(0)

        async def aspin():
            while True:
                await asyncio.sleep(0)

        for fn in (spin, aspin):
            with pytest.raises(TooManySteps, match=rf"max_steps=300.*\n  '{fn.__name__}' .*{HERE}"):
                Schedule(max_steps=300).run(fn)

    def test_loops_that_rely_on_fairness_end(self):
        def main():
            flag, busy, stop = Channel(), Channel(), Channel()
            go(flag.close)
            while not flag.closed:
                pass
            busy.close()
            go(stop.close)
            while select(busy=busy, stop=stop).key != "stop":
                pass
            with pytest.raises(TimeoutError), Group(timeout=1):
                while True:
                    sleep(0)
            return "ended"

        assert {Schedule(seed=seed).run(main) for seed in range(5)} == {Schedule().run(main)}

    def test_unwinding_runs_clean_up_and_is_quiet(self, caplog, capsys):
        cleaned = []

        def thread():
            try:
                with shielded():
                    Channel().recv()
            finally:
                cleaned.append("thread")

        async def coroutine():
            try:
                async with Group() as group:
                    group.go(thread)
                    await Channel().arecv()
            finally:
                cleaned.append("coroutine")

        def stubborn():
            for _ in range(3):
                with pytest.raises(KeyboardInterrupt), shielded():
                    Channel().recv()
            cleaned.append("stubborn")

        def main():
            with Group() as group:
                group.go(coroutine)
                group.go(stubborn)
                asyncio.run(coroutine())

        for seed in SEEDS:
            cleaned.clear()
            with pytest.raises(Deadlock):
                Schedule(seed=seed).run(main)
            assert sorted(cleaned) == ["coroutine"] * 2 + ["stubborn"] + ["thread"] * 2
        gc.collect()
        assert (caplog.text, capsys.readouterr().err) == ("", "")

    def test_a_task_that_will_not_end_is_named(self):
        finished = run_python("""
            from chankit import Channel
            from chankit.testing import Schedule

            def immortal():
                while True:
                    try:
                        Channel().recv()
                    except BaseException:
                        pass

            Schedule().run(immortal)
        """)
        assert "could not be ended, and remain: 'immortal'" in finished.stderr


class TestFailures:
    def test_a_failure_that_nobody_asks_for_fails_the_run(self):
        with pytest.raises(ZeroDivisionError, match="task 'divmod', whose outcome nobody"):
            Schedule().run(lambda: go(divmod, 1, 0))

    def test_a_failure_that_is_asked_for_is_the_askers(self):
        async def awaits():
            with pytest.raises(ZeroDivisionError):
                await go(divmod, 1, 0)

        for seed in SEEDS:
            error = Schedule(seed=seed).run(lambda: go(divmod, 1, 0).exception())
            assert isinstance(error, ZeroDivisionError)
            Schedule(seed=seed).run(awaits)

    def test_a_hang_has_the_failure_behind_it_as_its_cause(self):
        with pytest.raises(Deadlock) as hang:
            Schedule().run(lambda: (go(divmod, 1, 0), Channel().recv()))
        assert isinstance(hang.value.__cause__, ZeroDivisionError)

    def test_the_functions_own_error_wins_over_the_tasks_it_left(self):
        with pytest.raises(ZeroDivisionError):
            Schedule().run(lambda: (go(Channel().recv), go(Channel().arecv), 1 / 0))

    @pytest.mark.parametrize("spare", range(4))
    def test_running_out_of_threads(self, monkeypatch, spare):
        start, started = threading.Thread.start, []

        def start_if_spare(thread):
            if len(started) == spare:
                raise RuntimeError("can't start new thread")
            started.append(thread)
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_if_spare)
        for seed in range(5):
            started.clear()
            with pytest.raises(RuntimeError, match="can't start new thread\nIt was for '"):
                Schedule(seed=seed).run(three_senders)

    def test_ctrl_c_unwinds_the_run(self):
        def main():
            go(Channel().recv)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                sleep(1)

        with pytest.raises(KeyboardInterrupt):
            Schedule(max_steps=10**9).run(main)


class TestOutside:
    def test_a_real_lock_held_across_a_switch(self):
        lock, handoff = threading.Lock(), Channel()

        def blocked():
            with lock:
                handoff.send(1)

        def main():
            with lock:
                go(blocked)
                handoff.recv()

        with pytest.raises(Stuck, match=rf"'blocked' is stuck outside(?s:.*){HERE}") as stuck:
            Schedule(stuck_after=0.1).run(main)
        assert "remain" not in stuck.value.__notes__[0]  # unwinding `main` freed it

    def test_a_thread_that_stays_stuck_is_named_and_ends_when_it_can(self):
        gate, calls = threading.Event(), []

        def waits():
            gate.wait()
            calls.append(Channel(1).send(1))

        with pytest.raises(Stuck, match="could not be ended, and remain: 'waits'"):
            Schedule(stuck_after=0.1).run(waits)
        (thread,) = [thread for thread in threading.enumerate() if thread.name == "waits"]
        gate.set()
        thread.join()
        assert calls == []

    def test_an_executors_work_is_pending_and_outruns_virtual_time(self):
        def main(pool):
            outcome = select(pool.submit(time.sleep, 0.03), timeout=60)
            return type(outcome), now()

        async def amain(pool):
            async with asyncio.timeout(60):
                await asyncio.wrap_future(pool.submit(time.sleep, 0.03))
            await asyncio.get_running_loop().run_in_executor(pool, time.sleep, 0.03)
            return now()

        with ThreadPoolExecutor(1) as pool:
            pool.submit(bool).result()
            assert Schedule().run(main, pool) == (Received, 0)
            assert Schedule().run(amain, pool) == 0

    def test_a_future_that_another_task_finishes_an_hour_later(self):
        def main():
            future = Future()
            go(lambda: (sleep(3600), future.set_result(now())))
            return select(future).value.result()

        assert Schedule().run(main) == 3600

    def test_a_future_that_nobody_finishes(self):
        with pytest.raises(Stuck, match="'<lambda>' is parked in select on a future"):
            Schedule(stuck_after=0.1).run(lambda: select(Future()))

    def test_a_plain_thread_may_use_the_runs_channels(self):
        def main():
            replies = Channel()
            thread = threading.Timer(0.03, replies.send, ["late"])
            thread.start()
            return replies.recv(), thread.join()

        assert Schedule().run(main) == ("late", None)

    def test_sockets_work(self):
        async def main():
            async def greet(_, writer):
                writer.write(b"hello")
                writer.close()

            async with await asyncio.start_server(greet, "127.0.0.1") as server:
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
                greeting = await reader.read()
                writer.close()
            return greeting

        assert Schedule().run(main) == b"hello"


class TestStory:
    def test_it_tells_task_call_channel_and_line(self):
        def main():
            jobs, stop = Channel(1, name="jobs"), Channel(name="stop")
            jobs.send(1)
            select(jobs, stop)
            select(stop, timeout=2)
            with Group(timeout=1), pytest.raises(Cancelled):
                jobs.recv()

        schedule = Schedule()
        with pytest.raises(TimeoutError):
            schedule.run(main)
        at = [f"(test_schedule.py:{main.__code__.co_firstlineno + n})" for n in range(7)]
        assert [line.strip() for line in schedule.story.splitlines()[1:7]] == [
            f"main  send on channel 'jobs'  {at[2]}",
            f"main  select on channel 'jobs', channel 'stop': takes channel 'jobs'  {at[3]}",
            f"main  select on channel 'stop': waits, then times out  {at[4]}",
            "-- the clock reaches 2 s",
            f"main  recv on channel 'jobs': waits, then is cancelled  {at[6]}",
            "-- the clock reaches 3 s",
        ]

    def test_a_long_one_keeps_its_end(self):
        schedule = Schedule()
        schedule.run(gallery.race_at_the_end_of_a_long_run, True)
        assert len(schedule.story.splitlines()) < 15
        assert re.search(r"\.\.\. \d{3} more(?s:.*)'finished'", schedule.story)

    def test_names_stay_text(self):
        def task():
            Channel().recv()

        task.__name__ = "\x1b[2Jtask\n"
        with pytest.raises(Deadlock) as hang:
            Schedule().run(task)
        assert "\x1b" not in str(hang.value) + hang.value.__notes__[0]
        assert r"\x1b[2Jtask\n  recv" in hang.value.__notes__[0]


def test_asyncios_sets_of_tasks_have_the_same_order_in_every_run():
    async def main():
        order = []

        async def wait(number):
            try:
                await asyncio.sleep(9)
            finally:
                order.append(number)

        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1), asyncio.TaskGroup() as group:
                for number in range(6):
                    group.create_task(wait(number))
        futures = [asyncio.get_running_loop().create_future() for _ in range(6)]
        _, pending = await asyncio.wait(futures, timeout=1)
        return (*order, *map(futures.index, pending))

    assert len({Schedule().run(main) for _ in range(5)}) == 1


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("start", [lambda main: main(), lambda main: asyncio.run(main())])
def test_an_asyncio_task_whose_failure_nobody_asks_for_fails_the_run(start, kept):
    async def fail():
        raise KeyError

    async def main():
        tasks.append(asyncio.create_task(fail()))
        await asyncio.sleep(1)
        if asks:
            tasks[-1].exception()
        if not kept:
            tasks.clear()

    tasks, asks = [], True
    Schedule().run(start, main)
    asks = False
    with pytest.raises(KeyError) as caught:
        Schedule().run(start, main)
    assert "task 'fail'" in caught.value.__notes__[0]


def test_the_whole_story_leaves_nothing_out():
    def main():
        channel = Channel(100)
        for number in range(100):
            channel.send(number)

    schedule = Schedule()
    schedule.run(main)
    assert schedule.story.count("send on") == 10 and schedule.whole_story.count("send on") == 100
