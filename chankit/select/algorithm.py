"""Wait for several things, and do exactly one."""

from collections.abc import Mapping
from typing import Any

from chankit._core.compiled import Selection, receive_at_once
from chankit._core.outcomes import Outcome
from chankit.select.cases import Case, port_of


def select(
    *cases: Case | Mapping[Any, Case],
    timeout: float | None = None,
    biased: bool = False,
    **named: Case,
) -> Outcome:
    """Wait until a case is ready, and do exactly that one.

    A case is a channel to receive from, `channel.sending(item)`, a `concurrent.futures.Future`,
    a GPU event, or `None`, which is never ready. The outcome's `key` is the case's position or
    keyword, or its key if the cases come as one mapping.

    Args:
        timeout: after this many seconds, return `TimedOut`. At 0 that happens only if, at one
            instant, no case was ready.
        biased: take the first ready case, instead of any with equal chance.
    """
    outcome = receive_at_once(cases, named, timeout, biased)
    return outcome or Selection(cases, named, timeout, biased, port_of).run()


async def aselect(
    *cases: Case | Mapping[Any, Case],
    timeout: float | None = None,
    biased: bool = False,
    **named: Case,
) -> Outcome:
    """`select` for coroutines."""
    outcome = receive_at_once(cases, named, timeout, biased)
    return outcome or await Selection(cases, named, timeout, biased, port_of)
