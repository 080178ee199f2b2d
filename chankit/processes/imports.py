"""What lets a child import the modules that its parent has, and keeps that from running away.

A module may start processes as it is imported. A child that needs one of its functions imports it
too, and would then start the same processes again, and so would they.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

# By module, the lock that its importer holds. It is nearly always empty.
_locks: Mapping[str, object] = importlib._bootstrap._module_locks  # type: ignore[attr-defined]

parents_unfinished: list[str] = []  # in a child


def unfinished() -> list[str]:
    """The modules whose code some thread is running, to import them."""
    specs = {name: getattr(sys.modules.get(name), "__spec__", None) for name in list(_locks)}
    return [name for name, spec in specs.items() if getattr(spec, "_initializing", False)]


def repeated() -> list[str]:
    """Those that this process is importing, as its parent was when it asked for this process."""
    return [name for name in unfinished() if name in parents_unfinished]


def refuse_a_repeat() -> None:
    if names := repeated():
        raise RuntimeError(
            f"module {names[-1]!r} gives work to other processes while it is being imported, and "
            "they have to import it too: move that work into a function, or into the main script"
        )


def by_name(definition: Any) -> Any:
    """Reduce a function or a class that can be imported.

    `pickle` would wait for its module's import to finish, and the importer may be waiting for us.
    """
    if _locks and definition is not _find:
        module = str(definition.__module__)
        if module in _locks or module.partition(".")[0] in _locks:
            return _find, (module, definition.__qualname__)
    return NotImplemented


def _find(module: str, qualified_name: str) -> Any:
    return functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module))


def search_path(directory: str | None) -> list[str]:
    """`sys.path`, and then where its relative entries found modules before a `chdir`."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    if all(map(os.path.isabs, path)):
        return path
    searched = {getattr(finder, "path", "") for finder in sys.path_importer_cache.copy().values()}
    searched -= {os.path.normpath(os.path.join(directory or "", entry)) for entry in path}
    return path + sorted({home for home in _homes() if home in searched} - {"", *path})


def _homes() -> Iterator[str]:
    """The folder in which each top-level module was found."""
    for name, module in sys.modules.copy().items():
        if "." not in name and name != "__main__" and issubclass(type(module), ModuleType):
            # Not `vars`, which would load a lazy module.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str):
                yield file.rpartition(os.sep + name)[0]
