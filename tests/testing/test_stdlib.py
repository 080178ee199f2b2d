"""`stdlib=True`: threads, locks, queues, executors and clocks."""

import asyncio
import concurrent.futures
import ctypes
import importlib.util
import logging
import queue
import re
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from threading import Barrier, Condition, Event, Lock, RLock, Semaphore, Thread, Timer
from time import sleep

import pytest
from hypothesis import given, settings

import chankit
from chankit import Channel, Group, Pipeline, Received, go, now, select
from chankit.testing import Deadlock, Schedule, Stuck, TooManySteps, explore, schedules
from tests.support import run_python
from tests.testing.support import failures, outcomes, together

SEEDS = range(12)
EARLY_LOCK, EARLY_RLOCK, EARLY_QUEUE = Lock(), RLock(), queue.Queue()


def run(fn, *args, seed=None, **keywords):
    return Schedule(seed=seed, stdlib=True, **keywords).run(fn, *args)


def raising(kind, wait):
    with pytest.raises(kind):
        wait(timeout=60)


def c_function(builtin):
    table = ctypes.c_void_p.from_address(id(builtin) + object.__basicsize__).value
    return ctypes.c_void_p.from_address(table + ctypes.sizeof(ctypes.c_void_p)).value


def patchable():
    builtins = sleep, time.time, Lock().acquire, RLock().__exit__, queue.SimpleQueue().get
    owners = threading, Thread, Event, Future, ThreadPoolExecutor
    filters = [*logging.getLogger("concurrent.futures").filters]
    hook = threading.excepthook  # pytest may change it for each phase of a test
    functions = [[f for f in vars(owner).values() if callable(f) and f != hook] for owner in owners]
    return [*map(c_function, builtins)], functions, filters, [*vars(Barrier).values()]


@pytest.fixture(autouse=True)
def leaves_the_process_as_it_was(caplog, capsys):
    threads, before = set(threading.enumerate()), patchable()
    yield
    assert set(threading.enumerate()) <= threads
    assert patchable() == before
    assert (caplog.get_records("call"), capsys.readouterr().err) == ([], "")


class TestBugsThatPassedBefore:
    def test_check_then_sleep_then_act(self):
        def main():
            stock = [1]

            def buy():
                if stock:
                    sleep(0.001)
                    stock.pop()

            with Group() as group:
                group.go(buy)
                group.go(buy)

        assert outcomes(main) == {None}
        assert ExceptionGroup in outcomes(main, stdlib=True)

    def test_a_channel_race_in_an_executor(self):
        def main():
            jobs = Channel(1)
            jobs.send("job")
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda _: jobs.can_recv() and jobs.recv(), range(2)))

        assert Deadlock in outcomes(main, stdlib=True, preemptions=1, reduce=True)

    def test_locks_in_opposite_orders_name_holders_and_lines(self):
        def transfer(first, second):
            with first:  # noqa: SIM117
                with second:
                    pass

        def main():
            a, b = Lock(), RLock()
            together(lambda: transfer(a, b), lambda: transfer(b, a))

        error = failures(main, stdlib=True, preemptions=1)[0].error
        took, waits = (f"{__file__}:{transfer.__code__.co_firstlineno + n}" for n in (1, 2))
        one, two = "'Thread-1 (<lambda>)'", "'Thread-2 (<lambda>)'"
        assert str(error).splitlines()[2:] == [
            f"  {one} is parked in acquire on RLock 1 at {waits}, which {two} took at {took}",
            f"  {two} is parked in acquire on Lock 1 at {waits}, which {one} took at {took}",
        ]
        assert "acquire on RLock 1: waits to the end" in error.__notes__[-1]


def a_lock_round_a_send():
    items = Channel()

    def send():
        with EARLY_LOCK:
            items.send(1)

    go(send), go(send)
    return items.recv() + items.recv()


def a_queue(kind=lambda: queue.Queue(1)):
    items = kind()
    go(lambda: [items.put(1), items.put(1)])
    return items.get() + items.get()


def a_simple_queue():
    return a_queue(queue.SimpleQueue)


def a_queue_made_earlier():
    return a_queue(lambda: EARLY_QUEUE)


def an_event():
    event = Event()
    go(event.set)
    return event.wait() + 1


def an_event_that_is_polled():
    event = Event()
    Timer(1, event.set).start()
    while not event.is_set():
        pass
    return 2


def a_logging_handler_that_sends():
    records, logger, handler = Channel(), logging.Logger("sends"), logging.Handler()
    handler.emit = records.send
    logger.addHandler(handler)
    go(lambda: logger.error("a")), go(lambda: logger.error("b"))
    return len({records.recv().msg, records.recv().msg})


def a_condition_held_twice():
    condition, ready = Condition(), []

    def tell():
        with condition:
            ready.append(2)
            condition.notify()

    with condition, condition:
        go(tell)
        return condition.wait_for(lambda: ready)[0]


def a_semaphore_and_a_barrier():
    seats, barrier, places = Semaphore(2), Barrier(2), []

    def meet():
        with seats:
            places.append(barrier.wait())

    together(meet, meet)
    return len(set(places))


def an_executors_future_in_a_select():
    with ThreadPoolExecutor(1) as pool:
        return select(pool.submit(lambda: sleep(3600) or 2)).value.result()


def an_executor_in_a_pipeline():
    with ThreadPoolExecutor(2) as pool, Pipeline([-1, 1]).map(abs, executor=pool).run() as items:
        return sum(items)


def tasks_in_wait():
    return len(concurrent.futures.wait([go(sleep, 60), go(chankit.sleep, 60)]).done)


async def an_executor_under_asyncio():
    with ThreadPoolExecutor(1) as pool:
        await asyncio.get_running_loop().run_in_executor(pool, sleep, 3600)
    await asyncio.to_thread(sleep, 3600)
    return 2


def a_callback_that_sets_an_event():
    items, event = Channel(), Event()
    items.enqueue_recv(None, lambda action, item: event.set() or True)
    go(items.send, 1), go(len, items)
    return event.wait() + 1


def a_lock_and_a_sleep_inside_locked():
    items = Channel(2)

    def send():
        with items.locked(), EARLY_LOCK:
            sleep(1)
            items.send(1)

    together(send, send)
    return now()


@pytest.mark.parametrize(
    "program",
    [
        a_lock_round_a_send,
        a_queue,
        a_simple_queue,
        a_queue_made_earlier,
        an_event,
        an_event_that_is_polled,
        a_logging_handler_that_sends,
        a_condition_held_twice,
        a_semaphore_and_a_barrier,
        an_executors_future_in_a_select,
        an_executor_in_a_pipeline,
        tasks_in_wait,
        an_executor_under_asyncio,
        a_callback_that_sets_an_event,
        a_lock_and_a_sleep_inside_locked,
    ],
)
def test_a_correct_program_passes_and_replays(program):
    for seed in SEEDS:
        schedule = Schedule(seed=seed, stdlib=True)
        assert schedule.run(program) == 2
        replay = eval(re.search(r"Schedule\(.*\)(?=\.run)", schedule.story)[0])
        replay.run(program)
        assert replay.story == schedule.story


def test_without_it_being_stuck_on_a_lock_names_it():
    with pytest.raises(Stuck, match="stdlib=True"):
        Schedule(stuck_after=0.05).run(Event().wait, 0.3)


class TestClocks:
    def test_every_way_to_reach_them_is_virtual(self):
        def main(default=time.sleep, read=time.monotonic):
            start = time.time(), time.perf_counter(), time.time_ns()
            sleep(1000), default(2000), time.sleep(0.5)
            assert read() == now() == time.monotonic_ns() / 1e9 == 3000.5
            assert time.time() - start[0] == time.perf_counter() - start[1] == 3000.5
            return start

        assert run(main) == run(main, seed=1)

    @pytest.mark.parametrize(
        "wait",
        [
            lambda: Event().wait(60),
            lambda: Semaphore(0).acquire(timeout=60),
            lambda: [lock := Lock(), lock.acquire(), lock.acquire(timeout=60)],
            lambda: raising(queue.Empty, queue.Queue().get),
            lambda: raising(queue.Empty, queue.SimpleQueue().get),
            lambda: raising(TimeoutError, Future().result),
            lambda: [t := Thread(target=Event().wait, daemon=True), t.start(), t.join(60)],
        ],
    )
    def test_timeouts(self, wait):
        assert run(lambda: (wait(), now())[1]) == 60

    @pytest.mark.parametrize(
        "call",
        [
            lambda: sleep(-1),
            lambda: sleep("1"),
            lambda: sleep(float("nan")),
            lambda: Lock().acquire(False, 1),
            lambda: RLock().acquire(timeout=-2),
            lambda: Lock().acquire(colour=1),
            lambda: Lock().release(),
            lambda: RLock().release(),
            lambda: queue.SimpleQueue().get(timeout=-1),
            lambda: queue.SimpleQueue().get_nowait(),
            lambda: Thread().join(),
            lambda: threading.current_thread().join(),
            lambda: [thread := Thread(), thread.start(), thread.start()],
        ],
    )
    def test_misuse_raises_what_it_really_would(self, call):
        with pytest.raises(Exception) as real:
            call()
        with pytest.raises(real.type, match=re.escape(str(real.value)) or None):
            run(call)

    def test_a_thread_outside_keeps_real_time(self):
        with ThreadPoolExecutor(1) as pool:
            before = time.monotonic()
            assert run(lambda: pool.submit(time.monotonic).result()) >= before > 0

    def test_a_failure_after_an_early_timer_names_the_keyword(self):
        def main():
            event = Event()
            go(event.set)
            assert event.wait(60)

        assert "eager_timers=False" in failures(main, stdlib=True)[0].error.__notes__[-1]
        assert failures(main, stdlib=True, eager_timers=False) == []


class TestTheEndOfARun:
    def test_it_waits_for_threads_and_unwinds_daemons(self):
        def beat():
            try:
                while True:
                    sleep(1)
            finally:
                log.append("daemon")

        def main():
            assert not Thread().daemon
            Thread(target=beat, daemon=True).start()
            Timer(5.5, log.append, ["timer"]).start()

        log = []
        run(main)
        assert log == ["timer", "daemon"]

    def test_a_daemon_that_never_waits(self):
        def spin():
            while True:
                sleep(0)

        for seed in SEEDS:
            run(lambda: Thread(target=spin, daemon=True).start(), seed=seed)

    @pytest.mark.parametrize("kind", [queue.SimpleQueue, queue.Queue])
    def test_a_daemon_that_only_puts(self, kind):
        def main():
            items = kind()
            Thread(target=lambda: [items.put(1) for _ in iter(int, 1)], daemon=True).start()
            return items.get()

        assert run(main) == 1

    def test_an_unwound_task_gives_back_its_semaphore(self):
        def use():
            with seats:
                pass

        def main():
            Thread(target=use, daemon=True).start()
            sleep(0)

        seats = Semaphore(1)
        assert outcomes(main, stdlib=True) == {None}
        assert seats.acquire(blocking=False)

    def test_a_thread_that_is_left_waiting(self):
        with pytest.raises(Deadlock, match=r"left tasks waiting\n  'Thread-1 \(get\)' .* Queue 1"):
            run(lambda: Thread(target=queue.Queue().get).start())

    def test_an_executor_finishes_its_calls_and_still_works_afterwards(self):
        def main():
            pool = ThreadPoolExecutor(2)
            return pool, [pool.submit(sleep, 60) for _ in range(3)]

        for seed in SEEDS:
            pool, futures = run(main, seed=seed)
            assert all(future.done() for future in futures)
            with pool:
                assert pool.submit(abs, -1).result(30) == 1

    def test_a_failed_run_drops_an_executors_other_calls(self):
        def main():
            pool = ThreadPoolExecutor(1)
            pool.submit(Event().wait)
            pool.submit(calls.append, 1).result()

        calls = []
        with pytest.raises(Deadlock, match="'main' is parked in result on Future"):
            run(main)
        assert calls == []

    def test_a_threads_exception_fails_it(self):
        with pytest.raises(ZeroDivisionError, match=r"Raised in thread 'Thread-1 \(<lambda>\)'"):
            run(together, lambda: 1 / 0)
        run(together, sys.exit)

    @pytest.mark.parametrize("lock", [EARLY_LOCK, EARLY_RLOCK])
    def test_a_failed_run_releases_its_locks(self, lock):
        with pytest.raises(Deadlock, match=r"which 'Thread-1 \(acquire\)' took.*before it ended"):
            run(lambda: (together(lock.acquire), together(lock.acquire)))
        assert lock.acquire(blocking=False)
        lock.release()

    def test_an_endless_loop(self):
        with pytest.raises(TooManySteps):
            run(lambda: [*iter(Event().is_set, True)], max_steps=200)

    def test_a_stuck_thread_does_not_keep_python_from_exiting(self):
        finished = run_python("""
            import os, threading
            from chankit.testing import Schedule
            reader = threading.Thread(target=os.read, args=(os.pipe()[0], 1), name="reader")
            Schedule(stdlib=True, stuck_after=0.1).run(lambda: reader.start())
        """)
        assert "could not be ended, and remain: 'reader'" in finished.stderr


class TestOutside:
    def test_an_earlier_executor_is_waited_for_in_real_time(self):
        def main():
            futures = [pool.submit(sleep, 0.03) for _ in range(2)]
            assert type(select(futures[0])) is Received
            assert len(list(as_completed(futures))) == 2
            return early.result(60), pool.submit(sleep, 0.03).result(), now()

        with ThreadPoolExecutor(3) as pool:
            early = pool.submit(sleep, 0.1)
            assert run(main) == (None, None, 0)

    def test_an_earlier_executor_stays_outside_through_an_earlier_bound_method(self):
        with ThreadPoolExecutor(1) as pool:
            submit = pool.submit
            for seed in SEEDS:
                assert run(lambda: submit(abs, -1).result(), seed=seed) == 1
            assert submit(abs, -2).result(30) == 2

    def test_a_call_on_an_earlier_executor_may_wake_a_task(self):
        def main():
            done = queue.Queue()
            future = pool.submit(sleep, 0.03)
            future.add_done_callback(lambda _: (sleep(0.03), done.put(1)))
            return done.get()

        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()  # its thread is older than the run
            assert run(main) == 1
            with pytest.raises(Deadlock):
                run(lambda: (pool.submit(int, "raises"), Event().wait()))

    def test_a_future_that_outlasts_its_moment(self, monkeypatch):
        monkeypatch.setattr("chankit.testing.outside._TO_FINISH", 0)
        with ThreadPoolExecutor(1) as pool:
            assert run(lambda: (pool.submit(sleep, 0.05).result(60), now())) == (None, 0)

    @pytest.mark.parametrize("moment", [0, 1])
    @pytest.mark.parametrize("kind", [Lock, RLock])
    def test_an_earlier_thread_and_its_lock(self, kind, moment, monkeypatch):
        def hold():
            with lock:
                held.set()
                sleep(0.05)
            sleep(0.05)

        def main():
            with lock:
                thread.join()
            return thread.is_alive(), now()

        monkeypatch.setattr("chankit.testing.outside._TO_FINISH", moment)
        lock, held, thread = kind(), Event(), Thread(target=hold)
        thread.start()
        held.wait()
        assert run(main) == (False, 0)

    def test_runs_with_and_without_it_at_once(self):
        def orders(stdlib):
            program = a_queue if stdlib else lambda: go(time.time).result() > 1_735_689_600
            return [Schedule(seed=seed, stdlib=stdlib).run(program) for seed in SEEDS]

        with ThreadPoolExecutor(3) as pool:
            assert [set(each) for each in pool.map(orders, [True, False, True])] == [
                {2},
                {True},
                {2},
            ]

    def test_a_process_takes_real_time(self):
        assert run(lambda: chankit.spawn(abs, -2).result()) == 2


class TestRunsRepeat:
    def test_sets_of_futures_and_threads(self):
        def main():
            threads = [Thread() for _ in range(8)]
            with ThreadPoolExecutor(2) as pool:
                futures = {pool.submit(abs, number): number for number in range(8)}
            order = [futures[each] for each in as_completed(futures)]
            return futures, (*order, *map(threads.index, set(threads)))

        results = [run(main) for _ in range(5)]
        assert len({order for _, order in results}) == 1
        futures = results[0][0]
        assert all(futures[each] == each.result() for each in list(futures))

    def test_an_import_and_a_logger_that_only_the_first_run_sets_up(self, tmp_path, monkeypatch):
        def main():
            go(sleep, 0)
            logger.debug("takes a lock to fill a cache")
            __import__("imported_once")

        source = "import threading, chankit\nwith threading.Lock(): chankit.Channel().close()\n"
        (tmp_path / "imported_once.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        logger = logging.getLogger("test_stdlib.unused")
        assert outcomes(main, stdlib=True) == {None}
        del sys.modules["imported_once"]


def test_a_subclass_of_thread_is_itself():
    class Worker(Thread):
        def run(self):
            self.seen = threading.current_thread(), self.daemon, self.is_alive()

    def main():
        (worker := Worker()).start()
        assert worker.ident is not None
        worker.join()
        return worker

    worker = run(main)
    assert worker.seen == (worker, False, True)
    assert repr(worker).startswith("<Worker(Thread-1, stopped")
    assert "run" not in vars(worker)


def test_a_class_that_watches_its_subclasses_sees_no_new_one():
    class Service(Thread):
        def __init_subclass__(cls, *, port):
            ports.append(port)

    ports = []

    class Web(Service, port=80):
        pass

    class Slotted(Thread):
        __slots__ = ("field",)

    assert run(lambda: [hash(Web()), hash(Slotted())]) == [0, 1]
    assert ports == [80]


@settings(max_examples=10)
@given(schedules(stdlib=True))
def test_under_hypothesis(schedule):
    assert schedule.run(a_queue) == 2


@pytest.mark.schedule(stdlib=True, lines=[__name__])
def test_under_the_fixture(schedule):
    assert schedule.run(an_event) == 2
    assert f"stdlib=True, lines=['{__name__}']" in repr(schedule)


def test_it_must_be_true_or_false():
    with pytest.raises(TypeError, match="stdlib must be True or False"):
        explore(bool, stdlib="yes")


def test_threads_that_keep_waking_each_other_starve_no_sleeper():
    def chatter(changed):
        with changed:
            while True:
                changed.wait(1)
                changed.notify_all()

    def main():
        changed = Condition()
        for _ in range(2):
            Thread(target=chatter, args=[changed], daemon=True).start()
        time.sleep(2)
        return now()

    assert run(main) >= 2


class TestOtherSimpleQueues:
    def test_a_copy_of_the_module_waits_and_raises_its_own_empty(self):
        spec = importlib.util.find_spec("_queue")
        spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
        assert copy.Empty is not queue.Empty

        def main():
            items = copy.SimpleQueue()
            raising(copy.Empty, items.get)
            Timer(1, items.put, ["late"]).start()
            return items.get()

        assert run(main) == "late"

    def test_get_calls_none_of_a_subclasss_methods(self):
        class Blocking(queue.SimpleQueue):
            get_nowait = qsize = None

        def main():
            items = Blocking()
            Timer(1, items.put, ["late"]).start()
            return items.get()

        assert run(main) == "late"
