"""The private names of Numba that chankit uses. Import it only where Numba is needed anyway.

`tests/core/test_numba_hooks.py` has a test for each, which fails when Numba changes it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from numba.core import cgutils
from numba.np import arrayobj


class TypedArgument:
    """An object that tells a compiled function its type, with no call of `numba.typeof`."""

    def _make_numba_type(self) -> Any:
        raise NotImplementedError

    @functools.cached_property
    def _numba_type_(self) -> Any:
        return self._make_numba_type()


def empty_array(context: Any, builder: Any, kind: Any, shape: Sequence[Any]) -> Any:
    """Emit `np.empty`, and return a new reference to the array."""
    return value_of(arrayobj._empty_nd_impl(context, builder, kind, shape))


def value_of(proxy: Any) -> Any:
    """The struct behind one of Numba's proxies, such as `context.make_array` gives."""
    return proxy._getvalue()


def may_compile(dispatcher: Any) -> bool:
    """Whether it takes new signatures, which one that was given its signatures does not."""
    return bool(dispatcher._can_compile)


def implementations(template: Any) -> dict[Any, tuple[Any, Any]]:
    """Each dispatcher that an `@overload` has made so far, with its arguments' types."""
    return getattr(template, "_impl_cache", {})


def in_try_block(builder: Any) -> bool:
    """Whether a `try` in the function that is being emitted would catch a raise here."""
    return bool(getattr(builder, "_in_try_block", False))


def show_stores_to_models(payload: Any) -> None:
    """Have a `StructRef` call `as_data` on the model of each field that it stores.

    Numba's other containers do so anyway. This one stores through a proxy class for its payload.
    """

    def store(proxy: Any, index: int, value: Any) -> Any:
        proxy._datamodel.get_model(index).as_data(proxy._builder, value)
        return value

    cgutils.create_struct_proxy(payload)._cast_member_from_value = store
