"""What a select returns. Each is made for `match`."""

import functools
import reprlib
from typing import Any, ClassVar, Generic, TypeVar

T = TypeVar("T")


class _FromDataclass:
    """An attribute by which `dataclasses` knows its own. That module is slow to import."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type["_Outcome"]) -> Any:
        return getattr(_as_dataclass(owner._fields, owner._compared), self._name)


@functools.cache
def _as_dataclass(fields: tuple[str, ...], compared: tuple[str, ...]) -> type:
    import dataclasses

    return dataclasses.make_dataclass(
        "Outcome", [(name, Any, dataclasses.field(compare=name in compared)) for name in fields]
    )


class _Outcome:
    """It behaves as a dataclass with slots, and `dataclasses` takes it for one."""

    __slots__ = ()

    _fields: ClassVar[tuple[str, ...]] = ()
    _compared: ClassVar[tuple[str, ...]] = ()
    __dataclass_fields__: ClassVar[Any] = _FromDataclass()
    __dataclass_params__: ClassVar[Any] = _FromDataclass()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        ours, theirs = ([getattr(each, name) for name in self._compared] for each in (self, other))
        return ours == theirs

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._fields)
        return f"{type(self).__qualname__}({fields})"

    def __replace__(self, /, **changes: Any) -> Any:
        return type(self)(**{name: getattr(self, name) for name in self._fields} | changes)


class Received(_Outcome, Generic[T]):
    """The case `key` gave `value`. A finished future or event is its own value."""

    __slots__ = _fields = "key", "value", "channel"
    __match_args__ = ("key", "value")
    _compared = __match_args__

    def __init__(self, key: Any, value: T, channel: Any = None) -> None:
        self.key = key
        self.value = value
        self.channel = channel


class Sent(_Outcome):
    """The case `key` sent its item."""

    __slots__ = _fields = "key", "channel"
    __match_args__ = ("key",)
    _compared = __match_args__

    def __init__(self, key: Any, channel: Any = None) -> None:
        self.key = key
        self.channel = channel


class Closed(_Outcome):
    """The channel of case `key` is closed: drained, if the case was a receive."""

    __slots__ = _fields = "key", "error", "channel"
    __match_args__ = ("key", "error")
    _compared = __match_args__

    def __init__(self, key: Any, error: BaseException | None = None, channel: Any = None) -> None:
        self.key = key
        self.error = error
        self.channel = channel


class TimedOut(_Outcome):
    """No case was ready in time, and none happened."""

    __slots__ = _fields = _compared = "key", "channel"

    def __init__(self, key: None = None, channel: None = None) -> None:
        self.key = key
        self.channel = channel


Outcome = Received[Any] | Sent | Closed | TimedOut
