"""Shrinking, replay from the database, and arrays."""

import re

import numpy as np
import pytest
from hypothesis import Phase, find, given, seed, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from chankit import ArraySpec, Channel, Group
from chankit.testing import Deadlock, Schedule, arrays, schedules
from tests.support import run_python
from tests.testing import gallery

QUIET = settings(database=None, phases=[Phase.generate, Phase.shrink])


def story_of(failure):
    (story,) = [note for note in failure.value.__notes__ if note.startswith("The interleaving")]
    return story


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("program", [gallery.check_then_act, gallery.lost_update])
def test_a_race_shrinks_to_one_preemption_and_replays(program, number):
    @seed(number)
    @QUIET
    @given(schedules())
    def test(schedule):
        drawn.append(schedule)
        schedule.run(program, False)

    drawn = []
    with pytest.raises((Deadlock, AssertionError)) as failure:
        test()
    story = story_of(failure)
    assert story.count("preempted") == 1
    replay = Schedule(re.search(r"Schedule\('(.*)'\)", story)[1])
    with pytest.raises(failure.type):
        replay.run(program, False)
    assert replay.story == story
    assert f"{drawn[-1]!r}.run(...)" in story


def test_a_long_run_shrinks_to_a_short_story():
    @QUIET
    @given(schedules())
    def test(schedule):
        schedule.run(gallery.race_at_the_end_of_a_long_run, False, items=60)

    with pytest.raises(AssertionError) as failure:
        test()
    assert story_of(failure).count(">") <= 2
    assert len(story_of(failure).splitlines()) < 25


def gather(numbers):
    results = Channel(len(numbers))
    with Group() as group:
        for number in numbers:
            group.go(results.send, number)
    return [results.recv() for _ in numbers]


def test_input_and_schedule_shrink_together_for_an_assertion_after_the_run():
    tried = []

    @QUIET
    @given(schedules(), st.lists(st.integers(0, 100), max_size=6))
    def test(schedule, numbers):
        tried.append(numbers)
        assert schedule.run(gather, numbers) == numbers

    with pytest.raises(AssertionError) as failure:
        test()
    assert sorted(tried[-1]) in ([0, 1], [0, 0, 1])  # which, depends on the version of Hypothesis
    assert story_of(failure).count(">") == 1


@pytest.mark.parametrize("phases", [[Phase.generate], [Phase.generate, Phase.shrink]])
def test_the_database_replays_a_failure_shrunk_or_not(phases):
    database, stories = InMemoryExampleDatabase(), []
    for these in ([Phase.reuse, *phases], [Phase.reuse]):

        @settings(database=database, derandomize=False, phases=these, max_examples=1000)
        @given(schedules())
        def test(schedule):
            schedule.run(gallery.lost_wake_up, False)

        with pytest.raises(Deadlock) as failure:
            test()
        stories.append(story_of(failure))
    assert stories[0] == stories[1]


@given(schedules())
def test_a_drawn_schedule_repeats_itself_and_then_prints_as_itself(schedule):
    first = schedule.run(gather, range(4))
    assert schedule.run(gather, range(4)) == first == eval(repr(schedule)).run(gather, range(4))


def test_a_schedule_still_runs_once_its_example_is_over():
    found = find(schedules(), lambda each: each.run(gather, [0, 1]) == [1, 0], settings=QUIET)
    assert found.run(gather, [0, 1]) == [1, 0]

    never_run = find(schedules(), lambda _: True, settings=QUIET)
    with pytest.raises(Deadlock) as failure:
        never_run.run(Channel().recv)
    assert story_of(failure) == never_run.story
    assert repr(never_run).startswith("Schedule(")


@given(
    st.data(),
    st.sampled_from(["float32", "uint8", "bool", [("x", "f8"), ("n", "i2")]]),
    st.sampled_from([None, (), (3,), (None, 2), (0, None)]),
)
def test_arrays_match_their_spec(data, dtype, shape):
    spec = ArraySpec(dtype, shape)
    assert spec.matches(data.draw(arrays(spec)))


def test_open_axes_vary_and_elements_can_be_chosen():
    strategy = arrays(ArraySpec("int8", (None, 2)), elements=st.just(5), max_side=3)
    assert np.array_equal(find(strategy, lambda array: len(array) > 2), np.full((3, 2), 5))
    with pytest.raises(TypeError, match="ArraySpec"):
        arrays("int8")


def test_only_the_strategies_need_hypothesis():
    finished = run_python("""
        import sys
        sys.modules["hypothesis"] = None
        from chankit.testing import Schedule, explore
        print(Schedule(seed=0).run(int), len(explore(int)), "numba" in sys.modules)
        from chankit.testing import schedules
    """)
    assert finished.stdout == "0 1 False\n"
    assert "pip install 'chankit[testing]'" in finished.stderr
