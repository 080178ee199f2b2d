"""The keywords that `Schedule`, `schedules` and `explore` share."""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from importlib.machinery import BuiltinImporter, ExtensionFileLoader
from types import ModuleType

from chankit._core.errors import checked_count, checked_seconds

MAX_STEPS = 100_000
STUCK_AFTER = 10.0

Modules = Iterable[str | ModuleType]


@dataclass(frozen=True)
class Options:
    eager_timers: bool = True
    max_steps: int = MAX_STEPS
    stuck_after: float = STUCK_AFTER
    stdlib: bool = False
    lines: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("eager_timers", "stdlib"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        checked_count(self.max_steps, "max_steps")
        if checked_seconds(self.stuck_after, "stuck_after") == 0:
            raise ValueError(f"stuck_after must be more than 0 seconds, not {self.stuck_after}")

    def keywords(self) -> list[str]:
        """Those that differ from the default, as a caller would write them."""
        given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        values = vars(self) | {"lines": list(self.lines)}
        return [f"{name}={values[name]!r}".replace("=inf", "=1e999") for name in given]


def module_names(lines: Modules) -> tuple[str, ...]:
    """Check `lines=`. Each name is imported, so that no run has to."""
    if isinstance(lines, str | bytes) or not isinstance(lines, Iterable):
        raise TypeError(f"lines must be a list of modules or of their names, not {lines!r}")
    return tuple(dict.fromkeys(map(_module_name, lines)))


def _module_name(module: str | ModuleType) -> str:
    if isinstance(module, str):
        try:
            module = importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise ValueError(f"lines names {module!r}, which cannot be found: {error}") from error
    elif not isinstance(module, ModuleType):
        raise TypeError(f"lines must hold modules or their names, not {module!r}")
    loader: object = module.__spec__ and module.__spec__.loader
    if loader is BuiltinImporter or isinstance(loader, ExtensionFileLoader):
        raise ValueError(f"lines names {module.__name__!r}, which is compiled and has no lines")
    return module.__name__
