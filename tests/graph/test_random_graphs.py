"""Random programs of host functions, kernels and overwrites, against NumPy in program order."""

import threading
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chankit import Group, sleep
from chankit.graph import Graph, Interpreter, Sync
from chankit.graph.frame import Frame
from chankit.testing import checked_device, schedules
from tests.graph.support import X, blend, bounds, fill_evens, mirror, same

FEEDS = [X, X**2]
KEPT = {"p": -X, "q": X[::-1] * 3}


def subtract(a, b):
    sleep(0)  # A simulation may switch here.
    return a - b


def swap(a, b):
    return b, a


def evens(x, old):
    return np.where(np.arange(8) % 2, old, x + 1)


class Kind(NamedTuple):
    function: object
    reference: object
    inputs: int
    outputs: int = 1


KINDS = [
    Kind(blend, lambda x, y: x * 0.5 + y, 2),
    Kind(mirror, lambda x: x[::-1], 1),
    Kind(bounds, lambda x, y: (np.minimum(x, y), np.maximum(x, y)), 2, 2),
    Kind(fill_evens, evens, 1),
    Kind(subtract, np.subtract, 2),
    Kind(same, same, 1),
    Kind(swap, swap, 2, 2),
    Kind(np.ones, np.ones, 1),
]


@st.composite
def programs(draw):
    """Lines of (kind, inputs, outputs, whether overwritten), and fetches. Variables are numbers."""
    lines, count = [], len(FEEDS) + len(KEPT)

    def some(number, **options):
        recent = st.integers(max(0, count - 3), count - 1) | st.integers(0, count - 1)
        return draw(st.lists(recent, min_size=number, max_size=number, **options))

    for _ in range(draw(st.integers(0, 16))):
        kind = draw(st.sampled_from(KINDS))
        inputs, outputs = some(kind.inputs), some(kind.outputs, unique=True)
        overwrites = kind.function is fill_evens or draw(st.booleans())
        if kind.function in (mirror, bounds) and set(inputs) & set(outputs):
            overwrites = False  # These would read what they have just written.
        if not overwrites:
            outputs, count = list(range(count, count + kind.outputs)), count + kind.outputs
        lines.append((kind, inputs, outputs, overwrites))
    return lines, some(draw(st.integers(0, 4)))


def build(program, device, **options):
    (lines, fetch), graph = program, Graph()
    named = [graph.feed("a"), graph.feed("b"), *map(graph.variable, KEPT, KEPT.values())]
    for kind, inputs, outputs, overwrites in lines:
        args = [named[at].shape if kind.function is np.ones else named[at] for at in inputs]
        if overwrites:
            out = tuple(named[at] for at in outputs)
            graph.add(kind.function, *args, out=out if kind.outputs > 1 else out[0])
        elif kind.outputs > 1:
            named += graph.add(kind.function, *args, outputs=kind.outputs)
        else:
            named.append(graph.add(kind.function, *args))
    return Interpreter(graph, device, [named[at] for at in fetch], **options)


def in_program_order(program, runs):
    """The fetches of each run, and the persistent variables at the end."""
    (lines, fetch), kept, fetched = program, list(KEPT.values()), []
    for _ in range(runs):
        values = dict(enumerate(FEEDS + kept))
        for kind, inputs, outputs, _ in lines:
            args = [values[at].shape if kind.function is np.ones else values[at] for at in inputs]
            args += [values[outputs[0]]] if kind.function is fill_evens else []
            result = kind.reference(*args)
            values.update(zip(outputs, result if kind.outputs > 1 else [result], strict=True))
        fetched.append([values[at] for at in fetch])
        kept = [values[2], values[3]]
    return fetched, kept


options = st.fixed_dictionaries(
    {"inplace": st.booleans(), "workers": st.sampled_from([4, 1]), "streams": st.integers(1, 4)}
)


@pytest.mark.parametrize("has_device", [True, False])
@given(programs(), options, st.booleans())
def test_results_equal_program_order(has_device, program, options, fed_from_device):
    device = checked_device()
    feeds = [device.upload(feed) if fed_from_device else feed.copy() for feed in FEEDS]
    with build(program, device if has_device else None, **options) as interpreter:
        results = [interpreter.run(*feeds) for _ in range(3)]
    fetched, kept = in_program_order(program, 3)
    assert_array_equal(results, fetched)
    assert_array_equal(list(interpreter.scope.values()), kept)
    assert_array_equal([each.to_host() if fed_from_device else each for each in feeds], FEEDS)
    del interpreter, feeds
    assert device.stats().bytes_in_use == 0


@given(programs(), options, schedules())
def test_concurrent_runs_equal_program_order_under_any_schedule(program, options, schedule):
    def main():
        with build(program, checked_device(), **options) as interpreter:
            with Group() as group:
                runs = [group.go(interpreter.run, *FEEDS) for _ in range(2)]
            return [run.result() for run in runs], list(interpreter.scope.values())

    results, scope = schedule.run(main)
    fetched, kept = in_program_order(program, 2)
    assert np.array_equal(results, fetched) or np.array_equal(results[::-1], fetched)
    assert_array_equal(scope, kept)


@settings(max_examples=2 * settings().max_examples)
@given(programs(), options)
def test_the_plans_waits_are_those_that_the_device_saw(program, options):
    device, doing = checked_device(), threading.local()
    makers, seen = {}, set()
    perform, track, note = Frame.perform, Frame._launch, device._engine.note_wait

    def performing(frame, step):
        doing.step = step
        perform(frame, step)

    def launching(frame, step):
        results = track(frame, step)
        makers[device.current_stream()._queue.last] = step
        return results

    def noting(waiter, event, for_reuse=False):
        note(waiter, event, for_reuse)
        # What the run did not record is a persistent variable's, and the caller waits for fetches.
        if not for_reuse and event._marker in makers and hasattr(doing, "step"):
            seen.add((makers[event._marker], doing.step, waiter and waiter.name))

    with (
        build(program, device, **options) as interpreter,
        mock.patch.multiple(Frame, perform=performing, _launch=launching),
        mock.patch.object(device._engine, "note_wait", noting),
    ):
        interpreter.run(*FEEDS)
    plan, stream_for = interpreter.plan, interpreter.plan.analyzer.stream_for
    planned = {(edge.source, edge.target, stream_for(edge.target)) for edge in plan.waits}
    assert seen <= planned
    # Of several readers on one stream, an overwrite waits only for whichever was launched last.
    assert {(stream_for(a), b) for a, b, _ in seen} == {(stream_for(a), b) for a, b, _ in planned}
    for edge in plan.waits:
        assert (plan.sync_for(edge) is Sync.HOST_WAIT) == (stream_for(edge.target) is None)
