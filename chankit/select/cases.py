"""What can be a case of a select."""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, Union

from chankit._core.compiled import Port, Selectable
from chankit._core.futures import latch_if_future
from chankit.channels.ends import Sender, Sending

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T = TypeVar("T")


class ReceiverOf(Protocol[T]):
    """A receiver of exactly `T`. As plain `Receiver`s, any two would be receivers of `object`."""

    def _exact_items(self) -> list[T]: ...


Case: TypeAlias = Union[Selectable, "Future[Any]", "asyncio.Future[Any]", None]
CaseOf: TypeAlias = ReceiverOf[T] | Sending | None


def port_of(key: object, case: Any) -> Port:
    """The port of a case that the core does not know by its class."""
    if isinstance(case, Selectable):  # a proxy for one
        return case._port()
    if (latch := latch_if_future(case)) is not None:
        return latch.port()
    advice = "give a channel, channel.sending(item), a future, a GPU event or None"
    if isinstance(case, Sender):
        advice = "a sending end needs its item, as in sender.sending(item)"
        if hasattr(case, "subscribe"):
            advice += ", and a broadcast is received through subscribe()"
    elif isinstance(case, list | tuple | set):
        advice = "unpack it, as in select(*cases)"
    elif hasattr(case, "fileno"):
        advice = "say what to wait for, as in readable(file) or writable(file)"
    elif hasattr(case, "cr_frame"):
        advice = "make a task of it, with go() or asyncio.create_task()"
    raise TypeError(f"select case {key!r} is a {type(case).__name__}, not selectable: {advice}")
