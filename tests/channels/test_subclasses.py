"""The blocking calls are compiled, and a channel is still an ordinary Python object."""

import copy
import weakref
from typing import Generic, TypeVar
from unittest import mock

import pytest

from chankit import Channel, Receiver, Sender, select

T = TypeVar("T")


class Doubling(Channel[int]):
    def recv(self, *, timeout=None):
        return 2 * super().recv(timeout=timeout)

    async def arecv(self, *, timeout=None):
        return 3 * await super().arecv(timeout=timeout)


async def test_iteration_and_batches_call_a_subclasses_receive():
    channel = Doubling(4)
    with channel:
        channel.send_many([1, 1, 1, 1])
    assert (channel.recv_many(1), await channel.arecv_many(1)) == ([2], [3])
    assert (next(iter(channel)), await anext(channel)) == (2, 3)


def test_iteration_calls_a_receive_that_is_patched():
    channel = Channel()
    with mock.patch.object(channel, "recv", return_value="patched"):
        assert next(iter(channel)) == "patched"


class Slotted:
    __slots__ = ("label",)


class Labelled(Generic[T]):
    pass


@pytest.mark.parametrize("bases", [(Slotted, Channel), (Channel, Slotted), (Channel, Labelled)])
def test_it_mixes_with_other_classes(bases):
    channel = type("Mixed", bases, {})(1)
    channel.label = "jobs"
    copy.copy(channel).send("item")
    assert weakref.ref(channel)().receiver.recv() == "item"


def test_the_ends_are_generic():
    assert (Sender[int].__origin__, Receiver[T][str].__args__) == (Sender, (str,))


def test_a_channel_that_was_never_initialised_is_an_error_and_no_crash():
    channel = Channel.__new__(Channel)
    with pytest.raises(AttributeError):
        channel.send(1)
    channel._state = None
    with pytest.raises(TypeError):
        channel.recv()


def test_a_mixin_takes_part_in_creating_it():
    class Tagged:
        def __new__(cls, *args):
            (new := super().__new__(cls)).tag = "tagged"
            return new

    assert type("Mixed", (Channel, Tagged), {})(1).tag == "tagged"


def test_a_proxy_is_a_case_and_an_iterator_can_be_closed():
    channel = Channel(2)
    channel.send_many("ab")
    assert select(weakref.proxy(channel)).value == "a"
    (items := iter(channel)).close()
    assert (list(items), len(channel)) == ([], 1)
