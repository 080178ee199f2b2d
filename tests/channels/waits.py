"""Every way to wait on a channel, so that one test can rule out a fault for all of them."""

import asyncio
from contextlib import contextmanager

import pytest

from chankit import Channel, ChannelClosed, Closed, TimedOut, aselect, go, select
from chankit._core.caller import adopt_thread
from chankit._core.runtime import Runtime
from tests.support import until


def _unwrap(outcome):
    if isinstance(outcome, TimedOut):
        raise TimeoutError
    if isinstance(outcome, Closed):
        raise ChannelClosed(error=outcome.error)
    return getattr(outcome, "value", None)


async def _arecv_by_select(channel, **timeout):
    return _unwrap(await aselect(Channel(), channel, **timeout))


async def _asend_by_select(channel, item, **timeout):
    return _unwrap(await aselect(Channel(), channel.sending(item), **timeout))


async def _arecv_many(channel, **timeout):
    return (await channel.arecv_many(1, **timeout))[0]


ASYNC_RECEIVES = {
    "arecv": lambda channel, **timeout: channel.arecv(**timeout),
    "aselect": _arecv_by_select,
    "arecv_many": _arecv_many,
}
ASYNC_SENDS = {
    "asend": lambda channel, item, **timeout: channel.asend(item, **timeout),
    "aselect": _asend_by_select,
    "asend_many": lambda channel, item, **timeout: channel.asend_many([item], **timeout),
}
BLOCKING_RECEIVES = {
    "recv": lambda channel, **timeout: channel.recv(**timeout),
    "select": lambda channel, **timeout: _unwrap(select(Channel(), channel, **timeout)),
    "recv_many": lambda channel, **timeout: channel.recv_many(1, **timeout)[0],
}
BLOCKING_SENDS = {
    "send": lambda channel, item, **timeout: channel.send(item, **timeout),
    "select": lambda channel, item, **kw: _unwrap(select(Channel(), channel.sending(item), **kw)),
    "send_many": lambda channel, item, **timeout: channel.send_many([item], **timeout),
}


def _on_loops(calls):
    return {
        name: lambda *args, call=call, **timeout: asyncio.run(call(*args, **timeout))
        for name, call in calls.items()
    }


def each(name, calls):
    return pytest.mark.parametrize(name, calls.values(), ids=calls)


each_receive = each("receive", BLOCKING_RECEIVES | _on_loops(ASYNC_RECEIVES))
each_send = each("send", BLOCKING_SENDS | _on_loops(ASYNC_SENDS))


def waiting(channel):
    stats = channel.stats()
    return stats.waiting_senders + stats.waiting_receivers


def entries(channel):
    """Unlike `stats`, this counts entries that were left behind."""
    return len(channel._state.senders) + len(channel._state.receivers)


@contextmanager
def as_the_wait_expires(action):
    """Have this thread's waits call `action` instead of sleeping, and then time out."""

    class Hasty(Runtime):
        simulated = True

        def sleep(self, waiter, timeout):
            action()

    adopt_thread(Hasty())
    try:
        yield
    finally:
        adopt_thread()


def park(call, channel, *args, **kwargs):
    """Start `call` and see it parked. The task's result is the call's result or exception."""

    def run():
        try:
            return call(channel, *args, **kwargs)
        except Exception as error:
            return error

    before, task = waiting(channel), go(run)
    until(lambda: waiting(channel) > before)
    return task
