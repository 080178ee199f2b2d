"""Time, as tasks see it: cancellable, and virtual in a simulation."""

from chankit._core.caller import current_strand
from chankit._core.compiled import Operation, in_trio
from chankit._core.errors import checked_seconds


def now() -> float:
    """Seconds on a clock that never goes back. Only differences mean anything."""
    return current_strand().runtime.now()


def sleep(seconds: float) -> None:
    """Wait for `seconds`, unless cancelled. `sleep(0)` only checks for cancellation."""
    Operation("sleep", None, checked_seconds(seconds, "seconds")).run()


async def asleep(seconds: float) -> None:
    """`sleep` for coroutines. `asleep(0)` also lets the loop's other tasks run."""
    duration = checked_seconds(seconds, "seconds")
    await Operation("sleep", None, duration)
    if duration == 0 and not in_trio():  # there, every call does
        import asyncio

        await asyncio.sleep(0)
