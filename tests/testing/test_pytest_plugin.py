"""The `schedule` fixture, in a user's own pytest run."""

import pytest

from chankit import now, sleep
from tests.support import run_python

USERS_TESTS = """
import pytest
from chankit import Channel

def test_fails_after_the_run(schedule):
    assert schedule.run(Channel(name="jobs").can_recv)

@pytest.mark.schedule("2.2.0>3")
def test_wants_a_script(schedule):
    pass

class TestOwnFixture:
    @pytest.fixture
    def schedule(self):
        return "daily"

    def test_keeps_it(self, schedule):
        assert schedule == "daily"
"""


def test_a_failure_shows_its_story_and_a_projects_own_fixture_wins(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    source = "import sys, pytest; pytest.main(sys.argv[1:])"
    output = run_python(source, tmp_path, "--chankit-schedules=2", "--rootdir", tmp_path).stdout
    assert "2 failed, 1 passed, 2 errors" in output
    assert "TypeError: the `schedule` fixture chooses its own seeds" in output
    assert "test_fails_after_the_run[seed=1]" in output
    assert output.count("can_recv on channel 'jobs'") == 2


def test_the_plugin_loads_nothing_heavy():
    finished = run_python("""
        import sys, chankit.testing.pytest_plugin
        print({"asyncio", "hypothesis", "numba", "numpy"} & set(sys.modules))
    """)
    assert finished.stdout == "set()\n"


@pytest.mark.schedule(eager_timers=False)
def test_the_marker_gives_keywords(schedule):
    assert repr(schedule).endswith(", eager_timers=False)")
    assert schedule.run(lambda: sleep(60) or now()) == 60
