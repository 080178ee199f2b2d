"""The items that a run leaves behind, for `on_abandon`."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from chankit._core.caller import shielded
from chankit.pipeline.engine.options import call_plain


class Leftovers:
    """Stopping tasks add what they hold, and leaving the run hands it all over.

    A task that outlasts the run hands over its own. It adds and then reads `_is_left`, and leaving
    does the opposite, so one of them finds each item.
    """

    def __init__(self, on_abandon: Callable[[Any], object]) -> None:
        self._on_abandon = on_abandon
        self._items: deque[Any] = deque()
        self._doomed: list[tuple[BaseException, Any]] = []
        self._is_left = False

    def add(self, *items: Any) -> None:
        self._items.extend(items)
        if self._is_left:
            self._hand_over()

    def add_unless_met(self, error: BaseException, item: Any) -> None:
        """An item whose failure has ended a stage. If the consumer gets that, it is not left."""
        self._doomed.append((error, item))

    def finish(self, buffered: Sequence[Any], met: BaseException | None) -> None:
        doomed, self._doomed = self._doomed, []
        failed = next((each for each in doomed if each[0] is met), None)
        self._items.extendleft(each[1] for each in doomed if each is not failed)
        self._items.extendleft(reversed(buffered))
        self._is_left = True
        self._hand_over()

    def _hand_over(self) -> None:
        """Every item gets its call, and then the first exception comes out."""
        failures: list[Exception] = []
        while True:
            try:
                item = self._items.popleft()
            except IndexError:
                break
            try:
                with shielded():  # a cancellation may be why the run was left
                    call_plain(self._on_abandon, item, "on_abandon")
            except Exception as error:
                failures = failures or [error]
        if failures:
            raise failures.pop()
