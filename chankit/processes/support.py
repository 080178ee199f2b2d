"""What this platform offers."""

import os
import sys


def has_rings() -> bool:
    """Whether `shared` is built. Nothing may import it, or a module that does, before asking."""
    return sys.platform == "linux"


def core_count() -> int:
    """How many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
