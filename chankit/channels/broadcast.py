"""Publish and subscribe. The transitions are compiled: see `_core/parts/broadcast.pyx`."""

from __future__ import annotations

import math
from typing import Any, Literal, Self, TypeVar, get_args, get_origin, overload

from chankit._core.caller import visit
from chankit._core.compiled import BroadcastState, SubscriptionState
from chankit._core.errors import checked_count
from chankit.channels.elements import ANYTHING, ArraySpec, ElementType
from chankit.channels.ends import Receiver, Sender

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

SubscriberOverflow = Literal["block", "drop_oldest", "drop_newest", "disconnect"]


class SlowSubscriber(Exception):
    """What a subscription with `overflow="disconnect"` is closed with, once it is too full."""


class Subscription(Receiver[T_co]):
    """What `Broadcast.subscribe` returns. Leaving `with subscription:` closes it."""

    def close(self) -> None:
        """Unsubscribe, which frees a sender that it blocks. Its buffered items can still be read.

        Dropping the last reference to it unsubscribes too.
        """
        state = self._state
        visit("unsubscribe", state)
        state.run(state.close, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Broadcast(Sender[T]):
    """A sender whose every subscriber gets every item, all in one order.

    A send reaches all of them at one instant, or none. `close(error)` reaches them after what
    they have buffered.

    Args:
        replay: how many of the latest items a new subscriber starts with.
        of: the type or `ArraySpec` that items must have. `Broadcast[int]()` sets it too.
        name: how errors and `dump()` call it.
    """

    _state: BroadcastState

    @overload
    def __init__(self, replay: int = 0, *, of: type[T], name: str | None = None) -> None: ...

    @overload
    def __init__(
        self, replay: int = 0, *, of: ArraySpec | Any = object, name: str | None = None
    ) -> None: ...

    def __init__(self, replay: int = 0, *, of: Any = object, name: str | None = None) -> None:
        element = ANYTHING if of is object else ElementType(of)
        self._state = BroadcastState(checked_count(replay, "replay", 0), element, name)

    @property
    def __orig_class__(self) -> Any:
        return Broadcast[self.element_type]  # type: ignore[name-defined]

    @__orig_class__.setter
    def __orig_class__(self, alias: Any) -> None:
        if get_origin(alias) is Broadcast and self._state.element is ANYTHING:
            self._state.retype(ElementType(get_args(alias)[0]))

    def subscribe(
        self, capacity: float = 64, overflow: SubscriberOverflow = "block"
    ) -> Subscription[T]:
        """Return a receiver of the last `replay` items, and of all that are sent from now on.

        Args:
            capacity: how many items it buffers, besides the replayed ones: at least 1, or
                `math.inf`.
            overflow: what a send does when it is full. `"block"` waits, and so holds up every
                subscriber. `"drop_oldest"` and `"drop_newest"` discard an item of this one.
                `"disconnect"` closes it, after its buffered items, with `SlowSubscriber`.
        """
        if capacity != math.inf:
            capacity = checked_count(capacity, "capacity")  # type: ignore[arg-type]
        if overflow not in (choices := get_args(SubscriberOverflow)):
            raise ValueError(f"overflow must be one of {choices}, not {overflow!r}")
        state, too_slow = self._state, None
        if overflow == "disconnect":
            too_slow = SlowSubscriber(f"a subscriber of {state} fell over {capacity} items behind")
            overflow = "block"
        subscription: Subscription[T] = Subscription.__new__(Subscription)
        subscription._state = own = SubscriptionState(
            state, subscription, capacity, overflow, too_slow
        )
        visit("subscribe", state)
        state.run(state.subscribe, own)
        return subscription

    @property
    def subscribers(self) -> int:
        """How many subscriptions are open."""
        state = self._state
        visit("subscribers", state)
        return state.run(state.count_subscribers)
