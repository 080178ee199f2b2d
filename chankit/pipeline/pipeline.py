"""The description of a pipeline, built a stage at a time."""

from __future__ import annotations

import collections
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import Executor
from typing import Any, Generic, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from chankit.channels.ends import Sender
from chankit.channels.state import Overflow
from chankit.pipeline.engine.failures import Failure
from chankit.pipeline.engine.options import RunOptions
from chankit.pipeline.executors.placement import DEFAULT_WORKERS
from chankit.pipeline.runs.bookmark import Bookmark
from chankit.pipeline.runs.run import Run
from chankit.pipeline.runs.statistics import RunStats
from chankit.pipeline.stages.batching import Batch
from chankit.pipeline.stages.calling import CallOptions, Errors
from chankit.pipeline.stages.indexed import Indexed
from chankit.pipeline.stages.junctions import FanOut, Merge, Tap
from chankit.pipeline.stages.mapping import WHOLE, Filter, FlatMap, Map
from chankit.pipeline.stages.selecting import Buffer, Shuffle, Skip, Take
from chankit.pipeline.stages.sliding import Frames, Window
from chankit.pipeline.stages.sources import Source
from chankit.pipeline.stages.stage import Stage, count_through, default_name
from chankit.pipeline.stages.through import Through
from chankit.pipeline.stages.transfers import ToDevice, ToHost

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
U = TypeVar("U")

Items = Iterable[T] | AsyncIterable[T]
_WithExtras = Callable[[T, Any], U] | Callable[[T, Any, Any], U]


class _Client(Protocol):
    def get_executor(self) -> Any: ...


class _Dataset(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


class _Named(TypedDict, total=False):
    name: str | None
    capacity: int | None


class _Staffed(_Named, total=False):
    workers: int
    ordered: bool


class _Placed(_Staffed, total=False):
    executor: Executor | _Client | Literal["processes"] | None


class _Tried(_Placed, total=False):
    retries: int
    retry_on: Errors
    backoff: float
    timeout: float | None
    rate: float | None


class _Equipped(_Tried, total=False):
    resource: Callable[[], Any] | None
    rng: bool


class _Running(TypedDict, total=False):
    errors: Sender[Failure] | Callable[[Failure], object] | None
    max_failures: int | None
    on_abandon: Callable[[Any], object] | None
    epoch: int | None
    resume: Mapping[str, Any] | None
    progress: bool
    trace: str | os.PathLike[str] | None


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

    @staticmethod
    def indexed(
        dataset: _Dataset[T],
        *,
        shuffle: bool = False,
        seed: int = 0,
        shard: tuple[int, int] = (0, 1),
        even: bool = True,
        on_error: Literal["raise", "replace"] = "raise",
        workers: int = DEFAULT_WORKERS,
        executor: Executor | _Client | Literal["processes"] | None = None,
        retries: int = 0,
        retry_on: Errors = Exception,
        backoff: float = 0.1,
        timeout: float | None = None,
        name: str = "indexed",
        capacity: int | None = None,
    ) -> Pipeline[T]:
        """Give `dataset[i]` for the indices of one epoch, loaded by the workers. See `map` too.

        Args:
            dataset: anything with `__len__` and `__getitem__`.
            shuffle: take them in an order that depends only on the length, `seed` and the epoch.
            seed: also decides the random numbers of later stages.
            shard: `(rank, world)` takes every `world`th position of the order, from `rank`.
            even: leave out the last few positions, so that all ranks take equally many.
            on_error: `"replace"` reports a sample that fails, and draws another in its place.
        """
        options = CallOptions(retries, retry_on, backoff, timeout)
        sampling = shuffle, seed, shard, even
        return _ending_in(
            Indexed(dataset, sampling, on_error, name, capacity, workers, executor, options)
        )

    @overload
    def map(
        self, fn: Callable[..., Any], *, at: Any, **options: Unpack[_Equipped]
    ) -> Pipeline[Any]: ...
    @overload
    def map(
        self, fn: Callable[[T_co], Coroutine[Any, Any, U]], **options: Unpack[_Tried]
    ) -> Pipeline[U]: ...
    @overload
    def map(self, fn: Callable[[T_co], U], **options: Unpack[_Tried]) -> Pipeline[U]: ...
    @overload
    def map(
        self,
        fn: _WithExtras[T_co, Coroutine[Any, Any, U]],
        **options: Unpack[_Equipped],
    ) -> Pipeline[U]: ...
    @overload
    def map(self, fn: _WithExtras[T_co, U], **options: Unpack[_Equipped]) -> Pipeline[U]: ...
    def map(
        self,
        fn: Callable[..., Any],
        *,
        at: Any = WHOLE,
        workers: int = DEFAULT_WORKERS,
        ordered: bool = True,
        executor: Executor | _Client | Literal["processes"] | None = None,
        retries: int = 0,
        retry_on: Errors = Exception,
        backoff: float = 0.1,
        timeout: float | None = None,
        rate: float | None = None,
        resource: Callable[[], Any] | None = None,
        rng: bool = False,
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
            retries: how many more times to call it, for as long as it raises one of `retry_on`.
            backoff: seconds before the first retry. They double, and up to half is added by chance.
            timeout: fail an attempt with `TimeoutError` after so many seconds.
            rate: at most so many calls a second, over all workers.
            resource: a function that returns a context manager. Each worker enters one for the
                run, and calls `fn(item, resource)`.
            rng: pass a NumPy `Generator` last, whose numbers repeat for each seed, epoch and item.
        """
        name = default_name(fn, name, "map")
        options = CallOptions(retries, retry_on, backoff, timeout, rate, resource, rng)
        return _ending_in(
            Map(self._last, fn, name, capacity, workers, ordered, executor, options, at=at)
        )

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
            timeout: once this many seconds have passed since its first item, give a shorter list
                as soon as a reader asks.
            collate: give `collate(items)` instead, as `chankit.stack` is made for.
            drop_last: drop the short list that is left when the input ends or fails.
        """
        return _ending_in(Batch(self._last, size, timeout, collate, drop_last, name, capacity))

    def buffer(
        self, capacity: int, overflow: Overflow = "block", *, name: str = "buffer"
    ) -> Pipeline[T_co]:
        """Hold up to `capacity` items. When full, do as a `Channel` with that `overflow` does."""
        return _ending_in(Buffer(self._last, capacity, overflow, name))

    def take(self, n: int, *, name: str = "take", capacity: int | None = None) -> Pipeline[T_co]:
        """Give the first `n` items, and stop the earlier stages once it has them."""
        return _ending_in(Take(self._last, n, name, capacity))

    def skip(self, n: int, *, name: str = "skip", capacity: int | None = None) -> Pipeline[T_co]:
        """Drop the first `n` items."""
        return _ending_in(Skip(self._last, n, name, capacity))

    def shuffle(
        self, buffer: int, seed: int = 0, *, name: str = "shuffle", capacity: int | None = None
    ) -> Pipeline[T_co]:
        """Hold `buffer` items, and give one of them by lot. Each `seed` and epoch has its order."""
        return _ending_in(Shuffle(self._last, buffer, seed, name, capacity))

    def window(
        self, size: int, hop: int = 1, *, name: str = "window", capacity: int | None = None
    ) -> Pipeline[list[T_co]]:
        """Give lists of `size` items in a row, each starting `hop` items after the one before."""
        return _ending_in(Window(self._last, size, hop, name, capacity))

    def frames(
        self, size: int, hop: int, *, name: str = "frames", capacity: int | None = None
    ) -> Pipeline[Any]:
        """Join arrays along their first axis, and give a copy of `size` rows at every `hop`th."""
        return _ending_in(Frames(self._last, size, hop, name, capacity))

    def to(
        self, device: Any, *, name: str | None = None, capacity: int | None = None
    ) -> Pipeline[Any]:
        """Copy each item's arrays to `device`. Each stage up to `to_host` has its own stream."""
        name = f"to {device}" if name is None else name
        return _ending_in(ToDevice(self._last, device, name, capacity))

    def to_host(self, *, name: str = "to_host", capacity: int | None = None) -> Pipeline[Any]:
        """Copy each item's device arrays back, as NumPy arrays."""
        return _ending_in(ToHost(self._last, name, capacity))

    def to_torch(self, *, name: str = "to_torch", capacity: int | None = None) -> Pipeline[Any]:
        """Wrap each item's arrays, on the host or on a device, as PyTorch tensors with no copy."""
        from chankit.pipeline.stages.transfers import ToTorch

        return _ending_in(ToTorch(self._last, name, capacity))

    def through(
        self,
        fn: Callable[..., object],
        of: Any = None,
        *,
        gives: Any = None,
        args: tuple[Any, ...] = (),
        name: str | None = None,
        capacity: int | None = None,
    ) -> Pipeline[Any]:
        """Run `fn(inbox, outbox)` once. When it returns, the outbox closes and earlier stages stop.

        Args:
            fn: a plain, async or compiled function of a `Receiver` and a `Sender`.
            of: the type of both channels' items. A compiled function needs it, as a dtype or an
                `ArraySpec`, and gets native channels.
            gives: the type of the outbox's items, if that differs.
            args: further arguments for `fn`.
        """
        name = default_name(fn, name, "through")
        return _ending_in(Through(self._last, fn, args, of, gives, name, capacity))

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
        return _ending_in(FanOut(self._last, taps, ends, name, capacity))

    def run(
        self,
        *,
        errors: Sender[Failure] | Callable[[Failure], object] | None = None,
        max_failures: int | None = None,
        on_abandon: Callable[[Any], object] | None = None,
        epoch: int | None = None,
        resume: Mapping[str, Any] | None = None,
        progress: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> Run[T_co]:
        """Return a run, which starts when it is entered by `with` or `async with`.

        Args:
            errors: a channel or a function. It gets a `Failure` for each item that fails, and the
                run goes on.
            max_failures: go on after so many, and end with the error of the next.
            on_abandon: on leaving, it is called with each item that is still in the run.
            epoch: decides shuffled orders and random numbers. It is 0 unless given or resumed.
            resume: an earlier run's `state()`. This run gives what would have followed.
            progress: show a bar on standard error.
            trace: on leaving, write a file there that Perfetto opens.
        """
        bookmark = Bookmark(self._last, epoch, resume)
        options = RunOptions(errors, max_failures, on_abandon, bookmark.epoch, bookmark.start)
        options.check()
        return Run(self._last, options, bookmark, progress, trace)

    def drain(self, **options: Unpack[_Running]) -> RunStats:
        """Run it to the end, with `run`'s options. Keep no item, and return the statistics."""
        with self.run(**options) as run:
            collections.deque(run, maxlen=0)
        return run.stats()

    def __len__(self) -> int:
        """How many items a whole run gives if none fails.

        Raises:
            TypeError: a stage does not know that beforehand.
        """
        length = count_through(self._last, lambda stage, given: stage.length(given))
        if isinstance(length, Stage):
            raise TypeError(f"the pipeline's length is unknown, because of stage {length.name!r}")
        return length

    def __bool__(self) -> bool:
        return True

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
