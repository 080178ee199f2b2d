"""From the arguments of a select to ports, and from its verdict to an outcome."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from chankit._core.latch import Latch, latch_of
from chankit._core.selectable import Port, Selectable, Shut
from chankit._core.waiter import TIMED_OUT, Verdict
from chankit.channels.ends import Sender, Sending
from chankit.select.outcomes import Closed, Outcome, Received, Sent, TimedOut

Case = Selectable | Future[Any] | None


class Cases:
    """The live cases of one select: `ports[i]` belongs to the case that `keyed[i]` names."""

    __slots__ = ("keyed", "ports")

    def __init__(self, positional: Sequence[Any], named: Mapping[Any, Any]) -> None:
        if len(positional) == 1 and isinstance(positional[0], Mapping):
            keyed = [*positional[0].items(), *named.items()]
        else:
            keyed = [*enumerate(positional), *named.items()]
        self.keyed = keyed = [pair for pair in keyed if pair[1] is not None]
        self.ports = [
            case._port() if isinstance(case, Selectable) else _other_port(key, case)
            for key, case in keyed
        ]

    def outcome(self, verdict: Verdict) -> Outcome:
        if verdict is TIMED_OUT:
            return TimedOut()
        index, result, _ = verdict
        key, case = self.keyed[index]
        channel = case.channel if type(case) is Sending else case
        if type(result) is Shut:
            return Closed(key, result.error, channel)
        if channel is not case:
            return Sent(key, channel)
        return Received(key, case if type(self.ports[index].monitor) is Latch else result, case)


def _other_port(key: object, case: object) -> Port:
    if isinstance(case, Future):
        return latch_of(case).port
    advice = "give a channel, channel.sending(item), a concurrent future, a GPU event or None"
    if isinstance(case, Sender):
        advice = "a sending end needs its item, as in sender.sending(item)"
    elif isinstance(case, list | tuple | set):
        advice = "unpack it, as in select(*cases)"
    elif hasattr(case, "get_loop"):
        advice = "it is asyncio's, so start the coroutine with chankit's go() instead"
    raise TypeError(f"select case {key!r} is a {type(case).__name__}, not selectable: {advice}")
