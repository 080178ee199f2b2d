"""The tree along which cancellation spreads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from chankit._core.compiled import is_simulated

# The cancellations that have begun to set their flags, and have yet to empty every memo.
_under_way: set[object] = set()


class Occupant(Protocol):
    """The strand whose code a scope is around."""

    def poke(self) -> None: ...


class CancelScope:
    """A stretch of one strand's code that can be cancelled, together with the scopes under it.

    There is no lock, so `cancel` is safe in signal handlers. A canceller sets the flag and then
    reads the tree; a newcomer joins the tree and then reads the flags. One sees the other.

    Each scope remembers its `cause`, so that depth costs nothing. A change replaces the memos
    under it, parents first, and a reader takes a memo before it looks at the parent. So an answer
    that is out of date goes into a memo that has been thrown away.
    """

    __slots__ = (
        "_children",
        "_detached",
        "_memo",
        "_told",
        "cancelled",
        "ended",
        "parent",
        "shields",
        "strand",
    )

    def __init__(self, *, shields: bool = False) -> None:
        self.parent: CancelScope | None = None
        self.strand: Occupant | None = None
        self.shields = shields
        self.cancelled = self.ended = self._detached = False
        self._told = False  # whether its cancellation has reached every strand under it
        self._children: dict[CancelScope, None] = {}
        self._memo: list[CancelScope | None] = []

    def attach(self, parent: CancelScope | None) -> None:
        self.parent = parent
        if parent is not None:
            parent._children[self] = None
            self._forget()

    def end(self) -> None:
        """Have no effect any more, on the scopes that are still under it either."""
        self.ended, self._memo = True, []
        if self._children and (self.cancelled or self.shields):
            self._forget()
            if self.shields and self.cause() is not None:
                self._poke_strands()

    def detach(self) -> None:
        self.ended, self._detached, self.strand = True, True, None
        self._forget()
        if self.parent is not None:
            self.parent._children.pop(self, None)

    def cancel(self) -> None:
        cancel_together([self])

    def cause(self) -> CancelScope | None:
        """The outermost cancelled scope that reaches this one, if any does."""
        unknown: list[tuple[CancelScope, list[CancelScope | None]]] = []
        cause: CancelScope | None = None
        scope: CancelScope | None = self
        while scope is not None:
            if (memo := scope._memo) and not _under_way:
                cause = memo[0]
                break
            unknown.append((scope, memo))
            scope = None if scope.shields and not scope.ended else scope.parent
        reachable = True  # no change would find the memos under a scope that has left the tree
        for scope, memo in reversed(unknown):
            if cause is None and scope.cancelled and not scope.ended:
                cause = scope
            if reachable := reachable and not scope._detached:
                memo[:] = [cause]
        return cause

    def _is_told(self) -> bool:
        return (cause := self.cause()) is not None and cause._told

    def _forget(self) -> None:
        scopes = [self]
        for scope in scopes:
            scope._memo = []
            scopes.extend(scope._children.copy())

    def _poke_strands(self) -> None:
        scopes = [self]
        for scope in scopes:
            if (strand := scope.strand) is not None:
                strand.poke()
            scopes.extend(scope._children.copy())


def cancel_together(scopes: Sequence[CancelScope]) -> None:
    """Cancel them at one instant, so whoever sees one strand stop is cancelled already."""
    # Each of a thousand failures cancels their group, so a repeat must cost nothing. A simulation
    # does it all again, since a poke is a step of an event loop, and printed schedules count those.
    if not is_simulated() and all(map(CancelScope._is_told, scopes)):
        for scope in scopes:
            scope.cancelled = True
        if all(map(CancelScope._is_told, scopes)):  # what had reached them may have just ended
            return
    token = object()
    try:
        _spread(scopes, token)
    except BaseException:  # Ctrl-C must not leave half of them asleep
        _spread(scopes, token)
        raise


def _spread(scopes: Sequence[CancelScope], token: object) -> None:
    _under_way.add(token)
    for scope in scopes:
        scope.cancelled = True
    for scope in scopes:
        scope._forget()
    _under_way.discard(token)
    for scope in scopes:
        scope._poke_strands()
        scope._told = True
