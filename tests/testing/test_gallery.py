"""Hypothesis and `explore` find each bug of the gallery, and nothing in its twin."""

import functools

import pytest
from hypothesis import given, settings

from chankit.testing import explore, schedules
from tests.testing.gallery import GALLERY, examples_until_failure, race_at_the_end_of_a_long_run
from tests.testing.gallery_ordinary import ORDINARY

KEYWORDS = {program: {} for program in GALLERY} | ORDINARY

pytestmark = pytest.mark.parametrize("program", KEYWORDS)


def test_hypothesis_finds_the_bug(program):
    assert any(examples_until_failure(program, seed, **KEYWORDS[program]) for seed in range(2))


@pytest.mark.heavy
def test_it_does_so_on_19_of_20_seeds(program):
    found = [examples_until_failure(program, seed, **KEYWORDS[program]) for seed in range(20)]
    assert found.count(None) <= 1


@pytest.mark.parametrize("examples", [15, pytest.param(500, marks=pytest.mark.heavy)])
def test_hypothesis_finds_nothing_in_the_twin(program, examples):
    @settings(max_examples=examples)
    @given(schedules(**KEYWORDS[program]))
    def test(schedule):
        assert schedule.run(program, fixed=True) is None

    test()


@pytest.mark.heavy
def test_explore_finds_the_bug_and_nothing_in_the_twin(program):
    search = functools.partial(explore, **KEYWORDS[program])
    if program is race_at_the_end_of_a_long_run:
        program = functools.partial(program, items=3)
    assert any(each.error for each in search(program, False))
    assert not any(each.error for each in search(program, True))
