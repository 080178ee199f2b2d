"""The operations of a send and a receive that may have to wait.

On a plain channel they make as few objects as they can. The waiter is its own entry, it joins the
queue by a shortcut (see `Monitor`), and there is no port unless something unusual needs one.
"""

from collections.abc import Sequence
from typing import Any

from chankit._core.monitor import TOKEN
from chankit._core.operation import Operation
from chankit._core.selectable import Port
from chankit._core.strand import Strand
from chankit._core.waiter import Verdict, Waiter
from chankit.channels.state import ChannelState, ReceivePort, SendPort


def send_to(state: ChannelState, item: Any) -> Operation:
    """Check `item`, and return the operation that sends it."""
    if type(state) is not ChannelState:
        return Operation("send", (state.sending(item),))
    if state.classes is not None:
        state.element.check(item, state)
    return _Send(state, item)


def receive_from(state: ChannelState) -> Operation:
    if type(state) is not ChannelState:
        return Operation("recv", (state.receiving(),))
    return _Receive(state)


class _Plain(Operation):
    __slots__ = ("_state",)

    _state: ChannelState

    def _enqueue(self, waiter: Waiter, key: int) -> None:
        self.ports[0].queue[waiter] = None

    def _close(self, waiter: Waiter, otherwise: Verdict) -> Verdict:
        verdict = waiter.decide(otherwise)
        if verdict[0] < 0:  # else its claimant removes it
            self.ports[0].withdraw(waiter)
        return verdict


class _Send(_Plain):
    __slots__ = ("_item",)

    verb = "send"

    def __init__(self, state: ChannelState, item: Any) -> None:
        self._state = state
        self._item = item

    @property
    def ports(self) -> Sequence[Port]:  # type: ignore[override]
        return (SendPort(self._state, self._item),)

    def begin(self, strand: Strand, waiter: Waiter | None) -> Verdict | None:
        state = shortcut = self._state
        if waiter is not None:
            waiter.item = self._item
            try:
                del shortcut.token[TOKEN]
            except IndexError:
                pass
            else:
                try:
                    full = len(state.buffer) >= state.capacity and state.overflow == "block"
                    if full and not (state.receivers or state.shut):
                        state.may_pop, state.senders[waiter] = False, None
                        return None
                finally:
                    state.token.append(None)
        del shortcut
        return state.run(self._attempt_or_enqueue, waiter)


class _Receive(_Plain):
    __slots__ = ()

    verb = "recv"

    def __init__(self, state: ChannelState) -> None:
        self._state = state

    @property
    def ports(self) -> Sequence[Port]:  # type: ignore[override]
        return (ReceivePort(self._state),)

    def begin(self, strand: Strand, waiter: Waiter | None) -> Verdict | None:
        state = shortcut = self._state
        if waiter is not None:
            try:
                del shortcut.token[TOKEN]
            except IndexError:
                pass
            else:
                try:
                    if state.may_pop and not (state.buffer or state.shut):
                        state.push_below, state.receivers[waiter] = 0, None
                        return None
                finally:
                    state.token.append(None)
        del shortcut
        return state.run(self._attempt_or_enqueue, waiter)
