"""Giving the items of a user's iterator, for a source or a `flat_map`. A `yield` is a send."""

import inspect
from typing import Any, Final

from chankit.pipeline.engine.origin import ONE, Origin
from chankit.pipeline.engine.worker import Worker
from chankit.tasks.cancellation import is_cancellation, shielded

_OVER_WHAT_EXISTS: Final[tuple[type, ...]] = type(iter([])), type(iter(()))


async def give_each(
    iterator: Any, awaits: bool, worker: Worker, made_of: Any = None, whole: Origin | None = None
) -> tuple[int, BaseException | None]:
    """Give items until `iterator` ends. Return how many it had, and its exception if it failed.

    The items are a source's, or else pieces `made_of` an item whose origin is `whole`. Each takes
    over one of its weight, or is new to the run once that is used up.
    """
    end = StopAsyncIteration if awaits else StopIteration
    count, thrown, weight = 0, None, 0 if whole is None else whole.weight
    # Where `give` would be a plain send, skip it: it costs more than a cheap item does.
    outbox, gauge = worker.outbox, worker.outbox.gauge
    room = outbox.capacity if worker.sends_plainly() else 0
    try:
        while True:
            worker.in_iterator = not awaits
            try:
                if awaits:
                    item = await (anext(iterator) if thrown is None else iterator.athrow(thrown))
                else:
                    item = next(iterator) if thrown is None else iterator.throw(thrown)
            except end:
                return count, None
            except BaseException as error:
                return count, error
            worker.in_iterator, thrown = False, None
            count += 1
            worker.created += count > weight
            try:
                if gauge.buffered < room:
                    outbox.channel.send(item)
                    outbox.items += 1
                else:
                    await worker.give(
                        item, ONE if outbox.bare else _origin(whole, count - 1), False
                    )
            except BaseException as error:
                if not _is_for_the_generator(error, iterator, worker):
                    if whole is not None:
                        _abandon_rest(iterator, made_of, max(0, weight - count), worker)
                    raise
                thrown = error
            del item
    finally:
        worker.in_iterator = False
        await _close(iterator)


def _abandon_rest(iterator: Any, made_of: Any, weight: int, worker: Worker) -> None:
    """Note the pieces that exist. Those yet to be made are in the input, with its `weight`."""
    if worker.station.wiring.leftovers is None:
        return
    if type(iterator) in _OVER_WHAT_EXISTS:
        worker.station.abandon(*(pieces := list(iterator)))
        worker.created += max(0, len(pieces) - weight)
        worker.dropped += max(0, weight - len(pieces))
    elif weight:
        worker.station.abandon(made_of)


def _origin(whole: Origin | None, number: int) -> Origin:
    return Origin(1, number) if whole is None else whole.part(number, 1)


def _is_for_the_generator(error: BaseException, iterator: object, worker: Worker) -> bool:
    """Whether `error`, which ended the send of an item, is for its `yield` to raise.

    A group or a timeout around a `yield` cancels the task that runs the generator. Only that block
    knows what is to come of it.
    """
    generates = inspect.isgenerator(iterator) or inspect.isasyncgen(iterator)
    return generates and is_cancellation(error) and not worker.station.is_stopped()


async def _close(iterator: object) -> None:
    """Let a generator that was left early clean up, on the task that ran it."""
    if inspect.isgenerator(iterator):
        iterator.close()
    elif inspect.isasyncgen(iterator):
        with shielded():
            await iterator.aclose()
