"""Edges, copies, lifetimes and reuse: what is planned, and that it happens."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chankit import Channel, Group
from chankit.graph import Graph, Hazard, Interpreter, StepKind, ancestry
from tests.gpu.kernels import held, scale
from tests.graph.support import X, blend, copies, mirror, plan_of, run_once, same

BIG = np.ones(1000)


def edges(plan):
    return {(edge.source.name, edge.target.name): edge.hazards for edge in plan.edges}


def test_all_three_kinds_of_dependency_order_operations():
    graph = Graph()
    v = graph.add(int, name="a")
    graph.add(same, v, name="b")
    graph.add(int, out=v, name="c")
    graph.add(int, out=v, name="d")
    assert edges(plan_of(graph)) == {
        ("a", "b"): Hazard.READ_AFTER_WRITE,
        ("b", "c"): Hazard.WRITE_AFTER_READ,
        ("c", "d"): Hazard.WRITE_AFTER_WRITE,
    }


@given(st.lists(st.sets(st.integers(0, 30), max_size=4), max_size=30), st.sampled_from([2, 1024]))
def test_edges_are_the_transitive_reduction_or_beyond_the_window_imply_the_same(picks, window):
    graph, results, wanted = Graph(), [], set()
    for number, picked in enumerate(picks):
        inputs = {pick % number for pick in picked if number}
        results.append(graph.add(max, *[results[at] for at in inputs], name=str(number)))
        wanted |= {(str(at), str(number)) for at in inputs}

    def closure(pairs):
        while more := {(a, d) for a, b in pairs for c, d in pairs if b == c} - pairs:
            pairs = pairs | more
        return pairs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ancestry, "WINDOW", window)
        patch.setattr(ancestry, "_IN_WINDOW", (1 << window) - 1)
        planned = set(edges(plan_of(graph)))
    reached = closure(wanted)
    assert closure(planned) == reached
    if window > len(picks):
        assert planned == wanted - {(a, d) for a, b in reached for c, d in reached if b == c}


def test_redundant_edges_that_reach_far_back_along_a_chain_are_removed():
    graph = Graph()
    forward = [graph.add(int)]
    for _ in range(2 * ancestry.WINDOW):
        forward.append(graph.add(abs, forward[-1]))
    backward = forward[-1]
    for saved in reversed(forward):
        backward = graph.add(max, backward, saved)
    assert len(plan_of(graph).edges) == len(graph.operations) - 1


def test_each_value_is_copied_once_however_many_read_it(checked):
    graph = Graph()
    x = graph.feed("x")
    y = graph.add(blend, graph.add(mirror, x), x, name="y")
    sums = [graph.add(np.sum, y) for _ in range(3)]
    graph.add(blend, x, x, out=y)
    with Interpreter(graph, checked, [*sums, y, y, x]) as interpreter:
        up, down = (StepKind.UPLOAD, "x"), (StepKind.DOWNLOAD, y.name)
        assert copies(interpreter.plan) == [up, down, down]
        interpreter.run(X)
    assert (checked.stats().uploads, checked.stats().downloads) == (1, 2)


def test_constants_and_persistent_variables_are_uploaded_once_for_all_runs(checked):
    graph = Graph()
    total = graph.variable("total", X)
    graph.add(blend, graph.add(blend, X, X), total, out=total)
    with Interpreter(graph, checked) as interpreter:
        for _ in range(3):
            interpreter.run()
        assert (checked.stats().uploads, checked.stats().downloads) == (2, 0)
    assert_array_equal(interpreter.scope["total"], X + 3 * 0.75 * X)


def test_the_plan_is_built_once_and_serves_any_shape(device):
    graph = Graph()
    y = graph.add(mirror, graph.feed("x"))
    with Interpreter(graph, device, [y]) as interpreter:
        plan = interpreter.plan
        for length in (3, 0, 5000):
            assert_array_equal(interpreter.run(np.arange(1.0 * length))[0], range(length)[::-1])
        assert interpreter.plan is plan


def test_a_temporary_goes_after_its_last_use_and_an_unread_one_after_its_writer():
    graph, made = Graph(), {}

    def make(name, *after):
        made[name] = weakref.ref(array := np.ones(3))
        return array

    def alive(*after):
        return sorted(name for name, array in made.items() if array() is not None)

    used, unread = graph.add(lambda: (make("used"), make("unread")), outputs=2)
    first = graph.add(alive, used)
    second = graph.add(alive, first)
    with Interpreter(graph, fetch=[first, second]) as interpreter:
        assert interpreter.run() == (["used"], [])
        assert list(map(interpreter.plan.frees, graph.operations)) == [[unread], [used], []]


def test_a_value_lasts_until_the_slowest_of_its_readers_has_run():
    graph, gate = Graph(), Channel(1)
    y = graph.add(np.negative, X)
    slow = graph.add(lambda _, y: y.sum(), graph.add(gate.recv), y)
    graph.add(gate.send, graph.add(np.sum, y))  # The last reader in the program is the first done.
    assert run_once(graph, None, [slow]) == (-36,)


def test_memory_is_not_used_again_while_an_earlier_readers_stream_is_busy(checked):
    graph, launched = Graph(), Channel(1)
    y = graph.add(mirror, graph.feed("x"))
    slow, quick = graph.add(mirror, y), graph.add(mirror, y)
    quick = graph.add(scale, quick, graph.add(len, slow.shape))
    for _ in range(8):  # Each takes memory from the pool.
        quick = graph.add(mirror, quick)
    graph.add(launched.send, quick.shape)
    with Interpreter(graph, checked, [slow, quick]) as interpreter, Group() as group:
        stream = interpreter.plan.analyzer.stream_for(graph.operations[1])
        with held(interpreter._streams[stream]):
            run = group.go(interpreter.run, X)
            launched.recv()
        assert_array_equal(run.result(), [X, X])


def test_reading_only_a_shape_keeps_no_data_alive_and_copies_none(checked):
    graph = Graph()
    y = graph.add(mirror, graph.feed("x"))
    later = graph.add(np.sum, graph.add(mirror, y))
    seen = graph.add(lambda shape, _: (shape, checked.stats().bytes_in_use), y.shape, later)
    with Interpreter(graph, checked, [seen]) as interpreter:
        ((shape, in_use),) = interpreter.run(BIG)
        assert interpreter.plan.frees(graph.operations[1]) == [y]
    assert shape == BIG.shape
    assert in_use <= BIG.nbytes  # The download may be letting go of its own source.
    assert checked.stats().downloads == 1


def test_a_shape_is_that_of_the_version_which_was_current():
    graph = Graph()
    x, v = graph.feed("x"), graph.variable("v", np.ones((2, 3)))
    shapes = [graph.add(same, (x.shape, v.shape))]
    graph.add(lambda: (7, np.ones(4)), out=(x, v))
    shapes.append(graph.add(same, (x.shape, v.shape)))
    assert run_once(graph, None, shapes, X) == (((8,), (2, 3)), ((), (4,)))


def chain(function, *constants):
    graph = Graph()
    y = graph.feed("x")
    for _ in range(100):
        y = graph.add(function, y, *constants)
    return graph, [y]


@pytest.mark.parametrize(
    ("program", "inplace", "buffers"),
    [(chain(scale, 1.0), True, 1), (chain(scale, 1.0), False, 2), (chain(mirror), True, 2)],
)
def test_a_chain_needs_one_buffer_in_place_and_else_two(checked, program, inplace, buffers):
    graph, fetch = program
    assert_array_equal(run_once(graph, checked, fetch, BIG, inplace=inplace), [BIG])
    assert checked.stats().peak_bytes == buffers * BIG.nbytes


def test_of_several_spare_inputs_the_one_that_fits_is_reused(checked):
    graph = Graph()
    y = graph.add(blend, graph.feed("short"), graph.feed("long"))
    results = run_once(graph, checked, [y], X, np.tile(X, 2))
    assert_array_equal(results, [1.5 * X])
    assert checked.stats().peak_bytes == 3 * X.nbytes


def test_an_input_that_does_not_fit_is_not_reused(checked):
    graph = Graph()
    y = graph.add(blend, X, graph.feed("long"))
    assert_array_equal(run_once(graph, checked, [y], np.tile(X, 2)), [1.5 * X])


@pytest.mark.parametrize("source", ["feed", "host function"])
def test_reuse_spares_what_is_fed_fetched_kept_constant_or_still_to_be_read(checked, source):
    graph, theirs = Graph(), checked.upload(X)
    given = graph.feed("x")
    given = given if source == "feed" else graph.add(lambda: theirs)
    kept, written = graph.variable("kept", X), graph.variable("written", X)
    graph.add(scale, kept, 1.0, out=written)
    fetched, shared = graph.add(scale, kept, 1.0), graph.add(scale, kept, 1.0)
    inputs = given, kept, written, fetched, X, shared, shared
    doubled = [graph.add(scale, each, 2.0) for each in inputs]
    with Interpreter(graph, checked, [fetched, *doubled]) as interpreter:
        for _ in range(2):
            assert_array_equal(interpreter.run(theirs), [X] + [2 * X] * len(inputs))
    assert_array_equal([theirs.to_host(), *interpreter.scope.values()], [X, X, X])


def test_a_long_chain_needs_no_recursion():
    graph = Graph()
    y = graph.feed("x")
    for _ in range(20_000):
        y = graph.add(int.__add__, y, 1)
    assert run_once(graph, None, [y], 0) == (20_000,)


def test_a_plan_leaves_the_cycle_collector_few_objects_to_visit():
    graph = Graph()
    y = x = graph.feed("x")
    for _ in range(1000):
        y = graph.add(blend, x, y)
    interpreter = Interpreter(graph, "cpu")

    def tracked():
        gc.collect()
        return sum(type(each) is not dict for each in gc.get_objects())  # 3.14 tracks all dicts.

    before = tracked()
    plan = interpreter.plan
    assert tracked() - before < 5 * len(plan.steps)
    assert plan.waits[0] is plan.edges[0]
