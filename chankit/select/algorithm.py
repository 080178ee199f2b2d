"""Wait for several things, and do exactly one."""

from collections.abc import Mapping
from typing import Any, TypeVar, overload

from chankit._core.compiled import Selection, areceive_at_once, receive_at_once
from chankit._core.outcomes import Closed, Outcome, Received, Sent, TimedOut
from chankit.select.cases import Case, CaseOf, port_of

T = TypeVar("T")


@overload
def select(
    *cases: CaseOf[T] | Mapping[Any, CaseOf[T]],
    timeout: float | None = None,
    biased: bool = False,
    **named: CaseOf[T],
) -> Received[T] | Sent | Closed | TimedOut: ...
@overload
def select(
    *cases: Case | Mapping[Any, Case],
    timeout: float | None = None,
    biased: bool = False,
    **named: Case,
) -> Outcome: ...
def select(
    *cases: Any, timeout: float | None = None, biased: bool = False, **named: Any
) -> Outcome:
    """Wait until a case is ready, and do exactly that one.

    A case is a channel to receive from, `channel.sending(item)`, a future or a task, a GPU event,
    `readable(file)`, `writable(file)`, or `None`, which is never ready. The outcome's `key` is the
    case's position or keyword, or its key if the cases come as one mapping.

    Args:
        timeout: after this many seconds, return `TimedOut`. At 0 that happens only if, at one
            instant, no case was ready.
        biased: take the first ready case, instead of any with equal chance.
    """
    outcome = receive_at_once(cases, named, timeout, biased)
    return outcome or Selection(cases, named, timeout, biased, port_of).run()


@overload
async def aselect(
    *cases: CaseOf[T] | Mapping[Any, CaseOf[T]],
    timeout: float | None = None,
    biased: bool = False,
    **named: CaseOf[T],
) -> Received[T] | Sent | Closed | TimedOut: ...
@overload
async def aselect(
    *cases: Case | Mapping[Any, Case],
    timeout: float | None = None,
    biased: bool = False,
    **named: Case,
) -> Outcome: ...
async def aselect(
    *cases: Any, timeout: float | None = None, biased: bool = False, **named: Any
) -> Outcome:
    """`select` for coroutines."""
    outcome = areceive_at_once(cases, named, timeout, biased)
    return outcome or await Selection(cases, named, timeout, biased, port_of)
