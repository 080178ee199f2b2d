"""Use an installed chankit briefly. Run it from outside the checkout."""

import asyncio
import sys
import sysconfig
from pathlib import Path

import chankit
from chankit import Channel, Group, Pipeline, ProcessChannel, Received, TimedOut, go, select, spawn

assert Path(chankit.__file__).is_relative_to(sysconfig.get_path("platlib")), chankit.__file__


def count(numbers):
    with numbers:
        numbers.send_many(range(1000))


def square(numbers, squares):
    with squares:
        for n in numbers:
            squares.send(n * n)


numbers, squares = Channel(8), Channel()
with Group(timeout=60) as group:
    group.go(count, numbers)
    for end in squares.senders(4):
        group.go(square, numbers, end)
    assert sum(squares) == 332_833_500

quiet, busy = Channel(), Channel()
assert select(quiet=quiet, busy=busy, timeout=0.01) == TimedOut()
go(busy.send, "to a select")
assert select(quiet=quiet, busy=busy, timeout=60) == Received("busy", "to a select")
go(busy.send, "to a coroutine")
assert asyncio.run(busy.arecv(timeout=60)) == "to a coroutine"

with Pipeline(range(-5, 0)).map(abs, workers=2).batch(3).run() as run:
    assert list(run) == [[5, 4, 3], [2, 1]]

assert spawn(pow, 2, 10).result(timeout=60) == 1024
if sys.platform == "linux":
    numbers = ProcessChannel(8)
    with Group(timeout=60) as group:
        group.spawn(count, numbers)
        assert sum(numbers) == 499_500

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    assert not sys._is_gil_enabled(), "an import turned the GIL on"
print(f"chankit {chankit.__version__} works on Python {sys.version}")
