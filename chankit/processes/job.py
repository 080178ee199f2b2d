"""One call in a process of its own: the parent's side, and then the child's."""

from __future__ import annotations

import pickle
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from chankit._core.caller import current_strand
from chankit._core.compiled import Operation
from chankit._core.errors import Cancelled
from chankit._core.scope import CancelScope
from chankit.processes import child as this_process
from chankit.processes import errors, imports
from chankit.processes.launch import Child
from chankit.processes.pickling import CallPickler, ItemPickler
from chankit.processes.surroundings import Surroundings


def child_for(call: Callable[[], Any], awaits: bool) -> Child:
    """Not yet started. A call that cannot be pickled raises here."""
    imports.refuse_a_repeat()
    pickler = CallPickler()
    return Child(__name__, (pickler.dumps(call), awaits), pickler.luggage, Surroundings.now())


def outcome_of(child: Child, grace: float) -> Any:
    """Wait for it to exit, and pass on the caller's cancellation."""
    try:
        try:
            child.exited.wait()
        except Cancelled:
            child.dismiss(grace)
            Operation("wait", child.exited.port(), cancellable=False).run()
    except BaseException:  # as when a simulation is unwound
        child.abandon()
        raise
    child.close()
    match child.messages._state.poll():
        case True, bytes(result):
            return pickle.loads(result)
        case False, raised:
            raise errors.rebuilt(raised)
    raise Cancelled() if child.was_killed else child.death()


def serve(parent: this_process.Parent) -> None:
    if (briefing := parent.messages.get()) is None:
        return
    pickled, awaits = briefing
    answer: tuple[bool, object]
    try:
        call = pickle.loads(pickled)
        del briefing, pickled
        result = (_run_on_a_loop if awaits else _run)(call, parent.scope)
        if isinstance(result, CoroutineType):
            result.close()
            raise TypeError("the function returned a coroutine: give spawn() the async function")
        answer = True, ItemPickler().dumps(result)
    except BaseException as error:
        if this_process.is_fork:
            raise
        answer = False, errors.packed(error)
    if not this_process.is_fork:
        parent.line.send("message", answer)


def _run(call: Callable[[], Any], scope: CancelScope) -> Any:
    (strand := current_strand()).enter(scope)
    try:
        return call()
    finally:
        strand.leave(scope)


def _run_on_a_loop(call: Callable[[], Awaitable[Any]], scope: CancelScope) -> Any:
    import asyncio

    async def main() -> Any:
        # As the coroutine's own scope, and not its thread's, it ends any other `await` too.
        (strand := current_strand()).enter(scope)
        try:
            return await call()
        finally:
            strand.leave(scope)

    return asyncio.run(main())
