"""What crosses a `ProcessChannel`, apart from arrays."""

import collections
import dataclasses
import enum
import threading
from fractions import Fraction

import pytest

from chankit import Channel, ProcessChannel, ProcessPool
from tests.channels.waits import each_receive, each_send, park
from tests.processes.peers import needs_rings, run_script

pytestmark = needs_rings


@pytest.fixture(scope="module")
def echo():
    """Return an item as it is after a trip to another process and back."""

    def serve():
        with back:
            for item in there:
                back.send(item)

    there, back = ProcessChannel(1), ProcessChannel(1)
    with ProcessPool(1) as pool, there:
        pool.submit(serve)
        yield lambda item: there.send(item) or back.recv()


class Unopenable:
    def __init__(self, failure=lambda: 1 / 0):
        self.failure = failure

    def __reduce__(self):
        return self.failure, ()


@pytest.mark.parametrize(
    "item",
    [
        None,
        True,
        -(2**200),
        "\ud800é",
        bytearray(b"ab"),
        (1, [2.0, {"three": b"4"}], frozenset({5})),
        collections.OrderedDict(a=Fraction(1, 3)),
        list(range(1000)),
        int,
        type(None),
    ],
    ids=lambda item: type(item).__name__,
)
def test_an_item_keeps_its_type_and_value(item, echo):
    assert repr(echo(item)) == repr(item)


def test_items_of_any_size(echo):
    for size in *range(80, 300), 4000, 4096, 1 << 16, 1 << 20, 30 << 20:
        item = (bytes(range(251)) * (size // 251 + 1))[:size]
        assert echo(item) == item


def test_shared_parts_and_cycles_stay_so(echo):
    cycle = []
    cycle.append(cycle)
    first, second = echo((cycle, cycle))
    assert first is second is first[0]


def test_an_item_is_as_it_was_at_the_send():
    channel, item = ProcessChannel(1), [1]
    channel.send(item)
    item.append(2)
    assert channel.recv() == [1]


def test_lambdas_and_closures(echo):
    offset = 3
    assert echo({"deep": [lambda x: x + offset]})["deep"][0](4) == 7


def test_a_class_that_cannot_be_imported_comes_back_as_itself(echo):
    @dataclasses.dataclass
    class Point:
        x: int

    class Colour(enum.Enum):
        RED = 1

    Pair = collections.namedtuple("Pair", "a b")
    methods = dict(vars(Point))
    pair = echo(Pair(Point(1), Colour.RED))
    assert type(pair) is Pair and pair.a == Point(1) and pair.b is Colour.RED
    assert echo(Point) is Point and Point.__init__ is methods["__init__"]


def test_the_classes_of_a_script_are_the_same_in_every_process(tmp_path):
    script = """
        import dataclasses, multiprocessing, threading
        from chankit import ProcessChannel, ProcessPool, spawn

        lock = threading.Lock()

        @dataclasses.dataclass
        class Job:
            number: int

        class Guarded:  # it cannot be copied, but whoever runs this script has it
            def run(self):
                with lock:
                    pass

        class Reply:  # likewise, as it names a channel
            def post(self):
                answers.send(self)

        def serve(jobs, answers):
            match jobs.recv():
                case Job(number):
                    answers.send(Job(number + 1))

        def serve_both(jobs, answers):
            serve(jobs, answers)
            answers.send(type(jobs.recv()) is Guarded and Guarded())

        if __name__ == "__main__":
            jobs, answers = ProcessChannel[Job | Guarded](1), ProcessChannel(1)
            for method in "fork", "spawn":
                context = multiprocessing.get_context(method)
                process = context.Process(target=serve_both, args=(jobs, answers), daemon=True)
                process.start()
                for job in Job(1), Guarded():
                    jobs.send(job)
                    print(type(answers.recv(timeout=30)) is type(job))
                process.join()

            jobs = ProcessChannel[Job](1)
            jobs.send(Job(1))
            spawn(lambda: (serve(jobs, answers), Reply().post()))
            print(answers.recv(timeout=30) == Job(2), type(answers.recv(timeout=30)) is Reply)

            answers.send(Guarded())
            with ProcessPool(1) as pool:
                print(pool.submit(answers.recv).exception())
    """
    *same, refusal = run_script(tmp_path, script)
    assert same == ["True"] * 4 + ["True True"]
    assert "Guarded" in refusal and "cannot pickle '_thread.lock'" in refusal


@each_send
def test_an_item_that_cannot_be_pickled_raises_at_the_sender(send):
    class Local:
        lock = threading.Lock()

    channel = ProcessChannel(1)
    for part in threading.Lock(), Channel(), Local():
        with pytest.raises(TypeError, match="cannot pickle"):
            send(channel, ["fine", part])
    assert len(channel) == 0 and not channel.closed


def test_send_many_pickles_every_item_first():
    channel = ProcessChannel(9)
    with pytest.raises(TypeError) as raised:
        channel.send_many([1, 2, threading.Lock()])
    assert raised.value.sent == len(channel) == 0


@each_receive
def test_an_item_that_cannot_be_unpickled_raises_and_it_alone_is_consumed(receive):
    channel = ProcessChannel(3)
    parked = park(receive, channel)
    channel.send_many([Unopenable(), Unopenable(), "next"])
    assert isinstance(parked.result(), ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        receive(channel)
    assert receive(channel, timeout=0) == "next"


def test_recv_many_first_returns_the_items_before_one_that_cannot_be_unpickled():
    channel = ProcessChannel(4)
    channel.send_many([1, 2, Unopenable(), 3])
    assert channel.recv_many(9) == [1, 2]
    with pytest.raises(ZeroDivisionError):
        channel.recv_many(9)
    assert channel.recv_many(9) == [3]


def test_iteration_goes_on_after_an_item_that_cannot_be_unpickled():
    with ProcessChannel(2) as channel:
        channel.send_many([Unopenable(), "next"])
    items = iter(channel)
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert list(items) == ["next"]
