"""Type checkers must reject exactly the lines marked `wrong`."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = """
from signal import SIGTERM, Signals
from typing import Any, assert_type

from chankit import Channel, Group, Received, Receiver, Sender, Task, after, go, select
from chankit import Broadcast, aselect, deadline, readable, signals

jobs = Channel[int](8)
jobs.send(1)
jobs.send("1")  # wrong
jobs.send_many(["1"])  # wrong
jobs.sending("1")  # wrong
jobs.senders(2)[0].send("1")  # wrong
jobs.receiver.send(1)  # wrong
jobs.sender.recv()  # wrong
text: str = jobs.recv()  # wrong
assert_type(jobs.recv(), int)
assert_type(jobs.recv_many(2), list[int])
assert_type(jobs.sender, Sender[int])
assert_type(jobs.receiver, Receiver[int])
assert_type(Channel(1, of=str).recv(), str)
assert_type(after(1).recv(), float)
for job in jobs:
    assert_type(job, int)

outcome = select(job=jobs, out=jobs.sending(1), never=None, timeout=1)
if jobs.gave(outcome):
    assert_type(outcome, Received[int])

def double(x: int) -> int:
    return 2 * x

async def fetch(x: int) -> str:
    await jobs.asend("1")  # wrong
    assert_type(await jobs.arecv(), int)
    assert_type(await go(double, 1), int)
    return str(x)

with Group() as group:
    assert_type(group.go(fetch, 1), Task[str])
    group.go(double, "1")  # wrong

news = Broadcast[int](replay=1)
news.send(1)
news.send("1")  # wrong
news.sending("1")  # wrong
news.recv()  # wrong
select(news)  # wrong
news.subscribe(overflow="drop")  # wrong
news.subscribe().send(1)  # wrong
text = news.subscribe().recv()  # wrong
assert_type(Broadcast(of=str).subscribe().recv(), str)
as_sender: Sender[int] = news
as_receiver: Receiver[int] = news.subscribe()
with news.subscribe() as feed:
    assert_type(feed.recv(), int)
with signals(SIGTERM) as stop:
    assert_type(stop.recv(), Signals)

match select(jobs, feed, jobs.receiver, None, out=news.sending(1), timeout=1):
    case Received(_, value):
        assert_type(value, int)
if isinstance(by_key := select({"feed": feed}), Received):
    assert_type(by_key.value, int)
if isinstance(mixed := select(jobs, stop), Received):
    assert_type(mixed.value, Any)
if isinstance(with_a_file := select(jobs, readable(0)), Received):
    assert_type(with_a_file.value, Any)

async def first(feeds: list[Receiver[int]]) -> int:
    with deadline(1):  # were it able to swallow an exception, a return would be missing
        outcome = await aselect(*feeds)
        assert isinstance(outcome, Received)
        return assert_type(outcome.value, int)
"""


@pytest.mark.parametrize(
    "checker", [["mypy", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]]
)
def test_type_checkers(checker, tmp_path):
    pytest.importorskip(checker[0])
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", *checker, program]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+).* error", report)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, report
