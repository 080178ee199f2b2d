"""The channel between processes, and its sending ends."""

from __future__ import annotations

import math
import typing
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from chankit._core.compiled import ChannelState
from chankit._core.errors import checked_count
from chankit.channels.channel import Duplex, closed_stand_in
from chankit.channels.elements import ANYTHING, ArraySpec, ElementType
from chankit.channels.ends import Sender
from chankit.channels.state import Overflow, check_overflow
from chankit.processes import arrays, support

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from chankit.processes.state import ProcessState

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class ProcessSender(Sender[T_contra]):
    """A sending end of a `ProcessChannel`."""

    _whole: ProcessState

    def __init__(self, state: ProcessState) -> None:
        self._state = self._whole = state

    def empty(self, shape: Iterable[int] | int, dtype: DTypeLike = float) -> NDArray[Any]:
        """Return an array in this channel's shared memory, to fill and then send with no copy.

        The send leaves it read-only, and views of it that were taken earlier must not be written.
        """
        self._whole.note_use()
        array: NDArray[Any] = arrays.empty(self._whole.ring.heap, shape, dtype)
        return array


class _OneOfSeveral(ProcessSender[T_contra]):
    """Its copies in other processes are the same end: once one is closed, they all are."""

    def __init__(self, state: ProcessState, crew: int, member: int) -> None:
        self._whole, self._place = state, (crew, member)

    @property
    def _state(self) -> ChannelState:  # type: ignore[override]
        whole = self._whole
        return closed_stand_in(whole) if whole.ring.has_left(*self._place) else whole

    def _close(self, state: ChannelState, error: BaseException | None) -> None:
        self._whole.run(self._whole.close, error, *self._place)


class ProcessChannel(ProcessSender[T], Duplex[T]):
    """Passes pickled items between the threads and coroutines of any processes, oldest first.

    If a process that has it is killed or crashes, it closes with `ProcessDied`. It needs Linux.

    Args:
        capacity: how many items it buffers: at least 1, and at most 16,777,216.
        of: the type or `ArraySpec` that items must have. `ProcessChannel[int](1)` sets it too.
        name: how errors and `dump()` call it.
        overflow: what a send does when the buffer is full, as for `Channel`.
    """

    @overload
    def __init__(
        self, capacity: int, *, of: type[T], name: str | None = None, overflow: Overflow = "block"
    ) -> None: ...

    @overload
    def __init__(
        self,
        capacity: int,
        *,
        of: ArraySpec | Any = object,
        name: str | None = None,
        overflow: Overflow = "block",
    ) -> None: ...

    def __init__(
        self,
        capacity: int,
        *,
        of: Any = object,
        name: str | None = None,
        overflow: Overflow = "block",
    ) -> None:
        if not support.has_rings():
            raise NotImplementedError(
                "a ProcessChannel needs Linux. Here, use the arguments and the results of spawn or "
                "of a ProcessPool"
            )
        from chankit.processes.shared import MOST_SLOTS, Ring
        from chankit.processes.state import ProcessState

        if capacity == math.inf or (capacity := checked_count(capacity, "capacity")) > MOST_SLOTS:
            raise ValueError(f"capacity must be finite, and at most {MOST_SLOTS:,}, not {capacity}")
        check_overflow(overflow, capacity)
        element = ANYTHING if of is object else ElementType(of)
        super().__init__(ProcessState(Ring(-1, capacity, overflow), element, name, overflow))

    @property
    def __orig_class__(self) -> Any:
        return ProcessChannel[self.element_type]  # type: ignore[name-defined]

    @__orig_class__.setter
    def __orig_class__(self, alias: Any) -> None:
        if typing.get_origin(alias) is ProcessChannel and self._state.element is ANYTHING:
            self._state.retype(ElementType(typing.get_args(alias)[0]))

    @property
    def sender(self) -> ProcessSender[T]:
        """An end that can only send, close and make `empty` arrays."""
        return ProcessSender(self._whole)

    def senders(self, n: int) -> list[ProcessSender[T]]:  # type: ignore[override]
        """Return `n` sending ends, for as many producers in any processes.

        The channel closes when the last of them closes, or the first closes with an error.
        """
        crew = self._whole.ring.new_crew(n := checked_count(n, "n"))
        return [_OneOfSeveral(self._whole, crew, member) for member in range(n)]
