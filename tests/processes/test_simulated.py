"""A `ProcessChannel` under the testing kit."""

import time

import pytest

from chankit import Channel, Group, ProcessChannel, ProcessPool, go, now, select, sleep
from chankit.testing import Deadlock, Schedule, explore
from tests.channels.waits import waiting
from tests.processes.peers import needs_rings, run_script

pytestmark = needs_rings


def test_within_one_process_it_interleaves_like_any_other():
    def main():
        numbers = ProcessChannel(1)
        with Group() as group:
            group.go(numbers.send, 1)
            group.go(numbers.asend, 2)
            return select(numbers, Channel()).value, numbers.recv()

    assert {(each.result, each.error) for each in explore(main, preemptions=1)} == {
        ((1, 2), None),
        ((2, 1), None),
    }


def test_within_one_process_time_is_virtual_and_a_deadlock_is_found():
    def time_out():
        select(ProcessChannel(1), timeout=3600)
        return now()

    assert Schedule().run(time_out) == 3600
    with pytest.raises(Deadlock, match="parked in recv"):
        Schedule().run(ProcessChannel(1).recv)


@pytest.mark.parametrize("crosses", ["before the wait", "during it"])
def test_another_process_counts_as_pending(crosses):
    def answer(channel, question):
        question.recv()
        time.sleep(0.05)  # work, which leaves the kit time to cry deadlock
        channel.send("answer")

    def main():
        channel, question = ProcessChannel(1), ProcessChannel(1)
        with Group() as group:
            if crosses == "during it":
                receiver = group.go(channel.recv)
                while not waiting(channel):
                    sleep(1)
            pool.submit(lambda: bool(go(answer, channel, question))).result()
            question.send(None)
            return receiver.result() if crosses == "during it" else channel.recv()

    with ProcessPool(1) as pool:
        assert Schedule().run(main) == "answer"


def test_so_does_a_forked_child_that_has_yet_to_use_it(tmp_path):
    script = """
        import os, sys, time
        from chankit import ProcessChannel
        from chankit.testing import Schedule

        channel, (question, ask) = ProcessChannel(1), os.pipe()
        if os.fork() == 0:
            os.read(question, 1)
            time.sleep(0.05)
            channel.send("answer")
            sys.exit()
        print(Schedule().run(lambda: os.write(ask, b"?") and channel.recv()))
    """
    assert run_script(tmp_path, script) == ["answer"]
