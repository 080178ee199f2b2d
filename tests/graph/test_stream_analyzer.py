"""Which stream each step gets, and how each edge is kept."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from chankit import Channel, Group
from chankit.graph import Graph, Hazard, Interpreter, StreamAnalyzer, Sync
from tests.gpu import fake_driver
from tests.gpu.conftest import real_gpu
from tests.gpu.kernels import held
from tests.graph.support import X, blend, bounds, fill_evens, mirror, plan_of, same, syncs
from tests.support import ROOT, until

DIRECT, STREAM_WAIT, HOST_WAIT = Sync


def round_trip():
    graph = Graph()
    first = graph.add(mirror, graph.add(np.negative, graph.feed("x"), name="before"), name="first")
    second = graph.add(mirror, first, name="second")
    return graph, graph.add(same, graph.add(np.sort, second, name="after"), name="last")


def test_copies_have_streams_of_their_own_and_host_functions_have_none():
    analyzer = StreamAnalyzer(round_trip()[0], "cpu")
    streams = [analyzer.stream_for(step) for step in analyzer.steps]
    assert streams == [None, "upload", "compute 0", "compute 0", "download", None, None]


def test_a_host_only_plan_has_no_streams_and_no_events():
    graph, last = round_trip()
    plan = plan_of(graph, None, [last])
    assert (plan.analyzer.streams, plan.waits, len(plan.steps)) == ([], [], 5)
    assert set(syncs(plan).values()) == {DIRECT}


def test_each_edge_is_direct_a_stream_wait_or_a_host_wait():
    assert syncs(plan_of(round_trip()[0])) == {
        ("before", "upload before#0"): DIRECT,
        ("upload before#0", "first"): STREAM_WAIT,
        ("first", "second"): DIRECT,
        ("second", "download second#2"): STREAM_WAIT,
        ("download second#2", "after"): HOST_WAIT,
        ("after", "last"): DIRECT,
    }


def test_schedule_puts_each_successor_in_exactly_one_class():
    graph = Graph()
    y = graph.add(mirror, graph.feed("x"))
    for function in (mirror, mirror, np.sort):
        graph.add(function, y)
    source, heir, branch, host = graph.operations
    schedule = StreamAnalyzer(graph, "cpu").schedule(source, [host, branch, heir])
    assert (schedule.direct, schedule.stream_wait, schedule.host_wait) == ([heir], [branch], [host])


def test_independent_branches_get_different_streams_which_later_forks_use_again():
    graph = Graph()
    y = graph.feed("x")
    for _ in range(5):
        left, right = graph.add(mirror, y), graph.add(mirror, y)
        y = graph.add(blend, graph.add(mirror, left), graph.add(mirror, right))
    analyzer = StreamAnalyzer(graph, "cpu")
    streams = [analyzer.stream_for(operation) for operation in graph.operations]
    for at in range(0, 25, 5):
        assert streams[at] == streams[at + 2] != streams[at + 1] == streams[at + 3]
    assert set(streams) == {"compute 0", "compute 1"}


def test_branches_beyond_the_limit_share_streams_evenly():
    graph = Graph()
    x = graph.feed("x")
    for _ in range(6):
        graph.add(mirror, x)
    analyzer = StreamAnalyzer(graph, "cpu", streams=3)
    assert [analyzer.stream_for(each)[-1] for each in graph.operations] == list("012012")


def test_a_branch_runs_while_anothers_stream_is_held(checked):
    graph, arrived = Graph(), Channel(2)
    x = graph.feed("x")
    for _ in range(2):
        graph.add(arrived.send, graph.add(mirror, x).shape)
    with Interpreter(graph, checked) as interpreter, Group() as group:
        assert interpreter.plan.analyzer.streams == ["upload", "compute 0", "compute 1"]
        with held(interpreter._streams["compute 0"]):
            run = group.go(interpreter.run, X)
            assert [arrived.recv(), arrived.recv()] == [(8,), (8,)]
            assert interpreter._streams["compute 1"]._queue.last is not None
            interpreter._streams["compute 1"].synchronize()
            assert not run.done()


def test_an_event_guards_only_the_variables_that_link_the_pair():
    graph = Graph()
    low, high = graph.add(bounds, graph.feed("x"), graph.feed("y"))
    graph.add(mirror, low, name="heir")
    graph.add(mirror, high, name="branch")
    graph.add(np.zeros, low.shape)
    plan = plan_of(graph)
    by_target = {edge.target.name: edge for edge in plan.edges}
    assert by_target["branch"].guarded == (high,)
    assert (by_target["zeros"].guarded, plan.sync_for(by_target["zeros"])) == ((), DIRECT)


def test_consumers_share_their_producers_event_and_no_two_writers_do(checked):
    graph = Graph()
    y = graph.add(mirror, graph.feed("x"))
    low, high = graph.add(bounds, y, y)  # It inherits the stream.
    for each in (y, y, low, high):
        graph.add(mirror, each)
    with (
        Interpreter(graph, checked, streams=8) as interpreter,
        checked._engine.watch_waits() as waits,
    ):
        interpreter.run(X)
    events = [w.event for w in waits if not w.for_reuse and w.event.stream.name == "compute 0"]
    assert sorted(map(events.count, set(events))) == [1, 2]


@pytest.mark.parametrize("hazard", [Hazard.WRITE_AFTER_READ, Hazard.WRITE_AFTER_WRITE])
def test_an_overwrite_from_another_stream_waits_on_an_event(checked, hazard):
    graph = Graph()
    x, v = graph.feed("x"), graph.variable("v", X)
    if hazard is Hazard.WRITE_AFTER_READ:
        first, expected = graph.add(blend, x, v, name="first"), [1.5 * X, X[::-1]]
        graph.add(mirror, first)
    else:
        first, expected = graph.variable("w", X), [X, X[::-1]]
        graph.add(bounds, x, x, out=(first, v), name="first")
        graph.add(mirror, first)
    graph.add(mirror, x, out=v, name="second")
    with Interpreter(graph, checked, [first, v]) as interpreter:
        (edge,) = (e for e in interpreter.plan.waits if e.source.name == "first" and v in e.guarded)
        assert (edge.target.name, edge.hazards) == ("second", hazard)
        assert interpreter.plan.sync_for(edge) is STREAM_WAIT
        assert_array_equal(interpreter.run(X), expected)


def test_an_unfinished_download_is_waited_for_before_its_source_is_overwritten(checked):
    graph = Graph()
    x = graph.feed("x")
    y = graph.add(mirror, x)
    old = graph.add(same, y)
    graph.add(fill_evens, x, out=y)
    with Interpreter(graph, checked, [old]) as interpreter, Group() as group:
        assert syncs(interpreter.plan)["download mirror#0", "fill_evens"] is STREAM_WAIT
        with checked._engine.watch_waits() as waits, held(interpreter._streams["download"]):
            run = group.go(interpreter.run, X)
            until(lambda: any(w.waiter and w.event.stream.name == "download" for w in waits))
        assert_array_equal(run.result(), [X[::-1]])


def test_an_upload_cannot_reach_an_array_that_a_kernel_has_yet_to_read(checked):
    graph, launched = Graph(), Channel(1)
    x = graph.feed("x")
    before = graph.add(mirror, x)
    graph.add(np.negative, x, out=x)
    after = graph.add(mirror, x)
    graph.add(lambda *shapes: launched.send(shapes), before.shape, after.shape)
    with Interpreter(graph, checked, [before, after]) as interpreter, Group() as group:
        assert interpreter.plan.analyzer.stream_for(graph.operations[0]) == "compute 0"
        with held(interpreter._streams["compute 0"]):
            run = group.go(interpreter.run, X)
            launched.recv()
            interpreter._streams["upload"].synchronize()
        assert_array_equal(run.result(), [X[::-1], -X[::-1]])


def test_each_run_waits_only_on_events_that_it_recorded(checked):
    graph, last = round_trip()
    events = []
    with Interpreter(graph, checked, [last]) as interpreter:
        for _ in range(2):
            with checked._engine.watch_waits() as waits:
                interpreter.run(X)
            events.append({wait.event for wait in waits if not wait.for_reuse})
    assert list(map(len, events)) == [3, 3]
    assert not events[0] & events[1]


def test_a_run_never_waits_for_the_whole_device(device):
    graph, last = round_trip()
    with Interpreter(graph, device, [last]) as interpreter:
        interpreter.run(X)
        with held(device.stream()):
            assert_array_equal(interpreter.run(X), [-X[::-1]])


def test_the_launcher_goes_on_while_a_host_function_waits_for_its_download(checked):
    graph, threads = Graph(), Channel(2)
    y = graph.add(mirror, graph.feed("x"))
    graph.add(lambda _: threads.send(threading.current_thread()), y)
    graph.add(threads.send, graph.add(mirror, graph.add(mirror, y)).shape)
    with Interpreter(graph, checked) as interpreter, Group() as group:
        assert "download" in interpreter.plan.analyzer.streams
        with held(interpreter._streams["download"]):
            group.go(interpreter.run, X)
            assert threads.recv() == (8,)
        assert threads.recv() is not threading.current_thread()


@pytest.mark.cuda
def test_later_runs_make_no_events(monkeypatch):
    gpu = real_gpu()
    from chankit.gpu.backends.cuda_events import EventPool

    graph, last = round_trip()
    handles, take = set(), EventPool.take

    def noting(pool, owner, timed):
        event = take(pool, owner, timed)
        handles.add(int(event))
        return event

    monkeypatch.setattr(EventPool, "take", noting)
    with Interpreter(graph, gpu, [last]) as interpreter:
        for _ in range(100):
            interpreter.run(X)
    assert len(handles) < 25  # Each run records four, and the pools hold on to the last few.


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="the fake driver is for Linux")
def test_the_tests_that_need_a_gpu_pass_on_the_fake_driver(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/graph"]
    command += ["-p", "tests.gpu.fake_driver.emulation", "-p", "no:cacheprovider"]
    environment = fake_driver.build(tmp_path)
    finished = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "skipped" not in finished.stdout
