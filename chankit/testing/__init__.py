"""The testing kit: run concurrent code under schedules that are chosen, printed and replayed.

Each name is loaded on first use, so that pytest, which imports this package for its plugin, pays
for none of them, and so that only the strategies need Hypothesis.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chankit.testing.checked import StreamRace, checked_device
    from chankit.testing.errors import Deadlock, Stuck, TooManySteps, Unrepeatable
    from chankit.testing.exploration import Explored, TooManySchedules, explore
    from chankit.testing.schedule import Schedule
    from chankit.testing.strategies import arrays, schedules

__all__ = [
    "Deadlock",
    "Explored",
    "Schedule",
    "StreamRace",
    "Stuck",
    "TooManySchedules",
    "TooManySteps",
    "Unrepeatable",
    "arrays",
    "checked_device",
    "explore",
    "schedules",
]

_NAMES_BY_MODULE = {
    "checked": ("StreamRace", "checked_device"),
    "errors": ("Deadlock", "Stuck", "TooManySteps", "Unrepeatable"),
    "exploration": ("Explored", "TooManySchedules", "explore"),
    "schedule": ("Schedule",),
    "strategies": ("arrays", "schedules"),
}


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            module = importlib.import_module(f"{__name__}.{module_name}")
            globals().update({each: getattr(module, each) for each in names})
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
