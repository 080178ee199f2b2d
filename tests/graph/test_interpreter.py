"""Feeds and fetches, threads, persistent variables, dry runs and closing."""

import contextvars
import gc
import os
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import chankit
from chankit import Channel, Group, Pipeline
from chankit.gpu import Ragged, get_device, kernel
from chankit.graph import Graph, Interpreter, Scope
from chankit.graph.execution import Execution
from chankit.testing import Schedule
from tests.gpu.kernels import held, scale
from tests.graph.support import X, blend, fill_evens, mirror, run_once, same, workers
from tests.support import frequent_switches, run_python, until


def accumulator(initial=0 * X):
    graph = Graph()
    total = graph.variable("total", initial)
    graph.add(blend, graph.feed("x"), total, out=total)
    return graph, total


def test_feeds_go_by_position_or_name_and_fetches_come_in_order(device):
    graph = Graph()
    a, b = graph.feed("a"), graph.feed("self")
    y = graph.add(scale, a, b)
    with Interpreter(graph, device, [b, y, a]) as interpreter:
        for results in (interpreter.run(X, 2.0), interpreter.run(self=2.0, a=list(X))):
            assert (results[0], type(results[1])) == (2.0, np.ndarray)
            assert_array_equal(results[1:], [2 * X, X])


@pytest.mark.parametrize("place", ["cpu", None])
def test_an_empty_program_is_valid(place):
    assert run_once(Graph(), place, []) == ()


@pytest.mark.parametrize("place", ["same", "other", None])
def test_a_feed_may_be_on_a_device_and_is_never_changed(device, place):
    graph = Graph()
    x = graph.feed("x")
    fetch = [graph.add(np.sum, x), graph.add(np.max, x), graph.add(fill_evens, x, out=x)]
    feed, before = device.upload(X), device.stats()
    place = {"same": device, "other": get_device("cpu:1"), None: None}[place]
    total, largest, changed = run_once(graph, place, fetch, feed)
    assert (total, largest, list(changed)) == (36, 8, [2, 2, 4, 4, 6, 6, 8, 8])
    if place is device:
        assert device.stats().uploads == before.uploads
        assert device.stats().downloads == before.downloads + 2
    assert_array_equal(feed.to_host(), X)


@pytest.mark.parametrize("on_device", [False, True])
def test_sequence_offsets_are_kept(checked, on_device):
    graph = Graph()
    x = graph.feed("x")
    y = graph.add(Ragged, graph.add(scale, x.values, 2.0), x.offsets)
    count = graph.add(same, x.offsets.shape)
    batch = Ragged(X, [0, 3, 3, 8])
    results = run_once(graph, checked, [y, x, count], batch.to(checked) if on_device else batch)
    assert [list(each.offsets) for each in results[:2]] == [[0, 3, 3, 8]] * 2
    assert_array_equal([each.values for each in results[:2]], [2 * X, X])
    assert results[2] == (4,)


def test_each_operation_runs_once_after_its_predecessors_fetched_or_not():
    graph, log = Graph(), []
    root = graph.add(log.append, "root")
    middle = [graph.add(lambda _, n: log.append(n), root, n) for n in range(200)]
    graph.add(lambda _: log.append("join"), middle)
    with Interpreter(graph) as interpreter, frequent_switches():
        for _ in range(5):
            log.clear()
            interpreter.run()
            assert (log[0], sorted(log[1:-1]), log[-1]) == ("root", list(range(200)), "join")


def test_independent_host_functions_run_at_once_up_to_the_limit():
    graph, meeting = Graph(), threading.Barrier(3, timeout=30)
    for _ in range(6):
        graph.add(meeting.wait)
    with Interpreter(graph, workers=3) as interpreter:
        interpreter.run()
        assert len(workers()) == 3


def test_one_successor_stays_on_the_worker_and_the_others_go_to_the_channel():
    graph, meeting = Graph(), threading.Barrier(3, timeout=30)

    def here(*_):
        return threading.get_ident()

    root = graph.add(here, graph.add(here))
    branches = [graph.add(lambda _: here(meeting.wait()), root) for _ in range(3)]
    first, stayed, *sent = run_once(graph, None, [root, *branches])
    assert stayed == first
    assert len({first, *sent}) == 3


def test_launches_have_a_thread_of_their_own(checked):
    launchers, hosts = set(), set()
    spec = chankit.ArraySpec("float64", (None,))
    noting = kernel(out=lambda x: launchers.add(threading.get_ident()) or spec)(mirror.function)
    noting._programs = mirror._programs
    graph = Graph()
    x = graph.feed("x")
    for _ in range(4):
        graph.add(lambda _: hosts.add(threading.get_ident()), graph.add(noting, x))
    run_once(graph, checked, [], X)
    assert len(launchers) == 1
    assert not launchers & {threading.get_ident(), *hosts}


def test_host_functions_see_the_callers_context():
    graph, setting = Graph(), contextvars.ContextVar("setting")
    with Interpreter(graph, fetch=[graph.add(setting.get)]) as interpreter:
        for value in "ab":
            setting.set(value)
            assert interpreter.run() == (value,)


@pytest.mark.parametrize("place", ["device", None])
def test_persistent_variables_keep_their_values_and_fetches_never_change(device, place):
    graph, total = accumulator(initial := 0 * X)
    initial += 100
    with Interpreter(graph, place and device, [total]) as interpreter:
        first, second = interpreter.run(2 * X), interpreter.run(2 * X)
        assert_array_equal([*first, *second], [X, 2 * X])
        second[0][:] = interpreter.scope["total"][:] = -1
    assert_array_equal(interpreter.scope["total"], 2 * X)


def test_a_variable_shares_memory_with_neither_feeds_nor_fetches():
    graph = Graph()
    x, last = graph.feed("x"), graph.variable("last", 0 * X)
    view = graph.add(lambda array: array[:], last)
    graph.add(same, x, out=last)
    with Interpreter(graph, fetch=[view, x]) as interpreter:
        _, fed = interpreter.run(buffer := X.copy())
        buffer[:] = 0
        assert_array_equal([fed, interpreter.run(buffer)[0]], [X, X])


def test_the_last_write_in_the_program_is_kept_even_if_it_ends_first(checked):
    graph, gate = Graph(), Channel(1)
    v = graph.variable("v", X)
    graph.add(mirror, graph.add(lambda: gate.recv() * X), out=v)
    graph.add(gate.send, graph.add(len, graph.add(np.zeros, 3, out=v)))
    with Interpreter(graph, checked) as interpreter:
        interpreter.run()
    assert_array_equal(interpreter.scope["v"], np.zeros(3))


def test_a_shared_scope_wins_over_initial_values_across_places(device):
    with Interpreter(accumulator()[0], device) as first:
        first.run(2 * X)
        for place in (None, "cpu:1", device):
            run_once(accumulator(X + 100)[0], place, [], 2 * X, scope=first.scope)
            first.run(2 * X)
    assert_array_equal(first.scope["total"], 7 * X)


def test_a_scope_holds_only_persistent_variables_which_can_be_saved_and_restored(checked):
    graph, total = accumulator()
    with Interpreter(graph, checked, [total], scope=Scope({"total": X})) as interpreter:
        scope, saved = interpreter.scope, interpreter.scope.snapshot()
        interpreter.run(2 * X)
        scope["total"] = saved["total"]
        assert_array_equal(interpreter.run(2 * X), [2 * X])
    assert (list(scope), len(scope), "x" in scope) == (["total"], 1, False)
    for use in (lambda: scope["x"], lambda: scope.__setitem__("x", 0)):
        with pytest.raises(KeyError, match="'x'"):
            use()


@pytest.mark.parametrize("place", ["device", None])
def test_concurrent_runs_that_write_take_turns(device, place):
    graph, total = accumulator()
    with Interpreter(graph, place and device, [total]) as interpreter, frequent_switches():
        with Group() as group:
            runs = [group.go(interpreter.run, 2 * X) for _ in range(20)]
        assert sorted(run.result()[0][0] for run in runs) == list(range(1, 21))


def test_one_worker_serves_concurrent_runs_each_in_its_own_context():
    graph, setting, gate = Graph(), contextvars.ContextVar("setting"), Channel(2)
    graph.add(gate.recv)
    seen = [graph.add(setting.get) for _ in range(2)]

    def run(value):
        setting.set(value)
        return interpreter.run()

    with Interpreter(graph, fetch=seen, workers=1) as interpreter, Group() as group:
        runs = [group.go(run, value) for value in "ab"]
        until(lambda: len(interpreter._runs) == 2 and gate.stats().waiting_receivers)
        gate.send_many([None, None])
    assert [each.result() for each in runs] == [("a", "a"), ("b", "b")]


def test_concurrent_runs_that_only_read_overlap():
    graph, meeting = Graph(), threading.Barrier(3, timeout=30)
    x, v = graph.feed("x"), graph.variable("v", 10)
    y = graph.add(lambda x, v: meeting.wait() * 0 + x + v, x, v)
    with Interpreter(graph, fetch=[y]) as interpreter, Group() as group:
        runs = [group.go(interpreter.run, n) for n in range(3)]
        assert [run.result() for run in runs] == [(10,), (11,), (12,)]


@pytest.mark.parametrize("writes_on", ["device", "host"])
def test_a_reader_keeps_its_values_while_a_writer_runs(checked, writes_on):
    reading, writing, gate = Graph(), accumulator(X)[0], Channel()
    seen, pause = reading.variable("total", X), reading.add(gate.recv)
    seen = reading.add(scale if writes_on == "device" else np.multiply, seen, pause)
    if writes_on == "host":
        writing = Graph()
        total = writing.variable("total", X)
        writing.add(
            lambda total, x: np.add(total, x / 2, out=total), total, writing.feed("x"), out=total
        )
    with Interpreter(reading, checked, [seen]) as reader, Group() as group:
        run = group.go(reader.run)
        until(lambda: gate.stats().waiting_receivers == 1)
        run_once(writing, checked, [], 2 * X, scope=reader.scope)
        gate.send(1.0)
        assert_array_equal([*run.result(), reader.scope["total"]], [X, 2 * X])


def test_an_interpreter_is_a_pipeline_stage(device):
    graph = Graph()
    y = graph.add(blend, graph.feed("a"), graph.feed("b"))
    items = [(2 * X, n * X) for n in range(6)] + [{"b": 6 * X, "a": 2 * X}]
    with Interpreter(graph, device, [y]) as interpreter:
        for source in (Pipeline(items), Pipeline(items).to(device)):
            assert_array_equal(list(source.map(interpreter, workers=3)), np.outer(range(1, 8), X))


def test_arrays_nested_in_a_fetch_are_its_own_and_on_the_host(checked):
    graph = Graph()
    w, x = graph.variable("w", np.zeros(2)), graph.feed("x")
    report = graph.add(lambda w, x: {"z": w, "a": [x, checked.zeros(1), "text"]}, w, x)
    with Interpreter(graph, fetch=[report]) as interpreter:
        (result,) = interpreter.run(feed := np.zeros(2))
    assert list(result) == ["z", "a"]
    result["z"] += 1
    result["a"][0] += 1
    assert interpreter.scope["w"].tolist() == feed.tolist() == [0, 0]
    assert result["a"][1:] == [np.zeros(1), "text"]


def test_a_function_that_changes_a_variable_and_fails_leaves_no_stale_copy(checked):
    def bump(w):
        w += 1
        raise ValueError

    reading, writing = Graph(), Graph()
    seen = reading.add(scale, reading.variable("w", np.zeros(2)), 1.0)
    writing.add(bump, w := writing.variable("w", np.zeros(2)), out=w)
    with Interpreter(reading, checked, fetch=[seen]) as reader:
        reader.run()
        with Interpreter(writing, scope=reader.scope) as writer, pytest.raises(ValueError):
            writer.run()
        assert reader.run()[0].tolist() == reader.scope["w"].tolist() == [1, 1]


def test_a_worker_that_lingers_does_not_hide_a_dry_runs_variables(checked, monkeypatch):
    graph, runs, work = Graph(), [], Execution.work
    graph.add(scale, w := graph.variable("w", np.zeros(100)), 2.0, out=w)
    monkeypatch.setattr(Execution, "work", lambda run, step: runs.append(run) or work(run, step))
    with Interpreter(graph, checked) as interpreter:
        assert interpreter.dry_run().peak_device_bytes == 800
    assert runs and checked.stats().bytes_in_use == 0


def test_a_dry_run_really_runs_but_leaves_the_variables(device):
    graph, total = accumulator()
    calls, count = [], graph.variable("count", [0])
    graph.add(calls.append, total)
    graph.add(lambda count: count.__iadd__([1]), count, out=count)
    with Interpreter(graph, device) as interpreter:
        interpreter.run(2 * X)
        interpreter.dry_run(2 * X)
        assert_array_equal(calls, [X, 2 * X])
        assert_array_equal(interpreter.scope["total"], X)
        assert interpreter.scope["count"] == [0, 1]


def test_a_dry_run_reports_its_own_peak_afresh_and_not_the_end_state(checked):
    graph = Graph()
    x, kept = graph.feed("x"), graph.variable("kept", X)
    y = graph.add(np.sum, graph.add(mirror, graph.add(mirror, x)))
    graph.add(mirror, X, out=kept)
    bystander = checked.empty(1 << 16)
    with Interpreter(graph, checked, [y]) as interpreter:
        for length in (1000, 10, 10):
            peak = interpreter.dry_run(np.ones(length)).peak_device_bytes
            assert peak == 2 * 8 * length + 2 * X.nbytes
            interpreter.run(X)
    assert bystander.nbytes > peak


def test_a_dry_run_on_the_host_reports_its_time_and_no_bytes():
    def main():
        graph = Graph()
        graph.add(mirror, graph.add(lambda _: X, graph.add(chankit.sleep, 2)))
        graph.add(chankit.sleep, 3)
        with Interpreter(graph) as interpreter:
            return interpreter.dry_run()

    cost = Schedule().run(main)
    assert (cost.seconds, cost.peak_device_bytes) == (3, 0)


def test_a_dry_run_leaves_out_compiling(checked):
    graph, starts = Graph(), []
    graph.add(kernel(mirror.function), graph.add(lambda: starts.append(time.monotonic()) or X))
    with Interpreter(graph, checked) as interpreter:
        cost, end = interpreter.dry_run(), time.monotonic()
    compiled_by = starts[1]
    assert 0 < cost.seconds < end - compiled_by + (compiled_by - starts[0]) / 2


def test_a_run_waits_for_device_work_that_nothing_fetches(checked):
    graph, launched = Graph(), Channel(1)
    graph.add(launched.send, graph.add(mirror, X).shape)
    with Interpreter(graph, checked) as interpreter, Group() as group:
        assert interpreter.plan.analyzer.streams == ["compute 0"]
        with held(interpreter._streams["compute 0"]):
            run = group.go(interpreter.run)
            launched.recv()
            until(lambda: "work on checked" in chankit.dump())
            assert not run.done()


def test_close_ends_the_workers_and_frees_all_but_the_scope(checked):
    graph, total = accumulator()
    graph.add(np.sum, graph.add(blend, X, total))
    with Interpreter(graph, checked) as interpreter:
        interpreter.run(X)
        assert (len(workers()), checked.stats().bytes_in_use) == (2, 2 * X.nbytes)
    assert (workers(), checked.stats().bytes_in_use, interpreter.closed) == ([], X.nbytes, True)
    interpreter.close()
    for use in (interpreter.run, interpreter.dry_run, interpreter):
        with pytest.raises(RuntimeError, match="closed"):
            use(X)


def test_an_interpreter_that_is_dropped_leaves_no_thread_and_no_memory(checked):
    interpreter = Interpreter(accumulator()[0], checked)
    interpreter.cycle = interpreter
    interpreter.run(X)
    assert workers()
    del interpreter
    gc.collect()
    until(lambda: not workers() and checked.stats().bytes_in_use == 0)


def test_an_interpreter_from_outside_a_simulation_runs_inside_it():
    graph = Graph()
    with Interpreter(graph, fetch=[graph.add(abs, graph.feed("x"))]) as interpreter:
        results = (
            interpreter.run(-1),
            Schedule(seed=1).run(interpreter.run, -2),
            interpreter.run(-3),
        )
    assert results == ((1,), (2,), (3,))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_it_runs_in_a_forked_child_and_does_not_hold_up_the_exit():
    finished = run_python("""
        import os
        from chankit.graph import Graph, Interpreter

        graph = Graph()
        interpreter = Interpreter(graph, fetch=[graph.add(os.getpid)])
        interpreter.run()
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        else:
            with interpreter:
                print(interpreter.run() == (os.getpid(),), flush=True)
    """)
    assert finished.stdout.split() == ["True", "0"], finished.stderr
