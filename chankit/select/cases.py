"""What can be a case of a select."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from chankit._core.compiled import Port, Selectable
from chankit._core.futures import latch_of
from chankit.channels.ends import Sender

if TYPE_CHECKING:
    from concurrent.futures import Future

Case: TypeAlias = Union[Selectable, "Future[Any]", None]


def port_of(key: object, case: Any) -> Port:
    """The port of a case that the core does not know by its class."""
    if isinstance(case, Selectable):  # a proxy for one
        return case._port()
    # There is no future before its module is loaded, and that is slow.
    future_class: Any = getattr(sys.modules.get("concurrent.futures"), "Future", ())
    if isinstance(case, future_class):
        return latch_of(case).port()
    advice = "give a channel, channel.sending(item), a concurrent future, a GPU event or None"
    if isinstance(case, Sender):
        advice = "a sending end needs its item, as in sender.sending(item)"
    elif isinstance(case, list | tuple | set):
        advice = "unpack it, as in select(*cases)"
    elif hasattr(case, "get_loop"):
        advice = "it is asyncio's, so start the coroutine with chankit's go() instead"
    raise TypeError(f"select case {key!r} is a {type(case).__name__}, not selectable: {advice}")
