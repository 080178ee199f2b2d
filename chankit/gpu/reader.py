"""`BufferedReader`: batches read ahead, so that loading and upload overlap compute.

Each pass over the source has a worker, a channel and a stream of its own. So whatever is left of
one pass when it is shut down has no way into the next.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, NoReturn, Self, TypeAlias

from chankit._core.errors import ChannelClosed, checked_count
from chankit._core.outcomes import TimedOut
from chankit.channels import Channel
from chankit.gpu.device import Device, checked_place
from chankit.select.algorithm import select
from chankit.tasks import shielded
from chankit.tasks.cancellation import is_cancellation
from chankit.tasks.task import prepare

Source: TypeAlias = Iterable[Any] | Callable[[], Iterable[Any]]

# A source that is still busy this long after a shutdown is taken to be blocked outside chankit.
GRACE_SECONDS = 0.25


class BufferedReader:
    """An iterator over the batches of `source`, which a worker starts reading at once.

    Each batch comes once, in order, and stays valid for as long as it is held. An error of the
    source, or of a copy, ends the pass and is raised by the read that would have got that batch.

    Args:
        source: an iterable, or a function that returns one for each pass. A batch is arrays in
            any nesting of tuples, lists and dicts; other leaves pass through.
        device: where the arrays go. With `None`, the host, batches pass through untouched.
        buffer_size: how many batches the worker may be ahead, counting the one that it is reading.
        pin_memory: copy host arrays only as far as the device's pinned memory.
    """

    _pass: _Pass | None = None

    def __init__(
        self,
        source: Source,
        device: Device | None = None,
        buffer_size: int = 2,
        pin_memory: bool = False,
    ) -> None:
        if not (_is_iterable(source) or callable(source)):
            raise TypeError(
                "source must be an iterable, or a function that returns one, "
                f"not {type(source).__name__}"
            )
        self.source = source
        self.device = checked_place(device)
        self.buffer_size = checked_count(buffer_size, "buffer_size")
        self.pin_memory = pin_memory
        self._lock = threading.Lock()  # Guards the change of `_pass`. No chankit call under it.
        self.start()

    def start(self) -> None:
        """Begin a new pass over the source, if the reader is shut down.

        Raises:
            RuntimeError: the source is an iterator, which has only one pass.
        """
        last = self._pass
        if last is not None and not last.stopped:
            return
        if last is not None and isinstance(self.source, Iterator):
            raise RuntimeError(
                "the source is an iterator, which cannot start again; "
                "give a function that returns one for each pass"
            )
        new = _Pass(self, last)
        with self._lock:
            if self._pass is not last:
                return
            self._pass = new
        new.begin()

    def shutdown(self) -> None:
        """Stop the source, drop the batches read ahead, and wait for the worker.

        Reads, even those already waiting, then raise `RuntimeError`. A source that is blocked
        outside chankit is left on its daemon thread.
        """
        if (current := self._current()).stop():
            current.join()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        current = self._running()
        with suppress(ChannelClosed):
            return current.batches.recv()
        current.raise_end(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        current = self._running()
        with suppress(ChannelClosed):
            return await current.batches.arecv()
        current.raise_end(StopAsyncIteration)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __del__(self) -> None:
        # A finalizer can run under any lock, so it neither uses the channel nor waits.
        if self._pass is not None:
            self._pass.stopped = True
            self._pass.worker._scope.cancel()

    def __repr__(self) -> str:
        state = ", shut down" * self._current().stopped
        return f"<BufferedReader to {self.device or 'the host'}, {self.buffer_size} ahead{state}>"

    def _current(self) -> _Pass:
        assert self._pass is not None
        return self._pass

    def _running(self) -> _Pass:
        if (current := self._current()).stopped:
            current.raise_end(StopIteration)
        return current


class _Pass:
    """One trip through the source. It does not refer to its reader, so that can be collected."""

    def __init__(self, reader: BufferedReader, last: _Pass | None) -> None:
        # The batch in the worker's hands is one of the `buffer_size`.
        self.batches: Channel[Any] = Channel(reader.buffer_size - 1, name="BufferedReader")
        self.worker = prepare(self.read_ahead, None)
        self.stopped = False
        self._source = reader.source
        self._device = reader.device
        self._pin = reader.pin_memory
        self._iterable: object = None
        self._in_source = False
        self._error: BaseException | None = None
        earlier = [*last._stragglers, last] if last else []
        self._stragglers: list[_Pass] = [each for each in earlier if not each.worker.done()]

    def begin(self) -> None:
        self.worker._start(self.read_ahead, None)

    def stop(self) -> bool:
        """Return whether it had not been stopped before."""
        first, self.stopped = not self.stopped, True
        self.worker.cancel()
        self.worker._abort()  # In case Ctrl-C kept it from beginning.
        self.batches.close()
        with shielded(), suppress(ChannelClosed):
            while True:
                self.batches.recv()
        return first

    def join(self) -> None:
        with shielded():
            while isinstance(select(self.worker, timeout=GRACE_SECONDS), TimedOut):
                if self._in_source:
                    return
        if self.worker._thread is not None:
            self.worker._runtime.join_thread(self.worker._thread)

    def raise_end(self, end: type[Exception]) -> NoReturn:
        """Say why no batch will come."""
        if self.stopped:
            raise RuntimeError("the reader is shut down; start() begins a new pass")
        if isinstance(self._error, StopIteration | StopAsyncIteration):
            raise RuntimeError(f"the source raised {self._error!r}") from self._error
        raise end() if self._error is None else self._error

    def read_ahead(self) -> None:
        try:
            if self._device is None:
                self._deliver(lambda batch: batch)
            else:
                with closing(self._device.stream("reader")) as stream, stream:
                    self._deliver(
                        self._device.pin_batch if self._pin else self._device.upload_batch
                    )
        except BaseException as error:
            if not (self.stopped and is_cancellation(error)):
                self._error = error
        finally:
            self._iterable = None
            self.batches.close()

    def _deliver(self, move: Callable[[Any], Any]) -> None:
        batches = self._call_source(self._open)
        try:
            while not self.stopped:
                batch = self._call_source(next, batches, _END)
                if batch is _END or self.stopped:
                    return
                batch = move(batch)
                self.batches.send(batch)
                del batch  # Its memory may be what the next one needs.
        finally:
            if isinstance(batches, Generator):
                with shielded():
                    self._call_source(batches.close)

    def _open(self) -> Iterator[Any]:
        source: Any = self._source
        iterable: Iterable[Any] = source if _is_iterable(source) else source()
        self._iterable = iterable
        if not _is_iterable(iterable):
            raise TypeError(f"source returned {type(iterable).__name__}, which is not iterable")
        # An iterator has one position, which a read left over from an earlier pass would move.
        for straggler in self._stragglers:
            if straggler._iterable is iterable and isinstance(iterable, Iterator):
                select(straggler.worker)
        # If this pass is itself left over, `iter` could rewind what the next one is reading.
        return iter(() if self.stopped else iterable)

    def _call_source(self, call: Callable[..., Any], *args: Any) -> Any:
        self._in_source = True
        try:
            return call(*args)
        finally:
            self._in_source = False


_END = object()


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")
