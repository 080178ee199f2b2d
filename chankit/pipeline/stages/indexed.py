"""A data set as a source. Its workers load the samples, and its output is in the epoch's order."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final

from chankit._core.errors import annotate
from chankit.channels.channel import Channel
from chankit.pipeline.data.sampler import Sampler
from chankit.pipeline.data.seeds import Key
from chankit.pipeline.engine.failures import Fatal
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.origin import Origin
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import Verdict, Worker
from chankit.pipeline.executors import placement
from chankit.pipeline.executors.placement import Function
from chankit.pipeline.stages.calling import Caller, CallOptions
from chankit.pipeline.stages.calls import Call
from chankit.tasks.task import is_async

MOST_DRAWS: Final = 100

Sample = tuple[int, int]  # its position in the epoch, and its index


class Indexed(Call):
    keeps_place = True

    def __init__(
        self,
        dataset: Any,
        sampling: tuple[bool, int, tuple[int, int], bool],
        on_error: str,
        name: str,
        capacity: int | None,
        workers: int,
        executor: Any,
        options: CallOptions,
    ) -> None:
        get = getattr(type(dataset), "__getitem__", None)
        load = functools.partial(get if get and is_async(get) else operator.getitem, dataset)
        super().__init__(None, load, name, capacity, workers, True, executor, options)
        with self.checking():
            if get is None or not hasattr(type(dataset), "__len__"):
                raise TypeError(
                    f"dataset must have __len__ and __getitem__, but is a {type(dataset).__name__}"
                )
            if on_error not in ("raise", "replace"):
                raise ValueError(f"on_error must be 'raise' or 'replace', not {on_error!r}")
            self.sampler = Sampler(dataset, *sampling)
        self.seed, self.has_origins, self._number = self.sampler.seed, True, -1
        self._replaces = on_error == "replace"
        # A timeout kills a process, which would lose the other samples of its chunk.
        self._is_chunked = placement.is_ours(executor) and options.timeout is None

    def length(self, given: int) -> int:
        return len(self.sampler.positions(0))

    def total(self, given: int) -> int:
        return self.length(given)

    def station(self, wiring: Wiring, inputs: Sequence[Link]) -> Station:
        station = Station(wiring, self, ())
        station.loads, station.replaces = True, self._replaces
        samples = self.sampler.samples(wiring.options.epoch, wiring.options.start)
        station.inputs = [_Chunks(station, samples)]
        return station

    def _spare_places(self) -> int:
        return 0 if self._is_chunked else self.capacity

    def _placement(self, station: Station, fn: Function) -> AbstractContextManager[Function]:
        if self._is_chunked:
            from chankit.pipeline.executors import chunks

            fn = functools.partial(chunks.call_each, fn)
        return super()._placement(station, fn)

    async def apply(self, call: Caller, worker: Worker) -> None:
        in_chunks = call.fn if self._is_chunked else None
        if in_chunks is not None:
            from chankit.pipeline.executors import chunks

            call.fn = functools.partial(chunks.call_one, in_chunks)
        while True:
            await _Loading(self, call, in_chunks, worker, (await worker.take())[0]).run()

    def key_at(self, position: int, draw: int, worker: Worker) -> Key:
        return self.sampler.seed, worker.station.wiring.options.epoch, self._number, position, draw


class _Chunks(Link):
    """The workers' input, which they refill themselves: lists of up to `size` samples."""

    def __init__(self, station: Station, samples: Iterator[Sample]) -> None:
        super().__init__(Channel(1, name=f"samples of {station.name}"), tuple, bare=True)
        self.size, self.refill = 1, self._deal
        self._samples, self._dealer = samples, Worker(station, timed=False)
        station.wiring.links.append(self)
        station.wiring.sources.append(self._dealer)

    def items_in(self, message: list[Sample]) -> Sequence[Any]:
        return [index for _, index in message]

    def _deal(self) -> bool:
        if (chunk := list(itertools.islice(self._samples, self.size))) and self.stock([chunk]):
            self._dealer.created += len(chunk)
            return True
        self.channel.close()
        return False


class _Loading:
    """One worker's work on one chunk. A sample is either `_waiting`, or has its verdicts."""

    def __init__(
        self,
        stage: Indexed,
        call: Caller,
        in_chunks: Function | None,
        worker: Worker,
        chunk: list[Sample],
    ) -> None:
        self._stage, self._call, self._in_chunks, self._worker = stage, call, in_chunks, worker
        self._waiting = deque(chunk)
        self._verdicts: deque[Verdict] = deque()

    async def run(self) -> None:
        goes_on = True
        while goes_on and self._waiting:
            error = self._load_several()
            if self._waiting and (error is not None or self._in_chunks is None):
                goes_on = await self._load(*self._waiting.popleft(), error)
        self._worker.station.abandon(*[index for _, index in self._waiting])
        await self._worker.conclude(self._verdicts)

    def _load_several(self) -> BaseException | None:
        """Load as many as a process will. Return the error of the next, if that has failed."""
        if self._in_chunks is None:
            return None
        from chankit.pipeline.executors import chunks

        worker, waiting, key_at = self._worker, self._waiting, self._stage.key_at
        requests = [(index, key_at(position, 0, worker)) for position, index in waiting]
        try:
            results, error, size = chunks.opened(self._in_chunks(requests))
        except BaseException as failure:
            if len(waiting) == 1 or not isinstance(failure, Exception):
                return failure
            self._in_chunks = None  # as after a crash: only one at a time can find whose it was
            return None
        inbox: Any = worker.inbox
        inbox.size = min(size, 4 * inbox.size)
        for result in results:
            position, index = waiting.popleft()
            self._verdicts.append((result, Origin(1, index, position, position), None))
        return error

    async def _load(self, position: int, index: int, error: BaseException | None) -> bool:
        """Load one sample, or one in its place. Return whether the stage can go on."""
        stage, worker, station = self._stage, self._worker, self._worker.station
        for draw in itertools.count():
            result, error = await self._call(index, stage.key_at(position, draw, worker), error)
            origin = Origin(1, index, position, position)
            if error is not None and draw == MOST_DRAWS:
                annotate(error, f"{MOST_DRAWS} samples in a row were drawn in vain, to replace one")
                error = Fatal(error)
            self._verdicts.append((result if error is None else index, origin, error))
            if error is None:
                break
            if not station.survives(error) or station.is_stopped():
                return False
            if not station.replaces:
                break
            epoch = station.wiring.options.epoch
            index, error = stage.sampler.replacement(epoch, position, draw), None
            worker.created += 1
        return True
