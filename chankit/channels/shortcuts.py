"""The commonest cases of a channel's steps, as shortcuts (see `Monitor`).

Each does what its step would, or else changes nothing, and the caller takes the step. A woken
thread arrives within microseconds; unless its waker has parked by then, it has to sleep again for
the GIL. So the time saved in a hand-off is saved twice.
"""

from collections.abc import Sequence
from typing import Any

from chankit._core.monitor import TOKEN
from chankit._core.selectable import BLOCKED
from chankit._core.wait_queue import Departure, Entry
from chankit.channels.state import ChannelState


def hand_over(shortcut: ChannelState, item: Any) -> bool:
    """`ChannelState.send` to a parked receiver. Return whether it happened."""
    state, entry = shortcut, None
    try:
        del state.token[TOKEN]
    except IndexError:
        return False
    try:
        try:
            entry = next(iter(state.receivers), None)
            if not (entry and entry.only_claims and entry.give(item, next(state.tickets))):
                return False
            del state.receivers[entry]
            if not state.receivers:
                state.push_below = state.capacity
        finally:
            state.token.append(None)
        entry.wake()
    except BaseException:
        if entry is not None:
            entry.wake()
        raise
    return True


def push_all(shortcut: ChannelState, items: Sequence[Any]) -> bool:
    """`ChannelState.send_some` of items that all fit in the buffer. Return whether they did."""
    state = shortcut
    try:
        del state.token[TOKEN]
    except IndexError:
        return False
    try:
        if fits := len(state.buffer) + len(items) <= state.push_below:
            state.buffer.extend(items)
        return fits
    finally:
        state.token.append(None)


def take_over(shortcut: ChannelState) -> Any:
    """`ChannelState.recv` that admits a parked sender. Return the item, or `BLOCKED`."""
    state, entry = shortcut, None
    try:
        del state.token[TOKEN]
    except IndexError:
        return BLOCKED
    try:
        try:
            entry = next(iter(state.senders), None)
            if state.returned or not (entry and entry.only_claims and entry.take()):
                return BLOCKED
            del state.senders[entry]
            state.may_pop = not state.senders
            item = entry.item
            if state.buffer:  # no call before the append, so Ctrl-C cannot leave it overfull
                item = state.buffer[0]
                del state.buffer[0]
                state.buffer.append(entry.item)
        finally:
            state.token.append(None)
        entry.wake()
    except BaseException:
        if entry and entry.only_claims:
            entry.wake()
            state.run(_finish_take_over, state, entry)
        raise
    return item


def _finish_take_over(state: ChannelState, entry: Entry) -> None:
    """A step, after Ctrl-C. Once the sender is told that its item went, the receive must happen."""
    if entry in state.senders and not entry.is_live() and entry.take():
        state.departed.append(Departure(state.recv()))
