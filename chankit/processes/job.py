"""One call in a process of its own: the parent's side, and then the child's."""

from __future__ import annotations

import pickle
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from chankit._core.caller import current_strand
from chankit._core.compiled import Operation
from chankit._core.errors import Cancelled
from chankit.processes import errors
from chankit.processes.launch import Child
from chankit.processes.pickling import CallPickler, ItemPickler

if TYPE_CHECKING:
    from chankit.processes.child import Parent


def child_for(call: Callable[[], Any], awaits: bool) -> Child:
    """Not yet started. A call that cannot be pickled raises here."""
    pickler = CallPickler()
    return Child(__name__, (pickler.dumps(call), awaits), pickler.luggage)


def outcome_of(child: Child, grace: float) -> Any:
    """Wait for it to exit, and pass on the caller's cancellation."""
    try:
        child.exited.wait()
    except Cancelled:
        child.dismiss(grace)
        Operation("wait", child.exited.port(), cancellable=False).run()
    child.close()
    match child.messages._state.poll():
        case True, bytes(result):
            return pickle.loads(result)
        case False, raised:
            raise errors.rebuilt(raised)
    raise Cancelled() if child.was_killed else child.death()


def serve(parent: Parent) -> None:
    if (briefing := parent.messages.get()) is None:
        return
    pickled, awaits = briefing
    strand = current_strand()
    answer: tuple[bool, object]
    try:
        call = pickle.loads(pickled)
        del briefing, pickled
        strand.enter(parent.scope)
        try:
            result = _run_on_a_loop(call) if awaits else call()
        finally:
            strand.leave(parent.scope)
        if isinstance(result, CoroutineType):
            result.close()
            raise TypeError("the function returned a coroutine: give spawn() the async function")
        answer = True, ItemPickler().dumps(result)
    except BaseException as error:
        answer = False, errors.packed(error)
    parent.line.send("message", answer)


def _run_on_a_loop(call: Callable[[], Awaitable[Any]]) -> Any:
    import asyncio

    async def main() -> Any:
        return await call()

    return asyncio.run(main())
