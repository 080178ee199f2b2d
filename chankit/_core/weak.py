"""Weak entries whose removal runs no Python code.

A waker may be the last to drop what it woke. A `WeakValueDictionary` would then run Python in a
weak reference's callback, where a Ctrl-C is lost.
"""

import functools
import weakref
from typing import TypeVar

T = TypeVar("T")


def hold_weakly(table: dict[int, weakref.ref[T]], key: int, value: T) -> T:
    table[key] = weakref.ref(value, functools.partial(table.pop, key))
    return value
