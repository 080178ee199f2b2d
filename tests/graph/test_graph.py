"""Building a graph, and refusing bad input before anything runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from chankit import ArraySpec
from chankit.gpu import get_device, kernel
from chankit.graph import Graph, Interpreter, StreamAnalyzer
from tests.gpu.test_exchange import Foreign
from tests.graph.support import VECTOR, X, blend, bounds, mirror, run_once, same


@pytest.fixture
def graph():
    return Graph()


def test_arguments_may_be_constants_keywords_and_nested(graph, checked):
    x, log = graph.feed("x"), []
    y = graph.add(blend, y=x, x=np.ones(8))
    joined = graph.add(np.concatenate, [x, y, [0.0]], axis=0)
    summed = graph.add(lambda *, parts: parts["a"] + parts["b"][0], parts={"b": (y, 1), "a": x})
    graph.add(list.append, log, x.shape)
    results = run_once(graph, checked, [joined, summed], X)
    assert_array_equal(results[0], [*X, *(X + 0.5), 0])
    assert_array_equal(results[1], 2 * X + 0.5)
    assert log == [(8,)]


@pytest.mark.parametrize("place", ["device", None])
def test_a_kernel_takes_the_same_lists_and_arrays_on_a_device_as_on_the_host(graph, device, place):
    first, elsewhere = graph.feed("first"), get_device("cpu:1").upload(X)
    given = list(X), [first, *X[1:]], Foreign(X), elsewhere, device.upload(X)
    fetch = [graph.add(blend, each, each) for each in given]
    with Interpreter(graph, place and device, fetch) as interpreter:
        for _ in range(2):
            assert_array_equal(interpreter.run(1.0), [1.5 * X] * len(given))
    assert_array_equal(given[-1].to_host(), X)


@pytest.mark.parametrize("place", ["device", None])
def test_operations_may_have_several_outputs(graph, checked, place):
    x = graph.feed("x")
    low, high = graph.add(bounds, x, graph.add(mirror, x, out=VECTOR))
    whole, rest = graph.add(divmod, high, low, outputs=2)
    assert graph.add(lambda a, b: (b, a), whole, rest, out=(whole, rest)) == (whole, rest)
    graph.add(bounds, whole, rest, out=(high, low))
    results = run_once(graph, place and checked, [whole, rest, high, low], X)
    quotient, remainder = divmod(np.maximum(X, X[::-1]), np.minimum(X, X[::-1]))
    assert_array_equal(results[:2], [remainder, quotient])
    assert_array_equal(results[2:], np.sort([remainder, quotient], axis=0))


def test_a_kernel_whose_outputs_depend_on_its_arguments_needs_their_count(graph, checked):
    pair = kernel(out=lambda x, y: (VECTOR, VECTOR))(bounds.function)
    pair._programs = bounds._programs
    x = graph.feed("x")
    assert_array_equal(run_once(graph, checked, graph.add(pair, x, x, outputs=2), X), [X, X])
    graph.add(pair, x, x)
    with pytest.raises(TypeError, match="outputs=2"):
        run_once(graph, checked, [], X)


@pytest.mark.parametrize(("result", "error"), [((1, 2, 3), ValueError), (X[:2], TypeError)])
def test_a_wrong_number_of_results_is_the_operations_error(graph, result, error):
    graph.add(same, result, outputs=2)
    with pytest.raises(error, match=r"(?s)2 results.*operation 'same'"):
        run_once(graph, None, [])


def test_a_host_function_never_receives_out(graph):
    total = graph.variable("total", 1)
    graph.add(lambda **keywords: keywords, out=total)
    assert run_once(graph, None, [total]) == ({},)


def test_an_interpreter_takes_the_graph_as_it_was_and_leaves_it_usable(graph):
    x, calls = graph.feed("x"), []
    y = graph.add(abs, x)
    with Interpreter(graph, fetch=[y]) as early:
        graph.add(calls.append, graph.feed("more"))
        assert (early.run(-1), calls) == ((1,), [])
    assert (run_once(graph, None, [y], -2, "late"), calls) == ((2,), ["late"])


async def coroutine_function():
    pass


STRANGER = Graph().feed("stranger")


@pytest.mark.parametrize(
    ("mistake", "error", "culprit"),
    [
        (lambda g, x: g.feed("x"), ValueError, "'x'"),
        (lambda g, x: g.variable("x", 0), ValueError, "'x'"),
        (lambda g, x: g.variable("v", x), TypeError, "'v'"),
        (lambda g, x: g.feed(3), TypeError, "not 3"),
        (lambda g, x: g.add(3), TypeError, "not 3"),
        (lambda g, x: g.add(coroutine_function), TypeError, "coroutine_function"),
        (lambda g, x: g.add(same, STRANGER), ValueError, "'stranger'.*another graph"),
        (lambda g, x: g.add(same, {"k": [STRANGER.shape]}), ValueError, "'stranger'"),
        (lambda g, x: g.add(same, x, out=STRANGER), ValueError, "'stranger'"),
        (lambda g, x: g.add(same, x, out=X), TypeError, "out must be a variable"),
        (lambda g, x: g.add(same, x, out=()), TypeError, "out must be a variable"),
        (lambda g, x: g.add(same, x, out=ArraySpec("int8")), TypeError, "out must be a variable"),
        (lambda g, x: g.add(same, x, out=(x, x)), ValueError, "twice"),
        (lambda g, x: g.add(same, x, outputs=0), ValueError, "outputs"),
        (lambda g, x: g.add(same, x, out=x, outputs=2), ValueError, "outputs=2"),
        (lambda g, x: g.add(bounds, x, x, outputs=3), ValueError, "outputs=3"),
        (lambda g, x: g.add(blend, x), TypeError, "'blend'.*'y'"),
        (lambda g, x: g.add(blend, [x], STRANGER), ValueError, "'stranger'"),
        (lambda g, x: np.sort(x), TypeError, "graph.add"),
        (lambda g, x: [*x], TypeError, "outputs="),
        (lambda g, x: Interpreter(g, fetch=x), TypeError, "list of variables"),
        (lambda g, x: Interpreter(g, fetch=["x"]), TypeError, "'x'.*not a variable"),
        (lambda g, x: Interpreter(g, fetch=[STRANGER]), TypeError, "'stranger'.*another graph"),
        (lambda g, x: Interpreter(g, "tpu"), ValueError, "'tpu'"),
        (lambda g, x: Interpreter(g, scope={}), TypeError, "scope"),
        (lambda g, x: Interpreter(g, workers=0), ValueError, "workers"),
        (lambda g, x: Interpreter(g, streams=0), ValueError, "streams"),
        (lambda g, x: Interpreter([g]), TypeError, "must be a Graph"),
        (lambda g, x: StreamAnalyzer(g).stream_for(x), ValueError, "not an operation"),
    ],
)
def test_a_mistake_is_named_and_adds_nothing(graph, mistake, error, culprit):
    x = graph.feed("x")
    with pytest.raises(error, match=culprit):
        mistake(graph, x)
    assert (graph.operations, graph.feeds, graph.variables) == ((), (x,), ())


@pytest.mark.parametrize("method", ["run", "dry_run"])
@pytest.mark.parametrize(
    ("args", "named", "culprit"),
    [
        ((1,), {}, r"missing feeds: \['b'\]"),
        ((1, 2, 3), {}, "got 3 feeds, but the graph has 2"),
        ((1, 2), {"c": 3}, "unknown feed 'c'"),
        ((1, 2), {"a": 3}, "'a' is given both"),
        ((1, STRANGER), {}, "'b' must be a value"),
    ],
)
def test_wrong_feeds_are_refused_before_anything_runs(graph, method, args, named, culprit):
    calls = []
    graph.add(calls.append, 0)
    graph.add(max, graph.feed("a"), graph.feed("b"))
    with Interpreter(graph) as interpreter, pytest.raises(TypeError, match=culprit):
        getattr(interpreter, method)(*args, **named)
    assert calls == []
