"""Go's channels and select for threads, asyncio and Numba, with pipelines that feed a GPU."""

from typing import TYPE_CHECKING

from chankit._core import version as _version
from chankit._core.caller import shielded
from chankit._core.dump import dump
from chankit._core.errors import Cancelled
from chankit._core.outcomes import Closed, Outcome, Received, Sent, TimedOut
from chankit.channels import (
    ArraySpec,
    Channel,
    ChannelClosed,
    Receiver,
    Sender,
    Timer,
    after,
    tick,
)

if TYPE_CHECKING:
    from chankit.channels.broadcast import Broadcast, SlowSubscriber, Subscription
    from chankit.channels.signals import signals
    from chankit.pipeline import (
        Batcher,
        Failure,
        Pipeline,
        Run,
        RunStats,
        StageStats,
        nested,
        stack,
    )
    from chankit.processes.channel import ProcessChannel
    from chankit.processes.errors import ProcessDied
    from chankit.processes.pool import ProcessPool
    from chankit.select.algorithm import aselect, select
    from chankit.select.files import readable, writable
    from chankit.tasks import Group, Task, asleep, go, now, sleep
    from chankit.tasks.deadlines import deadline
    from chankit.tasks.spawning import spawn
else:
    # The rest loads on first use. Loading the folder `select` binds its name here, once, so that
    # is done now, to leave the name to the function.
    from importlib import import_module as _import_module

    _import_module("chankit.select")
    globals().pop("select", None)  # it is not bound again on a reload

    _HOMES = {
        "Broadcast": "channels.broadcast",
        "ProcessChannel": "processes.channel",
        "ProcessDied": "processes.errors",
        "ProcessPool": "processes.pool",
        "SlowSubscriber": "channels.broadcast",
        "Subscription": "channels.broadcast",
        "deadline": "tasks.deadlines",
        "readable": "select.files",
        "signals": "channels.signals",
        "spawn": "tasks.spawning",
        "writable": "select.files",
    }

    def __getattr__(name):
        if name == "tasks":
            return _import_module("chankit.tasks")
        if name in __all__:
            homes = [_HOMES[name]] if name in _HOMES else ["select.algorithm", "tasks", "pipeline"]
            for home in homes:
                if name in dir(module := _import_module(f"chankit.{home}")):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'chankit' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = _version.VERSION

__all__ = [
    "ArraySpec",
    "Batcher",
    "Broadcast",
    "Cancelled",
    "Channel",
    "ChannelClosed",
    "Closed",
    "Failure",
    "Group",
    "Outcome",
    "Pipeline",
    "ProcessChannel",
    "ProcessDied",
    "ProcessPool",
    "Received",
    "Receiver",
    "Run",
    "RunStats",
    "Sender",
    "Sent",
    "SlowSubscriber",
    "StageStats",
    "Subscription",
    "Task",
    "TimedOut",
    "Timer",
    "after",
    "aselect",
    "asleep",
    "deadline",
    "dump",
    "go",
    "nested",
    "now",
    "readable",
    "select",
    "shielded",
    "signals",
    "sleep",
    "spawn",
    "stack",
    "tick",
    "writable",
]
