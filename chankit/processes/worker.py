"""What runs in a pool's process. It answers each call before it takes the next.

- A call is `(function, args, kwargs)`. The function is itself, its shorthand or a resident's slot.
- An answer is `(True, result)` or `(False, raised)`.
"""

from __future__ import annotations

import functools
import gc
import importlib
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CoroutineType
from typing import Any

from chankit._core.errors import ChannelClosed
from chankit.processes import child, errors, functions
from chankit.processes.child import Parent
from chankit.processes.pickling import ItemPickler

Load = Callable[[Any], Any]

_residents: dict[int, Callable[[Any], Any]] = {}
_exits: dict[int, ExitStack] = {}
_expanded = functools.lru_cache(256)(pickle.loads)


def serve(parent: Parent) -> None:
    if tickets := parent.messages.get():
        _serve_lanes(parent, *tickets)
    elif tickets is not None:
        _serve_line(parent)
    for leaving in _exits.values():  # their runs were stopped, and take no more errors
        with suppress(Exception):
            leaving.close()


def _serve_lanes(parent: Parent, *tickets: int) -> None:
    from chankit.processes import arrivals, lanes

    calls, answers = (lanes.Lane(arrivals.claim(ticket)) for ticket in tickets)
    arrivals.claimed.clear()
    pack = answers.courier.pack
    with suppress(ChannelClosed):
        for delivery in calls:
            answer = _answer(lanes.opened, delivery, pack)
            if arrivals.claimed:
                arrivals.let_go()
            parent.flush()
            answers.send(answer)


def _serve_line(parent: Parent) -> None:
    while (call := parent.messages.get()) is not None:
        parent.line.send("message", None)  # it has begun
        answer = _answer(pickle.loads, call, lambda answer: ItemPickler().dumps(answer))
        parent.flush()
        parent.line.send("message", answer)
        del call, answer


def _answer(load: Load, sealed: object, pack: Load) -> Any:
    try:
        fn, args, kwargs = load(sealed)
        if type(fn) is int:
            fn = _residents[fn]
        elif type(fn) is bytes:
            fn = _expanded(fn)
        result = fn(*args, **kwargs)
        if child.is_fork:
            sys.exit()
        if type(result) is CoroutineType:
            raise _refusal_of(result)
        return pack((True, result))
    except BaseException as error:
        if child.is_fork:
            raise
        return pack((False, errors.packed(error)))


def _refusal_of(coroutine: CoroutineType[Any, Any, Any]) -> TypeError:
    coroutine.close()
    return TypeError(
        f"{coroutine.__qualname__} is an async function, which a ProcessPool cannot run: "
        "call it with asyncio.run from a plain function, or give it to spawn()"
    )


# The pool's own calls.


def initialize(initializer: Callable[..., object] | None, args: tuple[Any, ...]) -> None:
    if initializer is not None:
        from chankit.processes import initializers

        _reseed()
        with initializers.making_changes_last(initializer):
            if type(result := initializer(*args)) is CoroutineType:
                raise _refusal_of(result)


def keep(slot: int, imports: list[str], pickled: bytes, parts: list[Any], reseeds: bool) -> None:
    if not _residents:
        _set_aside(imports)
    try:
        opener, leaving = functions.load_resident(pickled, parts), ExitStack()
        if reseeds:
            _reseed()
        _residents[slot], _exits[slot] = leaving.enter_context(opener()), leaving
    finally:
        if not _residents:
            gc.unfreeze()


def forget(slot: int) -> None:
    del _residents[slot]
    try:
        _exits.pop(slot).close()
    finally:
        gc.collect()  # a script's functions are in a cycle with their globals, and all those hold
        if not _residents:
            gc.unfreeze()


def _set_aside(imports: list[str]) -> None:
    """Spare `forget`'s collection the objects of libraries, since the next run waits for it."""
    for name in imports:
        with suppress(Exception):  # unpickling raises it again, if it needs the module
            importlib.import_module(name)
    gc.collect(1)
    gc.freeze()


def _reseed() -> None:
    """Unpickling may have imported a module that seeds these, alike in every worker."""
    random.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
