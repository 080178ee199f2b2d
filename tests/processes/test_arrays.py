"""Arrays and tensors in a `ProcessChannel`'s shared memory."""

import asyncio
import threading

import numpy as np
import pytest

from chankit import ArraySpec, Channel, ChannelClosed, ProcessChannel, ProcessPool, select
from tests.channels.waits import each_send, park
from tests.processes.peers import needs_rings, place_of, shared_bytes

pytestmark = needs_rings

LARGE = 1 << 16


@pytest.fixture(scope="module")
def elsewhere():
    with ProcessPool(1) as pool:
        yield pool.submit


def passed(item):
    channel = ProcessChannel(1)
    channel.send(item)
    return channel.recv()


def read_only(array):
    array.flags.writeable = False
    return array


def cube(side, dtype="int32"):
    return np.arange(side**3).astype(dtype).reshape(side, side, side)


LAYOUTS = {
    "plain": cube,
    "fortran": lambda side: cube(side).T,
    "transposed": lambda side: cube(side).transpose(1, 0, 2),
    "reversed": lambda side: cube(side)[:, :, ::-1],
    "sliced": lambda side: cube(2 * side)[::2, 1::2, :side],
    "broadcast": lambda side: np.broadcast_to(np.arange(side), (side,) * 3),
    "read-only": lambda side: read_only(cube(side)),
    "read-only fortran": lambda side: read_only(cube(side).T),
    "swapped": lambda side: cube(side, ">f8"),
    "text": lambda side: cube(side, "U5"),
    "dates": lambda side: cube(side, "M8[s]"),
    "records": lambda side: cube(side, np.dtype("u1, f8", align=True)),
    "subclass": lambda side: cube(side, "i4, f4").view(np.recarray),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("side", [0, 3, 32])
def test_an_array_arrives_as_a_writeable_copy_at_any_depth(make, side):
    sent = make(side)
    for got in passed(sent), passed({"deep": [(sent,)]})["deep"][0][0]:
        assert type(got) is type(sent) and got.dtype == sent.dtype and np.array_equal(got, sent)
        assert got.flags.writeable and got.flags.aligned and not np.shares_memory(got, sent)
        assert (place_of(got) is not None) == (side == 32)


def test_shared_memory_begins_at_64_kib():
    assert place_of(passed(np.ones(LARGE - 1, "uint8"))) is None
    assert place_of(passed(np.ones(LARGE, "uint8"))) is not None


def test_an_array_of_objects_is_pickled():
    objects = np.full(LARGE, None)
    objects[0], objects[1] = np.ones(LARGE), lambda: "called"
    got = passed(objects)
    assert place_of(got[0]) and got[0].sum() == LARGE and got[1]() == "called"


def test_a_masked_array_is_in_shared_memory_too():
    sent = np.ma.masked_array(cube(64), cube(64) % 3 == 0, fill_value=7)[:, ::-1]
    got = passed(sent)
    assert type(got) is type(sent) and got.fill_value == 7 and got.flags.writeable
    assert np.array_equal(got.data, sent.data) and np.array_equal(got.mask, sent.mask)
    assert place_of(got.data) and place_of(got.mask)
    for dtype in "uint8", "i4, f4", "U3":
        unmasked = np.ma.masked_array(cube(2, dtype))
        repr(unmasked)  # which sets a default fill value, perhaps out of the dtype's range
        assert passed(unmasked).tolist() == unmasked.tolist()


def test_a_map_of_a_file_is_copied(tmp_path):
    mapped = np.memmap(tmp_path / "file", "uint8", "w+", shape=LARGE)
    passed(mapped)[:] = 1
    assert not mapped.any()


def test_an_array_that_an_item_has_twice_stays_one_among_many():
    arrays = [np.full(LARGE, n, "uint8") for n in range(40)]
    *got, again = passed([*arrays, arrays[0]])
    assert again is got[0] and np.array_equal(got, arrays)


def test_arrays_cross_to_another_process_and_back(elsewhere):
    def double():
        with back:
            for name, array in there:
                array *= 2
                back.send((name, array[::-1]))

    there, back = ProcessChannel(1), ProcessChannel(1)
    with there:
        elsewhere(double)
        for side in 3, 32, 100, 40:
            there.send(("cube", cube(side).T))
            assert np.array_equal(back.recv()[1], 2 * cube(side).T[::-1])


def test_memory_is_reused_once_the_last_view_is_gone():
    def next_array():
        channel.send(np.zeros(LARGE))
        return channel.recv()

    channel = ProcessChannel(1)
    array = next_array()
    place, view = place_of(array), array[5:]
    view[:] = 1
    del array
    assert place_of(next_array()) != place and view.all()
    del view
    assert place_of(next_array()) == place


def test_keeping_any_number_of_arrays_never_blocks_a_sender(elsewhere):
    def send(end):
        with end:
            for n in range(1000):
                end.send(np.full(LARGE // 8, n))

    channel = ProcessChannel(2)
    elsewhere(send, channel.sender)
    kept = list(channel)
    del channel
    assert [(array[0], array[-1]) for array in kept] == [(n, n) for n in range(1000)]


@each_send
@pytest.mark.parametrize("deep", [False, True])
def test_a_loan_is_sent_with_no_copy_and_left_read_only(send, deep):
    channel = ProcessChannel(1, of=tuple if deep else ArraySpec("float32", (2, 3)))
    loan = channel.sender.empty((2, 3), "float32")
    loan[:] = 7
    send(channel, ("deep", loan) if deep else loan)
    got = channel.recv()[1] if deep else channel.recv()
    assert np.shares_memory(got, loan) and got.flags.writeable and (got == 7).all()
    with pytest.raises(ValueError, match="read-only"):
        loan[0] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        loan.flags.writeable = True


@each_send
def test_a_loan_that_waited_for_room_is_not_copied(send):
    channel = ProcessChannel(1)
    channel.send("first")
    parked = park(send, channel, loan := channel.empty(LARGE))
    assert loan.flags.writeable and channel.recv() == "first" and parked.result() is None
    assert not loan.flags.writeable and np.shares_memory(channel.recv(), loan)


def test_a_loan_is_the_same_memory_in_another_process(elsewhere):
    def lend(end):
        loan = end.empty(10, "int64")
        loan[:] = 1
        end.send(loan)
        seen.recv()
        return loan.sum()

    channel, seen = ProcessChannel(1), ProcessChannel(1)
    total = elsewhere(lend, channel.senders(1)[0])
    got = channel.recv()
    got += 1
    seen.send(None)
    assert total.result() == 20


@each_send
def test_a_failed_send_leaves_a_loan_as_it_was(send):
    channel = ProcessChannel(1)
    loan = channel.empty(3)
    with pytest.raises(TypeError) as unpicklable:
        send(channel, (loan, threading.Lock()))
    channel.send("first")
    with pytest.raises(TimeoutError) as late:
        send(channel, loan, timeout=0.001)
    assert loan.flags.writeable and channel.recv() == "first"
    send(channel, loan)  # while the tracebacks live, as in an `except` block
    assert np.shares_memory(channel.recv(), loan) and not loan.flags.writeable
    del unpicklable, late


@each_send
def test_a_closed_channel_leaves_a_loan_writeable(send):
    with ProcessChannel(1) as channel:
        loan = channel.empty(3)
    with pytest.raises(ChannelClosed):
        send(channel, loan)
    loan[:] = 0


def test_a_case_of_select_that_was_not_chosen_leaves_a_loan_as_it_was():
    channel, ready = ProcessChannel(1), Channel(1)
    loan = channel.empty(3)
    ready.send(None)
    case = channel.sending(loan)
    assert select(ready, case, biased=True).key == 0 and loan.flags.writeable
    channel.send(loan)
    assert np.shares_memory(channel.recv(), loan)


async def test_a_cancelled_send_leaves_a_loan_as_it_was():
    channel = ProcessChannel(1)
    channel.send("first")
    task = asyncio.create_task(channel.asend(loan := channel.empty(3)))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert loan.flags.writeable and channel.recv() == "first"
    channel.send(loan)
    assert np.shares_memory(channel.recv(), loan)


@pytest.mark.parametrize("length", [3, LARGE])
def test_a_view_a_second_send_and_a_send_on_another_channel_are_copies(length):
    channel = ProcessChannel(3)
    loan = channel.empty(length)
    loan[:] = 7
    channel.send(loan[:])
    foreign = passed(loan)
    assert loan.flags.writeable
    channel.send_many([loan, loan])
    view, first, second = channel.recv_many(3)
    assert np.shares_memory(first, loan)
    for got in view, foreign, second:
        assert not np.shares_memory(got, loan) and got.flags.writeable and (got == 7).all()


@pytest.mark.parametrize("last", ["sender", "receiver"])
def test_a_loan_is_reused_once_both_sides_have_dropped_it(last):
    channel = ProcessChannel(1)
    channel.send(loan := channel.empty(LARGE))
    place, kept = place_of(loan), {"sender": loan, "receiver": channel.recv()}[last]
    del loan
    assert place_of(channel.empty(LARGE)) != place
    del kept
    assert place_of(again := channel.empty(LARGE)) == place and again.flags.writeable


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "f4"), (0, "u1"), ([2, 0], "i8"), (np.int64(3), "i4, U3"), (2, "(3,)f4")],
)
def test_empty_takes_what_numpy_takes(shape, dtype):
    loan, like = ProcessChannel(1).empty(shape, dtype), np.empty(shape, dtype)
    assert (loan.shape, loan.dtype) == (like.shape, like.dtype)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((3, object), TypeError, "pointers"),
        ((3, "i4, O"), TypeError, "pointers"),
        (((-2, -2),), ValueError, "negative"),
        ((1.5,), TypeError, "integer"),
        ((1 << 45, "uint8"), MemoryError, "refused"),
        (((1 << 40, 1 << 40),), MemoryError, "refused"),
    ],
)
def test_empty_refuses_clearly(arguments, error, text):
    with pytest.raises(error, match=text):
        ProcessChannel(1).empty(*arguments)


@pytest.mark.heavy
class TestTensors:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64", "complex128"])
    @pytest.mark.parametrize("side", [0, 3, 300])
    def test_they_arrive_as_copies_with_any_strides(self, torch, dtype, side):
        whole = torch.randn(side, side).to(getattr(torch, dtype))
        for sent in whole, whole.T, whole.conj(), whole[:1].expand(side, side), whole.sum():
            (got,) = passed([sent])
            assert type(got) is torch.Tensor and got.dtype == sent.dtype and torch.equal(got, sent)
            assert (place_of(got) is not None) == (got.nbytes >= LARGE)
            got.zero_()
        assert whole.any() == bool(side)

    @pytest.mark.parametrize("kind", ["plain", "parameter", "subclass"])
    def test_only_their_own_elements_travel(self, torch, kind):
        class Image(torch.Tensor):
            pass

        row = torch.ones(64, LARGE)[3]
        row = {"plain": row, "parameter": torch.nn.Parameter(row)}.get(kind, row.as_subclass(Image))
        row.requires_grad_().label = "third"
        channel = ProcessChannel(1)
        before = shared_bytes(channel)
        channel.send(row)
        assert shared_bytes(channel) - before < 2 * row.nbytes
        got = channel.recv()
        assert type(got) is type(row) and torch.equal(got, row) and got.label == "third"
        assert got.requires_grad and got.is_leaf

    def test_the_senders_tensor_is_left_as_it_was(self, torch):
        passed(sent := torch.ones(3))
        sent.resize_(1000)
        assert not sent.is_shared()

    def test_sparse_ones_are_pickled(self, torch):
        assert torch.equal(passed(torch.eye(3).to_sparse()).to_dense(), torch.eye(3))

    def test_a_receiver_need_not_have_imported_pytorch(self, torch, elsewhere):
        channel = ProcessChannel(1)
        channel.send(torch.ones(LARGE, dtype=torch.bfloat16))
        assert elsewhere(lambda: channel.recv().float().sum().item()).result() == LARGE
