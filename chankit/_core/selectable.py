"""What a thing must offer for operations to wait on it."""

from collections.abc import Sequence
from typing import Any, Final

from chankit._core.monitor import Monitor
from chankit._core.wait_queue import Entry, WaitQueue
from chankit._core.waiter import Verdict, Waiter, WaiterEntry

BLOCKED: Final = object()


class Shut:
    """The result of an operation on a closed channel."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException | None) -> None:
        self.error = error


class Port:
    """One thing to wait for: a receive, the send of one item, or a latch. It is immutable.

    `ready`, `attempt` and `enqueue` are steps: the caller holds the monitor. A result is the
    received item, `None` for a send, or a `Shut`.
    """

    __slots__ = ("monitor", "queue")

    monitor: Monitor
    queue: WaitQueue

    sends = False
    # Whether it waits for work that a simulation cannot see, such as a device's.
    external = False
    # Whether compiled code can change its state while the monitor is held. See `confirm`.
    volatile = False

    def ready(self) -> bool:
        raise NotImplementedError

    def attempt(self) -> Any:
        """Act if that needs no waiting, and return the result. Else return `BLOCKED`."""
        raise NotImplementedError

    def enqueue(self, waiter: Waiter, key: int) -> Entry:
        """Return the entry that `waiter` is about to put in `queue`."""
        return WaiterEntry(waiter, key)

    def confirm(
        self, cases: Sequence[tuple[int, "Port"]], waiter: Waiter | None, shuffle: bool
    ) -> Verdict | None:
        """End the step of an operation that found nothing ready, and has volatile ports.

        `cases` are all of those, by key. At one instant, either one of them acts or `waiter`
        joins their real queues. If one acts, the verdict goes to `waiter`, if there is one.
        """
        raise NotImplementedError

    def withdraw(self, entry: Entry) -> None:
        """Remove an entry whose waiter is decided."""
        if entry in self.queue:  # nothing puts it back, so absence needs no lock
            self.monitor.run(self.queue.pop, entry, None)

    def put_back(self, item: Any, ticket: int) -> None:
        """Undo a receive whose caller was interrupted before it could return."""


class Selectable:
    """Something that can be a case of `select`."""

    __slots__ = ()

    def _port(self) -> Port:
        raise NotImplementedError
