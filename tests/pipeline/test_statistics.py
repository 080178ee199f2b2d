import json

import pytest

from chankit import Channel, Pipeline, asleep, sleep
from tests.pipeline.helpers import fails_at, in_virtual_time, same

ODD_NAME = '1e3 "a"\\ </script>\x1b[2J\n\ud800é'


def napping(seconds):
    def nap(item):
        sleep(seconds)
        return item

    return nap


def times(stage):
    return pytest.approx((stage.busy, stage.starved, stage.blocked))


@in_virtual_time
def test_each_second_is_busy_starved_or_blocked():
    pipeline = Pipeline(range(4)).map(napping(1), name="quick", capacity=0)
    with pipeline.map(napping(3), name="slow").map(same).run() as run:
        list(run)
    stats = run.stats()
    assert [stage.name for stage in stats.stages] == ["source", "quick", "slow", "same"]
    assert times(stats["quick"]) == (4, 0, 6)
    assert times(stats["slow"]) == (12, 1, 0)
    assert times(stats["same"]) == (0, 13, 0)
    assert (stats.bottleneck, stats.seconds, stats["slow"].rate) == ("slow", 13, 4 / 13)
    sleep(5)
    assert run.stats() == stats


@in_virtual_time
def test_the_bottleneck_is_by_time_per_worker():
    async def wide(item):
        await asleep(5)

    with Pipeline(range(20)).map(wide, workers=10).map(napping(1)).run() as run:
        list(run)
    stats = run.stats()
    assert (stats["wide"].workers, stats["wide"].busy, stats.bottleneck) == (10, 100, "nap")


@in_virtual_time
def test_live_figures_include_the_wait_or_call_under_way():
    channel = Channel(1)
    with Pipeline(channel).map(napping(100)).run() as run:
        sleep(2)
        channel.send(1)
        sleep(3)
        assert times(run.stats()["nap"]) == (3, 2, 0)
        assert times(run.stats()["source"]) == (0, 5, 0)


@pytest.mark.parametrize(("inside", "after", "slowest"), [(2, 1, "relay"), (1, 2, "nap")])
@in_virtual_time
def test_through_is_the_bottleneck_only_when_it_is_slow(inside, after, slowest):
    def relay(inbox, outbox):
        for item in inbox:
            outbox.send(napping(inside)(item))

    with Pipeline(range(40)).through(relay, capacity=1).map(napping(after)).run() as run:
        list(run)
    assert run.stats().bottleneck == slowest


def test_the_table_shows_a_name_as_text():
    with Pipeline(range(3)).map(same, name=ODD_NAME).run() as run:
        list(run)
    *_, row, summary = str(run.stats()).splitlines()
    assert row.startswith('1e3 "a"\\ </script>\\x1b[2J\\n\\ud800é ')
    assert "3 delivered, 0 failed, 0 dropped, 0 abandoned. Bottleneck: " in summary
    with pytest.raises(KeyError, match="no stage"):
        run.stats()["load"]


@in_virtual_time
def test_progress_counts_source_items(capsys):
    pipeline = Pipeline(range(10)).map(napping(1), name=ODD_NAME).filter(bool).batch(4)
    with pipeline.run(progress=True) as run:
        list(run)
    shown = capsys.readouterr().err
    assert " 5/10 " in shown
    assert " 10/10 " in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("workers", [1, 2])
@in_virtual_time
def test_the_trace_is_written_after_a_failure(tmp_path, workers):
    path = tmp_path / "trace.json"
    pipeline = Pipeline(range(4)).map(napping(2), name=ODD_NAME, workers=workers).map(fails_at(3))
    with pytest.raises(ValueError, match="3"), pipeline.run(trace=path) as run:
        list(run)
    events = json.loads(path.read_text())["traceEvents"]
    tracks = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    calls = [(e["args"]["item"], e["dur"]) for e in events if e["name"] == ODD_NAME]
    assert tracks == ["source", *[ODD_NAME] * workers, "check"]
    assert sorted(calls) == [(item, 2e6) for item in range(4)]


def test_a_bad_trace_path_fails_before_any_work(tmp_path):
    called = []
    with (
        pytest.raises(FileNotFoundError),
        Pipeline([1]).map(called.append).run(trace=tmp_path / "a/b"),
    ):
        pass
    assert not called


def test_what_a_last_transfer_gives_is_delivered():
    stats = Pipeline("abc").to_host().drain()
    assert (stats.delivered, stats.abandoned) == (3, 0)
