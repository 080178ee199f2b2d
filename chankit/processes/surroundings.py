"""What a child takes after its parent."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import NamedTuple

from chankit.processes import imports, logs


class Surroundings(NamedTuple):
    """A pool's workers all get the same, however late they start."""

    environment: dict[str, str]
    path: list[str]
    directory: str | None
    argv: list[str]
    log_settings: logs.Settings
    unfinished_imports: list[str]

    @classmethod
    def now(cls) -> Surroundings:
        directory = None
        with suppress(OSError):  # it was deleted
            directory = os.getcwd()
        # Not `os.environ.copy()`, which fails if another thread removes a variable meanwhile.
        environment = {
            name: value for name in os.environ if (value := os.environ.get(name)) is not None
        }
        path, argv = imports.search_path(directory), list(sys.argv)
        return cls(environment, path, directory, argv, logs.settings(), imports.unfinished())
