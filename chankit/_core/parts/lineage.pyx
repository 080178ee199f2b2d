"""This process and its parent.

- `generation` changes only in a forked child, while that has one thread.
- The thread that follows a parent never takes the GIL, so no Python code can hold it up.
"""

import os

cdef int64_t generation = 0


def begin_generation():
    global generation
    generation += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=begin_generation)


def end_with_parent(size_t pid):
    """Kill this process once its parent, `pid`, has ended."""
    if system.start_thread(system.follow_parent, <void *>pid) == <unsigned long>-1:
        raise RuntimeError("can't start new thread")
