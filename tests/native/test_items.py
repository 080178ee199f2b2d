"""What a compiled channel takes, and what it refuses, from Python and from compiled code."""

import math
from collections import namedtuple

import numpy as np
import pytest

from chankit import ArraySpec, Group, sleep
from chankit.native import NativeChannel
from tests.native import stages

READING = np.dtype([("ok", "?"), ("time", "i8"), ("level", "f4")])  # packed, so misaligned
FRAME = ArraySpec("float32", (2, 3))
GRID = np.arange(24, dtype="float32").reshape(4, 2, 3)

from_both_sides = pytest.mark.parametrize(
    "send", [NativeChannel.send, stages.send], ids=["python", "compiled"]
)


@pytest.mark.parametrize(
    ("of", "items"),
    [
        ("bool", [True, False]),
        ("uint64", [0, 2**64 - 1]),
        ("float32", [0.5, -math.inf]),
        ("complex128", [1j, 2.5]),
        ("datetime64[ns]", list(np.array([0, 10**18], "datetime64[ns]"))),
        (READING, [(True, -(2**62), 0.5), (False, 7, 1.5)]),
        (FRAME, list(GRID)),
    ],
    ids=lambda of: None if isinstance(of, list) else str(of),
)
def test_items_pass_through_compiled_code_unchanged(of, items):
    source, target = NativeChannel(1, of=of), NativeChannel(of=of)
    with Group() as group:
        group.go(stages.relay, source, target)
        group.go(lambda: (source.send_many(items * 3), source.close()))
        received = list(target)
    np.testing.assert_equal(received, items * 3)


def test_a_record_is_a_named_tuple_on_both_sides():
    channel = NativeChannel(3, of=READING)
    row = np.array([(True, 1, 0.5)], READING)[0]
    channel.send(row)
    stages.send(channel, row)
    stages.send(channel, (True, 1, 0.5))
    for record in stages.recv(channel), *channel.recv_many(2):
        assert record._asdict() == {"ok": True, "time": 1, "level": 0.5}


@from_both_sides
def test_an_array_is_copied_whatever_its_layout(send):
    channel, frame = NativeChannel(1, of=FRAME), np.asfortranarray(GRID[1])
    send(channel, frame)
    frame[:] = 0
    np.testing.assert_array_equal(channel.recv(), GRID[1], strict=True)


@from_both_sides
@pytest.mark.parametrize(
    ("of", "item"), [("int8", -128), ("uint8", 255), ("float32", 3), ("float32", math.inf)]
)
def test_numbers_convert_if_they_fit(send, of, item):
    channel = NativeChannel(1, of=of)
    send(channel, item)
    assert channel.recv() == item


@from_both_sides
@pytest.mark.parametrize(
    ("of", "item", "error"),
    [
        ("int64", 1.0, TypeError),
        ("float64", 1j, TypeError),
        ("bool", 1, TypeError),
        ("int64", "1", TypeError),
        ("int64", None, TypeError),
        ("int8", 128, OverflowError),
        ("uint8", -1, OverflowError),
        ("uint64", -1, OverflowError),
        ("int64", 2**63, OverflowError),
        ("float32", 1e300, OverflowError),
        ("complex64", 1e300j, OverflowError),
        ("datetime64[ns]", np.datetime64(1, "s"), TypeError),
        (READING, (True, 1), TypeError),
        (READING, (True, 0.5, 1), TypeError),
        (READING, (True, 1, 1e300), OverflowError),
        (READING, namedtuple("Swapped", "ok level time")(True, 1, 1), TypeError),
        (FRAME, np.zeros((2, 3)), TypeError),
        (FRAME, np.zeros((3, 2), "float32"), TypeError),
        (FRAME, np.zeros(6, "float32"), TypeError),
    ],
)
def test_an_item_that_does_not_fit_is_refused(send, of, item, error):
    channel = NativeChannel(1, of=of)
    with pytest.raises(error, match="channel"):
        send(channel, item)
    assert len(channel) == 0


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda channel: channel.send(0.5), TypeError, "takes int8, but got float64"),
        (lambda channel: channel.send(300), OverflowError, "cannot hold 300"),
        (lambda channel: channel.send_many(np.zeros(3)), TypeError, "1-D array of int8"),
        (lambda channel: channel.recv_into(np.zeros(4, np.int8)[::2]), TypeError, "contiguous"),
        (lambda channel: channel.recv(timeout="soon"), TypeError, "timeout"),
    ],
)
def test_mistakes_are_found_at_compile_time(body, error, message):
    with pytest.raises(error, match=message):
        stages.compiled(body).compile((NativeChannel(of="int8")._numba_type_,))


def test_one_way_ends_stay_one_way_in_compiled_code():
    channel = stages.integers(1)
    for call, end, *args in [
        (stages.send, channel.receiver, 1),
        (stages.close, channel.receiver),
        (stages.recv, channel.sender),
        (stages.drain, channel.sender),
        (stages.either, channel.sender, None),
    ]:
        with pytest.raises(TypeError, match="end cannot"):
            call(end, *args)


@pytest.mark.parametrize(
    "of",
    [
        *[None, object, str, "U8", "S8", "float16", ">i4", "nonsense", [("name", "U8")]],
        *[[("inner", READING)], ("f4", (3,)), ArraySpec("f4"), ArraySpec("f4", (None, 3))],
        *[ArraySpec("f4", (0,)), ArraySpec(object, (3,)), []],
    ],
    ids=str,
)
def test_types_that_cannot_be_held(of):
    with pytest.raises(TypeError, match=r"NativeChannel|of must"):
        NativeChannel(1, of=of)


@pytest.mark.parametrize(
    ("capacity", "error"),
    [(math.inf, ValueError), (-1, ValueError), (2**29 + 1, ValueError), (1.5, TypeError)],
)
def test_capacities_that_cannot_be_had(capacity, error):
    with pytest.raises(error, match="capacity"):
        NativeChannel(capacity, of="int64")


@pytest.mark.parametrize("recv_into", [NativeChannel.recv_into, stages.recv_into])
def test_recv_into_refuses_a_wrong_array_and_takes_nothing(recv_into):
    channel = NativeChannel(4, of=FRAME)
    channel.send_many(GRID)
    with pytest.raises(TypeError, match="shape"):
        recv_into(channel, np.zeros((4, 3, 2), "float32"))
    with pytest.raises(ValueError, match="at least one"):
        recv_into(channel, GRID[:0])
    array = np.zeros((9, 2, 3), "float32")
    assert recv_into(channel, array) == 4
    np.testing.assert_array_equal(array[:4], GRID)


def test_send_many_from_python_reaches_the_ring():
    channel = NativeChannel(8, of="int64")
    sleep(0)  # shortcuts are off until a thread's first call
    channel.send_many([1, 2, 3])
    assert channel.recv_many(8, timeout=0) == [1, 2, 3]


def test_a_masked_array_is_refused_and_nothing_is_sent():
    masked = np.ma.array(np.ones((2, 2)), mask=[[0, 0], [0, 1]])
    numbers, rows = NativeChannel(4, of="f8"), NativeChannel(4, of=ArraySpec("f8", (2,)))
    for send, items in [
        (numbers.send_many, masked[1]),
        (rows.send_many, masked),
        (rows.send_many, [np.ones(2), masked[1]]),
        (rows.send, masked[1]),
    ]:
        with pytest.raises(TypeError, match="mask would be lost"):
            send(items)
    assert len(numbers) == len(rows) == 0
