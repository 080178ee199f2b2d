"""The description of a pipeline, built a stage at a time."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, Generic, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from chankit.channels.ends import Sender
from chankit.channels.state import Overflow
from chankit.pipeline.engine.failures import Failure
from chankit.pipeline.executors.placement import DEFAULT_WORKERS
from chankit.pipeline.runs.run import Run
from chankit.pipeline.stages.calls import WHOLE, Filter, FlatMap, Map
from chankit.pipeline.stages.holding import Batch, Buffer
from chankit.pipeline.stages.junctions import Broadcast, Merge, Tap
from chankit.pipeline.stages.sources import Source
from chankit.pipeline.stages.stage import Stage, default_name
from chankit.pipeline.stages.through import Through
from chankit.pipeline.stages.transfers import ToDevice, ToHost

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
U = TypeVar("U")

Items = Iterable[T] | AsyncIterable[T]


class _Client(Protocol):
    def get_executor(self) -> Any: ...


class _Named(TypedDict, total=False):
    name: str | None
    capacity: int | None


class _Staffed(_Named, total=False):
    workers: int
    ordered: bool


class _Placed(_Staffed, total=False):
    executor: Executor | _Client | Literal["processes"] | None


class _Batched(TypedDict, total=False):
    timeout: float | None
    drop_last: bool
    name: str
    capacity: int | None


class Pipeline(Generic[T_co]):
    """An immutable description of stages. Each method returns a longer one, and `run` runs it.

    Every stage takes a `name`, and a `capacity` for its output: by default 32, or 2 from the first
    `batch` or `to` onwards.

    Args:
        source: an iterable, an async iterable or a channel, or a function that returns one for
            each run. An iterator can be run only once.
    """

    __slots__ = ("_last",)

    def __init__(
        self,
        source: Items[T_co] | Callable[[], Items[T_co]],
        *,
        name: str = "source",
        capacity: int | None = None,
    ) -> None:
        self._last: Stage = Source(source, name, capacity)

    @overload
    def map(
        self, fn: Callable[[Any], Any], *, at: Any, **options: Unpack[_Placed]
    ) -> Pipeline[Any]: ...
    @overload
    def map(
        self, fn: Callable[[T_co], Coroutine[Any, Any, U]], **options: Unpack[_Staffed]
    ) -> Pipeline[U]: ...
    @overload
    def map(self, fn: Callable[[T_co], U], **options: Unpack[_Placed]) -> Pipeline[U]: ...
    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        at: Any = WHOLE,
        workers: int = DEFAULT_WORKERS,
        ordered: bool = True,
        executor: Executor | _Client | Literal["processes"] | None = None,
        name: str | None = None,
        capacity: int | None = None,
    ) -> Pipeline[Any]:
        """Give `fn(item)` for each item.

        Args:
            fn: a plain or compiled function, run on threads, or an async one, run on a loop.
            at: a key or an index. `fn` gets that entry, and a copy of the item gets its result.
            workers: how many calls run at once: by default 1, or the size of a `ProcessPool`.
            ordered: keep the input's order. Otherwise the first done comes first.
            executor: where the calls run: `"processes"` starts one for each worker; an
                `Executor` or a Dask client is used and left open.
        """
        name = default_name(fn, name, "map")
        return _ending_in(Map(self._last, fn, name, capacity, workers, ordered, executor, at=at))

    def filter(
        self,
        fn: Callable[[T_co], object],
        *,
        workers: int = DEFAULT_WORKERS,
        ordered: bool = True,
        executor: Executor | _Client | Literal["processes"] | None = None,
        name: str | None = None,
        capacity: int | None = None,
    ) -> Pipeline[T_co]:
        """Keep the items for which `fn` is true, and count the rest as dropped. See `map`."""
        name = default_name(fn, name, "filter")
        return _ending_in(Filter(self._last, fn, name, capacity, workers, ordered, executor))

    def flat_map(
        self,
        fn: Callable[[T_co], Items[U] | Coroutine[Any, Any, Items[U]]],
        *,
        workers: int = 1,
        ordered: bool = True,
        name: str | None = None,
        capacity: int | None = None,
    ) -> Pipeline[U]:
        """Give each item of `fn(item)`. A generator runs only as there is room. See `map`."""
        name = default_name(fn, name, "flat_map")
        return _ending_in(FlatMap(self._last, fn, name, capacity, workers, ordered))

    @overload
    def batch(
        self, size: int, *, collate: None = None, **options: Unpack[_Batched]
    ) -> Pipeline[list[T_co]]: ...
    @overload
    def batch(
        self,
        size: int,
        *,
        collate: Callable[[list[T_co]], Coroutine[Any, Any, U] | U],
        **options: Unpack[_Batched],
    ) -> Pipeline[U]: ...
    def batch(
        self,
        size: int,
        *,
        timeout: float | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        name: str = "batch",
        capacity: int | None = None,
    ) -> Pipeline[Any]:
        """Gather items in lists of `size`.

        Args:
            timeout: give a shorter list once this many seconds have passed since its first item.
            collate: give `collate(items)` instead, as `chankit.stack` is made for.
            drop_last: drop the short list that is left when the input ends or fails.
        """
        return _ending_in(Batch(self._last, size, timeout, collate, drop_last, name, capacity))

    def buffer(
        self, capacity: int, overflow: Overflow = "block", *, name: str = "buffer"
    ) -> Pipeline[T_co]:
        """Hold up to `capacity` items. When full, do as a `Channel` with that `overflow` does."""
        return _ending_in(Buffer(self._last, capacity, overflow, name))

    def to(
        self, device: Any, *, name: str | None = None, capacity: int | None = None
    ) -> Pipeline[Any]:
        """Copy each item's arrays to `device`. Each stage up to `to_host` has its own stream."""
        name = f"to {device}" if name is None else name
        return _ending_in(ToDevice(self._last, device, name, capacity))

    def to_host(self, *, name: str = "to_host", capacity: int | None = None) -> Pipeline[Any]:
        """Copy each item's device arrays back, as NumPy arrays."""
        return _ending_in(ToHost(self._last, name, capacity))

    def through(
        self,
        fn: Callable[[Any, Any], object],
        of: Any = None,
        *,
        gives: Any = None,
        name: str | None = None,
        capacity: int | None = None,
    ) -> Pipeline[Any]:
        """Run `fn(inbox, outbox)` once. When it returns, the outbox closes and earlier stages stop.

        Args:
            fn: a plain, async or compiled function of a `Receiver` and a `Sender`.
            of: the type of both channels' items. A compiled function needs it, as a dtype or an
                `ArraySpec`, and gets native channels.
            gives: the type of the outbox's items, if that differs.
        """
        name = default_name(fn, name, "through")
        return _ending_in(Through(self._last, fn, of, gives, name, capacity))

    def merge(
        self, *others: Pipeline[U], name: str = "merge", capacity: int | None = None
    ) -> Pipeline[T_co | U]:
        """Give the items of all, as they come. Write `Pipeline.merge(a, b)`, or `a.merge(b)`."""
        ends = [_last_of(each, name, "each argument") for each in (self, *others)]
        return _ending_in(Merge(ends, name, capacity))

    def broadcast(
        self,
        *branches: Callable[[Pipeline[T_co]], Pipeline[U]],
        name: str = "broadcast",
        capacity: int | None = None,
    ) -> Pipeline[U]:
        """Send every item down each branch, uncopied, and merge what they give.

        A branch is a function that adds stages to the pipeline that it is given.
        """
        if not branches:
            raise ValueError(f"stage {name!r}: it needs at least one branch")
        if not all(map(callable, branches)):
            raise TypeError(f"stage {name!r}: a branch must be callable, from pipeline to pipeline")
        taps = [Tap(self._last) for _ in branches]
        ends = [
            _last_of(branch(_ending_in(tap)), name, "what a branch returns")
            for branch, tap in zip(branches, taps, strict=True)
        ]
        return _ending_in(Broadcast(self._last, taps, ends, name, capacity))

    def run(
        self,
        *,
        errors: Sender[Failure] | None = None,
        progress: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> Run[T_co]:
        """Return a run, which starts when it is entered by `with` or `async with`.

        Args:
            errors: send a `Failure` there for each item that fails, and go on.
            progress: show a bar on standard error.
            trace: on leaving, write a file there that Perfetto opens.
        """
        return Run(self._last, errors, progress, trace)

    def __iter__(self) -> Iterator[T_co]:
        """Run it. The run is left when the iterator ends, is closed or is dropped."""
        with self.run() as run:
            yield from run

    async def __aiter__(self) -> AsyncIterator[T_co]:
        async with self.run() as run:
            async for item in run:
                yield item

    def __repr__(self) -> str:
        return f"<Pipeline up to stage {self._last.name!r}>"


def _ending_in(last: Stage) -> Pipeline[Any]:
    pipeline: Pipeline[Any] = Pipeline.__new__(Pipeline)
    pipeline._last = last
    return pipeline


def _last_of(pipeline: object, name: str, what: str) -> Stage:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"stage {name!r}: {what} must be a Pipeline, not {pipeline!r}")
    return pipeline._last
