"""Signals as a channel."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, Final

from chankit._core.caller import current_strand
from chankit._core.compiled import ChannelState, Port, running_loop
from chankit._core.errors import checked_count, checked_flag
from chankit.channels.elements import ElementType
from chankit.channels.ends import Receiver

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# Python runs handlers on the main thread, and a signal that lands elsewhere does not wake that. So
# an event loop there looks up this often, as a parked main thread does.
_GLANCE: Final = 0.05

_UNCATCHABLE: Final = frozenset({"SIGKILL", "SIGSTOP"})


class _SignalState(ChannelState):
    __slots__ = ("_loop",)

    def __init__(self, names: str) -> None:
        super().__init__(float("inf"), ElementType(signal.Signals), names)
        self._loop: AbstractEventLoop | None = None

    def __str__(self) -> str:
        return f"signals({self.name})"

    def receiving(self) -> Port:
        self.keep_main_loop_awake()
        port = super().receiving()
        port.external = True
        return port

    def keep_main_loop_awake(self) -> None:
        loop, strand = running_loop(), current_strand()
        if loop and loop is not self._loop and strand.on_main_thread and not strand.simulated:
            self._loop = loop
            self._glance(loop)

    def _glance(self, loop: AbstractEventLoop) -> None:
        if loop is self._loop and not self.is_closed():
            loop.call_later(_GLANCE, self._glance, loop)


@contextmanager
def signals(*numbers: int, chain: bool = False) -> Iterator[Receiver[signal.Signals]]:
    """Receive these signals as items, for a block. Enter it on the main thread; read it on any.

    Leaving the block closes the channel, and restores the earlier handlers.

    Args:
        chain: also call the earlier handler, unless it is Python's default for SIGINT.
    """
    wanted, chain = _checked_signals(numbers), checked_flag(chain, "chain")
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("enter signals() on the main thread; any thread may then read it")
    state = _SignalState(", ".join(number.name for number in wanted))
    with ExitStack() as undo:
        undo.callback(state.run, state.close, None)
        for number in wanted:
            earlier = signal.getsignal(number)  # `None` if C code installed it
            undo.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
            signal.signal(number, _handler(state, number, earlier if chain else None))
        state.keep_main_loop_awake()
        yield Receiver._over(state)


def _handler(
    state: ChannelState, number: signal.Signals, earlier: Any
) -> Callable[[int, FrameType | None], None]:
    def handle(raw_number: int, frame: FrameType | None) -> None:
        try:
            state.post(number)
        finally:
            if callable(earlier) and earlier is not signal.default_int_handler:
                earlier(raw_number, frame)

    return handle


def _checked_signals(numbers: tuple[int, ...]) -> list[signal.Signals]:
    if not numbers:
        raise ValueError("signals() needs at least one signal, such as signal.SIGTERM")
    wanted = list(dict.fromkeys(signal.Signals(checked_count(n, "a signal")) for n in numbers))
    for number in wanted:
        if number.name in _UNCATCHABLE:
            raise ValueError(f"{number.name} cannot be caught")
    return wanted
