"""What the kit raises about the code that it runs."""


class Deadlock(Exception):
    """Some task waits for what will never come. The message names each, its channel and line."""


class Stuck(Deadlock):
    """For `stuck_after` real seconds, a run waited on something outside the simulation."""


class TooManySteps(RuntimeError):
    """A run reached `max_steps`, most likely in an endless loop."""


class Unrepeatable(RuntimeError):
    """The code did different things in two runs of one schedule."""


class Unwind(KeyboardInterrupt):
    """Ends a task whose run is over.

    It passes for Ctrl-C, which groups and event loops know how to leave by, and which a task
    can catch neither as an `Exception` nor as a cancellation.
    """
