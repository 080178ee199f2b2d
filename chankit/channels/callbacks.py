"""Entries of a channel's wait queues that call back, for people who build their own waiting."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable
from typing import Any, Final

from chankit._core.caller import current_strand, shielded
from chankit._core.compiled import ChannelState, Entry, Shut


class ChannelAction(enum.Enum):
    """What a queued callback is being told: its own operation can happen, or the channel closed."""

    SEND = "send"
    RECEIVE = "receive"
    CLOSE = "close"


Callback = Callable[[ChannelAction, Any], object]


_UNHASHABLE: Final = object()


class _CallbackEntry(Entry):
    """It calls back once, under the channel's lock."""

    __slots__ = ("_answer", "_callback", "_called", "_owners", "keys", "owner", "side")

    def __init__(
        self, owners: _Owners, side: ChannelAction, owner: object, callback: Callback, item: Any
    ) -> None:
        self.item, self.side, self.owner, self.keys = item, side, owner, _keys_of(owner)
        self._owners = weakref.ref(owners)  # or only the collector could free a channel's items
        self._callback = callback
        self._called = False
        self._answer: object = False

    def is_live(self) -> bool:
        return not self._called

    def give(self, result: Any, ticket: int) -> bool:
        if self._called:
            return False
        if type(result) is Shut:
            return self._call(ChannelAction.CLOSE)
        self.item = result  # so that it outlives the step
        return self._call(ChannelAction.RECEIVE)

    def take(self) -> bool:
        # If Ctrl-C came after the owner was told that its item went, the next taker gets it.
        return bool(self._answer) if self._called else self._call(ChannelAction.SEND)

    def _call(self, action: ChannelAction) -> bool:
        try:
            with shielded():  # our caller's cancellation is none of the owner's business
                self._called = True
                self._answer = self._callback(action, self.item)
                return bool(self._answer)
        except Exception as error:  # not the fault of whoever's call brought us here
            self._answer = False
            current_strand().runtime.report(f"the channel callback of {self.owner!r}", error)
            return False
        finally:
            if self._called and (owners := self._owners()) is not None:
                owners.remove(self)


class _Owners:
    """A channel's entries by owner, so that withdrawing one owner does not look at the others."""

    def __init__(self) -> None:
        self._entries: dict[object, dict[_CallbackEntry, None]] = {}

    def add(self, entry: _CallbackEntry) -> None:
        for key in entry.keys:
            self._entries.setdefault(key, {})[entry] = None

    def remove(self, entry: _CallbackEntry) -> None:
        for key in entry.keys:
            if (entries := self._entries.get(key)) is not None:
                entries.pop(entry, None)
                if not entries:
                    del self._entries[key]

    def entries_of(self, owner: object) -> list[_CallbackEntry]:
        # An owner with no hash may equal any other.
        keys = _keys_of(owner)
        places = list(self._entries) if _UNHASHABLE in keys else [*keys, _UNHASHABLE]
        found = {entry: None for key in places for entry in self._entries.get(key, ())}
        return [entry for entry in found if entry.owner is owner or entry.owner == owner]


def _keys_of(owner: object) -> tuple[object, object]:
    """Its identity, in case its hash changes, and its hash."""
    try:
        return id(owner), hash(owner)
    except Exception:
        return id(owner), _UNHASHABLE


def enqueue(
    state: ChannelState, side: ChannelAction, owner: object, callback: Callback, item: Any
) -> object:
    """A step. If the operation could happen now, call back at once."""
    if not callable(callback):
        raise TypeError(f"callback must be callable, not {callback!r}")
    if state.owners is None:
        state.owners = _Owners()
    state.owners.add(entry := _CallbackEntry(state.owners, side, owner, callback, item))
    state.enqueue_send(entry) if side is ChannelAction.SEND else state.enqueue_recv(entry)
    return entry  # so that its item outlives the step


def withdraw(state: ChannelState, owner: object, side: ChannelAction | None) -> None:
    """A step."""
    for entry in state.owners.entries_of(owner) if state.owners else ():
        if side in (None, entry.side):
            sends = entry.side is ChannelAction.SEND
            state.dismiss(state.senders if sends else state.receivers, entry)
            state.owners.remove(entry)
