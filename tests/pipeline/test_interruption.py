"""Ctrl-C in the consumer, which may go on reading, or save its place."""

import itertools
import signal
from contextlib import suppress

import pytest

from chankit import Channel, Pipeline, dump
from tests.core.test_interruption import at_every_point, ctrl_c, interrupted_at
from tests.core.test_signals import in_a_storm
from tests.pipeline.helpers import totals
from tests.support import until


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("source", ["Pipeline", "Pipeline.indexed"])
def test_iteration_and_the_state_are_exact(source):
    in_a_storm(f"""
        with {source}(range(10**9)).run() as run:
            seen = []
            while strikes < 300:
                struck(lambda: seen.extend(itertools.islice(run, 20)))
                assert {source} is Pipeline or run.state()["position"] == len(seen)
        assert seen == list(range(run.stats().delivered))
    """)


@pytest.mark.parametrize("collate", [None, list])
def test_a_late_batch_comes_once_though_the_reader_that_asks_is_interrupted(collate):
    def scenario(point):
        source, seen = Channel(), []
        with Pipeline(source).batch(9, timeout=0, collate=collate).run() as run:
            items = iter(run)  # kept, since Python ignores a Ctrl-C in its finalizer
            source.send("late")
            until(lambda: "a reader of batch" in dump())
            with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
                seen.extend(itertools.islice(items, 1))
            seen = seen or [run.recv(timeout=10)]
            source.close()
            assert [*seen, *run] == [["late"]]
        assert totals(run) == (1, 1, 0, 0, 0)
        return struck

    at_every_point(scenario)
